"""How strong the searches beyond lp are, on trained CIFAR-10 networks. Nothing here is timed."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import fastrobust as fr
from benchmarks import zoo
from fastrobust.attacks.lanes import start_noise
from fastrobust.evaluation import fast
from fastrobust.ops.noise import row_keys
from fastrobust.threats.base import span
from fastrobust.threats.lpips import for_model
from tests.threats import plain

MODELS = ["resnet32-plain", "resnet32-linf", "resnet32-stadv"]
PAPER_BOUNDS = {
    "stadv": fr.StAdv(0.05),
    "recolor": fr.ReColor(0.06),
    "elastic": fr.Elastic(0.25),
    "jpeg_linf": fr.JPEG(0.125),
    "jpeg_l1": fr.JPEG(64, norm="l1"),
    "wasserstein_0.007": fr.Wasserstein(0.007),
    "lpips_self": fr.LPIPS(0.5, features="self"),
    "lpips_alexnet": None,
}


@pytest.fixture
def note(benchmark):
    """Stores what a function returns: for each contender, the images left standing."""
    return lambda function: benchmark.extra_info.update(benchmark.pedantic(function))


@pytest.fixture
def load(check_data):
    cifar = zoo.images("cifar10")

    def first(name, count):
        return check_data[1].load(name).to(cifar[0].device), cifar[0][:count], cifar[1][:count]

    return first


def alexnet(device):
    weights = Path(os.environ.get("FASTROBUST_ALEXNET", "runs/alexnet-cifar10"))
    if not weights.exists():
        pytest.skip("needs `fastrobust train alexnet-cifar10`, or weights in FASTROBUST_ALEXNET")
    return fr.models.load("alexnet", weights).to(device)


@torch.no_grad()
def standing(model, x, y, z):
    return {"robust": int(((model(x).argmax(1) == y) & (model(z).argmax(1) == y)).sum())}


def evaluated(model, x, y, threat):
    report = fr.evaluate(model, (x, y), {"it": threat}, seed=0, examples=False)
    return {"robust": int(report.robust["it"].sum()), "forward": report.passes["it"][0]}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("kind", "eps"), [("stadv", 0.05), ("stadv", 0.015), ("recolor", 0.06), ("recolor", 0.02)]
)
def test_against_a_transcription(note, load, kind, eps, name):
    model, x, y = load(name, 64)
    preset = fr.presets.ATVR_TARGETS[kind]
    preset = replace(preset, threat=replace(preset.threat, eps=eps))
    space = {"stadv": plain.Flow, "recolor": plain.Lattice}[kind](x, eps)
    note(
        lambda: {
            "transcription": standing(model, x, y, plain.attack(model, space, y, preset.step_size)),
            "preset": standing(model, x, y, preset(model, x, y)),
            "evaluate": evaluated(model, x, y, preset.threat),
        }
    )


@pytest.mark.parametrize(
    ("name", "threat"),
    [
        ("resnet32-linf", fr.StAdv(0.01)),
        ("resnet32-stadv", fr.StAdv(0.015)),
        ("resnet32-linf", fr.ReColor(0.03)),
        ("resnet32-stadv", fr.ReColor(0.015)),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{type(value).__name__}-{value.eps}",
)
def test_ten_times_the_budget(note, load, monkeypatch, name, threat):
    note(partial(usual_and_longer, monkeypatch, *load(name, 100), threat))


SMALLER_BOUNDS = {
    "elastic": 0.2,
    "jpeg_linf": 0.08,
    "jpeg_l1": 8,
    "wasserstein_0.007": 0.003,
    "lpips_alexnet": 0.08,
}


@pytest.mark.parametrize("kind", SMALLER_BOUNDS)
def test_ten_times_for_the_others(note, load, monkeypatch, kind):
    model, x, y = load("resnet32-linf", 32)
    threat = PAPER_BOUNDS[kind] or fr.LPIPS(0.5, features=alexnet(x.device))
    note(
        partial(
            usual_and_longer, monkeypatch, model, x, y, replace(threat, eps=SMALLER_BOUNDS[kind])
        )
    )


def usual_and_longer(monkeypatch, model, x, y, threat):
    ascent = fast._Suite.ascent

    def longer(suite, goal, steps, random_start=True):
        return ascent(suite, goal, 10 * steps, random_start)

    usual = evaluated(model, x, y, threat)
    monkeypatch.setattr(fast._Suite, "ascent", longer)
    return {"evaluate": usual, "ten times the steps": evaluated(model, x, y, threat)}


def at_random(threat, x):
    """Random parameters, pushed out as far as the bound allows."""
    keys = row_keys(0, torch.arange(len(x)), 0, 0).to(x.device)
    centre, start = threat.start(x, None), threat.start(x, start_noise(keys, True))
    away = (start - centre) / (start - centre).flatten(1).abs().amax(1).view(
        -1, *[1] * (start.ndim - 1)
    )
    return threat.render(threat.project(centre + 8 * span(threat) * away, x), x)


@pytest.mark.parametrize("kind", PAPER_BOUNDS)
def test_against_noise(note, load, kind):
    model, x, y = load("resnet32-plain", 200)
    threat = PAPER_BOUNDS[kind] or fr.LPIPS(0.5, features=alexnet(x.device))
    if isinstance(threat, fr.LPIPS):
        configured = {"LPA": fr.LPA(threat), "PPGD": fr.PPGD(threat)}
    else:
        configured = {"preset": fr.presets.ATVR_TARGETS[kind]}
    note(
        lambda: {
            "clean": standing(model, x, y, x),
            "random": standing(model, x, y, at_random(for_model(threat, model), x)),
            **{name: evaluated(model, x, y, attack) for name, attack in configured.items()},
            "evaluate": evaluated(model, x, y, threat),
        }
    )
