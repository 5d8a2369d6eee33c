"""A training pass on the kernels must give PyTorch's loss, gradients and statistics."""

import copy
import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fastrobust as fr
from fastrobust.engine import learning
from fastrobust.engine.intercept import on_kernels
from fastrobust.objectives.single import Clean
from fastrobust.ops import memory
from tests.engine.test_engine import PATTERNS, around, conv
from tests.helpers import small_resnet

X, Y = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 5


def binarized(m, x):
    x = m.norm(m.a(x)).relu()
    x.data = (x.data > 0.3).to(x.dtype)
    return m.b(x)


def pruned(m, x):
    x = m.norm(m.a(x)).relu()
    x[:, :9].data.mul_(x[:, :9].data > 0.5)
    return m.b(x)


def clamped_biases(m, x):
    x = m.b(m.norm(m.a(x)).relu())
    with torch.no_grad():
        m.a.bias.clamp_(-1, 1), m.norm.bias.clamp_(-1, 1)
    return x


def changed_unseen(m, x):
    h = m.norm(m.a(x))
    with torch._C.DisableTorchFunction():
        h.add_(3 * x)
    return m.b(h.relu())


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def freed(m, x):
    h = m.a(x.repeat(1, 1, 3, 3).contiguous(memory_format=torch.channels_last))
    y = h * 2
    h.untyped_storage().resize_(0)
    return y


def tangent(m, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(m.a(forward_ad.make_dual(x, x)).relu()).tangent


def grey(m, x):
    return m.c(x.mean(1, keepdim=True)).relu().view(len(x), -1).view(x.shape)


def scaled_in_place(m, x):
    return m.b(F.relu(m.norm(m.a(x)).mul_(-2), inplace=True))


def frozen():
    model = around(lambda m, x: m.b(m.norm(m.a(x)).relu()))
    model.stem.requires_grad_(False), model.b.requires_grad_(False)
    model.norm.bias.requires_grad_(False)
    return model


def checkpointed(reentrant):
    def middle(m, x):
        return checkpoint(lambda v: m.b(m.a(v).relu()), m.norm(x).relu(), use_reentrant=reentrant)

    return lambda: around(middle)


def normalized(**options):
    norm = nn.BatchNorm2d(16, **options)
    return lambda: around(lambda m, x: m.b(m.norm(m.a(x)).relu()), norm=copy.deepcopy(norm))


MODELS = {name: make for name, make in PATTERNS.items() if "torchvision" not in name} | {
    "binarized": lambda: around(binarized),
    "scaled_in_place": lambda: around(scaled_in_place),
    "norm_without_relu": lambda: around(lambda m, x: m.b(m.norm(m.a(x)))),
    "norm_twice": lambda: around(lambda m, x: m.b(m.norm(m.a(m.norm(x).relu())).relu())),
    "far_from_zero": lambda: around(lambda m, x: m.b(m.norm(x + 30).tanh())),
    **{
        f.__name__: partial(around, f)
        for f in (pruned, clamped_biases, changed_unseen, freed, tangent)
    },
    "grey": lambda: around(grey, c=conv(1)),
    "no_gradient": lambda: around(lambda m, x: m.b(Stop.apply(m.norm(m.a(x) + x).relu()))),
    "numpy_sizes": lambda: around(
        lambda m, x: F.max_pool2d(m.a(x.repeat(1, 1, 3, 3)), np.int64(2)),
        a=conv(padding=np.int64(1)),
    ),
    "frozen": frozen,
    "checkpoint": checkpointed(False),
    "reentrant_checkpoint": checkpointed(True),
    "cumulative": normalized(momentum=None),
    "untracked": normalized(track_running_stats=False, affine=False),
    "strided": lambda: around(
        lambda m, x: m.b(m.a(x).relu()), a=conv(16, 40, stride=2), b=conv(40)
    ),
}


def assert_close(got, want, scale):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=2e-4 * float(scale))


def assert_same_state(model, exact):
    scale = max(p.grad.abs().max() for p in exact.parameters() if p.grad is not None)
    for mine, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None)
        if mine.grad is not None:
            assert_close(mine.grad, theirs.grad, max(theirs.grad.abs().max(), 0.05 * scale))
    for mine, theirs in zip(model.buffers(), exact.buffers(), strict=True):
        assert_close(mine, theirs, 1)


def pair(make):
    model = make().train()
    for dropout in model.modules():
        if isinstance(dropout, nn.Dropout | nn.MultiheadAttention):
            dropout.eval()
    return model, copy.deepcopy(model).double()


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_training_pass_is_pytorchs(make, fast):
    model, exact = pair(make)
    (got := Clean()(model, X, Y)).backward()
    (want := F.cross_entropy(exact(X.double()), Y)).backward()
    assert_close(got, want, 1)
    assert_same_state(model, exact)


@pytest.mark.parametrize("name", ["preact_resnet", "pools", "norm_twice", "in_place_residual"])
def test_a_gradient_can_be_differentiated_again(name, fast):
    model, exact = pair(MODELS[name])
    for net, loss in (
        (model, Clean()(model, X, Y)),
        (exact, F.cross_entropy(exact(X.double()), Y)),
    ):
        weights = list(net.parameters())
        grads = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        sum(grad.square().sum() for grad in grads).backward()
    for weight in (*model.parameters(), *exact.parameters()):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    assert_same_state(model, exact)


