"""What a run prints: its settings, a bar with the time left, and a line for each epoch."""

from typing import Any

from tqdm.auto import tqdm

from fastrobust.training.callbacks import Callback, Run

_SHARES = ("accuracy", "validation_")


def _figure(name: str, value: float) -> str:
    text = f"{value:.1%}" if any(part in name for part in _SHARES) else f"{value:.4g}"
    return f"{name.replace('_', ' ')} {text}"


class Progress(Callback):
    """The bar appears on a terminal only, so each epoch's line gives the time left too."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings

    def on_start(self, run: Run) -> None:
        print(
            "\n".join(f"{name + ':':<12}{value}" for name, value in self._settings.items()),
            flush=True,
        )
        self._bar = tqdm(total=run.steps, unit="step", leave=False, disable=None)

    def before_step(self, run: Run) -> None:
        self._bar.update(run.step - self._bar.n)

    def after_epoch(self, run: Run, record: dict[str, Any]) -> None:
        figures = [
            _figure(k, v) for k, v in record.items() if isinstance(v, float) and k != "seconds"
        ]
        figures += ["collapsed to one class"] * record["collapsed"]
        left = tqdm.format_interval(record["seconds"] * (run.epochs - record["epoch"]))
        with tqdm.external_write_mode():
            print(
                f"epoch {record['epoch']}/{run.epochs}: {', '.join(figures)}; {left} left",
                flush=True,
            )

    def on_end(self, run: Run) -> None:
        self._bar.close()
        kept = [record["epoch"] for record in run.history if record["kept"]]
        if kept and kept[0] != run.epochs:
            print(f"Kept the weights of epoch {kept[0]}, the best in validation.", flush=True)
