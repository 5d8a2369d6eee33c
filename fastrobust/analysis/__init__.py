"""The papers' diagnostics. Each gives a `Result`, which prints, stores itself and draws."""

from fastrobust.analysis.corruptions import corruptions
from fastrobust.analysis.discriminator import discriminate
from fastrobust.analysis.gaussian import gaussian
from fastrobust.analysis.hausdorff import hausdorff
from fastrobust.analysis.linear import linear_bounds
from fastrobust.analysis.losses import LossPrediction, loss_gap, predict_loss
from fastrobust.analysis.result import Result
from fastrobust.analysis.runs import curves, sweep
from fastrobust.analysis.transfer import transfer
from fastrobust.analysis.variation import expansion, randomized, variation

__all__ = [
    "LossPrediction",
    "Result",
    "corruptions",
    "curves",
    "discriminate",
    "expansion",
    "gaussian",
    "hausdorff",
    "linear_bounds",
    "loss_gap",
    "predict_loss",
    "randomized",
    "sweep",
    "transfer",
    "variation",
]
