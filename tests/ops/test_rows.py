"""Each fast row operation against its twin in float64, and the twins against first principles."""

import pytest
import torch

import fastrobust as fr
from fastrobust.ops import noise, rows

WIDTHS = [1, 7, 784, 3072, 4099, 150528]
CODES = [rows.LINF, rows.L1, rows.L2]


def images(count, width):
    """A third of the pixels are exactly 0 or 1."""
    return (torch.rand(count, width) * 1.5 - 0.25).clamp(0, 1)


def lanes(count, width):
    """A norm, a radius and a step size for three lanes of `count` rows."""
    norm = torch.tensor(CODES, dtype=torch.int32).repeat_interleave(count)
    eps = torch.tensor([0.1, 0.3 * width**0.5, 0.02 * width**0.5]).repeat_interleave(count)
    eps = eps * (1 + torch.rand(3 * count))
    return norm, eps, eps * torch.rand(3 * count)


def run(kernels, name, *args):
    before = [a.clone() for a in args]
    moved = [a.to(kernels.device) for a in args]
    got = getattr(kernels.module, name)(*moved)
    torch.testing.assert_close([a.cpu() for a in moved], before, rtol=0, atol=0, equal_nan=True)
    with fr.use_backend("reference"):
        want = getattr(rows, name)(*(a.double() if a.is_floating_point() else a for a in args))
    if isinstance(got, tuple):
        return [g.cpu().double() for g in got], list(want)
    return got.cpu().double(), want


def assert_allowed(z, x, norm, eps):
    for row, (code, radius) in enumerate(zip(norm.tolist(), eps.tolist(), strict=True)):
        threat = {rows.LINF: fr.Linf, rows.L1: fr.L1, rows.L2: fr.L2}[code](radius)
        assert threat.check(z[row][None], x[row % len(x)][None]), (row, threat)


@pytest.mark.parametrize("width", WIDTHS)
def test_random_start_matches_twin(kernels, width):
    x, (norm, eps, _) = images(2, width), lanes(2, width)
    got, want = run(kernels, "random_start", x, norm, eps, noise.row_keys(1, torch.arange(6), 0, 0))
    torch.testing.assert_close(got, want, rtol=0, atol=2e-6)
    assert_allowed(got, x, norm, eps)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("gradient", ["smooth", "ties", "dead"])
def test_step_matches_twin(kernels, width, gradient):
    count = 1 if width > 10_000 else 3
    x, (norm, eps, size) = images(count, width), lanes(count, width)
    z = (x.repeat(3, 1) + 0.1 * torch.randn(3 * count, width)).clamp(0, 1)
    grad = torch.randn_like(z) * torch.logspace(-30, 30, len(z))[torch.randperm(len(z)), None]
    if gradient == "ties":
        grad = torch.randint(-2, 3, z.shape).float()
    elif gradient == "dead":
        grad[:, ::2], grad[:, 1::5], grad[:, 3::7], grad[::count] = 0, torch.nan, torch.inf, 0
    k = torch.randint(1, width // 10 + 3, (len(z),), dtype=torch.int32)
    got, want = run(kernels, "step", z, x, grad, norm, eps, size, k)
    # An l1 step can put its whole length on one pixel, which is then rounded at that size.
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=2e-6)
    torch.testing.assert_close(got[1], want[1], rtol=0, atol=0)
    assert_allowed(got[0], x, norm, eps)


@pytest.mark.parametrize("width", [1, 784, 150528])
@pytest.mark.parametrize("eps", [0.0, 1e-3, 0.9])
def test_projection_of_equal_offsets_stays_inside(kernels, width, eps):
    """Equal values make rounding errors add up instead of cancelling."""
    x, z = torch.full((1, width), 0.3), torch.full((3, width), 1.7)
    norm, radius = torch.tensor(CODES, dtype=torch.int32), torch.full((3,), eps)
    got, want = run(kernels, "step", z, x, z, norm, radius, 0 * radius, torch.ones_like(norm))
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=3e-7)
    assert_allowed(got[0], x, norm, radius)


