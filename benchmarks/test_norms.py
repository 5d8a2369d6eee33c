"""`multi_pgd` and `msd` as users call them, in l1, l2 and l-infinity at batch 128."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import fastrobust as fr
from benchmarks.baselines import tuned_flavours
from benchmarks.norm_baselines import TunedLanes, TunedMSD
from fastrobust.attacks.lanes import lp_table
from fastrobust.engine import state

MNIST = [fr.L1(10), fr.L2(2), fr.Linf(0.3)]
CIFAR = [fr.L1(12), fr.L2(0.5), fr.Linf(8 / 255)]


@pytest.fixture(params=["mlp", "resnet18"])
def setting(request, device):
    """A model, a batch, the threats, the papers' step count and the baseline's best layout."""
    if request.param == "resnet18":
        model, x, y = request.getfixturevalue("case")
        return model, x, y, CIFAR, 10, {"joined": x.is_cuda, "chunk": None if x.is_cuda else 32}
    images, networks = request.getfixturevalue("check_data")
    x, y = (t[:128].to(device) for t in images.load("mnist", "test"))
    return networks.load("mlp-plain").to(device), x, y, MNIST, 40, {"joined": True, "chunk": None}


@pytest.mark.parametrize("attack", ["multi_pgd", "msd"])
def test_three_norms(race, setting, attack):
    model, x, y, threats, steps, layout = setting
    if attack == "msd":
        ours, baseline = partial(fr.msd, model, x, y, threats, steps=steps), TunedMSD
        table = fr.MSDAttack(threats, steps=steps).job().table(x[0].numel())
    else:
        ours = partial(fr.multi_pgd, model, x, y, threats, steps=steps, keep="last")
        jobs = [fr.PGD(threat, steps=steps).job() for threat in threats]
        baseline, table = TunedLanes, lp_table(jobs, x[0].numel())

    def fastrobust(precision):
        with state.autocast(precision, x.device):
            return ours().view(-1, *x.shape)

    def strength(points):
        with torch.no_grad(), state.mode(model, training=False), state.exact(x.device):
            losses = [F.cross_entropy(model(z), y).item() for z in points]
        return dict(zip(["l1", "l2", "linf"] if len(losses) > 1 else ["loss"], losses, strict=True))

    precisions = ["fp32", "bf16"] if x.is_cuda else ["fp32"]
    contenders = {f"fastrobust {p}": partial(fastrobust, p) for p in precisions}
    for name, flavour in tuned_flavours(x.device, None).items():
        if name.split()[1] in precisions:
            tuned = baseline(model, table, flavour["dtype"], compiled=flavour["compiled"], **layout)
            contenders[name] = partial(tuned, x, y)
    race(contenders, strength, rounds=3 if steps == 10 else 15)
