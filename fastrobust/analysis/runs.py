"""Several training runs in one figure: their accuracies over a sweep, and during training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fastrobust.analysis.result import Result, Row, bars, legend, literal, look
from fastrobust.evaluation.combine import Saved, Summary, combine
from fastrobust.training.folder import History

_WIDE = 4  # Panels in a row.


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """`places` has each row's value of the setting `swept`, if the rows differ only in that."""

    summary: Summary
    swept: str = ""
    places: Sequence[float] = ()

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        return ("model", "name", "mean", "std", "runs"), [
            (model, name, cell.mean, cell.std if cell.runs > 1 else None, cell.runs)
            for model, cells in self.summary.cells.items()
            for name, cell in cells.items()
        ]

    def _inches(self) -> tuple[float, float]:
        return 6.5, 4.5 if self.places else 2 + 0.15 * len(self.table()[1])

    def draw(self, figure: Any) -> None:
        axes, names, cells = figure.subplots(), self.summary.names, self.summary.cells
        blank = float("nan"), float("nan")
        rows = {model: [row.get(n, blank)[:2] for n in names] for model, row in cells.items()}
        if self.places:
            places, ordered = zip(
                *sorted(zip(self.places, rows.values(), strict=True)), strict=True
            )
            drawn = [
                axes.errorbar(places, *zip(*column, strict=True), capsize=3, **look(n))
                for n, column in enumerate(zip(*ordered, strict=True))
            ]
            legend(axes, drawn, names, outside=True)
            axes.set(xlabel=literal(self.swept), ylabel="Accuracy", ylim=(0, 1))
        else:
            means, deviations = (
                {m: [c[n] for c in row] for m, row in rows.items()} for n in (0, 1)
            )
            bars(axes, names, means, deviations)
            axes.set(xlabel="Accuracy", xlim=(0, 1))


def sweep(reports: Mapping[Any, Saved | Sequence[Saved]], name: str = "") -> Sweep:
    """`combine` as a figure, with bars of one deviation over the seeds.

    Args:
        reports: If the keys are numbers, each accuracy is a line against them, on an axis `name`.
    """
    if not isinstance(reports, Mapping):
        raise TypeError("sweep takes a dict from each setting to its reports, as {0.5: [report]}.")
    numbers = all(isinstance(key, Real) for key in reports)
    return Sweep(combine(reports), name, list(reports) if numbers else ())


@dataclass(frozen=True, repr=False)
class Curves(Result):
    histories: Mapping[str, History]

    @property
    def names(self) -> list[str]:
        """The accuracies in validation, or else the training loss."""
        keys = (key for history in self.histories.values() for record in history for key in record)
        shares = [key for key in dict.fromkeys(keys) if key.startswith(("validation_", "unseen_"))]
        return shares or ["loss"]

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        names = self.names
        return ("run", "epoch", *names), [
            (run, record["epoch"], *map(record.get, names))
            for run, history in self.histories.items()
            for record in history
        ]

    def _inches(self) -> tuple[float, float]:
        return 0.5 + 3 * min(len(self.names), _WIDE), 2.8 * -(-len(self.names) // _WIDE)

    def draw(self, figure: Any) -> None:
        names = self.names
        for number, name in enumerate(names):
            axes = figure.add_subplot(-(-len(names) // _WIDE), min(len(names), _WIDE), number + 1)
            lines = []
            for n, history in enumerate(self.histories.values()):
                own = [record for record in history if name in record]
                lines += axes.plot([r["epoch"] for r in own], [r[name] for r in own], **look(n))
                for start in [r["epoch"] for r in history if r.get("phase") == "rex"][:1]:
                    axes.axvline(start - 0.5, color=lines[-1].get_color(), linestyle=":")
            axes.set(xlabel="Epoch", title=literal(name.replace("_", " ", 1)))
            axes.locator_params("x", integer=True)
            if number + 1 == min(len(names), _WIDE):
                legend(axes, lines, self.histories, outside=True)


def curves(histories: Mapping[str, History]) -> Curves:
    """Each run's accuracies by epoch, from what `train` returned. REx starts at a dotted line."""
    listed = histories.values() if isinstance(histories, Mapping) else ()
    if not listed or not all(isinstance(history, list) and history for history in listed):
        raise ValueError("curves takes a dict that names each run's history, as {'REx': history}.")
    return Curves({str(name): history for name, history in histories.items()})
