"""What an evaluation ran on, and whether a stored one may be continued."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrobust.engine.classifier import Classifier
from fastrobust.evaluation.judge import Clean, Judge
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.storage import digest
from fastrobust.ops.backend import current_backend

_WITNESSES = 16
_BINDING = {
    "weights": "other weights or another normalisation",
    "data": "other images or labels, or another limit",
    "seed": "another seed",
    "precision": "another precision",
    "examples": "another setting of examples=",
}


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _weights(classifier: Classifier) -> str:
    stored = [*classifier.module.state_dict().values(), classifier.mean, classifier.std]
    return digest(
        *(t.dequantize() if t.is_quantized else t for t in stored if isinstance(t, Tensor))
    )


def describe(judge: Judge, clean: Clean, examples: bool) -> dict[str, Any]:
    classifier = judge.classifier
    device = classifier.device or torch.device("cpu")
    return {
        "model": type(classifier.module).__name__,
        "weights": _weights(classifier),
        "data": clean.digest,
        "samples": len(clean.correct),
        "shape": list(clean.shape),
        "classes": clean.facts.output[0],
        "space": classifier.data,
        "seed": judge.seed,
        "precision": judge.precision,
        "examples": examples,
        "batch_size": judge.batch_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "backend": current_backend(),
        **{package: _version(package) for package in ("fastrobust", "torch", "pyautoattack")},
        # The same weights can serve another architecture.
        "response": clean.gaps[:_WITNESSES, 0].nan_to_num(0, 0, 0).tolist(),
    }


def check_same(stored: Report, protocol: dict[str, Any], clean: Clean, out: Path) -> None:
    causes = [cause for key, cause in _BINDING.items() if stored.protocol.get(key) != protocol[key]]
    if not causes and clean.facts.independent and not clean.facts.random:
        then, now = (torch.tensor(p["response"]) for p in (stored.protocol, protocol))
        if (then - now).abs().max() > 0.02 * then.abs().max():
            causes.append("a model that gave other outputs")
    if causes:
        raise ValueError(
            f"{out} holds an evaluation with {' and '.join(causes)}, so this one cannot continue "
            "it. It is unchanged. Choose another folder for out=."
        )
