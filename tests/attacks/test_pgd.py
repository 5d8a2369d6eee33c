import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from tests.helpers import (
    BALLS,
    Function,
    Tint,
    dual_norm,
    greedy_l1,
    interior,
    linear,
    losses,
    saturated,
    small_resnet,
)


@pytest.mark.parametrize("threat", BALLS, ids=repr)
@pytest.mark.parametrize("loss", ["ce", "margin"])
def test_reaches_the_closed_form_on_a_linear_model(threat, loss, backend, device):
    weight, x, y = torch.randn(2, 192) / 4, interior(16, 3, 8, 8), torch.arange(16) % 2
    model, gap = linear(weight), weight[1] - weight[0]
    want = F.softplus((1 - 2 * y) * (x.flatten(1) @ gap) + threat.eps * dual_norm(gap, threat))
    z = fr.pgd(model.to(device), x, y, threat, loss=loss)
    torch.testing.assert_close(losses(model.cpu(), z, y), want, rtol=1e-3, atol=0)


def test_l1_reaches_the_greedy_optimum_inside_the_box():
    weight, x = torch.randn(2, 3072), saturated(8, 3072)
    gap = weight[1] - weight[0]
    z = fr.pgd(linear(weight), x, torch.zeros(8, dtype=torch.long), fr.L1(12))
    torch.testing.assert_close((z - x) @ gap, greedy_l1(gap, x, 12), rtol=1e-3, atol=0)


def test_a_users_threat_moves_pixels_that_lie_on_the_edge_of_the_box():
    class Cube(fr.Linf):
        pass

    weight, x = torch.randn(2, 16), torch.rand(3, 16).round()
    z = fr.pgd(linear(weight), x, [0, 0, 0], Cube(0.1), random_start=False, keep="last")
    torch.testing.assert_close(z, (x + 0.1 * (weight[1] - weight[0]).sign()).clamp(0, 1))


