"""One view of users' data: a pair of tensors or arrays, a Dataset or a DataLoader."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils import data as loading

from fastrobust.data.folders import ImageFolder
from fastrobust.engine import inputs, state
from fastrobust.engine.classifier import Classifier
from fastrobust.files import digest

Pair = tuple[Tensor, Tensor]

_IMAGE_KEYS = ("image", "images", "img", "x", "pixel_values", "input", "inputs", "data")
_LABEL_KEYS = ("label", "labels", "y", "target", "targets")
_RESIDENT_BYTES = 2 << 30  # A data set up to this size moves to the GPU whole.


def _split(item: Any) -> tuple[Any, Any]:
    """The image and the label of a sample or a batch, which may carry other fields."""
    if isinstance(item, Mapping):
        found = [[key for key in keys if key in item] for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
        if not all(found):
            raise ValueError(
                f"A sample has the keys {list(item)}, but needs an image under one of "
                f"{_IMAGE_KEYS} and a label under one of {_LABEL_KEYS}."
            )
        return item[found[0][0]], item[found[1][0]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(
            f"A sample must be (image, label) or a dict, but got {type(item).__name__}."
        )
    return item[0], item[1]


def _collate(items: Sequence[Any]) -> Pair:
    images, labels = zip(*map(_split, items), strict=True)
    if isinstance(images[0], Image):
        from torchvision.transforms.functional import pil_to_tensor  # Slow to import.

        images = tuple(map(pil_to_tensor, images))
    if len(shapes := {tuple(np.shape(image)) for image in images}) > 1:
        raise ValueError(
            f"The images differ in shape, such as {min(shapes)} and {max(shapes)}. Resize them in "
            "the data set's transform or, for a folder, give size."
        )
    x, y = (torch.stack([inputs.as_tensor(v) for v in values]) for values in (images, labels))
    return x, y


def _checked(classifier: Classifier, x: Any, y: Any) -> Pair:
    x = inputs.as_tensor(x)
    inputs.check_images(classifier, x)
    classes = inputs.class_count(classifier, inputs.to_pixels(classifier, x[:1]))
    return x, inputs.check_labels(inputs.as_tensor(y), len(x), classes)


def _selection(loader: loading.DataLoader) -> Sequence[int] | None:
    """The positions that a loader draws from, or None if its sampler does not show them."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(sampler, list | tuple) and sampler is loader.batch_sampler:
        return [position for batch in sampler for position in batch]
    if type(sampler) is loading.BatchSampler:
        sampler = sampler.sampler
    shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    if isinstance(sampler, loading.RandomSampler | loading.SequentialSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, loading.DistributedSampler) and shared:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, loading.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, loading.SubsetRandomSampler):
        return sampler.indices
    return sampler if isinstance(sampler, Sequence | Tensor | np.ndarray) else None  # type: ignore[return-value]


