"""The epochs of a run, and the state from which it can continue after any update."""

import json
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from fastrobust.objectives.base import Objective, Share
from fastrobust.training.callbacks import Callback, Loss, Run
from fastrobust.training.feed import Feed
from fastrobust.training.folder import Folder, as_json
from fastrobust.training.keeper import Keeper
from fastrobust.training.updates import Updater

_GPU_CHECK_INTERVAL = 25  # Steps between looks at the loss. Each look stalls a GPU.


class Saving(NamedTuple):
    folder: Folder
    seconds: float
    every: int | None


@dataclass
class _Epoch:
    """The one under way. `totals` are each figure's sum over the `samples` that had it."""

    rate: float
    done: int = 0
    seconds: float = 0.0
    totals: dict[str, Any] = field(default_factory=dict)
    samples: Counter[str] = field(default_factory=Counter)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(Callback, hook)


@dataclass
class Epochs:
    """`saving` is None on a process that writes nothing. `whole` is the objective as given."""

    run: Run
    whole: Loss
    feed: Feed
    update: Updater
    keeper: Keeper
    scheduler: Any
    per_update: bool
    callbacks: Sequence[Callback]
    saving: Saving | None
    _epoch: _Epoch | None = None
    _doubt: bool = False  # Whether the objective may not be the one that the run stopped with.
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def _model(self) -> nn.Module:
        return self.feed.source.classifier.module

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self._model, "optimizer": self.run.optimizer}
        parts |= {name: getattr(self, name) for name in ("feed", "update", "keeper", "scheduler")}
        return parts | (
            {"objective": self.whole} if isinstance(self.whole, Objective | nn.Module) else {}
        )

    def state_dict(self) -> dict[str, Any]:
        run, callbacks = self.run, defaultdict(list)
        for callback in self.callbacks:
            callbacks[type(callback).__name__].append(callback.state_dict())
        return {name: part.state_dict() for name, part in self._parts().items()} | {
            "callbacks": dict(callbacks),
            "history": as_json(run.history),
            "counts": (run.epoch, run.step, run.keep_from),
            "epoch": self._epoch and vars(self._epoch),
            "modes": [layer.training for layer in self._model.modules()],
            "learning": [weight.requires_grad for weight in self._model.parameters()],
            "replaced": run.objective is not self.whole,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        run, device = self.run, self.feed.source.classifier.device
        run.history[:], (run.epoch, run.step, run.keep_from) = (
            json.loads(saved["history"]),
            saved["counts"],
        )
        self._model.load_state_dict(saved["model"])
        if saved["epoch"]:
            self._epoch = _Epoch(**saved["epoch"])
            self._epoch.totals = {k: total.to(device) for k, total in self._epoch.totals.items()}
        for callback in self.callbacks:
            if states := saved["callbacks"].get(type(callback).__name__):
                callback.load_state_dict(states.pop(0))
            callback.on_resume(run)  # It may add to the optimiser, whose state comes after.
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])
        for layer, training in zip(self._model.modules(), saved["modes"], strict=True):
            layer.training = training
        for weight, learns in zip(self._model.parameters(), saved["learning"], strict=True):
            weight.requires_grad_(learns)
        hooked = any(_overrides(callback, "on_resume") for callback in self.callbacks)
        self._doubt = saved["replaced"] and not hooked

    def save(self) -> None:
        if self.saving:
            self.saving.folder.save(self.state_dict())
            self._saved_at = time.monotonic()

    def _may_stop_within(self) -> bool:
        """What a `before_epoch` has done is lost, unless its callback can restore it."""
        restores = ("on_resume", "load_state_dict")
        return self.feed.seekable and all(
            not _overrides(callback, "before_epoch")
            or any(_overrides(callback, h) for h in restores)
            for callback in self.callbacks
        )

    def _step(self, epoch: _Epoch, share: Share) -> None:
        run, (x, y, _) = self.run, share.parts[0]
        for callback in self.callbacks:
            callback.before_step(run)
        if self._doubt and run.objective is self.whole:
            warnings.warn(
                "A callback had replaced the objective when this run stopped, and has not done so "
                "again. If it should, give it an on_resume.",
                stacklevel=2,
            )
        self._doubt = False
        self.keeper.observe(x, y)
        for name, value in self.update(run, run.objective, share).items():
            epoch.totals[name] = epoch.totals.get(name, 0) + value * share.total
            epoch.samples[name] += share.total
        run.step, epoch.done = run.step + 1, epoch.done + 1
        self.keeper.average.update(run.step)
        if self.per_update:
            self.scheduler.step()
        if not x.is_cuda or run.step % _GPU_CHECK_INTERVAL == 0:
            self.keeper.check_finite(bool(epoch.totals["loss"].isfinite()))

    def _run_one(self) -> None:
        run, keeper, saving, began = self.run, self.keeper, self.saving, time.perf_counter()
        if self._epoch is None:
            run.epoch += 1
            for callback in self.callbacks:
                callback.before_epoch(run)
            self._epoch = _Epoch(float(run.optimizer.param_groups[0]["lr"]))
        epoch, began, stoppable = self._epoch, began - self._epoch.seconds, self._may_stop_within()
        for share in self.feed.updates(epoch.done):
            self._step(epoch, share)
            due = saving and stoppable and time.monotonic() - self._saved_at >= saving.seconds
            if due and epoch.totals["loss"].isfinite() and keeper.sound():
                epoch.seconds = time.perf_counter() - began
                self.save()
        keeper.check_finite(bool(epoch.totals["loss"].isfinite()))
        if not self.per_update:
            self.scheduler.step()
        for callback in self.callbacks:
            callback.after_updates(run)
        record: dict[str, Any] = {"epoch": run.epoch, "lr": epoch.rate}
        record |= {name: float(total) / epoch.samples[name] for name, total in epoch.totals.items()}
        keeper.end_epoch(record)
        record["seconds"] = time.perf_counter() - began
        run.history.append(record)
        for callback in self.callbacks:
            callback.after_epoch(run, record)
        self._epoch = None

    def run_all(self) -> None:
        run, saving = self.run, self.saving
        while len(run.history) < run.epochs:
            self._run_one()
            if saving and saving.every and run.epoch % saving.every == 0:
                with self.keeper.average.applied():
                    saving.folder.save_epoch(self.feed.source.classifier, run.epoch)
            self.save()
            if saving:
                saving.folder.save_metrics(run.history)
        self.keeper.finish()
        if saving:
            saving.folder.finish(self.feed.source.classifier, run.history)
