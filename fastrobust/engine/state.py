"""Temporary changes to a model's or PyTorch's state, each undone on exit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastrobust.checks import check_choice, check_count


@contextmanager
def mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the whole model in one mode, then give each submodule its own back."""
    before = [(module, module.training) for module in model.modules()]
    if all(was == training for _, was in before):
        yield
        return
    try:
        model.train(training)
        yield
    finally:
        model.train(before[0][1])  # An overridden train() may do more than set the flag.
        for module, was in before:
            if module.training != was:
                module.training = was


@contextmanager
def constant(model: nn.Module) -> Iterator[None]:
    """No weight takes a gradient."""
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in learning:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in learning:
            weight.requires_grad_(True)


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    held = [
        (m, name, t) for m in model.modules() for name, t in m._buffers.items() if t is not None
    ]
    saved = [buffer.clone() for _, _, buffer in held]
    try:
        yield
    finally:
        for (module, name, buffer), values in zip(held, saved, strict=True):
            module._buffers[name] = buffer
            if buffer.shape != values.shape:
                buffer.data = values
            elif not torch.equal(buffer, values):
                buffer.data.copy_(values)


@contextmanager
def differentiable() -> Iterator[None]:
    """Allow gradients in any mode of the caller's, and keep casts out of autocast's cache."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _restore_precision(setting: Any, value: str) -> None:
    setting.fp32_precision = "none"  # A value that was inherited should be inherited again.
    if setting.fp32_precision != value:
        setting.fp32_precision = value


@contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Full float32: no autocast, and no TF32, whose error flips labels near the boundary."""
    backends: Any = torch.backends
    settings = [backends.mkldnn.conv, backends.mkldnn.matmul]
    if device.type == "cuda":
        settings = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for setting in settings:
            if setting.fp32_precision not in ("none", "ieee"):
                stack.callback(_restore_precision, setting, setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def generators(device: torch.device) -> list[torch.Tensor]:
    """The states of the global generators that a model on this device draws from."""
    gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *gpu]


def _forked(device: torch.device) -> AbstractContextManager:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def reseed(seed: int, device: torch.device) -> None:
    """Only inside `seeded`, which gives the caller's generators back."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that a model on this device draws from, for this block only."""
    with _forked(device):
        reseed(seed, device)
        yield


@contextmanager
def rehearsal(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Passes that leave no trace, so that making them again gives the same dropout and buffers."""
    with _forked(device), buffers_restored(model):
        yield


def resolve_seed(seed: int | None, generator: torch.Generator | None = None) -> int:
    """The given seed, or else one from the global generator, so that torch.manual_seed governs."""
    if seed is None:
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return check_count("seed", seed, least=0) % 2**63


def has_amx() -> bool:
    """Whether this CPU has Intel's matrix units, and the system lets this process use them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def resolve_precision(precision: str, device: torch.device, training: bool = False) -> str:
    """``"auto"`` is bf16 on a GPU that has it and for training on AMX, and fp32 elsewhere.

    Vector instructions for bf16 double the rate of products, and Winograd in fp32 saves more.
    """
    check_choice("precision", precision, ("auto", "fp32", "bf16"))
    if precision != "auto":
        return precision
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    has_bf16 |= training and device.type == "cpu" and has_amx()
    return "bf16" if has_bf16 else "fp32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def arithmetic(device: torch.device) -> tuple:
    """The global settings that decide which kernels a GPU pass launches."""
    backends: Any = torch.backends
    tf32 = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    deterministic = backends.cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return autocast_dtype(device), *tf32, *deterministic
