"""Counts the images that go through a network, for reports of what an evaluation spent."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Process-wide, since autograd runs a GPU's backward pass on another thread. It only grows.
passes: Counter[str] = Counter()


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Gives a counter that, after the block, holds its ``"forward"`` and ``"backward"`` images."""
    before, spent = passes.copy(), Counter[str]()
    yield spent
    spent.update(passes - before)
