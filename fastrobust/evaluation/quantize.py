"""A report's examples as 8-bit images, which are checked afresh."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust import threats
from fastrobust.checks import check_choice
from fastrobust.data.sources import Source
from fastrobust.engine.classifier import as_classifier
from fastrobust.evaluation import protocol
from fastrobust.evaluation.judge import Judge
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.sitting import evaluating


class Quantized(NamedTuple):
    """Images in uint8, and for each whether it is misclassified and within the threat."""

    images: Tensor
    adversarial: Tensor


def quantize(model: nn.Module, data: Any, report: Report, name: str) -> Quantized:
    """Round the examples under `name` to bytes, as an image file would hold them.

    Each is rounded to the nearest level if that stays in its ball, and else towards the clean
    image. Rounding undoes some breaks, so the radius and the verdict are both checked again.

    Args:
        data: That of the evaluation. Samples beyond the report's are ignored.
    """
    check_choice("The name of a column with examples", name, report.examples)
    if not (ball := report.columns[name].ball):
        raise ValueError(f"{name!r} is no single lp ball, so a rounded image cannot be checked.")
    threat, classifier = getattr(threats, ball[0])(ball[1]), as_classifier(model)
    source = Source.of(classifier, data).subset(slice(len(report.correct)))
    judge = Judge(source, report.protocol["batch_size"], "fp32", report.protocol["seed"])
    parts = []
    with evaluating(judge):
        now = protocol.describe(judge, judge.clean(), examples=True)
        if other := [
            key for key in ("weights", "data", "space") if now[key] != report.protocol[key]
        ]:
            raise ValueError(f"The report was made with other {' and '.join(other)} than these.")
        for rows, x, y in judge.batches(torch.ones_like(report.correct)):
            levels = 255 * classifier.to_pixels(report.examples[name][rows].to(x.device)).clamp(
                0, 1
            )
            rounded, centre = levels.round(), (255 * x).round()
            outside = ~threat.check(rounded / 255, x)
            rounded[outside] = (centre + (levels - centre).mul(1 + 1e-5).trunc())[outside].clamp(
                0, 255
            )
            counts = judge.verdict(rounded / 255, y, int(rows[0]))[0] & threat.check(
                rounded / 255, x
            )
            parts.append((rounded.byte().cpu(), counts.cpu()))
    return Quantized(*map(torch.cat, zip(*parts, strict=True)))
