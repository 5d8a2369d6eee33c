"""Each epoch's figures for TensorBoard."""

import os
from typing import Any

from fastrobust.training.callbacks import Callback, Run


class TensorBoard(Callback):
    """Needs the ``tensorboard`` package.

    Args:
        folder: By default ``tensorboard`` inside the run's `out`.
    """

    def __init__(self, folder: str | os.PathLike | None = None) -> None:
        self.folder = folder

    def on_start(self, run: Run) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError(
                "This callback needs TensorBoard. Run pip install tensorboard."
            ) from None
        self._folder = self.folder or (run.out and run.out / "tensorboard")
        if not self._folder:
            raise ValueError("TensorBoard needs a folder. Give it one, or pass out= to train.")
        self._kind = SummaryWriter
        self._writer: Any = None

    def after_epoch(self, run: Run, record: dict[str, Any]) -> None:
        if run.rank == 0:  # Purging hides what an interrupted run wrote after its last checkpoint.
            self._writer = self._writer or self._kind(str(self._folder), purge_step=run.epoch)
            for name, value in record.items():
                if isinstance(value, float):
                    self._writer.add_scalar(name, value, run.epoch)
            self._writer.flush()

    def on_end(self, run: Run) -> None:
        if self._writer:
            self._writer.close()
