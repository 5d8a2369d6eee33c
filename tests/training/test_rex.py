"""`train_rex`, gradient accumulation and RAMP's projection."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import fastrobust as fr
from tests.helpers import blobs, small_resnet

BALLS = [fr.L1(6), fr.L2(1.5), fr.Linf(0.15)]


def mlp():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 4))
    return fr.Classifier(layers, mean=0.5, std=0.25, data="pixels")


def train(model, samples=None, **options):
    defaults = {"threats": BALLS, "steps": 2, "epochs": 4, "batch_size": 16, "seed": 0}
    return fr.train_rex(model, samples or blobs(80), **defaults | options)


class Watch(fr.Callback):
    """Reads the run before each epoch's first update, and after the epoch."""

    def __init__(self, read):
        self.read, self.before, self.after = read, [], []

    def before_step(self, run):
        if len(self.before) < run.epoch:
            self.before.append(self.read(run))

    def after_epoch(self, run, record):
        self.after.append(self.read(run))


def weights(run):
    return copy.deepcopy(run.model.state_dict())


def clean_loss(model, x, y):
    return F.cross_entropy(model(x), y)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_learns_and_the_penalty_lowers_the_variance(precision, backend, device):
    last = {}
    for beta in (0, 10):
        torch.manual_seed(0)
        options = {"device": device, "precision": precision, "scheduler": "constant"}
        options["threats"] = [fr.L1(6), fr.L2(1.5), fr.Linf(0.22)]
        last[beta] = train(mlp(), blobs(160), beta=beta, epochs=5, start_epoch=3, **options)[-1]
        assert last[beta]["validation_clean"] > 0.9
    assert last[10]["variance"] < 0.8 * last[0]["variance"]


@pytest.mark.parametrize(("baseline", "figure"), [("avg", "l1_loss"), ("msd", "adversarial_loss")])
def test_the_phases_follow_each_other(baseline, figure, capsys):
    momentum = Watch(lambda run: bool(run.optimizer.state))
    history = train(
        mlp(), epochs=5, pretrain_epochs=1, start_epoch=4, baseline=baseline, callbacks=[momentum]
    )
    assert [record["phase"] for record in history] == [
        "clean",
        "baseline",
        "baseline",
        "rex",
        "rex",
    ]
    assert [figure in record for record in history[:3]] == [False, True, True]
    assert ["variance" in record for record in history] == [False] * 3 + [True] * 2
    assert momentum.before == [False, True, True, False, True]
    assert history[0]["loss"] == history[0]["clean_loss"]
    assert history[0]["lr"] == 0.01
    for record in history[3:]:
        risks = [record[f"{name}_loss"] for name in ("clean", "l1", "l2", "linf")]
        assert record["loss"] == pytest.approx(sum(risks) / 4 + 10 * record["variance"])
        assert record["validation_robust"] <= min(record[f"validation_{n}"] for n in ("l1", "linf"))
    printed = capsys.readouterr().out
    assert f"clean in epochs 1 to 1, {baseline} in epochs 2 to 3, REx in epochs 4 to 5" in printed
    assert "l2 accuracy" in printed


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adagrad, torch.optim.NAdam])
@pytest.mark.parametrize("reset", [False, True])
def test_any_optimizer_is_reset_unless_that_is_turned_off(optimizer, reset):
    steps = Watch(lambda run: int(next(iter(run.optimizer.state.values()), {}).get("step", 0)))
    train(
        mlp(),
        optimizer=optimizer,
        epochs=2,
        start_epoch=2,
        reset_optimizer=reset,
        callbacks=[steps],
    )
    assert steps.after == [4, 4 if reset else 8]


def test_the_kept_weights_are_the_best_from_the_start_of_the_penalty_on():
    class Spoil(fr.Callback):
        def after_updates(self, run):
            if run.epoch in (7, 9):
                run.model.model[-1].bias.data[0] += 12
            elif run.epoch == 8:
                run.model.model[-1].bias.data[0] -= 12

    model, seen = mlp(), Watch(weights)
    history = train(model, epochs=9, start_epoch=7, lr=0.03, callbacks=[Spoil(), seen])
    scores = [record["validation_robust"] for record in history]
    assert max(scores[:6]) >= scores[7] > max(scores[6], scores[8])
    assert [record["epoch"] for record in history if record["kept"]] == [8]
    torch.testing.assert_close(model.state_dict(), seen.after[7], rtol=0, atol=0)


def test_the_mixed_domains_and_the_variation_train_together():
    domains = [BALLS[2], fr.DeepFool(fr.Linf(0.1), steps=3), fr.CW2(steps=5, rounds=5)]
    history = train(mlp(), threats=domains, plus=0.1 * fr.Variation(BALLS[1], steps=2), epochs=6)
    assert {"variance", "variation", "deepfool_loss", "validation_cw2"} < set(history[-1])
    assert history[-1]["validation_clean"] > 0.9


