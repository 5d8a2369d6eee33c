"""Trains the CIFAR-10 AlexNet whose features define LPIPS.

    python examples/train_alexnet.py data alexnet.pt --epochs 60

Then:

    features = fr.models.alexnet()
    features.load_state_dict(torch.load("alexnet.pt"))
    threat = fr.LPIPS(0.5, features=features)
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional as F
from torchvision.datasets import CIFAR10

import fastrobust as fr


def train_alexnet(data, epochs, device="cpu"):
    torch.manual_seed(0)
    model = fr.models.alexnet()
    fr.train(
        model,
        data,
        lambda model, x, y: F.cross_entropy(model(x), y),
        epochs=epochs,
        lr=0.02,
        scheduler="cosine",
        augment="crop_flip",
        device=device,
    )
    return model.cpu().eval()


def cifar10(folder, train):
    images = CIFAR10(folder, train, download=True)
    return torch.from_numpy(images.data).permute(0, 3, 1, 2), torch.tensor(images.targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the folder that holds CIFAR-10, or that it is downloaded to")
    parser.add_argument("weights", type=Path, help="the file to write")
    parser.add_argument("--epochs", type=int, default=60)
    options = parser.parse_args()
    options.weights.parent.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = train_alexnet(cifar10(options.data, True), options.epochs, device)
    torch.save(model.state_dict(), options.weights)
    print(fr.evaluate(model, cifar10(options.data, False), {}))
