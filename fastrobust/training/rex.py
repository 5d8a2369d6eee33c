"""REx in one call, and the schedule that switches its penalty on."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fastrobust.attacks.pgd import PGD, Each
from fastrobust.checks import check_choice, check_count
from fastrobust.objectives.base import Objective
from fastrobust.objectives.domains import REx, Threats
from fastrobust.objectives.single import MSD, Clean
from fastrobust.threats.lp import is_fused
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.folder import History
from fastrobust.training.loop import check_options, train
from fastrobust.training.optimizers import reset_state

_PAPER_LR = 0.01


class RExSchedule(Callback):
    """Trains on clean data, then with a baseline in place of the objective's `REx`, then with it.

    Epochs are numbered from 1. Weights from before `start_epoch` are never kept as the best.

    Args:
        start_epoch: The first with the penalty. By default, the first after the pretraining and
            a quarter of the other epochs.
        baseline: ``"avg"`` or ``"msd"`` over REx's own attacks, or any objective.
        pretrain_epochs: How many are on clean data alone. They count towards the run's epochs.
        reset_optimizer: Drop the optimiser's momentum when the penalty starts.
    """

    def __init__(
        self,
        start_epoch: int | None = None,
        *,
        baseline: str | Objective = "avg",
        pretrain_epochs: int = 0,
        reset_optimizer: bool = True,
    ) -> None:
        if not isinstance(baseline, Objective):
            check_choice("baseline", baseline, ("avg", "msd"))
        if start_epoch is not None:
            start_epoch = max(check_count("start_epoch", start_epoch, least=0), 1)
        self.start_epoch, self.baseline = start_epoch, baseline
        self.pretrain_epochs = check_count("pretrain_epochs", pretrain_epochs, least=0)
        self.reset_optimizer = reset_optimizer

    def _start(self, epochs: int) -> int:
        rest = max(epochs - self.pretrain_epochs, 0)
        return self.start_epoch or self.pretrain_epochs + (rest + 2) // 4 + 1

    def check_fit(self, epochs: int) -> None:
        if not (clean := self.pretrain_epochs) < (start := self._start(epochs)) <= epochs:
            after = f"after the {clean} of pretraining and " * bool(clean)
            raise ValueError(
                f"The penalty would start in epoch {start}, but it must start {after}within the "
                f"run's {epochs}. Epochs are numbered from 1. Change start_epoch (in the papers' "
                "recipes, start) or epochs."
            )

    def _stand_in(self, rex: REx) -> Objective:
        if isinstance(self.baseline, Objective):
            return self.baseline
        if self.baseline == "avg":
            return rex.average()
        if odd := [a for a in rex.attacks if not (isinstance(a, PGD) and is_fused(a.threat))]:
            raise ValueError(
                f"baseline='msd' needs lp threats or PGD in them, but got {odd[0]!r}. Pass an "
                "objective of your own, such as baseline=MSD([L1(12), L2(0.5), Linf(8 / 255)])."
            )
        return MSD(rex.attacks, search_mode=rex.search_mode)

    def describe(self, run: Run) -> dict[str, str]:
        start, clean = self._start(run.epochs), self.pretrain_epochs
        spans = [
            ("clean", 1, clean),
            (self.baseline, clean + 1, start - 1),
            ("REx", start, run.epochs),
        ]
        phases = (
            f"{name} in epochs {first} to {last}" for name, first, last in spans if first <= last
        )
        return {"phases": ", ".join(phases) + ", keeping the momentum" * (not self.reset_optimizer)}

    def on_start(self, run: Run) -> None:
        whole, start = run.objective, self._start(run.epochs)
        if not isinstance(whole, Objective) or not any(isinstance(t, REx) for _, t in whole.terms):
            raise ValueError(f"RExSchedule needs an objective with a REx term, but got {whole!r}.")
        self.check_fit(run.epochs)
        parts = (w * (self._stand_in(t) if isinstance(t, REx) else t) for w, t in whole.terms)
        self._whole, self._before = (
            whole,
            Objective([pair for part in parts for pair in part.terms]),
        )
        run.keep_from = max(run.keep_from, (start - 1) * run.steps_per_epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return self._before.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before.load_state_dict(state)

    def on_resume(self, run: Run) -> None:
        if run.epoch <= self.pretrain_epochs:
            run.objective = Clean()
        else:
            run.objective = self._before if run.epoch < self._start(run.epochs) else self._whole

    def before_epoch(self, run: Run) -> None:
        self.on_resume(run)
        if run.epoch == self._start(run.epochs) and self.reset_optimizer:
            reset_state(run.optimizer)

    def after_epoch(self, run: Run, record: dict[str, Any]) -> None:
        later = "baseline" if run.epoch < self._start(run.epochs) else "rex"
        record["phase"] = "clean" if run.epoch <= self.pretrain_epochs else later

    def on_end(self, run: Run) -> None:
        run.objective = self._whole


def train_rex(
    model: nn.Module,
    data: Any,
    *,
    threats: Threats,
    beta: float = 10.0,
    start_epoch: int | None = None,
    baseline: str | Objective = "avg",
    pretrain_epochs: int = 0,
    reset_optimizer: bool = True,
    clean: bool = True,
    steps: Each[int] = None,
    step_size: Each[float] = None,
    search_mode: str = "eval",
    plus: Objective | None = None,
    validation: Any = 0.2,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> History:
    """Train with `REx` on `RExSchedule`, which describe the arguments. `options` go to `train`.

    SGD's rate is the paper's 0.01 unless `lr` is given.

    Args:
        plus: A further objective, such as ``0.5 * Variation(L2(0.5))``, added after pretraining.
        validation: As for `train`. The model ends with the weights, from `start_epoch` on, under
            which most of these samples withstood every threat.
    """
    check_options(train_rex, options)
    objective: Objective = REx(
        threats, beta=beta, clean=clean, steps=steps, step_size=step_size, search_mode=search_mode
    )
    if plus is not None:
        if not isinstance(plus, Objective):
            raise TypeError(f"plus must be an objective, such as a Variation, but got {plus!r}.")
        objective += plus
    schedule = RExSchedule(
        start_epoch,
        baseline=baseline,
        pretrain_epochs=pretrain_epochs,
        reset_optimizer=reset_optimizer,
    )
    if options.get("optimizer", "sgd") == "sgd" and options.get("lr") is None:
        options["lr"] = _PAPER_LR
    return train(
        model, data, objective, validation=validation, callbacks=[schedule, *callbacks], **options
    )
