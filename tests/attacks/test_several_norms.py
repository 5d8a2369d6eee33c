"""`multi_pgd` and `msd`."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.attacks.driver import search
from fastrobust.attacks.lanes import lp_table
from fastrobust.ops import rows
from tests.helpers import (
    BALLS,
    Function,
    Tint,
    dual_norm,
    interior,
    linear,
    losses,
    saturated,
    small_resnet,
    smooth,
)

THREATS = [fr.L1(3), fr.L2(0.7), fr.Linf(0.1)]


@pytest.fixture
def case(device):
    x, y = saturated(7, 3, 4, 4), torch.arange(7) % 5
    return smooth().to(device), x.to(device), y.to(device)


@pytest.mark.parametrize("keep", ["best", "last"])
def test_each_lane_is_that_attack_run_alone(keep, case, backend):
    threats = [*THREATS, Tint(0.1), fr.L2(0.2), fr.APGD(fr.Linf(0.05), steps=3)]
    steps, sizes = [2, 6, 4, 3, 1, None], [None, 0.3, 0.01, None, None, None]
    together = fr.multi_pgd(*case, threats, steps=steps, step_size=sizes, keep=keep, seed=5)
    assert together.shape == (6, *case[1].shape)
    for lane, threat, count, size in zip(together, threats, steps, sizes, strict=True):
        alone = fr.pgd(*case, threat, steps=count, step_size=size, keep=count and keep, seed=5)
        torch.testing.assert_close(lane, alone, rtol=0, atol=1e-5)
        assert not torch.equal(lane, case[1])


@pytest.fixture
def counted(monkeypatch):
    """A model, and how many rows went each way through it and through the fused step."""
    tally, step = Counter(), rows.step

    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            tally["forward", len(x)] += 1
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            tally["backward", len(grad)] += 1
            return grad

    def counting(z, *args):
        tally["step", len(z)] += 1
        return step(z, *args)

    monkeypatch.setattr(rows, "step", counting)
    return Function(lambda m, x: m.inner(Count.apply(x)), inner=smooth()), tally


def test_multi_pgd_takes_one_pass_and_one_launch_per_step(counted, case):
    model, tally = counted
    for _ in range(2):  # The first call also examines the model.
        tally.clear()
        fr.multi_pgd(model.to(case[1].device), *case[1:], THREATS, steps=[5, 5, 3], keep="last")
    names = "forward", "backward", "step"
    assert tally == {(name, count): n for name in names for count, n in ((21, 3), (14, 2))}


def test_msd_takes_three_forward_passes_and_one_backward_per_step(counted, case):
    model, tally = counted
    for _ in range(2):
        tally.clear()
        fr.msd(model.to(case[1].device), *case[1:], THREATS, steps=5)
    assert tally == {("forward", 7): 1, ("forward", 21): 5, ("backward", 7): 5, ("step", 21): 5}


def transcription(model, x, y, sizes, steps):
    z, visited = x, []
    for _ in range(steps):
        z = z.detach().requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(z), y), z)
        moves = zip(THREATS, sizes, strict=True)
        candidates = torch.stack([fr.ops.step(z, x, grad, ball, size, k=4) for ball, size in moves])
        choice = torch.stack([losses(model, each, y) for each in candidates]).argmax(0)
        z = candidates[choice, range(len(x))]
        visited += choice.tolist()
    return z, set(visited)


def test_msd_follows_a_transcription_of_the_paper(case, backend):
    want, norms = transcription(*case, (1.0, 0.25, 0.04), steps=6)
    balls = [fr.PGD(THREATS[0], step_size=1, pixels=(4, 4)), *THREATS[1:]]
    got = fr.msd(*case, balls, steps=6, step_size=[None, 0.25, 0.04], keep="last")
    assert len(norms) > 1
    torch.testing.assert_close(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("widest", range(3))
def test_msd_reaches_the_optimum_of_the_union_on_a_linear_model(widest, backend):
    weight, x = torch.randn(2, 192), interior(8, 192)
    gap = weight[1] - weight[0]
    reach = [1.5 if n == widest else 1.1 for n in range(3)]
    balls = [type(b)(r / dual_norm(gap, b)) for b, r in zip(BALLS, reach, strict=True)]
    z = fr.msd(linear(weight), x, [0] * 8, balls)
    torch.testing.assert_close((z - x) @ gap, torch.full((8,), 1.5), rtol=5e-3, atol=0)


@pytest.mark.parametrize("settings", [{}, {"restarts": 3}, {"random_start": True}], ids=str)
def test_each_result_of_msd_lies_in_one_of_the_balls(settings, backend, device):
    model, x = small_resnet().eval().to(device), saturated(9, 3, 8, 8).to(device)
    y = model(x).argmax(1)
    z = fr.msd(model, x, y, THREATS, steps=5, **settings)
    assert torch.stack([threat.check(z, x) for threat in THREATS]).any(0).all()
    assert (losses(model, z, y) > losses(model, x, y)).all()


class Stash(torch.autograd.Function):
    """Keeps a value where autograd cannot see it."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


