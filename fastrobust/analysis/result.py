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
_DASHES, _HATCHES = ("-", "--", ":", "-."), (None, "////", "....", "xxxx")


def literal(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")


def look(number: int, bar: bool = False) -> dict[str, Any]:
    """Of a series. There are ten colours, so each further ten get another pattern."""
    turn, colour = divmod(number, 10)
    if bar:
        return {"color": f"C{colour}", "hatch": _HATCHES[turn % 4]}
    return {"color": f"C{colour}", "linestyle": _DASHES[turn % 4], "marker": "."}


def legend(axes: Any, artists: Iterable[Any], names: Iterable[str], outside: bool = False) -> None:
    """It leaves out a name that begins with an underscore, unless that is set afterwards."""
    artists = list(artists)
    owner, place = (axes.figure, "outside right upper") if outside else (axes, "best")
    texts = owner.legend(artists, [" "] * len(artists), frameon=False, loc=place).get_texts()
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
            **look(n, bar=True),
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
        for each in figure.legends:  # Long names must not squeeze the panels.
            wide, high = (side / figure.dpi for side in each.get_window_extent().size)
            figure.set_size_inches(
                figure.get_figwidth() + wide, max(figure.get_figheight(), high + 0.3)
            )
        if path is not None:
            with writing(Path(path).expanduser()) as file:
                figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=120)
        return figure

    def __repr__(self) -> str:
        header, rows = self.table()
        return format_table(header, [list(map(_cell, row)) for row in rows])
