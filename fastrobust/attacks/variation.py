"""The two-point search of AT-VR (Dai et al., 2022, Algorithm 1)."""

from typing import Any

from torch import Tensor, nn

from fastrobust.attacks.configured import Adversary, configure
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Separate
from fastrobust.attacks.pgd import PGD
from fastrobust.engine.inputs import Batch
from fastrobust.engine.state import resolve_seed
from fastrobust.engine.taps import Layer, check_layer


def variation_pair(
    model: nn.Module,
    x: Any,
    threat: Adversary,
    *,
    layer: Layer = None,
    steps: int | None = None,
    step_size: float | None = None,
    keep: str | None = None,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Find two images in the threat set around each `x` whose outputs are far apart in l2.

    Both points start at random and move together. The settings are those of `PGD`, except that
    the last pair is kept by default, as in the paper.

    Args:
        layer: None for the logits, a submodule's name for its output, or ``input_of(name)``.
    """
    check_layer(layer)
    attack = configure(PGD, threat, {"keep": "last"}, steps=steps, step_size=step_size, keep=keep)
    batch = Batch.of(model, x)
    (found,) = search(
        batch.classifier, batch.pixels, [attack.job(Separate(layer))], resolve_seed(seed)
    )
    first, second = (batch.restore(point.clone()) for point in found.image.unbind(1))
    return first, second
