"""One call's work on a report: which columns to run, from what start, and when to save."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from tqdm.auto import tqdm

from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.engine import state
from fastrobust.engine.network import averaged, repeated
from fastrobust.engine.survey import forget_surveys
from fastrobust.evaluation import protocol
from fastrobust.evaluation.column import MISCLASSIFIED, SKIPPED, STANDING, Column
from fastrobust.evaluation.judge import GRADIENT_DRAWS, Clean, Judge
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.request import ball_of, is_bounded, text_of
from fastrobust.evaluation.storage import Journal
from fastrobust.evaluation.suites import run_suite, suite_for
from fastrobust.evaluation.trial import Trial

_SUITE_RUNS = 30  # About how many searches of ten steps a suite is worth.


@dataclass(frozen=True)
class Options:
    """The keywords of `evaluate` that a `Judge` does not hold."""

    suite: str = "fast"
    union_only: bool = False
    examples: bool = False
    out: Path | None = None
    verbose: bool = False


@contextmanager
def evaluating(judge: Judge) -> Iterator[None]:
    classifier = judge.classifier
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(state.mode(classifier.module, training=False))
        stack.enter_context(state.buffers_restored(classifier.module))
        stack.enter_context(state.seeded(judge.seed, classifier.device or torch.device("cpu")))
        stack.enter_context(averaged(GRADIENT_DRAWS))
        forget_surveys(classifier)
        yield


def _ordered(attacks: Mapping[str, Adversary]) -> list[str]:
    """Configured attacks first, then by radius, so that each ball inherits what it contains."""

    def key(name: str) -> tuple[bool, float]:
        ball = ball_of(attacks[name])
        return not isinstance(attacks[name], Configured), ball[1] if ball else 0

    return sorted(attacks, key=key)


@dataclass
class _Sitting:
    judge: Judge
    clean: Clean
    options: Options
    report: Report
    bar: tqdm

    def blank(self, attack: Adversary, after: list[str]) -> Column:
        codes = torch.where(self.report.correct, STANDING, MISCLASSIFIED).short()
        for other in after:
            codes[(codes == STANDING) & ~self.report.columns[other].standing] = SKIPPED
        column = Column(text_of(attack), codes, ball_of(attack), is_bounded(attack), after=after)
        if self.options.examples:
            column.examples = torch.empty(
                len(codes), *self.clean.shape, dtype=torch.float32, device="cpu"
            )
            for rows, x, _ in self.judge.batches(torch.ones_like(self.report.correct)):
                column.examples[rows] = self.judge.classifier.from_pixels(x).cpu()
        return column

    def inherit(self, trial: Trial, name: str) -> None:
        """A break within a ball is also one within any ball of that norm that is no smaller."""
        mine = trial.column
        for other_name, other in self.report.columns.items():
            if mine.ball and other.ball and other_name != name:
                fits = other.ball[0] == mine.ball[0] and other.ball[1] <= mine.ball[1]
                rows = (mine.standing & (other.broken_by >= 0) & fits).nonzero()[:, 0]
                if len(rows):
                    trial.fell(f"as under {other_name}", rows)
                    if mine.examples is not None and other.examples is not None:
                        mine.examples[rows] = other.examples[rows]

    def fill(self, name: str, attack: Adversary, earlier: list[str]) -> None:
        options, stored = self.options, self.report.columns.get(name)
        suite, after = (
            suite_for(attack, options.suite),
            earlier * (options.union_only and is_bounded(attack)),
        )
        if stored and not set(stored.after) <= set(after):
            stored = None  # It skipped samples that count now.
        # The stored images are shared: only a sample that stands can get a new one.
        column = (
            copy.deepcopy(replace(stored, examples=None)) if stored else self.blank(attack, after)
        )
        column.examples = stored.examples if stored else column.examples
        trial = Trial(self.judge, self.clean, attack, column, self.bar)
        if suite:
            self.inherit(trial, name)
        due = suite not in column.suites if suite else not stored
        trial.journal = Journal(
            options.out, repr((name, column.attack, column.ball, suite)), column.standing
        )
        if due:
            self.bar.set_description(name if name.isprintable() else repr(name), refresh=False)
            batches = -(-len(self.judge.source) // self.judge.batch_size)
            with repeated(batches * (_SUITE_RUNS if suite else getattr(attack, "restarts", 1))):
                run_suite(trial, suite)
            column.suites += [suite] if suite else []
        if due or (stored and not torch.equal(column.broken_by, stored.broken_by)):
            column.gallery = trial.gallery()
            self.report.columns[name] = column
            if options.out:
                self.report.save(options.out)
        trial.journal.discard()


def _check_names(stored: Report, attacks: Mapping[str, Adversary], out: Path) -> None:
    for name, attack in attacks.items():
        column = stored.columns.get(name)
        if column and (column.attack, column.ball) != (text_of(attack), ball_of(attack)):
            raise ValueError(
                f"In {out}, {name!r} is {column.attack}, but now it is {text_of(attack)}. The "
                "folder is unchanged. Use another name, or another folder."
            )


def measure(
    judge: Judge,
    attacks: Mapping[str, Adversary],
    options: Options,
    members: dict[str, list[str]] | None = None,
    stored: Report | None = None,
) -> Report:
    """`evaluate`, on checked arguments and without issuing the warnings."""
    with (
        evaluating(judge),
        tqdm(unit="image", leave=False, disable=None if options.verbose else True) as bar,
    ):
        clean = judge.clean()
        report = Report(
            clean.correct, {}, {}, protocol.describe(judge, clean, options.examples), clean.doubts()
        )
        if stored and options.out:
            protocol.check_same(stored, report.protocol, clean, options.out)
            _check_names(stored, attacks, options.out)
            report = stored
        elif options.out:
            report.save(options.out)
        sitting, earlier = _Sitting(judge, clean, options, report, bar), list[str]()
        for name in _ordered(attacks):
            sitting.fill(name, attacks[name], earlier)
            earlier += [name] * is_bounded(attacks[name])
    wanted = {name: report.columns[name] for name in attacks}
    if options.out:
        replace(
            report, columns=wanted | report.columns, members=report.members | (members or {})
        ).save(options.out)
    return replace(report, columns=wanted, members=members or {})
