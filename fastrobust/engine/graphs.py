"""Records a whole search as one CUDA graph, and replays it."""

import gc
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastrobust.engine import tally
from fastrobust.engine.memo import recall
from fastrobust.ops.backend import fall_back, kernels_work

_GRAPHS = 12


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
class _Recording:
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
    """

    def __init__(self) -> None:
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._stream: torch.cuda.Stream | None = None

    def run(
        self, function: Callable[..., list[Tensor]], key: Hashable, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """``function(*inputs)``. `key` names all else that it depends on, addresses included."""
        device = inputs[0].device
        key = key, tuple((t.shape, t.dtype) for t in inputs)
        recording = recall(self._recordings, key, _Recording, _GRAPHS)
        with torch.cuda.device(device):
            if (
                recording.warm
                and not recording.graph
                and not recording.failed
                and kernels_work(device)
            ):
                with tally.counting() as recording.passes:
                    self._record(recording, function, inputs)
                tally.passes.subtract(recording.passes)  # Recording runs nothing.
            if recording.graph is None:
                outputs = function(*inputs)
                recording.warm = True
                return outputs
            for slot, value in zip(recording.inputs, inputs, strict=True):
                slot.copy_(value)
            recording.graph.replay()
            tally.passes.update(recording.passes)
            return [output.clone() for output in recording.outputs]

    def _record(
        self, recording: _Recording, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> None:
        recording.inputs = [t.clone() for t in inputs]
        pool = next((r.graph.pool() for r in self._recordings.values() if r.graph), None)
        # cuBLAS keeps a workspace per stream, which must not lie in another plan's pool.
        graph, self._stream = torch.cuda.CUDAGraph(), self._stream or torch.cuda.Stream()
        try:
            # "thread_local" lets a DataLoader's pinning thread go on working meanwhile.
            with (
                _undisturbed(),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                recording.outputs = function(*recording.inputs)
        except RuntimeError as error:
            recording.failed = True
            fall_back(f"The search could not be recorded as a CUDA graph: {error}.")
        else:
            recording.graph = graph
