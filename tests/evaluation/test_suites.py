"""The fast suite and AutoAttack against known answers, and against each other."""

import json
import logging
import sys

import pytest
import torch
from torch import nn

import fastrobust as fr
from fastrobust.attacks import autoattack
from fastrobust.attacks.boundary import Nearest
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import GIVEN, Misclassify
from tests.check_data import FOLDER
from tests.evaluation.cases import linear_case, wider
from tests.helpers import BALLS, Function, Tint, dual_norm, interior, linear

each_ball = pytest.mark.parametrize("ball", BALLS, ids=lambda ball: type(ball).__name__)


@each_ball
def test_the_search_of_least_norm_measures_a_linear_models_distance(ball, backend, device):
    weight, x = torch.randn(2, 100), interior(8, 100)
    gap = weight[1] - weight[0]
    distance = torch.linspace(0.5, 1.2, 8) * ball.eps
    x += ((-distance * dual_norm(gap, ball) - (x - 0.5) @ gap) / gap.square().sum())[:, None] * gap
    model, y = linear(weight, -weight.sum(1) / 2).to(device), torch.zeros(8, device=device).long()
    job = Nearest(Misclassify("margin", rival=GIVEN), wider(ball, 0.45), 30, keep="best")
    (found,) = search(fr.Classifier(model), x.to(device), [job], 0, y, y + 1)
    torch.testing.assert_close(job.threat.eps / found.score.cpu(), distance, rtol=0.06, atol=0)
    assert job.threat.check(found.image[:, 0].cpu(), x).all()


@each_ball
@pytest.mark.parametrize("mask", ["softmax", "8 bits"])
def test_masking_gets_a_warning_and_nearly_the_right_answer(ball, mask):
    inner, samples, threat, robust = linear_case(3, ball, scale=300, count=60)
    masked = {
        "softmax": lambda m, x: m.inner(x).softmax(1),
        "8 bits": lambda m, x: m.inner((x * 255).round() / 255),
    }
    with pytest.warns(UserWarning, match="masked gradients"):
        report = fr.evaluate(Function(masked[mask], inner=inner), samples, {"t": threat})
    assert "escalated" in report.attacks["t"]
    assert report.union <= robust.float().mean() + 0.15


def test_masking_late_in_the_data_set_is_found():
    inner, (x, y), threat, robust = linear_case(2, BALLS[0], count=200)
    x = torch.cat([x, (torch.arange(200)[:, None] >= 140).float()], 1)

    def logits(m, z):  # The last samples get a gradient that is only noise.
        pixels, offset = z[:, :-1], z[:, :-1] - z[:, :-1].detach()
        return m.inner(torch.where(z[:, -1:] > 0.5, pixels.detach() + offset.flip(1), pixels))

    with pytest.warns(UserWarning, match="masked gradients"):
        report = fr.evaluate(Function(logits, inner=inner), (x, y), {"t": threat})
    assert report.robust["t"].sum() <= robust.sum() + 2


@pytest.mark.parametrize("factor", [0.1, 1])
@pytest.mark.filterwarnings("error")
def test_16_bit_searches_raise_no_false_alarm(factor):
    model, samples, threat, robust = linear_case(10, BALLS[0])
    report = fr.evaluate(model, samples, {"t": wider(threat, factor)}, precision="bf16")
    assert factor < 1 or torch.equal(report.robust["t"], robust)


def test_a_users_threat_finds_an_unlikely_class_that_is_near():
    class Cube(fr.Linf):
        pass

    weight, x = 0.1 * torch.randn(100, 64), interior(5, 64)
    weight[99] *= 100
    bias = -weight.sum(1) / 2 + 3 * (torch.arange(100) == 0) - 12 * (torch.arange(100) == 99)
    report = fr.evaluate(linear(weight, bias), (x, [0] * 5), Cube(0.05))
    assert (report.clean, report.union) == (1, 0)


def test_a_threat_without_a_gradient_is_searched_blind():
    class Coarse(Tint):
        def render(self, shift, x):
            return (super().render(shift, x) * 255).byte() / 255

    model, x = linear(torch.tensor([[0.0], [1]]), torch.tensor([0.6, 0])), interior(4, 1, 1, 1)
    with pytest.warns(UserWarning, match="never had a usable gradient"):
        assert (
            fr.evaluate(model, (x, [0] * 4), fr.PGD(Coarse(0.2), steps=1, random_start=False)).union
            == 0
        )


def test_a_model_that_flips_a_coin_is_known_to_be_random():
    inner, samples, *_ = linear_case(3, BALLS[0])
    model = Function(lambda m, x: m.inner(x.flip(1) if torch.rand(()) < 0.1 else x), inner=inner)
    with pytest.warns(UserWarning, match="random"):
        assert fr.evaluate(model, samples, []).clean == 0.95


@pytest.fixture
def brief(monkeypatch):
    """AutoAttack with few steps and queries, which a linear model needs no more of."""
    pytest.importorskip("pyautoattack")
    make = autoattack.Member._attack

    def shortened(*args):
        attack = make(*args)
        attack.square.n_queries, attack.fab.n_iter = 20, 10
        for apgd in (attack.apgd, attack.apgd_targeted):
            apgd.n_iter = apgd.n_iter_orig = 20
        return attack

    monkeypatch.setattr(autoattack.Member, "_attack", shortened)


