"""A model's variation within a threat, and how it expands to another (Dai et al., 2022)."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.analysis.result import Result, Row, legend
from fastrobust.analysis.study import Batch, Study, search_for
from fastrobust.attacks.goals import Separate
from fastrobust.attacks.job import Search
from fastrobust.checks import check_count
from fastrobust.engine.state import resolve_seed
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.evaluation.request import Attacks, check_fit, name_attacks


@dataclass(frozen=True, repr=False, eq=False)
class Variation(Result):
    """`samples` has, by threat, the distance found for each sample. Each is a lower bound."""

    samples: dict[str, Tensor]

    @property
    def means(self) -> dict[str, float]:
        return {name: distances.mean().item() for name, distances in self.samples.items()}

    @property
    def value(self) -> float:
        """For several threats, the largest mean: the paper's lower bound for their union."""
        return torch.tensor(list(self.means.values())).max().item()  # A NaN stays one.

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        rows = self.samples.items()
        return ("threat", "variation", "largest", "samples"), [
            (name, self.means[name], found.max().item(), len(found)) for name, found in rows
        ]

    def draw(self, figure: Any) -> None:
        axes = figure.subplots()
        drawn = [axes.ecdf(found[found.isfinite()].numpy()) for found in self.samples.values()]
        axes.set(xlabel="Variation", ylabel="Share of samples at or below")
        legend(axes, drawn, self.samples)


def _distances(job: Search, layer: Layer, batch: Batch) -> Tensor:
    first, second = (batch.read(z, layer).flatten(1) for z in batch.find(job))
    return (first - second).norm(dim=1)


def measure_variation(study: Study, threats: Attacks, layer: Layer, steps: int | None) -> Variation:
    check_layer(layer)
    if not (named := name_attacks(threats)):
        raise ValueError("The variation needs at least one threat, such as Linf(8 / 255).")
    check_fit(named, study.source)
    jobs = {name: search_for(each, Separate(layer), steps) for name, each in named.items()}
    return Variation({n: study.measure(partial(_distances, job, layer)) for n, job in jobs.items()})


def variation(
    model: nn.Module,
    data: Any,
    threat: Attacks,
    *,
    steps: int | None = None,
    layer: Layer = None,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> Variation:
    """The mean over the data of the largest l2 distance between two outputs within the threat.

    Args:
        threat: A threat, a configured PGD or APGD, or a list or dict of them for their union.
        steps: By default 100 of APGD in an lp ball, and 50 of PGD in any other threat.
        layer: None for the logits, a submodule's name for its output, or ``input_of(name)``.
    """
    return measure_variation(Study.of(model, data, limit, batch_size, seed), threat, layer, steps)


@dataclass(frozen=True, repr=False)
class Expansion(Result):
    """By model, the variation in the source and in the target."""

    source: dict[str, float]
    target: dict[str, float]

    @property
    def ratios(self) -> dict[str, float | None]:
        """None for a constant model, and infinite for one that varies only in the target."""
        return {
            name: wide / own if (own := self.source[name]) else torch.inf if wide else None
            for name, wide in self.target.items()
        }

    @property
    def slope(self) -> float:
        """Of the lowest line through the origin that no model lies above."""
        return torch.tensor([0.0, *filter(None, self.ratios.values())]).max().item()

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        rows = [(n, self.source[n], self.target[n], ratio) for n, ratio in self.ratios.items()]
        return ("model", "source", "target", "ratio"), [*rows, ("slope", None, None, self.slope)]

    def draw(self, figure: Any) -> None:
        axes, end = figure.subplots(), 1.05 * max(self.source.values())
        axes.scatter(list(self.source.values()), list(self.target.values()), 12, "grey")
        legend(axes, axes.plot([0, end], [0, self.slope * end]), [f"slope {self.slope:.3g}"])
        axes.set(xlabel="Source variation", ylabel="Target variation")


def randomized(model: nn.Module, count: int, seed: int | None = None) -> Iterator[nn.Module]:
    """Copies in which each convolution and linear layer is drawn anew, for `expansion`.

    As in the paper's Appendix E.2, weights are Xavier normal and biases standard normal.
    """
    generator = torch.Generator().manual_seed(resolve_seed(seed))

    def drawn() -> nn.Module:
        for layer in (other := copy.deepcopy(model)).modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                weight = torch.empty_like(layer.weight, device="cpu")
                layer.weight.data.copy_(nn.init.xavier_normal_(weight, generator=generator))
                if layer.bias is not None:
                    layer.bias.data.copy_(
                        torch.randn(len(weight), generator=generator, device="cpu")
                    )
        return other

    return (drawn() for _ in range(check_count("count", count)))


def expansion(
    models: Iterable[nn.Module] | Mapping[str, nn.Module],
    data: Any,
    source: Attacks,
    target: Attacks,
    *,
    steps: int | None = None,
    layer: Layer = None,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> Expansion:
    """How many times the source's variation the target's can be, over a set of models.

    Args:
        models: Trained, or `randomized`. A generator keeps one in memory at a time.
        target: For a union with the source, list both. The other arguments are `variation`'s.
    """
    if isinstance(models, nn.Module):
        raise TypeError("expansion compares several models. For one, pass [model].")
    seed, found = resolve_seed(seed), Expansion({}, {})
    for name, model in models.items() if isinstance(models, Mapping) else enumerate(models):
        study = Study.of(model, data, limit, batch_size, seed)
        for values, threats in ((found.source, source), (found.target, target)):
            values[str(name)] = measure_variation(study, threats, layer, steps).value
    if not found.source:
        raise ValueError("expansion needs at least one model, but there are none.")
    return found
