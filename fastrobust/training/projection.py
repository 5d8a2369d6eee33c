"""RAMP's gradient projection (Jiang and Singh, 2024), which blends in clean training."""

import copy
from typing import Any

import torch
from torch import Tensor

from fastrobust.checks import check_amount
from fastrobust.objectives.single import Clean
from fastrobust.training.average import stored_tensors
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.optimizers import reset_state


class GradientProjection(Callback):
    """Each epoch is also trained on clean data, from the same weights, and the two are blended.

    If the objective changes a tensor by `a` and the clean epoch by `n`, it ends up changed by
    ``(1 - share) * a + share * max(cos(n, a), 0) * n``. BatchNorm's statistics count as tensors.
    The clean epochs have their own momentum, and keep the rate at which the epoch began.
    """

    def __init__(self, share: float = 0.5) -> None:
        self.share = check_amount("share", share)
        if self.share >= 1:
            raise ValueError(f"share is the clean epoch's, and must be under 1, but got {share!r}.")

    def describe(self, run: Run) -> dict[str, str]:
        return {"projection": f"a clean epoch beside each, with a share of {self.share:g}"}

    def on_start(self, run: Run) -> None:
        self._run, state = run, run.optimizer.state
        self._start: list[Tensor] = []
        self._clean: list[Tensor] = []
        self._state = copy.copy(state)
        self._state.update({weight: copy.deepcopy(values) for weight, values in state.items()})
        self._swap(run)
        reset_state(run.optimizer)
        self._swap(run)

    def state_dict(self) -> dict[str, Any]:
        self._swap(self._run)
        clean = self._run.optimizer.state_dict()
        self._swap(self._run)
        return {"optimizer": clean, "start": self._start, "clean": self._clean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._swap(self._run)
        self._run.optimizer.load_state_dict(state["optimizer"])
        self._swap(self._run)
        live = stored_tensors(self._run.model)
        self._start, self._clean = (
            [t.to(like.device) for t, like in zip(state[key], live, strict=False)]
            for key in ("start", "clean")
        )

    def _swap(self, run: Run) -> None:
        run.optimizer.state, self._state = self._state, run.optimizer.state

    def before_epoch(self, run: Run) -> None:
        self._start = [t.detach().clone() for t in stored_tensors(run.model)]
        self._swap(run)
        try:
            run.extra_epoch(Clean())
            self._clean = [t.detach().clone() for t in stored_tensors(run.model)]
        finally:
            self._swap(run)
            for tensor, start in zip(stored_tensors(run.model), self._start, strict=True):
                tensor.detach().copy_(start)

    @torch.no_grad()
    def after_updates(self, run: Run) -> None:
        for tensor, start, end in zip(
            stored_tensors(run.model), self._start, self._clean, strict=True
        ):
            if tensor.is_floating_point():
                # A constant may be infinite, as an attention mask is.
                own, clean = ((t.double() - start).where(t != start, 0) for t in (tensor, end))
                cosine = ((own * clean).sum() / (own.norm() * clean.norm())).nan_to_num(0)
                tensor.copy_(start + own.lerp(cosine.clamp(min=0) * clean, self.share))
        self._start, self._clean = [], []