def attention(m, x):
    tokens = x.flatten(2).permute(2, 0, 1)  # The batch is the second axis.
    return m.head(m.block(m.embed(tokens)).mean(0))


MODELS = {
    "resnet": small_resnet,
    "pooling": lambda: nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(2), smooth(10)),
    "stash": lambda: Function(lambda m, x: m.head(Stash.apply(9 * x)), head=smooth(10, 192)),
    "attention": lambda: Function(
        attention,
        embed=nn.Linear(3, 8),
        block=nn.TransformerEncoderLayer(8, 2, 16),
        head=nn.Linear(8, 10),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("path", ["auto", "fast"])
def test_reusing_the_winners_pass_gives_its_true_gradient(name, path, device):
    model, x = MODELS[name]().eval().to(device), interior(5, 3, 8, 8).to(device)
    balls = [fr.L2(0.3), fr.L2(0.31), fr.Linf(0.022)]
    jobs = [fr.MSDAttack(balls, steps=4, keep="last").job(), fr.PGD(balls[0], steps=2).job()]
    found = {}
    for backend in ("reference", "auto" if name == "stash" else path):
        with fr.use_backend(backend), fr.engine.state.exact(device):
            found[backend] = search(
                fr.Classifier(model), x, jobs, 0, torch.arange(5, device=device)
            )
    for want, got in zip(*found.values(), strict=True):
        assert (got.image - want.image).norm() < 0.02 * (want.image[:, 0] - x).norm()


def test_msd_keeps_a_candidate_that_succeeded_though_another_had_more_loss():
    def logits(_, x):  # Wrong by a little at x = 0.6; right, but with nine near rivals, at 0.7.
        near = torch.where(x > 0.65, -0.1, -9.0).expand(-1, 9)
        rival = torch.where((x - 0.6).abs() < 0.01, 0.1, x - 1) + (x - x.detach())
        return torch.cat([0 * x, rival, near], 1)

    z = fr.msd(Function(logits), torch.tensor([[0.5]]), [0], [fr.Linf(0.1), fr.L2(0.2)], steps=1)
    assert z.item() == pytest.approx(0.6)


@pytest.mark.parametrize("radii", [(5, 1, 0.07), (4, 1.2, 0.05), (7, 0.9, 0.05)], ids=str)
def test_msd_is_about_as_strong_as_the_best_of_its_norms(radii, shared):
    x, y = (t[:200] for t in shared[0].load("mnist", "test"))
    model, balls = (
        shared[1].load("mlp-plain"),
        [type(b)(r) for b, r in zip(THREATS, radii, strict=True)],
    )
    each = [(model(z).argmax(1) == y).sum() for z in fr.multi_pgd(model, x, y, balls, seed=0)]
    assert (model(fr.msd(model, x, y, balls)).argmax(1) == y).sum() <= min(each) + 6


def test_a_range_of_pixels_is_covered_evenly():
    counts = lp_table([fr.PGD(fr.L1(9), steps=48, pixels=(5, 20)).job()], 784)[-48:, 0]
    assert counts.int().bincount()[5:].tolist() == pytest.approx([3] * 16, abs=1)


@pytest.mark.parametrize(
    ("attack", "threats", "settings", "message"),
    [
        (fr.multi_pgd, fr.L2(1), {}, "a list of threats"),
        (fr.multi_pgd, [], {}, "a list of threats"),
        (fr.multi_pgd, THREATS, {"steps": [1, 2]}, "2 values for 3 threats"),
        (fr.multi_pgd, [fr.PGD(fr.L2(1))], {"steps": 3}, "already configured"),
        (fr.msd, [fr.L2(1), Tint(0.1)], {}, "MSD takes Linf, L2 or L1"),
        (fr.msd, [fr.L2(1), fr.CW2()], {}, "MSD takes Linf, L2 or L1"),
        (fr.msd, fr.PGD(fr.L2(1)), {}, "Expected MSDAttack"),
        (fr.msd, THREATS, {"steps": 0}, "steps must be"),
        (fr.msd, THREATS, {"step_size": 0.1}, "a different unit in each norm"),
    ],
)
def test_bad_settings_are_refused(attack, threats, settings, message, case):
    with pytest.raises((TypeError, ValueError), match=message):
        attack(*case, threats, **settings)
