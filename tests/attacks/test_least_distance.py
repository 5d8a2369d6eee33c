"""DeepFool and CW2, which stop just past the boundary."""

import pytest
import torch
from torch import nn

import fastrobust as fr
from tests.helpers import Function, dual_norm, interior, linear, saturated, smooth


def linear_case(classes, ball, count=12):
    """A linear model, images, their classes and their distances from the boundary."""
    weight, x = torch.randn(classes, 192), interior(count, 192)
    weight -= weight.mean(1, keepdim=True)
    x += 0.06 * weight[torch.arange(count) % classes].clamp(-2, 2)
    logits = x @ weight.T
    lead, y = logits.max(1)
    distance = (lead[:, None] - logits) / dual_norm(weight[None] - weight[y][:, None], ball)
    return weight, x, y, distance.nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("classes", [2, 3, 10, 200])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_deepfool_lands_just_past_a_linear_boundary(classes, scale, backend, device):
    weight, x, y, distance = linear_case(classes, fr.Linf(0))
    z = fr.deepfool(linear(weight * scale).to(device), x, y, fr.Linf(0.3))
    assert ((z @ weight.T).argmax(1) != y).all()
    torch.testing.assert_close((z - x).abs().amax(1), 1.02 * (distance + 1e-4), rtol=1e-3, atol=0)


def deepfool_transcription(model, x, y, eps, steps):
    z, r = x, torch.zeros_like(x)
    for _ in range(steps):
        logits = model(z[None])[0].detach()
        if logits.argmax() != y:
            break
        slopes = torch.autograd.functional.jacobian(lambda z: model(z[None])[0], z)
        reach = (logits - logits[y]).abs() / (slopes - slopes[y]).flatten(1).abs().sum(1)
        reach[y] = torch.inf
        r = (r + (reach.min() + 1e-4) * (slopes[reach.argmin()] - slopes[y]).sign()).clamp(
            -eps, eps
        )
        z = (x + 1.02 * r).clamp(0, 1)
    return z


@pytest.mark.parametrize("rows", [1, 50, 1000])
def test_deepfool_follows_a_transcription_however_its_classes_are_batched(rows, monkeypatch):
    monkeypatch.setattr(fr.attacks.linear, "_CPU_ROWS", rows)
    model, x = smooth(8), saturated(16, 3, 4, 4)
    y = model(x).argmax(1)
    y[0] = (y[0] + 1) % 8
    got = fr.deepfool(model, x, y, fr.Linf(1.02 * 0.03), steps=4)
    want = torch.stack(
        [deepfool_transcription(model, *pair, 0.03, 4) for pair in zip(x, y, strict=True)]
    )
    assert 0 < (model(want).argmax(1) == y).sum() < 12
    assert torch.equal(got[0], x[0])
    assert fr.Linf(1.02 * 0.03).check(got, x).all()
    torch.testing.assert_close(got, want, rtol=0, atol=3e-4)  # One step more, if barely across.


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_cw2_comes_near_the_least_distance_of_a_linear_model(classes, scale, backend, device):
    weight, x, y, distance = linear_case(classes, fr.L2(0))
    z = fr.carlini_wagner(linear(weight * scale).to(device), x, y)
    assert ((z @ weight.T).argmax(1) != y).all()
    excess = (z - x).norm(dim=1) / distance
    assert excess.min() >= 1
    assert excess.median() < 1.05


@pytest.mark.parametrize(("width", "distance"), [(3072, 0.05), (50_000, 0.4), (3072, 3.0)])
def test_cw2s_default_steps_suit_any_size_and_distance(width, distance):
    weight, x = torch.randn(2, width), interior(1, width)
    gap = weight[1] - weight[0]
    bias = torch.stack([x[0] @ gap + distance * gap.norm(), torch.tensor(0)])
    z = fr.carlini_wagner(linear(weight, bias), x, [0])
    assert distance <= (z - x).norm() < 1.05 * distance


@pytest.mark.parametrize("steps", [20, 100])
def test_cw2_moves_pixels_that_are_all_0_or_1(steps):
    weight, x = torch.randn(2, 200), torch.rand(8, 200).round()
    y = (x @ weight.T).argmax(1)
    assert ((fr.carlini_wagner(linear(weight), x, y, steps=steps) @ weight.T).argmax(1) != y).all()


