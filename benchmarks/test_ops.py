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
SCALE = 16 if GPU else 1  # Enough to leave a GPU's cache.


def randn(*shape):
    return layers.channels_last(torch.randn(shape, device=zoo.DEVICE))


def contest(race, fused, args, plain=None):
    """Also notes the bytes that the operation must read and write, over its time."""
    tensors = pytree.tree_leaves((args, fused(*args)))
    moved = sum(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
    plain = partial(plain, *args) if plain else zoo.on("reference", fused, *args)
    with memory.recycling():
        row = race({"fastrobust fp32": partial(fused, *args), "plain": plain})["fastrobust fp32"]
    row["gbps"] = moved / row["seconds"] / 1e9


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
NAMES += ["log_odds_ascent", "to_plane", "pointwise", "max_pool", "moments", "blend"]


@pytest.mark.parametrize("name", zoo.cases(*[(n, "quick") if n[0] == "s" else (n,) for n in NAMES]))
def test_operation(race, name):
    fused, *args = row_operations().get(name) or layer_operations()[name]
    contest(race, fused, args, USUAL.get(name))


@functools.cache
def peak_gflops(dtype):
    """The best rate of a large matrix product, through either of PyTorch's libraries."""
    a = randn(2048, 2048).to(dtype)
    image, weight = layers.channels_last(a.view(8, 2048, 16, 16)), a[:, :, None, None]
    calls = partial(torch.mm, a, a), partial(F.conv2d, image, layers.channels_last(weight))
    timers = (
        Timer("call()", globals={"call": c}, num_threads=torch.get_num_threads()) for c in calls
    )
    return (
        2e-9 * 2048**3 / min(min(timer.blocked_autorange(min_run_time=1).times) for timer in timers)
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
    """Forwards, the input's gradient and the weights', at batch 64."""
    dtype = torch.bfloat16 if GPU else torch.float32
    x = randn(64 * SCALE, before, side, side).to(dtype)
    weight = randn(after, before, kernel, kernel).to(dtype)
    filter = layers.Filter(weight, None, (stride, stride), (kernel // 2, kernel // 2))
    grad = randn(*filter.output_shape(x, None)).to(dtype)

    def three():
        layers.conv(x, filter)
        layers.conv(grad, filter, size=(side, side))
        learning.weight_gradient(x, grad, filter)

    with memory.recycling():
        row = race({"fastrobust": three, "plain": zoo.on("reference", three)})["fastrobust"]
    row["gflops"] = 6e-9 * grad.numel() * weight[0].numel() / row["seconds"]
    winograd = (layers.conv_method(x, filter) or "").startswith("Winograd")
    share = (36 if stride == 1 else 81) / 144 if winograd else 1
    row["of_peak"] = row["gflops"] * share / peak_gflops(dtype)
