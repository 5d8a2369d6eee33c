"""Avg against Avg+REx on the MNIST MLP: Table 1 of Ibrahim et al. (2022), in an hour of one core.

    python -m benchmarks.rex_mnist <folder>

Weights that are already in the folder are used again.
"""

import copy
import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

import fastrobust as fr
from tests.check_data import load_check_data

SHARED_EPOCHS, OWN_EPOCHS = 7, 6
PAPER = fr.presets.REX_MNIST
DOMAINS = PAPER.mixed


def train(pretrained, x, y):
    """Avg, which then goes on in two copies: one as it was, and one with the penalty."""
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    data, held_out = ((x[rows], y[rows]) for rows in (order[12_000:], order[:1280]))
    recipe = {"lr": 0.01, "weight_decay": 0, "scheduler": "constant"}
    recipe |= {"validation": held_out, "validation_threats": DOMAINS}
    avg, began = pretrained, time.process_time()
    shared = fr.train(
        avg, data, fr.Avg(DOMAINS), epochs=SHARED_EPOCHS, keep="last", seed=0, **recipe
    )
    rex, recipe = copy.deepcopy(avg), recipe | {"epochs": OWN_EPOCHS, "seed": 1}
    history = {
        "shared": shared,
        "Avg": fr.train(avg, data, fr.Avg(DOMAINS), **recipe),
        "Avg+REx": fr.train_rex(rex, data, threats=DOMAINS, beta=10, start_epoch=1, **recipe),
    }
    weights = {"Avg": avg.state_dict(), "Avg+REx": rex.state_dict()}
    return {"weights": weights, "history": history, "cpu_seconds": time.process_time() - began}


def score(model, x, y, out):
    """The rows of Table 1, and then this library's own suite in the three balls."""
    attacks = {
        name: replace(attack, restarts=10) if isinstance(attack, fr.PGD) else attack
        for name, attack in (PAPER.pgds | PAPER.mixed | PAPER.unseen).items()
    }
    attacks["autoattack"] = fr.AutoAttack(fr.Linf(0.3))
    unseen = ["deepfool_hard", "cw2_hard", "autoattack"]
    groups = {"seen": list(DOMAINS), "unseen by all models": unseen}
    groups["all"] = [name for name in attacks if name != "pinf_hard"]
    paper = fr.evaluate(
        model, (x, y), attacks, groups=groups, limit=1000, out=out / "paper", seed=0
    )
    balls = [fr.L1(10), fr.L2(2), fr.Linf(0.3)]
    return paper, fr.evaluate(model, (x, y), balls, limit=1000, out=out / "fast", seed=0)


if __name__ == "__main__":
    folder, (images, networks) = Path(sys.argv[1]), load_check_data()
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    model, stored = networks.load("mlp-plain"), folder / "run.pt"
    if not stored.exists():
        torch.save(train(model, *images.load("mnist", "train")), stored)
    run = torch.load(stored)
    run["accuracy"], run["warnings"] = {}, {}
    for name, weights in run.pop("weights").items():
        model.load_state_dict(weights)
        paper, fast = score(model, *images.load("mnist", "test"), folder / name)
        print(f"\n{name}\n{paper}\n\n{fast}")
        shares = {"clean": paper.clean} | paper.accuracy | paper.groups | fast.accuracy
        run["accuracy"][name] = shares | {"union of the balls": fast.union}
        run["warnings"][name] = paper.warnings + fast.warnings
    (folder / "rex-mnist.json").write_text(json.dumps(run, indent=1))
