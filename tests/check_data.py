"""Finds the real images and trained networks that some tests and benchmarks need."""

import importlib
import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("FASTROBUST_DATA", Path(__file__).parents[2] / "shared" / "data"))


def load_check_data():
    """The folder's `images` and `networks` modules. Skips the caller if it is not there."""
    if not (FOLDER / "networks.py").exists():
        pytest.skip("needs real images and trained networks: set FASTROBUST_DATA to their folder")
    sys.path.insert(0, str(FOLDER))
    try:
        return importlib.import_module("images"), importlib.import_module("networks")
    finally:
        sys.path.remove(str(FOLDER))
