"""`fastrobust.pgd` in l-infinity as users call it, against plain PyTorch and the peers."""

from functools import partial

import pytest
import torch

import fastrobust as fr
from benchmarks import peers, zoo
from benchmarks.baselines import TunedSearch, eager_pgd, tuned_flavours


def attack(subject, steps):
    model, x, y, balls = subject
    size = balls["linf"].eps / 4
    return partial(fr.pgd, model, x, y, balls["linf"], steps=steps, step_size=size, keep="last")


@pytest.mark.parametrize(
    ("name", "batch", "steps"),
    zoo.cases(
        ("LeNet", 128, 10),
        ("ResNet-32", 128, 10),
        ("ResNet-18", 128, 10),
        ("PreAct-18", 128, 4),
        ("WRN-28-10", 128, 1),
        ("VGG-16", 128, 4),
        ("ResNet-50", 16, 4),
    ),
)
def test_pgd(race, name, batch, steps):
    model, x, y, balls = subject = zoo.load(name, batch)
    eps, others = balls["linf"].eps, peers.pgd(subject, steps)

    def tuned(search):
        return torch.cat(search(x, y))

    contenders = zoo.ours(attack(subject, steps))
    for flavour, options in tuned_flavours(model, x, y).items():
        contenders[flavour] = partial(tuned, TunedSearch(model, eps, eps / 4, steps, **options))
    race(contenders | others, partial(zoo.strength, subject), once=others)


def against_eager(race, name, batch, steps):
    model, x, y, balls = subject = zoo.load(name, batch)
    eager = partial(eager_pgd, model, x, y, balls["linf"].eps, balls["linf"].eps / 4, steps)
    contenders = zoo.ours(attack(subject, steps)) | {"eager": eager}
    race(contenders, partial(zoo.strength, subject), once=["eager"])


@pytest.mark.parametrize(
    ("name", "batch"),
    zoo.cases(
        *[("MLP", 1, "quick"), ("MLP", 16), ("MLP", 256, "quick")],
        *[("LeNet", 1), ("LeNet", 16), ("LeNet", 256, "quick")],
        *[("ResNet-32", 1, "quick"), ("ResNet-32", 8), ("ResNet-32", 256)],
        *[("ResNet-18", 1), ("PreAct-18", 1), ("WRN-28-10", 1), ("VGG-16", 1), ("ResNet-50", 1)],
    ),
)
def test_sizes(race, name, batch):
    against_eager(race, name, batch, 10)


@pytest.mark.parametrize(
    ("name", "batch"),
    zoo.cases(
        *[("ResNet-18", 7), ("VGG-16", 45, "quick"), ("AlexNet", 100), ("ResNet-34", 24)],
        *[("DenseNet-121", 16), ("MobileNetV2", 32), ("ViT-S", 1), ("ViT-S", 6)],
    ),
)
def test_held_out(race, name, batch):
    """Models and sizes that nothing was tuned on."""
    against_eager(race, name, batch, 10)
