"""Each fused operation against plain PyTorch: its twin, or the usual way where that is faster."""

import functools
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.benchmark import Timer

import fastrobust as fr
from benchmarks import zoo
from benchmarks.norm_baselines import project_l1
from fastrobust.ops import layers, learning, memory, noise, rows

GPU = zoo.DEVICE.type == "cuda"
SCALE = 32 if GPU else 1  # Enough to leave a GPU's cache.
CALLS = 10 if GPU else 1  # In a row, so that launching one overlaps running another.


def randn(*shape):
    return layers.channels_last(torch.randn(shape, device=zoo.DEVICE))


def in_a_row(race, contenders):
    """The first contender's result, with every time that of one call."""

    def calls(function):
        for _ in range(CALLS):
            function()

    with memory.recycling():
        found = race({name: partial(calls, function) for name, function in contenders.items()})
    for row in found.values():
        row["seconds"] /= CALLS
    return next(iter(found.values()))


@functools.cache
def peak_gbps():
    """Of a large copy, which reads and writes each byte."""
    values = randn(1 << 14, 1 << 14)
    timer = Timer("values.clone()", globals={"values": values})
    return 2e-9 * values.nbytes / timer.timeit(20).median


def contest(race, fused, args, plain=None):
    """Also notes the bytes that the operation must read and write, over its time."""
    tensors = pytree.tree_leaves((args, fused(*args)))
    moved = sum(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
    plain = partial(plain, *args) if plain else zoo.on("reference", fused, *args)
    row = in_a_row(race, {"fastrobust fp32": partial(fused, *args), "plain": plain})
    row["gbps"] = moved / row["seconds"] / 1e9
    if GPU:
        row["of_peak"] = row["gbps"] / peak_gbps()


@pytest.mark.parametrize("width", [784, 3072, 150528])
def test_l1_projection(race, width):
    x = torch.rand(SCALE * (128 if width < 10_000 else 16), width, device=zoo.DEVICE)
    z, ball = x + 0.1 * torch.randn_like(x), fr.L1(12)
    contest(race, partial(fr.ops.project, threat=ball), (z, x), partial(project_l1, eps=ball.eps))


def row_operations():
    x, grad = torch.rand(384 * SCALE, 3072, device=zoo.DEVICE), randn(384 * SCALE, 3072)
    z, codes = (x + 0.01 * grad).clamp(0, 1), torch.arange(len(x), device=x.device).int() % 3
    keys, ones = noise.row_keys(0, torch.arange(len(x)), 0, 0).to(x.device), x.new_ones(len(x))
    images, flow = x.view(-1, 3, 32, 32), 0.05 * grad[:, :2048].reshape(-1, 32, 32, 2)
    return {
        **{
            f"step {norm}": (partial(fr.ops.step, threat=ball, size=ball.eps / 4, k=60), z, x, grad)
            for norm, ball in zoo.CIFAR.items()
        },
        "topk": (partial(fr.ops.topk, k=60), grad),
        "warp": (fr.ops.warp, images, flow),
        "random_start": (rows.random_start, x, codes, ones, keys),
        "pair_ascent": (rows.pair_ascent, grad.view(2, -1, 3072)),
        "log_odds_ascent": (rows.log_odds_ascent, randn(128, 10), codes[:128].long(), 1.0),
        "to_plane": (rows.to_plane, x, grad, ones, rows.L2),
    }


def layer_operations():
    x, other, factors = randn(48 * SCALE, 64, 32, 32), randn(48 * SCALE, 64, 32, 32), randn(3, 64)
    return {
        "pointwise": (layers.pointwise, x, *factors[:2], other, None, True),
        "max_pool": (layers.max_pool, x, layers.Window((2, 2), (2, 2), (0, 0))),
        "moments": (learning.moments, x, other, *factors[:2]),
        "blend": (learning.blend, x, other, factors),
    }


USUAL = {
    "topk": lambda scores: scores.abs().topk(60, sorted=False).values.amin(1),
    "max_pool": lambda x, window: F.max_pool2d(x, *window, return_indices=True),
    "moments": lambda x, other, *_: (x.sum((0, 2, 3)), (x * other).sum((0, 2, 3))),
}
NAMES = ["step linf", "step l2", "step l1", "topk", "warp", "random_start", "pair_ascent"]
NAMES += ["log_odds_ascent", "to_plane", "pointwise", "max_pool"] + ["moments", "blend"] * (not GPU)


@pytest.mark.parametrize("name", zoo.cases(*[(n, "quick") if n[0] == "s" else (n,) for n in NAMES]))
def test_operation(race, name):
    fused, *args = row_operations().get(name) or layer_operations()[name]
    contest(race, fused, args, USUAL.get(name))


@functools.cache
def peak_gflops(dtype):
    """The best rate of a large matrix product, through either of PyTorch's libraries."""
    a = randn(side := 8192 if GPU else 2048, side).to(dtype)
    image, weight = layers.channels_last(a.view(-1, side, 16, 16)), a[:, :, None, None]
    calls = partial(torch.mm, a, a), partial(F.conv2d, image, layers.channels_last(weight))
    timers = (
        Timer("call()", globals={"call": c}, num_threads=torch.get_num_threads()) for c in calls
    )
    return (
        2e-9 * side**3 / min(min(timer.blocked_autorange(min_run_time=1).times) for timer in timers)
    )


@pytest.mark.parametrize(
    ("before", "after", "side", "kernel", "stride"),
    [
        pytest.param(
            *layer, id="{} to {} at {} px, {}x{}, stride {}".format(*layer[:4], *layer[3:])
        )
        for layer in [
            *[(3, 64, 32, 3, 1), (16, 16, 32, 3, 1), (64, 64, 32, 3, 1), (128, 128, 16, 3, 1)],
            *[(512, 512, 4, 3, 1), (128, 256, 16, 3, 2), (256, 1024, 7, 1, 1)],
        ]
    ],
)
def test_convolution(race, before, after, side, kernel, stride):
    """Forwards and the input's gradient: on a GPU at batch 768; else at 64, with the weights'."""
    dtype = torch.bfloat16 if GPU else torch.float32
    x = randn(768 if GPU else 64, before, side, side).to(dtype)
    weight = randn(after, before, kernel, kernel).to(dtype)
    filter = layers.Filter(weight, None, (stride, stride), (kernel // 2, kernel // 2))
    grad = randn(*filter.output_shape(x, None)).to(dtype)

    def passes():
        layers.conv(x, filter)
        layers.conv(grad, filter, size=(side, side))
        if not GPU:
            learning.weight_gradient(x, grad, filter)

    row = in_a_row(race, {"fastrobust": passes, "plain": zoo.on("reference", passes)})
    row["gflops"] = (4e-9 if GPU else 6e-9) * grad.numel() * weight[0].numel() / row["seconds"]
    method = layers.conv_method(x, filter) or ""
    share = (36 if stride == 1 else 81) / 144 if "Winograd" in method else 1
    if "stacked" in method:  # It skips the padding.
        taps = F.conv2d(
            torch.ones(1, side, side), torch.ones(1, 1, kernel, kernel), None, stride, kernel // 2
        )
        share = taps.mean().item() / kernel**2
    row["of_peak"] = row["gflops"] * share / peak_gflops(dtype)
