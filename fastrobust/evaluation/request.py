"""Checks the threats and groups that an evaluation is asked for, before any work starts."""

import re
from collections.abc import Mapping, Sequence, Set
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastrobust.attacks.configured import Adversary, Configured, allows, threats_of
from fastrobust.attacks.foreign import Attack
from fastrobust.checks import check_choice
from fastrobust.data.sources import Source
from fastrobust.engine.inputs import as_tensor
from fastrobust.files import digest
from fastrobust.threats.base import check_threat_type
from fastrobust.threats.lp import is_fused

Attacks = Adversary | Sequence[Adversary] | Mapping[str, Adversary]
Groups = Mapping[str, Sequence[str]]


_DEPTH = 5


def placeless(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def text_of(attack: Adversary) -> str:
    """Its repr, in a form that is the same in the next process."""
    if type(attack).__repr__ is object.__repr__:
        settings = getattr(attack, "__dict__", {}).items()
        text = f"{type(attack).__name__}({', '.join(f'{k}={v!r}' for k, v in settings)})"
    else:
        text = repr(attack)
    return placeless(text)


def _settings(value: Any, depth: int) -> list[Any]:
    """The values that an object's behaviour rests on, as far as they can be seen."""
    if isinstance(value, Tensor | np.ndarray):
        return [as_tensor(value)]
    if isinstance(value, nn.Module):
        parts = list(value.state_dict().values())
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
        outer = (value.__globals__.get(name) for name in value.__code__.co_names)
        parts += [each for each in outer if isinstance(each, int | float)]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, Mapping | list | tuple):
        parts = list(value.items() if isinstance(value, Mapping) else value)
    elif hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
        parts = [type(value).__qualname__, *vars(value).values()]
    else:
        return [placeless(repr(sorted(value, key=repr) if isinstance(value, Set) else value))]
    return [item for part in parts for item in _settings(part, depth - 1)] if depth else []


def fingerprint(attack: Adversary) -> str:
    """A digest of a user's threats and functions, whose repr may leave their settings out."""
    threats = threats_of(attack)
    foreign = [attack.fn] if isinstance(attack, Attack) else [t for t in threats if not is_fused(t)]
    return digest(*_settings(foreign, _DEPTH)) if foreign else ""


def ball_of(attack: Adversary) -> tuple[str, float] | None:
    threats = threats_of(attack)
    single = len(threats) == 1 and is_fused(threats[0])
    return (type(threats[0]).__name__, threats[0].eps) if single else None


def is_bounded(attack: Adversary) -> bool:
    return bool(threats_of(attack))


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
        elif attack.soft:
            raise TypeError(
                f"{attack!r} may leave its bound, so it is for training only. Evaluate its threat, "
                "or LPA or PPGD in it."
            )
    return named


def check_fit(attacks: Mapping[str, Adversary], source: Source) -> None:
    """Let each threat refuse these images or this model now, and not after hours of others."""
    x = source.first_image()
    for attack in attacks.values():
        for threat in threats_of(attack):
            if not is_fused(threat):
                allows(threat, source.classifier, threat.start(x, None), x)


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
