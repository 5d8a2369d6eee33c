import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from tests.helpers import interior, linear, saturated, small_resnet

THREAT = fr.L2(0.5)


@pytest.mark.parametrize("threat", [fr.Linf(0.03), THREAT, fr.L1(4)], ids=repr)
@pytest.mark.parametrize("layer", [None, fr.input_of("classifier")], ids=repr)
def test_loss_and_weight_gradients_match_the_formula(threat, layer, batch, backend, searches):
    x, y = batch
    model = small_resnet().to(x.device)
    twin, objective = copy.deepcopy(model), fr.ATVR(threat, lam=0.7, layer=layer)
    with fr.engine.state.exact(x.device):
        loss = objective(model, x, y)
        loss.backward()

        ((_, (attack, pair)),) = searches  # One search for all three points.
        features = []
        twin.classifier.register_forward_pre_hook(lambda _, args: features.append(args[0]))
        logits = [twin(z) for z in (attack.image[:, 0], pair.image[:, 0], pair.image[:, 1])]
        h = logits if layer is None else features
        variation = (h[1] - h[2]).square().sum(1).sqrt().mean()
        want = F.cross_entropy(logits[0], y) + 0.7 * variation
        want.backward()

    torch.testing.assert_close(loss, want)
    got, wanted = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, twin))
    assert (got - wanted).norm() < 1e-3 * wanted.norm()
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict()
    )  # BatchNorm moved three times.
    assert objective.metrics["variation"] == pytest.approx(variation.item(), rel=1e-4)
    assert all(threat.check(z, x).all() for z in (attack.image[:, 0], *pair.image.unbind(1)))


def test_equals_its_closed_form_on_a_linear_model(backend):
    v, x, y = torch.randn(20), interior(6, 20), torch.zeros(6, dtype=torch.long)
    loss = fr.ATVR(fr.Linf(0.05), lam=2)(linear(torch.stack([0 * v, v])), x, y)
    reach = 0.05 * v.abs().sum()
    torch.testing.assert_close(loss, F.softplus(x @ v + reach).mean() + 2 * 2 * reach)


def test_objectives_add_and_scale_within_one_search(batch, searches):
    model = small_resnet().to(batch[0].device)
    objective = 2 * sum(
        [fr.AT(THREAT), fr.AT(fr.Linf(0.03), steps=3) * 0.25, 3 * fr.Variation(THREAT)]
    )
    loss, m = objective(model, *batch), objective.metrics
    assert [len(jobs) for jobs, _ in searches] == [3]
    assert loss.item() == pytest.approx(
        2 * m["adversarial_loss"] + 0.5 * m["adversarial_loss_2"] + 6 * m["variation"]
    )
    assert m["loss"] == loss.item()


def test_lam_zero_is_plain_adversarial_training(batch):
    models = [small_resnet().to(batch[0].device)]
    models.append(copy.deepcopy(models[0]))
    assert fr.ATVR(THREAT, lam=0)(models[0], *batch, seed=1) == fr.AT(THREAT)(
        models[1], *batch, seed=1
    )
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_the_one_step_variant_crosses_the_ball_and_warns_for_linf(searches):
    v, x = torch.randn(400), interior(6, 400)
    fr.ATVR(THREAT, lam=1, steps=1)(linear(torch.stack([0 * v, v])), x, [0] * 6)
    ((_, (attack, _)),) = searches
    assert ((attack.image[:, 0] - x) @ v > 0.7 * 0.5 * v.norm()).all()
    with pytest.warns(UserWarning, match="l2 only"):
        fr.ATVR(fr.Linf(0.03), lam=1, steps=1)


def test_a_train_mode_search_runs_each_lane_alone_and_leaves_the_statistics():
    model, seen = small_resnet(), []
    model.bn1.register_forward_hook(lambda m, args, _: seen.append((m.training, len(args[0]))))
    fr.ATVR(THREAT, lam=1, steps=2, search_mode="train")(model, saturated(8, 3, 8, 8), range(8))
    assert [entry for entry in seen if entry[1] > 2] == [(True, 8)] * (3 * 2 + 3)
    assert model.bn1.num_batches_tracked == 3


def test_weights_get_gradients_under_autocast(batch, backend):
    model = small_resnet().to(batch[0].device)
    with torch.autocast(batch[0].device.type, torch.bfloat16):
        loss = fr.ATVR(THREAT, lam=1, steps=2)(model, *batch)
    loss.backward()
    assert all(p.grad.abs().sum() > 0 for p in model.parameters())


def test_a_constant_model_has_finite_gradients():
    model = linear(torch.zeros(3, 4), torch.ones(3))
    fr.ATVR(THREAT, lam=1)(model, interior(2, 4), [0, 1]).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_soft_labels_weigh_the_loss():
    model, x, y = nn.Linear(4, 3), interior(2, 4), torch.tensor([[0.7, 0.2, 0.1], [0, 0.4, 0.6]])
    torch.testing.assert_close(fr.AT(fr.L2(0))(model, x, y), F.cross_entropy(model(x), y))


def test_state_round_trips():
    first, second = fr.ATVR(THREAT, lam=1), fr.ATVR(THREAT, lam=1)
    first.terms[1][1].strength = 0.25
    second.load_state_dict(first.state_dict())
    assert second.terms[1][1].strength == 0.25
    with pytest.raises(ValueError, match="2 terms"):
        fr.AT(THREAT).load_state_dict(first.state_dict())


def test_lam_must_be_given_and_not_negative():
    with pytest.raises(TypeError, match="lam"):
        fr.ATVR(THREAT)
    with pytest.raises(ValueError, match="lam must be"):
        fr.ATVR(THREAT, lam=-1)
