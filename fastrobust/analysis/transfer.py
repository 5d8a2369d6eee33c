"""A new last layer on a frozen backbone, as in Appendix B.5 of Ibrahim et al. (2022)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.analysis.result import Result, Row, legend
from fastrobust.analysis.study import Study, last_linear
from fastrobust.attacks.goals import misclassified
from fastrobust.checks import check_count
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.objectives.single import Clean
from fastrobust.training.folder import History
from fastrobust.training.loop import train
from fastrobust.training.optimizers import Milestones


@dataclass(frozen=True, repr=False, eq=False)
class Transfer(Result):
    """By seed, the test accuracy, the history, and a copy of the model with its new last layer."""

    accuracies: dict[int, float]
    histories: dict[int, History]
    models: dict[int, Classifier]

    @property
    def accuracy(self) -> float:
        return fmean(self.accuracies.values())

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        spread = stdev(self.accuracies.values()) if len(self.accuracies) > 1 else None
        rows: list[Row] = [*self.accuracies.items(), ("mean", self.accuracy), ("deviation", spread)]
        return ("seed", "accuracy"), rows

    def draw(self, figure: Any) -> None:
        axes = figure.subplots()
        curves = ([record["loss"] for record in history] for history in self.histories.values())
        lines = [axes.plot(range(1, len(curve) + 1), curve, ".-")[0] for curve in curves]
        legend(
            axes, lines, (f"seed {seed}: {value:.1%}" for seed, value in self.accuracies.items())
        )
        axes.set(xlabel="Epoch", ylabel="Training loss")


class _Frozen(nn.Module):
    """A network that stays in eval mode when this is told to train."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network.eval()

    def train(self, mode: bool = True) -> "_Frozen":
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Any:
        return self.network(x)


def _statistics(study: Study) -> dict[str, Tensor]:
    if study.source.classifier.data != "pixels":
        raise ValueError("authors=True standardises the images itself. Give them as pixels.")
    powers = study.measure(lambda batch: torch.stack([batch.x, batch.x**2], 1).flatten(3).mean(3))
    mean, square = powers.mean(0)
    return {"mean": mean, "std": (square - mean**2).sqrt()}


def transfer(
    model: nn.Module,
    train_set: Any,
    test_set: Any,
    *,
    classes: int,
    head: str | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    epochs: int = 30,
    authors: bool = False,
    **options: Any,
) -> Transfer:
    """Train only a new last layer on other data. The model itself is not changed.

    The copy's other layers stay in eval mode, so its BatchNorm statistics are frozen too.

    Args:
        head: The ``nn.Linear`` to replace, by default the last.
        authors: As in the paper's code, let BatchNorm's statistics adapt, and standardise the
            images by those of `train_set`.
        options: For `train`. The defaults are the paper's: crops and flips, a fifth held out, and a
            rate of 0.1 that falls tenfold after each third of the run.
    """
    classifier = as_classifier(model).local()
    name = last_linear(classifier).name if head is None else head
    old = dict(classifier.module.named_modules()).get(name)
    if not isinstance(old, nn.Linear) or not name:
        raise ValueError(f"head must name an nn.Linear inside the model, but got {name!r}.")
    if not seeds or "seed" in options or "out" in options:
        raise ValueError("transfer makes a run for each of seeds=, and takes no seed= or out=.")
    check_count("classes", classes, least=2)
    thirds = Milestones(*(check_count("epochs", epochs) * third / 3 for third in (1, 2)))
    usual: dict[str, Any] = {"augment": "zero_crop_flip", "validation": 0.2, "scheduler": thirds}
    options = usual | {"verbose": False} | options
    how: Any = {name: getattr(classifier, name) for name in ("mean", "std", "data", "logits")}
    found = Transfer({}, {}, {})
    for seed in seeds:
        network = copy.deepcopy(classifier.module).requires_grad_(False)
        with state.seeded(state.resolve_seed(seed), torch.device("cpu")):
            network.set_submodule(name, nn.Linear(old.in_features, classes).to(old.weight))
        if authors and not found.models:
            how |= _statistics(Study.of(Classifier(network, **how), train_set, None, 256, 0))
        frozen = Classifier(network.train() if authors else _Frozen(network), **how)
        study = Study.of(frozen, test_set, None, 256, seed)
        found.histories[seed] = train(
            frozen, train_set, Clean(), epochs=epochs, seed=seed, **options
        )
        wrong = study.measure(lambda batch: misclassified(batch.read(batch.x), batch.y))
        found.accuracies[seed] = 1 - wrong.double().mean().item()
        found.models[seed] = Classifier(network.eval(), **how)
    return found