@pytest.mark.parametrize("width", WIDTHS)
def test_topk_matches_twin(kernels, width):
    scores = torch.randn(4, width)
    scores[1], scores[2, ::2], scores[3, ::3] = scores[1].round(), 0, torch.nan
    k = torch.tensor([1, width // 3 + 1, width + 1, width // 2 + 1], dtype=torch.int32)
    got, want = run(kernels, "topk", scores, k)
    assert torch.equal(got, want)
    assert got[0] == scores[0].abs().max()


@pytest.mark.parametrize("width", WIDTHS)
def test_pair_ascent_matches_twin(kernels, width):
    h = torch.randn(2, 4, width) * torch.tensor([1, 1, 1e-30, 1])[:, None]
    h[1, 1], h[0, 3, 0] = h[0, 1], torch.nan
    got, want = run(kernels, "pair_ascent", h)
    torch.testing.assert_close(got[0], want[0], rtol=1e-6, atol=0)
    torch.testing.assert_close(got[1], want[1], rtol=0, atol=1e-6)
    torch.testing.assert_close(got[1].norm(dim=2), torch.ones(2, 4).double(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("width", [1, 7, 784, 4099])
@pytest.mark.parametrize("code", CODES)
def test_to_plane_matches_twin(kernels, width, code):
    if kernels.triton and kernels.device == "cpu" and width > 4096 and code != rows.L1:
        pytest.skip("slow in the interpreter, and the norms share their sweeps")
    z, normal = images(10, width), torch.randn(5, width)
    normal[1], normal[2], normal[3, ::2] = normal[1].round(), 0, torch.nan
    gap = width * torch.tensor([0.01, -0.1, 1, 0.02, 0.05, 9, 0, 0, -9, -0.001])
    normal[4], gap[4::5] = normal[4] * 1e-25, gap[4::5] * 1e-25
    got = kernels.module.to_plane(*(t.to(kernels.device) for t in (z, normal, gap)), code)
    want = rows.to_plane.twin(z, normal, gap, code)
    torch.testing.assert_close([t.cpu() for t in got], list(want), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("ball", [fr.Linf, fr.L2, fr.L1])
def test_the_move_to_a_plane_reaches_it_and_no_shorter_one_does(ball):
    z, normal, gap = images(30, 20), torch.randn(30, 20), torch.randn(30) / 2
    move, length = rows.to_plane(z, normal, gap, ball.code)
    torch.testing.assert_close((move * normal).sum(1), gap)
    torch.testing.assert_close((z + move).clamp(0, 1), z + move)
    for n in range(30):  # Climb as far as a ball just inside that length allows.
        point, up, inside = z[n, None], normal[n, None] * gap[n].sign(), ball(0.99 * length[n])
        for size in (1, 0.3, 0.1, 0.03) * 5:
            point = fr.ops.step(point, z[n, None], up, inside, size * inside.eps)
        assert 0.7 * gap[n].abs() < ((point - z[n]) * up).sum() < gap[n].abs()


def test_pair_ascent_is_the_gradient_of_the_distance():
    h = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    distance = (h[0] - h[1]).norm(dim=1)
    want = distance.detach(), torch.autograd.grad(distance.sum(), h)[0]
    torch.testing.assert_close(rows.pair_ascent.twin(h.detach()), want)


@pytest.mark.parametrize("eps", [0.0, 0.05, 1.0, 6.0, 100.0])
def test_l1_projection_is_the_nearest_point(eps):
    """p projects z onto a convex set when no point of the set lies further along z - p."""
    x = images(50, 20).double()
    z = x + torch.randn_like(x).mul(4).round() / 4
    p = fr.ops.project(z, x, fr.L1(eps))
    assert fr.L1(eps).check(p, x).all()
    slope, order = (z - p).abs().sort(descending=True)
    room = torch.where(z > p, 1 - x, x).gather(1, order)
    furthest = (slope * (eps - room.cumsum(1) + room).clamp(min=0).minimum(room)).sum(1)
    torch.testing.assert_close(((z - p) * (p - x)).sum(1), furthest)


def test_l1_step_spends_nothing_on_pixels_that_cannot_move(backend):
    x, grad = torch.tensor([[1.0, 0.0, 0.5, 0.5, 0.5]]), torch.tensor([[9.0, -8.0, 3.0, -2.0, 1.0]])
    got = fr.ops.step(x, x, grad, fr.L1(1), 0.2, k=2)
    torch.testing.assert_close(got, torch.tensor([[1.0, 0.0, 0.6, 0.4, 0.5]]))


def test_noise_has_its_distributions_and_independent_streams():
    keys = torch.cat(
        [noise.row_keys(s, torch.arange(2), a, b) for s, a, b in torch.eye(3).int().tolist()]
    )
    uniform, normal = noise.uniform(keys, 100_000), noise.normal(keys, 100_000)
    assert 0 < uniform.min() < uniform.max() < 1
    assert uniform.histc(10, 0, 1).div(uniform.numel()).sub(0.1).abs().max() < 0.002
    assert [normal.mean(), normal.var(), normal.pow(4).mean()] == pytest.approx([0, 1, 3], abs=0.03)
    assert noise.laplace(keys, 100_000).var() == pytest.approx(2, abs=0.03)
    streams = torch.cat([uniform, uniform.roll(1, 1)])
    assert (streams.corrcoef() - torch.eye(12)).abs().max() < 0.015


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets():
    x = torch.rand(14300, 150528, device="cuda")
    from fastrobust.kernels import launchers as kernels

    norm = torch.zeros(len(x), dtype=torch.int32, device="cuda")
    eps = torch.full((len(x),), 0.1, device="cuda")
    z, _ = kernels.step(x, x, x, norm, eps, eps, norm + 1)
    torch.testing.assert_close(z[-2:], (x[-2:] + 0.1 * x[-2:].sign()).clamp(max=1))


def test_public_operations_refuse_mismatched_arguments():
    x = torch.rand(2, 3)
    with pytest.raises(ValueError, match="x must match z"):
        fr.ops.project(x, x[:1], fr.L2(1))
    with pytest.raises(TypeError, match="Linf, L2 or L1"):
        fr.ops.project(x, x, 0.3)
    with pytest.raises(ValueError, match="k must be"):
        fr.ops.topk(x, 0)


@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e3])
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_log_odds_ascent_matches_its_twin(kernels, scale, classes):
    logits = scale * torch.randn(9, classes, device=kernels.device)
    anchor = torch.randint(classes, (9,), device=kernels.device)
    logits[0, 0], logits[1, 1], logits[2, 1], anchor[:3] = torch.nan, -torch.inf, torch.nan, 0
    for sign in (1.0, -1.0):
        got = kernels.module.log_odds_ascent(logits, anchor, sign)
        want = rows.log_odds_ascent.twin(logits, anchor, sign)
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5, equal_nan=True)


def test_log_odds_ascent_refuses_a_class_that_the_logits_lack(cpp):
    with pytest.raises(IndexError, match="Class 3 is not among"):
        cpp.module.log_odds_ascent(torch.randn(2, 3), torch.tensor([0, 3]), 1.0)
