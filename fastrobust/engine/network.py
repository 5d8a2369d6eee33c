"""Runs a search on a model by the fastest path that computes the model's own function."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fastrobust.engine import state, tape
from fastrobust.engine.capture import Binding, UnsupportedError
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.plan import MismatchError, Plan, plain_forward, plan_for
from fastrobust.engine.replayed import replayed
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.survey import EDGE, Survey, probe_images, probed, survey, takes_channels_last
from fastrobust.engine.taps import Layer
from fastrobust.ops import memory
from fastrobust.ops.backend import FallbackError, current_backend, fast_module

# Capture takes a second or two, once. A search with fewer multiplications than this in its
# forward passes takes a few hundredths of a second on the plain path, and stays there.
SMALL_SEARCH = 10**9
_GPU_VALUES = 1 << 26  # In a pass's widest layer: enough to fill the device.
_LAUNCH_PRODUCTS = 5 * 10**11  # An H100 makes about this many while a pass is being launched.

_searches: ContextVar[int] = ContextVar("searches", default=1)
_draws: ContextVar[int] = ContextVar("draws", default=1)

# Takes the network, tensors with a row per sample, and other tensors. Gives a row per sample.
Search = Callable[[Forward, Sequence[Tensor], Sequence[Tensor]], list[Tensor]]


@contextmanager
def repeated(searches: int) -> Iterator[None]:
    """Announce that about this many like searches will share the cost of a capture."""
    token = _searches.set(searches)
    try:
        yield
    finally:
        _searches.reset(token)


@contextmanager
def averaged(draws: int) -> Iterator[None]:
    """Search a random model through its mean output over this many draws."""
    token = _draws.set(draws)
    try:
        yield
    finally:
        _draws.reset(token)


def preferred_layout(classifier: Classifier, x: Tensor) -> torch.memory_format:
    """The order that makes PyTorch's convolutions fastest, if the model takes it as it is now."""
    fit = current_backend() != "reference" and takes_channels_last(classifier, x)
    return torch.channels_last if fit else torch.preserve_format


def any_batch(forward: Forward, facts: Survey) -> Forward:
    """Pair a lone image with itself, for a model that cannot take a batch of one."""

    def paired(images: Tensor) -> list[Tensor]:
        if len(images) > 1:
            return forward(images)
        return [output[:1] for output in forward(torch.cat([images, images]))]

    return forward if facts.takes_one else paired


def _off_the_edges(forward: Forward) -> Forward:
    """Move pixels at 0 and 1 inside by a rounding error, and keep their gradients."""

    def nudged(images: Tensor) -> list[Tensor]:
        values = images.detach()
        return forward(images + EDGE * ((values == 0).float() - (values == 1).float()))

    return nudged


def _padded(rows: Tensor) -> Tensor:
    """Repeat the first row up to a round number of rows, so that few graphs serve every size."""
    grain = max(1 << max(len(rows).bit_length() - 3, 0), 8)
    missing = -len(rows) % grain
    return torch.cat([rows, rows[:1].expand(missing, *rows.shape[1:])]) if missing else rows


