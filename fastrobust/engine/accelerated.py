"""A search's network as a module, for other people's attack code."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastrobust.engine import tally
from fastrobust.engine.network import Network


def _count(grad: Tensor) -> Tensor:
    tally.passes["backward"] += len(grad)
    return grad.contiguous()  # Callers expect to `view` it.


class _Logits(nn.Module):
    def __init__(self, network: Network, x: Tensor) -> None:
        super().__init__()
        # Attack libraries ask a model's parameters for its device.
        self.anchor = nn.Parameter(x.new_zeros(()), requires_grad=False)
        self._forward, self._shape = network.folded(x), x.shape[1:]
        self._output = network.facts.output
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1:] not in (self._shape, (1, 1, self._shape.numel())):
            raise ValueError(
                f"The model is under attack on images {tuple(self._shape)}, but was handed "
                f"{tuple(pixels.shape)}."
            )
        if not len(pixels):
            return pixels.flatten(1)[:, :1].expand(0, *self._output)
        images = (
            pixels.float().reshape(-1, *self._shape).clone(memory_format=torch.contiguous_format)
        )
        if images.requires_grad:
            images.register_hook(_count)
        tally.passes["forward"] += len(images)
        return self._forward(images)[0].float()


@contextmanager
def as_module(network: Network, x: Tensor) -> Iterator[nn.Module]:
    """From [0, 1] images like `x` to logits. A ``backward()`` through it reaches no weight."""
    learning = [p for p in network.classifier.module.parameters() if p.requires_grad]
    try:
        for weight in learning:
            weight.requires_grad_(False)
        yield _Logits(network, x)
    finally:
        for weight in learning:
            weight.requires_grad_(True)
