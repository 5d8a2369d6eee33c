import json
import random
import signal
import subprocess
import sys
import time
import warnings
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import fastrobust as fr
from fastrobust.files import owning
from tests.training import runs
from tests.training.runs import BALLS, Stop, network


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def figures(history):
    return [{k: v for k, v in record.items() if k != "seconds"} for record in history]


class Steps(fr.Callback):
    def __init__(self):
        self.seen = []

    def before_step(self, run):
        self.seen.append(run.step)


class Switch(fr.Callback):
    """Knows nothing of resuming."""

    def before_epoch(self, run):
        run.objective = fr.AT(fr.L2(0.1 * run.epoch), steps=1)


def mixup(model, x, y):
    share = np.random.beta(1, 1) * random.random() / 4
    return nn.functional.cross_entropy(model(x.lerp(x.flip(0), share)), y)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=15)


def numpy_schedule(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 if not epoch else np.cos(epoch) ** 2)


class Thaw(fr.Callback):
    def before_epoch(self, run):
        if run.epoch == 2:
            self.on_resume(run)
            run.model[1].eval().requires_grad_(False)

    def on_resume(self, run):
        if run.epoch >= 2:
            run.optimizer.add_param_group({"params": run.model[0].parameters()})


def loader():
    dataset = torch.utils.data.TensorDataset(*runs.data())
    return DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(2))


def atvr():
    return fr.ATVR(BALLS[0], lam=0.5, steps=2)


# Each gives the data, the objective and options; then the update from which it resumes, of 7 made.
CASES = {
    "atvr": (
        lambda: (
            runs.data(),
            atvr(),
            {"validation": runs.data(8), "average": 0.9, "augment": "crop_flip"},
        ),
        7,
    ),
    "rex": (
        lambda: (
            runs.data(),
            fr.REx(BALLS, steps=2) + fr.Variation(BALLS[1], steps=2),
            {
                "callbacks": [
                    fr.RExSchedule(3, baseline=fr.EAT(BALLS, steps=2), pretrain_epochs=1)
                ],
                "optimizer": "adam",
            },
        ),
        7,
    ),
    "ramp": (
        lambda: (
            runs.data(),
            fr.RAMP(BALLS, steps=2),
            {
                "callbacks": [fr.GradientProjection()],
                "scheduler": lambda o: lr_scheduler.MultiStepLR(o, [1, 2]),
            },
        ),
        7,
    ),
    "random transforms": (lambda: (runs.Jittered(), atvr(), {"scheduler": one_cycle}), 7),
    "own function": (lambda: (runs.data(), mixup, {"accumulate": 2, "epochs": 4}), 7),
    "NumPy's numbers": (lambda: (runs.data(), atvr(), {"scheduler": numpy_schedule}), 7),
    "thawing": (
        lambda: (
            runs.data(),
            atvr(),
            {
                "callbacks": [Thaw()],
                "optimizer": lambda w: torch.optim.SGD(w[2:], 0.1, 0.9),
                "scheduler": lambda o: lr_scheduler.StepLR(o, 1),
            },
        ),
        7,
    ),
    "own loader": (lambda: (loader(), atvr(), {}), 5),
    "own callback": (lambda: (runs.data(), atvr(), {"callbacks": [Switch()]}), 5),
}


@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_run_ends_exactly_as_an_unbroken_one(name, tmp_path):
    def run(model, *more, **others):
        random.seed(0), np.random.seed(0)
        data, objective, options = CASES[name][0]()
        options = {"epochs": 3, "batch_size": 8, "verbose": False} | options | others
        options["callbacks"] = [*options.get("callbacks", ()), *more]
        return fr.train(model, data, objective, **options)

    want = run(unbroken := network(), seed=3)
    with pytest.raises(KeyboardInterrupt):
        run(network(), Stop(7), seed=3, out=tmp_path, save_seconds=0)
    got = run(resumed := network(seed=9), steps := Steps(), out=tmp_path)
    assert steps.seen[0] == CASES[name][1]
    same(resumed, unbroken)
    assert figures(got) == figures(want)


