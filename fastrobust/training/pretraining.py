"""Clean epochs before a run's own."""

from fastrobust.checks import check_count
from fastrobust.objectives.single import Clean
from fastrobust.training.callbacks import Callback, Run
from fastrobust.training.optimizers import reset_state


class Pretraining(Callback):
    """Trains on clean data before the first epoch, at the first rate, and then drops the momentum.

    These epochs are outside the run's count and schedule. If they are interrupted, they start anew.
    """

    def __init__(self, epochs: int) -> None:
        self.epochs = check_count("The epochs of pretraining", epochs, least=0)

    def describe(self, run: Run) -> dict[str, str]:
        return {"before": f"{self.epochs} epochs on clean data"} if self.epochs else {}

    def on_resume(self, run: Run) -> None:
        """All that it does is in the weights, so the run may stop within an epoch."""

    def before_epoch(self, run: Run) -> None:
        if run.epoch == 1 and self.epochs:
            for _ in range(self.epochs):
                run.extra_epoch(Clean())
            reset_state(run.optimizer)
