"""A report as one HTML page. The template escapes all text, and images are part of the file."""

import base64
import io
import math
from importlib import resources
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from fastrobust.evaluation.column import Gallery

if TYPE_CHECKING:
    from fastrobust.evaluation.report import Report

_TICKS = 5


def _picture(pixels: Tensor) -> str:
    """A data URL. All but colour images are shown as a mean, and flat inputs as a square."""
    if pixels.ndim != 3:
        side = math.ceil(math.sqrt(pixels.numel()))
        padded = torch.nn.functional.pad(pixels.flatten(), (0, side * side - pixels.numel()))
        pixels = padded.view(1, side, side)
    shown = pixels.movedim(0, -1) if len(pixels) == 3 else pixels.mean(0)
    file = io.BytesIO()
    Image.fromarray((shown.clamp(0, 1) * 255).round().byte().contiguous().numpy()).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _cards(gallery: Gallery) -> list[dict[str, Any]]:
    cards = []
    for row, clean, result, label, answer in zip(*gallery, strict=True):
        peak = max(float((result - clean).abs().max()), 1e-12)
        change = 0.5 + (result - clean) / (2 * peak)
        pictures = {"clean": clean, "perturbation": change, "result": result}
        facts = {"row": int(row), "label": int(label), "answer": int(answer), "peak": peak}
        cards.append(facts | {"pictures": {k: _picture(v) for k, v in pictures.items()}})
    return cards


def _chart(norm: str, curve: list[tuple[float, float]]) -> dict[str, Any]:
    """Radii as shares of the widest, and small l-infinity radii in grey levels."""
    widest = curve[-1][0]
    levels = norm == "Linf" and all(math.isclose(r * 255, round(r * 255)) for r, _ in curve)
    unit = 255 if levels and widest < 0.2 else 1
    stride = math.ceil(len(curve) / (2 * _TICKS))
    return {
        "title": f"{norm} radius" + " (/255)" * (unit > 1),
        "points": [(r / widest, share, f"{r * unit:.3g}") for r, share in curve],
        "stride": stride,
    }


def render_page(report: "Report") -> str:
    import jinja2  # Only a page needs it.

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        report=report,
        charts=[_chart(*item) for item in report.curves.items() if item[1][-1][0] > 0],
        galleries={n: _cards(c.gallery) for n, c in report.columns.items() if c.gallery},
    )
