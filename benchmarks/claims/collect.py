"""Stores a finished table of claims, and fills in the manual's page from all that are stored.

python -m benchmarks.claims.collect [TABLE]    after `fastrobust reproduce TABLE`
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import fastrobust as fr
from benchmarks.table import markdown, with_tables
from fastrobust.cli import published, reproduce, runs
from fastrobust.evaluation.combine import Spread
from fastrobust.evaluation.report import wilson_interval

ROOT = Path(__file__).parents[2]
PAGE, STORED = ROOT / "docs" / "reproduction.md", ROOT / "benchmarks" / "results" / "claims.json"


def collect(table):
    """Each row's runs. A recipe's first row is the baseline of its others, seed by seed."""
    rows, baselines = defaultdict(list), {}
    for row, (recipe, *_), config in reproduce.plan(published.read_table(table), []):
        folder = runs.usual_folder(recipe, config.points) / runs.EVALUATION
        report = fr.Report.load(folder, examples=False)
        baseline = baselines.setdefault((recipe, len(rows[row])), report)
        difference = fr.compare(report, baseline).differences["union"]
        rows[row].append(
            {
                "images": len(report.correct),
                "correct": {line.name: line.correct for line in report.lines()},
                "p": None if baseline is report else difference.p_value,
                "warned": [name for name, column in report.columns.items() if column.warnings],
            }
        )
    return rows


def title(row):
    values = {"lam": "0", "beta": "10"} | dict(word.split("=") for word in row.split()[1:])
    lam, beta, mode = values["lam"], values["beta"], ", train mode" * ("mode" in values)
    if "atvr" in row:
        return "**AT**" if lam == "0" else f"AT-VR, λ = {lam}{mode}"
    return "**Avg**" if beta == "0" else f"REx, β = {beta}" + f", λ = {lam}" * (lam != "0")


def claims_table(rows):
    names = list(next(iter(rows.values()))[0]["correct"])
    lines = []
    for row, own in rows.items():
        images, chances = own[0]["images"], [run["p"] for run in own if run["p"] is not None]
        cells = [
            str(Spread.of([run["correct"][name] / images for run in own]))
            + " †" * any(name in run["warned"] for run in own)
            for name in names
        ]
        union = round(statistics.mean(run["correct"]["union"] for run in own))
        interval = " to ".join(f"{100 * end:.1f}" for end in wilson_interval(union, images))
        lines.append([title(row), *cells, interval, f"{max(chances):.1g}" if chances else ""])
    return markdown([*names, "95% interval", "p"], lines)


def filled(page):
    stored = json.loads(STORED.read_text())
    return with_tables(page, lambda name: claims_table(stored[name]))


if __name__ == "__main__":
    for table in sys.argv[1:]:
        stored = json.loads(STORED.read_text()) | {Path(table).stem: collect(table)}
        STORED.write_text(json.dumps(stored) + "\n")
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
