"""Avg against Avg+REx on the MNIST MLP: Table 1 of Ibrahim et al. (2022), in an hour of one core.

    python -m benchmarks.rex_mnist mixed|pgds <folder>

Weights that are already in the folder are used again. The AutoAttack row needs pyautoattack.
"""

import copy
import sys
import time
from pathlib import Path

import torch

import fastrobust as fr
from tests.check_data import load_check_data

SHARED_EPOCHS, OWN_EPOCHS = 7, 6
PAPER = fr.presets.REX_MNIST


def train(pretrained, domains, x, y):
    """Avg, which then goes on in two copies: one as it was, and one with the penalty."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    data, held_out = ((x[rows], y[rows]) for rows in (order[12_000:], order[:1280]))
    recipe = {"lr": 0.01, "weight_decay": 0, "scheduler": "constant"}
    recipe |= {"validation": held_out, "validation_threats": domains}
    avg, began = pretrained, time.process_time()
    shared = fr.train(
        avg, data, fr.Avg(domains), epochs=SHARED_EPOCHS, keep="last", seed=0, **recipe
    )
    rex, recipe = copy.deepcopy(avg), recipe | {"epochs": OWN_EPOCHS, "seed": 1}
    history = {
        "shared": shared,
        "Avg": fr.train(avg, data, fr.Avg(domains), **recipe),
        "Avg+REx": fr.train_rex(rex, data, threats=domains, beta=10, start_epoch=1, **recipe),
    }
    weights = {"Avg": avg.state_dict(), "Avg+REx": rex.state_dict()}
    return {"weights": weights, "history": history, "cpu_seconds": time.process_time() - began}


def score(model, seen, x, y):
    raise NotImplementedError


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    torch.set_num_threads(1)
    images, networks = load_check_data()
    folder.mkdir(parents=True, exist_ok=True)
    domains, stored = getattr(PAPER, kind), folder / f"{kind}.pt"
    if not stored.exists():
        run = train(networks.load("mlp-plain"), domains, *images.load("mnist", "train"))
        torch.save(run, stored)