@pytest.mark.parametrize(("threat", "size"), [(fr.Linf(0.1), 0.025), (fr.L2(1), 0.15)], ids=repr)
def test_follows_a_transcription_of_the_paper(threat, size, backend):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 20), nn.Tanh(), nn.Linear(20, 5))
    x, y = saturated(6, 3, 4, 4), torch.arange(6) % 5
    z = x
    for _ in range(10):
        z = z.detach().requires_grad_()
        (g,) = torch.autograd.grad(F.cross_entropy(model(z), y), z)
        if isinstance(threat, fr.Linf):
            offset = (z + size * g.sign() - x).clamp(-threat.eps, threat.eps)
        else:
            offset = (z + size * F.normalize(g.flatten(1)).view_as(g) - x).renorm(2, 0, threat.eps)
        z = (x + offset).clamp(0, 1)
    got = fr.pgd(model, x, y, threat, steps=10, random_start=False, keep="last")
    torch.testing.assert_close(got, z.detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("threat", [fr.Linf(0.1), fr.L2(1), fr.L1(8)], ids=repr)
def test_results_are_allowed_and_beat_noise(threat, backend, device):
    model, x = small_resnet().eval().to(device), saturated(12, 3, 8, 8).to(device)
    y = model(x).argmax(1)
    z = fr.pgd(model, x, y, threat, steps=10)
    assert threat.check(z, x).all()
    assert (z.shape, z.requires_grad, z.is_contiguous()) == (x.shape, False, True)
    start = fr.pgd(model, x, y, threat, steps=1, step_size=1e-9, keep="last")
    rise, noise = (losses(model, w, y) - losses(model, x, y) for w in (z, start))
    assert rise.min() > 0
    assert rise.mean() > 5 * noise.abs().mean()


@pytest.mark.parametrize("threat", [fr.Linf(0.05), fr.L2(0.5), fr.L1(2)], ids=repr)
@pytest.mark.parametrize("scale", [1e-3, 100, 1e6])
def test_the_scale_of_the_logits_does_not_weaken_it(threat, scale):
    weight, x = torch.randn(10, 192), interior(300, 192)
    weight -= weight.mean(1, keepdim=True)
    x += 0.05 * torch.randn_like(x)
    y = (x @ weight.T).argmax(1)
    small = type(threat)(threat.eps / 5)

    def accuracy(model):
        return (model(fr.pgd(model, x, y, small, seed=0)).argmax(1) == y).float().mean()

    assert accuracy(linear(weight * scale)) <= accuracy(linear(weight)) + 0.02 < 0.7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_does_not_stall_it_on_a_confident_model(dtype, backend, device):
    weight, x = torch.randn(2, 64), interior(4, 64).to(device)
    model, y = linear(weight, torch.tensor([60.0, 0])).to(device), torch.zeros(4, dtype=torch.long)
    with torch.autocast(device.type, dtype):
        z = fr.pgd(model, x, y, fr.Linf(0.05), keep="last")
    gap = (weight[1] - weight[0]).to(device)
    torch.testing.assert_close((z - x) @ gap, 0.05 * gap.abs().sum().expand(4), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("eps", "steps"), [(10, 1), (20, 10), (30, 10)])
def test_default_l1_steps_reach_the_radius(eps, steps):
    model, x = linear(torch.randn(2, 784) / 30), interior(4, 784)
    z = fr.pgd(model, x, [0] * 4, fr.L1(eps), steps=steps, random_start=False)
    torch.testing.assert_close((z - x).abs().sum(1), torch.full((4,), float(eps)))


def test_a_targeted_attack_reaches_its_target():
    model, x = linear(torch.randn(10, 100)), interior(20, 100)
    y = model(x).argmax(1)
    for target in ((y + 3) % 10, 7):
        z = fr.pgd(model, x, y, fr.Linf(0.3), target=target)
        assert (model(z).argmax(1) == target).all()


def test_best_prefers_a_misclassified_point_to_a_higher_loss():
    def logits(_, x):  # Wrong by a little at x = 0.6; right, but with nine near rivals, at 0.7.
        near = torch.where(x > 0.65, -0.01, -9.0).expand(-1, 8)
        rival = torch.where((x - 0.6).abs() < 0.01, 0.1, x - 1) + (x - x.detach())
        return torch.cat([0 * x, rival, near], 1)

    x, y, settings = (
        torch.tensor([[0.5]]),
        torch.tensor([0]),
        {"steps": 2, "step_size": 0.1, "random_start": False},
    )
    assert fr.pgd(Function(logits), x, y, fr.Linf(0.2), **settings).item() == pytest.approx(0.6)
    assert fr.pgd(
        Function(logits), x, y, fr.Linf(0.2), keep="last", **settings
    ).item() == pytest.approx(0.7)


def test_a_clean_error_stays_an_error():
    model = Function(lambda _, x: torch.cat([x, (x == 0.5).float()], 1))
    assert (
        fr.pgd(
            model, torch.tensor([[0.5]]), torch.tensor([0]), fr.Linf(0.1), steps=1, step_size=1e-4
        )
        == 0.5
    )


@pytest.mark.parametrize("keep", ["best", "last"])
def test_restarts_keep_each_samples_best(keep):
    model = Function(
        lambda _, x: torch.stack([torch.full((len(x),), 9.0), (40 * x).sin().sum(1)], 1)
    )
    x, y = interior(64, 3), torch.zeros(64, dtype=torch.long)
    one, many = (
        losses(
            model,
            fr.pgd(
                model, x, y, fr.Linf(0.3), steps=2, step_size=0.005, restarts=n, keep=keep, seed=0
            ),
            y,
        )
        for n in (1, 6)
    )
    assert (many >= one).all()
    assert (many > one).float().mean() > 0.5


def test_dead_gradients_are_reported_and_spare_the_other_samples():
    def logits(model, x):
        dead, broken = x[:, :1] > 0.9, x[:, :1] < 0.1
        poison = (0 * x[:, :1] + (~broken).float()).sqrt() * 0  # Its gradient is NaN where broken.
        return model.head(torch.where(dead, x.detach(), x)) + poison

    model, x = (
        Function(logits, head=linear(torch.randn(2, 30), torch.tensor([50.0, 0]))),
        interior(5, 30),
    )
    y, healthy = torch.zeros(5, dtype=torch.long), x.clone()
    x[0, 0], x[1, 0] = 1, 0
    with pytest.warns(UserWarning, match="1 of 5 images had a zero or NaN gradient"):
        z = fr.pgd(model, x, y, fr.L2(0.05), seed=0)
    assert fr.L2(0.05).check(z, x).all()
    assert torch.equal(z[2:], fr.pgd(model, healthy, y, fr.L2(0.05), seed=0)[2:])


def test_a_model_without_any_gradient_is_reported():
    model = Function(
        lambda m, x: m.head(x).detach(), head=linear(torch.randn(2, 4), torch.tensor([50.0, 0]))
    )
    with pytest.warns(UserWarning, match="3 of 3 images"):
        fr.pgd(model, interior(3, 4), torch.zeros(3, dtype=torch.long), fr.Linf(0.1))


def test_a_users_threat_reaches_its_closed_form(backend, device):
    weight, x = torch.randn(2, 48), interior(4, 3, 4, 4)
    z = fr.pgd(linear(weight).to(device), x, torch.zeros(4, dtype=torch.long), Tint(0.1))
    best = 0.1 * (weight[1] - weight[0]).view(3, 16).sum(1).sign()
    torch.testing.assert_close(z, x + best[:, None, None])


def test_a_threats_penalty_and_direction_are_used():
    class Costly(Tint):
        def penalty(self, shift, x):
            return 10 * shift.square().sum(1)

        def direction(self, grad, shift, x):
            return grad

    x, model = interior(2, 1, 1, 1), linear(torch.tensor([[0.0], [1.0]]), torch.tensor([9.0, 0]))
    z = fr.pgd(model, x, torch.zeros(2, dtype=torch.long), Costly(0.2), step_size=0.02)
    torch.testing.assert_close(z, x + 0.05, rtol=0, atol=1e-3)  # Where 1 - 20 * shift is 0.


def test_a_subclass_of_a_ball_keeps_its_own_projection():
    class Brighter(fr.Linf):
        def project(self, z, x):
            return super().project(z, x).maximum(x)

    x, model = interior(2, 2), linear(torch.tensor([[0.0, 0], [1, -1]]))
    z = fr.pgd(model, x, torch.zeros(2, dtype=torch.long), Brighter(0.1))
    torch.testing.assert_close(z, x + torch.tensor([0.1, 0]))


def test_a_configured_attack_is_a_value_that_stands_for_its_settings():
    attack = fr.PGD(fr.L2(0.5), steps=3, loss="margin")
    assert attack == fr.PGD(fr.L2(0.5), steps=3, loss="margin")
    assert repr(attack) == "PGD(L2(0.5), steps=3, loss='margin')"
    model, x, y = linear(torch.randn(3, 9)), interior(4, 9), torch.arange(4) % 3
    want = fr.pgd(model, x, y, fr.L2(0.5), steps=3, loss="margin", seed=1)
    assert torch.equal(attack(model, x, y, seed=1), want)
    assert torch.equal(fr.pgd(model, x, y, attack, seed=1), want)


def test_reproduces_the_published_accuracy_of_lenet(shared, device):
    images, networks = shared
    stride, slack = (1, 0.2) if device.type == "cuda" else (10, 1.6)  # A sample's two deviations.
    x, y = (t[::stride] for t in images.load("mnist", "test"))
    model = networks.load("lenet-linf").to(device)
    attack = fr.PGD(fr.Linf(0.3), steps=40, step_size=0.01, random_start=False, keep="last")
    with fr.use_backend("fast"), torch.no_grad():
        correct = sum(
            (model(attack(model, a.to(device), b)).argmax(1).cpu() == b).sum().item()
            for a, b in zip(x.split(1000), y.split(1000), strict=True)
        )
    assert 100 * correct / len(x) == pytest.approx(93.2, abs=slack)