@pytest.mark.parametrize("moment", ["step", "save", "evaluation"])
def test_kill_9_loses_only_recent_work(moment, tmp_path):
    command = [sys.executable, "-m", runs.__name__, moment, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    if moment == "evaluation":
        with fr.engine.tally.counting() as spent:
            got = runs.evaluate(tmp_path)
        torch.testing.assert_close(got.examples, runs.evaluate().examples, rtol=0, atol=0)
        assert spent["backward"] < sum(backward for _, backward in got.passes.values())
        return
    runs.train(resumed := network(seed=9), out=tmp_path, callbacks=[steps := Steps()])
    runs.train(unbroken := network())
    assert steps.seen[0] == {"step": 6, "save": 5}[moment]
    same(resumed, unbroken)


def test_a_finished_run_is_plain_files_and_loads_its_result(tmp_path):
    def classifier(seed):
        return fr.Classifier(network(seed=seed), mean=0.5, std=0.25, data="pixels")

    history = runs.train(model := classifier(0), out=tmp_path, checkpoint_every=2, keep="last")
    names = {path.name for path in tmp_path.glob("[!.]*")}
    assert names == {"run.json", "metrics.jsonl", "model.safetensors", "epoch-0002.safetensors"}
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == history
    (bare := network(seed=1)).load_state_dict(load_file(tmp_path / "model.safetensors"))
    same(bare, model.module)
    same(fr.models.load(network(seed=1), tmp_path), model)
    again = runs.train(other := classifier(1), out=tmp_path, keep="last", callbacks=[Stop(0)])
    assert again == history
    same(other, model)


def test_a_run_of_format_1_still_resumes(tmp_path):
    for path in (Path(__file__).parent / "format-1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    index = json.loads((tmp_path / "run.json").read_text())
    with pytest.raises(KeyboardInterrupt):
        runs.stored_run(model := network(), tmp_path, steps := Steps(), Stop(6))
    assert steps.seen == [6]
    torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / "checkpoint.pt")["model"])
    assert len(runs.stored_run(model, tmp_path)) == index["binding"]["epochs"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": lambda: network(noisy=False)}, "architecture"),
        (
            {"model": lambda: fr.Classifier(network(), mean=0, std=2, data="pixels")},
            "normalisation",
        ),
        ({"data": lambda: (runs.data()[0].flip(3), runs.data()[1])}, "data"),
        ({"objective": lambda: fr.ATVR(BALLS[0], lam=0.6, steps=2)}, "objective"),
        ({"lr": 0.3}, "optimizer"),
        ({"epochs": 4}, "epochs"),
        ({"seed": 2}, "seed"),
        ({"scheduler": lambda o: lr_scheduler.StepLR(o, 2)}, "scheduler"),
        ({"freeze": "0"}, "frozen"),
        ({"callbacks": [fr.Warmup(0)]}, "callbacks"),
    ],
)
def test_another_run_is_refused_and_the_first_stays_intact(change, named, tmp_path):
    def run(model=network, data=runs.data, objective=atvr, **options):
        usual = {"epochs": 3, "seed": 1, "scheduler": lambda o: lr_scheduler.StepLR(o, 1)}
        fr.train(model(), data(), objective(), out=tmp_path, verbose=False, **usual | options)

    with pytest.raises(KeyboardInterrupt):
        run(callbacks=[Stop(1)])
    for unfinished in (tmp_path, tmp_path / "checkpoint.pt"):
        with pytest.raises(ValueError, match="unfinished run"):
            fr.models.load(network(), unfinished)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(ValueError, match=f"holds another run(.|\n)*  {named}"):
        run(**change)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


LAM = 0.1


class Scaled(nn.Module):
    def __init__(self, lam):
        super().__init__()
        self.lam = lam

    def forward(self, model, x, y):
        return self.lam * nn.functional.cross_entropy(model(x), y)


def through(inner):
    return lambda model, x, y: inner(model, x, y)


def reading(options):
    return lambda model, x, y: Scaled(options.lam)(model, x, y)


