"""Prints stored results as Markdown: python benchmarks/table.py <results.json>"""

import json
import sys
from pathlib import Path


def table(case):
    rows = case["extra_info"]
    best = min(row["seconds"] for name, row in rows.items() if name.startswith("fastrobust"))
    scores = [
        key for key in ("loss", "variation", "l1", "l2", "linf") if key in next(iter(rows.values()))
    ]
    lines = [["", "Time, ms", "Ratio", *map(str.capitalize, scores), "First call, s", "Peak, MB"]]
    lines.append(["---"] + ["---:"] * (len(lines[0]) - 1))
    for name, row in sorted(rows.items(), key=lambda item: item[1]["seconds"]):
        time = [
            f"{row['seconds'] * 1e3:,.{0 if best > 0.1 else 2}f}",
            f"{row['seconds'] / best:.2f}",
        ]
        cost = [f"{row['first_call']:.1f}", f"{row['peak_mb']:,.0f}"]
        lines.append([name, *time, *(f"{row[key]:.3f}" for key in scores), *cost])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print(", ".join(f"{key} {value}" for key, value in results["machine_info"].items() if value))
    for case in results["benchmarks"]:
        print(f"\n{case['name']}\n\n{table(case)}")
