"""Train image classifiers to withstand attacks they never saw, and measure whether they do."""

from fastrobust import models, ops
from fastrobust.attacks.pgd import PGD, pgd
from fastrobust.attacks.variation import variation_pair
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.explain import explain
from fastrobust.engine.taps import input_of
from fastrobust.evaluation.evaluate import evaluate
from fastrobust.evaluation.report import Report
from fastrobust.objectives.atvr import AT, ATVR, Variation
from fastrobust.objectives.base import Objective
from fastrobust.ops.backend import FallbackError, use_backend
from fastrobust.threats import L1, L2, Linf, Noise, Threat
from fastrobust.training.atvr import train_atvr
from fastrobust.training.callbacks import Callback, Warmup
from fastrobust.training.loop import train

__all__ = [
    "AT",
    "ATVR",
    "L1",
    "L2",
    "PGD",
    "Callback",
    "Classifier",
    "FallbackError",
    "Linf",
    "Noise",
    "Objective",
    "Report",
    "Threat",
    "Variation",
    "Warmup",
    "evaluate",
    "explain",
    "input_of",
    "models",
    "ops",
    "pgd",
    "train",
    "train_atvr",
    "use_backend",
    "variation_pair",
]
