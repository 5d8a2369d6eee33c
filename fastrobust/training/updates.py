"""One update of the weights, alone or among several processes."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrobust.checks import check_amount
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.objectives.base import Objective, Share
from fastrobust.team import Team
from fastrobust.training.callbacks import Loss, Run


class Updater:
    """Each update's seed comes from PyTorch's generator.

    Processes draw different amounts from that, so a team takes its seeds from a copy, and gives
    each member's own generator a new seed after every update.
    """

    def __init__(
        self,
        classifier: Classifier,
        team: Team,
        precision: str,
        clip_norm: float | None,
        clip_value: float | None,
    ) -> None:
        self._classifier, self._team, self._precision = classifier, team, precision
        self._device = classifier.device or torch.device("cpu")
        self._clips = [
            (clip, check_amount(name, bound))
            for name, bound, clip in (
                ("clip_value", clip_value, nn.utils.clip_grad_value_),
                ("clip_norm", clip_norm, nn.utils.clip_grad_norm_),
            )
            if bound is not None
        ]
        if not all(bound for _, bound in self._clips):
            raise ValueError(
                "Clipping gradients to 0 would train nothing. For no clipping, pass None."
            )
        self._seeds, self._last = torch.default_generator, 0
        if team.size > 1:
            self._seeds = torch.Generator().set_state(torch.get_rng_state())
            self._diverge(torch.initial_seed())

    def _diverge(self, seed: int) -> None:
        self._last = seed
        if self._team.size > 1:
            state.reseed(seed + 1 + self._team.rank, self._device)

    def _backward(self, run: Run, objective: Loss, share: Share, seed: int) -> dict[str, Tensor]:
        classifier, autocast = self._classifier, state.autocast(self._precision, self._device)
        if not isinstance(objective, Objective):
            losses = []
            for (x, y, _), weight in zip(share.parts, share.weights, strict=True):
                with autocast:
                    loss = objective(run.model, classifier.from_pixels(x), y) * weight
                (loss * self._team.size).backward()
                losses.append(loss.detach())
            self._team.add([total := torch.stack(losses).sum()])
            return {"loss": total}
        with autocast:
            whole = len(share.parts) == 1
            loss = (objective.loss if whole else objective.accumulate)(classifier, share, seed)
        if whole:
            loss.backward()
        return objective.measured

    def _exchange(self, weights: list[Tensor]) -> None:
        """Average the gradients, once the search and the loss are done, as DDP would."""
        self._team.add(
            [used := torch.tensor([w.grad is not None for w in weights], dtype=torch.int32)]
        )
        grads = []
        for weight in (w for w, users in zip(weights, used.tolist(), strict=True) if users):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grads.append(weight.grad.div_(self._team.size))
        self._team.add(grads)
        self._team.follow(self._classifier.module.buffers())

    def __call__(self, run: Run, objective: Loss, share: Share) -> dict[str, Tensor]:
        seed = state.resolve_seed(None, self._seeds)
        run.optimizer.zero_grad()
        measured = self._backward(run, objective, share, seed)
        weights = [weight for group in run.optimizer.param_groups for weight in group["params"]]
        if self._team.size > 1:
            self._exchange(weights)
        for clip, bound in self._clips:
            clip(weights, bound)
        run.optimizer.step()
        self._diverge(seed)
        return measured

    def state_dict(self) -> dict[str, Any]:
        """With Python's and NumPy's generators, which a user's own functions may draw from."""
        kind, words, *rest = np.random.get_state()
        return {
            "seeds": self._seeds.get_state(),
            "last": self._last,
            "gpu": state.generators(self._device)[1:],
            "python": random.getstate(),
            "numpy": (kind, np.asarray(words).tolist(), *rest),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._seeds.set_state(saved["seeds"])
        if saved["gpu"] and self._device.type == "cuda":
            torch.cuda.set_rng_state(saved["gpu"][0], self._device)
        if self._team.leads:
            random.setstate(saved["python"])
            np.random.set_state(saved["numpy"])
        self._diverge(saved["last"])
