"""AT-VR in one call."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fastrobust.attacks.configured import Adversary
from fastrobust.engine.taps import Layer
from fastrobust.objectives.variation import ATVR
from fastrobust.training.callbacks import Callback, Warmup
from fastrobust.training.folder import History
from fastrobust.training.loop import check_options, train


def train_atvr(
    model: nn.Module,
    data: Any,
    *,
    threat: Adversary,
    lam: float,
    layer: Layer = None,
    steps: int | None = None,
    step_size: float | None = None,
    search_mode: str = "eval",
    only_correct: bool | None = None,
    authors: bool = False,
    warmup: float | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> History:
    """Train with `ATVR`, which describes `threat` to `authors`. `options` go to `train`.

    Args:
        warmup: Epochs with the variation off, before it rises to `lam`; see `Warmup`. The paper
            has none, so with `authors` the default is 0.
    """
    check_options(train_atvr, options)
    objective = ATVR(
        threat,
        lam=lam,
        layer=layer,
        steps=steps,
        step_size=step_size,
        search_mode=search_mode,
        only_correct=only_correct,
        authors=authors,
    )
    if warmup is None and authors and not any(isinstance(each, Warmup) for each in callbacks):
        warmup = 0
    schedule = [] if warmup is None else [Warmup(warmup)]
    return train(model, data, objective, callbacks=[*schedule, *callbacks], **options)
