"""`fastrobust.pgd` as users call it, on small and large inputs, beside any installed peers."""

import importlib.util
from functools import partial

import pytest
import torch
import torchvision
from torch.nn import functional as F

import fastrobust as fr
from benchmarks.baselines import TunedSearch, tuned_flavours
from fastrobust.engine import state

STEPS = 10
CASES = [
    ("mlp-plain", 1),
    ("mlp-plain", 256),
    ("lenet-linf", 128),
    ("resnet32-linf", 1),
    ("resnet32-linf", 128),
    ("resnet18", 32),
    ("resnet50-224", 8),
]


def load(check_data, name, count):
    images, networks = check_data
    digits = name.startswith(("mlp", "lenet"))
    x, y = (t[:count] for t in images.load("mnist" if digits else "cifar10", "test"))
    if name == "resnet50-224":
        return (
            torchvision.models.resnet50().eval(),
            F.interpolate(x, size=224, mode="bilinear"),
            y,
            4 / 255,
        )
    model = fr.models.resnet18().eval() if name == "resnet18" else networks.load(name)
    return model, x, y, 0.3 if digits else 8 / 255


def peers(model, x, y, eps):
    if importlib.util.find_spec("torchattacks"):
        import torchattacks

        yield "torchattacks fp32", partial(torchattacks.PGD(model, eps, eps / 4, STEPS), x, y)
    if importlib.util.find_spec("foolbox"):
        import foolbox

        wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
        attack = foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=STEPS)
        yield "foolbox fp32", partial(attack.run, wrapped, x, y, epsilon=eps)


@pytest.mark.parametrize(("name", "count"), CASES)
def test_pgd(race, check_data, device, name, count):
    model, x, y, eps = load(check_data, name, count)
    model, x, y = model.to(device), x.to(device), y.to(device)

    def fastrobust(precision):
        with state.autocast(precision, device):
            return fr.pgd(model, x, y, fr.Linf(eps), steps=STEPS, keep="last")

    def strength(z):
        with torch.no_grad():
            return {
                "loss": F.cross_entropy(model(z[0] if isinstance(z, list | tuple) else z), y).item()
            }

    precisions = ["fp32", "bf16"] if x.is_cuda else ["fp32"]
    contenders = {f"fastrobust {p}": partial(fastrobust, p) for p in precisions}
    for flavour, options in tuned_flavours(device, chunk=None, variation=False).items():
        if flavour.split()[1] in precisions:
            contenders[flavour] = partial(TunedSearch(model, eps, eps / 4, STEPS, **options), x, y)
    race(contenders | dict(peers(model, x, y, eps)), strength, rounds=5)
