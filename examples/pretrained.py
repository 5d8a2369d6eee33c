"""Attack a timm ResNet and a Hugging Face ViT at 224 pixels: python pretrained.py PHOTO..."""

import sys

import torch
from PIL import Image

import fastrobust as fr

MODELS = "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"


def main(name, photos, steps=10):
    model, transform = fr.models.pretrained(name)  # Its normalisation is already declared.
    x = torch.stack([transform(photo.convert("RGB")) for photo in photos])
    y = model(x).argmax(1)
    z = fr.pgd(model, x, y, fr.Linf(2 / 255), steps=steps, seed=0)
    print(f"{name}: classes {y.tolist()} become {model(z).argmax(1).tolist()}")
    return model, x, z


if __name__ == "__main__":
    for name in MODELS:
        main(name, [Image.open(path) for path in sys.argv[1:]])
