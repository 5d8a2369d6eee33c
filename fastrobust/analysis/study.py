"""A model and some data, walked in batches: in eval mode, in full float32, and left as found."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust.attacks.apgd import APGD
from fastrobust.attacks.configured import Adversary, Configured, configure
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Goal
from fastrobust.attacks.job import Job, Search
from fastrobust.attacks.pgd import PGD
from fastrobust.checks import check_count
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.engine.inputs import hard
from fastrobust.engine.network import any_batch, repeated
from fastrobust.engine.plan import plain_forward
from fastrobust.engine.survey import forget_surveys, survey
from fastrobust.engine.taps import InputOf, Layer
from fastrobust.threats.lp import is_fused


def search_for(attack: Adversary, goal: Goal | None, steps: int | None) -> Search:
    """A configured attack runs as it is. A threat gets APGD in lp, or PGD without any penalty."""
    if isinstance(attack, Configured):
        return configure(PGD, attack, {}, steps=steps).job(goal)
    job = configure(APGD if is_fused(attack) else PGD, attack, {}, steps=steps).job(goal)
    assert isinstance(job, Job)
    return replace(job, penalized=False)


def read(classifier: Classifier, images: Tensor, layer: Layer = None) -> Tensor:
    """A layer's values for pixels, from the model as written."""
    layers = [] if layer is None else [layer]
    forward = any_batch(plain_forward(classifier, layers), survey(classifier, images, layers))
    with torch.no_grad():
        return forward(images)[-1].float()


def last_linear(classifier: Classifier) -> InputOf:
    """Its input is what the papers call the features."""
    names = [name for name, m in classifier.module.named_modules() if isinstance(m, nn.Linear)]
    if not names:
        raise ValueError("The model has no nn.Linear to take as its last layer.")
    return InputOf(names[-1])


@contextmanager
def observed(classifier: Classifier, seed: int) -> Iterator[None]:
    device, module = classifier.device or torch.device("cpu"), classifier.module
    with ExitStack() as stack:
        stack.enter_context(state.mode(module, training=False))
        stack.enter_context(state.buffers_restored(module))
        stack.enter_context(state.seeded(seed, device))
        stack.enter_context(state.exact(device))
        yield


class Batch(NamedTuple):
    """Pixels, their labels, and their places in the data set."""

    classifier: Classifier
    x: Tensor
    y: Tensor
    places: Tensor
    seed: int

    def find(self, job: Search, target: Tensor | None = None, draw: int = 0) -> Sequence[Tensor]:
        """The images that a search ends on, a batch for each of its lanes."""
        classifier, x, y, places, seed = self
        return search(classifier, x, [job], seed + draw, y, target, places)[0].image.unbind(1)

    def read(self, images: Tensor, layer: Layer = None) -> Tensor:
        return read(self.classifier, images, layer)


@dataclass(frozen=True)
class Study:
    source: Source
    batch_size: int
    seed: int

    @classmethod
    def of(
        cls, model: nn.Module, data: Any, limit: int | None, batch_size: int, seed: int | None
    ) -> "Study":
        classifier = as_classifier(model).local()
        forget_surveys(classifier)
        source = Source.of(classifier, data)
        if limit is not None:
            source = source.subset(slice(check_count("limit", limit)))
        return cls(source, check_count("batch_size", batch_size), state.resolve_seed(seed))

    def measure(self, function: Callable[[Batch], Tensor]) -> Tensor:
        """Its rows for all the batches, on the CPU."""
        classifier, parts = self.source.classifier, self.source.positions.split(self.batch_size)
        with observed(classifier, self.seed), repeated(len(parts)):
            batches = zip(self.source.read(parts), parts, strict=True)
            found = (
                function(Batch(classifier, x, hard(y), at, self.seed)) for (x, y), at in batches
            )
            return torch.cat([rows.cpu() for rows in found])
