"""What a run prints: its settings, a bar with the time left, and a line for each epoch."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from fastrobust.ops.backend import current_backend
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.feed import Augment, Feed
from fastrobust.training.optimizers import Named, SchedulerChoice

_SHARE = re.compile(r"^validation_|^unseen_|_accuracy(_\d+)?$")


class Choices(NamedTuple):
    """The resolved settings that a `Run` does not show."""

    scheduler: SchedulerChoice
    augment: Augment
    keep: str
    device: torch.device
    precision: str
    seed: int
    processes: int


def _name(value: Any) -> str:
    return getattr(value, "__name__", str(value))


def describe(
    run: Run, feed: Feed, callbacks: Sequence[Callback], chosen: Choices
) -> dict[str, str]:
    lines = {"objective": _name(run.objective)}
    for callback in callbacks:
        lines |= callback.describe(run)
    batch = f"{feed.batch_size}" + f" x {feed.accumulate}" * (feed.accumulate > 1)
    lines["data"] = (
        f"{len(feed.source)} images, batch {batch}, {run.epochs} epochs, "
        f"augment {_name(chosen.augment)}, seed {chosen.seed}"
    )
    if feed.held_out is not None:
        lines["validation"] = f"{len(feed.held_out)} images, keep {chosen.keep}"
    group, scheduler = run.optimizer.param_groups[0], chosen.scheduler or "constant"
    numbers = [f"{k} {float(group[k]):g}" for k in ("lr", "momentum", "weight_decay") if k in group]
    schedule = f"{scheduler if isinstance(scheduler, Named) else 'own'} schedule"
    lines["optimizer"] = ", ".join([type(run.optimizer).__name__, *numbers, schedule])
    lines["device"] = f"{chosen.device}, {chosen.precision}, {current_backend()} backend"
    lines["device"] += f", {chosen.processes} processes" * (chosen.processes > 1)
    if chosen.device.type == "cpu" and torch.cuda.is_available():
        lines["device"] += " (a GPU is idle: pass device='cuda')"
    return lines


def _figure(name: str, value: float) -> str:
    text = f"{value:.1%}" if _SHARE.search(name) else f"{value:.4g}"
    return f"{name.replace('_', ' ')} {text}"


class Progress(Callback):
    """The bar appears on a terminal only, so each epoch's line gives the time left too."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings, self._begun = settings, False

    def on_start(self, run: Run) -> None:
        print(
            "\n".join(f"{name + ':':<12}{value}" for name, value in self._settings.items()),
            flush=True,
        )
        self._bar = tqdm(total=run.steps, unit="step", leave=False, disable=None)

    def before_step(self, run: Run) -> None:
        if run.step and not self._begun:
            self._bar.write(f"Resuming in epoch {run.epoch}, after {run.step} updates.")
        self._begun = True
        self._bar.update(run.step - self._bar.n)

    def after_epoch(self, run: Run, record: dict[str, Any]) -> None:
        figures = [
            _figure(k, v) for k, v in record.items() if isinstance(v, float) and k != "seconds"
        ]
        phase = f" ({record['phase']})" if "phase" in record else ""
        figures += ["collapsed to one class"] * record["collapsed"]
        left = tqdm.format_interval(record["seconds"] * (run.epochs - record["epoch"]))
        with tqdm.external_write_mode():
            print(
                f"epoch {record['epoch']}/{run.epochs}{phase}: {', '.join(figures)}; {left} left",
                flush=True,
            )

    def on_end(self, run: Run) -> None:
        self._bar.close()
        kept = [record["epoch"] for record in run.history if record["kept"]]
        if kept and kept[0] != run.epochs:
            print(f"Kept the weights of epoch {kept[0]}, the best in validation.", flush=True)
