"""Files that appear whole or not at all, and folders that one process writes at a time."""

import hashlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import torch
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
    if folder is None or sys.platform == "win32":
        yield
        return
    import fcntl

    if folder.is_file():
        raise ValueError(f"out must be a folder, but {folder} is a file.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file, ExitStack() as stack:
        with suppress(OSError):  # Some clusters' file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                warnings.warn(f"Another process is writing to {folder}. Waiting.", stacklevel=2)
                fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A loader's workers share the file.
        yield
