"""Attacks the samples that still stand, stage by stage, and records which of them fall."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fastrobust.attacks.configured import Adversary, Configured, allows, threats_of
from fastrobust.attacks.driver import search
from fastrobust.attacks.job import Found, Search
from fastrobust.engine import state, tally
from fastrobust.evaluation.column import Column, Gallery
from fastrobust.evaluation.judge import GRADIENT_DRAWS, Clean, Judge
from fastrobust.evaluation.parameters import Parameters
from fastrobust.evaluation.storage import Journal
from fastrobust.threats import LPIPS, ReColor
from fastrobust.threats.lp import Lp

_GALLERY = 6
_PLACES = 2**32  # Apart by this, a sample's tries draw noise as if they were other samples.


class _Result(NamedTuple):
    """One batch of one run, on the CPU. `images` are those of the rows in `shown`."""

    rows: Tensor
    score: Tensor
    moved: Tensor
    broken: Tensor
    shown: Tensor
    images: Tensor
    passes: Tensor
    log: Tensor
    parameter_index: Tensor | None = None
    parameter_bytes: Tensor | None = None


class Trial:
    """Fills in one column. A sample leaves once the judge has misclassified its image.

    A suite is a function that calls `run` again and again. To resume, it is called anew, and the
    journal answers for the batches that are done.

    Attributes:
        moved: The samples that have had a gradient to follow.
        messages: What foreign code has logged.
    """

    def __init__(
        self,
        judge: Judge,
        clean: Clean,
        attack: Adversary,
        column: Column,
        journal: Journal,
        bar: tqdm,
    ) -> None:
        self.judge, self.clean, self.attack, self.column = judge, clean, attack, column
        self.moved = torch.zeros_like(clean.correct)
        self.journal, self.messages = journal, dict[str, None]()
        self._bar, self._runs = bar, 0

    @property
    def standing(self) -> Tensor:
        return self.column.standing

    def _spend(self, name: str, forward: int, backward: int) -> None:
        stage = self.column.stage(name)
        stage.forward, stage.backward = stage.forward + forward, stage.backward + backward

    @property
    def _batch_size(self) -> int:
        draws = GRADIENT_DRAWS if self.clean.facts.random else 1  # Each keeps its activations.
        return -(-self.judge.batch_size // draws)

    def study(
        self, name: str, work: Callable[[Tensor, Tensor], list[Tensor]]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """The rows of each batch that stands, with what `work` gives for its images and labels."""

        def counted(rows: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor], Counter]:
            with tally.counting() as spent:
                return rows, [t.cpu() for t in work(x, y)], spent

        for rows, found, spent in self.judge.shared_out(self.standing, self._batch_size, counted):
            self._spend(name, spent["forward"], spent["backward"])
            yield rows, found

    def _search(
        self, job: Search, x: Tensor, y: Tensor, target: Tensor, places: Tensor, exact: bool
    ) -> Found:
        """Search, and let the judge say what has succeeded."""
        judge, attack = self.judge, self.attack
        with state.exact(x.device) if exact else state.autocast(judge.precision, x.device):
            seed = (judge.seed + self._runs) % 2**63
            (found,) = search(judge.classifier, x, [job], seed, y, target.to(x.device), places)
        if outside := int((~allows(attack, judge.classifier, found.parameter[:, 0], x)).sum()):
            raise ValueError(
                f"{attack!r} gave {outside} results that fail its own check(). Make its project() "
                "and check() describe the same set."
            )
        stream = (self._runs + 1) * 256 * _PLACES + int(places[0])
        return found._replace(success=judge.verdict(found.image[:, 0], y, stream)[0])

    def _note(self, parameters: Parameters, rows: Tensor, found: Tensor, x: Tensor) -> None:
        threat = next(iter(threats_of(self.attack)), None)
        is_image = threat is None or isinstance(threat, Lp | LPIPS)
        if len(rows) and self.column.examples is not None and not is_image:
            found = threat.trim(found, x) if type(threat) is ReColor else found
            for row, parameter in zip(rows.tolist(), found, strict=True):
                parameters.add(row, parameter)

    def _attempt(
        self,
        job: Search,
        rows: Tensor,
        x: Tensor,
        y: Tensor,
        due: Tensor,
        target: Tensor,
        exact: bool,
    ) -> _Result:
        """All the tries that are `due` for a batch of samples, themselves in full batches."""
        score, images = torch.full(due.shape, -torch.inf, device="cpu"), x.clone()
        moved, broken = torch.zeros(2, len(rows), dtype=torch.bool, device="cpu")
        configured, positions = (
            isinstance(self.attack, Configured),
            self.judge.source.positions[rows],
        )
        parameters = Parameters()
        with tally.counting() as spent:
            for pairs in due.T.nonzero().split(self._batch_size):
                tries, own = pairs.T
                places = positions[own] + _PLACES * tries
                found = self._search(job, x[own], y[own], target[own, tries], places, exact)
                score[own, tries], success = found.score.cpu(), found.success.cpu()
                moved[own[found.moved.cpu()]] = True
                for number in tries[success | configured].unique():  # The first break is kept.
                    new = (tries == number) & (success | configured) & ~broken[own]
                    images[own[new]], broken[own[new]] = found.image[new, 0], success[new]
                    self._note(parameters, rows[own[new]], found.parameter[new, 0], x[own[new]])
        shown = (broken | configured) & (self.column.examples is not None)
        kept = self.judge.classifier.from_pixels(images[shown]).cpu()
        passes = torch.tensor([spent["forward"], spent["backward"]], device="cpu")
        lines = "\n".join(getattr(job, "messages", ())).encode()
        log = torch.tensor(list(lines), dtype=torch.uint8, device="cpu")
        return _Result(
            rows, score, moved, broken, rows[shown], kept, passes, log, *parameters.tensors()
        )

    def run(
        self,
        name: str,
        job: Search,
        chosen: Tensor | None = None,
        target: Tensor | None = None,
        exact: bool = False,
    ) -> Tensor:
        """Attack the chosen samples that still stand. Return their scores, and -inf for the rest.

        Args:
            name: Of the stage. Runs may share one.
            chosen: (N,), or (N, R) for R tries at each sample, each from noise of its own.
            target: Shaped like `chosen`.
            exact: Search in float32, whatever the evaluation's precision.
        """
        chosen = self.standing if chosen is None else chosen
        due = self.standing[:, None] & chosen.view(len(chosen), -1)
        target = (
            torch.zeros_like(due, dtype=torch.long) if target is None else target.reshape(due.shape)
        )
        scores, left = torch.full(due.shape, -torch.inf, device="cpu"), due.any(1)
        self._bar.set_postfix_str(name, refresh=False)
        self._bar.reset(int(left.sum()))

        def settle(result: _Result) -> None:
            left[result.rows], scores[result.rows] = False, result.score
            self.moved[result.rows] |= result.moved
            self.column.fell(name, result.rows[result.broken])
            self.messages |= dict.fromkeys(bytes(result.log.tolist()).decode().splitlines())
            self._spend(name, *result.passes.tolist())
            if self.column.examples is not None:
                self.column.examples[result.shown] = result.images
            self.column.parameters.extend(result.parameter_index, result.parameter_bytes)
            self._bar.update(len(result.rows))

        team, stored = self.judge.team, self.journal.read(self._runs)
        while done := team.from_leader(lambda: next(stored, None)):
            settle(_Result(**done))

        def attempt(rows: Tensor, x: Tensor, y: Tensor) -> _Result:
            return self._attempt(job, rows, x, y, due[rows], target[rows], exact)

        for result in self.judge.shared_out(left, self._batch_size, attempt):
            self.journal.write(self._runs, int(result.rows[0]), result._asdict())
            settle(result)
        self._runs += 1
        return scores.nan_to_num(-torch.inf, neginf=-torch.inf).view(chosen.shape)

    def gallery(self) -> Gallery | None:
        examples, chosen = self.column.examples, self.column.broken_by >= 0
        chosen &= chosen.cumsum(0) <= _GALLERY
        for rows, x, y in self.judge.batches(chosen, _GALLERY) if examples is not None else ():
            assert examples is not None
            result = self.judge.classifier.to_pixels(examples[rows].to(x.device)).clamp(0, 1)
            answers = self.judge.verdict(result, y)[1].argmax(1)
            return Gallery(*(t.cpu() for t in (rows, x, result, y, answers)))
        return None
