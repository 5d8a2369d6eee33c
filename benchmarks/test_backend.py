"""Another library's attack on `accelerate(model)`, against the same attack on the model."""

from functools import partial

import pytest

import fastrobust as fr
from benchmarks import zoo


@pytest.mark.parametrize(
    ("name", "batch"), zoo.cases(("ResNet-32", 128, "quick"), ("ResNet-18", 32))
)
def test_accelerate(race, name, batch):
    torchattacks, subject = pytest.importorskip("torchattacks"), zoo.load(name, batch)

    def attack(network):
        return torchattacks.PGD(network, 8 / 255, 2 / 255, steps=10)(subject.x, subject.y)

    def accelerated():
        with fr.accelerate(subject.model) as fast:
            return attack(fast)

    contenders = {"fastrobust fp32": accelerated, "torchattacks": partial(attack, subject.model)}
    race(contenders, partial(zoo.strength, subject), once=["torchattacks"])
