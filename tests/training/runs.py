"""Small runs that tests repeat, interrupt, kill and share. As a script, it is one such process."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import fastrobust as fr
from tests.helpers import blobs

BALLS = [fr.Linf(0.05), fr.L2(0.3)]


def network(noisy=True, seed=0):
    torch.manual_seed(seed)
    extras = [nn.BatchNorm2d(4), nn.Dropout(0.2)] * noisy
    return nn.Sequential(nn.Conv2d(3, 4, 3), *extras, nn.Tanh(), nn.Flatten(), nn.Linear(144, 4))


def data(count=40):
    torch.manual_seed(0)
    return blobs(count)


class Jittered(torch.utils.data.Dataset):
    """Draws from all three generators."""

    def __init__(self):
        self.x, self.y = data()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, n):
        return self.x[n] * (1 - (torch.rand(()) + random.random() + np.random.rand()) / 30), self.y[
            n
        ]


def train(model, **options):
    usual = {"epochs": 3, "batch_size": 8, "augment": "crop_flip", "validation": 0.2, "seed": 1}
    objective = fr.ATVR(BALLS[0], lam=0.5, steps=2)
    return fr.train(model, data(), objective, **usual | {"verbose": False} | options)


def stored_run(model, out, *callbacks):
    """The one in format-1. Its images do not depend on a generator."""
    x, y = (torch.arange(20 * 192) * 37 % 251).byte().view(20, 3, 8, 8), torch.arange(20) % 4
    options = {
        "epochs": 3,
        "batch_size": 4,
        "validation": (x[:4], y[:4]),
        "average": 0.9,
        "seed": 0,
    }
    objective = fr.REx(BALLS, steps=2) + fr.Variation(BALLS[1], steps=2)
    callbacks = [fr.RExSchedule(1), *callbacks]
    return fr.train(
        model,
        (x, y),
        objective,
        **options,
        out=out,
        save_seconds=0,
        callbacks=callbacks,
        verbose=False,
    )


def evaluate(out=None, **options):
    model, x = network(noisy=False), data(101)[0]
    threats = {"linf": fr.Linf(0.01), "stadv": fr.PGD(fr.StAdv(0.02), steps=3)}
    options = {"seed": 0, "batch_size": 16} | options
    return fr.evaluate(model, (x, model(x).argmax(1)), threats, out=out, **options)


def die_in(owner, name, call, part=False):
    """Be killed in this call of a function, which with `part` has first written half its file."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def doomed(*args, **kwargs):
        if next(calls) == call:
            if part:
                original(*args, **kwargs)
                args[1].truncate(args[1].tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, doomed)


def killed(moment, out):
    if moment == "evaluation":
        die_in(fr.evaluation.storage.Journal, "write", 9)
        evaluate(out)
    elif moment == "save":
        die_in(torch, "save", 8, part=True)
    else:
        die_in(fr.objectives.base.Objective, "loss", 7)
    train(network(), out=out, save_seconds=0)


SHARED = {
    "atvr": lambda: (fr.ATVR(BALLS[0], lam=0.5, steps=2), {}),
    "rex": lambda: (fr.REx(BALLS, steps=2), {"callbacks": [fr.RExSchedule(2)]}),
    "rex in parts": lambda: (fr.REx(BALLS, steps=2), {"accumulate": 2, "clip_norm": 0.5}),
    "eat": lambda: (fr.EAT(BALLS, steps=2), {"average": 0.9}),
    "function": lambda: (lambda model, x, y: nn.functional.cross_entropy(model(x), y), {}),
}


def shared_run(name, model):
    objective, options = SHARED[name]()
    usual = {"epochs": 2, "batch_size": 10, "lr": 0.02, "augment": "flip", "validation": 0.2}
    history = fr.train(model, data(), objective, **usual, **options, seed=0, verbose=False)
    return model.state_dict(), [record["loss"] for record in history]


def own_loop(objective, model, rows=slice(None), parts=0):
    x, y = (t[rows] for t in data(10))
    loss = (
        objective.backward(model, x, y, parts=parts, seed=0)
        if parts
        else objective(model, x, y, seed=0)
    )
    if not parts:
        loss.backward()
    return [p.grad for p in model.parameters()]


class Stop(fr.Callback):
    def __init__(self, step):
        self.step = step

    def before_step(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


def member(out):
    """One of two processes under torchrun. The script itself sets up no process group."""
    rank, found = int(os.environ["RANK"]), {}
    with fr.engine.tally.counting() as spent:
        report = evaluate(out / "report", seed=None)
    found["evaluation"] = report.robust, report.protocol["seed"], spent["backward"]
    found |= {name: shared_run(name, network(False, seed=rank)) for name in SHARED}
    parallel = nn.parallel.DistributedDataParallel
    found["wrapped"] = shared_run("rex", parallel(network(False)))
    for name, objective, rows, parts in [
        ("own atvr", SHARED["atvr"]()[0], slice(5 * rank, 5 * rank + 5), 0),
        ("own rex", SHARED["rex"]()[0], slice(3, 10) if rank else slice(3), 0),
        ("own rex in parts", SHARED["rex"]()[0], slice(3, 10) if rank else slice(3), 2),
    ]:
        model, exchanges = parallel(network(False)), []

        def hook(state, bucket, exchanges=exchanges):
            exchanges.append(bucket.index())
            return allreduce_hook(None, bucket)

        model.register_comm_hook(None, hook)
        found[name] = own_loop(objective, model, rows, parts), len(exchanges)
    found["own batchnorm"] = own_loop(SHARED["atvr"]()[0], parallel(network()), slice(rank, 9))
    train(unbroken := network(seed=rank))
    try:
        train(network(seed=rank), out=out / "run", save_seconds=0, callbacks=[Stop(6)])
    except KeyboardInterrupt:
        train(resumed := network(seed=5), out=out / "run")
    found["batchnorm"] = unbroken.state_dict(), resumed.state_dict()
    dataset = torch.utils.data.TensorDataset(*data())
    loader = torch.utils.data.DataLoader(
        dataset, 4, sampler=torch.utils.data.DistributedSampler(dataset)
    )
    found["loader"] = len(fr.evaluate(unbroken, loader, {}).correct)
    try:
        train(network(), lr=0.1 * (1 + rank))
    except ValueError as error:
        found["refusal"] = str(error)
    try:
        spoilt = [(x * torch.nan if n == 3 else x, y) for n, (x, y) in enumerate(dataset)]
        fr.train(network(), spoilt, fr.Clean(), epochs=1, verbose=False)
    except ValueError as error:
        found["spoilt"] = str(error)
    if not rank:  # As scripts do.
        fr.team.PATIENCE = 0.2
        found["alone"] = len(evaluate(limit=5).correct)
    torch.save(found, out / f"{rank}.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    task, folder = sys.argv[1], Path(sys.argv[2])
    member(folder) if task == "member" else killed(task, folder)
