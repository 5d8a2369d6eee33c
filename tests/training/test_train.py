import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data

import fastrobust as fr
from tests.helpers import Function, blobs, small_resnet
from tests.training import runs

THREAT = fr.L2(0.5)


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
    )


def train(model, samples=None, **options):
    defaults = {
        "threat": THREAT,
        "lam": 0.5,
        "steps": 2,
        "epochs": 4,
        "lr": 0.02,
        "batch_size": 16,
        "seed": 0,
    }
    return fr.train_atvr(model, samples or blobs(96), **defaults | options)


def clean_loss(model, x, y):
    return F.cross_entropy(model(x), y)


class Watch(fr.Callback):
    def __init__(self, read):
        self.read, self.steps, self.epochs = read, [], []

    def before_step(self, run):
        self.steps.append(self.read(run))

    def after_epoch(self, run, record):
        self.epochs.append(self.read(run))


def weights(run):
    return copy.deepcopy(run.model.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_learns_and_the_penalty_lowers_the_variation(precision, backend, device):
    x, y = blobs(128)
    variation = {}
    for lam in (0, 1):
        torch.manual_seed(0)
        model = small_resnet()
        train(model, (x, y), lam=lam, epochs=6, lr=0.05, device=device, precision=precision)
        assert fr.evaluate(model, blobs(64), fr.PGD(THREAT, steps=5)).union > 0.9
        variation[lam] = fr.Variation(THREAT)(model.eval(), x, y)
    assert variation[1] < 0.8 * variation[0]


def test_an_epoch_is_the_papers_sgd():
    samples, model = blobs(8), nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    twin = copy.deepcopy(model)
    history = fr.train(model, samples, clean_loss, epochs=8)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 6])
    for record in history:
        optimizer.zero_grad()
        (loss := clean_loss(twin, *samples)).backward()
        assert (record["lr"], record["loss"]) == pytest.approx(
            (schedule.get_last_lr()[0], loss.item()), rel=1e-3
        )
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_seed_repeats_the_run_and_spares_the_global_generator():
    samples, models = blobs(64), [mlp()]
    models += [copy.deepcopy(models[0]) for _ in range(2)]
    before = torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        train(model, samples, seed=seed, augment="crop_flip", validation=0.25)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(models[0][1].weight, models[1][1].weight)
    assert not torch.equal(models[0][1].weight, models[2][1].weight)


@pytest.mark.parametrize(
    ("warmup", "want"),
    [(None, [0, 0, 0.5, 1, 1, 1]), (0.5, [0, 1, 1, 1, 1, 1]), (0, [1] * 6)],
)
def test_lam_warms_up_unless_that_is_turned_off(warmup, want):
    watch = Watch(lambda run: run.objective.terms[1][1].strength)
    train(mlp(), blobs(32), epochs=3, warmup=warmup, callbacks=[watch])
    assert watch.steps == want


def test_train_warms_up_any_variation_term_and_hands_it_back_whole():
    variation = fr.Variation(THREAT, steps=1)
    watch = Watch(lambda run: variation.strength)
    fr.train(mlp(), blobs(8), fr.AT(THREAT) + 2 * variation, epochs=30, lr=0.01, callbacks=[watch])
    assert watch.steps[:7] == pytest.approx([0, 0, 0, 1 / 3, 2 / 3, 1, 1])
    assert variation.strength == 1


@pytest.mark.parametrize(
    ("keep", "warmup", "want"), [("best", 0, 1), ("best", None, 4), ("last", 0, 5)]
)
def test_the_kept_weights_are_the_best_after_the_warm_up(keep, warmup, want, monkeypatch):
    scores = iter([0.9, 0.8, 0.3, 0.5, 0.4])
    monkeypatch.setattr(
        fr.training.keeper.Keeper,
        "_validate",
        lambda *_: {"validation_clean": 1.0, "validation_robust": next(scores)},
    )
    model, watch = mlp(), Watch(weights)
    history = train(model, epochs=5, validation=0.2, keep=keep, warmup=warmup, callbacks=[watch])
    assert [record["epoch"] for record in history if record["kept"]] == [want]
    torch.testing.assert_close(model.state_dict(), watch.epochs[want - 1], rtol=0, atol=0)


