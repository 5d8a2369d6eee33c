"""On linear models, away from the box's edges, every measure is known."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust import analysis
from fastrobust.analysis.runs import Sweep
from fastrobust.evaluation.combine import Spread, Summary
from tests.helpers import dual_norm, interior, linear, small_resnet

BALLS = [fr.L2(0.1), fr.L1(0.1), fr.Linf(0.05)]


def data(count=12, width=8, classes=3):
    return interior(count, width), torch.arange(count) % classes


def top(weight):
    return torch.linalg.matrix_norm(weight, 2).item()


def test_the_variation_in_l2_is_the_diameter_times_the_top_singular_value(backend):
    weight = torch.randn(3, 8)
    found = analysis.variation(linear(weight), data(), fr.L2(0.1), batch_size=5)
    torch.testing.assert_close(
        found.samples["L2(0.1)"], torch.full([12], 0.2 * top(weight)), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("ball", BALLS, ids=repr)
def test_the_lemmas_enclose_the_exact_variation_and_the_search_reaches_it(ball):
    weight = torch.randn(3, 8)
    lower, exact, upper = analysis.linear_bounds(weight, ball, ball).source
    best = analysis.variation(linear(weight), data(40), ball).samples[repr(ball)].max()
    assert lower <= exact <= upper * (1 + 1e-9)
    assert best == pytest.approx(exact, rel=0.01)


def test_the_lemmas_give_the_papers_slopes():
    weight = torch.diag(torch.tensor([3.0, 2, 2, 1]))
    slopes = {
        (fr.L2(0.1), fr.L2(0.5)): 3 * 5,
        (fr.L1(0.1), fr.L1(0.5)): 2 * 3 * 5,
        (fr.Linf(0.1), fr.Linf(0.5)): 2 * 3 * 5,
        (fr.L2(0.1), fr.Linf(0.2)): 3 * 2 * 2,
        (fr.Linf(0.1), fr.L2(0.1)): 3 * 2,
    }
    for balls, slope in slopes.items():
        assert analysis.linear_bounds(weight, *balls).slope == pytest.approx(slope)
    assert analysis.linear_bounds(torch.randn(2, 30), fr.Linf(0.1), fr.L2(1)).source.exact is None


def test_the_variation_of_features_and_of_a_union():
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3))
    found = analysis.variation(model, data(), [fr.L2(0.1), fr.L2(0.2)], layer=fr.input_of("1"))
    assert found.value == pytest.approx(0.4 * top(model[0].weight), rel=0.01)


def test_the_slope_is_the_largest_ratio_among_the_models():
    weights = [torch.randn(3, 8) for _ in range(4)]
    models = lambda: (linear(weight) for weight in [*weights, torch.zeros(3, 8)])  # noqa: E731
    same = analysis.expansion(models(), data(), fr.L2(0.05), fr.L2(0.2))
    assert same.slope == pytest.approx(4, rel=0.01)
    columns = [torch.randn(3, 1) * torch.randn(8) for _ in range(4)]  # Rank one: no local optima.
    other = analysis.expansion(map(linear, columns), data(), fr.L2(0.05), fr.Linf(0.05))
    ratios = [w[0].abs().sum() / w[0].norm() for w in columns]
    assert other.slope == pytest.approx(max(ratios).item(), rel=0.01)


def test_random_networks_are_xavier_normal():
    first, second = analysis.randomized(nn.Linear(300, 500), 2, seed=0)
    assert first.weight.std().item() == pytest.approx((2 / 800) ** 0.5, rel=0.02)
    assert first.bias.std().item() == pytest.approx(1, rel=0.1)
    assert not torch.equal(first.weight, second.weight)


@pytest.mark.parametrize(("target", "gap"), [(0.3, 0.2), (0.1, 0), (0.05, 0)])
def test_the_hausdorff_estimate_between_nested_balls(target, gap):
    weight = torch.randn(3, 8)
    found = analysis.hausdorff(linear(weight), data(), fr.L2(0.1), fr.L2(target))
    assert found.value == pytest.approx(gap * top(weight), abs=0.004 * top(weight))


def exact_loss(weight, x, y, ball):
    slope = weight[1 - y] - weight[y]
    return F.softplus((slope * x).sum(1) + ball.eps * dual_norm(slope, ball)).mean().item()


def test_the_loss_gap_of_two_linear_classes():
    weight, (x, y), source = 3 * torch.randn(2, 8), data(classes=2), fr.Linf(0.02)
    targets = [fr.Linf(0.1), fr.Linf(0.02), fr.L2(0.2), fr.L1(0.3)]
    found = analysis.loss_gap({"a": linear(weight)}, (x, y), source, targets)
    assert len(found.points) == 4
    for point in found.points:
        want = exact_loss(weight, x, y, getattr(fr, point.threat)(point.radius))
        assert point.loss == pytest.approx(want, rel=1e-3)
        assert point.gap == pytest.approx(want - exact_loss(weight, x, y, source), abs=2e-3)


def test_a_predicted_loss_stands_beside_the_measured_one():
    weight, (x, y), source = 3 * torch.randn(2, 8), data(classes=2), fr.L2(0.1)
    targets = {"wide": fr.L2(0.3), "narrow": fr.Linf(0.001)}
    found = analysis.predict_loss(linear(weight), (x, y), source, targets, [3, 1])
    own = exact_loss(weight, x, y, source)
    assert found.predicted["wide"] == pytest.approx(own + 2**0.5 * 3 * 0.2 * top(weight), rel=0.01)
    want = {"wide": exact_loss(weight, x, y, targets["wide"]), "narrow": own}
    assert found.measured == pytest.approx(want, rel=1e-3)


# Tables 3 and 4 of Dai et al. (2022): the slopes, and by model the variation, loss and predictions.
TABLES = [
    ((1.72, 1.00, 1.29), 4.90, 0.93, (12.85, 7.86, 9.87)),
    ((1.72, 1.00, 1.29), 0.98, 1.26, (3.64, 2.64, 3.05)),
    ((16.2, 1.15, 14.4), 0.78, 0.64, (18.52, 1.91, 16.51)),
    ((16.2, 1.15, 14.4), 0.20, 0.85, (5.38, 1.16, 4.88)),
]


@pytest.mark.parametrize(("slopes", "variation", "loss", "published"), TABLES)
def test_the_prediction_gives_the_papers_tables(slopes, variation, loss, published):
    found = analysis.LossPrediction(loss, variation, dict(zip("abc", slopes, strict=True)))
    for got, want, slope in zip(found.predicted.values(), published, slopes, strict=True):
        assert got == pytest.approx(want, abs=0.01 + 0.005 * 2**0.5 * slope)  # Their rounding.


def test_in_the_gaussian_experiment_the_gap_falls_as_lambda_grows(tmp_path):
    lambdas = {"linf": (0, 0.1, 0.5), "l2": (0, 1, 5)}
    sizes = {"epochs": 5, "samples": 400, "random_models": 2}
    found = analysis.gaussian(lambdas=lambdas, radii=[0.05], seed=0, **sizes)
    for curve in (*found.curves.values(), *found.held_out.values()):
        for threat in ("Linf", "L2"):
            gaps = [point.gap for point in curve.points if point.threat == threat]
            assert gaps[0] > gaps[2] > 0
    assert found.expansions["l2"]["l2"].slope == pytest.approx(5, rel=0.15)
    found.figure(tmp_path / "all.png")
    assert len(found.data()) == 24


def test_results_print_store_and_draw_any_name_as_text(tmp_path):
    model, samples, name = linear(torch.randn(3, 8)), data(), r"_a $\bad{$ b"
    ball, few = fr.L2(0.1), {"steps": 3}
    results = [
        analysis.variation(model, samples, {name: ball}, **few),
        analysis.loss_gap({name: model}, samples, ball, [ball], **few),
        analysis.predict_loss(model, samples, ball, {name: ball}, 1, **few),
        analysis.expansion({name: model}, samples, ball, ball, **few),
        analysis.hausdorff(model, samples, ball, ball, **few),
        analysis.linear_bounds(torch.randn(2, 30), ball, fr.Linf(0.1)),
    ]
    for number, result in enumerate(results):
        assert (name in str(result)) == (number < 4)
        result.to_json(tmp_path / "r.json")
        assert json.loads((tmp_path / "r.json").read_text()) == result.data()
        result.figure(tmp_path / "r.svg")
        assert ("_a " in (tmp_path / "r.svg").read_text()) == (number < 3)


@pytest.mark.parametrize("threat", [fr.StAdv(0.1), fr.Linf(0.03)], ids=repr)
def test_a_measure_leaves_the_model_alone_and_ignores_the_batch_size(threat):
    model, samples = small_resnet().train(), (torch.rand(6, 3, 8, 8), torch.arange(6))
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    whole, parts = (
        analysis.variation(model, samples, threat, steps=2, batch_size=size, seed=0)
        for size in (6, 4)
    )
    assert whole.value == pytest.approx(parts.value, rel=0.02)
    assert analysis.variation(model, samples, threat, steps=20, seed=0).value > whole.value > 0
    assert analysis.hausdorff(model, samples, fr.Linf(1e-4), threat, steps=3, seed=0).value > 0
    assert model.training
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


REFUSED = {
    "several models": lambda m, d: analysis.expansion(m, d, BALLS[0], BALLS[1]),
    "at least one model": lambda m, d: analysis.expansion([], d, BALLS[0], BALLS[1]),
    "at least one threat": lambda m, d: analysis.variation(m, d, []),
    "one slope for each": lambda m, d: analysis.predict_loss(m, d, BALLS[0], BALLS, [1, 2]),
    "must name each target": lambda m, d: analysis.LossPrediction(1.0, 0.5, [2.0]),
    "list of targets": lambda m, d: analysis.loss_gap(m, d, BALLS[0], BALLS[1]),
    "takes Linf, L2 or L1": lambda m, d: analysis.linear_bounds(m[1], BALLS[0], fr.StAdv(0.1)),
    "A source must be": lambda m, d: analysis.gaussian(lambdas={"l1": [0]}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message](linear(torch.randn(3, 8)), data())


@pytest.mark.filterwarnings("error")
def test_many_long_names_stay_apart_and_leave_the_panels_their_room():
    names = [f"run {n}," + "setting=1," * 9 for n in range(16)]
    cells = {name: {"clean": Spread(0.5, 0.1, 2), "union": Spread(0.2, 0.1, 2)} for name in names}
    curves = analysis.curves({name: [{"epoch": 1, "loss": 1.0}] for name in names}).figure()
    bars = Sweep(Summary(cells, [])).figure()
    assert len({(line.get_color(), line.get_linestyle()) for line in curves.axes[0].lines}) == 16
    assert len({(bar.get_facecolor(), bar.get_hatch()) for bar in bars.axes[0].patches}) == 16
    for figure in curves, bars:
        figure.draw_without_rendering()
        panel, names = (part.get_window_extent() for part in (*figure.axes, *figure.legends))
        assert panel.width > 2 * figure.dpi
        assert panel.x1 < names.x0
        assert all(figure.bbox.contains(*corner) for corner in names.corners())
