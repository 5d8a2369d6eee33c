"""Each objective against a direct transcription of its formula, at the points that it found."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from tests.helpers import Tint, dual_norm, interior, linear, saturated, small_resnet, smooth

L1, L2, LINF = BALLS = [fr.L1(4), fr.L2(0.5), fr.Linf(0.03)]
MIXED = [LINF, fr.DeepFool(fr.Linf(0.05), steps=3), fr.CW2(steps=5, lr=0.2, rounds=6)]


def ce(logits, y):
    return -logits.log_softmax(1)[range(len(y)), y]


def kl(p, q):
    return (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1)


def rex(beta):
    def formula(logits, y):
        risks = [ce(each, y).mean() for each in logits]
        mean = sum(risks) / len(risks)
        return mean + beta * sum((risk - mean) ** 2 for risk in risks) / (len(risks) - 1)

    return formula


def worst(logits, y):
    return torch.stack([ce(each, y) for each in logits]).max(0).values.mean()


def trades(logits, y):
    return ce(logits[0], y).mean() + 6 * kl(*logits[:2]).mean()


def ramp(logits, y):
    l1, linf = logits
    return worst(logits, y) + 2 * kl(linf, l1)[linf.argmax(1) == y].mean()


def with_variation(formula, lam):
    return lambda z, y: formula(z[:-2], y) + lam * (z[-2] - z[-1]).norm(dim=1).mean()


# The objective, whether it reads the clean images, and its value from each pass's logits.
CASES = {
    "Avg": (lambda: fr.Avg(BALLS), True, rex(0)),
    "Avg without clean": (lambda: fr.Avg([L2, Tint(0.1)], clean=False), False, rex(0)),
    "Max": (lambda: fr.Max(BALLS), False, worst),
    "MSD": (lambda: fr.MSD(BALLS), False, worst),
    "REx": (lambda: fr.REx(BALLS, beta=10), True, rex(10)),
    "REx on mixed attacks": (lambda: fr.REx(MIXED, beta=4), True, rex(4)),
    "REx with variation": (
        lambda: fr.REx(BALLS) + 0.5 * fr.Variation(L2),
        True,
        with_variation(rex(10), 0.5),
    ),
    "MSD with variation": (
        lambda: fr.MSD(BALLS) + 2 * fr.Variation(L1, steps=4),
        False,
        with_variation(worst, 2),
    ),
    "TRADES": (lambda: fr.TRADES(LINF), True, trades),
    "TRADESVR": (lambda: fr.TRADESVR(L2, lam=0.3), True, with_variation(trades, 0.3)),
    "EAT": (lambda: fr.EAT([LINF, L1]), False, worst),
    "RAMP": (lambda: fr.RAMP([L1, fr.Linf(0.01)], lam=2), False, ramp),
}


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.fixture
def settled(batch):
    """A network that gets most of a batch right in either mode."""
    model, x = small_resnet().to(batch[0].device), batch[0]
    for _ in range(30):
        y = model(x).argmax(1)
    return model, x, torch.cat([(y[:2] + 1) % 10, y[2:]])


@pytest.mark.parametrize("name", CASES)
def test_loss_and_weight_gradients_match_the_formula(name, settled, backend, searches):
    (model, x, y), (make, clean, formula) = settled, CASES[name]
    twin = copy.deepcopy(model)
    with fr.engine.state.exact(x.device):
        (loss := make()(model, x, y)).backward()
        ((_, results),) = searches  # One search for all the points.
        points = [z for found in results for z in found.image.unbind(1)]
        (want := formula([twin(z) for z in [x] * clean + points], y)).backward()
    assert not any(torch.equal(z, x) for z in points)
    torch.testing.assert_close(loss, want)
    assert (gradient(model) - gradient(twin)).norm() < 1e-3 * gradient(twin).norm()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())  # A pass for each domain.


@pytest.mark.parametrize("name", CASES)
def test_a_batch_in_parts_gives_the_whole_batchs_gradient(name):
    model, x = smooth(), saturated(11, 3, 4, 4)
    y, twin = model(x).argmax(1), copy.deepcopy(model)
    y[:3] = (y[:3] + 1) % 5
    whole, parted = CASES[name][0](), CASES[name][0]()
    (want := whole(twin, x, y, seed=1)).backward()
    torch.testing.assert_close(
        parted.backward(model, x, y, parts=3, seed=1), want, rtol=1e-3, atol=0
    )
    assert (gradient(model) - gradient(twin)).norm() < 5e-3 * gradient(twin).norm()
    assert parted.metrics == pytest.approx(whole.metrics, rel=2e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_parts_keep_their_dropout_and_move_batchnorm_once(autocast, searches):
    model = nn.Sequential(nn.BatchNorm1d(48), nn.Dropout(0.5), smooth())
    x, y, twin = interior(12, 48), torch.arange(12) % 5, copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        torch.manual_seed(3)
        loss = fr.REx([L2], beta=50).backward(model, x, y, parts=2, seed=0)
        torch.manual_seed(3)
        points = (results[0].image[:, 0] for _, results in searches)
        parts = [(twin(part), twin(z)) for part, z in zip(x.chunk(2), points, strict=True)]
    (
        want := rex(50)([torch.cat(domain).float() for domain in zip(*parts, strict=True)], y)
    ).backward()
    torch.testing.assert_close(loss, want)
    assert (gradient(model) - gradient(twin)).norm() < (0.02 if autocast else 1e-4) * gradient(
        twin
    ).norm()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_each_domains_loss_and_accuracy_are_reported(searches):
    model, x = smooth(), interior(16, 48)
    y, objective = model(x).argmax(1), fr.REx([L1, LINF, fr.Linf(0.1), MIXED[2]])
    objective(model, x, y)
    points = [x, *(found.image[:, 0] for found in searches[0][1])]
    for name, z in zip(["clean", "l1", "linf", "linf_2", "cw2"], points, strict=True):
        assert objective.metrics[f"{name}_loss"] == pytest.approx(ce(model(z), y).mean().item())
        assert objective.metrics[f"{name}_accuracy"] == (model(z).argmax(1) == y).sum() / 16
    named = fr.Avg({"mine": L2}) + fr.Avg({"other": L1})
    named(model, x, F.one_hot(y, 5) * 0.9 + 0.02)
    assert {"mine_loss", "clean_loss", "other_loss_2", "clean_loss_2"} < set(named.metrics)


@pytest.mark.parametrize("threat", [fr.Linf(0.05), fr.L2(0.3), fr.L1(0.4)], ids=repr)
def test_the_search_of_trades_starts_near_and_ends_at_an_extreme(threat, searches):
    weight, x = torch.randn(2, 48), interior(16, 48)
    fr.TRADES(threat, steps=30)(linear(weight), x, [0] * 16)
    fr.TRADES(threat, steps=2, step_size=1e-9)(linear(weight), x, [0] * 16)
    far, near = (results[0].image[:, 0] - x for _, results in searches)
    reach = threat.eps * dual_norm(weight[1] - weight[0], threat)
    torch.testing.assert_close(
        (far @ (weight[1] - weight[0])).abs(), reach.expand(16), rtol=1e-2, atol=0
    )
    assert 3e-4 < near.abs().mean() < 2e-3


def test_eat_draws_in_proportion_to_the_error_and_remembers_it():
    weight, x = torch.tensor([[0.0], [1.0]]), torch.linspace(0.5, 0.9, 40)[:, None]
    model, y = linear(weight, torch.tensor([0, -0.495])), torch.ones(40, dtype=torch.long)
    threats = {"narrow": fr.Linf(0.1), "wide": fr.L1(0.308)}  # They break 10 and 30 of the 40.
    objective, drawn = fr.EAT(threats, steps=1), []
    for seed in range(300):
        objective(model, x, y, seed=seed)
        drawn.append("wide_loss" in objective.metrics)
    assert sum(drawn) / 300 == pytest.approx(0.75, abs=0.07)
    assert (objective.memory[:, 0] / objective.memory[:, 1]).tolist() == [0.25, 0.75]
    fresh = fr.EAT(threats)
    fresh.load_state_dict(json.loads(json.dumps(objective.state_dict())))
    assert torch.equal(fresh.memory, objective.memory)
    with pytest.raises(ValueError, match="another objective"):
        fr.AT(L2).load_state_dict(objective.state_dict())


def test_eat_returns_to_a_threat_that_has_made_no_errors():
    objective = fr.EAT([LINF, L1])
    objective.memory = torch.tensor([[0.0, 16], [50, 500]]).double()
    assert objective.searches[0] in [objective.choose(seed)[0] for seed in range(20)]


def test_parts_work_with_a_term_that_has_no_gradient():
    model, x = smooth(), interior(6, 48)
    model[1].requires_grad_(False)
    fr.ATVR(L2, lam=1, layer="2").backward(model, x, [0] * 6, parts=2)
    assert model[3].weight.grad.any()


def test_ramp_has_no_pairing_when_no_sample_withstands_its_source():
    model, x = smooth(), interior(6, 48)
    objective = fr.RAMP([fr.Linf(0.4), L1])
    objective(model, x, model(x).argmin(1)).backward()
    assert objective.metrics["pairing"] == 0
    assert gradient(model).isfinite().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fr.REx([L2], clean=False), "needs two domains"),
        (lambda: fr.REx(BALLS, beta=-1), "beta must be"),
        (lambda: fr.REx(L2), "a list of threats"),
        (lambda: fr.Avg([0.3]), "Expected a threat"),
        (lambda: fr.Avg({"clean": L2}), "other than 'clean'"),
        (lambda: fr.RAMP(BALLS), "pairs two threats"),
        (lambda: fr.TRADES(fr.CW2()), "only looks for any wrong class"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
