"""Tables as plain text, CSV and LaTeX. In each, a cell's text stays text."""

import csv
import io
from collections.abc import Sequence

Row = Sequence[str]

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # After a line's end it would be read as an argument, and so would a star.
        "*": "{*}",
        "±": r"$\pm$",
        "-": "-{}",  # These would join their neighbours in a ligature.
        "`": r"\textasciigrave{}",
    }
    | {
        symbol: f"$\\{name}$"
        for symbol, name in zip("∞ℓελβ", ("infty", "ell", "epsilon", "lambda", "beta"), strict=True)
    }
)


def _one_line(cell: str) -> str:
    return cell if cell.isprintable() else repr(cell)


def format_table(header: Row, rows: Sequence[Row], numbers: bool = True) -> str:
    """Align columns; with `numbers`, all but the first to the right. Cells stay on one line."""
    cells = [list(map(_one_line, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = ["<", *(">" if numbers else "<") * (len(header) - 1)]
    return "\n".join(
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    )


def format_csv(header: Row, rows: Sequence[Sequence[str | float]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def inert(cell: str | float) -> str | float:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in (header, *rows))
    return text.getvalue()


def format_latex(header: Row, rows: Sequence[Row], notes: Sequence[str] = ()) -> str:
    """A tabular that needs no package, with each note under it in small print."""

    def escaped(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in (header, *rows))
    table = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline", head, r"\hline", *body]
    small = (rf"\par{{\footnotesize {escaped(note)}\par}}" for note in notes)
    return "\n".join([*table, r"\hline", r"\end{tabular}", *small, ""])
