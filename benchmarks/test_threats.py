"""The speed of the threats beyond lp: a step without the network, and whole attacks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fastrobust as fr
from benchmarks import zoo
from benchmarks.baselines import tuned_flavours
from benchmarks.field_baselines import FieldStep, TunedField, adam_factors
from fastrobust.attacks.rendered import FlowLanes, LatticeLanes
from fastrobust.ops import memory
from tests.threats import plain

SPACES = {"stadv": plain.Flow, "recolor": plain.Lattice}
STEPS = 20


@pytest.mark.parametrize(
    ("kind", "shape"),
    zoo.cases(
        ("stadv", (128, 3, 32, 32)),
        ("stadv", (8, 3, 32, 32)),
        ("stadv", (16, 3, 224, 224)),
        ("recolor", (64, 3, 32, 32)),
    ),
)
def test_twenty_steps_without_the_network(race, device, kind, shape):
    x, grad = torch.rand(shape, device=device), 0.05 * torch.randn(shape, device=device)
    job = replace(fr.presets.ATVR_TARGETS[kind], steps=STEPS).job()

    def fused():
        with memory.recycling():
            lanes = {"stadv": FlowLanes, "recolor": LatticeLanes}[kind](x, None, job)
            for step in range(STEPS):
                lanes.move(step, grad, None)
            return lanes.render(len(x))

    def baseline(step):
        return step.run(SPACES[kind](x, job.threat.eps), lambda image: grad, factors)

    factors = adam_factors(job.step_size, STEPS, device)
    contenders = {
        "fastrobust fp32": fused,
        "eager": partial(baseline, FieldStep(compiled=False)),
        "compiled": partial(baseline, FieldStep(compiled=True)),
    }
    race(contenders, lambda z: {"loss": ((z - x) * grad).sum().item() / len(x)})


@pytest.mark.parametrize("kind", SPACES)
def test_whole_attack(race, kind):
    model, x, y, _ = zoo.load("ResNet-18", 32)
    attack = replace(fr.presets.ATVR_TARGETS[kind], steps=STEPS)

    @torch.no_grad()
    def strength(z):
        return {"margin": plain.margin(model(z), y).mean().item()}

    contenders = zoo.ours(partial(attack, model, x, y))
    settings = SPACES[kind], attack.threat.eps, attack.step_size, STEPS
    for name, flavour in tuned_flavours(model, x, y).items():
        options = {key: flavour[key] for key in ("dtype", "compiled", "chunk")}
        contenders[name] = partial(TunedField(model, *settings, **options), x, y)
    race(contenders, strength)
