"""The other attacks, every objective, both trainers and both suites, against the reference."""

import copy
import warnings
from functools import partial

import pytest

import fastrobust as fr
from benchmarks import zoo

LINF, BALLS, SELF = zoo.CIFAR["linf"], zoo.CIFAR, fr.LPIPS(0.5, features="self")
TEN = {"steps": 10, "keep": "last"}
ATTACKS = {
    "Elastic": fr.PGD(fr.Elastic(0.25), **TEN),
    "JPEG linf": fr.PGD(fr.JPEG(0.125), **TEN),
    "JPEG l1": fr.PGD(fr.JPEG(64, norm="l1"), **TEN),
    "Wasserstein": fr.PGD(fr.Wasserstein(0.007), **TEN),
    "FastLPA": fr.FastLPA(SELF),
    "LPA": fr.LPA(SELF, steps=5, rounds=2),
    "PPGD": fr.PPGD(SELF, steps=2),
}
OBJECTIVES = {
    "Clean": fr.Clean,
    "AT": partial(fr.AT, LINF),
    "TRADES": partial(fr.TRADES, LINF),
    "Variation": partial(fr.Variation, LINF),
    "TRADESVR": partial(fr.TRADESVR, LINF, lam=0.5),
    "PATVR": partial(fr.PATVR, SELF, lam=0.1, steps=4),
    "Avg": partial(fr.Avg, BALLS),
    "Max": partial(fr.Max, BALLS),
    "EAT": partial(fr.EAT, [LINF, BALLS["l1"]]),
    "RAMP": partial(fr.RAMP, [LINF, BALLS["l1"]]),
}


def against_reference(race, function, strength):
    contenders = {"fastrobust fp32": function, "reference": zoo.on("reference", function)}
    race(contenders, strength, once=["reference"])


@pytest.mark.parametrize("name", ATTACKS)
def test_attack(race, name):
    subject = zoo.load("ResNet-32", 32)
    attack = partial(ATTACKS[name], *subject[:3], seed=0)
    against_reference(race, attack, partial(zoo.strength, subject))


@pytest.mark.parametrize(
    "name", zoo.cases(*[(n, "quick") if n == "AT" else (n,) for n in OBJECTIVES])
)
def test_objective(race, name):
    model, x, y, _ = zoo.load("ResNet-32", 64)
    model = copy.deepcopy(model).train()
    weights = copy.deepcopy(model.state_dict())

    def gradient():
        model.load_state_dict(weights)
        (loss := OBJECTIVES[name]()(model, x, y, seed=0)).backward()
        return loss.detach()

    against_reference(race, gradient, lambda loss: {"loss": loss.item()})


@pytest.mark.parametrize("name", ["train_atvr", "train_rex"])
def test_trainer(race, name):
    """An epoch of two batches, with every check, and validation on 32 images."""
    model, x, y, _ = zoo.load("ResNet-32", 160)
    model = copy.deepcopy(model)
    weights = copy.deepcopy(model.state_dict())
    options = {"epochs": 1, "batch_size": 64, "lr": 1e-3, "validation": 0.2, "seed": 0}
    if name == "train_atvr":
        options |= {"threat": LINF, "lam": 0.5, "warmup": 0}
    else:
        options |= {"threats": BALLS, "beta": 10, "start_epoch": 1}

    def epoch():
        model.load_state_dict(weights)
        return getattr(fr, name)(model, (x, y), augment="crop_flip", verbose=False, **options)

    against_reference(race, epoch, lambda history: {"loss": history[0]["loss"]})


@pytest.mark.parametrize(
    ("suite", "name", "images"),
    zoo.cases(("fast", "ResNet-32", 32, "quick"), ("autoattack", "MLP", 32)),
)
def test_suite(race, suite, name, images):
    model, x, y, balls = zoo.load(name, images)
    threat = fr.Linf(0.05) if name == "MLP" else balls["linf"]

    def evaluate():
        with warnings.catch_warnings(action="ignore"):
            return fr.evaluate(model, (x, y), {"t": threat}, suite=suite, seed=0)

    against_reference(race, evaluate, lambda report: {"robust": int(report.robust["t"].sum())})
