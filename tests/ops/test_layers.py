"""The fused convolution and its epilogue against PyTorch's own functions in float64."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.ops import cpu, layers, learning

# batch, in channels, out channels, (height, width), kernel, stride, padding
SHAPES = [
    (3, 64, 64, (8, 8), (3, 3), 1, (1, 1)),
    (2, 16, 48, (13, 10), (3, 3), 1, (1, 1)),
    (13, 128, 160, (4, 4), (3, 3), 1, (1, 1)),
    (2, 19, 21, (14, 11), (3, 3), 1, (0, 2)),
    (2, 3, 32, (12, 12), (3, 3), 1, (1, 1)),
    (3, 32, 80, (16, 15), (3, 3), 2, (1, 1)),
    (12, 17, 16, (7, 8), (3, 3), 2, (1, 1)),
    (1, 32, 64, (9, 8), (3, 3), 2, (1, 1)),
    (2, 64, 128, (7, 6), (1, 1), 2, (0, 0)),
    (1, 3, 16, (15, 16), (7, 7), 2, (3, 3)),
    (2, 1, 5, (11, 12), (5, 2), 3, (0, 1)),
    (1, 16, 16, (1, 1), (3, 3), 2, (1, 1)),
    (30, 32, 24, (2, 2), (3, 3), 1, (1, 1)),
    (9, 16, 16, (5, 4), (3, 3), 1, (0, 1)),
    (2, 4, 19, (35, 5), (3, 3), 1, (1, 1)),
    (2, 2, 64, (6, 13), (1, 1), 1, (0, 0)),
]

# Batches that a GPU takes a pixel at a time.
STACKED = [
    (130, 64, 64, (2, 3), (3, 3), 1, (1, 1)),
    (64, 40, 160, (3, 2), (3, 3), 1, (1, 1)),
    (64, 3, 16, (5, 4), (3, 3), 2, (1, 1)),
    (70, 19, 21, (4, 3), (3, 3), 1, (0, 2)),
    (65, 16, 32, (3, 4), (1, 1), 2, (0, 0)),
    (64, 1, 5, (7, 4), (5, 2), 3, (0, 1)),
    (64, 16, 16, (1, 1), (1, 1), 1, (1, 1)),
]

# Their weights are transformed as they are needed, in one slab or in several.
LARGE = [
    (7, 304, 123, (4, 7), (3, 3), 1, (1, 1)),
    (30, 250, 272, (2, 2), (3, 3), 1, (1, 1)),
    (26, 288, 128, (8, 8), (3, 3), 2, (1, 1)),
]


def activation(kernels, *shape):
    dtype = torch.float32
    if kernels.triton:  # The interpreter cannot multiply in bf16.
        dtype = torch.bfloat16 if kernels.device == "cuda" else torch.float16
    return layers.channels_last(torch.randn(shape, device=kernels.device).to(dtype))


def assert_matches(got, want, tf32=False):
    dtype = torch.float16 if tf32 else got.dtype
    tolerance = {torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * want.abs().max().item())


def check_both_directions(kernels, x, filter, function):
    bias = torch.randn(len(filter.weight), device=kernels.device)
    weight = (filter.weight.transpose(0, -1) * filter.scale).transpose(0, -1).double()
    leaf = x.double().requires_grad_()
    y = function(leaf, weight, bias.double())
    addend, grad, relayed = (activation(kernels, *t.shape).to(x.dtype) for t in (y, y, x))
    tf32 = kernels.triton and x.dtype == torch.float32
    below = torch.autograd.grad(y, leaf, grad.double())[0]
    size = tuple(x.shape[2:])

    def conv(*args):
        got = kernels.module.conv(*args)
        with fr.use_backend("reference"):
            want = layers.conv(*args)
        return [want] if got is NotImplemented else [got, want]

    for got in conv(x, filter, bias, addend, None, True):
        assert_matches(got, (y.detach() + addend).relu(), tf32)
    for got in conv(grad, filter, None, relayed, x.relu(), False, size):
        assert_matches(got, (below + relayed) * (x > 0), tf32)
    for got in conv(grad, filter, None, None, None, False, size):
        assert_matches(got, below, tf32)


@pytest.mark.parametrize("shape", SHAPES + LARGE, ids=str)
def test_conv_matches_pytorch(kernels, shape):
    if kernels.triton and shape in LARGE:
        pytest.skip("only the CPU has another method for these")
    batch, before, after, sides, kernel, stride, padding = shape
    weight, scale = (
        torch.randn(s, device=kernels.device) for s in ((after, before, *kernel), after)
    )
    filter = layers.Filter(weight, scale, (stride, stride), padding)
    x = activation(kernels, batch, before, *sides)
    assert kernels.module.conv_method(x, filter) or (kernels.triton and before in (17, 19))
    with fr.engine.state.exact(x.device):
        check_both_directions(kernels, x, filter, lambda *a: F.conv2d(*a, stride, padding))


@pytest.fixture(
    params=[pytest.param("triton", marks=[pytest.mark.gpu] * torch.cuda.is_available())]
)
def stacks():
    pytest.importorskip("triton")
    from fastrobust.kernels import launchers

    gpu = torch.cuda.is_available()
    if gpu and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs the copy engine of Hopper or later")
    return SimpleNamespace(module=launchers, device="cuda" if gpu else "cpu", triton=True)


@pytest.mark.parametrize("shape", STACKED, ids=str)
@pytest.mark.parametrize("tf32", [False, True])
def test_the_stacked_conv_matches_pytorch(stacks, shape, tf32):
    batch, before, after, sides, kernel, stride, padding = shape
    weight, scale = (
        torch.randn(s, device=stacks.device) for s in ((after, before, *kernel), after)
    )
    filter = layers.Filter(weight, scale, (stride, stride), padding)
    x = activation(stacks, batch, before, *sides)
    x = x.float() if tf32 else x
    assert "stacked" in stacks.module.conv_method(x, filter)
    check_both_directions(stacks, x, filter, lambda *a: F.conv2d(*a, stride, padding))
    with fr.engine.state.exact(torch.device("cuda")):
        assert (stacks.module.conv_method(x, filter) is None) == tf32


@pytest.mark.gpu
def test_tf32_products_do_not_shrink_a_deep_stack(stacks):
    x = want = torch.rand(64, 64, 1, 1, device="cuda")
    for weight in torch.rand(20, 64, 64, 1, 1, device="cuda") / 32:
        x, want = layers.conv(x, layers.Filter(weight)), F.conv2d(want.double(), weight.double())
    assert (x / want).mean().item() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(("batch", "before", "after"), [(1, 1, 1), (130, 784, 80), (7, 64, 10)])
def test_linear_matches_pytorch(kernels, batch, before, after):
    weight, scale = (torch.randn(s, device=kernels.device) for s in ((after, before), after))
    x = activation(kernels, batch, before)
    assert kernels.module.conv_method(x, layers.Filter(weight))
    check_both_directions(kernels, x, layers.Filter(weight, scale), F.linear)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "side"), [(16, 32), (64, 32), (128, 16), (256, 8), (512, 4)])
@pytest.mark.parametrize(("stride", "batch"), [(1, 385), (2, 385), (1, 33)])
def test_conv_matches_pytorch_with_the_blocks_of_large_batches(channels, side, stride, batch):
    from fastrobust.kernels import launchers as module

    kernels = SimpleNamespace(module=module, device="cuda", triton=True)
    weight, scale = (torch.randn(s, device="cuda") for s in ((channels, channels, 3, 3), channels))
    filter = layers.Filter(weight, scale, (stride, stride), (1, 1))
    x = activation(kernels, batch, channels, side, side)
    check_both_directions(kernels, x, filter, lambda *a: F.conv2d(*a, stride, 1))


def test_winograd_takes_the_layers_that_it_suits():
    filter = layers.Filter(torch.randn(64, 64, 3, 3), padding=(1, 1))
    assert cpu.conv_method(torch.empty(3, 64, 8, 8), filter).startswith("Winograd")
    assert cpu.conv_method(torch.empty(1, 64, 4, 4), filter).startswith("direct")
    filter.stride = 2, 2
    assert cpu.conv_method(torch.empty(12, 64, 7, 8), filter).startswith("Winograd")
    assert cpu.conv_method(torch.empty(12, 64, 10, 10), filter).startswith("direct")


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_conv_does_not_depend_on_the_threads(threads):
    x, weight = torch.randn(37, 32, 7, 9), torch.randn(192, 32, 3, 3)
    strides = (1, 1), (2, 2)
    want = [cpu.conv(x, layers.Filter(weight, None, s, (1, 1))) for s in strides]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        got = [cpu.conv(x, layers.Filter(weight, None, s, (1, 1))) for s in strides]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 19, 5, 7), (5, 64)])
def test_pointwise_matches_twin_and_keeps_nan(kernels, shape):
    x, addend, gate = (activation(kernels, *shape) for _ in range(3))
    x[0, 0], gate[1] = torch.nan, 0
    scale, bias = torch.randn(2, shape[1], device=kernels.device)
    options = itertools.product(
        (None, scale), (None, bias), (None, addend), (None, gate), (False, True)
    )
    for args in options:
        got, want = kernels.module.pointwise(x, *args), layers.pointwise.twin(x.double(), *args)
        assert torch.equal(got.isnan(), want.isnan())
        assert_matches(got.nan_to_num(), want.nan_to_num())


@pytest.mark.parametrize("shape", SHAPES + LARGE, ids=str)
@pytest.mark.parametrize("threads", [1, 5])
def test_the_weight_gradient_matches_pytorch(cpp, shape, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    batch, before, after, sides, kernel, stride, padding = shape
    filter = layers.Filter(torch.randn(after, before, *kernel), None, (stride, stride), padding)
    x, weight = activation(cpp, 5 * batch, before, *sides), filter.weight.double().requires_grad_()
    y = F.conv2d(x.double(), weight, None, stride, padding)
    grad = activation(cpp, *y.shape)
    if shape in LARGE:
        assert cpu.weight_gradient(x, grad, filter) is not NotImplemented
    want = torch.autograd.grad(y, weight, grad.double())[0]
    assert_matches(learning.weight_gradient(x, grad, filter), want)


@pytest.mark.parametrize(
    "shape", [(3, 16, 9, 7), (9, 3, 32, 32), (70, 48, 2, 2), (5, 144)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_signs_stand_for_a_gate(cpp, shape, dtype):
    x = activation(cpp, *shape).to(dtype)
    weight = torch.randn(48, shape[1], *[3] * (x.ndim - 2))
    filter = layers.Filter(weight, padding=(1, 1) if x.ndim == 4 else (0, 0))
    size = filter.output_shape(x, None)
    signs, twins = (layers.sign_buffer(x, size).fill_(85) for _ in range(2))
    y = layers.conv(x, filter, None, None, None, True, None, signs)
    layers.pointwise.twin(y, signs=twins)
    assert torch.equal(signs, twins)
    grad = activation(cpp, *size).to(dtype)
    for mask in (layers.pointwise, layers.pointwise.twin):
        assert torch.equal(mask(grad, gate=signs), grad * (y > 0))


def test_pointwise_rounds_to_bfloat16_as_pytorch_does(cpp):
    x, addend = (activation(cpp, 9, 19, 5, 7).bfloat16() for _ in range(2))
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    got = cpu.pointwise(x, addend=addend)
    torch.testing.assert_close(got, x + addend, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "window", [(2, 2, 0), (3, 2, 1), (1, 2, 0), (3, 1, 1), (2, 3, 1), ((3, 2), 2, (1, 0))], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_max_pool_matches_pytorch_with_ties_and_nan(kernels, window, dtype):
    window = layers.Window(*(v if isinstance(v, tuple) else (v, v) for v in window))
    x = activation(kernels, 3, 32, 9, 8).round().to(dtype)
    x[0, 0, 2, 2], x[1, 1] = torch.nan, -torch.inf
    want = F.max_pool2d(leaf := x.contiguous().requires_grad_(), *window)
    grad, addend = (activation(kernels, *t.shape).round().to(dtype) for t in (want, x))
    below = (torch.autograd.grad(want, leaf, grad)[0] + addend) * (x > 0)
    for pool, unpool in (
        (kernels.module.max_pool, kernels.module.max_unpool),
        (layers.max_pool.twin, layers.max_unpool.twin),
    ):
        got, taps = pool(x, window)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(unpool(grad, taps, window, (9, 8), addend, x), below)


@pytest.mark.parametrize("shape", [(2, 19, 3, 1), (40, 32, 16, 16)], ids=str)
def test_moments_and_blend_match_their_twins(cpp, shape):
    first, second = activation(cpp, *shape) + 5, activation(cpp, *shape)
    factors = torch.randn(3, shape[1])
    assert_matches(
        cpu.blend(first, second, factors), learning.blend.twin(first.double(), second, factors)
    )
    inputs = first, second, *factors[:2]
    assert_matches(cpu.moments(*inputs).float(), learning.moments.twin(*inputs))
