"""Splits off the validation data, and serves each epoch's shuffled, augmented batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import data as loading

from fastrobust.checks import check_count
from fastrobust.data.augment import augment, check_augment
from fastrobust.data.sources import Source
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.inputs import check_pixels
from fastrobust.engine.state import resolve_seed
from fastrobust.objectives.base import Part, Share
from fastrobust.team import ALONE, Team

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
        limit: int | None,
        batch_size: int | None,
        accumulate: int,
        augment: Augment,
        seed: int,
        team: Team = ALONE,
    ) -> None:
        self._team, self._drops = team, False
        normalises = any(isinstance(m, _BatchNorm) for m in classifier.module.modules())
        # BatchNorm cannot train on one sample, so a last batch under this joins the one before.
        self._least = max(team.size * (1 + normalises), 2)
        self._order: tuple[Tensor, int | None] | None = None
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
        if team.size > 1:
            self._divide()
        limit = None if limit is None else check_count("validation_limit", limit)
        if isinstance(validation, Real):
            self._hold_out(float(validation), limit)
        elif validation is not None:
            self.held_out = Source.of(classifier, validation).subset(slice(limit))
            next(self.held_out.read([self.held_out.positions[:2]]))  # Fail now, not after an epoch.
        if not len(self):
            raise ValueError(
                "The DataLoader gives no batches. Is drop_last set on a small data set?"
            )

    def _divide(self) -> None:
        """The team shuffles as one, so a loader gives only its data set, workers and batch size."""
        loader, size = self._loader, self._team.size
        if loader is not None:
            own = isinstance(loader.sampler, loading.DistributedSampler)
            plain = isinstance(loader.sampler, _PLAIN_SAMPLERS) and len(loader.sampler) == len(
                self.source
            )
            if (
                not loader.batch_size
                or not (own or plain)
                or getattr(loader.sampler, "replacement", False)
            ):
                raise ValueError(
                    "Several processes cannot share a DataLoader with its own sampler. Pass its "
                    "data set, or use a DistributedSampler."
                )
            self._loader, self.batch_size = None, self.batch_size * (size if own else 1)
            self._drops = loader.drop_last
        if min(self.batch_size, len(self.source)) < self._least:
            raise ValueError(
                f"A batch is divided among {size} processes, so it needs {self._least} samples, "
                f"but has {min(self.batch_size, len(self.source))}."
            )

    def _hold_out(self, fraction: float, limit: int | None) -> None:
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
        self.held_out = self.source.subset(order[:count][:limit].sort().values)
        self.source, self._loader = self.source.subset(order[count:]), None

    def _sizes(self) -> list[int]:
        whole, rest = divmod(len(self.source), self.batch_size)
        sizes = [self.batch_size] * whole + [rest] * (rest > 0)
        if self._drops:
            return sizes[:whole]
        few = whole and 0 < rest < self._least
        return [*sizes[:-2], self.batch_size + rest] if few else sizes

    def __len__(self) -> int:
        """The updates in an epoch."""
        return -(-len(self._sizes() if self._loader is None else self._loader) // self.accumulate)

    @property
    def seekable(self) -> bool:
        """Whether an epoch can be entered in its middle. A user's loader has state of its own."""
        return self.source.loader is None

    def _generators(self) -> list[torch.Generator]:
        owners = self._loader, getattr(self._loader, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        return [self._generator, *(g for g in found if isinstance(g, torch.Generator))]

    def state_dict(self) -> dict[str, Any]:
        return {"order": self._order, "generators": [g.get_state() for g in self._generators()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._order = saved["order"]
        for generator, words in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(words)

    def updates(self, done: int = 0) -> Iterator[Share]:
        """A new epoch's updates, or the present one's after the first `done`."""
        batches = self._batches(done * self.accumulate)
        team = ALONE if isinstance(self.source.store, tuple) else self._team  # Those were checked.
        while group := team.together(lambda: list(itertools.islice(batches, self.accumulate))):
            starts = list(itertools.accumulate((size for _, size in group), initial=0))
            parts = [
                p._replace(first=p.first + n) for (p, _), n in zip(group, starts, strict=False)
            ]
            yield Share(parts, starts[-1], self._team)

    def _batches(self, done: int) -> Iterator[tuple[Part, int]]:
        """This process's part of each batch, with the whole batch's size."""
        sizes: Iterable[int | None] = itertools.repeat(None)
        if self._loader is None:
            if not done:
                order = torch.randperm(len(self.source), generator=self._generator, device="cpu")
                seeded = self.seekable and not isinstance(self.source.store, tuple)
                self._order = order, resolve_seed(None, self._generator) if seeded else None
            assert self._order
            groups = self.source.positions[self._order[0]][: sum(self._sizes())].split(
                self._sizes()
            )[done:]
            own = [group[self._team.share(len(group))] for group in groups]
            batches, sizes = self.source.read(own, self._order[1]), map(len, groups)
        else:
            batches = self.source.stream(self._loader)
        for (x, y), size in zip(batches, sizes, strict=False):
            rows = self._team.share(size := size or len(x))
            if callable(self._augment):
                x = self._augment(x)
                check_pixels(x, ". The augment function must keep them there.")
                x = x.float().clamp(0, 1).contiguous()
            elif self._augment:
                x = augment(x, self._augment, self._generator, (rows, size))
            yield Part(x, y, rows.start), size if self._team.size > 1 else len(x)
