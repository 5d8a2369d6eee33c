"""APGD, DeepFool and CW2 against the libraries that have them, with the same settings."""

from functools import partial

import pytest

import fastrobust as fr
from benchmarks import peers, zoo


def contest(race, subject, attack, others, strength=zoo.strength):
    race(zoo.ours(attack) | others, partial(strength, subject), once=others)


@pytest.mark.parametrize(
    ("name", "batch"),
    zoo.cases(
        ("LeNet", 128, "quick"),
        ("ResNet-32", 128),
        ("ResNet-18", 64),
        ("VGG-16", 64),
        ("ResNet-50", 4),
    ),
)
def test_apgd(race, name, batch):
    model, x, y, balls = subject = zoo.load(name, batch)
    attack = partial(fr.apgd, model, x, y, balls["linf"], steps=10)

    def standing(subject, z):  # The peers return an unbroken image clean, so losses differ.
        return {"robust": zoo.strength(subject, z)["robust"]}

    contest(race, subject, attack, peers.apgd(subject, 10), standing)


@pytest.mark.parametrize(
    ("name", "batch"),
    zoo.cases(("LeNet", 64, "quick"), ("ResNet-32", 32), ("ResNet-18", 16), ("ResNet-50", 2)),
)
def test_deepfool(race, name, batch):
    model, x, y, balls = subject = zoo.load(name, batch)
    attack = partial(fr.deepfool, model, x, y, balls["linf"], steps=10, rivals=9)
    contest(race, subject, attack, peers.deepfool(subject, 10))


@pytest.mark.parametrize(
    ("name", "batch", "lr"),
    zoo.cases(
        ("LeNet", 64, 0.1, "quick"),
        ("ResNet-32", 32, 0.01),
        ("ResNet-18", 16, 0.01),
        ("ResNet-50", 2, 0.01),
    ),
)
def test_carlini_wagner(race, name, batch, lr):
    """Five rounds of 20 steps, as in the REx paper."""
    model, x, y, _ = subject = zoo.load(name, batch)

    def nearness(subject, z):
        broken = model(z).argmax(1) != y
        distance = (z - x).flatten(1).norm(dim=1)[broken].median().item()
        return {"robust": int((~broken).sum()), "l2": distance}

    attack = partial(fr.carlini_wagner, model, x, y, steps=20, rounds=5, lr=lr)
    contest(race, subject, attack, peers.carlini_wagner(subject, 20, 5, lr), nearness)
