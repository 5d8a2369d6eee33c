"""A search's network as a module, for other people's attack code."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from fastrobust.engine.network import Network


class _Logits(nn.Module):
    def __init__(self, network: Network, x: Tensor) -> None:
        super().__init__()
        # Attack libraries ask a model's parameters for its device.
        self.anchor = nn.Parameter(x.new_zeros(()), requires_grad=False)
        self._forward, self._shape = network.folded(x), x.shape[1:]
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        return self._forward(pixels.float().reshape(-1, *self._shape))[0].float()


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
