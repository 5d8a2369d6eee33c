"""Splits off the validation data, and serves each epoch's shuffled, augmented batches."""

import itertools
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as loading

from fastrobust.checks import check_count
from fastrobust.data.augment import augment, check_augment
from fastrobust.data.sources import Pair, Source
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.inputs import check_pixels

Augment = str | Callable[[Tensor], Tensor] | None

_BATCH_SIZE = 128
_PLAIN_SAMPLERS = loading.RandomSampler | loading.SequentialSampler | loading.SubsetRandomSampler


class Feed:
    """The training data of one run.

    Attributes:
        held_out: The validation data, if any.
    """

    def __init__(
        self,
        classifier: Classifier,
        data: Any,
        validation: Any,
        batch_size: int | None,
        accumulate: int,
        augment: Augment,
        seed: int,
    ) -> None:
        self.accumulate = check_count("accumulate", accumulate)
        check_augment(augment)
        self._augment, self._generator = augment, torch.Generator().manual_seed(seed)
        self.source, self.held_out = Source.of(classifier, data), None
        self._loader = loader = self.source.loader
        own = None if loader is None else loader.batch_size
        if loader is not None and batch_size not in (None, own):
            raise ValueError(
                f"batch_size is {batch_size}, but the DataLoader's is {own}. Leave it out."
            )
        self.batch_size = check_count(
            "batch_size", own or _BATCH_SIZE if batch_size is None else batch_size
        )
        if isinstance(validation, Real):
            self._hold_out(float(validation))
        elif validation is not None:
            self.held_out = Source.of(classifier, validation)
            next(self.held_out.read([self.held_out.positions[:2]]))  # Fail now, not after an epoch.
        if not len(self):
            raise ValueError(
                "The DataLoader gives no batches. Is drop_last set on a small data set?"
            )

    def _hold_out(self, fraction: float) -> None:
        total = len(self.source)
        if not 0 < fraction < 1 or not 0 < round(fraction * total) < total:
            raise ValueError(
                f"validation={fraction:g} must be a fraction between 0 and 1 that leaves some of "
                f"the {total} samples on each side, or a data set."
            )
        loader = self._loader
        if loader is not None and not (
            loader.batch_size and isinstance(loader.sampler, _PLAIN_SAMPLERS)
        ):
            raise ValueError(
                "A fraction cannot be held out of a DataLoader with its own sampler. "
                "Pass a separate data set as validation=."
            )
        order, count = (
            torch.randperm(total, generator=self._generator, device="cpu"),
            round(fraction * total),
        )
        self.held_out = self.source.subset(order[:count].sort().values)
        self.source, self._loader = self.source.subset(order[count:]), None

    def _sizes(self) -> list[int]:
        whole, rest = divmod(len(self.source), self.batch_size)
        sizes = [self.batch_size] * whole + [rest] * (rest > 0)
        # BatchNorm cannot train on one sample, so a last one joins the batch before it.
        return [*sizes[:-2], self.batch_size + 1] if rest == 1 and whole else sizes

    def __len__(self) -> int:
        """The updates in an epoch."""
        return -(-len(self._sizes() if self._loader is None else self._loader) // self.accumulate)

    def __iter__(self) -> Iterator[list[Pair]]:
        """The batches of each update."""
        batches = self._batches()
        while parts := list(itertools.islice(batches, self.accumulate)):
            yield parts

    def _batches(self) -> Iterator[Pair]:
        if self._loader is None:
            order = torch.randperm(len(self.source), generator=self._generator, device="cpu")
            batches = self.source.read(self.source.positions[order].split(self._sizes()))
        else:
            batches = self.source.stream(self._loader)
        for x, y in batches:
            if callable(self._augment):
                x = self._augment(x)
                check_pixels(x, ". The augment function must keep them there.")
                x = x.float().clamp(0, 1).contiguous()
            elif self._augment:
                x = augment(x, self._augment, self._generator)
            yield x, y
