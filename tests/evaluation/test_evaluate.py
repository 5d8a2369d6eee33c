import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data

import fastrobust as fr
from fastrobust.evaluation.report import wilson_interval
from tests.evaluation.cases import linear_case, wider
from tests.helpers import (
    BALLS,
    Function,
    Tint,
    interior,
    linear,
    saturated,
    small_resnet,
    smooth,
)

QUICK = fr.PGD(fr.Linf(0.1), steps=2)


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: type(ball).__name__)
@pytest.mark.parametrize(
    ("classes", "scale"), [(2, 1), (3, 1), (10, 1), (10, 100), (10, 1e-3), (1000, 1)]
)
def test_verdicts_on_a_linear_model_are_exact(ball, classes, scale, device):
    model, samples, threat, robust = linear_case(classes, ball, scale)
    report = fr.evaluate(model.to(device), samples, {"t": threat}, batch_size=64, precision="fp32")
    assert torch.equal(report.robust["t"], robust)
    assert (report.clean, report.union, report.warnings) == (0.95, robust.sum().item() / 100, [])
    assert threat.check(report.examples["t"], samples[0]).all()
    assert torch.equal(model.cpu()(report.examples["t"]).argmax(1) == samples[1], robust)


def test_the_union_is_per_sample():
    """Each attack shifts one channel, and breaks its own 30% of a perfect model."""

    class OneChannel(Tint):
        def render(self, shift, x):
            return super().render(shift * torch.eye(2)[int(self.eps > 0.2)], x)

    x = torch.full((10, 2, 1, 1), 0.1)
    x[:3, 0], x[3:6, 1] = 0.4, 0.4
    model = Function(
        lambda _, x: torch.stack(
            [torch.full((len(x),), 0.5), (50 * x.flatten(1)).logsumexp(1) / 50], 1
        )
    )
    report = fr.evaluate(model, (x, [0] * 10), {"a": OneChannel(0.2), "b": OneChannel(0.21)})
    assert (report.clean, report.accuracy, report.union) == (1, {"a": 0.7, "b": 0.7}, 0.4)
    assert report.union_of("b") == 0.7
    assert str(report).splitlines()[4].split() == ["union", "40.0%", "4/10", "16.8%", "to", "68.7%"]
    with pytest.raises(ValueError, match="'c'"):
        report.union_of("a", "c")


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998).


def test_a_break_found_in_bf16_counts_only_if_it_holds_in_fp32():
    def logits(m, x):
        return m.head(x) + torch.tensor([0, 99.0 * torch.is_autocast_enabled("cpu")])

    model = Function(logits, head=linear(torch.randn(2, 4), torch.tensor([50.0, 0])))
    assert fr.evaluate(model, (interior(6, 4), [0] * 6), QUICK, precision="bf16").union == 1


def test_nan_logits_are_not_a_correct_answer():
    model = Function(lambda _, x: torch.cat([(0.55 - x).sqrt(), 0 * x - 1], 1))
    with pytest.warns(UserWarning, match="NaN"):
        report = fr.evaluate(
            model, (torch.tensor([[0.1], [0.5], [0.6]]), [0] * 3), {"t": fr.Linf(0.1)}
        )
    assert (report.correct.tolist(), report.robust["t"].tolist()) == (
        [True, True, False],
        [True, False, False],
    )


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: type(ball).__name__)
def test_dead_gradients_are_attacked_blind_and_reported(ball):
    inner, samples, threat, robust = linear_case(2, ball)
    model = Function(lambda m, x: m.inner((x * 2**16).round() / 2**16), inner=inner)
    with pytest.warns(UserWarning, match="masked gradients"):
        report = fr.evaluate(model, samples, threat)
    assert report.union <= robust.float().mean() + 0.1
    assert "Warning: Under" in str(report)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda m, x: m.inner(x).softmax(1), "probabilities"),
        (lambda m, x: m.inner(x + 0.01 * torch.randn_like(x)), "random"),
        (lambda m, x: m.inner(x - x.mean() + 0.5), "rest of its batch"),
    ],
)
def test_models_that_mislead_attacks_get_a_warning(wrap, message):
    inner, samples, *_ = linear_case(3, BALLS[0])
    with pytest.warns(UserWarning, match=message):
        report = fr.evaluate(Function(wrap, inner=inner), samples, QUICK)
    assert message in str(report)