def cw2_transcription(model, x, y, steps, lr, rounds):
    start, best, nearest, c, low, high = ((2 * x - 1) * 0.999999).atanh(), x, 1e9, 1e-3, 0, 1e10
    for _ in range(rounds):
        v, checked, won = torch.zeros_like(x, requires_grad=True), 1e6, False
        adam = torch.optim.Adam([v], lr)
        for step in range(steps):
            z = ((start + v).tanh() + 1) / 2
            logits, distance = model(z[None])[0], (z - x).square().sum()
            lead = logits[y] - logits[torch.arange(len(logits)) != y].max()
            loss, won = distance + c * lead.clamp(min=0), won or lead < 0
            if lead < 0 and distance < nearest:
                best, nearest = z.detach(), distance.item()
            if step % (steps // 10) == 0:
                if loss > 0.999999 * checked and not won:
                    break
                checked = loss.item()
            adam.zero_grad()
            loss.backward()
            adam.step()
        low, high = (low, c) if won else (c, high)
        c = (low + high) / 2 if high < 1e9 else 10 * c
    return best


def test_cw2_follows_a_transcription_that_sees_one_sample_at_a_time():
    model, x = smooth(), 0.1 + 0.8 * torch.rand(10, 3, 4, 4)
    y = model(x).argmax(1)
    y[0] = (y[0] + 1) % 5
    got = fr.carlini_wagner(model, x, y, steps=20, lr=0.03, rounds=5)
    want = torch.stack([cw2_transcription(model, *p, 20, 0.03, 5) for p in zip(x, y, strict=True)])
    assert torch.equal(got[0], x[0])
    assert (want != x).flatten(1).any(1).sum() > 5
    # Ours also asks for a margin that rounding cannot undo, which can decide a rare iterate.
    assert ((got - want).flatten(1).abs().amax(1) < 1e-4).sum() >= 9


def test_cw2_gives_the_clean_image_where_it_fails_or_goes_beyond_its_radius():
    weight, x, y, distance = linear_case(2, fr.L2(0), count=40)
    radius = distance.median().item()
    z = fr.carlini_wagner(linear(weight), x, y, radius=radius)
    assert fr.L2(radius).check(z, x).all()
    assert torch.equal(z[distance > radius], x[distance > radius])
    assert ((z @ weight.T).argmax(1) != y)[distance < 0.8 * radius].all()


ATTACKS = [fr.DeepFool(fr.Linf(0.3)), fr.CW2(steps=30, rounds=6)]


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_a_class_masked_by_a_huge_logit_changes_nothing(attack):
    weight, x, y, _ = linear_case(3, fr.L2(0))
    pad = Function(
        lambda m, x: nn.functional.pad(m.head(x), (0, 1), value=-1e9), head=linear(weight)
    )
    torch.testing.assert_close(attack(pad, x, y), attack(pad.head, x, y))


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_a_break_found_in_16_bits_holds_in_32(attack):
    weight, x, y, _ = linear_case(10, fr.L2(0), count=100)
    with torch.autocast("cpu", torch.bfloat16):
        z = attack(linear(weight), x, y)
    assert ((z @ weight.T).argmax(1) != y).float().mean() > 0.97


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_samples_without_a_gradient_are_reported_and_spoil_no_other(attack):
    weight, x, y, _ = linear_case(3, fr.L2(0))
    x[:, 0], weight[:, 0] = (torch.arange(12) < 4).float(), 0
    y = (x @ weight.T).argmax(1)
    cut = Function(lambda m, x: m.head(x.where(x[:, :1] < 0.5, x.detach())), head=linear(weight))
    with pytest.warns(UserWarning, match="4 of 12 images had a zero or NaN gradient"):
        z = attack(cut, x, y)
    assert torch.equal(z[:4], x[:4])
    assert ((z @ weight.T).argmax(1) != y)[4:].all()


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_a_model_that_mixes_its_batch_always_sees_all_of_it(attack):
    norm, sizes = nn.BatchNorm1d(48, track_running_stats=False), set()
    model, x = nn.Sequential(nn.Flatten(), norm, smooth()), interior(9, 48)
    y = model(x).argmax(1)
    attack(model, x, y)
    norm.forward = lambda z, forward=norm.forward: (sizes.add(len(z)), forward(z))[1]
    assert not torch.equal(attack(model, x, y), x)
    assert sizes == {9}


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="DeepFool takes a Linf"):
        fr.DeepFool(fr.L2(1))
    with pytest.raises(ValueError, match="rounds must be"):
        fr.CW2(rounds=0)
    with pytest.raises(TypeError, match="only looks for any wrong class"):
        fr.CW2()(smooth(), interior(1, 48), [0], target=1)
    with pytest.raises(TypeError, match="only looks for any wrong class"):
        fr.Variation(fr.DeepFool(fr.Linf(0.1)))
