"""Checks the threats and groups that an evaluation is asked for, before any work starts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.checks import check_choice
from fastrobust.threats.base import check_threat_type
from fastrobust.threats.lp import is_fused

Attacks = Adversary | Sequence[Adversary] | Mapping[str, Adversary]
Groups = Mapping[str, Sequence[str]]


def text_of(attack: Adversary) -> str:
    """Its repr, in a form that is the same in the next process."""
    if type(attack).__repr__ is object.__repr__:
        settings = getattr(attack, "__dict__", {}).items()
        text = f"{type(attack).__name__}({', '.join(f'{k}={v!r}' for k, v in settings)})"
    else:
        text = repr(attack)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def ball_of(attack: Adversary) -> tuple[str, float] | None:
    threats = attack.threats if isinstance(attack, Configured) else [attack]
    single = len(threats) == 1 and is_fused(threats[0])
    return (type(threats[0]).__name__, threats[0].eps) if single else None


def is_bounded(attack: Adversary) -> bool:
    return not isinstance(attack, Configured) or bool(attack.threats)


def name_attacks(threats: Attacks) -> dict[str, Adversary]:
    """Check the threats, and name those that have no name by their repr."""
    if isinstance(threats, Mapping):
        named = dict(threats)
    else:
        listed: Any = threats if isinstance(threats, list | tuple) else [threats]
        named = {text_of(attack): attack for attack in listed}
        if twins := [attack for attack in listed if named[text_of(attack)] != attack]:
            raise ValueError(f"Two threats print as {text_of(twins[0])}. Name them in a dict.")
    for name, attack in named.items():
        if not isinstance(name, str):
            raise TypeError(f"A threat's name must be text, but got {name!r}.")
        if not isinstance(attack, Configured):
            check_threat_type(attack)
    return named


def check_groups(
    groups: Groups | None, attacks: Mapping[str, Adversary], union_only: bool
) -> dict[str, list[str]]:
    if not isinstance(groups, Mapping | None):
        raise TypeError(f"groups must be a dict such as {{'seen': ['linf']}}, but got {groups!r}.")
    if groups and union_only:
        raise ValueError("A group needs each threat's own verdicts. Leave out union_only.")
    for group, names in (groups or {}).items():
        if not isinstance(group, str) or not isinstance(names, list | tuple) or not names:
            raise TypeError(
                f"A group is a name with a list of threats' names, but got {group!r}: {names!r}."
            )
        if group in attacks:
            raise ValueError(f"{group!r} names both a threat and a group. Rename one.")
        for name in names:
            check_choice(f"A member of the group {group!r}", name, attacks)
    return {group: list(names) for group, names in (groups or {}).items()}
