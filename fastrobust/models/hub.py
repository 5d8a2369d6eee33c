"""Other people's pretrained classifiers, with their publishers' own preprocessing."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from PIL.Image import Image
from torch import Tensor

from fastrobust.engine.classifier import Classifier


class Published(NamedTuple):
    """A model in eval mode with its normalisation declared, and from a photo to [0, 1] pixels."""

    model: Classifier
    transform: Callable[[Image], Tensor]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"This model needs {name}. Run pip install {name}.") from None


def timm_has(name: str) -> bool:
    return bool(importlib.util.find_spec("timm")) and _library("timm").is_model(name)


def from_timm(name: str, pretrained: bool = True, classes: int | None = None) -> Published:
    timm, options = _library("timm"), {} if classes is None else {"num_classes": classes}
    try:
        network = timm.create_model(name, pretrained=pretrained, **options).eval()
    except RuntimeError as error:
        raise ValueError(f"timm cannot make {name!r}: {error}") from None
    config = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(**config | {"mean": (0.0,), "std": (1.0,)})
    model = Classifier(network, mean=config["mean"], std=config["std"], data="pixels")
    return Published(model, transform)


def _process(processor: Any, image: Image) -> Tensor:
    return processor(image, do_normalize=False, return_tensors="pt")["pixel_values"][0]


def pretrained(name: str) -> Published:
    """``"timm/resnet18.a1_in1k"``, or a Hugging Face name or folder of an image classifier."""
    if name.startswith("timm/"):
        return from_timm(name.removeprefix("timm/"))
    transformers = _library("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    network, found = transformers.AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True
    )
    if found["missing_keys"]:
        raise ValueError(
            f"{name} has no trained {min(found['missing_keys'])}, so it is no classifier."
        )
    statistics: Any = {"mean": processor.image_mean, "std": processor.image_std}
    model = Classifier(network, **(statistics if processor.do_normalize else {}), data="pixels")
    return Published(model.eval(), partial(_process, processor))
