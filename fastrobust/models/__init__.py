"""Networks from the papers, their checkpoints, and other people's pretrained models.

The networks take [0, 1] images unless wrapped in a `Classifier`.
"""

import os
from collections.abc import Callable

from torch import nn

from fastrobust.checks import check_choice, check_count
from fastrobust.models.alexnet import AlexNet, alexnet
from fastrobust.models.hub import pretrained
from fastrobust.models.plain import convnet, mlp, vgg16
from fastrobust.models.resnet import (
    ResNet,
    imagenette_resnet18,
    preact_resnet18,
    resnet18,
    resnet50,
    wrn28_10,
)
from fastrobust.models.weights import load_weights, save

__all__ = [
    "AlexNet",
    "ResNet",
    "alexnet",
    "convnet",
    "imagenette_resnet18",
    "load",
    "mlp",
    "preact_resnet18",
    "pretrained",
    "resnet18",
    "resnet50",
    "save",
    "vgg16",
    "wrn28_10",
]

ARCHITECTURES: dict[str, Callable[[int], nn.Module]] = {
    make.__name__: make
    for make in (
        mlp,
        convnet,
        resnet18,
        resnet50,
        preact_resnet18,
        wrn28_10,
        vgg16,
        alexnet,
        imagenette_resnet18,
    )
}


def load(model: str | nn.Module, weights: str | os.PathLike, *, classes: int = 10) -> nn.Module:
    """A built-in architecture by its name, or a model of yours, with the weights in a file.

    The file is safetensors or from `torch.save`; a training run's folder stands for its result.
    Use what is returned: it is a `Classifier` if the file stores a normalisation. A new model is in
    eval mode.
    """
    if isinstance(model, nn.Module):
        return load_weights(model, weights)
    check_choice("model", model, ARCHITECTURES)
    return load_weights(
        ARCHITECTURES[model](check_count("classes", classes, least=2)), weights
    ).eval()
