"""What makes two training runs the same one, for resuming and among processes."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from fastrobust.attacks.configured import Adversary, Configured, threats_of
from fastrobust.evaluation.request import placeless, text_of
from fastrobust.files import digest
from fastrobust.objectives.base import Objective
from fastrobust.threats import Threat
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.feed import Feed

Named = Iterator[tuple[str, Any]]

_DEPTH = 4
_CLOCK = 1e9  # A larger float is a time, and no setting.
_MOVING = "params", "lr", "last_epoch", "_step_count", "_last_lr", "optimizer", "T_cur", "T_i"


class Settings(NamedTuple):
    """Plain values by name. Only names that two runs both have are compared.

    Attributes:
        binding: A difference is refused.
        incidental: Whole numbers, flags and text in the user's own code. Each may as well be a
            counter or a path, so a difference is only warned of.
    """

    binding: dict[str, Any]
    incidental: dict[str, Any]


class _Text(str):
    """Of one of this library's values, or of a user's threat."""


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _text(value: Objective | Adversary) -> _Text:
    if not isinstance(value, Objective):
        return _Text(text_of(value))
    attacks = [attack for _, term in value.terms for attack in term.attacks]
    parts = dict.fromkeys(t for a in attacks for t in (text_of(a), *map(text_of, threats_of(a))))
    return _Text("; ".join([placeless(repr(value)), *parts]))


def _members(value: Any, used: Sequence[str] | None) -> tuple[Mapping[Any, Any], Any]:
    """What a value holds, and the attribute names that count further in."""
    if isinstance(value, partial):
        return {"": value.func, **dict(enumerate(value.args)), **value.keywords}, None
    if inspect.isfunction(value):
        code, found = value.__code__, inspect.getclosurevars(value)
        defaults = {k: p.default for k, p in inspect.signature(value).parameters.items()}
        numbers = [c for c in code.co_consts if isinstance(c, int | float)]
        constants = {"floats": [c for c in numbers if isinstance(c, float)], "numbers": numbers}
        return {
            **found.globals,
            **found.nonlocals,
            **defaults,
            **constants,
        }, code.co_names + code.co_consts
    if isinstance(value, list | tuple):
        return dict(enumerate(value)), used
    if inspect.ismodule(value) or inspect.isclass(value):
        return {}, None
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {k: v for k, v in members.items() if used is None or k in used}, used


def _inside(name: str, value: Any, depth: int = _DEPTH, used: Any = None) -> Named:
    """The plain values that a user's function or object holds, with dotted names."""
    if isinstance(value, Objective | Configured | Threat) and not inspect.isclass(value):
        yield name, _text(value)
    elif _is_plain(value):
        yield name, value
    elif depth:
        members, used = _members(value, used)
        for key, member in members.items():
            if not str(key).startswith("_"):
                yield from _inside(f"{name}.{key}", member, depth - 1, used)


def _binds(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_binds, value))
    return isinstance(value, _Text) or (isinstance(value, float) and abs(value) < _CLOCK)


def _name(value: Any) -> Any:
    return value if _is_plain(value) else getattr(value, "__name__", type(value).__name__)


def _schedule(name: str, scheduler: Any) -> Named:
    yield name, _name(scheduler)
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if key == "_schedulers":
            for number, inner in enumerate(value):
                yield from _schedule(f"{name}.{number}", inner)
        elif key not in _MOVING:
            yield from _inside(
                f"{name}.{key}", sorted(value) if isinstance(value, Mapping) else value
            )


def _optimizer(optimizer: Any) -> Named:
    yield "optimizer", [_name(optimizer), *(len(g["params"]) for g in optimizer.param_groups)]
    for number, group in enumerate(optimizer.param_groups):
        cycled = ("momentum", "betas") * ("max_momentum" in group)
        chosen = group | {"initial_lr": float(group.get("initial_lr", group["lr"]))}
        for key in chosen.keys() - {*_MOVING, *cycled}:
            yield from _inside(f"optimizer.{number}.{key}", chosen[key], 0)


def _architecture(model: nn.Module) -> Named:
    stored, constants = model.state_dict().items(), defaultdict[str, list](list)
    shapes = (f"{name} {tuple(t.shape)} {t.dtype}" for name, t in stored if hasattr(t, "shape"))
    yield "architecture", f"{_name(model)} {digest(*map(_name, model.modules()), *shapes)[:12]}"
    for layer in model.modules():
        for key, value in vars(layer).items():
            if isinstance(value, float) or key in getattr(layer, "__constants__", ()):
                constants[f"architecture.{_name(layer)}.{key}"] += [value] * _is_plain(value)
    for key, values in constants.items():
        yield key, values if len(values) < 4 else digest(repr(values))[:12]
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    yield "frozen", frozen + [name for name, layer in model.named_modules() if not layer.training]


def run_settings(
    run: Run,
    feed: Feed,
    scheduler: Any,
    callbacks: Sequence[Callback],
    validation_threats: Mapping[str, Adversary],
    **others: Any,
) -> Settings:
    """The first weights are not among them, since each launch may draw new ones."""
    classifier, objective = feed.source.classifier, run.objective
    statistics = classifier.mean, classifier.std
    described = {k: v for callback in callbacks for k, v in callback.describe(run).items()}
    binding = {
        **dict(_architecture(classifier.module)),
        "normalisation": [None if t is None else t.tolist() for t in statistics],
        "data": feed.source.summary(),
        "validation": None if feed.held_out is None else feed.held_out.summary(),
        "validation_threats": {name: text_of(a) for name, a in validation_threats.items()},
        "objective": _text(objective) if isinstance(objective, Objective) else _name(objective),
        "epochs": run.epochs,
        "batch_size": feed.batch_size,
        "accumulate": feed.accumulate,
        "updates in an epoch": len(feed),
        **dict(sorted(_optimizer(run.optimizer))),
        **dict(_schedule("scheduler", scheduler)),
        "callbacks": {name: placeless(text) for name, text in described.items()},
        **{name: _name(value) for name, value in others.items()},
    }
    code = {"objective": objective, **others} | {f"callbacks.{_name(c)}": c for c in callbacks}
    own = dict(pair for name, value in code.items() for pair in _inside(name, value))
    own = {name: value for name, value in own.items() if name not in binding}
    return Settings(
        binding | {name: value for name, value in own.items() if _binds(value)},
        {name: value for name, value in own.items() if not _binds(value)},
    )
