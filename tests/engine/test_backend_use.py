"""The library under other people's code."""

import pytest
import torch
from torch import nn

import fastrobust as fr
from tests.helpers import BALLS, Function, dual_norm, interior, linear, saturated, small_resnet


def respond(model, x):
    x = x.clone().requires_grad_()
    (logits := model(x)).square().sum().backward()
    return logits.detach(), x.grad


@pytest.mark.parametrize("data", ["pixels", "normalized"])
def test_accelerate_is_the_model_in_eval_mode_without_weight_gradients(data, backend, device):
    model = fr.Classifier(small_resnet(), mean=0.5, std=0.25, data=data).to(device)
    batches = [
        torch.rand(shape, device=device) for shape in [(4, 3, 8, 8), (1, 3, 8, 8), (3, 3, 6, 10)]
    ]
    for _ in range(2):
        with fr.engine.state.exact(device):
            with fr.accelerate(model.train()) as fast:
                with torch.inference_mode():
                    first = fast(batches[0])
                got = [respond(fast.train(), x) for x in batches]
                assert fast(batches[0][:0]).shape == (0, 10)
            assert model.module.bn1.training
            assert all(p.requires_grad and p.grad is None for p in model.parameters())
            want = [respond(model.eval(), x) for x in batches]
        torch.testing.assert_close((first, got), (want[0][0], want), rtol=1e-3, atol=1e-4)
        model.zero_grad()
        model.module.conv1.weight.data *= -1
    with fr.accelerate(model) as fast, torch.no_grad():
        model.module.conv1.weight.neg_()
        with pytest.raises(RuntimeError, match="have changed"):
            fast(batches[0])
    with pytest.raises(RuntimeError, match="only inside"):
        fast(batches[0])


def test_accelerate_hands_a_model_that_mixes_its_batch_the_whole_of_it():
    model = Function(lambda self, x: self.net(x - x.mean(0)), net=linear(torch.randn(3, 4)))
    with fr.accelerate(model) as fast:
        for x in (torch.rand(2, 4), torch.rand(5, 4)):
            torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("threat", BALLS, ids=repr)
def test_the_public_ops_compile_whole(threat, backend, device):
    def attack(z, x, grad, flow):
        stepped = fr.ops.step(fr.ops.project(z, x, threat), x, grad, threat, 0.1, k=3)
        return fr.ops.warp(stepped, flow), fr.ops.topk(grad, 2)

    inputs = *torch.rand(3, 2, 3, 4, 5, device=device), 0.1 * torch.randn(2, 4, 5, 2, device=device)
    torch._dynamo.reset_code(attack.__code__)
    compiled = torch.compile(attack, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), attack(*inputs))


@pytest.mark.parametrize("threat", BALLS, ids=repr)
def test_each_image_may_have_its_own_radius(threat, backend):
    weight, x = torch.randn(2, 12), interior(4, 12)
    radii, model = (
        threat.eps * torch.tensor([0, 0.2, 1, 0.5]),
        linear(weight, torch.tensor([99.0, 0])),
    )
    z = fr.pgd(model, x, [0] * 4, threat, radii=radii, steps=100)
    assert ((z - x).norm(threat.order, dim=1) <= radii + 1e-6).all()
    gap = weight[1] - weight[0]
    torch.testing.assert_close((z - x) @ gap, radii * dual_norm(gap, threat), rtol=0.02, atol=1e-6)
    for wrong in (radii[:3], radii * 2, radii[:, None]):
        with pytest.raises(ValueError, match="one number for each image"):
            fr.pgd(model, x, [0] * 4, threat, radii=wrong)


def test_a_models_own_clamp_does_not_hide_black_and_white_pixels(backend):
    net, x = linear(torch.randn(2, 48), torch.tensor([99.0, 0])), saturated(4, 3, 4, 4)
    clamped = Function(lambda self, z: self.net(z.clamp(0, 1)), net=nn.Sequential(*net))
    attack = fr.PGD(fr.Linf(0.1), steps=5, random_start=False, keep="last")
    assert torch.equal(attack(clamped, x, [0] * 4), attack(net, x, [0] * 4))
