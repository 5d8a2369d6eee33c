"""The speed of the threats beyond lp: a step without the network, and whole attacks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import fastrobust as fr
from benchmarks.baselines import tuned_flavours
from benchmarks.field_baselines import FieldStep, TunedField, adam_factors
from fastrobust.attacks.rendered import FlowLanes, LatticeLanes
from fastrobust.engine import state
from fastrobust.ops import memory
from tests.threats import plain

SPACES = {"stadv": plain.Flow, "recolor": plain.Lattice}
STEPS = 20


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("stadv", (128, 3, 32, 32)),
        ("stadv", (8, 3, 32, 32)),
        ("stadv", (128, 1, 28, 28)),
        ("stadv", (16, 3, 224, 224)),
        ("recolor", (64, 3, 32, 32)),
    ],
    ids=lambda value: value if isinstance(value, str) else "x".join(map(str, value)),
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
        "tuned fp32 eager": partial(baseline, FieldStep(compiled=False)),
        "tuned fp32 compiled": partial(baseline, FieldStep(compiled=True)),
    }
    race(contenders, lambda z: {"loss": ((z - x) * grad).sum().item() / len(x)}, rounds=7)


def strength(model, y, z):
    with torch.no_grad(), state.mode(model, training=False), state.exact(z.device):
        margins = plain.margin(model(z), y)
    return {"margin": margins.mean().item(), "robust": int((margins < 0).sum())}


@pytest.mark.parametrize("kind", SPACES)
def test_whole_attack(race, case, kind):
    model, x, y = case
    attack = replace(fr.presets.ATVR_TARGETS[kind], steps=STEPS)

    def fastrobust(precision):
        with state.autocast(precision, x.device):
            return attack(model, x, y)

    precisions = ["fp32", "bf16"] if x.is_cuda else ["fp32"]
    contenders = {f"fastrobust {p}": partial(fastrobust, p) for p in precisions}
    settings = SPACES[kind], attack.threat.eps, attack.step_size, STEPS
    for name, flavour in tuned_flavours(x.device, 32).items():
        if name.split()[1] in precisions:
            options = {key: flavour[key] for key in ("dtype", "compiled", "chunk")}
            contenders[name] = partial(TunedField(model, *settings, **options), x, y)
    race(contenders, partial(strength, model, y), rounds=3)


OTHERS = {
    "elastic": fr.PGD(fr.Elastic(0.25), steps=10, keep="last"),
    "jpeg_linf": fr.PGD(fr.JPEG(0.125), steps=10, keep="last"),
    "jpeg_l1": fr.PGD(fr.JPEG(64, norm="l1"), steps=10, keep="last"),
    "wasserstein": fr.PGD(fr.Wasserstein(0.007), steps=10, keep="last"),
    "fast_lpa": fr.FastLPA(fr.LPIPS(0.5, features="self")),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_against_the_reference(race, case, kind):
    model, x, y = case[0], case[1][:32], case[2][:32]

    def attack(backend):
        with fr.use_backend(backend):
            return OTHERS[kind](model, x, y, seed=0)

    contenders = {
        "fastrobust fp32": partial(attack, "fast"),
        "reference fp32": partial(attack, "reference"),
    }
    race(contenders, partial(strength, model, y), rounds=3)
