"""The Gaussian experiment in full, and the attack discriminator on real perturbations.

python -m benchmarks.claims.analyses gaussian|discriminator
"""

import json
import sys
from pathlib import Path

import fastrobust as fr

ROOT = Path(__file__).parents[2]
SETTINGS = (25, 0.125, 5), (25, 0.125, 25), (25, 0.25, 5), (100, 0.125, 5)


def gaussian():
    found = {setting: fr.analysis.gaussian(*setting, seed=0) for setting in SETTINGS}
    found[SETTINGS[0]].figure(ROOT / "docs" / "gaussian.png")
    return {
        str(setting): [row for row in result.data() if row["radius"] in (0.01, 0.05, 0.09)]
        for setting, result in found.items()
    }


def discriminator():
    from benchmarks.claims import subjects

    tunings, (x, y) = fr.presets.REX_CIFAR10.corrected, subjects.held_out()
    attacks = {"pinf": tunings.pinf, "deepfool_hard": tunings.deepfool_hard}
    sets = subjects.training(), (x[:200], y[:200])
    found = fr.analysis.discriminate(subjects.resnet32(), *sets, attacks, limit=300, seed=0)
    return {"accuracy": found.accuracy, "interval": found.interval, "rows": found.data()}


if __name__ == "__main__":
    result = {"gaussian": gaussian, "discriminator": discriminator}[name := sys.argv[1]]()
    (ROOT / "benchmarks" / "results" / f"{name}.json").write_text(json.dumps(result) + "\n")
