"""Turns what users hand in into checked float32 pixels and labels on the model's device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.engine.survey import survey

# How far outside [0, 1] the rounding of a resize, or of undoing a normalisation, may land.
_SLACK = 1e-5


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def check_pixels(pixels: Tensor, cause: str = "", slack: float = _SLACK) -> None:
    low, high = torch.stack(pixels.aminmax()).tolist()
    if not np.isfinite([low, high]).all():
        raise ValueError(
            "The images contain NaN or infinity. Check the preprocessing for a division by zero."
        )
    if low < -slack or high > 1 + slack:
        cause = cause or (
            ". If they are bytes, divide by 255."
            if low >= 0 and high > 16
            else ". If they are normalised, say so with "
            "Classifier(model, mean=..., std=..., data='normalized'), or use the pixels."
        )
        raise ValueError(
            f"Images must lie in [0, 1], but these span [{low:.3g}, {high:.3g}]{cause}"
        )


def check_images(classifier: Classifier, x: Tensor) -> None:
    """Refuse anything but a batch of images that is valid in the space the classifier declares."""
    if x.ndim < 2 or x.numel() == 0:
        raise ValueError(
            f"Expected a batch with at least one image, but got shape {tuple(x.shape)}. "
            "Check the data set, and any filter or slice applied to it."
        )
    if x.dtype != torch.uint8 and not x.is_floating_point():
        raise TypeError(f"Images must be floats in [0, 1] or uint8 bytes, but these are {x.dtype}.")
    if classifier.data == "pixels":
        if x.dtype != torch.uint8:
            check_pixels(x)
    elif x.dtype == torch.uint8:
        raise TypeError(
            "The images are uint8 bytes, which cannot be normalised. Use data='pixels'."
        )
    else:
        # Each channel's extremes are enough, and spare a copy of a whole data set.
        axes = (0, *range(2, x.ndim))
        extremes = torch.cat([x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)]).float()
        cause = " once mean and std are undone. Check that they are the loader's own."
        check_pixels(
            classifier.to_pixels(extremes), cause, max(_SLACK, 2 * torch.finfo(x.dtype).eps)
        )


def to_pixels(classifier: Classifier, x: Tensor) -> Tensor:
    """Checked images as new, contiguous float32 pixels on the model's device."""
    x = x.to(classifier.device or x.device, non_blocking=x.device.type == "cpu")
    with torch.inference_mode(False):
        pixels = x / 255 if x.dtype == torch.uint8 else classifier.to_pixels(x.float()).clamp(0, 1)
        return pixels.float().contiguous()


def class_count(classifier: Classifier, pixels: Tensor) -> int:
    shape = survey(classifier, pixels).output
    if len(shape) != 1 or shape[0] < 2:
        raise ValueError(
            f"The model gives shape {tuple(shape)} for each image, but a classifier needs a logit "
            "per class. For a single binary logit z, return torch.cat([-z, z], 1) / 2."
        )
    return shape[0]


def check_labels(y: Tensor, samples: int, classes: int, name: str = "labels") -> Tensor:
    """Return class indices (N,) in int64, or class probabilities (N, K) in float32."""
    if y.ndim == 0 or len(y) != samples:
        raise ValueError(
            f"There are {samples} images but the {name} have shape {tuple(y.shape)}. "
            "Give one for each image."
        )
    if y.shape == (samples, classes):
        y = y.float()
        if not ((y >= 0).all() & ((y.sum(1) - 1).abs() < 1e-2).all()):
            raise ValueError(f"Soft {name} must be probabilities: not negative, with a sum of 1.")
        return y
    if y.shape[1:] not in ((), (1,)) or (y.is_floating_point() and (y != y.round()).any()):
        raise ValueError(
            f"The {name} must be class indices ({samples},) or probabilities ({samples}, "
            f"{classes}), but they are {y.dtype} of shape {tuple(y.shape)}."
        )
    y = y.long().reshape(samples)
    low, high = torch.stack(y.aminmax()).tolist()
    if low < 0 or high >= classes:
        raise ValueError(
            f"The {name} span [{low}, {high}], but the model has {classes} classes, numbered from "
            "0. Check that they start at 0 and that the model's last layer fits the data set."
        )
    return y


@torch.inference_mode(False)
def hard(labels: Tensor) -> Tensor:
    return labels.argmax(1) if labels.ndim == 2 else labels


@dataclass(frozen=True)
class Batch:
    """A model and images that have passed their checks."""

    classifier: Classifier
    pixels: Tensor
    original: Tensor

    @classmethod
    def of(cls, model: nn.Module, x: Any) -> "Batch":
        classifier, x = as_classifier(model), as_tensor(x)
        check_images(classifier, x)
        return cls(classifier, to_pixels(classifier, x), x)

    def labels(self, y: Any, name: str = "labels") -> Tensor:
        classes = class_count(self.classifier, self.pixels)
        with torch.inference_mode(False):
            y = check_labels(as_tensor(y), len(self.pixels), classes, name)
            return y.to(self.pixels.device, copy=True)

    def restore(self, pixels: Tensor) -> Tensor:
        """Results in the space and on the device of the input, in at least float32.

        Rounding them to half precision would take them out of the threat set.
        """
        x = self.original
        dtype = torch.promote_types(x.dtype, torch.float32)
        return self.classifier.from_pixels(pixels).to(x.device, dtype)
