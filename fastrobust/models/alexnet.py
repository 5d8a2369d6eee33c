"""The AlexNet for 32-pixel images whose features define LPIPS in Laidlaw et al. (2021)."""

import torch
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class AlexNet(nn.Module):
    """Takes [0, 1] images, and normalises them with ImageNet's statistics itself."""

    mean: Tensor
    std: Tensor

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        self.features, before = nn.Sequential(), 3
        for number, after in enumerate((64, 192, 384, 256, 256)):
            self.features.extend([nn.Conv2d(before, after, 3, 1 if number else 2, 1), nn.ReLU()])
            self.features.extend([nn.MaxPool2d(2)] * (number in (0, 1, 4)))
            before = after
        self.classifier = nn.Sequential()
        for before in (1024, 4096):
            self.classifier.extend([nn.Dropout(), nn.Linear(before, 4096), nn.ReLU()])
        self.classifier.append(nn.Linear(4096, classes))
        # With no BatchNorm, PyTorch's default would shrink the signal at every layer.
        for layer in self.features:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features((x - self.mean) / self.std).flatten(1))


def alexnet(classes: int = 10) -> AlexNet:
    """Untrained. ``fastrobust train alexnet-cifar10`` trains it."""
    return AlexNet(classes)
