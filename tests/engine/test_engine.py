"""The engine must compute the user's function, as it is at the time of the search."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.engine import state
from fastrobust.engine.network import searching
from tests.helpers import Function, small_resnet, with_statistics


def respond(forward, x):
    x = x.clone().requires_grad_()
    logits = forward(x)
    return logits.detach(), torch.autograd.grad(logits.sin().sum(), x)[0]


def assert_faithful(model, x, backend="fast"):
    with state.exact(x.device), fr.use_backend(backend):
        with searching(fr.Classifier(model), x, (), 10**12, seed=0) as network:
            forward = network.forward(x)
            logits, grad = respond(lambda z: forward(z)[0], x)
        want_logits, want_grad = respond(lambda z: model.eval()(z.clone()), x)
    torch.testing.assert_close(
        logits, want_logits, rtol=0, atol=1e-4 * want_logits.abs().max().item()
    )
    error = (grad - want_grad).flatten(1).norm(dim=1) / want_grad.flatten(1).norm(dim=1)
    assert error.median() < 1e-4
    return grad


def conv(before=16, after=16, size=3, **options):
    return nn.Conv2d(before, after, size, **{"padding": size // 2} | options)


def around(function, **layers):
    """A model whose middle is `function`, on 16 channels."""

    def whole(m, x):
        return m.head(function(m, m.stem(x)).mean((2, 3)))

    standard = {"a": conv(), "b": conv(), "norm": nn.BatchNorm2d(16)}
    return with_statistics(
        Function(whole, stem=conv(3), head=nn.Linear(16, 5), **standard | layers)
    )


def in_place_residual(m, x):
    x = x.relu_()
    y = m.norm(m.a(x))
    y += x
    F.relu(y, inplace=True)
    return m.b(y) + y


def write_after_read(m, x):
    y = m.a(x.tanh()) + x
    x.mul_(2)
    return y.relu() * x


def write_through_view(m, x):
    y = m.a(x.tanh()) + x
    x[:, :4].mul_(3)
    return y.relu() * x


def assignment(m, x):
    y = m.a(x.tanh()) + x
    x[:, :4] = 1
    return y.relu() * x


def partly_without_gradients(m, x):
    with torch.no_grad():
        y = m.a(x)
    return (m.norm(y) + x).relu()


PATTERNS = {
    "in_place_residual": lambda: around(in_place_residual),
    "write_after_read": lambda: around(write_after_read),
    "write_through_view": lambda: around(write_through_view),
    "assignment": lambda: around(assignment),
    "no_grad": lambda: around(partly_without_gradients),
    "own_residual": lambda: around(lambda m, x: (m.a(r := x.relu()) + r).relu()),
    "three_users": lambda: around(lambda m, x: m.a(r := x.relu()).tanh() * m.b(r).relu() * r),
    "used_before_norm": lambda: around(lambda m, x: m.norm(y := m.a(x)).relu() * y),
    "doubled": lambda: around(lambda m, x: ((y := m.a(x)) + y).relu()),
    "shared_weights": lambda: around(lambda m, x: m.a(m.norm(m.a(x)).relu())),
    "broadcast_add": lambda: around(lambda m, x: (m.a(x) + x.mean((2, 3), keepdim=True)).relu()),
    "scaled_add": lambda: around(lambda m, x: torch.add(m.a(x), x, alpha=0.3).relu()),
    "detached_branch": lambda: around(lambda m, x: (m.a((r := x.relu()).detach()) + m.b(r)).relu()),
    "other_activation": lambda: around(lambda m, x: m.b(F.silu(m.norm(m.a(x)), inplace=True))),
    "odd_convolutions": lambda: around(
        lambda m, x: m.c(m.b(m.norm(m.a(x)).relu()).relu()),
        a=conv(groups=4),
        b=conv(dilation=2, padding="same"),
        c=conv(stride=(2, 1), padding_mode="reflect"),
        norm=nn.BatchNorm2d(16, affine=False, eps=0.5),
    ),
    "weight_norm": lambda: around(
        lambda m, x: m.norm(m.a(x)).relu(), a=nn.utils.parametrizations.weight_norm(conv())
    ),
    "broadcast_bias": lambda: Function(
        lambda m, x: F.linear(x.flatten(1), m.w, m.b),
        w=nn.Parameter(torch.randn(64, 192) / 9),
        b=nn.Parameter(torch.ones(1)),
    ),
    "view": lambda: with_statistics(
        Function(
            lambda m, x: m.head(
                m.norm(m.hidden(m.a(x.sub_(0.5)).relu().view(x.size(0), -1))).relu()
            ),
            a=conv(3),
            hidden=nn.Linear(1024, 20),
            norm=nn.BatchNorm1d(20),
            head=nn.Linear(20, 5),
        )
    ),
    "pools": lambda: around(
        lambda m, x: m.b(m.pool(r := m.norm(m.a(x)).relu()) + F.max_pool2d(r, 2)),
        pool=nn.MaxPool2d(3, 2, 1),
    ),
    "odd_pools": lambda: around(
        lambda m, x: F.max_pool2d(F.max_pool2d(x.relu(), 3, 2, ceil_mode=True), 2, 1, dilation=2)
    ),
    "subsampling": lambda: around(
        lambda m, x: (m.a(r := m.b(x).relu()) + r[:, :, ::2, ::2] * r[..., 1::2, ::2]).relu(),
        a=conv(stride=2),
    ),
    "resnet": small_resnet,
    "preact_resnet": lambda: with_statistics(
        fr.models.ResNet((2, 2), width=16, preactivation=True)
    ),
    "torchvision_resnet": lambda: with_statistics(
        torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4)
    ),
    "transformer": lambda: Function(
        lambda m, x: m.encoder(x.flatten(2).mT.tile(4)).mean(1),
        encoder=nn.TransformerEncoderLayer(12, 2, 16, batch_first=True),
    ),
}


@pytest.fixture
def x(device):
    return torch.rand(7, 3, 8, 8).to(device)


@pytest.mark.parametrize("make", PATTERNS.values(), ids=PATTERNS)
def test_the_fast_path_computes_the_models_function(make, x):
    model = make().to(x.device)
    assert_faithful(model, x)
    assert_faithful(model, x[:1])


@pytest.mark.parametrize(
    "make", [fr.models.resnet18, fr.models.preact_resnet18, torchvision.models.resnet18]
)
def test_resnets_are_fused_throughout(make):
    model = make()
    explanation = fr.explain(model, torch.rand(16, 3, 32, 32))
    assert explanation.path == "fast"
    paths = {layer.name: layer.path for layer in explanation.layers}
    convolutions = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d)]
    assert all(paths[name].startswith(("Winograd", "direct")) for name in convolutions)
    assert paths["layer1.0.conv2"].startswith("Winograd")
    assert list(paths.values()).count("autograd") <= 3  # Pooling and flattening.
    assert "layer1.0.conv2" in str(explanation)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def test_a_custom_backward_function_is_kept(x):
    model = Function(lambda m, x: m.net(StraightThrough.apply(x)), net=small_resnet()).to(x.device)
    assert assert_faithful(model, x).abs().sum() > 0


def sgd_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=True)
    model(torch.rand(2, 3, 8, 8).to(model.a.weight.device)).sum().backward()
    optimizer.step()


CHANGES = {
    "data": lambda m: m.a.weight.data.neg_(),
    "rebound_data": lambda m: setattr(m.a.weight, "data", -m.a.weight.data),
    "new_parameter": lambda m: setattr(m.a, "weight", nn.Parameter(-m.a.weight)),
    "fused_sgd": sgd_step,
    "statistics": lambda m: m.norm.train()(9 * torch.randn(2, 16, 4, 4).to(m.a.weight.device)),
    "attribute": lambda m: setattr(m, "gain", -2.0),
    "flag": lambda m: setattr(m, "skip", True),
    "epsilon": lambda m: setattr(m.norm, "eps", 3.0),
    "stride": lambda m: setattr(m.a, "stride", (2, 2)),
    "submodule": lambda m: setattr(m, "norm", nn.Tanh()),
    "forward": lambda m: setattr(m.norm, "forward", lambda x: -x),
    "hook": lambda m: m.a.register_forward_hook(lambda _, args, out: -out),
    "pre_hook": lambda m: m.a.register_forward_pre_hook(lambda _, args: args[0].abs()),
}


def changeable(device):
    model = around(lambda m, x: m.norm(m.a(x) if not m.skip else x).relu() * m.gain)
    model.gain, model.skip = 1.0, False
    return model.to(device).eval()


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_searches_is_followed(change, x, fast):
    model, y = changeable(x.device), torch.zeros(len(x), dtype=torch.long)

    def attack():
        with state.exact(x.device):
            return fr.pgd(model, x, y, fr.L2(1), steps=1, keep="last", random_start=False) - x

    before = [attack() for _ in range(3)][-1]  # On a GPU, this is a graph's replay.
    change(model)
    assert_faithful(model, x)
    after = attack()
    with fr.use_backend("reference"):
        want = attack()
    assert (after - want).flatten(1).norm(dim=1).median() < 1e-3
    assert (before - want).flatten(1).norm(dim=1).median() > 1e-2


@pytest.mark.parametrize("how", ["assigned", "reloaded"])
def test_a_method_changed_on_its_class_is_followed(how, x):
    class Block(nn.Module):
        def forward(self, x):
            return x.relu()

    def other(self, x):
        return x.tanh()

    model = around(lambda m, x: m.block(m.a(x)), block=Block()).to(x.device)
    before = assert_faithful(model, x)
    if how == "assigned":
        Block.forward = other
    else:
        Block.forward.__code__ = other.__code__
    assert not torch.allclose(assert_faithful(model, x), before)


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.view(len(grad), -1).view(grad.shape)


LAYOUT_BOUND = {
    "train_view": lambda m, x: x.view(len(x), -1).view(x.shape) if m.training else x,
    "backward_view": lambda m, x: m.a(ViewsItsGradient.apply(x)),
    "copy": lambda m, x: x.permute(0, 2, 3, 1).contiguous().mul_(9).permute(0, 3, 1, 2) + x,
}


@pytest.mark.parametrize("middle", LAYOUT_BOUND.values(), ids=LAYOUT_BOUND)
def test_a_model_that_depends_on_the_layout_keeps_its_own(middle):
    model, x, objective = around(middle), torch.rand(4, 3, 8, 8), fr.AT(fr.L2(1), steps=2)
    got = objective(model, x, range(4), seed=0)
    with fr.use_backend("reference"):
        torch.testing.assert_close(got, objective(model, x, range(4), seed=0))


def test_a_graph_that_fails_under_autocast_takes_the_plain_path_there():
    model = around(lambda m, x: torch.lerp(x, m.a(x), m.norm.weight[:, None, None].to(x.dtype)))
    x = torch.rand(4, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert "under autocast" in fr.explain(model, x).reason
    assert_faithful(model, x)


def test_a_hook_that_stores_the_logits_sees_real_ones():
    model, seen = around(lambda m, x: m.a(x)), {}
    model.register_forward_hook(lambda m, _, out: seen.__setitem__("logits", out))
    assert_faithful(model, torch.rand(4, 3, 8, 8), "auto")
    assert "stores tensors" in fr.explain(model, torch.rand(4, 3, 8, 8)).reason
    assert seen["logits"].shape[1:] == (5,)


def test_global_hooks_and_removed_hooks_are_followed(x):
    model = changeable(x.device)
    before = assert_faithful(model, x)
    hook = nn.modules.module.register_module_forward_hook(
        lambda m, args, out: -out if isinstance(m, nn.BatchNorm2d) else None
    )
    with hook:
        assert not torch.allclose(assert_faithful(model, x, "auto"), before)
    torch.testing.assert_close(assert_faithful(model, x), before)


def test_many_models_and_many_changes_stay_on_the_fast_path():
    x, model = torch.rand(2, 4), Function(lambda m, x: m.head(x) * m.gain, head=nn.Linear(4, 2))
    for gain in range(1, 12):
        assert_faithful(nn.Linear(4, gain + 1), x)
        model.gain = float(gain)
        assert_faithful(model, x)
        assert_faithful(model, x)


def backward_hook():
    model = around(lambda m, x: m.a(x))
    model.a.register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    return model


def recording_hook():
    model = around(lambda m, x: m.a(x))
    model.a.register_forward_hook(lambda m, _, out: setattr(m, "seen", out))
    return model


def counting():
    def count(m, x):
        m.calls += 1
        return m.a(x)

    model = around(count)
    model.calls = 0
    return model


PLAIN = {
    "one graph": lambda: around(lambda m, x: m.a(x) if x.abs().sum() > 0 else x),
    "backward hooks": backward_hook,
    "stores tensors": recording_hook,
    "own attributes": counting,
    "rest of the batch": lambda: around(
        lambda m, x: m.norm(x).relu(), norm=nn.BatchNorm2d(16, track_running_stats=False)
    ),
    "other outputs": lambda: around(lambda m, x: m.a(x) if len(x) > 6 else m.b(x)),
}


@pytest.mark.parametrize("reason", PLAIN)
def test_other_models_take_the_plain_path_and_say_why(reason, x):
    model = PLAIN[reason]().to(x.device)
    explanation = fr.explain(model, x)
    assert explanation.path == "plain"
    assert reason in explanation.reason
    assert_faithful(model, x, "auto")
    with pytest.raises(fr.FallbackError, match=reason):
        assert_faithful(model, x)


def test_a_wrong_fused_layer_is_caught(monkeypatch):
    from fastrobust.engine import rewrite

    fold = rewrite._fold
    monkeypatch.setattr(rewrite, "_fold", lambda conv, norm: fold(conv, None if conv else norm))
    assert (
        "fused layers give other outputs"
        in fr.explain(small_resnet(), torch.rand(2, 3, 8, 8)).reason
    )


@pytest.mark.parametrize(("mixes", "want"), [(False, {18}), (True, {6})])
def test_lanes_are_joined_only_when_samples_are_independent(mixes, want):
    sizes = set()

    def forward(m, x):
        if x.requires_grad and len(x) > 2:  # Not a probe, and not a loss pass.
            sizes.add(len(x))
        return m.head(x - x.mean(0) if mixes else x)

    fr.ATVR(fr.L2(1), lam=1)(Function(forward, head=nn.Linear(4, 3)), torch.rand(6, 4), [0] * 6)
    assert sizes == want


def test_a_switch_to_batch_statistics_is_noticed():
    model = Function(lambda m, x: m.head(x - x.mean(0) if m.centre else x), head=nn.Linear(4, 3))
    for model.centre, path in ((False, "fast"), (True, "plain")):
        assert fr.explain(model, torch.rand(4, 4)).path == path


def test_a_batch_in_parts_gives_the_result_of_the_whole(fast, monkeypatch):
    model, x = small_resnet(), torch.rand(9, 3, 16, 16)
    whole = fr.variation_pair(model, x, fr.L1(3), steps=1, seed=0)
    monkeypatch.setattr(fr.engine.network.Network, "chunks", lambda *_: 4)
    torch.testing.assert_close(fr.variation_pair(model, x, fr.L1(3), steps=1, seed=0), whole)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'reference'"), fr.use_backend("referense"):
        pass


def test_an_order_in_memory_that_changes_only_the_gradient_is_not_used():
    class Faulty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shifts = int(not x.is_contiguous())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.roll(ctx.shifts, 2)

    model = Function(lambda m, x: m.net(Faulty.apply(x)), net=small_resnet())
    x, y = torch.rand(4, 3, 8, 8), torch.arange(4)
    attack = fr.PGD(fr.L2(1), steps=1, keep="last", random_start=False)
    with fr.use_backend("reference"):
        want = attack(model, x, y) - x
    assert (attack(model, x, y) - x - want).norm() < 0.01 * want.norm()
