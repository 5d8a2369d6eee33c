"""AT-VR in one call."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from fastrobust.attacks.pgd import PGD
from fastrobust.checks import suggest
from fastrobust.engine.taps import Layer
from fastrobust.objectives.atvr import ATVR
from fastrobust.threats import Threat
from fastrobust.training.callbacks import Callback, Warmup
from fastrobust.training.loop import History, train


def train_atvr(
    model: nn.Module,
    data: Any,
    *,
    threat: Threat | PGD,
    lam: float,
    layer: Layer = None,
    steps: int | None = None,
    step_size: float | None = None,
    search_mode: str = "eval",
    warmup: float | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> History:
    """Train with `ATVR`, which describes `threat` to `search_mode`. `options` go to `train`.

    Args:
        warmup: Epochs with the variation off, before it rises to `lam`; see `Warmup`. The paper
            has none: pass 0 to follow it.
    """
    known = [*inspect.signature(train_atvr).parameters, *inspect.signature(train).parameters]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"train_atvr has no option {unknown[0]!r}.{suggest(unknown[0], known)}")
    objective = ATVR(
        threat, lam=lam, layer=layer, steps=steps, step_size=step_size, search_mode=search_mode
    )
    schedule = [] if warmup is None else [Warmup(warmup)]
    return train(model, data, objective, callbacks=[*schedule, *callbacks], **options)
