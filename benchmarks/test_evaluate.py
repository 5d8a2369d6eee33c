"""`evaluate` against pyautoattack on the plain model, on the cases whose verdicts are stored.

Each contender runs once, with no warm-up, so a model's first case includes fastrobust's capture.
"""

import json
import logging
import time
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from pyautoattack import AutoAttack

import fastrobust as fr
from fastrobust.engine import state
from tests.check_data import FOLDER

STORED = FOLDER / "expected" / "autoattack.jsonl"
CASES = list(map(json.loads, STORED.read_text().splitlines())) if STORED.exists() else []
MODELS = {}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peer(model, x, y, case):
    """Standard AutoAttack, and how far it had got when its two APGD members were done."""
    passes, rows, began = Counter(), {}, now()

    def count(module, args):
        passes["forward"] += len(args[0])
        if args[0].requires_grad:
            passes["backward"] += len(args[0])

    class Milestone(logging.Handler):
        def emit(self, record):
            if (text := record.getMessage()).startswith("robust accuracy after APGD-T"):
                robust = round(float(text.split()[4].rstrip("%")) * len(x) / 100)
                rows["APGD-CE and APGD-T"] = {"seconds": now() - began, "robust": robust, **passes}

    logger, handler = logging.getLogger("auto-attack"), Milestone()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    with model.register_forward_pre_hook(count), state.exact(x.device):
        attack = AutoAttack(model, norm=case["norm"], eps=case["eps"], seed=0, device=x.device)
        answers = attack.run_standard_evaluation(x, y)[1]
    logger.removeHandler(handler)
    whole = {"seconds": now() - began, "robust": int((answers == y).sum()), **passes}
    return rows | {"pyautoattack": whole}


def ours(model, x, y, case, suite):
    threat, began = getattr(fr, case["norm"])(case["eps"]), now()
    with warnings.catch_warnings(action="ignore"):
        report = fr.evaluate(model, (x, y), {"t": threat}, suite=suite, seed=0)
    seconds, broken = now() - began, set((~report.robust["t"]).nonzero()[:, 0].tolist())
    stored = {i for rows in (case["misclassified"], *case["broken_by"].values()) for i in rows}
    return {
        "seconds": seconds,
        "robust": len(x) - len(broken),
        **dict(zip(("forward", "backward"), report.passes["t"], strict=True)),
        "missed": sorted(stored - broken),
        "beyond": sorted(broken - stored),
    }


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']}-{case['norm']}")
def test_suites(benchmark, check_data, device, case):
    images, networks = check_data
    samples = images.load("mnist" if "lenet" in case["model"] else "cifar10", "test")
    x, y = (t[case["start"] : case["stop"]].to(device) for t in samples)

    def fresh():
        return networks.load(case["model"]).to(device), x, y, case

    model = MODELS.setdefault(case["model"], fresh()[0])

    def contest():
        rows = {"fastrobust fast": ours(model, x, y, case, "fast")} | peer(*fresh())
        if "lenet" in case["model"] or case["norm"] == "L1":  # One case or more for each norm.
            rows["fastrobust autoattack"] = ours(model, x, y, case, "autoattack")
        benchmark.extra_info.update(rows)

    benchmark.pedantic(contest, rounds=1)


def test_ten_times_the_images(race, check_data, device):
    images, networks = check_data
    model, samples = networks.load("mlp-plain").to(device), images.load("mnist", "test")
    run = partial(fr.evaluate, model, samples, fr.Linf(0.05), examples=False, seed=0)
    run(limit=1000)  # Captures the model.
    race({f"fastrobust, {n:,} images": partial(run, limit=n) for n in (1000, 10_000)})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="takes half an hour on a CPU")
def test_whole_test_set(race, check_data):
    model, samples = (
        check_data[1].load("resnet32-linf").cuda(),
        check_data[0].load("cifar10", "test"),
    )
    run = partial(fr.evaluate, model, samples, fr.Linf(8 / 255), examples=False, seed=0)
    race({"fastrobust bf16": run}, lambda report: {"accuracy": 100 * report.union})
