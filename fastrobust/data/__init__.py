"""Reading and augmenting data."""

from fastrobust.data.sets import load

__all__ = ["load"]