@dataclass(frozen=True)
class Network:
    """A model held in one mode, with constant weights. `searching` makes one."""

    classifier: Classifier
    layers: Sequence[Layer]
    facts: Survey
    fast: tuple[Plan, Binding] | None
    _folded: list[Forward] = field(default_factory=list)

    def forward(self, x: Tensor) -> Forward:
        """From lanes of images, each lane like `x`, to the logits and the tapped layers."""
        once = _off_the_edges(self._once(x)) if self.facts.blind_at_edges else self._once(x)

        def mean(images: Tensor) -> list[Tensor]:
            draws = zip(*(once(images) for _ in range(self.draws)), strict=True)
            return [torch.stack(outputs).mean(0) for outputs in draws]

        return mean if self.draws > 1 else once

    @property
    def draws(self) -> int:
        return _draws.get() if self.facts.random else 1

    def _once(self, x: Tensor) -> Forward:
        if self.fast:
            return any_batch(self.fast[0].rewritten.forward(self.fast[1]), self.facts)
        plain = any_batch(plain_forward(self.classifier, self.layers), self.facts)
        layout = preferred_layout(self.classifier, x)

        def forward(images: Tensor) -> list[Tensor]:
            images = images.to(memory_format=layout)
            if self.facts.independent:
                return plain(images)
            lanes = map(plain, images.split(len(x)))
            return [torch.cat(parts) for parts in zip(*lanes, strict=True)]

        return forward

    def reuses_rows(self, x: Tensor) -> bool:
        """Whether a `Tape` may run backwards over chosen rows of a pass."""

        def take() -> bool:
            probe = probe_images(x, tape.PROBES)
            with state.seeded(0, x.device):
                return tape.can_reuse(self.forward(probe), probe)

        topic = "rows", bool(self.fast), *self.layers
        fit = self.facts.independent and not self.facts.random
        return fit and current_backend() != "reference" and probed(self.classifier, x, topic, take)

    def capacity(self, x: Tensor) -> int:
        """How many images make a good pass.

        On a CPU, few keep activations in cache, but every pass reads all the weights again, so a
        pass's widest layer is made half as large as the weights, from 8 to 16 MB.
        """
        values = min(max(self.facts.weights // 2, 1 << 21), 1 << 22) if x.is_cpu else _GPU_VALUES
        return max(values // self.facts.widest, 16)

    def chunks(self, x: Tensor, lanes: int) -> int:
        """Into how many parts to split a batch. Only a CPU gains by it."""
        if not self.facts.independent or not x.is_cpu:
            return 1
        return min(-(-len(x) * lanes // self.capacity(x)), len(x))

    def folded(self, x: Tensor) -> Forward:
        """`forward`, made once, so that restarts and jobs share the packed weights."""
        if not self._folded:
            graphs, facts = self.fast and self.fast[0].graphs, self.facts
            if graphs and not facts.random and not facts.writes_buffers:
                make, most = (
                    partial(replace(self, _folded=[]).forward, x),
                    _LAUNCH_PRODUCTS // facts.products,
                )
                self._folded.append(replayed(graphs, self._addresses(), make, most))
            else:
                self._folded.append(self.forward(x))
        return self._folded[0]

    def _addresses(self) -> tuple[int, ...]:
        assert self.fast
        binding = self.fast[1]
        weights = (t for i, t in enumerate(binding.inputs) if i != binding.images)
        return tuple(t.data_ptr() for t in weights if isinstance(t, Tensor))

    def run(
        self,
        search: Search,
        key: Hashable | None,
        lanes: int,
        samples: Sequence[Tensor],
        shared: Sequence[Tensor],
    ) -> list[Tensor]:
        """Run a search over a batch: in parts on a CPU, as one CUDA graph on a GPU.

        Args:
            key: Names everything but tensors that `search` depends on. None if it may wait for
                the GPU or is otherwise unfit for a CUDA graph.
        """
        count, device = len(samples[0]), samples[0].device
        if not (self.fast and self.fast[0].graphs) or key is None:
            forward = self.folded(samples[0])
            if (chunks := self.chunks(samples[0], lanes)) == 1:
                return search(forward, samples, shared)
            split = (t.tensor_split(chunks) for t in samples)
            results = [search(forward, part, shared) for part in zip(*split, strict=True)]
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

        def whole(*inputs: Tensor) -> list[Tensor]:
            forward = self.forward(inputs[0])  # Folding is recorded too: it reads live weights.
            return search(forward, inputs[: len(samples)], inputs[len(samples) :])

        graphs = self.fast[0].graphs
        key = key, self.draws, self._addresses(), state.arithmetic(device)
        return [out[:count] for out in graphs.run(whole, key, [*map(_padded, samples), *shared])]


def choose_path(
    classifier: Classifier, x: Tensor, layers: Sequence[Layer], passes: float, train_mode: bool
) -> tuple[Network, str]:
    """The network for a search, and the reason if it takes the plain path."""
    facts, fast, reason = survey(classifier, x, layers), None, ""
    work = facts.products * len(x) * passes * _searches.get()
    if train_mode:
        facts = replace(facts, independent=False, random=True, writes_buffers=True)
        reason = "the search is in train mode"
    elif fast_module(x.device) is None:
        reason = "the reference backend is in use, or there are no kernels for this device"
    elif not facts.independent:
        reason = "its output for one image depends on the rest of the batch"
    elif work < SMALL_SEARCH and current_backend() != "fast":
        reason = "the search is too small to repay a capture"
    else:
        try:
            fast = plan_for(classifier, x, layers)
        except UnsupportedError as error:
            reason = str(error)
            facts = replace(facts, independent=not isinstance(error, MismatchError))
    return Network(classifier, layers, facts, fast), reason


def required_path(
    classifier: Classifier, x: Tensor, layers: Sequence[Layer], passes: float, train_mode: bool
) -> Network:
    network, reason = choose_path(classifier, x, layers, passes, train_mode)
    if reason and current_backend() == "fast":
        raise FallbackError(f"The model cannot take the fast path, because {reason}.")
    return network


@contextmanager
def searching(
    classifier: Classifier,
    x: Tensor,
    layers: Sequence[Layer],
    passes: int,
    seed: int,
    train_mode: bool = False,
) -> Iterator[Network]:
    """Hold a model for a search that takes `passes` passes of each image in `x`.

    The model is left as it was found. `seed` serves any randomness of its own.
    """
    with ExitStack() as stack:
        stack.enter_context(state.differentiable())
        if not train_mode:
            stack.enter_context(state.mode(classifier.module, training=False))
        network = required_path(classifier, x, layers, passes, train_mode)
        if network.facts.writes_buffers:
            stack.enter_context(state.buffers_restored(classifier.module))
        if network.facts.random:
            stack.enter_context(state.seeded(seed, x.device))
        stack.enter_context(memory.recycling())
        yield network
