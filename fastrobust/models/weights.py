"""Weights on disk. They are written as safetensors, and reading them runs no code."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.files import writing

VERSION = 1
Weights = dict[str, Tensor]

_UNFINISHED = (
    "an unfinished run. Repeat its command to finish it. For weights along the way, train with "
    "checkpoint_every."
)
_OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_NESTS = "state_dict", "model_state_dict", "current_model", "model", "net"
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# From the papers' names to ours: REx's ResNet, then AT-VR's wide ResNet.
_RENAMES = [
    (r"\.(shortcut|convShortcut)\.(\d+\.)?", r".downsample.\2"),
    (r"^linear\.", "classifier."),
    (r"^block(\d)\.layer\.", r"layer\1."),
]
_PREACT_SHORTCUT = r"\.downsample\.0\.", ".downsample."


def savable(model: nn.Module) -> Weights:
    """The state dict, under the names that it has when no part is compiled."""
    stored = model.state_dict()
    if odd := [name for name, value in stored.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"safetensors holds only tensors, but the state dict has {odd[0]!r}.")
    return {_uncompiled(name): tensor for name, tensor in stored.items()}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def save(model: nn.Module, path: str | os.PathLike) -> None:
    """Write the bare network's state dict, with a `Classifier`'s mean and std as metadata."""
    import safetensors.torch  # Here, so that attacks run in an environment that has only torch.

    stored = savable((classifier := as_classifier(model)).module)
    weights = {name: t.to("cpu", copy=True).contiguous() for name, t in stored.items()}
    metadata = {"format": "pt", "fastrobust": str(VERSION)}
    for name, values in (("mean", classifier.mean), ("std", classifier.std)):
        metadata |= {} if values is None else {name: json.dumps(values.tolist())}
    with writing(path) as file:
        file.write(safetensors.torch.save(weights, metadata))


def _harmless() -> AbstractContextManager:
    """Checkpoints often hold NumPy's numbers and argparse's settings, which only store values."""
    makers: Any = np.float32().__reduce__()[0], np.empty(0).__reduce__()[0]
    named = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in makers for core in ("core", "_core")
    ]
    kinds = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    return torch.serialization.safe_globals([*named, *kinds, np.dtype, np.ndarray, Namespace])  # type: ignore[list-item]


def unreadable_classes(path: str) -> list[str]:
    with _harmless():
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def read_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain values."""
    old = False
    try:
        with path.open("rb") as file, _harmless():
            old = _OLD_FORMAT in file.peek(32)[:32]
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler raises many unrelated types on a damaged file.
        found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if found or old:
            cause = f"holds a pickled {found[1]}" if found else "is in the format before torch 1.6"
            raise ValueError(
                f"{path} {cause}, and loading that could run code. If you trust the file, load it "
                "with weights_only=False, and save only the dict of its tensors."
            ) from None
        raise ValueError(f"{path} is cut short, or is no checkpoint. Copy it again.") from error


def read(path: str | os.PathLike) -> tuple[Weights, dict[str, Any]]:
    """A file's tensors by name, and the normalisation that it stores."""
    import safetensors

    path = Path(path)
    inside = path / "model.safetensors"
    if (path / "checkpoint.pt").exists() and not inside.exists():
        raise ValueError(f"{path} is {_UNFINISHED}")
    path = inside if path.is_dir() else path
    with path.open("rb") as file:
        head = file.read(256)
    if head[8:9] == b"{" and head[7] == 0:
        try:
            with safetensors.safe_open(path, "pt") as file:
                names, metadata = file.keys(), file.metadata() or {}
                weights = {name: file.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
        if int(metadata.get("fastrobust", VERSION)) > VERSION:
            raise ValueError(f"{path} is from a later fastrobust. Upgrade fastrobust.")
        ours = {"fastrobust", "mean", "std"} <= set(metadata)
        return weights, {name: json.loads(metadata[name]) for name in ("mean", "std") if ours}
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ValueError(f"{path} is an HTML page, and no checkpoint. Download the file itself.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, and no checkpoint. Run git lfs pull.")
    stored = read_torch_file(path)
    if isinstance(stored, Mapping) and {"feed", "keeper"} <= stored.keys():
        raise ValueError(f"{path} only serves to resume {_UNFINISHED}")
    while isinstance(stored, Mapping) and (
        nest := next((key for key in _NESTS if isinstance(stored.get(key), Mapping)), None)
    ):
        stored = stored[nest]
    if not isinstance(stored, Mapping) or not all(isinstance(t, Tensor) for t in stored.values()):
        seen = f"the keys {list(stored)[:8]}" if isinstance(stored, Mapping) else type(stored)
        raise ValueError(
            f"{path} has {seen}, and no state dict by itself or under one of {_NESTS}."
        )
    return dict(stored), {}


def _in_papers(name: str) -> str:
    for pattern, ours in _RENAMES:
        name = re.sub(pattern, ours, name)
    return name


def _spellings(weights: Weights) -> list[Weights]:
    """The weights under each set of names that they may be meant by, the file's own first."""
    steps: list[Callable[[str], str]] = [
        lambda name: _WRAPPERS.sub("", name),
        lambda name: name.removeprefix("model."),
        _in_papers,
        lambda name: re.sub(*_PREACT_SHORTCUT, name),
    ]
    spellings = [weights]
    for step in steps:
        spellings.append({step(name): t for name, t in spellings[-1].items()})
    return spellings


def fitted(module: nn.Module, weights: Weights, path: Any) -> Weights:
    stored = module.state_dict()
    own = {_uncompiled(name): value for name, value in stored.items()}
    optional = {name for name in own if name.endswith("num_batches_tracked")}
    best = max(_spellings(weights), key=lambda named: len(named.keys() & own.keys()))
    faults = {
        "it lacks": sorted(own.keys() - best.keys() - optional),
        "the model has no": sorted(best.keys() - own.keys()),
        "it has other shapes for": [
            f"{name} {tuple(t.shape)}, not {tuple(own[name].shape)}"
            for name, t in best.items()
            if name in own and t.shape != own[name].shape
        ],
    }
    found = [
        f"{fault} {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise ValueError(
            f"{path} does not fit {type(module).__name__}: {'; '.join(found)}. Check the "
            "architecture and the number of classes."
        )
    return {name: best.get(_uncompiled(name), value) for name, value in stored.items()}


def _same(first: Any, second: Any) -> bool:
    return torch.allclose(torch.tensor(first), torch.as_tensor(second).flatten().cpu().float())


def load_weights(model: nn.Module, path: str | os.PathLike) -> nn.Module:
    """Fill a model from a file. Return it, in a `Classifier` if the file stores a normalisation."""
    weights, statistics = read(path)
    declared = isinstance(model, Classifier) and model.mean is not None
    if {"mean", "std"} <= weights.keys() and any(name.startswith("model.") for name in weights):
        statistics = {
            name: weights.pop(name).tolist() for name in ("mean", "std")
        }  # A Classifier's.
    if declared and not all(_same(v, getattr(model, k)) for k, v in statistics.items()):
        raise ValueError(
            f"{path} was trained with {statistics}, but another normalisation is declared. Leave "
            "it out, and the file's is used."
        )
    inner = model.module if isinstance(model, Classifier) else model
    inner.load_state_dict(fitted(inner, weights, path))
    if declared or not statistics:
        return model
    logits = model.logits if isinstance(model, Classifier) else None
    return Classifier(inner, **statistics, data="pixels", logits=logits)