def test_a_threat_that_leaves_its_set_is_caught():
    class Leaky(Tint):
        def project(self, shift, x):
            return shift

    model, x = small_resnet().eval(), interior(4, 3, 8, 8)
    with pytest.raises(ValueError, match=r"fail its own check\(\)"):
        fr.evaluate(model, (x, model(x).argmax(1)), Leaky(0.01))


class Listed(data.Dataset):
    def __init__(self, x, y, pack):
        self.x, self.y, self.pack = x, y, pack

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.pack(self.x[i], int(self.y[i]))


def test_verdicts_belong_to_positions_however_the_data_comes():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    x = (saturated(70, 3, 4, 4) * 255).byte()
    y = model(x / 255).argmax(1)
    attack = {"t": fr.PGD(fr.Linf(0.1), steps=1, step_size=0.03, keep="last")}  # Keeps its noise.
    want = fr.evaluate(model, (x, y), attack, seed=0)
    assert 0 < want.union < 1
    pictures = Listed(x, y, lambda x, y: (Image.fromarray(x.permute(1, 2, 0).numpy()), y))
    dicts = Listed(x, y, lambda x, y: {"id": "text", "pixel_values": x / 255, "label": y})
    for source, batch_size in [
        ((x, y), 1),
        (data.TensorDataset(x, y, y), 7),
        (pictures, 64),
        (dicts, 3),
        (list(zip(x.numpy(), y.tolist(), strict=True)), 5),
        (data.DataLoader(dicts, 16, shuffle=True, drop_last=True), 4),
    ]:
        got = fr.evaluate(model, source, attack, batch_size=batch_size, seed=0)
        torch.testing.assert_close(
            (got.examples, got.robust), (want.examples, want.robust), rtol=0, atol=0
        )
    some = data.DataLoader(dicts, 4, sampler=data.SubsetRandomSampler([9, 2, 30]))
    assert torch.equal(
        fr.evaluate(model, some, attack, seed=0).examples["t"], want.examples["t"][[2, 9, 30]]
    )
    assert torch.equal(
        fr.evaluate(model, dicts, attack, seed=0, limit=9).robust["t"], want.robust["t"][:9]
    )


def test_a_loaders_selection_is_respected_or_refused():
    model, samples = nn.Linear(4, 2), data.TensorDataset(interior(30, 4), torch.zeros(30).long())
    chosen = list(range(20, 30))
    for options in [
        {"sampler": chosen},
        {"sampler": range(20, 30)},
        {"sampler": data.WeightedRandomSampler([0] * 20 + [1] * 10, 5)},
        {"batch_sampler": [chosen[:5], chosen[5:]]},
        {"batch_sampler": data.BatchSampler(data.SubsetRandomSampler(chosen), 4, True)},
    ]:
        report = fr.evaluate(model, data.DataLoader(samples, **options), {"t": fr.L2(0)})
        assert torch.equal(report.examples["t"], samples.tensors[0][20:])
    with pytest.raises(TypeError, match="Subset"):
        fr.evaluate(
            model, data.DataLoader(samples, sampler=data.DistributedSampler(samples, 2, 0)), QUICK
        )


def test_classes_ruled_out_by_minus_infinity_change_nothing(backend):
    inner, samples, threat, robust = linear_case(3, BALLS[0])
    model = Function(
        lambda m, x: nn.functional.pad(m.inner(x), (0, 2), value=-torch.inf), inner=inner
    )
    report = fr.evaluate(model, samples, {"t": threat})
    assert (report.robust["t"].tolist(), report.warnings) == (robust.tolist(), [])


def test_noise_that_was_switched_on_since_the_last_evaluation_is_noticed():
    inner, samples, *_ = linear_case(3, BALLS[0])
    model = Function(
        lambda m, x: m.inner(x + m.sigma[0] * torch.randn_like(x)), inner=inner, sigma=[0.0]
    )
    assert not fr.evaluate(model, samples, QUICK).warnings
    model.sigma[0] = 0.1
    with pytest.warns(UserWarning, match="random"):
        fr.evaluate(model, samples, QUICK)


def test_bad_data_and_names_are_refused():
    model, x, y = nn.Linear(4, 2), interior(5, 4), [0] * 5
    with pytest.raises(ValueError, match="random transforms"):
        fr.evaluate(model, Listed(x, y, lambda x, y: (x * torch.rand(()), y)), QUICK)
    with pytest.raises(ValueError, match=r"keys \['a', 'b'\]"):
        fr.evaluate(model, Listed(x, y, lambda x, y: {"a": x, "b": y}), QUICK)
    with pytest.raises(ValueError, match="no samples"):
        fr.evaluate(model, Listed([], [], None), QUICK)
    with pytest.raises(TypeError, match="must be a pair"):
        fr.evaluate(model, x, QUICK)
    with pytest.raises(ValueError, match="Name them in a dict"):
        fr.evaluate(model, (x, y), [fr.L2(1), fr.L2(1 + 1e-9)])


