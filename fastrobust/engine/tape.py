"""A network pass, and the input gradient of all its rows or of a few chosen afterwards.

Autograd runs backwards over every row of a pass. To run over fewer, a tape keeps the graph of one
earlier pass with that many rows, and feeds it the chosen rows of what the latest pass saved.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from fastrobust.engine import tally
from fastrobust.engine.rewrite import Forward

PROBES = 6
_TOLERANCE = 1e-3


def _gather(saved: Tensor, like: torch.Size, rows: Tensor, total: int) -> Tensor:
    """The part of a saved tensor that belongs to `rows`, in the same order in memory."""
    axes = [axis for axis, size in enumerate(like) if saved.shape[axis] != size]
    if not axes:  # A weight.
        return saved
    order = sorted(range(saved.ndim), key=lambda axis: -saved.stride()[axis])
    axis = order.index(axes[0])
    chosen = saved.permute(order).unflatten(axis, (total, -1)).index_select(axis, rows)
    return chosen.flatten(axis, axis + 1).permute([order.index(a) for a in range(saved.ndim)])


class _Saved:
    """What a pass saved for its backward pass. It holds no graph, so that none refers to itself."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.tensors: list[Tensor] = []
        self.shapes: list[torch.Size] = []
        self.rows: tuple[Tensor, int] | None = None  # If `tensors` are those of a larger pass.

    def pack(self, tensor: Tensor) -> int:
        self.tensors.append(tensor.detach())
        self.shapes.append(tensor.shape)
        return len(self.shapes) - 1

    def unpack(self, number: int) -> Tensor:
        tensor = self.tensors[number]
        return tensor if self.rows is None else _gather(tensor, self.shapes[number], *self.rows)

    def matches(self, other: "_Saved") -> bool:
        """Whether the two passes saved the same things, but for one axis that holds the batch."""

        def same(mine: torch.Size, theirs: torch.Size) -> bool:
            sizes = [(a, b) for a, b in zip(mine, theirs, strict=False) if a != b]
            scaled = all(a * other.count == b * self.count and not a % self.count for a, b in sizes)
            return len(mine) == len(theirs) and len(sizes) <= 1 and scaled

        return len(self.shapes) == len(other.shapes) and all(map(same, self.shapes, other.shapes))


@torch.no_grad()
def predict(forward: Forward, images: Tensor) -> Tensor:
    """The logits alone, in float32."""
    tally.passes["forward"] += len(images)
    return forward(images)[0].float()


class Pass:
    """A forward pass that can give its images' gradient.

    Attributes:
        outputs: The logits and each tapped layer, detached and in float32.
    """

    def __init__(self, forward: Forward, images: Tensor, saved: _Saved | None = None) -> None:
        self.images, self.saved = images.detach().requires_grad_(), saved
        hooks = torch.autograd.graph.saved_tensors_hooks
        with hooks(saved.pack, saved.unpack) if saved else nullcontext():
            self._roots = [output.float() for output in forward(self.images)]
        self.outputs = [root.detach() for root in self._roots]
        tally.passes["forward"] += len(images)

    def gradient(self, ascents: Sequence[Tensor | None], again: bool = False) -> Tensor:
        """From the leading outputs' own gradients. With `again`, it can be asked once more."""
        pairs = zip(self._roots, ascents, strict=False)
        live = [(root, up) for root, up in pairs if up is not None and root.requires_grad]
        if not live:  # The model has cut its output off from its input.
            return torch.zeros_like(self.images)
        tally.passes["backward"] += len(self.images)
        roots, starts = zip(*live, strict=True)
        return torch.autograd.grad(roots, self.images, starts, again, materialize_grads=True)[0]


class Tape:
    """Passes through one network.

    Args:
        reuses: Whether chosen rows reuse what the pass saved. If not, they go forwards again.
    """

    def __init__(self, forward: Forward, reuses: bool) -> None:
        self._forward, self._reuses = forward, reuses
        self._pattern: Pass | None = None

    def forward(self, images: Tensor) -> Pass:
        return Pass(self._forward, images, _Saved(len(images)) if self._reuses else None)

    def gradient(
        self, latest: Pass, ascents: Sequence[Tensor | None], rows: Tensor | None = None
    ) -> Tensor:
        """The gradient of the images in `rows`, which is what `ascents` have rows for."""
        pattern, source = self._pattern, latest.saved
        if rows is None:
            pattern = latest
        elif (
            pattern
            and pattern.saved
            and source
            and pattern.saved.count == len(rows)
            and pattern.saved.matches(source)
        ):
            pattern.saved.tensors, pattern.saved.rows = source.tensors, (rows, source.count)
        else:
            pattern = self.forward(latest.images.detach()[rows])
        grad = pattern.gradient(ascents, again=self._reuses)
        if pattern.saved:
            self._pattern, pattern.saved.tensors = pattern, []
        return grad


def can_reuse(forward: Forward, probe: Tensor) -> bool:
    """Whether reused rows get the gradient that they have in the whole pass.

    They do not if a layer keeps values where autograd cannot see them, or saves them in another
    order than the batch's.
    """
    tape, rows = Tape(forward, reuses=True), torch.tensor([4, 1], device=probe.device)
    first, whole = tape.forward(probe[2:4]), tape.forward(probe)
    ascents = [torch.randn_like(output) for output in whole.outputs]
    want, chosen = whole.gradient(ascents, again=True)[rows], [up[rows] for up in ascents]
    try:
        tape.gradient(first, chosen)
        got = tape.gradient(whole, chosen, rows)
    except (RuntimeError, IndexError):
        return False
    return bool((got - want).norm() <= _TOLERANCE * want.norm())
