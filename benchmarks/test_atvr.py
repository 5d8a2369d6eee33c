"""AT-VR's search and whole update on the CIFAR ResNet-18: l-infinity 8/255, 10 steps."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr
from benchmarks.baselines import TunedSearch, atvr_loss, paper_search, tuned_flavours
from fastrobust.attacks.driver import search
from fastrobust.engine import state

EPS, SIZE, STEPS, LAM = 8 / 255, 2 / 255, 10, 0.5
OBJECTIVE = fr.ATVR(fr.Linf(EPS), lam=LAM, steps=STEPS, step_size=SIZE)


@pytest.fixture(scope="module")
def tuned(case):
    """Makes the tuned searches once. Each test then gives them its own copy of the model."""
    flavours = tuned_flavours(case[1].device, chunk=32)  # The fastest of 16, 32, 64 and 128.
    return {
        name: TunedSearch(case[0], EPS, SIZE, STEPS, **options)
        for name, options in flavours.items()
    }


def ours(device):
    precisions = ["fp32", "bf16"] if device.type == "cuda" else ["fp32"]
    return {f"fastrobust {p}": ("fast", p) for p in precisions} | {
        "reference fp32": ("reference", "fp32")
    }


def test_search(race, case, tuned):
    model, x, y = case
    jobs = [job for _, term in OBJECTIVE.terms for job in term.searches]

    def fastrobust(backend, precision):
        with fr.use_backend(backend), state.autocast(precision, x.device):
            attack, pair = search(fr.Classifier(model), x, jobs, state.resolve_seed(None), y)
        return attack.image[:, 0], *pair.image.unbind(1)

    def strength(points):
        with torch.no_grad(), state.mode(model, training=False), state.exact(x.device):
            adversarial, first, second = map(model, points)
        variation = (first - second).norm(dim=1).mean()
        return {"loss": F.cross_entropy(adversarial, y).item(), "variation": variation.item()}

    contenders = {name: partial(fastrobust, *how) for name, how in ours(x.device).items()}
    contenders |= {name: partial(function, x, y) for name, function in tuned.items()}
    contenders["paper-style fp32"] = partial(
        paper_search, copy.deepcopy(model), x, y, EPS, SIZE, STEPS
    )
    race(contenders, strength)


def test_update(race, case, tuned):
    model, x, y = case

    def update(net, loss):
        # A rate of 0 does all of SGD's work, and keeps every contender on the same weights.
        optimizer = torch.optim.SGD(net.parameters(), 0.0, 0.9, weight_decay=5e-4)

        def step():
            optimizer.zero_grad()
            (value := loss(net)).backward()
            optimizer.step()
            return value.detach()

        return step

    def fastrobust(backend, precision, net):
        with fr.use_backend(backend), state.autocast(precision, x.device):
            return OBJECTIVE(net, x, y)

    def expert(function, net):
        points = function(x, y)
        with torch.autocast(x.device.type, torch.bfloat16, function.dtype == torch.bfloat16):
            return atvr_loss(net, points, y, LAM)

    def paper(net):
        return atvr_loss(net, paper_search(net, x, y, EPS, SIZE, STEPS), y, LAM)

    contenders = {
        name: update(copy.deepcopy(model), partial(fastrobust, *how))
        for name, how in ours(x.device).items()
    }
    for name, function in tuned.items():
        net = copy.deepcopy(model).to(memory_format=torch.channels_last)
        contenders[name] = update(
            torch.compile(net) if "compiled" in name else net, partial(expert, function)
        )
    contenders["paper-style fp32"] = update(copy.deepcopy(model), paper)
    race(contenders, lambda loss: {"loss": loss.item()})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="takes over an hour on a CPU")
def test_epoch(race, cifar):
    """50,000 images through `train_atvr` with its defaults, checks and augmentation included."""
    data, model = [torch.cat([t] * 5) for t in cifar], fr.models.resnet18().cuda()
    options = {
        "threat": fr.Linf(EPS),
        "lam": LAM,
        "warmup": 0,
        "batch_size": 256,
        "augment": "crop_flip",
    }
    epoch = partial(fr.train_atvr, model, data, epochs=1, verbose=False, **options)
    race(
        {"fastrobust bf16": epoch}, lambda history: {"loss": history[0]["loss"]}, rounds=1, calls=1
    )
