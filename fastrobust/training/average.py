"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastrobust.checks import check_amount


def stored_tensors(model: nn.Module) -> list[Tensor]:
    """Each weight and buffer once, though it may have several names."""
    stored = model.state_dict(keep_vars=True).values()
    return list({id(t): t for t in stored if isinstance(t, Tensor)}.values())


class Average:
    """BatchNorm's statistics are averaged too. With no `decay`, it does nothing.

    Attributes:
        values: The averages, in at least float32.
    """

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        self._model, self._decay = model, check_amount("average", decay or 0)
        if self._decay >= 1:
            raise ValueError(f"average is a decay under 1, such as 0.999, but got {decay!r}.")
        wide = (t.to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in self._live())
        self.values = list(wide)

    def _live(self) -> list[Tensor]:
        tensors = stored_tensors(self._model) if self._decay else []
        return [t.detach() for t in tensors if t.is_floating_point()]

    def update(self, step: int) -> None:
        """The decay starts low, so that a short run's result is not its first weights."""
        decay = min(self._decay, step / (step + 9))
        for value, live in zip(self.values, self._live(), strict=True):
            value.add_((live - value).nan_to_num_(0), alpha=1 - decay)  # A mask may be infinite.

    def apply(self) -> None:
        for value, live in zip(self.values, self._live(), strict=True):
            live.copy_(value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        saved = [t.clone() for t in self._live()]
        try:
            self.apply()
            yield
        finally:
            for value, live in zip(saved, self._live(), strict=True):
                live.copy_(value)
