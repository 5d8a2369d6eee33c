"""The user's own model in eval mode and in full float32, which has the last word on each image."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrobust.attacks.goals import misclassified, pick, ranked_rivals
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.inputs import hard
from fastrobust.engine.network import any_batch
from fastrobust.engine.plan import plain_forward
from fastrobust.engine.survey import Survey, survey
from fastrobust.engine.tape import predict
from fastrobust.team import ALONE, Team

RIVALS = 9
VOTES = 15  # For a random model.
GRADIENT_DRAWS = 10


def logits_of(classifier: Classifier, images: Tensor) -> Tensor:
    forward = any_batch(plain_forward(classifier, ()), survey(classifier, images))
    with state.exact(images.device):
        return predict(forward, images)


@dataclass(frozen=True)
class Clean:
    """What the model makes of the clean images. Tensors have a row per sample, on the CPU.

    Attributes:
        rivals: The likeliest wrong classes, and in `gaps` the label's lead over each.
        digest: Of the pixels and labels.
        probabilities: Whether the outputs look like a softmax's.
    """

    labels: Tensor
    correct: Tensor
    rivals: Tensor
    gaps: Tensor
    shape: torch.Size
    facts: Survey
    digest: str
    probabilities: bool
    finite: bool

    def doubts(self) -> list[str]:
        signs = {
            f"The model is random in eval mode. Searches averaged {GRADIENT_DRAWS} draws, and each "
            f"verdict is the majority of {VOTES}. An attacker who can ask again and again does "
            "better.": self.facts.random,
            "The model's output for one image depends on the rest of its batch, so the verdicts "
            "depend on the batches.": not self.facts.independent,
            "The model returns probabilities, whose gradients vanish and weaken the attacks. "
            "Evaluate it without its last softmax.": self.probabilities,
            "The model returns NaN or infinity on clean images, which count as "
            "wrong.": not self.finite,
        }
        return [message for message, seen in signs.items() if seen]


@dataclass(frozen=True)
class Judge:
    """A model with its data. Samples are numbered by their row in the report."""

    source: Source
    batch_size: int
    precision: str
    seed: int
    team: Team = ALONE

    @property
    def classifier(self) -> Classifier:
        return self.source.classifier

    def batches(
        self, chosen: Tensor, size: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The rows, pixels and classes of the chosen samples, in full batches."""
        rows = chosen.nonzero()[:, 0]
        return self._read(rows.split(size or self.batch_size) if len(rows) else ())

    def _read(self, groups: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        read = self.source.read([self.source.positions[rows] for rows in groups])
        return ((rows, x, hard(y)) for rows, (x, y) in zip(groups, read, strict=True))

    def shared_out[T](
        self, chosen: Tensor, size: int, work: Callable[[Tensor, Tensor, Tensor], T]
    ) -> Iterator[T]:
        """`work` on each batch. Processes take turns at the batches, and all get every result."""
        rows, team = chosen.nonzero()[:, 0], self.team
        groups = rows.split(min(size, -(-len(rows) // team.size))) if len(rows) else ()
        own = self._read(groups[team.rank :: team.size])
        for _ in groups[:: team.size]:
            done = team.gather(team.together(lambda: [work(*b) for b in itertools.islice(own, 1)]))
            yield from itertools.chain(*done)

    def verdict(self, images: Tensor, y: Tensor, stream: int = 0) -> tuple[Tensor, Tensor]:
        """Whether each image is misclassified, and its logits. A random model votes."""
        if not survey(self.classifier, images).random:
            return misclassified(logits := logits_of(self.classifier, images), y), logits
        with state.seeded((self.seed + stream) % 2**63, images.device):
            draws = [logits_of(self.classifier, images) for _ in range(VOTES)]
        wrong = torch.stack([misclassified(logits, y) for logits in draws]).sum(0) > VOTES // 2
        return wrong, torch.stack(draws).mean(0)

    def clean(self) -> Clean:
        parts, pixels = [], hashlib.sha256()
        probabilities = finite = True
        for rows, x, y in self.batches(
            torch.ones(len(self.source), dtype=torch.bool, device="cpu")
        ):
            wrong, logits = self.verdict(x, y, int(rows[0]))
            rivals = ranked_rivals(logits, y)[:, :RIVALS]
            gaps = pick(logits, y)[:, None] - logits.gather(1, rivals)
            parts.append([t.to("cpu", copy=True) for t in (y, ~wrong, rivals, gaps)])
            pixels.update(x.cpu().numpy().data)
            probabilities &= bool((logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-3).all())
            finite &= bool(logits.amax(1).isfinite().all())
        labels, correct, rivals, gaps = map(torch.cat, zip(*parts, strict=True))
        pixels.update(labels.numpy().data)
        facts, digest = survey(self.classifier, x), pixels.hexdigest()
        return Clean(
            labels, correct, rivals, gaps, x.shape[1:], facts, digest, probabilities, finite
        )