def test_validation_measures_accuracy_under_attack():
    model, held_out, threat = mlp(), blobs(100), fr.L2(2.0)
    (*_, last) = train(
        model, threat=threat, lam=0, validation=held_out, keep="last", augment="flip"
    )
    report = fr.evaluate(model, held_out, fr.PGD(threat, steps=20), seed=0)
    assert (last["validation_clean"], last["validation_robust"]) == (report.clean, report.union)
    assert report.union < report.clean


@pytest.mark.parametrize(
    "wrap", [tuple, lambda pair: data.DataLoader(data.TensorDataset(*pair), 8, shuffle=True)]
)
def test_each_epoch_shuffles_the_same_samples_and_never_the_held_out_ones(wrap):
    seen = []

    def loss(model, x, y):
        seen.append((x[:, 0] * 100).round().long().tolist())
        return clean_loss(model, x, y)

    samples = torch.arange(44.0)[:, None] / 100, torch.zeros(44, dtype=torch.long)
    fr.train(nn.Linear(1, 2), wrap(samples), loss, epochs=2, batch_size=8, validation=0.25)
    assert list(map(len, seen)) == [8, 8, 8, 9] * 2  # A last batch of one joins its neighbour.
    first, second = ([i for batch in part for i in batch] for part in (seen[:4], seen[4:]))
    assert first != second
    assert len(set(first)) == 33
    assert set(first) == set(second)


def test_a_loader_a_classifier_and_the_users_optimizer_work_together():
    x, y = blobs(96)
    model = fr.Classifier(mlp(), mean=0.5, std=0.25, data="normalized")
    samples = [
        {"image": (image - 0.5) / 0.25, "label": label} for image, label in zip(x, y, strict=True)
    ]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {
        "optimizer": optimizer,
        "scheduler": scheduler,
        "lr": None,
        "augment": lambda x: x * 0.99,
    }
    history = train(model, data.DataLoader(samples, 16, shuffle=True), **options)
    assert [record["lr"] for record in history] == [0.01, 0.005, 0.0025, 0.00125]
    assert history[-1]["adversarial_accuracy"] > 0.9


@pytest.mark.parametrize("handed_in", ["train", "eval"])
def test_a_frozen_batchnorm_stays_frozen_and_modes_come_back(handed_in):
    model = small_resnet().train(handed_in == "train")
    model.bn1.eval().requires_grad_(handed_in == "train")
    modes = [module.training for module in model.modules()]
    train(model, epochs=1, validation=0.2)
    assert model.bn1.num_batches_tracked == 0
    assert model.layer1[0].bn1.num_batches_tracked > 0
    assert [module.training for module in model.modules()] == modes


def test_a_nan_loss_stops_training_and_restores_the_last_sound_weights(device):
    model, watch = mlp().to(device), Watch(weights)

    def loss(model, x, y):
        return clean_loss(model, x, y) * (torch.nan if len(watch.steps) == 6 else 1)

    with pytest.raises(FloatingPointError, match=r"in epoch 3.*end of epoch 2"):
        fr.train(model, blobs(32), loss, epochs=5, batch_size=16, lr=0.01, callbacks=[watch])
    torch.testing.assert_close(model.state_dict(), watch.epochs[1], rtol=0, atol=0)


def test_a_reused_optimizer_starts_from_its_present_rate():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    rates = []
    for new in (None, None, 0.001):
        optimizer.param_groups[0]["lr"] = new or optimizer.param_groups[0]["lr"]
        rates.append(train(model, optimizer=optimizer, lr=None, epochs=2)[0]["lr"])
    assert rates == [0.02, 0.02, 0.001]


