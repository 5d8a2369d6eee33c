"""Residual networks for 32-pixel images: a 3 x 3 stem and no max-pool."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv(before: int, after: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)


class Block(nn.Module):
    """He et al. (2016a): BatchNorm and ReLU follow each convolution."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _conv(after, after, 3), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride != 1 or before != after:
            self.downsample.extend([_conv(before, after, 1, stride), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (branch + self.downsample(x)).relu()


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
    """Stages of basic blocks, each twice as wide and half as high as the one before.

    Args:
        blocks: The number of blocks in each stage.
        width: The first stage's channels.
    """

    def __init__(
        self,
        blocks: Sequence[int] = (2, 2, 2, 2),
        *,
        width: int = 64,
        classes: int = 10,
        preactivation: bool = False,
    ) -> None:
        super().__init__()
        block, before = PreActBlock if preactivation else Block, width
        self.preactivation = preactivation
        self.conv1 = _conv(3, width, 3)
        self.bn1 = nn.BatchNorm2d(width << len(blocks) - 1 if preactivation else width)
        self.stages = [f"layer{number + 1}" for number in range(len(blocks))]
        for number, (name, count) in enumerate(zip(self.stages, blocks, strict=True)):
            after = width << number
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
