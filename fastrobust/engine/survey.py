"""Learns what kind of function a model is, from a few passes over two images of noise."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, run_model
from fastrobust.engine.memo import forget, remember
from fastrobust.engine.taps import Layer, tapped, uncompiled

_COIN_FLIPS = 50
_FLIPS = 1e-2  # How far a gradient may move when rounding flips a ReLU.
EDGE = 2.0**-21


@dataclass(frozen=True)
class Survey:
    """Facts about a model in eval mode, for one image shape.

    Attributes:
        output: The shape of one sample's logits.
        products: Multiplications in a forward pass of one sample, in the layers that are modules.
        weights: How many values its parameters hold.
        widest: The most values that one such layer gives for one sample.
        independent: Whether a sample's output ignores the rest of its batch.
        random: Whether two passes over the same batch differ.
        takes_one: Whether it works on a batch of one, which a bare ``squeeze()`` prevents.
        writes_buffers: Whether a pass changes its buffers, as a quantisation observer's does.
        blind_at_edges: Whether pixels at 0 or 1 have no gradient, though those `EDGE` inside do.
            That is what a ``clamp(0, 1)`` of its own does.
    """

    output: tuple[int, ...]
    products: int
    weights: int
    widest: int
    independent: bool
    random: bool
    takes_one: bool
    writes_buffers: bool
    blind_at_edges: bool


def probe_images(x: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, *x.shape[1:], generator=generator, device="cpu").to(x.device)


def _same(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    """Equal but for the rounding of kernels that do not repeat themselves exactly."""
    first, second = (t.float().nan_to_num(0, 0, 0) for t in (first, second))
    return bool((first - second).abs().max() <= tolerance * first.abs().max())


def _outputs(
    classifier: Classifier, images: Tensor, layers: Sequence[Layer] = (), seed: int = 0
) -> list[Tensor]:
    with state.seeded(seed, images.device), tapped(classifier.module, layers) as taps:
        return run_model(classifier.module, images, *classifier.arguments(), taps)


@contextmanager
def _probing(classifier: Classifier, device: torch.device) -> Iterator[None]:
    with (
        state.differentiable(),
        state.exact(device),
        uncompiled(),
        state.buffers_restored(classifier.module),
    ):
        yield


def _is_random(classifier: Classifier, images: Tensor) -> bool:
    """A model that draws from the generator may only flip a coin, so it gets many more chances."""
    with state.seeded(0, images.device), tapped(classifier.module, ()) as taps:
        before = state.generators(images.device)
        first = run_model(classifier.module, images, *classifier.arguments(), taps)[0]
        draws = not all(map(torch.equal, before, state.generators(images.device)))
    seeds = range(1, _COIN_FLIPS if draws else 2)
    return not all(_same(first, _outputs(classifier, images, seed=seed)[0]) for seed in seeds)


def _is_blind_at_edges(classifier: Classifier, images: Tensor) -> bool:
    low, high = images < 0.25, images > 0.75

    def seen(inset: float) -> list[bool]:
        probe = images.where(~low, inset).where(~high, 1 - inset).requires_grad_()
        logits = _outputs(classifier, probe)[0]
        if not logits.requires_grad:
            return [False, False]
        (grad,) = torch.autograd.grad(logits.flatten(1)[:, 0].sum(), probe, materialize_grads=True)
        return [bool(grad[edge].any()) for edge in (low, high)]

    try:
        return not all(at_edge := seen(0)) and seen(EDGE) != at_edge
    except (RuntimeError, IndexError):  # It has no backward pass, which a search will report.
        return False


def _take(classifier: Classifier, x: Tensor, layers: Sequence[Layer]) -> Survey:
    costs: list[tuple[int, int]] = []

    def measure(module: Any, args: tuple, output: Tensor) -> None:
        costs.append((output.numel() // 2, module.weight[0].numel()))

    def logits(images: Tensor) -> Tensor:
        return _outputs(classifier, images)[0]

    model, images = classifier.module, probe_images(x, 2)
    buffers = [buffer.clone() for buffer in model.buffers()]
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
                hooks.enter_context(module.register_forward_hook(measure))
        outputs = _outputs(classifier, images, layers)
    for layer, value in zip((None, *layers), outputs, strict=True):
        if (
            not isinstance(value, Tensor)
            or value.shape[:1] != (2,)
            or not value.is_floating_point()
        ):
            seen = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else value
            name = "the model" if layer is None else f"layer {layer!r}"
            raise ValueError(
                f"For 2 images {name} gives {seen}, but it must give floats with the batch as "
                "their first dimension."
            )
    try:
        takes_one = logits(images[:1]).shape == outputs[0][:1].shape
    except (RuntimeError, IndexError, ValueError):
        takes_one = False
    # The second image changes beyond the first's range, so that a batch's maximum changes too.
    dimmed = images * 0.5
    changed = torch.stack([dimmed[0], images[1].round()])
    weights = sum(p.numel() for p in model.parameters())
    return Survey(
        output=outputs[0].shape[1:],
        products=max(sum(size * depth for size, depth in costs), weights, images[0].numel()),
        weights=weights,
        widest=max([images[0].numel(), *(size for size, _ in costs)]),
        independent=_same(logits(dimmed)[0], logits(changed)[0]),
        random=_is_random(classifier, images),
        takes_one=takes_one,
        writes_buffers=not all(map(torch.equal, buffers, model.buffers())),
        blind_at_edges=_is_blind_at_edges(classifier, images),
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
        with _probing(classifier, x.device), state.mode(classifier.module, training=False):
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


def probed(classifier: Classifier, x: Tensor, topic: tuple, take: Callable[[], bool]) -> bool:
    """The remembered answer of a trial on the model, in its present modes."""

    def answer() -> bool:
        with _probing(classifier, x.device):
            return take()

    modes = tuple(module.training for module in classifier.module.modules())
    return remember(classifier, x, ("survey", topic, modes, _switches(classifier.module)), answer)


def takes_channels_last(classifier: Classifier, x: Tensor) -> bool:
    """Whether the model, in its present mode, is the same function of images in that order.

    It may call ``view`` on an activation or a gradient, or count on ``contiguous`` to copy. And in
    that order, CUDA's padded average pool has the right values but a wrong gradient.
    """

    def respond(order: torch.memory_format) -> tuple[Tensor, Tensor]:
        images = probe_images(x, 2).to(memory_format=order).requires_grad_()
        output = _outputs(classifier, images)[0]
        mixture = torch.arange(output.numel(), device=output.device).view_as(output).cos()
        grad = torch.autograd.grad(output, images, mixture.to(output.dtype))[0]
        return output, grad.flatten(1).double().nan_to_num(0, 0, 0)

    def take() -> bool:
        try:
            want, got = respond(torch.contiguous_format), respond(torch.channels_last)
        except (RuntimeError, ValueError, AssertionError):
            return False
        near = (got[1] - want[1]).norm(dim=1) <= _FLIPS * want[1].norm(dim=1)
        return _same(want[0], got[0], 1e-3) and bool(near.any())

    return x.ndim == 4 and probed(classifier, x, ("layout",), take)


def forget_surveys(classifier: Classifier) -> None:
    """Before a long job. New weights or settings may have changed what a survey would find."""
    forget(classifier, "survey")