def test_a_backward_pass_can_be_batched(fast):
    model, factors = MODELS["pools"](), torch.tensor([1.0, -2.0])
    loss = Clean()(model, X, Y)
    (one,) = torch.autograd.grad(loss, model.stem.weight, retain_graph=True)
    (both,) = torch.autograd.grad(loss, model.stem.weight, factors, is_grads_batched=True)
    assert_close(both, torch.stack([one, -2 * one]), one.abs().max())


REFUSED = [
    lambda x, w: F.conv2d(x, w, padding=-1),
    lambda x, w: F.conv2d(x, w, stride=0),
    lambda x, w: F.conv2d(x, w, stride=(1, 1, 1)),
    lambda x, w: F.conv2d(x, w, stride=2, padding="same"),
    lambda x, w: F.conv2d(x, w, padding="bad"),
    lambda x, w: F.conv2d(x, w[:, :3]),
    lambda x, w: F.conv2d(x[..., :2, :2].contiguous(memory_format=torch.channels_last), w),
    lambda x, w: F.max_pool2d(x, 2, stride=0),
    lambda x, w: F.max_pool2d(x, 0, stride=1),
    lambda x, w: F.max_pool2d(x, 2, padding=2),
    lambda x, w: F.batch_norm(x, torch.zeros(16), None, training=True),
    lambda x, w: F.batch_norm(x, None, None, torch.ones(3), training=True),
]


@pytest.mark.parametrize("call", REFUSED)
def test_what_pytorch_refuses_gets_its_error(call, fast):
    x, weight = torch.rand(2, 8, 8, 16).movedim(3, 1), torch.rand(16, 16, 3, 3)
    with pytest.raises((RuntimeError, ValueError)) as want:
        call(x, weight)
    with pytest.raises(want.type) as got, on_kernels(nn.Identity(), x, 1):
        call(x, weight)
    assert str(got.value) == str(want.value)


def test_a_tensor_without_values_of_its_own_never_reaches_a_kernel(fast):
    x, weight = torch.rand(2, 8, 8, 16).movedim(3, 1), torch.rand(16, 16, 3, 3)
    with on_kernels(nn.Identity(), x, 1):
        negated, meta = F.conv2d(x._neg_view(), weight), F.conv2d(x.to("meta"), weight.to("meta"))
    torch.testing.assert_close(negated, -F.conv2d(x, weight))
    assert meta.is_meta


def nodes(loss):
    seen, due = set(), [loss.grad_fn]
    while due:
        if (node := due.pop()) is not None and node not in seen:
            seen.add(node)
            due.extend(following for following, _ in node.next_functions)
    return {type(node).__name__ for node in seen}


OURS = {f"{name}Backward" for name in ("Conv", "Norm", "Relu", "MaxPool")}
THEIRS = {"ConvolutionBackward0", "NativeBatchNormBackward0", "ReluBackward0"}


def test_the_kernels_take_a_torchvision_resnet_and_large_batches_by_default():
    model = torchvision.models.resnet18()
    with fr.use_backend("fast"):
        found = nodes(Clean()(model, torch.rand(2, 3, 64, 64), Y[:2]))
    assert found >= OURS
    assert not found & THEIRS
    large = torch.rand(24, 3, 32, 32), torch.arange(24) % 5
    assert "ConvBackward" in nodes(Clean()(small_resnet(), *large))
    assert not OURS & nodes(Clean()(small_resnet(), X, Y))
    with fr.use_backend("reference"):
        assert not OURS & nodes(Clean()(small_resnet(), *large))


def test_autocast_and_compiled_models_keep_pytorchs_layers(fast):
    with torch.autocast("cpu", torch.bfloat16):
        assert not OURS & nodes(Clean()(small_resnet(), X, Y))
    assert not OURS & nodes(Clean()(torch.compile(small_resnet(), backend="eager"), X, Y))


def test_a_compiled_function_inside_a_model_still_runs(fast):
    inner = torch.compile(lambda m, x: m.norm(m.a(x)).relu(), backend="eager", fullgraph=True)
    model, exact = pair(lambda: around(lambda m, x: m.b(inner(m, x))))
    Clean()(model, X, Y).backward()
    F.cross_entropy(exact(X.double()), Y).backward()
    assert_same_state(model, exact)


def test_a_relu_between_batchnorm_and_a_convolution_is_not_kept(fast, monkeypatch):
    outputs, apply = [], learning.Relu.apply

    def noted(*args):
        outputs.append(weakref.ref(y := apply(*args)))
        return y

    monkeypatch.setattr(learning.Relu, "apply", noted)
    loss = Clean()(small_resnet(preactivation=True), X, Y)
    assert loss.requires_grad
    assert [output() for output in outputs] == [None] * 5


def test_a_kept_loss_holds_no_memory_once_its_gradient_is_taken(fast):
    loss = Clean()(small_resnet(), torch.rand(8, 3, 32, 32), torch.arange(8))

    def pools():
        gc.collect()
        return sum(type(each) is memory.Pool for each in gc.get_objects())

    before = pools()
    loss.backward()
    assert pools() == before - 1


def test_a_weight_changed_before_the_backward_pass_is_an_error(fast):
    loss = Clean()(model := small_resnet(), X, Y)
    with torch.no_grad():
        model.layer1[0].conv2.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
