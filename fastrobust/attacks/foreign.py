"""Someone else's attack code as a configured attack."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Standalone
from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found
from fastrobust.engine import state
from fastrobust.engine.accelerated import as_module
from fastrobust.engine.network import Network
from fastrobust.engine.tape import Pass
from fastrobust.threats.base import Threat
from fastrobust.threats.lp import check_ball


@dataclass(frozen=True, repr=False)
class Attack(Standalone):
    """Wraps ``fn(model, x, y) -> images``, whose results must lie in the lp `threat`.

    `fn` gets [0, 1] images, class indices, and a module from such images to logits that takes the
    fast path and gives no weight gradients. PyTorch's generator is seeded for the call.
    """

    fn: Callable[[nn.Module, Tensor, Tensor], Tensor]
    threat: Threat

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"Attack takes a function (model, x, y) first, but got {self.fn!r}.")
        check_ball("Attack", self.threat)

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (self.threat,)

    @property
    def passes(self) -> int:
        return 50

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        with as_module(network, x) as model, state.seeded(int(keys[0, 0]) % 2**32, x.device):
            z = self.fn(model, x.clone(), y.clone())
            if not isinstance(z, Tensor) or z.shape != x.shape:
                seen = tuple(z.shape) if isinstance(z, Tensor) else type(z).__name__
                raise ValueError(f"{self!r} must give images {tuple(x.shape)}, but gave {seen}.")
            z = z.detach().to(x, copy=True, memory_format=torch.contiguous_format)
            if outside := int((~self.threat.check(z, x)).sum()):
                raise ValueError(
                    f"{outside} of the {len(x)} images from {self!r} lie outside {self.threat!r} "
                    "or outside [0, 1]. Declare the radius that it really uses, or end it with "
                    "fastrobust.ops.project."
                )
            score, success = Misclassify().measure(model(z).detach(), y, y)
        clean = Pass(network.folded(x), x)
        slope = clean.gradient([Misclassify().ascent(clean.outputs[0], y, y)]).nan_to_num(0, 0, 0)
        return Found.of(z, score, success, slope.flatten(1).abs().amax(1) > 0)
