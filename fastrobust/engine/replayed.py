"""A network pass as two CUDA graphs, for searches that cannot be recorded whole.

Launching a pass layer by layer takes longer than a GPU needs for a few hundred small images.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastrobust.engine import state
from fastrobust.engine.graphs import GraphCache, Recording
from fastrobust.engine.rewrite import Forward
from fastrobust.ops.backend import kernels_work

_LEAST_ROWS = 8


@dataclass
class _Pass(Recording):
    """`live` are the outputs that have a gradient, and `ascents` the backward graph's inputs."""

    backward: torch.cuda.CUDAGraph | None = None
    live: list[int] = field(default_factory=list)
    ascents: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)

    def record(self, cache: GraphCache, make: Callable[[], Forward], images: Tensor) -> None:
        roots: list[Tensor] = []

        def forward() -> list[Tensor]:
            roots[:] = make()(images)  # Folding is recorded too: it reads live weights.
            return [root.detach() for root in roots]

        def backward() -> list[Tensor]:
            # Retained, so that what the forward graph saved serves any number of backward ones.
            live = [roots[n] for n in self.live]
            return list(
                torch.autograd.grad(live, images, self.ascents, True, materialize_grads=True)
            )

        with torch.set_grad_enabled(images.requires_grad):
            forward()  # The first run at a size compiles and checks kernels.
            self.live = [n for n, root in enumerate(roots) if root.requires_grad]
            self.ascents = [torch.ones_like(roots[n]) for n in self.live]
            if self.live:
                backward()
            roots.clear()
            images = images.detach().requires_grad_(images.requires_grad)
            self.inputs = [images.detach()]
            graph, self.outputs = cache.capture(forward)
            if graph and self.live:
                self.backward, self.grads = cache.capture(backward, graph)
        self.failed = not graph or (bool(self.live) and not self.backward)
        self.graph = None if self.failed else graph


class _Replay(torch.autograd.Function):
    """The graphs share their memory, so a backward pass may have to go forwards again first."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, cache: GraphCache, recording: _Pass
    ) -> tuple[Tensor, ...]:
        ctx.cache, ctx.recording = cache, recording
        ctx.save_for_backward(images)
        _Replay._forwards(ctx, images)
        outputs = tuple(output[: len(images)].clone() for output in recording.outputs)
        ctx.mark_non_differentiable(*(t for n, t in enumerate(outputs) if n not in recording.live))
        return outputs

    @staticmethod
    def _forwards(ctx: Any, images: Tensor) -> None:
        ctx.recording.inputs[0][: len(images)] = images
        ctx.turn = ctx.cache.replay(ctx.recording.graph)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *ascents: Tensor) -> tuple[Tensor, None, None]:
        (images,), recording = ctx.saved_tensors, ctx.recording
        if ctx.turn != ctx.cache.turns:
            _Replay._forwards(ctx, images)
        for n, slot in zip(recording.live, recording.ascents, strict=True):
            slot[: len(images)] = ascents[n]
        recording.backward.replay()
        return recording.grads[0][: len(images)].clone(), None, None


def replayed(cache: GraphCache, key: Hashable, make: Callable[[], Forward], most: int) -> Forward:
    """The network that `make` gives, for a model that treats each image alone and draws nothing.

    Batches of up to `most` images are padded to a power of two, and recorded when a size recurs.
    """
    launched = make()

    def forward(images: Tensor) -> list[Tensor]:
        device, hooked = images.device, torch._C._autograd._top_saved_tensors_default_hooks(True)
        nested = images.is_cuda and torch.cuda.is_current_stream_capturing()
        if hooked or nested or not 0 < len(images) <= most or not kernels_work(device):
            return launched(images)
        rows = max(1 << (len(images) - 1).bit_length(), _LEAST_ROWS)
        sloped = images.requires_grad and torch.is_grad_enabled()
        kind = key, rows, images.shape[1:], images.dtype, sloped, state.arithmetic(device)
        recording = cache.recording(kind, _Pass)
        with torch.cuda.device(device):
            if recording.warm and not recording.graph and not recording.failed:
                padded = images.detach()[torch.arange(rows, device=device) % len(images)]
                with state.differentiable():
                    recording.record(cache, make, padded.clone().requires_grad_(sloped))
            if not recording.graph:
                recording.warm = True
                return launched(images)
            return list(_Replay.apply(images, cache, recording))

    return forward
