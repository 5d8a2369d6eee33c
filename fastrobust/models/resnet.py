"""Residual networks for 32-pixel images: a 3 x 3 stem and no max-pool."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv(before: int, after: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)


def _shortcut(before: int, after: int, stride: int) -> nn.Sequential:
    if stride == 1 and before == after:
        return nn.Sequential()
    return nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))


class Block(nn.Module):
    """He et al. (2016a): BatchNorm and ReLU follow each convolution."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _conv(after, after, 3), nn.BatchNorm2d(after)
        self.downsample = _shortcut(before, after, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (branch + self.downsample(x)).relu()


class Bottleneck(nn.Module):
    """As `Block`, with the 3 x 3 convolution at a quarter of the width."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        inner = after // 4
        self.conv1, self.bn1 = _conv(before, inner, 1), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = _conv(inner, inner, 3, stride), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = _conv(inner, after, 1), nn.BatchNorm2d(after)
        self.downsample = _shortcut(before, after, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(branch)) + self.downsample(x)).relu()


class PreActBlock(nn.Module):
    """He et al. (2016b): BatchNorm and ReLU precede each convolution."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), _conv(before, after, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), _conv(after, after, 3)
        self.downsample = (
            _conv(before, after, 1, stride) if stride != 1 or before != after else None
        )

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        branch = self.conv2(self.bn2(self.conv1(active)).relu())
        return branch + (x if self.downsample is None else self.downsample(active))


class ResNet(nn.Module):
    """Stages of blocks, each twice as wide and half as high as the one before.

    Args:
        blocks: The number of blocks in each stage.
        width: The stem's channels.
        widen: The first stage's channels, as a multiple of the stem's.
    """

    def __init__(
        self,
        blocks: Sequence[int] = (2, 2, 2, 2),
        *,
        width: int = 64,
        classes: int = 10,
        preactivation: bool = False,
        bottleneck: bool = False,
        widen: int = 1,
    ) -> None:
        super().__init__()
        if preactivation and bottleneck:
            raise ValueError("There is no pre-activation bottleneck block here. Choose one.")
        block = PreActBlock if preactivation else Bottleneck if bottleneck else Block
        before = width
        self.preactivation = preactivation
        self.conv1 = _conv(3, width, 3)
        self.bn1 = nn.BatchNorm2d(width * widen << len(blocks) - 1 if preactivation else width)
        self.stages = [f"layer{number + 1}" for number in range(len(blocks))]
        for number, (name, count) in enumerate(zip(self.stages, blocks, strict=True)):
            after = width * widen << number
            first = block(before, after, 2 if number else 1)
            self.add_module(
                name, nn.Sequential(first, *(block(after, after, 1) for _ in range(count - 1)))
            )
            before = after
        self.classifier = nn.Linear(before, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x) if self.preactivation else self.bn1(self.conv1(x)).relu()
        for name in self.stages:
            x = getattr(self, name)(x)
        x = self.bn1(x).relu() if self.preactivation else x
        return self.classifier(x.mean((2, 3)))


def resnet18(classes: int = 10) -> ResNet:
    """The CIFAR ResNet-18 of both papers."""
    return ResNet(classes=classes)


def preact_resnet18(classes: int = 10) -> ResNet:
    return ResNet(classes=classes, preactivation=True)


def resnet50(classes: int = 10) -> ResNet:
    """The CIFAR ResNet-50 of perceptual adversarial training."""
    return ResNet((3, 4, 6, 3), classes=classes, bottleneck=True, widen=4)


def wrn28_10(classes: int = 10) -> ResNet:
    """The wide ResNet of Zagoruyko and Komodakis (2016), without dropout."""
    return ResNet((4, 4, 4), width=16, classes=classes, preactivation=True, widen=10)


def imagenette_resnet18(classes: int = 10) -> nn.Module:
    """For 224 pixels: torchvision's, with its 7 x 7 stem and max-pool."""
    from torchvision import models  # Importing it takes a second.

    return models.resnet18(num_classes=classes)