@each_ball
@pytest.mark.parametrize(
    ("classes", "shape", "stages", "note"),
    [
        (10, (3, 8, 8), "apgd-ce apgd-t fab-t square", "AutoAttack"),
        (5, (1, 6, 9), "apgd-ce apgd-t fab-t square", "had only 4 target classes"),
        (3, (2, 3, 3), "apgd-ce apgd-dlr fab-t", "apgd-dlr replaced apgd-t"),
        (2, (40,), "apgd-ce fab-t", "square was skipped"),
    ],
)
def test_autoattack_runs_on_any_model_and_names_what_changed(
    ball, classes, shape, stages, note, brief, device
):
    model, (x, y), threat, robust = linear_case(classes, ball, shape=shape, count=20)
    x = x.double().to(memory_format=torch.channels_last) if x.ndim == 4 else x
    report = fr.evaluate(model.to(device), (x, y.int()), {"t": threat}, suite="autoattack")
    shares = report.after_each_stage("t")
    assert " ".join(shares).startswith(stages)
    assert note in report.attacks["t"]
    assert list(shares.values())[-1] == report.union
    assert (report.robust["t"] >= robust).all()
    assert report.robust["t"].sum() <= robust.sum() + 1
    assert min(report.passes["t"]) > 0


def test_autoattack_leaves_no_trace(brief, backend, capsys):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 7, 10))
    x = interior(4, 3, 8, 9)
    y, before, tracer = model(x).argmax(1), torch.get_rng_state(), sys.gettrace()
    sys.settrace(mine := lambda *event: None)
    try:
        report = fr.evaluate(model, (x, y), {"t": fr.L2(0.01)}, suite="autoattack", seed=0)
        assert sys.gettrace() is mine
    finally:
        sys.settrace(tracer)
    assert report.columns["t"].stages[-1].forward > 0
    assert torch.equal(torch.get_rng_state(), before)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert not logging.getLogger("auto-attack").handlers
    assert capsys.readouterr() == ("", "")


def test_autoattacks_own_warnings_reach_the_report(brief):
    inner, samples, threat, _ = linear_case(10, BALLS[0], count=10)
    model = Function(lambda m, x: m.inner(x).softmax(1), inner=inner)
    with pytest.warns(UserWarning, match="probabilit"):
        report = fr.evaluate(model, samples, {"t": threat}, suite="autoattack")
    said = "Under 't', AutoAttack says: it seems that the output is a probability distribution"
    assert sum(warning.startswith(said) for warning in report.warnings) == 1


def test_autoattack_is_a_configured_attack_too(brief):
    model, (x, y), threat, robust = linear_case(10, BALLS[0], shape=(3, 8, 8), count=20)
    z = fr.AutoAttack(threat)(model, x, y)
    assert threat.check(z, x).all()
    assert torch.equal(model(z).argmax(1) == y, robust)
    assert torch.equal(fr.evaluate(model, (x, y), {"t": fr.AutoAttack(threat)}).robust["t"], robust)


def test_only_what_autoattack_attacked_bears_its_name(brief):
    model, samples, threat, _ = linear_case(10, BALLS[0], shape=(3, 8, 8), count=10)
    assert "AutoAttack" not in str(fr.evaluate(model, samples, threat))
    report = fr.evaluate(model, samples, {"t": Tint(0.01)}, suite="autoattack")
    assert report.attacks["t"].startswith("Tint(eps=0.01): the fast suite")


def stored_case(shared, model, norm, count, **options):
    """The first images of a stored AutoAttack run: our report, and how many it left standing."""
    images, networks = shared
    cases = map(json.loads, (FOLDER / "expected" / "autoattack.jsonl").read_text().splitlines())
    case = next(c for c in cases if (c["model"], c["norm"]) == (model, norm))
    samples = images.load("mnist" if "lenet" in model else "cifar10", "test")
    fallen = {i for rows in (case["misclassified"], *case["broken_by"].values()) for i in rows}
    threat = getattr(fr, norm)(case["eps"])
    report = fr.evaluate(networks.load(model), samples, threat, limit=count, seed=0, **options)
    return round(report.union * count), len(set(range(count)) - fallen)


@pytest.mark.parametrize("norm", ["Linf", "L2", "L1"])
@pytest.mark.filterwarnings("error")
def test_the_fast_suite_matches_autoattack_where_gradients_are_honest(shared, norm):
    ours, theirs = stored_case(shared, "resnet32-linf", norm, 24)
    assert ours <= theirs + 1


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_the_fast_suite_escalates_and_matches_autoattack_where_they_are_not(shared, norm):
    with pytest.warns(UserWarning, match="masked gradients"):
        ours, theirs = stored_case(shared, "lenet-linf", norm, 24)
    assert ours <= theirs + 1


def test_masking_is_found_at_a_small_radius_too(shared):
    x, y = (t[[45, 80, 111, *range(46, 75)]] for t in shared[0].load("mnist", "test"))
    with pytest.warns(UserWarning, match="masked gradients"):
        report = fr.evaluate(shared[1].load("lenet-linf"), (x, y), {"t": fr.L1(1)}, seed=0)
    assert not report.robust["t"][:3].any()  # AutoAttack's FAB breaks them.


def test_autoattack_matches_its_stored_result(shared):
    ours, theirs = stored_case(shared, "lenet-linf", "L2", 12, suite="autoattack")
    assert abs(ours - theirs) <= 1
