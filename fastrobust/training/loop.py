"""The training loop."""

import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.checks import check_choice, check_count, suggest
from fastrobust.data.sources import Pair
from fastrobust.engine import state
from fastrobust.engine.classifier import as_classifier
from fastrobust.engine.network import repeated
from fastrobust.engine.survey import forget_surveys
from fastrobust.evaluation.request import Attacks
from fastrobust.objectives.base import Objective
from fastrobust.training.callbacks import Callback, Loss, Run, Warmup
from fastrobust.training.feed import Augment, Feed
from fastrobust.training.keeper import Keeper
from fastrobust.training.optimizers import (
    OptimizerChoice,
    SchedulerChoice,
    build_optimizer,
    scheduling,
)
from fastrobust.training.progress import Choices, Progress, describe

History = list[dict[str, Any]]

_GPU_CHECK_INTERVAL = 25  # Steps between looks at the loss. Each look stalls a GPU.


@contextmanager
def _training_mode(model: nn.Module) -> Iterator[None]:
    """Train mode, except for what the user has frozen.

    That is any submodule in eval mode inside a model in train mode. In a model that is in eval
    mode as a whole, it is each BatchNorm whose weights take no gradient.
    """
    with ExitStack() as stack:
        if not model.training:
            stack.enter_context(state.mode(model, training=True))
            for norm in model.modules():
                if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
                    norm.training &= norm.weight.requires_grad
        yield


def _update(
    run: Run, objective: Loss, feed: Feed, parts: Sequence[Pair], precision: str
) -> dict[str, Tensor]:
    classifier, seed = feed.source.classifier, state.resolve_seed(None)
    autocast = state.autocast(precision, parts[0][0].device)
    run.optimizer.zero_grad()
    if not isinstance(objective, Objective):
        losses, count = [], sum(len(x) for x, _ in parts)
        for x, y in parts:
            with autocast:
                loss = objective(run.model, classifier.from_pixels(x), y) * (len(x) / count)
            loss.backward()
            losses.append(loss.detach())
        measured = {"loss": torch.stack(losses).sum()}
    elif len(parts) > 1:
        with autocast:
            objective.accumulate(classifier, parts, seed)
        measured = objective.measured
    else:
        with autocast:
            loss = objective.loss(classifier, *parts[0], seed)
        loss.backward()
        measured = objective.measured
    run.optimizer.step()
    return measured


def _epochs(
    run: Run,
    feed: Feed,
    keeper: Keeper,
    schedule: tuple[Any, bool],
    callbacks: Sequence[Callback],
    precision: str,
) -> None:
    scheduler, per_update = schedule
    for run.epoch in range(1, run.epochs + 1):  # noqa: B020
        began = time.perf_counter()
        for callback in callbacks:
            callback.before_epoch(run)
        totals: dict[str, Any] = {}
        samples: Counter[str] = Counter()
        rate = float(run.optimizer.param_groups[0]["lr"])
        for parts in feed:
            for callback in callbacks:
                callback.before_step(run)
            (x, y), count = parts[0], sum(len(images) for images, _ in parts)
            keeper.observe(x, y)
            for name, value in _update(run, run.objective, feed, parts, precision).items():
                totals[name] = totals.get(name, 0) + value * count
                samples[name] += count
            run.step += 1
            if per_update:
                scheduler.step()
            if not x.is_cuda or run.step % _GPU_CHECK_INTERVAL == 0:
                keeper.check_finite(bool(totals["loss"].isfinite()))
        keeper.check_finite(bool(totals["loss"].isfinite()))
        if not per_update:
            scheduler.step()
        for callback in callbacks:
            callback.after_updates(run)
        record: dict[str, Any] = {"epoch": run.epoch, "lr": rate}
        record |= {name: float(total) / samples[name] for name, total in totals.items()}
        keeper.end_epoch(record)
        record["seconds"] = time.perf_counter() - began
        run.history.append(record)
        for callback in callbacks:
            callback.after_epoch(run, record)


def check_options(trainer: Callable, options: Iterable[str]) -> None:
    """Refuse a keyword that neither a trainer nor `train` has, naming the nearest."""
    known = [*inspect.signature(trainer).parameters, *inspect.signature(train).parameters]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{trainer.__name__} has no option {unknown[0]!r}.{suggest(unknown[0], known)}"
        )


