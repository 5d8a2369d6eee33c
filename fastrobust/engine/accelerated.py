"""A model's fast path as a module, for other people's attack code."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.engine import state, tally
from fastrobust.engine.classifier import as_classifier
from fastrobust.engine.network import Network, required_path
from fastrobust.ops import memory

_PASSES = 100  # About what an attack takes, for deciding whether a capture pays.


def _count(grad: Tensor) -> Tensor:
    tally.passes["backward"] += len(grad)
    return grad.contiguous()  # Callers expect to `view` it.


class _Logits(nn.Module):
    def __init__(self, logits: Callable[[Tensor], Tensor], device: torch.device | None) -> None:
        super().__init__()
        # Attack libraries ask a model's parameters for its device.
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.logits: Callable[[Tensor], Tensor] | None = logits
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        if self.logits is None:
            raise RuntimeError("This module works only inside its `with accelerate(model)` block.")
        return self.logits(x)


def _through(network: Network, pixels: Tensor) -> Tensor:
    if not len(pixels):
        return pixels.flatten(1)[:, :1].expand(0, *network.facts.output)
    images = pixels.float().clone(memory_format=torch.contiguous_format)
    if images.requires_grad:
        images.register_hook(_count)
    tally.passes["forward"] += len(images)
    # Lanes are for searches. Here a model that mixes its batch must see the caller's, whole.
    forward = network.folded(images) if network.facts.independent else network.forward(images)
    return forward(images)[0].float()


@contextmanager
def as_module(network: Network, x: Tensor) -> Iterator[nn.Module]:
    """From [0, 1] images like `x` to logits. A ``backward()`` through it reaches no weight."""
    shape = x.shape[1:]

    def logits(pixels: Tensor) -> Tensor:
        if pixels.shape[1:] not in (shape, (1, 1, shape.numel())):
            raise ValueError(
                f"The model is under attack on images {tuple(shape)}, but was handed "
                f"{tuple(pixels.shape)}."
            )
        return _through(network, pixels.reshape(len(pixels), *shape))

    with state.constant(network.classifier.module):
        network.folded(x)
        yield _Logits(logits, x.device)


def _versions(model: nn.Module) -> list[int]:
    return [weight._version for weight in model.parameters() if not weight.is_inference()]


@contextmanager
def _accelerated(model: nn.Module) -> Iterator[nn.Module]:
    classifier = as_classifier(model)
    networks: dict[Hashable, Network] = {}
    versions = _versions(classifier)

    def logits(x: Tensor) -> Tensor:
        if _versions(classifier) != versions or classifier.module.training:
            raise RuntimeError("The model's weights or mode have changed. Enter accelerate anew.")
        wanted = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(wanted):
            pixels = classifier.to_pixels(x.float())
            key = x.shape[1:], x.device, state.autocast_dtype(x.device)
            if key not in networks:
                with state.differentiable():
                    like = pixels.detach() if len(x) else pixels.new_zeros(1, *x.shape[1:])
                    networks[key] = required_path(classifier, like, (), _PASSES, False)
                    networks[key].folded(like)
            return _through(networks[key], pixels)

    module = _Logits(logits, classifier.device)
    with ExitStack() as stack:
        stack.enter_context(state.mode(classifier.module, training=False))
        stack.enter_context(state.constant(classifier.module))
        stack.enter_context(state.buffers_restored(classifier.module))
        stack.enter_context(memory.recycling())
        stack.callback(setattr, module, "logits", None)
        yield module


class accelerate:
    """The model in eval mode as a module with fast logits and input gradients, for any attack code.

    It takes the images that `model` does. Its passes give no weight gradients, and the weights must
    not change inside the block.
    """

    def __init__(self, model: nn.Module) -> None:
        self._block = _accelerated(model)

    def __enter__(self) -> nn.Module:
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)
