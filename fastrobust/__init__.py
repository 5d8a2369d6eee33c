"""Train image classifiers to withstand attacks they never saw, and measure whether they do."""

from fastrobust import analysis, data, models, ops, presets, testing
from fastrobust.attacks.apgd import APGD, apgd
from fastrobust.attacks.autoattack import AutoAttack
from fastrobust.attacks.carlini_wagner import CW2, carlini_wagner
from fastrobust.attacks.deepfool import DeepFool, deepfool
from fastrobust.attacks.foreign import Attack
from fastrobust.attacks.msd import MSDAttack, msd
from fastrobust.attacks.perceptual import LPA, PPGD, FastLPA
from fastrobust.attacks.pgd import PGD, multi_pgd, pgd
from fastrobust.attacks.variation import variation_pair
from fastrobust.engine.accelerated import accelerate
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.explain import explain
from fastrobust.engine.taps import input_of
from fastrobust.evaluation.combine import combine, compare
from fastrobust.evaluation.evaluate import evaluate
from fastrobust.evaluation.quantize import quantize
from fastrobust.evaluation.report import Report
from fastrobust.objectives.base import Objective
from fastrobust.objectives.domains import Avg, Max, REx
from fastrobust.objectives.extremes import EAT, RAMP
from fastrobust.objectives.single import AT, MSD, TRADES, Clean
from fastrobust.objectives.variation import ATVR, PATVR, TRADESVR, Variation
from fastrobust.ops.backend import FallbackError, use_backend
from fastrobust.threats import (
    JPEG,
    L1,
    L2,
    LPIPS,
    Elastic,
    Linf,
    Noise,
    ReColor,
    StAdv,
    Threat,
    Wasserstein,
)
from fastrobust.training.atvr import train_atvr
from fastrobust.training.callbacks import Callback, Warmup
from fastrobust.training.loop import train
from fastrobust.training.optimizers import Milestones
from fastrobust.training.pretraining import Pretraining
from fastrobust.training.projection import GradientProjection
from fastrobust.training.rex import RExSchedule, train_rex
from fastrobust.training.tensorboard import TensorBoard

__all__ = [
    "APGD",
    "AT",
    "ATVR",
    "CW2",
    "EAT",
    "JPEG",
    "L1",
    "L2",
    "LPA",
    "LPIPS",
    "MSD",
    "PATVR",
    "PGD",
    "PPGD",
    "RAMP",
    "TRADES",
    "TRADESVR",
    "Attack",
    "AutoAttack",
    "Avg",
    "Callback",
    "Classifier",
    "Clean",
    "DeepFool",
    "Elastic",
    "FallbackError",
    "FastLPA",
    "GradientProjection",
    "Linf",
    "MSDAttack",
    "Max",
    "Milestones",
    "Noise",
    "Objective",
    "Pretraining",
    "REx",
    "RExSchedule",
    "ReColor",
    "Report",
    "StAdv",
    "TensorBoard",
    "Threat",
    "Variation",
    "Warmup",
    "Wasserstein",
    "accelerate",
    "analysis",
    "apgd",
    "carlini_wagner",
    "combine",
    "compare",
    "data",
    "deepfool",
    "evaluate",
    "explain",
    "input_of",
    "models",
    "msd",
    "multi_pgd",
    "ops",
    "pgd",
    "presets",
    "quantize",
    "testing",
    "train",
    "train_atvr",
    "train_rex",
    "use_backend",
    "variation_pair",
]