class _Seeded(loading.Dataset):
    """A data set whose random transforms depend only on a seed and on the batch."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self.seed = dataset, seed

    def __getitems__(self, places: list[int]) -> list[Any]:
        seed, before = self.seed + places[0], (random.getstate(), np.random.get_state())
        try:
            random.seed(seed), np.random.seed(seed % 2**32)  # type: ignore[func-returns-value]
            with state.seeded(seed, torch.device("cpu")):
                together = getattr(self.dataset, "__getitems__", None)
                return together(places) if together else [self.dataset[n] for n in places]
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])


@dataclass(frozen=True)
class Source:
    """Labelled images for one model. Batches come out as checked pixels on the model's device.

    Attributes:
        store: Tensors that were checked whole, or a data set whose batches are checked as read.
        positions: The samples in use, by their place in the store.
        loader: The user's loader, if the data came in one.
    """

    classifier: Classifier
    store: Pair | loading.Dataset
    positions: Tensor
    loader: loading.DataLoader | None = None

    @classmethod
    def of(cls, classifier: Classifier, data: Any) -> "Source":
        loader = data if isinstance(data, loading.DataLoader) else None
        store: Any = data if loader is None else loader.dataset
        if loader is None and type(store) is loading.TensorDataset:
            store = store.tensors[:2]
        arrays = isinstance(store, tuple | list) and len(store) == 2 and loader is None
        if arrays and isinstance(store[0], Tensor | np.ndarray):
            x, y = _checked(classifier, store[0], store[1])
            if x.nbytes <= _RESIDENT_BYTES:
                x, y = x.to(classifier.device), y.to(classifier.device)
            return cls(classifier, (x, y.to(x.device)), torch.arange(len(x), device="cpu"))
        if isinstance(store, Tensor | np.ndarray | str) or not isinstance(store, Sized):
            raise TypeError(
                "The data must be a pair (images, labels), or a Dataset or DataLoader with a "
                f"length, but got {type(store).__name__}."
            )
        if isinstance(store, tuple):
            store = list(store)
        chosen = None if loader is None else _selection(loader)
        chosen = range(len(store)) if chosen is None else chosen
        if not len(chosen):
            raise ValueError("The data set has no samples. Check its path, and any filter on it.")
        return cls(classifier, store, torch.as_tensor(chosen, device="cpu").unique(), loader)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.positions)

    def subset(self, places: Tensor | slice) -> "Source":
        return replace(self, positions=self.positions[places])

    def _deliver(self, x: Tensor, y: Tensor) -> Pair:
        pixels = inputs.to_pixels(self.classifier, x)
        return pixels, y.to(pixels.device, non_blocking=y.device.type == "cpu")

    def stream(self, batches: Iterable[Any]) -> Iterator[Pair]:
        """Check and deliver a loader's batches."""
        for batch in batches:
            yield self._deliver(*_checked(self.classifier, *_split(batch)))

    def read(self, batches: Sequence[Tensor], seed: int | None = None) -> Iterator[Pair]:
        """The batches made of these positions. `seed` fixes a data set's random transforms."""
        if not batches:
            return iter(())
        if isinstance(self.store, tuple):
            x, y = self.store
            places = torch.cat(list(batches)).to(x.device).split([len(b) for b in batches])
            return (self._deliver(x[rows], y[rows]) for rows in places)
        if isinstance(self.store, loading.IterableDataset):
            raise TypeError(
                "An IterableDataset has no fixed positions to shuffle, hold out or give verdicts "
                "to. It can be trained on inside a DataLoader; otherwise use an indexed data set."
            )
        if self.loader is not None and _selection(self.loader) is None:
            raise TypeError(
                "It is not known which samples this DataLoader's sampler selects. To evaluate or "
                "validate on them, pass torch.utils.data.Subset(dataset, indices)."
            )
        return self.stream(self._loaded(batches, seed))

    def _loaded(self, batches: Sequence[Tensor], seed: int | None) -> loading.DataLoader:
        store: Any = self.store
        options: dict[str, Any] = {
            "num_workers": store.workers if isinstance(store, ImageFolder) else 0
        }
        if self.loader is not None:
            names = "num_workers", "pin_memory", "worker_init_fn", "collate_fn"
            options = {name: getattr(self.loader, name) for name in names}
        if options.get("collate_fn") in (None, loading.default_collate):
            options["collate_fn"] = _collate
        if seed is not None:
            store, options["generator"] = _Seeded(store, seed), torch.Generator()
            if self.loader is not None:  # Its workers expect its own data set.
                options["num_workers"] = 0
        return loading.DataLoader(store, batch_sampler=[b.tolist() for b in batches], **options)

    def doubts(self, classes: int) -> list[str]:
        store = self.store
        if not isinstance(store, ImageFolder) or store.numbered or len(store.classes) == classes:
            return []
        return [
            f"The data has {len(store.classes)} class folders and the model {classes} classes, so "
            "the labels may not be the model's. Name each folder by its class's number."
        ]

    def first_image(self) -> Tensor:
        return next(self.read([self.positions[:1]]))[0]

    def _steady(self) -> list[Tensor]:
        """Some images and labels, but not those that have randomness of their own."""
        spread = self.positions[:: -(-len(self) // 256)].split(16)

        def fields() -> list[list[Tensor]]:
            with torch.random.fork_rng([]):
                batches = [*map(_split, self._loaded(spread, 0))]
            return [[*map(inputs.as_tensor, field)] for field in zip(*batches, strict=True)]

        pairs = zip(fields(), fields(), strict=True)
        return [t for first, second in pairs if digest(*first) == digest(*second) for t in first]

    def summary(self) -> str:
        """Tells data apart: tensors by all their values, and a data set by 256 of its samples."""
        if isinstance(self.store, tuple):
            parts = [self.store[0], self.store[1]]
        else:
            parts = [] if isinstance(self.store, loading.IterableDataset) else self._steady()
        sampler = getattr(self.loader, "sampler", None)
        if isinstance(sampler, loading.WeightedRandomSampler):
            parts.append(sampler.weights)
        return f"{len(self)} samples {digest(self.positions, *parts)[:12]}"

    def check_repeatable(self) -> None:
        """Refuse a data set whose samples change from one reading to the next."""
        if not isinstance(self.store, tuple):
            (first, _), (second, _) = self.read([self.positions[:32]] * 2)
            if not torch.equal(first, second):
                raise ValueError(
                    "The data set gives different images each time it is read, so a verdict would "
                    "belong to no image. Remove the random transforms for evaluation."
                )
