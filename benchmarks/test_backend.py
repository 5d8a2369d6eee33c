"""Another library's attack on `accelerate(model)`, against the same attack on the model."""

import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr


@pytest.mark.parametrize(("name", "size"), [("resnet32", 128), ("resnet18", 32), ("resnet18", 128)])
def test_torchattacks_pgd(race, request, cifar, name, size):
    torchattacks, (x, y) = pytest.importorskip("torchattacks"), (t[:size] for t in cifar)
    if name == "resnet18":
        model = request.getfixturevalue("case")[0].eval()
    else:
        model = request.getfixturevalue("check_data")[1].load("resnet32-linf").to(x.device)

    def attack(network):
        return torchattacks.PGD(network, 8 / 255, 2 / 255, steps=10)(x, y)

    def accelerated():
        with fr.accelerate(model) as fast:
            return attack(fast)

    @torch.no_grad()
    def strength(z):
        return {"loss": F.cross_entropy(model(z), y).item()}

    race(
        {"fastrobust fp32": accelerated, "torchattacks fp32": lambda: attack(model)},
        strength,
        rounds=3,
    )
