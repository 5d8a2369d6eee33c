"""Reads a model's inner layers through hooks that exist only for the length of a call."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.checks import suggest


@dataclass(frozen=True)
class InputOf:
    name: str

    def __repr__(self) -> str:
        return f"input_of({self.name!r})"


Layer = str | InputOf | None
Taps = list[tuple[Layer, list[Any]]]


def input_of(name: str) -> InputOf:
    """Name a submodule's input as a ``layer=``. The last layer's input is the paper's features."""
    return InputOf(name)


def check_layer(layer: Any) -> None:
    if layer is not None and not isinstance(getattr(layer, "name", layer), str):
        raise TypeError(
            "layer must be None for the logits, a submodule's name for its output, or "
            f"input_of(name), but got {layer!r}."
        )


def _keep(seen: list[Any], value: Any) -> None:
    # A copy, because an in-place ReLU may overwrite the original.
    seen.append(value.clone() if isinstance(value, Tensor) else value)


def _keep_input(seen: list[Any], module: nn.Module, args: tuple) -> None:
    _keep(seen, args[0] if args else None)


def _keep_output(seen: list[Any], module: nn.Module, args: tuple, output: Any) -> None:
    _keep(seen, output)


def _find(model: nn.Module, name: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    if name not in modules:
        children = ", ".join(repr(child) for child, _ in model.named_children()) or "none"
        raise ValueError(
            f"The model has no submodule {name!r}.{suggest(name, modules)} "
            f"Its top-level submodules are: {children}."
        )
    return modules[name]


def uncompiled() -> AbstractContextManager:
    """Run compiled submodules as written: they would miss new hooks, and recompile for probes."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def tapped(model: nn.Module, layers: Sequence[Layer]) -> AbstractContextManager[Taps]:
    """Record these inner layers during forward passes; `collect` takes one pass's values."""
    return _tapped(model, layers) if layers else nullcontext([])


@contextmanager
def _tapped(model: nn.Module, layers: Sequence[Layer]) -> Iterator[Taps]:
    taps: Taps = []
    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            seen: list[Any] = []
            if isinstance(layer, InputOf):
                hooks, hook = (
                    _find(model, layer.name)._forward_pre_hooks,
                    partial(_keep_input, seen),
                )
            else:
                hooks, hook = _find(model, str(layer))._forward_hooks, partial(_keep_output, seen)
            # Registering would give the hook a new id each time, invalidating a captured graph.
            hooks[-1 - number] = hook
            stack.callback(hooks.pop, -1 - number)
            taps.append((layer, seen))
        yield taps


def collect(taps: Taps) -> list[Tensor]:
    values = []
    for layer, seen in taps:
        if len(seen) != 1:
            raise ValueError(
                f"Layer {layer!r} ran {len(seen)} times in one forward pass, so it has no single "
                "value. Name a submodule that runs exactly once."
            )
        if not isinstance(seen[0], Tensor):
            raise TypeError(f"Layer {layer!r} gives a {type(seen[0]).__name__}, not a tensor.")
        values.append(seen.pop())
    return values
