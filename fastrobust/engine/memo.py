"""Remembers things about a model for as long as it lives and keeps its structure."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as globally
from torch.utils.weak import WeakIdKeyDictionary

from fastrobust.engine.classifier import Classifier

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_ENTRIES = 16
_memos = WeakIdKeyDictionary()


def recall[T](cache: OrderedDict, key: Hashable, make: Callable[[], T], limit: int) -> T:
    """Look up or make an entry, keeping the `limit` most recently used."""
    if key not in cache:
        cache[key] = make()
    cache.move_to_end(key)
    while len(cache) > limit:
        cache.popitem(last=False)
    return cache[key]


def _hooks(modules: list[nn.Module], kinds: tuple[str, ...]) -> tuple[int, ...]:
    own = [key for module in modules for kind in kinds for key in getattr(module, kind)]
    return (*own, *(key for kind in kinds for key in getattr(globally, f"_global{kind}")))


def has_backward_hooks(model: nn.Module) -> bool:
    return bool(_hooks(list(model.modules()), _BACKWARD_HOOKS))


def _methods(modules: list[nn.Module]) -> tuple:
    kinds = dict.fromkeys(
        base for kind in dict.fromkeys(map(type, modules)) for base in kind.__mro__
    )
    members = (m for kind in kinds if kind not in (nn.Module, object) for m in vars(kind).values())
    return tuple(getattr(m, "__func__", m).__code__ for m in members if _is_function(m))


def _is_function(member: Any) -> bool:
    return isinstance(getattr(member, "__func__", member), FunctionType)


def forget(classifier: Classifier, subject: str) -> None:
    """Drop what is remembered under the topics that begin with `subject`."""
    cache = _memos.get(classifier.module, {})
    for key in [key for key in cache if key[0][0] == subject]:
        del cache[key]


def remember[T](classifier: Classifier, x: Tensor, topic: tuple, make: Callable[[], T]) -> T:
    """The value of `make` for this model, image shape and topic. It must not hold the model.

    Hooks and methods are part of the key, because Dynamo's guards miss a hook that is added, and
    a method that is replaced on its class, after a capture.
    """
    modules = list(classifier.module.modules())
    weights = (p for module in modules for p in module._parameters.values() if p is not None)
    selector: Any = classifier.logits
    key: Any = (
        topic,
        x.shape[1:],
        x.device,
        getattr(selector, "__code__", type(selector)) if callable(selector) else selector,
        tuple(map(id, modules)),
        tuple((p.shape, p.dtype) for p in weights),
        _hooks(modules, _FORWARD_HOOKS + _BACKWARD_HOOKS),
        _methods(modules),
    )
    return recall(_memos.setdefault(modules[0], OrderedDict()), key, make, _ENTRIES)
