"""Networks from the papers. They take [0, 1] images unless wrapped in a `Classifier`."""

from fastrobust.models.alexnet import AlexNet, alexnet
from fastrobust.models.resnet import ResNet, preact_resnet18, resnet18

__all__ = ["AlexNet", "ResNet", "alexnet", "preact_resnet18", "resnet18"]
