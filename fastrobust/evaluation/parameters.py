"""The parameters behind a column's examples. A lattice or a plan is large but mostly zeros."""

import io
import zlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor


class Parameters(Mapping[int, Tensor]):
    """From a sample's row in the report to its parameter, which is held compressed."""

    def __init__(self) -> None:
        self._packed: dict[int, bytes] = {}

    def __getitem__(self, row: int) -> Tensor:
        file = io.BytesIO(zlib.decompress(self._packed[int(row)]))
        return torch.from_numpy(np.load(file, allow_pickle=False))

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._packed))

    def __len__(self) -> int:
        return len(self._packed)

    def __repr__(self) -> str:
        return f"<the parameters of {len(self)} samples>"

    def add(self, row: int, parameter: Tensor) -> None:
        np.save(file := io.BytesIO(), parameter.contiguous().cpu().numpy())
        self._packed[row] = zlib.compress(file.getvalue(), 1)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Each one's row and length, and all their bytes."""
        index = [(row, len(self._packed[row])) for row in self]
        joined = np.frombuffer(bytearray().join(self._packed[row] for row in self), np.uint8)
        return torch.tensor(index, dtype=torch.long, device="cpu"), torch.from_numpy(joined)

    def extend(self, index: Tensor | None, packed: Tensor | None) -> "Parameters":
        """With what `tensors` gave."""
        if index is not None and packed is not None:
            file = io.BytesIO(packed.numpy().tobytes())
            self._packed |= {row: file.read(length) for row, length in index.tolist()}
        return self