def _place(model: nn.Module, device: str | torch.device | None) -> torch.device:
    if device is not None:
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but PyTorch sees no GPU. Use device='cpu'.")
        model.to(device)
    return as_classifier(model).device or torch.device("cpu")


def train(
    model: nn.Module,
    data: Any,
    objective: Loss,
    *,
    epochs: int = 200,
    batch_size: int | None = None,
    accumulate: int = 1,
    lr: float | None = None,
    weight_decay: float | None = None,
    optimizer: OptimizerChoice = "sgd",
    scheduler: SchedulerChoice = "step",
    augment: Augment = None,
    validation: Any = None,
    validation_threats: Attacks | None = None,
    keep: str = "best",
    device: str | torch.device | None = None,
    precision: str = "auto",
    seed: int | None = None,
    callbacks: Sequence[Callback] = (),
    verbose: bool = True,
) -> History:
    """Train a model in place, and return a dict of figures for each epoch.

    Args:
        data: A pair of tensors or arrays, a Dataset or a DataLoader.
        objective: An objective, or any function ``(model, x, y) -> loss``. A variation term gets
            the default `Warmup` unless `callbacks` has one.
        batch_size: 128, or the DataLoader's own.
        accumulate: Batches in each update. The loss is that of all their samples as one batch.
        optimizer: ``"sgd"`` (lr 0.1, momentum 0.9, weight decay 5e-4), ``"adam"`` or ``"adamw"``
            (PyTorch's defaults), an optimiser, or a function from the weights to one.
        scheduler: ``"step"`` cuts the rate tenfold at 50% and at 75% of the run. Also
            ``"cosine"``, ``"constant"``, or a scheduler or a function from the optimiser to one,
            which advances once an epoch (OneCycleLR and CyclicLR: once an update).
        augment: ``"crop_flip"``, ``"crop"``, ``"flip"``, or a function of a batch of pixels.
        validation: A fraction to hold out, or other data. It is attacked after each epoch with
            20 steps of PGD in each of the objective's threats, or else as `evaluate` would
            attack `validation_threats`.
        keep: With `validation`, end with the ``"best"`` weights under attack, or the ``"last"``.
        device: Where to move the model. By default it stays where it is.
        precision: ``"fp32"``, ``"bf16"``, or ``"auto"`` for bf16 on a GPU.
        seed: Fixes the whole run, and leaves the global generators untouched.

    Raises:
        FloatingPointError: If the loss turns NaN. The model gets its last sound weights back.
    """
    check_count("epochs", epochs)
    check_choice("keep", keep, ("best", "last"))
    if not callable(objective) or isinstance(objective, type):
        raise TypeError(f"Expected an objective such as AT(Linf(8 / 255)), but got {objective!r}.")
    callbacks = list(callbacks)
    if strangers := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise TypeError(f"A callback must be a fastrobust.Callback, but got {strangers[0]!r}.")
    if not any(isinstance(callback, Warmup) for callback in callbacks):
        callbacks.insert(0, Warmup())
    classifier, seed = as_classifier(model), state.resolve_seed(seed)
    device = _place(model, device)
    forget_surveys(classifier)
    precision = state.resolve_precision(precision, device)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(state.seeded(seed, device))
        feed = Feed(
            classifier, data, validation, batch_size, accumulate, augment, state.resolve_seed(None)
        )
        built = build_optimizer(optimizer, model, lr=lr, weight_decay=weight_decay)

        def extra_epoch(other: Loss) -> None:
            for parts in feed:
                _update(run, other, feed, parts, precision)

        run = Run(model, objective, built, epochs, len(feed), extra_epoch)
        schedule = stack.enter_context(scheduling(scheduler, built, run.steps))
        keeper = Keeper(run, feed, validation_threats, keep, precision, seed)
        if verbose:
            choices = Choices(scheduler, augment, keep, device, precision, seed)
            callbacks.append(Progress(describe(run, feed, callbacks, choices)))
        stack.enter_context(_training_mode(classifier.module))
        stack.enter_context(repeated(run.steps * accumulate))
        stack.callback(built.zero_grad)
        for callback in callbacks:
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        _epochs(run, feed, keeper, schedule, callbacks, precision)
        keeper.finish()
    return run.history
