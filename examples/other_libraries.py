"""torchattacks and foolbox, unchanged, on the fast path."""

import foolbox
import torch
import torchattacks

import fastrobust as fr


def main(model, x, y, eps=8 / 255):
    with fr.accelerate(model) as fast:
        momentum = torchattacks.MIFGSM(fast, eps=eps, alpha=eps / 4)(x, y)
        boxed = foolbox.PyTorchModel(fast, bounds=(0, 1), device=x.device)
        _, projected, _ = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25)(
            boxed, x, y, epsilons=eps
        )
    return momentum, projected


if __name__ == "__main__":
    model, x = fr.models.resnet18().eval(), torch.rand(32, 3, 32, 32)
    y = model(x).argmax(1)
    for z in main(model, x, y):
        print(f"{(model(z).argmax(1) != y).sum()} of {len(x)} answers changed")
