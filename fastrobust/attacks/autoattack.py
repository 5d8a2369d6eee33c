"""AutoAttack (Croce and Hein, 2020) itself, from the pyautoattack package, on the fast path."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Standalone
from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found, Procedure
from fastrobust.engine import state
from fastrobust.engine.accelerated import as_module
from fastrobust.engine.network import Network
from fastrobust.threats.base import Threat
from fastrobust.threats.lp import L1, check_ball

_SQUARE_SIDE = 6  # Its start in l1 and l2 lays five tiles along a side, and windows need room.
_OUTWARD = 1.01


def package() -> Any:
    import pyautoattack  # Slow to import.

    return pyautoattack


class _Collector(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage().partition(" See flags_doc")[0])


@contextmanager
def _contained(messages: list[str], device: torch.device) -> Iterator[None]:
    """AutoAttack reseeds every generator, clears the trace function, logs and prints."""
    logger, handler, tracer = logging.getLogger("auto-attack"), _Collector(messages), sys.gettrace()
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    calls = package().checks.funcs  # Counted across models, so one would taint the next.
    calls.update(dict.fromkeys(calls, 0))
    gpus = range(torch.cuda.device_count())
    try:
        with (
            torch.random.fork_rng(gpus, device_type="cuda"),
            state.exact(device),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        sys.settrace(tracer)
        logger.removeHandler(handler)
        logger.propagate = propagates


@dataclass(frozen=True)
class Member(Procedure):
    """One of AutoAttack's attacks. What it logs as warnings gathers in `messages`.

    Attributes:
        seed: AutoAttack's own. Without it, one comes from the search's noise.
    """

    threat: Threat
    name: str
    seed: int | None = None
    messages: list[str] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return 1000

    def _attack(self, model: nn.Module, network: Network, x: Tensor, seed: int) -> Any:
        attack = package().AutoAttack(
            model,
            norm=type(self.threat).__name__,
            eps=self.threat.eps,
            version="rand" if network.facts.random else "standard",
            seed=seed,
            device=x.device,
        )
        attack.attacks_to_run, attack.verbose = [self.name], False
        if network.draws > 1:  # The network averages already.
            attack.apgd.eot_iter = 1
        for targeted in (attack.apgd_targeted, attack.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, network.facts.output[0] - 1)
        return attack

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        images, margin = x if x.ndim == 4 else x.view(len(x), 1, 1, -1), Misclassify("margin")
        with _contained(self.messages, x.device), as_module(network, x) as model:
            seed = int(keys[0, 0]) % 2**31 if self.seed is None else self.seed
            attack = self._attack(model, network, x, seed)
            z = attack.run_standard_evaluation(images.clone(), y, batch_size=len(x))[0]
            z = z.detach().reshape(x.shape).nan_to_num(0)

            def visit(point: Tensor) -> Found:
                point = self.threat.project(point, x)
                score, success = margin.measure(model(point).detach(), y, y)
                return Found.of(point, score, success, torch.ones_like(success))

            # FAB ends within rounding of the boundary, where the recheck could go either way.
            return visit(z).better(visit(x.lerp(z, _OUTWARD)))


def members(
    threat: Threat, shape: torch.Size, classes: int, random: bool
) -> tuple[list[Member], list[str]]:
    """The members that can run on such images, and a note on each departure from the standard."""
    names, notes = ["apgd-ce", "apgd-t", "fab-t", "square"], []
    if random:
        names = ["apgd-ce", "apgd-dlr"][: 1 + (classes > 2)]
        notes.append(f"the model is random, so its rand version ran: {' and '.join(names)}")
    elif classes < 4:
        names[1:2] = ["apgd-dlr"] * (classes == 3)
        fate = "apgd-dlr replaced apgd-t" if classes == 3 else "apgd-t was skipped"
        notes.append(f"{fate}, whose loss needs 4 classes")
    if not random and classes < 10:
        fewer = (
            "apgd-t and fab-t" if 4 <= classes < (6 if isinstance(threat, L1) else 10) else "fab-t"
        )
        notes.append(f"{fewer} had only {classes - 1} target classes")
    if "square" in names and (len(shape) != 3 or min(shape[1:]) < _SQUARE_SIDE):
        names.remove("square")
        notes.append(f"square was skipped, as it needs images of {_SQUARE_SIDE} pixels a side")
    return [Member(threat, name) for name in names], notes


@dataclass(frozen=True, repr=False)
class AutoAttack(Standalone):
    """Standard AutoAttack in an lp ball, always in float32. An unbroken image comes back clean."""

    threat: Threat

    def __post_init__(self) -> None:
        check_ball("AutoAttack", self.threat)

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (self.threat,)

    @property
    def passes(self) -> int:
        return 1000

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        facts, standing = network.facts, torch.ones_like(y, dtype=torch.bool)
        z, score, (listed, notes) = (
            x.clone(),
            x.new_zeros(len(x)),
            members(self.threat, x.shape[1:], facts.output[0], facts.random),
        )
        for member in listed:
            if standing.any():
                rows = standing.nonzero()[:, 0]
                found = member.run(network, x[rows], y[rows], keys)
                z[rows], score[rows], standing[rows] = (
                    found.image[:, 0],
                    found.score,
                    ~found.success,
                )
                notes += member.messages
        for note in dict.fromkeys(notes):
            warnings.warn(f"AutoAttack: {note}", stacklevel=2)
        return Found.of(z, score, ~standing, torch.ones_like(standing))
