"""One call's work on a report: which columns to run, from what start, and when to save."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from tqdm.auto import tqdm

from fastrobust.attacks.configured import Adversary, Configured, threats_of
from fastrobust.engine import state
from fastrobust.engine.network import averaged, repeated
from fastrobust.engine.survey import forget_surveys
from fastrobust.evaluation import protocol, storage
from fastrobust.evaluation.column import MISCLASSIFIED, SKIPPED, STANDING, Column
from fastrobust.evaluation.judge import GRADIENT_DRAWS, Clean, Judge
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.request import ball_of, fingerprint, is_bounded, text_of
from fastrobust.evaluation.suites import run_suite, suite_for
from fastrobust.evaluation.trial import Trial
from fastrobust.threats import StAdv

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
    files: dict[Hashable, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path | None:
        """Only the first process writes."""
        return self.options.out if self.judge.team.leads else None

    def save(self) -> None:
        if self.folder:
            storage.save(self.folder, self.report.data(), self.report.columns, self.files)

    def begin(self, attack: Adversary, stored: Column | None, after: list[str]) -> Column:
        """A column to work on. Its images are the stored ones: only what stands gets a new one."""
        if stored:
            column = copy.deepcopy(replace(stored, examples=None))
            column.examples = stored.examples
            if set(stored.after) <= set(after):
                return column
            # It skipped samples that count now. Its breaks hold, but its suites must run again.
            column.broken_by[column.broken_by == SKIPPED], column.suites = STANDING, []
        else:
            codes = torch.where(self.report.correct, STANDING, MISCLASSIFIED).short()
            facts = ball_of(attack), is_bounded(attack), fingerprint(attack)
            column = Column(text_of(attack), codes, *facts)
            flows = (t for t in threats_of(attack) if isinstance(t, StAdv))
            column.notes += [threat.in_pixels(self.judge.source.first_image()) for threat in flows]
            if self.options.examples:
                shape = len(codes), *self.clean.shape
                column.examples = torch.empty(shape, dtype=torch.float32, device="cpu")
                for rows, x, _ in self.judge.batches(torch.ones_like(self.report.correct)):
                    column.examples[rows] = self.judge.classifier.from_pixels(x).cpu()
        column.after = after
        for other in after:
            column.broken_by[column.standing & ~self.report.columns[other].standing] = SKIPPED
        return column

    def fill(self, name: str, attack: Adversary, earlier: list[str]) -> None:
        options, columns = self.options, self.report.columns
        suite, stored = suite_for(attack, options.suite), columns.get(name)
        column = self.begin(attack, stored, earlier * (options.union_only and is_bounded(attack)))
        for other in columns if suite else ():
            column.inherit(other, columns[other])
        task = repr((name, column.attack, column.ball, column.fingerprint, suite))
        journal = storage.Journal(self.folder, task, column.standing)
        trial = Trial(self.judge, self.clean, attack, column, journal, self.bar)
        if suite not in column.suites if suite else not stored or stored.after != column.after:
            self.bar.set_description(name if name.isprintable() else repr(name), refresh=False)
            batches = -(-len(self.judge.source) // self.judge.batch_size)
            with repeated(batches * (_SUITE_RUNS if suite else getattr(attack, "restarts", 1))):
                run_suite(trial, suite)
            column.suites += [suite] if suite else []
            column.gallery, columns[name] = trial.gallery(), column
            for wider in columns.values():
                if wider.suites:
                    wider.inherit(name, column)
            self.report.pending[:] = [other for other in self.report.pending if other != name]
            self.save()
        trial.journal.discard()


def _check_names(stored: Report, attacks: Mapping[str, Adversary], out: Path) -> None:
    for name, attack in attacks.items():
        column, now = (
            stored.columns.get(name),
            (text_of(attack), ball_of(attack), fingerprint(attack)),
        )
        if column and (column.attack, column.ball, column.fingerprint) != now:
            change = "has other code or settings" if column.attack == now[0] else f"is {now[0]}"
            raise ValueError(
                f"In {out}, {name!r} is {column.attack}, but now it {change}. The folder is "
                "unchanged. Use another name, or another folder."
            )


def measure(
    judge: Judge,
    attacks: Mapping[str, Adversary],
    options: Options,
    members: dict[str, list[str]] | None = None,
    stored: Report | None = None,
) -> Report:
    """`evaluate`, on checked arguments and without issuing the warnings."""
    quiet = None if options.verbose and judge.team.leads else True
    with evaluating(judge), tqdm(unit="image", leave=False, disable=quiet) as bar:
        clean = judge.team.from_leader(judge.clean)
        settings = protocol.describe(judge, clean, options.examples)
        doubts = clean.doubts() + judge.source.doubts(clean.facts.output[0])
        report = stored or Report(clean.correct, {}, {}, settings, doubts)
        if stored and options.out:
            protocol.check_same(stored.protocol, settings, options.out)
            _check_names(stored, attacks, options.out)
        report.pending.extend(n for n in attacks if n not in [*report.columns, *report.pending])
        sitting, earlier = _Sitting(judge, clean, options, report, bar), list[str]()
        sitting.save()
        for name in _ordered(attacks):
            sitting.fill(name, attacks[name], earlier)
            earlier += [name] * is_bounded(attacks[name])
    wanted, groups = (
        {name: report.columns[name] for name in attacks},
        report.members | (members or {}),
    )
    named = {group: names for group, names in groups.items() if group not in report.columns}
    sitting.report = replace(report, columns=wanted | report.columns, members=named)
    sitting.save()
    judge.team.gather(None)  # So that the report is on disk when any process returns.
    return replace(report, columns=wanted, members=members or {}, pending=[])
