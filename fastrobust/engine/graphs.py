"""Records a whole search as one CUDA graph, and replays it."""

import gc
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastrobust.engine import tally
from fastrobust.engine.memo import recall
from fastrobust.ops.backend import fall_back, kernels_work

_GRAPHS = 24
_POOLED_STREAMS = 32  # PyTorch hands out this many in turn.
_streams: "WeakKeyDictionary[GraphCache, torch.cuda.Stream]" = WeakKeyDictionary()


def _unused_stream() -> torch.cuda.Stream:
    """cuBLAS keeps a workspace per stream, which must not lie in another plan's pool."""
    streams = [torch.cuda.Stream() for _ in range(_POOLED_STREAMS)]
    return min(streams, key=list(_streams.values()).count)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting another graph would spoil a capture, and a failed one stays on its own stream."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):
            yield
    finally:
        if collecting:
            gc.enable()


@dataclass
class Recording:
    warm: bool = False
    failed: bool = False
    graph: torch.cuda.CUDAGraph | None = None
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    passes: Counter[str] = field(default_factory=Counter)


class GraphCache:
    """The CUDA graphs of one plan. They share a memory pool, as they never run at the same time.

    A search runs as ordinary launches the first time, which also compiles and checks its kernels.
    It is recorded when it comes a second time, so a single call pays nothing for recording.

    Attributes:
        turns: Counts the replays, each of which may overwrite what the others left in the pool.
    """

    def __init__(self) -> None:
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.turns = 0

    def recording[R: Recording](self, key: Hashable, kind: Callable[[], R]) -> R:
        return recall(self._recordings, (kind, key), kind, _GRAPHS)

    def replay(self, graph: torch.cuda.CUDAGraph) -> int:
        graph.replay()
        self.turns += 1
        return self.turns

    def run(
        self, function: Callable[..., list[Tensor]], key: Hashable, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """``function(*inputs)``. `key` names all else that it depends on, addresses included."""
        device = inputs[0].device
        key = key, tuple((t.shape, t.dtype) for t in inputs)
        recording = self.recording(key, Recording)
        with torch.cuda.device(device):
            if (
                recording.warm
                and not recording.graph
                and not recording.failed
                and kernels_work(device)
            ):
                slots = recording.inputs = [t.clone() for t in inputs]
                with tally.counting() as recording.passes:
                    recording.graph, recording.outputs = self.capture(lambda: function(*slots))
                recording.failed = recording.graph is None
                tally.passes.subtract(recording.passes)  # Recording runs nothing.
            if recording.graph is None:
                outputs = function(*inputs)
                recording.warm = True
                return outputs
            for slot, value in zip(recording.inputs, inputs, strict=True):
                slot.copy_(value)
            self.replay(recording.graph)
            tally.passes.update(recording.passes)
            return [output.clone() for output in recording.outputs]

    def capture(
        self, function: Callable[[], list[Tensor]], beside: torch.cuda.CUDAGraph | None = None
    ) -> tuple[torch.cuda.CUDAGraph | None, list[Tensor]]:
        """A graph and its outputs, or none. `beside` is one that is not yet in the cache."""
        others = beside, *(r.graph for r in self._recordings.values())
        pool = next((other.pool() for other in others if other), None)
        if self not in _streams:
            _streams[self] = _unused_stream()
        graph, stream = torch.cuda.CUDAGraph(), _streams[self]
        try:
            # "thread_local" lets a DataLoader's pinning thread go on working meanwhile.
            with (
                _undisturbed(),
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                return graph, function()
        except RuntimeError as error:
            fall_back(f"The search could not be recorded as a CUDA graph: {error}.")
            return None, []
