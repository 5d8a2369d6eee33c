"""An objective is a weighted sum of terms, whose searches all run as one batch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Configured
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import misclassified
from fastrobust.attacks.job import Job, Search, inner_layers
from fastrobust.checks import check_amount, check_choice, check_count
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.inputs import Batch, hard
from fastrobust.engine.intercept import on_kernels
from fastrobust.engine.network import preferred_layout, searching
from fastrobust.engine.survey import survey
from fastrobust.engine.tape import predict
from fastrobust.engine.taps import Layer
from fastrobust.team import ALONE, Team

# One loss pass, in the model's own mode: from images to a layer's values, in at least float32.
Read = Callable[[Tensor, Layer], Tensor]
Figures = dict[str, Tensor]


class Views(NamedTuple):
    """A batch as a term sees it.

    Attributes:
        points: A batch for each lane of the term's searches.
        attacked: Which samples were searched, if not all. The others' points are the clean images.
    """

    read: Read
    x: Tensor
    y: Tensor
    points: list[Tensor]
    attacked: Tensor | None = None


class Part(NamedTuple):
    """Checked pixels and labels, which start at place `first` of a larger batch."""

    x: Tensor
    y: Tensor
    first: int = 0


class Share(NamedTuple):
    """One process's parts of a batch of `total` samples. The team will average its gradients."""

    parts: Sequence[Part]
    total: int
    team: Team = ALONE

    @property
    def weights(self) -> list[float]:
        return [len(part.x) / self.total for part in self.parts]

    def whole(self, parted: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """From each part's means for each term, the whole batch's, detached."""
        scaled = (
            [w * m.detach() for m in own] for w, own in zip(self.weights, parted, strict=True)
        )
        self.team.add(sums := [torch.stack(term).sum(0) for term in zip(*scaled, strict=True)])
        return sums


def _reader(classifier: Classifier, x: Tensor, widest: int) -> Read:
    layout, local, pending = preferred_layout(classifier, x), classifier.local(), [classifier]

    def read(images: Tensor, layer: Layer) -> Tensor:
        # DDP expects one pass before a backward pass. A second would overwrite the first's buffers.
        model = pending.pop() if pending and torch.is_grad_enabled() else local
        images = images.to(memory_format=layout)
        fit = layout == torch.channels_last
        with on_kernels(model, images, widest) if fit else nullcontext():
            values = model.read(images, layer)
        return values.to(torch.promote_types(values.dtype, torch.float32))

    return read


def _correct(classifier: Classifier, x: Tensor, y: Tensor, seed: int) -> Tensor:
    """Which clean images the model classifies correctly in eval mode."""
    with searching(classifier, x, (), 1, seed) as network:
        return ~misclassified(predict(network.folded(x), x), hard(y))


def _points(
    classifier: Classifier,
    batch: tuple[Tensor, Tensor, Tensor],
    jobs: Sequence[Search],
    seed: int,
    attacked: Tensor | None,
    train_mode: bool,
) -> list[Tensor]:
    """Each job's images (N, lanes, ...) for a batch of images, labels and places."""
    x, y, places = batch
    if attacked is None:
        found = search(classifier, x, jobs, seed, y, None, places, train_mode) if jobs else ()
        return [each.image for each in found]
    lanes = (job.goal.lanes if isinstance(job, Job) else 1 for job in jobs)
    points = [torch.stack([x] * count, 1) for count in lanes]
    if len(rows := attacked.nonzero()[:, 0]):
        part = x[rows], y[rows], places[rows.cpu()]
        for whole, own in zip(
            points, _points(classifier, part, jobs, seed, None, train_mode), strict=True
        ):
            whole[rows] = own
    return points


class Objective:
    """A loss to call as ``objective(model, x, y)``. Objectives add, and scale by a number.

    Attributes:
        terms: Each term with its weight.
        measured: The values behind `metrics`, still on the device.
    """

    def __init__(self, terms: Sequence[tuple[float, "Term"]]) -> None:
        self._terms = list(terms)
        self.measured: Figures = {}

    @property
    def terms(self) -> list[tuple[float, "Term"]]:
        return self._terms

    @property
    def metrics(self) -> dict[str, float]:
        """The last call's loss and each term's own figures, before weighting."""
        return {name: value.item() for name, value in self.measured.items()}

    def __add__(self, other: "Objective") -> "Objective":
        return (
            Objective(self.terms + other.terms) if isinstance(other, Objective) else NotImplemented
        )

    def __radd__(self, other: int) -> "Objective":
        return self if other == 0 else NotImplemented  # For sum().

    def __mul__(self, factor: float) -> "Objective":
        factor = check_amount("An objective's weight", factor)
        return Objective([(factor * weight, term) for weight, term in self.terms])

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return " + ".join(repr(t) if w == 1 else f"{w:g} * {t!r}" for w, t in self.terms)

    def state_dict(self) -> dict[str, Any]:
        memories = {n: t.memory.tolist() for n, (_, t) in enumerate(self.terms) if len(t.memory)}
        return {"strengths": [term.strength for _, term in self.terms]} | {
            f"memory_{n}": memory for n, memory in memories.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        terms = [term for _, term in self.terms]
        memories = [torch.tensor(state.get(f"memory_{n}", [])) for n in range(len(terms))]
        fits = all(m.shape == term.memory.shape for m, term in zip(memories, terms, strict=True))
        if len(state["strengths"]) != len(terms) or not fits:
            raise ValueError(
                f"This state is for {len(state['strengths'])} terms of another objective, not for "
                f"{self!r}."
            )
        for n, (term, strength) in enumerate(zip(terms, state["strengths"], strict=True)):
            term.strength = strength
            term.memory = term.memory.new_tensor(state.get(f"memory_{n}", []))

    def __call__(self, model: nn.Module, x: Any, y: Any, *, seed: int | None = None) -> Tensor:
        """Search, then return the loss, which is differentiable in the model's weights."""
        return self.loss(*self._share(model, x, y, 1, seed))

    def backward(
        self, model: nn.Module, x: Any, y: Any, *, parts: int = 1, seed: int | None = None
    ) -> Tensor:
        """Add the whole batch's gradient to the weights, with one of its `parts` in memory at once.

        Return the loss, detached. A loss that is no plain mean, such as REx's variance, still
        spans the whole batch, at the cost of making each loss pass twice.
        """
        return self.accumulate(*self._share(model, x, y, check_count("parts", parts), seed))

    def _share(
        self, model: nn.Module, x: Any, y: Any, parts: int, seed: int | None
    ) -> tuple[Classifier, Share, int]:
        """Under DistributedDataParallel, a loss that is no plain mean spans all the processes."""
        batch, seed = Batch.of(model, x), state.resolve_seed(seed)
        x, y, parallel = batch.pixels, batch.labels(y), batch.classifier.parallel
        team, first, total = ALONE, 0, len(x)
        if parallel is not None and torch.is_grad_enabled():
            team = Team.of(x.device, parallel.process_group)
            if all(term.linear and not len(term.memory) for _, term in self._active()):
                team, first = ALONE, team.rank * len(x)
            else:
                counts, (seed, *_) = zip(*team.gather((len(x), seed)), strict=True)
                first, total, parts = sum(counts[: team.rank]), sum(counts), min(parts, *counts)
        xs, ys = (t.tensor_split(min(parts, len(x))) for t in (x, y))
        firsts = itertools.accumulate(map(len, xs), initial=first)
        return batch.classifier, Share(list(map(Part, xs, ys, firsts)), total, team), seed

    def _active(self) -> list[tuple[float, "Term"]]:
        """A term that is switched off costs no search, and no pass that would move BatchNorm."""
        weighted = [(weight * term.strength, term) for weight, term in self.terms]
        return [(weight, term) for weight, term in weighted if weight] or weighted

    def _search(
        self, classifier: Classifier, x: Tensor, y: Tensor, seed: int, first: int = 0
    ) -> Iterator[Views]:
        """Each active term's views of a batch, which starts at place `first` of a larger one."""
        # Every term's layer, so that a wrong name fails now and not when a warm-up ends.
        layers = inner_layers([job for _, t in self.terms for job in t.searches])
        read = _reader(classifier, x, survey(classifier, x, layers).widest)
        places = torch.arange(first, first + len(x), device="cpu")
        terms, started = [term for _, term in self._active()], 0
        correct = _correct(classifier, x, y, seed) if any(t.only_correct for t in terms) else None
        kinds = itertools.groupby(terms, lambda t: (t.search_mode == "train", t.only_correct))
        for (train_mode, only_correct), group in kinds:
            due, attacked = [term.choose(seed) for term in group], correct if only_correct else None
            jobs = [job for own in due for job in own]
            batch = x, hard(y), places
            results = iter(_points(classifier, batch, jobs, seed + started, attacked, train_mode))
            started += len(jobs)
            for own in due:
                found = itertools.islice(results, len(own))
                yield Views(read, x, y, [z for each in found for z in each.unbind(1)], attacked)

    def _total(self, all_means: Sequence[Tensor], count: int) -> Tensor:
        values: list[Tensor] = []
        measured: Figures = {}
        for (weight, term), means in zip(self._active(), all_means, strict=True):
            value, figures = term.value(means)
            term.remember(means.detach(), count)
            values.append(weight * value)
            suffixes = (f"_{n}" if n > 1 else "" for n in itertools.count(1))
            suffix = next(s for s in suffixes if all(name + s not in measured for name in figures))
            measured |= {name + suffix: figure.detach() for name, figure in figures.items()}
        loss = sum(values[1:], values[0])
        self.measured = {"loss": loss.detach(), **measured}
        return loss

    def loss(self, classifier: Classifier, share: Share, seed: int) -> Tensor:
        """`__call__`, on a share of one part."""
        ((x, y, first),), (weight,) = share.parts, share.weights
        views = zip(self._active(), list(self._search(classifier, x, y, seed, first)), strict=True)
        means = [term.means(view) for (_, term), view in views]
        if share.team.size > 1:  # The whole batch's value, with this process's gradient.
            pairs = zip(share.whole([means]), means, strict=True)
            means = [k + weight * share.team.size * (m - m.detach()) for k, m in pairs]
        return self._total(means, share.total)

    def accumulate(self, classifier: Classifier, share: Share, seed: int) -> Tensor:
        """`backward`, on a share of any number of parts."""
        device, split = share.parts[0].x.device, len(share.parts) * share.team.size > 1
        found = [list(self._search(classifier, x, y, seed, first)) for x, y, first in share.parts]
        active = self._active()

        def means_of(views: Sequence[Views]) -> list[Tensor]:
            return [term.means(view) for (_, term), view in zip(active, views, strict=True)]

        known, seen = None, []
        # Without autocast's cache, a pass with no gradient leaves nothing for the next to pick up.
        with state.differentiable():
            if split and not all(term.linear for _, term in active):
                with torch.no_grad(), state.rehearsal(classifier.module, device):
                    known = share.whole(map(means_of, found))
            for weight, views in zip(share.weights, found, strict=True):
                seen.append(means := means_of(views))
                if known:  # The whole batch's value, with this part's gradient.
                    means = [k + (m - m.detach()) for k, m in zip(known, means, strict=True)]
                values = [w * term.value(m)[0] for (w, term), m in zip(active, means, strict=True)]
                with torch.autocast(device.type, enabled=False):
                    (weight * share.team.size * torch.stack(values).sum()).backward()
        return self._total(share.whole(seen), share.total)


class Term(Objective, ABC):
    """Some searches, a few means over the batch at the points found, and a loss made from those.

    Attributes:
        attacks: What it trains against.
        searches: All that it may run.
        strength: A further factor on its weight, for schedules to set. It starts at 1.
        memory: What it has learnt from earlier batches, on the CPU.
        linear: Whether its loss is linear in its means, so that a batch's parts simply add up.
        only_correct: Whether it searches only the samples that the model gets right when clean.
    """

    linear, only_correct = True, False

    def __init__(
        self, attacks: Sequence[Configured], searches: Sequence[Search], search_mode: str
    ) -> None:
        super().__init__([])
        check_choice("search_mode", search_mode, ("eval", "train"))
        self.attacks, self.searches, self.search_mode = list(attacks), list(searches), search_mode
        self.strength, self.memory = 1.0, torch.zeros(0, dtype=torch.float64, device="cpu")

    @property
    def terms(self) -> list[tuple[float, "Term"]]:
        return [(1.0, self)]

    def choose(self, seed: int) -> list[Search]:
        """The searches for the batch with this seed."""
        return self.searches

    @abstractmethod
    def means(self, views: Views) -> Tensor:
        """A vector of means over the batch."""

    @abstractmethod
    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        """The loss, and figures to report."""

    def remember(self, means: Tensor, count: int) -> None:
        """Update `memory` after a batch of `count` samples."""

    def _describe(self, subject: Any, **settings: Any) -> str:
        if self.search_mode != "eval":
            settings["search_mode"] = self.search_mode
        if self.only_correct:
            settings["only_correct"] = True
        listed = [repr(subject), *(f"{name}={value!r}" for name, value in settings.items())]
        return f"{type(self).__name__}({', '.join(listed)})"
