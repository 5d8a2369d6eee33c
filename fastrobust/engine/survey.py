"""Learns what kind of function a model is, from a few passes over two images of noise."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, run_model
from fastrobust.engine.memo import remember
from fastrobust.engine.taps import Layer, tapped, uncompiled


@dataclass(frozen=True)
class Survey:
    """Facts about a model in eval mode, for one image shape.

    Attributes:
        output: The shape of one sample's logits.
        products: Multiplications in a forward pass of one sample, in the layers that are modules.
        widest: The most values that one such layer gives for one sample.
        independent: Whether a sample's output ignores the rest of its batch.
        random: Whether two passes over the same batch differ.
        channels_last: Whether it accepts images in that order. ``view`` after a convolution fails.
    """

    output: tuple[int, ...]
    products: int
    widest: int
    independent: bool
    random: bool
    channels_last: bool


def probe_images(x: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, *x.shape[1:], generator=generator, device="cpu").to(x.device)


def _same(first: Tensor, second: Tensor) -> bool:
    """Equal but for the rounding of kernels that do not repeat themselves exactly."""
    first, second = (t.double().nan_to_num(0, 0, 0) for t in (first, second))
    return bool((first - second).abs().max() <= 1e-5 * first.abs().max())


def _take(classifier: Classifier, x: Tensor, layers: Sequence[Layer]) -> Survey:
    costs: list[tuple[int, int]] = []

    def measure(module: Any, args: tuple, output: Tensor) -> None:
        costs.append((output.numel() // 2, module.weight[0].numel()))

    def logits(images: Tensor, seed: int = 0) -> Tensor:
        with state.seeded(seed, x.device), tapped(classifier.module, layers) as taps:
            return run_model(classifier.module, images, *classifier.arguments(), taps)[0]

    images = probe_images(x, 2)
    with ExitStack() as hooks:
        for module in classifier.module.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
                hooks.enter_context(module.register_forward_hook(measure))
        first = logits(images)
    if not isinstance(first, Tensor) or first.shape[:1] != (2,) or not first.is_floating_point():
        seen = f"{first.dtype} {tuple(first.shape)}" if isinstance(first, Tensor) else type(first)
        raise ValueError(
            f"For 2 images the model returns {seen}, but it must return 2 rows of logits."
        )

    # The second image changes beyond the first's range, so that a batch's maximum changes too.
    dimmed = images * 0.5
    changed = torch.stack([dimmed[0], images[1].round()])
    try:
        ordered = x.ndim == 4 and logits(images.to(memory_format=torch.channels_last)) is not None
    except RuntimeError:
        ordered = False
    weights = sum(p.numel() for p in classifier.module.parameters())
    return Survey(
        output=first.shape[1:],
        products=max(sum(size * depth for size, depth in costs), weights, images[0].numel()),
        widest=max([images[0].numel(), *(size for size, _ in costs)]),
        independent=_same(logits(dimmed)[0], logits(changed)[0]),
        random=not _same(first, logits(images, seed=1)),
        channels_last=ordered,
    )


def _switches(model: nn.Module) -> tuple:
    """The attributes that may turn noise or batch statistics on. Integers may be call counters."""
    return tuple(
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) in (bool, float, str) and name != "training"
    )


def survey(classifier: Classifier, x: Tensor, layers: Sequence[Layer] = ()) -> Survey:
    """Survey a model for images shaped like `x`, or recall an earlier survey."""

    def take() -> Survey:
        module = classifier.module
        with (
            state.differentiable(),
            state.exact(x.device),
            uncompiled(),
            state.mode(module, training=False),
            state.buffers_restored(module),
        ):
            try:
                return _take(classifier, x, layers)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                nhwc = x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]
                hint = " They look like NHWC: use x.permute(0, 3, 1, 2)." if nhwc else ""
                hint = " If they are grey, use x[:, None]." if x.ndim == 3 else hint
                raise ValueError(
                    f"The model cannot take images of shape {tuple(x.shape)}.{hint} "
                    f"On a batch of two it raised: {error}"
                ) from error

    return remember(classifier, x, ("survey", *layers, _switches(classifier.module)), take)