SWEEPS = {
    "global": lambda lam: {"objective": lambda model, x, y: Scaled(LAM)(model, x, y)},
    "default": lambda lam: {"objective": lambda model, x, y, lam=lam: Scaled(lam)(model, x, y)},
    "module": lambda lam: {"objective": Scaled(lam)},
    "closure": lambda lam: {"objective": through(fr.AT(fr.Linf(lam), steps=2))},
    "argparse": lambda lam: {"objective": reading(Namespace(lam=lam, job=time.time()))},
    "phase": lambda lam: {
        "scheduler": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 99, pct_start=lam)
    },
    "group": lambda lam: {"optimizer": lambda w: torch.optim.SGD([{"params": w, "momentum": lam}])},
    "callback": lambda lam: {"callbacks": [Stop(lam)]},
    "activation": lambda lam: {"model": network().append(nn.Softplus(lam))},
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_in_ones_own_code_never_gets_another_points_result(name, tmp_path, monkeypatch):
    def run(lam):
        monkeypatch.setitem(globals(), "LAM", lam)
        options = {"model": network(), "objective": fr.Clean()} | SWEEPS[name](lam)
        return fr.train(data=runs.data(), epochs=1, out=tmp_path, verbose=False, **options)

    assert run(0.1) == run(0.1)
    with pytest.raises(ValueError, match="holds another run"):
        run(0.2)


def test_a_clock_or_a_data_sets_own_noise_is_no_other_run_and_a_counter_is_a_warning(tmp_path):
    class Noisy(runs.Jittered):
        def __getitem__(self, n):
            return self.x[n] * np.random.default_rng().random(dtype=np.float32), self.y[n]

    def run(job):
        began = time.time()

        def loss(model, x, y):
            return Scaled(bool(began and job))(model, x, y)

        return fr.train(network(), Noisy(), loss, epochs=1, out=tmp_path, verbose=False)

    first = run(1)
    with pytest.warns(UserWarning, match="objective.job: 1, and now 2"):
        assert run(2) == first


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"mine", "has no run.json"),
        ("run.json", b'{"mine": 1}', "not from fastrobust"),
        ("run.json", b'{"format": "fastrobust run", "version": 2}', "Upgrade"),
    ],
)
def test_someone_elses_files_are_not_replaced(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        runs.train(network(), out=tmp_path)
    assert (tmp_path / name).read_bytes() == content


def test_state_that_could_not_be_read_back_is_refused_at_the_start(tmp_path):
    class Odd(Steps):
        def state_dict(self):
            return {"path": tmp_path}

    with pytest.raises(TypeError, match="could not resume"):
        runs.train(network(), out=tmp_path, callbacks=[odd := Odd()])
    assert odd.seen == []
    assert len(runs.train(network(), out=tmp_path, epochs=1)) == 1


def test_a_nan_keeps_the_last_good_checkpoint(tmp_path):
    class Poison(fr.Callback):
        def before_step(self, run):
            if run.step == 5:
                run.optimizer.param_groups[0]["lr"] = torch.inf

    with pytest.raises(FloatingPointError):
        runs.train(network(), out=tmp_path, save_seconds=0, callbacks=[Poison()])
    runs.train(resumed := network(), out=tmp_path)
    runs.train(unbroken := network())
    same(resumed, unbroken)


def test_a_second_process_waits_for_the_first(tmp_path):
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor() as pool, owning(tmp_path):
        second = pool.submit(lambda: owning(tmp_path).__enter__())
        assert not wait([second], timeout=0.3).done
    assert second.done()


@pytest.mark.parametrize("amx", [False, True])
def test_auto_is_bf16_on_amx_and_a_run_keeps_the_precision_it_began_with(
    amx, tmp_path, monkeypatch
):
    seen = []

    class Watch(fr.Callback):
        def before_step(self, run):
            if run.step == 1 and len(seen) == 1:
                seen.append("stopped")
                raise KeyboardInterrupt

    def note(module, args, output):
        if module.training and len(output) == 4:
            seen.append(output.dtype)

    def train(has_amx):
        monkeypatch.setattr(fr.engine.state, "has_amx", lambda: has_amx)
        (model := nn.Linear(3, 2)).register_forward_hook(note)
        data, options = (torch.full((4, 3), 0.5), [0, 1, 0, 1]), {"epochs": 3, "verbose": False}
        fr.train(model, data, fr.Clean(), out=tmp_path, callbacks=[Watch()], **options)

    with pytest.raises(KeyboardInterrupt):
        train(amx)
    train(not amx)
    dtype = torch.bfloat16 if amx else torch.float32
    assert seen == [dtype, "stopped", dtype, dtype]
