"""Chooses what a column runs: a configured attack as it is, AutoAttack, or the fast suite."""

from dataclasses import replace

from fastrobust.attacks.autoattack import AutoAttack, members
from fastrobust.attacks.blind import Blind
from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.attacks.job import Job
from fastrobust.evaluation.fast import FALLEN_SHARE, run_fast
from fastrobust.evaluation.trial import Trial
from fastrobust.threats import Threat
from fastrobust.threats.lp import is_fused

SUITES = ("fast", "autoattack")
_QUERIES = 1000


def suite_for(attack: Adversary, suite: str) -> str | None:
    """None for a configured attack. AutoAttack knows only the lp balls."""
    if isinstance(attack, Configured):
        return None
    return suite if is_fused(attack) else "fast"


def _run_autoattack(trial: Trial, threat: Threat) -> None:
    facts, column = trial.clean.facts, trial.column
    listed, notes = members(threat, trial.clean.shape, facts.output[0], facts.random)
    column.notes += notes
    for member in listed:
        column.stage(member.name)
        trial.run(member.name, replace(member, seed=trial.judge.seed), exact=True)
    column.warnings += [f"AutoAttack says: {message}" for message in trial.messages]
    blind = "square"
    if not facts.random and listed[-1].name != blind:
        column.notes.append("this library's search without gradients stood in for it")
        trial.run(blind := "stand-in for square", Blind(threat, _QUERIES), exact=True)
    broken = sum(stage.broken for stage in column.stages if stage.name == blind)
    if broken > FALLEN_SHARE * len(trial.standing):
        column.warnings.append(
            f"AutoAttack's {blind} broke {broken} images that its gradients had not. That is a "
            "sign of masked gradients, so this accuracy may be too high."
        )


def _cover_dead_gradients(trial: Trial, threats: list[Threat]) -> None:
    if dead := int((trial.standing & ~trial.moved).sum()):
        for threat in threats:
            trial.run("without gradients", Blind(threat, _QUERIES), ~trial.moved, exact=True)
        got = "only a random search" if threats else "no attack"
        trial.column.warnings.append(
            f"{dead} images never had a usable gradient, and got {got}. That is a sign of masked "
            "gradients, so this accuracy may be far too high."
        )


def _run_configured(trial: Trial, attack: Configured) -> None:
    """Each restart attacks only the samples that the earlier ones left."""
    job = attack.job()
    if isinstance(job, Job):
        for attempt in job.attempts(trial.clean.facts.output[0]):
            trial.run(type(attack).__name__, replace(attempt, restarts=1, rivals=0))
    else:  # It may stop just past the boundary, where 16 bits cannot tell the sides apart.
        trial.run(type(attack).__name__, job, exact=True)
    _cover_dead_gradients(trial, list(attack.threats))


def run_suite(trial: Trial, suite: str | None) -> None:
    attack = trial.attack
    if isinstance(attack, AutoAttack):
        _run_autoattack(trial, attack.threat)
    elif isinstance(attack, Configured):
        _run_configured(trial, attack)
    elif suite == "autoattack":
        _run_autoattack(trial, attack)
    else:
        run_fast(trial, attack)
