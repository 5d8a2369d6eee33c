"""Files that appear whole or not at all, and folders that one process writes at a time."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from filelock import FileLock, Timeout
from torch import Tensor


@contextmanager
def writing(path: str | os.PathLike) -> Iterator[IO[bytes]]:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def written(text: str, path: str | os.PathLike | None) -> str:
    """The text, once it is also in the file, if one is named."""
    if path is not None:
        with writing(path) as file:
            file.write(text.encode())
    return text


def digest(*parts: Tensor | str) -> str:
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            total.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            total.update(part.encode())
    return total.hexdigest()


@contextmanager
def owning(folder: Path | None) -> Iterator[None]:
    """Wait until no other process has the folder. The system frees the lock of one that dies."""
    if folder is None:
        yield
        return
    if folder.is_file():
        raise ValueError(f"out must be a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        warnings.warn(f"Another process is writing to {folder}. Waiting for it.", stacklevel=2)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
