"""What an evaluation ran on, and whether a stored one may be continued."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.survey import probe_images
from fastrobust.evaluation.judge import Clean, Judge, logits_of
from fastrobust.files import digest
from fastrobust.ops.backend import current_backend

_WITNESSES, _TOLERANCE, _MASKED = 8, 2e-4, -1e4
_BINDING = {
    "weights": "other weights or another normalisation",
    "data": "other images or labels, or another limit",
    "random": "a model that was more or less random",
    "seed": "another seed",
    "precision": "another precision",
    "examples": "another setting of examples=",
}


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def weights_digest(classifier: Classifier) -> str:
    stored = [*classifier.module.state_dict().values(), classifier.mean, classifier.std]
    return digest(
        *(t.dequantize() if t.is_quantized else t for t in stored if isinstance(t, Tensor))
    )


def _response(judge: Judge, clean: Clean) -> list[float]:
    """Some logits for fixed noise. The same weights may serve another architecture or defence."""
    like = torch.empty(0, *clean.shape, device=judge.classifier.device or "cpu")
    with state.seeded(0, like.device):
        logits = logits_of(judge.classifier, probe_images(like, _WITNESSES))[:, :_WITNESSES]
    return logits.nan_to_num(0, 0, 0).where(logits > _MASKED, 0).flatten().tolist()


def describe(judge: Judge, clean: Clean, examples: bool) -> dict[str, Any]:
    classifier = judge.classifier
    device = classifier.device or torch.device("cpu")
    return {
        "model": type(classifier.module).__name__,
        "weights": weights_digest(classifier),
        "data": clean.digest,
        "samples": len(clean.correct),
        "shape": list(clean.shape),
        "classes": clean.facts.output[0],
        "random": clean.facts.random,
        "space": classifier.data,
        "seed": judge.seed,
        "precision": judge.precision,
        "examples": examples,
        "batch_size": judge.batch_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "backend": current_backend(),
        **{package: version(package) for package in ("fastrobust", "torch", "pyautoattack")},
        "response": _response(judge, clean),
    }


def check_same(stored: dict[str, Any], protocol: dict[str, Any], out: Path) -> None:
    causes = [cause for key, cause in _BINDING.items() if stored.get(key) != protocol[key]]
    if not causes:
        then, now = (torch.tensor(p["response"]) for p in (stored, protocol))
        if then.shape != now.shape or (then - now).abs().max() > _TOLERANCE * then.abs().max():
            causes.append("a model that gave other outputs")
    if causes:
        raise ValueError(
            f"{out} holds an evaluation with {' and '.join(causes)}, so this one cannot continue "
            "it. It is unchanged. Move that folder away, or choose another for out=."
        )
