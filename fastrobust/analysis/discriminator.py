"""Tells attacks apart by their perturbations, as in Section 4.1 of Ibrahim et al. (2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastrobust.analysis.result import Result, Row, literal
from fastrobust.analysis.study import Batch, Study, last_linear, observed, read, search_for
from fastrobust.checks import check_count
from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.evaluation.report import wilson_interval
from fastrobust.evaluation.request import Attacks, check_fit, name_attacks
from fastrobust.models.hub import pretrained

_PENALTIES = 1.0, 1e-1, 1e-2, 1e-3, 1e-4
_LEAST = 5  # Images to train on, of which one validates.
_CHUNK = 16


@dataclass(frozen=True, repr=False, eq=False)
class Discrimination(Result):
    """How a linear classifier named the attacks on the test images.

    Attributes:
        counts: A row for each true attack, and a column for each answer.
        skipped: Test images that some attack left as they were, which would give it away.
    """

    names: list[str]
    counts: Tensor
    skipped: int

    @property
    def confusion(self) -> Tensor:
        return self.counts / self.counts.sum(1, keepdim=True)

    @property
    def accuracy(self) -> float:
        return int(self.counts.trace()) / int(self.counts.sum())

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%, counting an image's perturbations as independent."""
        return wilson_interval(int(self.counts.trace()), int(self.counts.sum()))

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        shares = zip(self.names, self.confusion.tolist(), self.counts.sum(1).tolist(), strict=True)
        header = "attack", *(f"taken for {name}" for name in self.names), "images"
        return header, [(name, *row, count) for name, row, count in shares]

    def _inches(self) -> tuple[float, float]:
        return 3 + 0.6 * len(self.names), 3 + 0.6 * len(self.names)

    def draw(self, figure: Any) -> None:
        axes, names = figure.subplots(), list(map(literal, self.names))
        axes.imshow(self.confusion.numpy(), "Blues", vmin=0, vmax=1)
        for true, row in enumerate(self.confusion.tolist()):
            for answer, share in enumerate(row):
                colour = "white" if share > 0.5 else "black"
                axes.text(answer, true, f"{share:.0%}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_yticks(range(len(names)), names)
        title = f"{self.accuracy:.1%} right; chance is {1 / len(names):.1%}"
        axes.set(xlabel="Answer", ylabel="Attack", title=title)


def _standardized(offsets: Tensor, pooled: bool) -> Tensor:
    """For (images, attacks, channels, height, width). Pooling keeps the attacks' relative sizes."""
    deviation, mean = torch.std_mean(offsets, (1, 3, 4) if pooled else (3, 4), keepdim=True)
    return (offsets - mean) / deviation.clamp(min=1e-12)


def _fit(features: Tensor, penalty: float) -> Tensor:
    """Logistic regression on (images, attacks, features), which has one optimum."""
    y = torch.arange(features.shape[1]).repeat(len(features))
    weight = features.new_zeros(features.shape[2], features.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = (
            F.cross_entropy(features.flatten(0, 1) @ weight, y) + penalty * weight.square().sum()
        )
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return weight.detach()


def _answers(train: Tensor, test: Tensor) -> Tensor:
    """The penalty is the one with the least loss on the last fifth of the training images."""
    deviation, mean = torch.std_mean(train, (0, 1))
    train, test = (
        F.pad((t - mean) / deviation.clamp(min=1e-6), (0, 1), value=1) for t in (train, test)
    )
    early, late = train.tensor_split([len(train) * 4 // 5])

    def surprise(penalty: float) -> float:
        return -(late @ _fit(early, penalty)).log_softmax(2).diagonal(0, 1, 2).mean().item()

    return (test @ _fit(train, min(_PENALTIES, key=surprise))).argmax(2)


def discriminate(
    model: nn.Module,
    train_set: Any,
    test_set: Any,
    attacks: Attacks,
    *,
    backbone: str | nn.Module = "google/vit-base-patch16-224",
    size: int = 224,
    authors: bool = False,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> Discrimination:
    """Attack the model, and learn to name the attack from a backbone's view of the perturbation.

    Args:
        attacks: Two or more configured attacks or threats, in a list or a dict.
        backbone: A classifier, or its name for `models.pretrained`. Its features are the input of
            its last linear layer. It sees standardised perturbations, resized to `size`.
        authors: Standardise an image's perturbations together, as the authors' code does.
        limit: Use only this many images of each set.
    """
    if len(named := name_attacks(attacks)) < 2:
        raise ValueError(f"There must be two or more attacks to tell apart, but got {list(named)}.")
    jobs, side = [search_for(a, None, None) for a in named.values()], check_count("size", size)
    studies = [Study.of(model, data, limit, batch_size, seed) for data in (train_set, test_set)]
    check_fit(named, studies[0].source)
    if (example := studies[0].source.first_image()).ndim != 4:
        raise ValueError(f"A backbone needs images (N, C, H, W), but got {tuple(example.shape)}.")
    if isinstance(backbone, str):
        backbone = pretrained(backbone).model.to(example.device)
    given = as_classifier(backbone)
    # The perturbations are standardised already, so its own normalisation is left out.
    viewer = Classifier(given.module, mean=0, std=1, data="pixels", logits=given.logits)
    layer = last_linear(viewer)

    def view(offsets: Tensor) -> Tensor:
        images = F.interpolate(offsets, side, mode="bilinear").to(viewer.device)
        return read(viewer, images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images, layer)

    with observed(viewer, 0):
        width = view(example)[0].numel()

    def features(batch: Batch) -> Tensor:
        offsets = torch.stack(
            [batch.find(job, None, n)[0] - batch.x for n, job in enumerate(jobs)], 1
        )
        offsets = offsets[offsets.flatten(2).any(2).all(1)]
        if not len(offsets):
            return offsets.new_zeros(0, len(jobs), width)
        with observed(viewer, batch.seed):
            parts = _standardized(offsets, authors).flatten(0, 1).split(_CHUNK)
            return torch.cat([view(part) for part in parts]).reshape(-1, len(jobs), width)

    train, test = (study.measure(features) for study in studies)
    if len(train) < _LEAST or not len(test):
        raise ValueError(
            f"Every attack changed only {len(train)} training and {len(test)} test images, but "
            f"{_LEAST} and 1 are needed. Give more images that the model classifies correctly."
        )
    with torch.inference_mode(False), torch.enable_grad():
        counts = F.one_hot(_answers(train.double(), test.double()), len(jobs)).sum(0)
    return Discrimination(list(named), counts, len(studies[1].source) - len(test))
