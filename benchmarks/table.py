"""Prints stored results as Markdown: python benchmarks/table.py <results.json>"""

import json
import sys
from pathlib import Path

COLUMNS = {
    **{
        key: (key.capitalize(), ".3f")
        for key in ("loss", "margin", "variation", "l1", "l2", "linf")
    },
    **{key: (key.capitalize(), ",") for key in ("robust", "forward", "backward")},
    **{key: (key.capitalize(), "") for key in ("missed", "beyond")},
    "first_call": ("First call, s", ".1f"),
    "peak_mb": ("Peak, MB", ",.0f"),
}


def table(case):
    rows = case["extra_info"]
    timed = all("seconds" in row for row in rows.values())
    best = timed and min(r["seconds"] for name, r in rows.items() if name.startswith("fastrobust"))
    keys = [key for key in COLUMNS if any(key in row for row in rows.values())]
    lines = [["", *["Time, ms", "Ratio"] * timed, *(COLUMNS[key][0] for key in keys)]]
    lines.append(["---"] + ["---:"] * (len(lines[0]) - 1))
    for name, row in sorted(rows.items(), key=lambda item: item[1].get("seconds", 0)):
        seconds = row.get("seconds", 0)
        times = (
            [f"{seconds * 1e3:,.{0 if best > 0.1 else 2}f}", f"{seconds / best:.2f}"]
            if timed
            else []
        )
        cells = (format(row[key], COLUMNS[key][1]) if key in row else "" for key in keys)
        lines.append([name, *times, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print(", ".join(f"{key} {value}" for key, value in results["machine_info"].items() if value))
    for case in results["benchmarks"]:
        print(f"\n{case['name']}\n\n{table(case)}")
