"""Chooses, for each call, between an operation's PyTorch twin and its fast version."""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastrobust.checks import check_choice

_FAST_MODULES = {"cpu": "fastrobust.ops.cpu", "cuda": "fastrobust.kernels.launchers"}

# Process-wide, like torch.backends: autograd runs a GPU's backward pass on another thread.
_backend = "auto"
_failed: set[tuple[str, torch.device]] = set()
_recordable_twins: set[str] = set()


class FallbackError(RuntimeError):
    """The fast path was required by ``use_backend("fast")`` and cannot be taken."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select how searches run, for the whole process, inside a ``with`` block.

    Args:
        name: ``"auto"`` takes the fast path wherever it applies and pays for itself.
            ``"reference"`` runs plain PyTorch on the model as written. ``"fast"`` takes the fast
            path at any size, and raises `FallbackError` where it cannot.
    """
    global _backend
    check_choice("backend", name, ("auto", "fast", "reference"))
    before, _backend = _backend, name
    try:
        yield
    finally:
        _backend = before


def current_backend() -> str:
    return _backend


def fall_back(problem: str) -> None:
    if _backend == "fast":
        raise FallbackError(problem)
    warnings.warn(f"{problem} Using plain PyTorch, which is slower.", stacklevel=2)


@functools.cache
def _load(device_type: str) -> ModuleType | None:
    try:
        return importlib.import_module(_FAST_MODULES[device_type])
    except ImportError as error:
        fall_back(
            f"fastrobust's kernels for {device_type} are not available ({error}). They need a C++ "
            "compiler when the package is installed, and Triton on a GPU."
        )
        return None


def fast_module(device: torch.device) -> ModuleType | None:
    """The module that holds the fast operations for a device, if they are to be used."""
    if _backend == "reference":
        return None
    kind = device.type
    module = _load(kind) if kind in _FAST_MODULES else None
    if module is None and _backend == "fast":
        raise FallbackError(f"There are no fast kernels for {device.type} in this installation.")
    return module


def kernels_work(device: torch.device) -> bool:
    """Whether no operation on this device has fallen back to a twin that waits for it."""
    waits = any(where == device and name not in _recordable_twins for name, where in _failed)
    return fast_module(device) is not None and not waits


def _variant(value: Any) -> Hashable:
    """What an argument contributes to the choice of a compiled kernel: sizes only roughly."""
    if isinstance(value, Tensor):
        return value.dtype, *(size.bit_length() for size in value.shape)
    return getattr(value, "variant", value)


class Fused[**P, R]:
    """Decorates an operation's twin, so that a call goes to the fast function of the same name.

    The first argument gives the device. A fast function returns ``NotImplemented`` for inputs
    that it leaves to the twin, and a device may have none.
    Each GPU kernel is compared with the twin when it is first used.
    """

    def __init__(self, twin: Callable[P, R]) -> None:
        functools.update_wrapper(self, twin)
        self.twin, self.name = twin, twin.__name__
        self._checked: set[Hashable] = set()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        device: torch.device = args[0].device  # type: ignore[attr-defined]
        module = fast_module(device)
        result: Any = NotImplemented
        fast = getattr(module, self.name, None)
        if fast is not None and not (_failed and (self.name, device) in _failed):
            if args[0].is_cuda:  # type: ignore[attr-defined]
                with torch.cuda.device(device):
                    result = self._guarded(fast, device, args, kwargs)
            else:
                result = fast(*args, **kwargs)
        return self.twin(*args, **kwargs) if result is NotImplemented else result

    def disagrees(self, got: Tensor, want: Tensor) -> bool:
        if not want.is_floating_point():
            return not torch.equal(got, want)
        # In 16 bits the twin rounds before it adds the bias, which may cancel most of the value.
        # In 32, a convolution may multiply in TF32.
        tolerance, finite = 5e-2 if want.element_size() == 2 else 5e-3, want.isfinite()
        error, length = (t.where(finite, 0).norm(dtype=torch.float32) for t in (got - want, want))
        return not error <= tolerance * length

    def _guarded(self, fast: Callable, device: torch.device, args: Any, kwargs: Any) -> Any:
        key = (device, *map(_variant, args), *((k, _variant(v)) for k, v in kwargs.items()))
        if key in self._checked:
            return fast(*args, **kwargs)
        try:
            result = fast(*args, **kwargs)
            if result is not NotImplemented:
                both = result, self.twin(*args, **kwargs)
                if any(map(self.disagrees, *(r if isinstance(r, tuple) else [r] for r in both))):
                    raise ArithmeticError("its result differs from PyTorch's")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler and launcher raise many unrelated types.
            fall_back(f"fastrobust's {self.name} kernel failed on {device}: {error}.")
            _failed.add((self.name, device))
            return NotImplemented
        if result is not NotImplemented:
            self._checked.add(key)
        return result


class FusedSites[**P, R](Fused[P, R]):
    """An operation of csrc/sites.h. CUDA may lack it, so its twin must fit in a CUDA graph."""

    def __init__(self, twin: Callable[P, R]) -> None:
        super().__init__(twin)
        _recordable_twins.add(self.name)


class FusedStep[**P, R](FusedSites[P, R]):
    """A step that follows a sum's sign. Where the terms cancel, rounding decides which way."""

    def disagrees(self, got: Tensor, want: Tensor) -> bool:
        typical = want.nan_to_num(0, 0, 0).abs().sum() / want.count_nonzero().clamp(min=1)
        near = torch.isclose(got, want, rtol=1e-2, atol=1e-2 * float(typical), equal_nan=True)
        return bool((~near).sum() > 0.02 * near.numel())
