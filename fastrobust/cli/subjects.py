"""The model and the data that a command names."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fastrobust as fr
from fastrobust.checks import check_count, suggest
from fastrobust.data.folders import ImageFolder, Transform
from fastrobust.data.sets import NAMED, has_splits
from fastrobust.engine.classifier import as_classifier
from fastrobust.models import ARCHITECTURES, hub


def _imported(name: str) -> Any:
    """``module:function`` or ``file.py:function``, with the working folder on the path."""
    place, _, function = name.rpartition(":")
    folder, module = (
        (Path(place).parent, Path(place).stem) if place.endswith(".py") else (".", place)
    )
    sys.path.insert(0, str(Path(folder).resolve()))
    found = importlib.import_module(module)
    if not callable(getattr(found, function, None)):
        raise ValueError(f"{place} has no function {function!r}.{suggest(function, dir(found))}")
    return getattr(found, function)()


def _is_function(name: str) -> bool:
    return ":" in name and name.rpartition(":")[2].isidentifier() and not Path(name).exists()


@dataclass(frozen=True)
class Model:
    """Attributes are the keys of a config's ``[model]``."""

    name: str
    classes: int | None = None
    weights: str | None = None
    mean: Any = None
    std: Any = None

    def _made(self, training: bool) -> tuple[nn.Module, Transform | None]:
        name, classes = self.name, self.classes and check_count("classes", self.classes, least=2)
        if name in ARCHITECTURES:
            if not (training or self.weights):
                raise ValueError(f"{name} has no weights of its own. Give --weights.")
            return ARCHITECTURES[name](classes or 10), None
        if _is_function(name):
            if classes:
                raise ValueError(f"{name} is called with no arguments. Leave out classes.")
            if not (training or self.weights):
                print(f"With no --weights, the model is as {name} returns it.")
            if not isinstance(model := _imported(name), nn.Module):
                raise TypeError(
                    f"{name} must return a torch.nn.Module, but gave {type(model).__name__}."
                )
            return model, None
        if "/" in name and not name.startswith("timm/"):
            if classes:
                raise ValueError(f"{name} has its own number of classes. Leave out classes.")
            return hub.pretrained(name)
        if "/" not in name and not hub.timm_has(name):
            raise ValueError(
                f"{name!r} is none of {', '.join(ARCHITECTURES)}.{suggest(name, ARCHITECTURES)} "
                "Other models are timm/NAME, a Hugging Face name, or module:function."
            )
        if classes and not (training or self.weights):
            raise ValueError(f"With classes, {name} gets an untrained last layer. Give --weights.")
        return hub.from_timm(name.removeprefix("timm/"), not self.weights, classes)

    def build(self, training: bool, seed: int = 0) -> tuple[nn.Module, Transform | None]:
        """The model, and its publisher's way to prepare a photo, if it has one."""
        if (self.mean is None) != (self.std is None):
            raise ValueError("A normalisation needs both mean and std.")
        torch.manual_seed(seed)
        model, transform = self._made(training)
        inner = model.model if isinstance(model, fr.Classifier) else model
        if self.mean is not None:
            logits = model.logits if isinstance(model, fr.Classifier) else None
            model = fr.Classifier(inner, mean=self.mean, std=self.std, data="pixels", logits=logits)
        elif self.weights and transform and fr.models.weights.read(self.weights)[1]:
            model = inner  # The file's normalisation goes before the publisher's.
        return as_classifier(
            fr.models.load(model, self.weights) if self.weights else model
        ), transform


@dataclass(frozen=True)
class Data:
    """Attributes are the keys of a config's ``[data]``."""

    source: str
    test: str | None = None
    root: str = "data"
    size: int | None = None
    grey: bool = False
    random_crop: bool = False

    def _load(self, source: str, split: str, transform: Transform | None) -> Any:
        if _is_function(source):
            return _imported(source)
        files = source == "imagenette" or (
            source not in NAMED and Path(source).expanduser().is_dir()
        )
        options: dict[str, Any] = {"size": self.size, "grey": self.grey}
        options["augment"] = self.random_crop and split == "train"
        options["transform"] = transform if files and not self.size else None
        return fr.data.load(source, split, root=self.root, **options)

    def train(self, transform: Transform | None) -> Any:
        return self._load(self.source, "train", transform)

    def held_out(self, transform: Transform | None, trained_on: Any = None) -> Any:
        """The test data. After training, never the training data."""
        if trained_on is not None and not self.test and not has_splits(self.source):
            raise ValueError(
                f"{self.source} has no test split. Name the test data with data.test=..., or leave "
                "out the evaluation with evaluate=none."
            )
        data = self._load(self.test or self.source, "test", transform)
        both = isinstance(data, ImageFolder) and isinstance(trained_on, ImageFolder)
        if both and not data.classes.items() <= trained_on.classes.items():
            raise ValueError(
                f"{self.test} and {self.source} have other folders, so their labels differ."
            )
        return data