def test_a_collapse_is_reported_with_its_cause():
    with pytest.warns(UserWarning, match="collapsed.*lower lam"):
        history = train(Function(lambda m, x: m.net(0 * x), net=mlp()))
    assert history[-1]["collapsed"]


def test_prints_its_settings_and_the_time_left(capsys):
    train(mlp(), epochs=2)
    out = capsys.readouterr().out
    for part in (
        "0.5 * Variation(L2(0.5)",
        "SGD, lr 0.02, momentum 0.9",
        "cpu, fp32",
        "epoch 2/2",
        "00:00 left",
    ):
        assert part in out
    train(mlp(), epochs=1, verbose=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"augment": "crop-flip"}, "Did you mean 'crop_flip'"),
        ({"augment": lambda x: x + 1}, "augment function"),
        ({"validation": 1.0}, "fraction between 0 and 1"),
        ({"validation": (torch.rand(2, 3, 8, 8), [0, 9])}, "4 classes"),
        ({"precision": "fp16"}, "precision must be"),
        ({"warmup": 2.5}, "leaves none"),
        ({"layer": "nothing"}, "no submodule"),
        (
            {"optimizer": torch.optim.SGD(mlp().parameters()), "lr": None},
            "none of this model's weights",
        ),
    ],
)
def test_bad_settings_are_refused_before_any_update(options, message):
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        train(model, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Trail(fr.Callback):
    """The weights before each update, and after the last."""

    def on_start(self, run):
        self.weights = []

    def before_step(self, run):
        self.weights.append(nn.utils.parameters_to_vector(run.model.parameters()).detach())

    after_updates = before_step


@pytest.mark.parametrize(("option", "order"), [("clip_norm", 2), ("clip_value", torch.inf)])
def test_clipping_bounds_each_update(option, order):
    plain = {"optimizer": lambda weights: torch.optim.SGD(weights, 1), "scheduler": "constant"}
    runs.train(runs.network(), epochs=1, callbacks=[trail := Trail()], **plain, **{option: 0.01})
    steps = torch.stack(trail.weights).diff(dim=0).norm(order, dim=1)
    assert steps.tolist() == pytest.approx([0.01] * 4, rel=1e-3)


def test_the_result_is_the_moving_average_and_training_goes_on_from_the_weights_themselves():
    options = {"epochs": 2, "validation": None, "callbacks": [trail := Trail()]}
    runs.train(runs.network(), **options)
    plain = trail.weights
    runs.train(model := runs.network(), average=0.4, **options)
    torch.testing.assert_close(trail.weights, plain, rtol=0, atol=0)
    average = plain[0]
    for step, weights in enumerate(plain[1:6] + plain[7:], 1):
        average = weights.lerp(average, min(0.4, step / (step + 9)))
    torch.testing.assert_close(nn.utils.parameters_to_vector(model.parameters()), average)


def test_frozen_layers_keep_their_weights_and_statistics():
    model, before = runs.network(), runs.network().state_dict()
    runs.train(model, freeze=["0", "1"], average=0.9)
    changed = {name for name, t in model.state_dict().items() if not torch.equal(t, before[name])}
    assert changed == {"5.weight", "5.bias"}
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    with pytest.raises(ValueError, match="A name in freeze"):
        runs.train(model, freeze="conv")


def test_unseen_attacks_are_followed_without_changing_the_run_and_reach_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    unseen = {"wide": fr.PGD(fr.Linf(0.5), steps=3)}
    options = {
        "unseen": unseen,
        "unseen_every": 2,
        "callbacks": [fr.TensorBoard()],
        "out": tmp_path,
    }
    history = runs.train(model := runs.network(), **options)
    assert [record.get("unseen_wide") for record in history] == [None, 0, 0]
    assert history[-1]["validation_clean"] > 0
    runs.train(other := runs.network())
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([r["loss"] for r in history])
