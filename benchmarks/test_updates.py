"""Whole updates of the CIFAR ResNet-18: 10 steps of each search, the training passes and SGD."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr
from benchmarks import zoo
from benchmarks.baselines import TunedSearch, atvr_loss, paper_search, tuned_flavours
from benchmarks.norm_baselines import TunedLanes, TunedMSD, as_in_the_paper
from fastrobust.attacks.lanes import lp_table

EPS, SIZE, STEPS, LAM, BETA = 8 / 255, 2 / 255, 10, 0.5, 10
BALLS = [zoo.CIFAR[name] for name in ("l1", "l2", "linf")]
GPU = zoo.DEVICE.type == "cuda"
ON_GPU = pytest.mark.skipif(not GPU, reason="a target for GPUs, which takes long on a CPU")


def update(net, loss):
    # A rate of 0 does all of SGD's work, and keeps every contender on the same weights.
    optimizer = torch.optim.SGD(net.parameters(), 0.0, 0.9, weight_decay=5e-4)

    def step():
        optimizer.zero_grad()
        (value := loss(net)).backward()
        optimizer.step()
        return value.detach()

    return step


def rex_loss(net, points, x, y):
    risks = torch.stack([F.cross_entropy(net(z), y) for z in (x, *points)])
    return risks.mean() + BETA * risks.var()


def method(name, x, y):
    """fastrobust's objective, the plain search from a model and a flavour, and the plain loss."""
    if name == "AT-VR":
        return (
            fr.ATVR(fr.Linf(EPS), lam=LAM, steps=STEPS, step_size=SIZE),
            lambda model, **flavour: TunedSearch(model, EPS, SIZE, STEPS, **flavour),
            lambda net, points: atvr_loss(net, points, y, LAM),
        )
    objective = fr.REx(BALLS, beta=BETA) if name == "REx" else fr.MSD(BALLS)
    jobs, width = objective.searches, x[0].numel()

    def search(model, variation, **flavour):
        if name == "REx":
            return TunedLanes(model, lp_table(jobs, width), **flavour)
        return TunedMSD(model, jobs[0].table(width), **flavour)

    if name == "REx":
        return objective, search, partial(rex_loss, x=x, y=y)
    return objective, search, lambda net, points: F.cross_entropy(net(points[0]), y)


def contenders(name, model, x, y, compiled=True):
    objective, search, loss = method(name, x, y)
    found = {}
    for precision in zoo.precisions():

        def fastrobust(net, precision=precision):
            with fr.engine.state.autocast(precision, x.device):
                return objective(net, x, y)

        found[f"fastrobust {precision}"] = update(copy.deepcopy(model).train(), fastrobust)

    def expert(function, net):
        points = [z.to(memory_format=torch.channels_last) for z in function(x, y)]
        with torch.autocast(x.device.type, torch.bfloat16, function.dtype == torch.bfloat16):
            return loss(net, points)

    for flavour, options in tuned_flavours(model, x, y, True, compiled).items():
        net = copy.deepcopy(model).train().to(memory_format=torch.channels_last)
        net = torch.compile(net) if options["compiled"] else net
        found[flavour] = update(net, partial(expert, search(model, **options)))

    net = copy.deepcopy(model).train()
    if name == "AT-VR":
        plain = partial(paper_search, net, eps=EPS, size=SIZE, steps=STEPS)
    else:
        options = {"dtype": torch.float32, "compiled": False, "joined": False, "chunk": None}
        plain = as_in_the_paper(search(net, variation=False, **options))
    return found | {"paper-style": update(net, lambda net: loss(net, plain(x, y)))}


@pytest.mark.parametrize("name", ["AT-VR", "REx", pytest.param("MSD", marks=ON_GPU)])
def test_update(race, name):
    model, x, _, _ = zoo.load("ResNet-18", 256 if GPU else 128)
    entered = contenders(name, model, x, zoo.images("cifar10")[1][: len(x)])
    race(entered, lambda loss: {"loss": loss.item()}, once=["paper-style"])


@pytest.mark.quick
@pytest.mark.parametrize("name", ["AT-VR", "REx", "MSD"])
def test_small_update(race, name):
    """The same on the ResNet-32 at batch 32, against the eager baselines alone."""
    model, x, y, _ = zoo.load("ResNet-32", 32)
    race(contenders(name, model, x, y, compiled=False), lambda loss: {"loss": loss.item()})


@ON_GPU
def test_epoch(race):
    """50,000 images through `train_atvr` with its defaults, checks and augmentation included."""
    data, model = [torch.cat([t] * 5) for t in zoo.images("cifar10")], fr.models.resnet18().cuda()
    options = {"threat": fr.Linf(EPS), "lam": LAM, "warmup": 0, "batch_size": 256}
    options |= {"augment": "crop_flip", "epochs": 1, "verbose": False}
    epoch = partial(fr.train_atvr, model, data, **options)
    (row,) = race({"fastrobust bf16": epoch}, lambda history: {"loss": history[0]["loss"]}).values()
    # Three points take two passes for each step, and three to train.
    products = fr.engine.survey.survey(fr.Classifier(model), data[0]).products
    row["gflops"] = 2e-9 * products * 3 * (2 * STEPS + 3) * len(data[0]) / row["seconds"]
