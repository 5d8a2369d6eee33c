"""Reports and unfinished evaluations on disk. Each file appears whole or not at all."""

import json
import shutil
import zipfile
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrobust.evaluation.column import Column, Gallery, Stage
from fastrobust.evaluation.parameters import Parameters
from fastrobust.files import digest, writing, written

FORMAT, VERSION = "fastrobust report", 2
INDEX = "report.json"
_JOURNAL_VERSION = "1"
_PARAMETERS = "parameter_index", "parameter_bytes"  # What version 2 adds to a column's images.


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    with writing(path) as file:
        np.savez(file, **arrays)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is missing or damaged: {error}. Copy the whole folder again."
        ) from None


class Journal:
    """The finished batches of one column's runs. Without a folder it keeps nothing.

    Args:
        task: What is being run. It may have been begun from several `start`s.
    """

    def __init__(self, folder: Path | None, task: str = "", start: Tensor | str = "") -> None:
        self._task = folder and folder / f"unfinished-{digest(_JOURNAL_VERSION, task)[:16]}"
        self._folder = self._task and self._task / digest(start)[:16]

    def read(self, run: int) -> Iterator[dict[str, Tensor]]:
        return map(read_tensors, self._folder.glob(f"{run}-*.npz") if self._folder else ())

    def write(self, run: int, batch: int, tensors: Mapping[str, Tensor]) -> None:
        if self._folder:
            write_tensors(self._folder / f"{run}-{batch}.npz", tensors)

    def discard(self) -> None:
        if self._task and self._task.exists():
            shutil.rmtree(self._task)


def column_data(column: Column) -> dict[str, Any]:
    """All of a column but its images."""
    plain = {f.name: getattr(column, f.name) for f in fields(column)}
    del plain["examples"], plain["gallery"], plain["parameters"]
    return plain | {
        "broken_by": column.broken_by.tolist(),
        "stages": list(map(asdict, column.stages)),
    }


def _images(column: Column) -> dict[str, Tensor]:
    images = {} if column.examples is None else {"examples": column.examples}
    if column.parameters:
        images |= dict(zip(_PARAMETERS, column.parameters.tensors(), strict=True))
    return images | (column.gallery._asdict() if column.gallery else {})


def is_index(path: Path) -> bool:
    """Whether `save` wrote this file, which starts with a mark that an export lacks."""
    return path.name == INDEX and path.is_file() and path.read_bytes().startswith(b'{"saved"')


def save(
    folder: Path, data: dict[str, Any], columns: Mapping[str, Column], files: dict[Hashable, str]
) -> None:
    """Files of images are named by their content, so the index switches to new ones at a stroke.

    Args:
        files: Remembers those names, so that a run of saves digests each column's images once.
    """
    index = folder / INDEX
    if index.exists():
        _index(folder)  # Someone else's file is not ours to replace.
    for name, column in columns.items():
        if images := _images(column):
            if (key := (name, repr(column.stages))) not in files:
                files[key] = f"images-{digest(*images.values())[:16]}.npz"
            data["columns"][name]["images"] = files[key]
            if not zipfile.is_zipfile(folder / files[key]):
                write_tensors(folder / files[key], images)
    written(json.dumps({"saved": True} | data, allow_nan=False), index)
    used = {column.get("images") for column in data["columns"].values()}
    for path in folder.glob(f"images-{'[0-9a-f]' * 16}.npz"):
        if path.name not in used:
            path.unlink()


def _index(path: Path) -> dict[str, Any]:
    index = path if path.is_file() else path / INDEX
    if not index.exists():
        raise FileNotFoundError(
            f"There is no {INDEX} in {path}. Give the folder of a saved report."
        )
    try:
        data = json.loads(index.read_bytes())
    except ValueError as error:
        raise ValueError(f"{index} is damaged, or is not JSON: {error}.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{index} is not a fastrobust report. Use another folder.")
    if data.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{index} has format version {data.get('version')}, and this fastrobust reads "
            f"up to {VERSION}. Upgrade fastrobust."
        )
    return data


def _column(folder: Path, data: dict[str, Any], examples: bool) -> Column:
    file, ball = data.pop("images", None), data.pop("ball")
    images = read_tensors(folder / Path(file).name) if file and examples else {}
    return Column(
        broken_by=torch.tensor(data.pop("broken_by"), dtype=torch.int16, device="cpu"),
        stages=[Stage(**stage) for stage in data.pop("stages")],
        ball=ball and (ball[0], ball[1]),
        examples=images.pop("examples", None),
        parameters=Parameters().extend(*(images.pop(name, None) for name in _PARAMETERS)),
        gallery=Gallery(**images) if images else None,
        **data,
    )


@torch.inference_mode(False)
def load(path: Path, examples: bool) -> tuple[Tensor, dict[str, Column], Any, Any, Any, Any]:
    """The fields of a report, in order."""
    data, folder = _index(path), path.parent if path.is_file() else path
    try:
        columns = {name: _column(folder, each, examples) for name, each in data["columns"].items()}
        correct = torch.tensor(data["correct"], dtype=torch.bool, device="cpu")
        return correct, columns, data["members"], data["protocol"], data["doubts"], data["pending"]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The report in {path} is damaged or was edited: {error!r}.") from None
