"""Builds the optimiser and its schedule from a name, a function or the user's own object."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fastrobust.checks import check_amount, check_choice


class Milestones:
    """A schedule that cuts the rate tenfold after each of these epochs.

    Args:
        warmup: The epochs over which the rate first rises from 0, a little at each update.
    """

    def __init__(self, *epochs: float, warmup: float = 0) -> None:
        self.epochs = sorted(check_amount("A milestone", epoch) for epoch in epochs)
        self.warmup = check_amount("warmup", warmup)

    def __repr__(self) -> str:
        warmup = [f"warmup={self.warmup:g}"] * bool(self.warmup)
        return f"Milestones({', '.join([*(f'{epoch:g}' for epoch in self.epochs), *warmup])})"

    def factor(self, step: int, per_epoch: int) -> float:
        rise = min((step + 1) / (self.warmup * per_epoch), 1) if self.warmup else 1
        return rise * 0.1 ** sum(step >= epoch * per_epoch for epoch in self.epochs)


Named = str | Milestones | None
OptimizerChoice = str | optim.Optimizer | Callable[..., optim.Optimizer]
SchedulerChoice = Named | LRScheduler | Callable[[optim.Optimizer], LRScheduler]

_OPTIMIZERS: dict[str, tuple[Callable[..., optim.Optimizer], dict[str, float]]] = {
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}),
    "adam": (optim.Adam, {"lr": 1e-3}),
    "adamw": (optim.AdamW, {"lr": 1e-3}),
}
# The rate's factor, from the share of the run that is done.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


def build_optimizer(
    choice: OptimizerChoice, model: nn.Module, **settings: float | None
) -> optim.Optimizer:
    given = {
        name: check_amount(name, value) for name, value in settings.items() if value is not None
    }
    weights = [p for p in model.parameters() if p.requires_grad]
    if not weights:
        raise ValueError(
            "The model has no weights that require a gradient, so nothing can be trained."
        )
    if isinstance(choice, optim.Optimizer):
        if given:
            raise ValueError(f"With your own optimizer, set {' and '.join(given)} on it instead.")
        held = {id(p) for group in choice.param_groups for p in group["params"]}
        if held.isdisjoint(map(id, weights)):
            raise ValueError(
                "The optimizer holds none of this model's weights. Was it made for a copy?"
            )
        return choice
    if callable(choice):
        return choice(weights, **given)
    check_choice("optimizer", choice, _OPTIMIZERS)
    kind, defaults = _OPTIMIZERS[choice]
    return kind(weights, **(defaults | given))


def reset_state(optimizer: optim.Optimizer) -> None:
    """Drop momentum and the like. The rates stay."""
    if not isinstance(optimizer, optim.Adagrad):
        optimizer.state.clear()
    for state in optimizer.state.values():  # Adagrad's sums have a value to start from.
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


@contextmanager
def scheduling(
    choice: SchedulerChoice, optimizer: optim.Optimizer, epochs: int, per_epoch: int
) -> Iterator[tuple[Any, bool]]:
    """The scheduler, and whether it advances after every update instead of after every epoch.

    A named schedule starts from the optimiser's present rates, and puts them back at the end.
    """
    if isinstance(choice, Named):
        named = choice or "constant"
        if isinstance(named, str):
            check_choice("scheduler", named, _SCHEDULES)

        def factor(step: int) -> float:
            if isinstance(named, Milestones):
                return named.factor(step, per_epoch)
            return _SCHEDULES[named](step / (epochs * per_epoch))

        for group in optimizer.param_groups:
            group.pop("initial_lr", None)
        try:
            yield LambdaLR(optimizer, factor), True
        finally:
            for group in optimizer.param_groups:
                group["lr"] = group.pop("initial_lr", group["lr"])
        return
    scheduler = choice if isinstance(choice, LRScheduler) else choice(optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        raise TypeError("ReduceLROnPlateau needs a metric. Step it from a Callback's after_epoch.")
    if scheduler.optimizer is not optimizer:
        raise ValueError("The scheduler belongs to another optimizer. Pass that one as optimizer=.")
    per_update = optim.lr_scheduler.OneCycleLR | optim.lr_scheduler.CyclicLR
    yield scheduler, isinstance(scheduler, per_update)