def test_groups_overlap_and_each_is_a_union():
    model, samples, cube, _ = linear_case(3, BALLS[0])
    threats = {"linf": cube, "l2": fr.L2(5 * cube.eps), "l1": fr.L1(16 * cube.eps)}
    groups = {"seen": ["linf", "l2"], "unseen": ["linf", "l1"]}
    report = fr.evaluate(model, samples, threats, groups=groups)
    for group, (one, other) in groups.items():
        assert report.groups[group] == (report.robust[one] & report.robust[other]).sum() / 100
    assert [line.name for line in report.lines()] == ["clean", *threats, *groups, "union"]
    for bad, message in [
        ({"seen": ["lnf"]}, "Did you mean 'linf'"),
        ({"seen": "linf"}, "a list of threats' names"),
        ({"l2": ["l1"]}, "both a threat and a group"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fr.evaluate(model, samples, threats, groups=bad)


def test_union_only_gives_the_same_union_and_no_accuracy_for_a_column_that_skipped():
    model, samples, cube, _ = linear_case(3, BALLS[0])
    threats = {"linf": cube, "l2": fr.L2(5.5 * cube.eps)}
    full, quick = (
        fr.evaluate(model, samples, threats, union_only=b, seed=0) for b in (False, True)
    )
    assert quick.union == full.union == quick.union_of("linf", "l2") < full.accuracy["linf"]
    assert quick.accuracy == {"linf": full.accuracy["linf"]}
    assert [line.name for line in quick.lines()] == ["clean", "linf", "union"]
    assert quick.columns["l2"].stages[0].forward < full.columns["l2"].stages[0].forward
    with pytest.raises(ValueError, match="only the survivors of"):
        quick.union_of("l2")


def test_a_wider_ball_reuses_what_a_narrower_one_broke():
    model, samples, ball, robust = linear_case(3, BALLS[1])
    threats = {"wide": wider(ball, 2), "middle": ball, "narrow": wider(ball, 0.5)}
    report, alone = fr.evaluate(model, samples, threats), fr.evaluate(model, samples, ball)
    assert torch.equal(report.robust["middle"], robust)
    assert report.curves == {
        "L2": [(0, 0.95), *((threats[n].eps, report.accuracy[n]) for n in reversed(threats))]
    }
    inherited, first = report.columns["middle"].stages[:2]
    assert (inherited.name, inherited.forward) == ("as under narrow", 0)
    assert first.forward < next(iter(alone.columns.values())).stages[0].forward
    assert torch.equal(
        model(report.examples["wide"]).argmax(1) == samples[1], report.robust["wide"]
    )


def test_passes_are_counted_and_restarts_attack_only_survivors():
    model, samples, ball, robust = linear_case(2, BALLS[0])
    attack = fr.PGD(ball, steps=10, restarts=3, keep="last")
    report = fr.evaluate(model, samples, {"t": attack}, examples=False)
    attacked = 95 + 2 * int(robust.sum())
    assert report.passes["t"] == (11 * attacked, 10 * attacked)  # One more pass is the recheck.
    assert report.examples == {}


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: type(ball).__name__)
def test_a_random_model_is_attacked_through_its_mean_and_judged_by_vote(ball):
    inner, samples, threat, robust = linear_case(3, ball)

    def noisy_gradient(m, x):  # One draw's gradient is mostly noise, though its logits hardly are.
        return m.inner(x + (x - x.detach() + 1e-5) * 1.5 * torch.randn_like(x))

    with pytest.warns(UserWarning, match="random"):
        report = fr.evaluate(Function(noisy_gradient, inner=inner), samples, threat)
    assert report.clean == 0.95
    assert report.union == pytest.approx(robust.float().mean().item(), abs=0.05)


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: type(ball).__name__)
def test_the_verdicts_do_not_depend_on_the_batch_size(ball):
    model, x = smooth(), saturated(30, 3, 4, 4)
    samples = x, model(x).argmax(1)
    first, *others = (
        fr.evaluate(model, samples, {"t": ball}, batch_size=n, seed=0) for n in (64, 7)
    )
    assert 0 < first.union < 1
    for other in others:
        assert torch.equal(other.columns["t"].broken_by, first.columns["t"].broken_by)
