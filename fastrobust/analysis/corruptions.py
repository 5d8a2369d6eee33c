"""Accuracy on the files of CIFAR-10-C or CIFAR-100-C (Hendrycks and Dietterich, 2019)."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from fastrobust.analysis.result import Result, Row, bars
from fastrobust.analysis.study import observed, read
from fastrobust.attacks.goals import misclassified
from fastrobust.checks import check_choice, check_count
from fastrobust.engine import inputs
from fastrobust.engine.classifier import as_classifier

SEVERITIES = 5
STANDARD = (
    *("brightness", "contrast", "defocus_blur", "elastic_transform", "fog", "frost"),
    *("gaussian_noise", "glass_blur", "impulse_noise", "jpeg_compression", "motion_blur"),
    *("pixelate", "shot_noise", "snow", "zoom_blur"),
)


@dataclass(frozen=True, repr=False)
class Corruptions(Result):
    """`accuracy` has, by corruption, a fraction for each severity from 1 to 5."""

    accuracy: dict[str, list[float]]

    @property
    def mean(self) -> float:
        """Over all that were measured. The REx paper takes all 19."""
        return fmean(map(fmean, self.accuracy.values()))

    @property
    def standard_mean(self) -> float | None:
        """Over the benchmark's 15, if they were all measured."""
        whole = set(STANDARD) <= set(self.accuracy)
        return fmean(fmean(self.accuracy[name]) for name in STANDARD) if whole else None

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        rows = dict(self.accuracy)
        groups = {f"mean of {len(rows)}": list(rows)}
        groups |= {} if self.standard_mean is None else {"standard 15": list(STANDARD)}
        for group, names in groups.items():
            rows[group] = [fmean(self.accuracy[n][s] for n in names) for s in range(SEVERITIES)]
        header = "corruption", *map(str, range(1, SEVERITIES + 1)), "mean"
        return header, [(name, *values, fmean(values)) for name, values in rows.items()]

    def _inches(self) -> tuple[float, float]:
        return 7, 2 + 0.45 * len(self.accuracy)

    def draw(self, figure: Any) -> None:
        series = {
            f"severity {s + 1}": [v[s] for v in self.accuracy.values()] for s in range(SEVERITIES)
        }
        bars(axes := figure.subplots(), list(self.accuracy), series)
        axes.set(xlabel="Accuracy", xlim=(0, 1))


def _array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is cut short, or is no NumPy array: {error}") from None


def _images(path: Path, count: int) -> np.ndarray:
    images = _array(path)
    if images.dtype != np.uint8 or images.ndim != 4 or len(images) != count:
        raise ValueError(
            f"{path} must hold uint8 images ({count}, height, width, channels), one for each "
            f"label, but holds {images.dtype} {images.shape}."
        )
    return images


def corruptions(
    model: nn.Module,
    folder: str | os.PathLike,
    *,
    names: Sequence[str] | None = None,
    limit: int | None = None,
    batch_size: int = 256,
) -> Corruptions:
    """Accuracy for each corruption and severity, under the model's own normalisation.

    Args:
        folder: Holds ``labels.npy``, and a file for each corruption with its five severities.
        names: The corruptions to measure, by default all that are there.
        limit: Use only this many images of each severity, from its start.
    """
    classifier, folder = as_classifier(model).local(), Path(folder).expanduser()
    files = {p.stem: p for p in sorted(folder.glob("[!.]*.npy")) if p.stem != "labels"}
    if not files or not (folder / "labels.npy").exists():
        raise FileNotFoundError(
            f"{folder} must hold labels.npy and files such as fog.npy. Unpack CIFAR-10-C.tar from "
            "https://zenodo.org/records/2535967, and name the folder that it makes."
        )
    for name in (names := [names] if isinstance(names, str) else list(names or files)):
        check_choice("A corruption", name, files)
    labels = inputs.as_tensor(_array(folder / "labels.npy"))
    each, rest = divmod(labels.numel(), SEVERITIES)
    if rest or not each:
        raise ValueError(f"{labels.numel()} labels do not divide into {SEVERITIES} severities.")
    stored = {name: _images(files[name], len(labels)) for name in names}
    count = each if limit is None else min(check_count("limit", limit), each)

    def accuracy(images: np.ndarray, first: int) -> float:
        right = 0
        for rows in torch.arange(first, first + count).split(check_count("batch_size", batch_size)):
            x = inputs.to_pixels(classifier, inputs.as_tensor(images[rows.numpy()]).movedim(3, 1))
            y = inputs.check_labels(labels[rows], len(x), inputs.class_count(classifier, x))
            right += int((~misclassified(read(classifier, x), y.to(x.device))).sum())
        return right / count

    with observed(classifier, 0):
        firsts = range(0, len(labels), each)
        return Corruptions({n: [accuracy(x, first) for first in firsts] for n, x in stored.items()})
