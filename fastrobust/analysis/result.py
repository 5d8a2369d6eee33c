"""What every analysis gives: figures that print as a table, store as JSON and draw themselves."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastrobust.files import writing, written
from fastrobust.tables import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Series = Mapping[str, Sequence[float]]
Row = Sequence[str | float | None]


def literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")


def legend(axes: Any, artists: Iterable[Any], names: Iterable[str], outside: bool = False) -> None:
    """It leaves out a name that begins with an underscore, unless that is set afterwards."""
    artists = list(artists)
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if outside else {}
    texts = axes.legend(artists, [" "] * len(artists), frameon=False, **place).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set_text(literal(name))


def bars(axes: Any, groups: Sequence[str], series: Series, errors: Series | None = None) -> None:
    """Horizontal bars, with one of each series in each group."""
    height = 0.8 / len(series)
    drawn = [
        axes.barh(
            [g + (n + 0.5) * height - 0.4 for g in range(len(groups))],
            values,
            height,
            xerr=errors and errors[name],
        )
        for n, (name, values) in enumerate(series.items())
    ]
    axes.set_yticks(range(len(groups)), map(literal, groups))
    axes.invert_yaxis()
    if len(series) > 1:
        legend(axes, drawn, series, outside=True)


def _cell(value: str | float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


class Result(ABC):
    @abstractmethod
    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        """The header and the rows."""

    @abstractmethod
    def draw(self, figure: Any) -> None:
        """Fill an empty Matplotlib figure or subfigure."""

    def _inches(self) -> tuple[float, float]:
        return 6, 4

    def data(self) -> list[dict[str, Any]]:
        """A dict for each row of the table, unrounded."""
        header, rows = self.table()
        return [dict(zip(header, row, strict=True)) for row in rows]

    def to_json(self, path: str | os.PathLike | None = None) -> str:
        return written(json.dumps(self.data(), indent=2), path)

    def figure(self, path: str | os.PathLike | None = None) -> "Figure":
        """Also saved, if there is a path, in the format that its ending names."""
        from matplotlib.figure import Figure  # Slow to import.

        self.draw(figure := Figure(self._inches(), layout="constrained"))
        if path is not None:
            with writing(Path(path).expanduser()) as file:
                figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=120)
        return figure

    def __repr__(self) -> str:
        header, rows = self.table()
        return format_table(header, [list(map(_cell, row)) for row in rows])
