"""What makes two training runs the same one, for resuming and among processes."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastrobust.attacks.configured import Adversary, threats_of
from fastrobust.engine.classifier import Classifier
from fastrobust.evaluation.request import placeless, text_of
from fastrobust.files import digest
from fastrobust.objectives.base import Objective
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.feed import Feed

_GEOMETRY = "kernel_size", "stride", "padding", "dilation", "groups", "p", "momentum"


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_plain(value)}


def _function(function: Any) -> Any:
    """A name, with the numbers that it was given. Its code may be edited, as a script's may."""
    if _is_plain(function):
        return function
    if isinstance(function, partial):
        given = dict(enumerate(function.args)) | function.keywords
        return f"{_function(function.func)} {_plain(given)}"  # type: ignore[arg-type]
    if inspect.isfunction(function):
        numbers = _plain(inspect.getclosurevars(function).nonlocals)
        constants = [c for c in function.__code__.co_consts if isinstance(c, float)]
        return f"{function.__name__} {numbers or ''} {constants or ''}".strip()
    return placeless(getattr(function, "__name__", repr(function)))


def _objective(objective: Any) -> Any:
    if not isinstance(objective, Objective):
        return _function(objective)
    attacks = [attack for _, term in objective.terms for attack in term.attacks]
    threats = dict.fromkeys(text_of(threat) for attack in attacks for threat in threats_of(attack))
    return [placeless(repr(objective)), *dict.fromkeys(map(text_of, attacks)), *threats]


def _chosen(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments that are not its defaults, which a later PyTorch may add to."""
    parameters = inspect.signature(kind).parameters
    given = {name: values.get(name, p.default) for name, p in parameters.items()}
    given = {k: sorted(v) if isinstance(v, Mapping) else v for k, v in given.items()}
    return {
        k: v for k, v in _plain(given).items() if v != parameters[k].default and k != "last_epoch"
    }


def _scheduler(scheduler: Any) -> Any:
    inner = [*map(_scheduler, getattr(scheduler, "_schedulers", ()))]
    inner += map(_function, getattr(scheduler, "lr_lambdas", ()))
    return [type(scheduler).__name__, _chosen(type(scheduler), vars(scheduler)), *inner]


def _architecture(classifier: Classifier) -> str:
    module = classifier.module
    layers = (
        f"{type(m).__name__} {_plain({k: vars(m).get(k) for k in _GEOMETRY})}"
        for m in module.modules()
    )
    shapes = (
        f"{k} {tuple(getattr(t, 'shape', ()))} {getattr(t, 'dtype', '')}"
        for k, t in module.state_dict().items()
    )
    return f"{type(module).__name__} {digest(*layers, *shapes)[:12]}"


def run_settings(
    run: Run,
    feed: Feed,
    scheduler: Any,
    callbacks: Sequence[Callback],
    validation_threats: Mapping[str, Adversary],
    **others: Any,
) -> dict[str, Any]:
    """Plain values. The first weights are not among them: each launch may draw new ones."""
    classifier, optimizer = feed.source.classifier, run.optimizer
    groups = [
        [
            float(group.get("initial_lr", group["lr"])),
            group.get("weight_decay"),
            len(group["params"]),
        ]
        for group in optimizer.param_groups
    ]
    frozen = [name for name, p in classifier.module.named_parameters() if not p.requires_grad]
    described = {k: v for callback in callbacks for k, v in callback.describe(run).items()}
    return {
        "architecture": _architecture(classifier),
        "normalisation": [
            None if t is None else t.tolist() for t in (classifier.mean, classifier.std)
        ],
        "frozen weights": frozen,
        "data": feed.source.summary(),
        "validation": None if feed.held_out is None else feed.held_out.summary(),
        "validation_threats": {name: text_of(a) for name, a in validation_threats.items()},
        "objective": _objective(run.objective),
        "epochs": run.epochs,
        "batch_size": feed.batch_size,
        "accumulate": feed.accumulate,
        "optimizer": [
            type(optimizer).__name__,
            _chosen(type(optimizer), optimizer.defaults),
            *groups,
        ],
        "scheduler": scheduler if _is_plain(scheduler) else _scheduler(scheduler),
        "callbacks": {name: placeless(text) for name, text in described.items()},
        **{name: _function(value) for name, value in others.items()},
    }
