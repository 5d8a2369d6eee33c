"""Stored results as Markdown tables, one for each test, with a row for each of its cases.

python benchmarks/table.py results.json    prints them
python benchmarks/table.py --docs          rewrites the manual's tables and chart
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, STORED = ROOT / "docs" / "benchmarks.md", ROOT / "benchmarks" / "results"
FIGURES = {
    "loss": ("Loss", ".3f"),
    "margin": ("Margin", ".3f"),
    "robust": ("Left standing", ","),
    "l2": ("Median l2", ".3f"),
    "clean": ("Clean, %", ".1f"),
    "accuracy": ("Robust, %", ".1f"),
    "deviation": ("Its deviation", ".1f"),
    "extra": ("Extra, s", ".1f"),
    "gbps": ("GB/s", ".1f"),
    "gflops": ("GFLOP/s", ",.0f"),
    "of_peak": ("Of peak", ".0%"),
    "peak_mb": ("Peak, MB", ",.0f"),
}
WITH_MEMORY = "test_update", "test_pgd", "test_three_norms", "test_whole_attack"


def tests(results):
    """For each test, each case's contenders. Of a baseline's flavours only the fastest is kept."""
    found = defaultdict(dict)
    for case in results["benchmarks"]:
        test, _, name = case["name"].removesuffix("]").partition("[")
        kept = found[test][name] = {}
        for contender, row in case["extra_info"].items():
            kind = re.sub(" (eager|compiled)$", "", contender)
            if kind not in kept or row["seconds"] < kept[kind]["seconds"]:
                kept[kind] = row
    return found


def _cells(contenders, memory):
    """The first contender's time, the others' over it, and figures for it and its closest rival."""
    (name, ours), *others = contenders.items()
    cells = {}
    if seconds := ours.get("seconds"):
        cells[f"{name}, ms"] = f"{seconds * 1e3:,.{0 if seconds > 0.1 else 2}f}"
        cells |= {other: f"{row['seconds'] / seconds:.2f}" for other, row in others}
    rival = min((row for _, row in others), key=lambda row: row.get("seconds", 0), default={})
    for key, (title, form) in FIGURES.items():
        if key in ours and (memory or key != "peak_mb"):
            cells[title] = " / ".join(format(row[key], form) for row in (ours, rival) if key in row)
    return cells


def markdown(titles, rows):
    """Each row is its name, and then a cell for each title."""
    lines = [["", *titles], ["---"] + ["---:"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_tables(page, make):
    """The page, with the table under each ``<!-- name -->`` made anew by ``make(name)``."""
    return re.sub(
        r"(<!-- (\S+) -->\n\n)(\|.*\n|\n)*", lambda match: f"{match[1]}{make(match[2])}\n\n", page
    )


def table(test, cases):
    rows = {name: _cells(contenders, test in WITH_MEMORY) for name, contenders in cases.items()}
    titles = list(dict.fromkeys(title for cells in rows.values() for title in cells))
    lines = [[name, *(cells.get(title, "") for title in titles)] for name, cells in rows.items()]
    return markdown(titles, lines)


def stored():
    files = (STORED / name for name in ("cpu.json", "precision.json"))
    return {k: v for file in files for k, v in tests(json.loads(file.read_text())).items()}


def filled(page, found):
    return with_tables(page, lambda test: table(test, found[test]))


def chart(found, path):
    from matplotlib.figure import Figure

    titles = {"test_update": "{} update, ResNet-18", "test_pgd": "pgd, {}"}
    titles |= {"test_apgd": "apgd, {}", "test_deepfool": "deepfool, {}"}
    titles |= {"test_carlini_wagner": "carlini_wagner, {}"}
    cases = {
        title.format(name.partition(",")[0]): contenders
        for test, title in titles.items()
        for name, contenders in found[test].items()
    }
    kinds = {"Tuned PyTorch": "tuned", "Fastest peer": "torchattacks|foolbox|pyautoattack"}
    kinds |= {"Paper-style": "paper"}
    figure = Figure((7, 0.3 * len(cases) + 1), layout="constrained")
    axes = figure.subplots()
    for (label, pattern), marker in zip(kinds.items(), "osD", strict=True):
        points = []
        for place, contenders in enumerate(cases.values()):
            times = [row["seconds"] for name, row in contenders.items() if re.match(pattern, name)]
            points += (
                [(min(times) / next(iter(contenders.values()))["seconds"], place)] if times else []
            )
        axes.scatter(*zip(*points, strict=True), marker=marker, label=label, zorder=3)
    axes.set(xscale="log", xlabel="How many times as fast fastrobust is", xlim=(0.9, None))
    axes.set_xticks([1, 2, 3, 5, 10], ["1", "2", "3", "5", "10"])
    axes.set_yticks(range(len(cases)), cases)
    axes.minorticks_off(), axes.invert_yaxis(), axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    if sys.argv[1] == "--docs":
        PAGE.write_text(filled(PAGE.read_text("utf-8"), stored()), "utf-8")
        chart(stored(), PAGE.with_suffix(".png"))
    else:
        results = json.loads(Path(sys.argv[1]).read_text())
        print(
            ", ".join(f"{key} {value}" for key, value in results["machine_info"].items() if value)
        )
        for test, cases in tests(results).items():
            print(f"\n{test}\n\n{table(test, cases)}")
