import sys
import warnings

import numpy as np
import pytest

from fastrobust.cli.main import main
from tests.helpers import blobs

NETS = """
from torch import nn

def small():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(196, 4))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The command, in a folder with a user's model and data. It gives the output, or the error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    (tmp_path / "cli_nets.py").write_text(NETS)
    for name, count in (("train", 48), ("test", 8)):
        x, y = blobs(count, side=16)
        np.savez(name, x=(255 * x).byte().permute(0, 2, 3, 1).numpy(), y=y.numpy())

    def command(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["fastrobust", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else capsys.readouterr().out

    return command