def test_the_variations_warm_up_starts_after_pretraining():
    variation = fr.Variation(BALLS[1], steps=2)
    strength = Watch(lambda run: variation.strength)
    train(mlp(), plus=variation, pretrain_epochs=2, epochs=6, callbacks=[strength])
    assert strength.after[2:] == [0, 1, 1, 1]


def test_an_unbounded_attack_does_not_choose_the_kept_weights():
    last = train(mlp(), threats=[BALLS[2], fr.CW2(steps=10)], epochs=3, lr=0.03, scheduler=None)[-1]
    assert last["validation_robust"] == last["validation_linf"] > last["validation_cw2"]


def test_an_error_in_the_projections_clean_epoch_leaves_the_weights_alone():
    model, calls = mlp(), iter(range(2))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ZeroDivisionError):
        fr.train(
            model,
            blobs(64),
            fr.AT(BALLS[1]),
            batch_size=8,
            augment=lambda x: x * (1 / (1 - next(calls))),
            callbacks=[fr.GradientProjection()],
        )
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_validation_can_use_other_attacks():
    threats = {"tiny": fr.Linf(1e-4), "huge": fr.Linf(1)}
    last = train(mlp(), validation_threats=threats)[-1]
    assert last["validation_tiny"] == last["validation_clean"] > last["validation_huge"] == 0


@pytest.mark.parametrize(
    "objective", [fr.REx(BALLS, steps=2), fr.AT(BALLS[1], steps=2), clean_loss]
)
def test_accumulated_batches_train_as_one_batch(objective):
    samples, start, ends = data.TensorDataset(*blobs(44)), mlp(), []
    for size, accumulate in ((24, 1), (8, 3)):
        model, loader = copy.deepcopy(start), data.DataLoader(samples, size)
        history = fr.train(
            model, loader, objective, accumulate=accumulate, epochs=2, lr=0.02, seed=0
        )
        ends.append((model.state_dict(), history[-1]["loss"]))
    assert not torch.equal(start.model[1].weight, model.model[1].weight)
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The model has collapsed")
def test_gradient_projection_follows_its_formula():
    start, loader = small_resnet(), data.DataLoader(data.TensorDataset(*blobs(32)), 16)
    ramp = fr.RAMP([fr.Linf(0.3), fr.L1(30)], steps=2)

    def objective(model, x, y):  # Its change of one tensor opposes the clean one.
        bias = model.classifier.bias
        return ramp(model, x, y) + 99 * (bias * clean["classifier.bias"]).sum()

    def change(loss, *callbacks):
        model = copy.deepcopy(start)
        fr.train(model, loader, loss, epochs=1, lr=0.05, scheduler=None, callbacks=callbacks)
        return {k: v - start.state_dict()[k] for k, v in model.state_dict().items()}

    clean = change(clean_loss)
    own = change(objective)
    got, cosines = change(objective, fr.GradientProjection()), []
    for name, a in own.items():
        want = a
        if a.is_floating_point():
            cosines.append(F.cosine_similarity(a.flatten(), clean[name].flatten(), 0))
            want = 0.5 * a + 0.5 * cosines[-1].clamp(min=0) * clean[name]
        torch.testing.assert_close(got[name], want, rtol=0, atol=1e-4)
    assert min(cosines) < 0 < max(cosines)


@pytest.mark.parametrize(
    "objective",
    [fr.Max(BALLS), fr.MSD(BALLS), fr.EAT(BALLS[::2]), fr.RAMP(BALLS[::2]), fr.TRADES(BALLS[2])],
    ids=lambda o: type(o).__name__,
)
def test_each_baseline_learns(objective):
    history = fr.train(
        mlp(), blobs(160), objective, epochs=6, batch_size=16, lr=0.02, validation=0.2
    )
    assert history[-1]["validation_robust"] > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_epoch": 5}, "epoch 5, but .* within the run's 4"),
        ({"start_epoch": 2, "pretrain_epochs": 2}, "after the 2 of pretraining"),
        ({"pretrain_epochs": 4}, "after the 4 of pretraining"),
        ({"baseline": "mds"}, "baseline must be one of"),
        ({"baseline": "msd", "threats": [fr.CW2(), fr.L2(1)]}, "needs lp threats"),
        ({"startepoch": 2}, "Did you mean 'start_epoch'"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"plus": fr.L2(1)}, "plus must be an objective"),
        ({"validation": None, "validation_threats": fr.L2(1)}, "needs data to attack"),
    ],
)
def test_bad_settings_are_refused_before_training(options, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        train(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
