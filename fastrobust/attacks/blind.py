"""A search without gradients, after the Square attack (Andriushchenko et al., 2020)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found, Procedure
from fastrobust.engine import state
from fastrobust.engine.network import Network
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import predict
from fastrobust.threats.base import Noise, Threat, direction, span
from fastrobust.threats.lp import L1, L2
from fastrobust.threats.spatial import StAdv

_FIRST_SHARE, _LAST_SHARE = 0.5, 0.004  # Of the parameter, in a window.
_DRAWS = 50  # Queries whose noise is drawn at once.
_MARGIN = Misclassify("margin")


def _spans(where: Tensor, share: float, size: int) -> Tensor:
    """Masks (..., size) of one run each, which starts at `where` in (-1, 1)."""
    length = min(max(round(share * size), 1), size)
    first = ((where + 1) / 2 * (size - length + 1)).floor()[..., None]
    places = torch.arange(size, device=where.device)
    return ((places >= first) & (places < first + length)).float()


@dataclass(frozen=True)
class Blind(Procedure):
    """Pushes one window of the parameter at a time, and keeps what raises the margin.

    Windows shrink as it goes. They are squares, with a sign for each channel, if the parameter is
    shaped like an image. Otherwise they are runs of its entries.
    """

    threat: Threat
    queries: int

    @property
    def passes(self) -> int:
        return self.queries // 2

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        return Found(*network.run(self._search, None, 1, [x, y, keys.to(x.device)], []))

    def _pushes(self, noise: Noise, shape: torch.Size, query: int) -> tuple[Tensor, ...]:
        """For the next queries: each one's rows, its columns with their signs, and its length."""
        channels, height, width = shape if len(shape) == 3 else (1, 1, math.prod(shape))
        share = _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** math.sqrt(query / self.queries)
        side = math.sqrt(share) if min(height, width) > 1 else share
        draws = noise.uniform(_DRAWS, 3 + channels).transpose(0, 1)
        down, across = _spans(draws[..., 0], side, height), _spans(draws[..., 1], side, width)
        signed = draws[..., 3:, None, None].sign() * across[:, :, None, None]
        # A cube's corner is two radii away. In l1 and l2 that would undo all the other windows.
        shared = isinstance(self.threat, L1 | L2)
        length = 0.3 * 4 ** draws[..., 2] if shared else torch.full_like(draws[..., 2], 2)
        return down[:, :, None, :, None], signed, span(self.threat) * length

    @torch.no_grad()
    def _search(
        self, forward: Forward, samples: Sequence[Tensor], _: Sequence[Tensor]
    ) -> list[Tensor]:
        (x, y, keys), threat = samples, self.threat
        noise, never = Noise(keys, x.new_ones(len(x))), torch.zeros_like(y, dtype=torch.bool)

        def visit(parameter: Tensor) -> Found:
            with state.exact(x.device):
                parameter = threat.project(parameter, x)
                image = threat.render(parameter, x)
            lane = parameter[:, None]
            drawn = lane if image is parameter else image.clamp(0, 1)[:, None]
            return Found(lane, drawn, *_MARGIN.measure(predict(forward, drawn[:, 0]), y, y), never)

        best = visit(threat.start(x, noise))
        flow, first_try = isinstance(threat, StAdv), best.parameter[:, 0]
        shape = (first_try.movedim(3, 1) if flow else first_try).shape  # A flow's planes are last.
        for first in range(0, self.queries, _DRAWS):
            if best.success.all():
                break
            for down, across, length in zip(*self._pushes(noise, shape[1:], first), strict=True):
                parameter = best.parameter[:, 0]
                window = (down * across).view(shape)
                heading = direction(threat, window.movedim(1, 3) if flow else window, parameter, x)
                pushed = parameter.addcmul(heading, length.view(-1, *[1] * (len(shape) - 1)))
                best = best.better(visit(pushed))
        return list(best)
