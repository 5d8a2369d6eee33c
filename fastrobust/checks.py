"""Checks of plain settings, shared by every entry point."""

import difflib
import math
import numbers
import operator
from collections.abc import Collection
from typing import Any


def suggest(value: Any, choices: Collection[str]) -> str:
    """A sentence naming the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(str(value), choices, n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(
            f"{name} must be one of {listed}, but got {value!r}.{suggest(value, choices)}"
        )


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value!r}.")
    return operator.index(value)


def check_amount(name: str, value: Any) -> float:
    """A finite number that is not negative, as a float."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a single number, such as 8 / 255, but got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but got {value!r}.")
    return float(value)
