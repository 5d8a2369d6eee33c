"""Builds the optimiser and its schedule from a name, a function or the user's own object."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from fastrobust.checks import check_amount, check_choice

OptimizerChoice = str | optim.Optimizer | Callable[..., optim.Optimizer]
SchedulerChoice = str | LRScheduler | Callable[[optim.Optimizer], LRScheduler] | None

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
    for state in optimizer.state.values():  # In torch 2.11, only Adagrad's constructor makes these.
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


@contextmanager
def scheduling(
    choice: SchedulerChoice, optimizer: optim.Optimizer, steps: int
) -> Iterator[tuple[Any, bool]]:
    """The scheduler, and whether it advances after every update instead of after every epoch.

    A named schedule starts from the optimiser's present rates, and puts them back at the end.
    """
    if choice is None or isinstance(choice, str):
        check_choice("scheduler", choice or "constant", _SCHEDULES)
        factor = _SCHEDULES[choice or "constant"]
        for group in optimizer.param_groups:
            group.pop("initial_lr", None)
        try:
            yield LambdaLR(optimizer, lambda step: factor(step / steps)), True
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
