"""The networks without shortcuts."""

from collections import OrderedDict

from torch import Tensor, nn

_VGG16 = (64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512)


class MLP(nn.Module):
    """784, 512, 512 and 10 units: the MNIST network of Ibrahim et al. (2022)."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 512), nn.Linear(512, 512)
        self.fc3 = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


class VGG(nn.Module):
    """VGG-16 (Simonyan and Zisserman, 2015) with BatchNorm, for 32 pixels."""

    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.features, before = nn.Sequential(), 3
        for stage in _VGG16:
            for after in stage:
                conv = nn.Conv2d(before, after, 3, padding=1)
                self.features.extend([conv, nn.BatchNorm2d(after), nn.ReLU()])
                before = after
            self.features.append(nn.MaxPool2d(2))
        self.classifier = nn.Sequential()
        for _ in range(2):
            self.classifier.extend([nn.Dropout(), nn.Linear(512, 512), nn.ReLU()])
        self.classifier.append(nn.Linear(512, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


def convnet(classes: int = 10) -> nn.Module:
    """Two strided convolutions with BatchNorm, and two linear layers: for MNIST on a CPU."""
    features = nn.Sequential()
    for before, after in ((1, 16), (16, 32)):
        conv = nn.Conv2d(before, after, 3, 2, 1, bias=False)
        features.extend([conv, nn.BatchNorm2d(after), nn.ReLU()])
    features.extend([nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU()])
    return nn.Sequential(OrderedDict(features=features, classifier=nn.Linear(64, classes)))


def mlp(classes: int = 10) -> MLP:
    return MLP(classes)


def vgg16(classes: int = 10) -> VGG:
    return VGG(classes)
