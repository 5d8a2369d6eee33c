import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.attacks.adaptive import checkpoints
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
    smooth,
)


def test_the_checkpoints_are_the_papers():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def transcription(model, x, y, eps, steps):
    """APGD in l2 for one image, from Algorithm 1 of Croce and Hein (2020)."""

    def look(z):
        z = z.detach().requires_grad_()
        loss = F.cross_entropy(model(z), y)
        return loss.item(), z.detach(), torch.autograd.grad(loss, z)[0]

    def project(z):
        return (x + (z - x).renorm(2, 0, eps)).clamp(0, 1)

    loss, z, grad = best = look(x)
    previous, size, rises, halved, checked = z, 2 * eps, 0, True, None
    for step in range(1, steps + 1):
        share, ahead = 0.75 if step > 1 else 1, project(z + size * grad / grad.norm())
        moved = project(z + share * (ahead - z) + (1 - share) * (z - previous))
        before, previous = loss, z
        loss, z, grad = look(moved)
        rises, best = rises + (loss > before), (loss, z, grad) if loss > best[0] else best
        if window := checkpoints(steps).get(step):
            halved = rises <= 0.75 * window or (not halved and best[0] <= checked)
            if halved:
                size, (_, z, grad) = size / 2, best
            rises, checked = 0, best[0]
    return z


def test_follows_a_transcription_of_the_paper(backend):
    model, x, y = smooth(), saturated(12, 3, 4, 4), torch.arange(12) % 5
    got = fr.apgd(model, x, y, fr.L2(2), steps=14, random_start=False, keep="last")
    want = torch.cat([transcription(model, x[n, None], y[n, None], 2, 14) for n in range(12)])
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("threat", BALLS, ids=repr)
@pytest.mark.parametrize("settings", [{}, {"loss": "dlr"}, {"loss": "dlr", "rivals": 9}], ids=str)
def test_reaches_the_closed_form_on_a_linear_model(threat, settings, device):
    weight, x, y = torch.randn(2, 192) / 4, interior(16, 3, 8, 8), torch.arange(16) % 2
    model, gap = linear(weight), weight[1] - weight[0]
    want = F.softplus((1 - 2 * y) * (x.flatten(1) @ gap) + threat.eps * dual_norm(gap, threat))
    z = fr.apgd(model.to(device), x, y, threat, **settings)
    torch.testing.assert_close(losses(model.cpu(), z, y), want, rtol=1e-3, atol=0)


def test_l1_reaches_the_greedy_optimum_inside_the_box():
    weight, x = torch.randn(2, 3072), saturated(8, 3072)
    z, gap = fr.apgd(linear(weight), x, [0] * 8, fr.L1(12)), weight[1] - weight[0]
    torch.testing.assert_close((z - x) @ gap, greedy_l1(gap, x, 12), rtol=2e-3, atol=0)


@pytest.mark.parametrize("threat", [fr.Linf(0.01), fr.L2(0.1), fr.L1(0.4)], ids=repr)
def test_a_run_for_each_rival_finds_every_break_of_a_linear_model(threat):
    weight, x = torch.randn(10, 192), interior(200, 192)
    weight -= weight.mean(1, keepdim=True)
    logits = x @ weight.T
    y = logits.argmax(1)
    reach = logits + threat.eps * dual_norm(weight[None] - weight[y][:, None], threat)
    robust = reach.argmax(1) == y
    small = fr.apgd(linear(weight), x, y, threat, loss="margin", rivals=20, steps=30)
    assert robust.float().mean() < 0.9
    assert torch.equal((small @ weight.T).argmax(1) == y, robust)


@pytest.mark.parametrize("threat", [fr.Linf(0.1), fr.L2(1), fr.L1(8)], ids=repr)
@pytest.mark.parametrize("steps", [1, 2, 50])
@pytest.mark.parametrize("keep", ["best", "last"])
def test_results_are_allowed_and_raise_the_loss(threat, steps, keep, backend, device):
    model, x = small_resnet().eval().to(device), saturated(6, 3, 8, 8).to(device)
    y = model(x).argmax(1)
    z = fr.apgd(model, x, y, threat, steps=steps, keep=keep)
    assert threat.check(z, x).all()
    assert losses(model, z, y).mean() > losses(model, x, y).mean()


@pytest.mark.parametrize("loss", ["ce", "margin", "dlr"])
def test_a_targeted_attack_reaches_its_target(loss):
    model, x = linear(torch.randn(10, 100)), interior(20, 100)
    target = (model(x).argmax(1) + 3) % 10
    z = fr.apgd(model, x, None, fr.Linf(0.3), loss=loss, target=target)
    assert torch.equal(model(z).argmax(1), target)


@pytest.mark.parametrize("threat", BALLS, ids=repr)
def test_a_sample_without_a_gradient_spoils_no_other(threat):
    def logits(m, x):
        return m.head(x) * torch.where(x[:, :1] > 0.8, torch.nan, 1)

    model, x = Function(logits, head=linear(torch.randn(4, 16))), interior(3, 16)
    want = fr.apgd(model, x, [0, 1, 2], threat, steps=20, seed=0)
    x[0, 0] = 1
    got = fr.apgd(model, x, [0, 1, 2], threat, steps=20, seed=0)
    assert threat.check(got, x).all()
    assert torch.equal(got[1:], want[1:])


def test_it_searches_for_the_variation_too():
    weight, x = torch.randn(1, 32), interior(4, 32)
    first, second = fr.variation_pair(linear(weight), x, fr.APGD(fr.Linf(0.05), steps=20))
    gap = ((first - second) @ weight[0]).abs()
    torch.testing.assert_close(gap, 0.1 * weight.abs().sum().expand(4))


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="APGD takes Linf, L2 or L1"):
        fr.APGD(Tint(0.1))
    with pytest.raises(ValueError, match="its own targets"):
        fr.apgd(smooth(), interior(1, 48), [0], fr.L2(1), rivals=2, target=1)
