"""A training run on disk. Each file appears whole or not at all."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastrobust.files import writing, written
from fastrobust.models.weights import read_torch_file, save, unreadable_classes
from fastrobust.training.settings import Settings

FORMAT, VERSION = "fastrobust run", 1
INDEX, CHECKPOINT, METRICS, RESULT = (
    "run.json",
    "checkpoint.pt",
    "metrics.jsonl",
    "model.safetensors",
)

History = list[dict[str, Any]]


def _plain(value: Any) -> Any:
    """What a callback adds to a record may be a tensor or a NumPy number."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, default=_plain, indent=indent)


class Folder:
    """`index` is what run.json holds, if a run has begun here."""

    def __init__(self, path: Path) -> None:
        self.path, self.index = path, self._index(path)
        resumable = (path / CHECKPOINT).exists()
        if self.index and not resumable and not self.finished and not (path / METRICS).exists():
            self.index = {}  # It was stopped before it had saved anything.
        if not self.finished and not (self.index and resumable):
            results = [path / name for name in (CHECKPOINT, METRICS, RESULT)]
            for taken in filter(Path.exists, [*results, *path.glob("epoch-*.safetensors")]):
                raise ValueError(
                    f"{taken} exists, and {path} has no {INDEX} and {CHECKPOINT} to continue from. "
                    "It is unchanged. Choose another folder for out=."
                )

    @staticmethod
    def _index(path: Path) -> dict[str, Any]:
        if not (path / INDEX).exists():
            return {}
        try:
            index = json.loads((path / INDEX).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path / INDEX} is damaged, or is not JSON: {error}.") from None
        if not isinstance(index, dict) or index.get("format") != FORMAT:
            raise ValueError(f"{path / INDEX} is not from fastrobust. Choose another folder.")
        if index.get("version") != VERSION:
            raise ValueError(f"{path} is from a later fastrobust. Upgrade fastrobust.")
        return index

    @property
    def finished(self) -> bool:
        return "history" in self.index

    def began_with(self, setting: str) -> Any:
        """None if no run has begun here."""
        return self.index.get("binding", {}).get(setting)

    def _differences(self, kind: str, settings: Settings) -> str:
        stored, now = self.index[kind], json.loads(as_json(getattr(settings, kind)))
        odd = (key for key in stored if key in now and as_json(stored[key]) != as_json(now[key]))
        return "".join(f"\n  {key}: {stored[key]}, and now {now[key]}" for key in odd)

    def open(self, settings: Settings) -> dict[str, Any] | None:
        """Begin a run, or check that it is the one here. Return the state to continue from."""
        if not self.index:
            self.index = {"format": FORMAT, "version": VERSION, **settings._asdict()}
            written(as_json(self.index, 2), self.path / INDEX)
            return None
        if listed := self._differences("binding", settings):
            raise ValueError(
                f"{self.path} holds another run, so this one cannot continue it:{listed}\nIt is "
                f"unchanged. Choose another folder for out=. If a difference is harmless, remove "
                f"that entry from its {INDEX}."
            )
        if listed := self._differences("incidental", settings):
            warnings.warn(
                f"The run in {self.path} began with other values in your own code. If they are "
                f"settings, this result is not theirs, and needs another folder:{listed}",
                stacklevel=2,
            )
        return None if self.finished else read_torch_file(self.path / CHECKPOINT)

    def save(self, state: dict[str, Any]) -> None:
        """A checkpoint that could not be read back never replaces the last."""
        with writing(self.path / CHECKPOINT) as file:
            torch.save({"version": VERSION} | state, file)
            file.flush()
            if odd := unreadable_classes(file.name):
                raise TypeError(
                    "The state of the optimizer, the scheduler, the objective and each callback "
                    f"must be tensors and plain values. With {odd[0]}, the run could not resume."
                )

    def save_metrics(self, history: History) -> None:
        written("".join(f"{as_json(record)}\n" for record in history), self.path / METRICS)

    def save_epoch(self, model: nn.Module, epoch: int) -> None:
        save(model, self.path / f"epoch-{epoch:04}.safetensors")

    def finish(self, model: nn.Module, history: History) -> None:
        save(model, self.path / RESULT)
        self.save_metrics(history)
        written(as_json(self.index | {"history": history}, 2), self.path / INDEX)
        (self.path / CHECKPOINT).unlink()
