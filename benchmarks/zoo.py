"""The networks that are timed, each with real images where those are at hand."""

import functools
from typing import NamedTuple

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from tests.check_data import FOLDER, load_check_data

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MNIST = {"linf": fr.Linf(0.3), "l2": fr.L2(2), "l1": fr.L1(10)}
CIFAR = {"linf": fr.Linf(8 / 255), "l2": fr.L2(0.5), "l1": fr.L1(12)}
IMAGENET = {"linf": fr.Linf(1 / 255), "l2": fr.L2(0.5), "l1": fr.L1(60)}


class Subject(NamedTuple):
    """A model in eval mode, images that it gets right, and the usual balls for them."""

    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    balls: dict


@functools.cache
def images(name):
    """Noise times the same, but says nothing of strength."""
    if FOLDER.exists():
        return [t.to(DEVICE) for t in load_check_data()[0].load(name, "test")]
    shape = (1, 28, 28) if name == "mnist" else (3, 32, 32)
    return torch.rand(10_000, *shape, device=DEVICE), torch.randint(10, (10_000,), device=DEVICE)


def _stored(name):
    return lambda: load_check_data()[1].load(name)


def _briefly_trained(make):
    def trained():
        data, model = [t[-2048:] for t in images("cifar10")], make().to(DEVICE)
        options = {"epochs": 2, "batch_size": 64, "lr": 0.02, "seed": 0, "verbose": False}
        fr.train(model, data, fr.Clean(), **options)
        return model

    return trained


class _Normalized(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net((x - 0.45) / 0.225)


def _timm(name, pretrained):
    def make():
        try:
            return _Normalized(pytest.importorskip("timm").create_model(name, pretrained))
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")

    return make


def _calibrated(make, side=32):
    """Untrained, but with BatchNorm's statistics those of real images."""

    def calibrated():
        model = make().to(DEVICE).train()
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
        with torch.no_grad():
            model(F.interpolate(images("cifar10")[0][-32:], side, mode="bilinear"))
        return model

    return calibrated


# How to make each, and its images' side. No kernel or threshold was tuned on the last five.
MODELS = {
    "MLP": (_stored("mlp-plain"), 28),
    "LeNet": (_stored("lenet-linf"), 28),
    "ResNet-32": (_stored("resnet32-linf"), 32),
    "ResNet-18": (_briefly_trained(fr.models.resnet18), 32),
    "PreAct-18": (_calibrated(fr.models.preact_resnet18), 32),
    "WRN-28-10": (_calibrated(fr.models.wrn28_10), 32),
    "VGG-16": (_calibrated(fr.models.vgg16), 32),
    "ResNet-50": (_timm("resnet50.a1_in1k", True), 224),
    "ViT-S": (_timm("vit_small_patch16_224", False), 224),
    "AlexNet": (fr.models.alexnet, 32),
    "ResNet-34": (_calibrated(torchvision.models.resnet34, 72), 72),
    "DenseNet-121": (_calibrated(torchvision.models.densenet121, 64), 64),
    "MobileNetV2": (_calibrated(torchvision.models.mobilenet_v2, 96), 96),
}


@functools.cache
def _model(name):
    torch.manual_seed(0)
    return MODELS[name][0]().to(DEVICE).eval()


@torch.no_grad()
def load(name, count):
    """Labels are the model's own answers, so that no attack can skip an image."""
    side = MODELS[name][1]
    x = images("mnist" if side == 28 else "cifar10")[0][:count]
    x = F.interpolate(x, side, mode="bilinear").clamp(0, 1)
    with torch.enable_grad():
        model = _model(name)
    balls = MNIST if side == 28 else CIFAR if side == 32 else IMAGENET
    return Subject(model, x, torch.cat([model(part).argmax(1) for part in x.split(32)]), balls)


def strength(subject, z):
    """The mean cross-entropy at these images, and how many of them withstand the attack."""
    with torch.no_grad(), fr.engine.state.exact(z.device):
        logits = torch.cat([subject.model(part) for part in z.split(32)])
    robust = int((logits.argmax(1) == subject.y).sum())
    return {"loss": F.cross_entropy(logits, subject.y).item(), "robust": robust}


def cases(*listed):
    """Parameters named by their values. One that ends in "quick" is in the quick form too."""

    def case(values):
        marks = [pytest.mark.quick] * (values[-1] == "quick")
        values = values[: len(values) - len(marks)]
        return pytest.param(*values, marks=marks, id=", ".join(map(str, values)))

    return list(map(case, listed))


def on(backend, function, *args, **kwargs):
    """The call, as a contender on one backend."""

    def call():
        with fr.use_backend(backend):
            return function(*args, **kwargs)

    return call


def precisions():
    """What training takes by default, and then fp32 if that is another."""
    return list(dict.fromkeys([fr.engine.state.resolve_precision("auto", DEVICE, True), "fp32"]))


def ours(function):
    """The function as a contender in each of `precisions`."""

    def call(precision):
        with fr.engine.state.autocast(precision, DEVICE):
            return function()

    return {f"fastrobust {p}": functools.partial(call, p) for p in precisions()}
