"""`train`: checks a run's settings, and puts its parts together."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastrobust.checks import check_amount, check_count, suggest
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, as_classifier
from fastrobust.engine.network import repeated
from fastrobust.engine.survey import forget_surveys
from fastrobust.evaluation.request import Attacks
from fastrobust.files import owning
from fastrobust.models.weights import fitted, read, savable
from fastrobust.objectives.base import Objective
from fastrobust.team import ALONE, Team, everyone, own_device
from fastrobust.training.callbacks import Callback, Loss, Run, Warmup
from fastrobust.training.epochs import Epochs, Saving
from fastrobust.training.feed import Augment, Feed
from fastrobust.training.folder import Folder, History
from fastrobust.training.keeper import Keeper, Watch
from fastrobust.training.modes import training_mode
from fastrobust.training.optimizers import (
    Milestones,
    Named,
    OptimizerChoice,
    SchedulerChoice,
    build_optimizer,
    scheduling,
)
from fastrobust.training.progress import Choices, Progress, describe
from fastrobust.training.settings import run_settings
from fastrobust.training.updates import Updater


def check_options(trainer: Callable, options: Iterable[str]) -> None:
    """Refuse a keyword that neither a trainer nor `train` has, naming the nearest."""
    known = [*inspect.signature(trainer).parameters, *inspect.signature(train).parameters]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{trainer.__name__} has no option {unknown[0]!r}.{suggest(unknown[0], known)}"
        )


def place(model: nn.Module, device: str | torch.device | None) -> torch.device:
    if device is not None:
        try:
            target = own_device(device)
        except RuntimeError:
            raise ValueError(
                f"device must be like 'cpu' or 'cuda:0', but got {device!r}."
            ) from None
        if target.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device is {device!r}, but PyTorch sees no GPU. Use device='cpu'.")
        model.to(target)
    return as_classifier(model).device or torch.device("cpu")


def _checked_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    callbacks = list(callbacks)
    if strangers := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise TypeError(f"A callback must be a fastrobust.Callback, but got {strangers[0]!r}.")
    warm = any(isinstance(callback, Warmup) for callback in callbacks)
    return callbacks if warm else [Warmup(), *callbacks]


def _team(classifier: Classifier, device: torch.device) -> Team:
    parallel = classifier.parallel
    return everyone(device) if parallel is None else Team.of(device, parallel.process_group)


def _learnt(model: nn.Module, objective: Loss, optimizer: Optimizer) -> list[Tensor]:
    owners = [owner for owner in (model, objective) if isinstance(owner, nn.Module)]
    held = (t for owner in owners for t in (*owner.parameters(), *owner.buffers()))
    stepped = (weight for group in optimizer.param_groups for weight in group["params"])
    return list(dict.fromkeys([*held, *stepped]))


def _result(folder: Folder, model: nn.Module, team: Team, verbose: bool) -> History:
    weights = team.from_leader(lambda: read(folder.path)[0])
    model.load_state_dict(fitted(model, weights, folder.path))
    if verbose:
        print(f"The run in {folder.path} is finished. Its weights are loaded.", flush=True)
    return folder.index["history"]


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
    clip_norm: float | None = None,
    clip_value: float | None = None,
    freeze: str | Sequence[str] = (),
    average: float | None = None,
    augment: Augment = None,
    validation: Any = None,
    validation_limit: int | None = None,
    validation_threats: Attacks | None = None,
    unseen: Attacks | None = None,
    unseen_every: int = 1,
    keep: str = "best",
    device: str | torch.device | None = None,
    precision: str = "auto",
    out: str | os.PathLike | None = None,
    save_seconds: float = 60,
    checkpoint_every: int | None = None,
    distributed: bool = True,
    seed: int | None = None,
    callbacks: Sequence[Callback] = (),
    verbose: bool = True,
) -> History:
    """Train a model in place, and return a dict of figures for each epoch.

    Args:
        data: A pair of tensors or arrays, a Dataset or a DataLoader.
        objective: An objective, or any function ``(model, x, y) -> loss``. A variation term gets
            the default `Warmup` unless `callbacks` has one.
        batch_size: 128, or the DataLoader's own. Several processes divide it among them.
        accumulate: Batches in each update. The loss is that of all their samples as one batch.
        optimizer: ``"sgd"`` (lr 0.1, momentum 0.9, weight decay 5e-4), ``"adam"`` or ``"adamw"``
            (PyTorch's defaults), an optimiser, or a function from the weights to one.
        scheduler: ``"step"`` cuts the rate tenfold at 50% and at 75% of the run. Also
            ``"cosine"``, ``"constant"``, `Milestones`, or a scheduler or a function from the
            optimiser to one, which advances once an epoch (OneCycleLR and CyclicLR: each update).
        clip_norm: The most that the gradient's l2 norm may be; `clip_value` bounds each entry.
        freeze: Names of submodules whose weights and statistics stay as they are.
        average: The decay of a moving average of the weights, which is what is validated and kept.
        augment: ``"crop_flip"``, ``"crop"``, ``"flip"``, ``"zero_crop_flip"``,
            ``"zero_crop_flip_rotate"``, or a function of a batch of pixels.
        validation: A fraction to hold out, or other data. It is attacked after each epoch with
            20 steps of PGD in each of the objective's threats, or else as `evaluate` would
            attack `validation_threats`.
        validation_limit: Attack only so many of those samples.
        unseen: Further threats to follow on the validation data, every `unseen_every` epochs.
            They have no say in which weights are kept.
        keep: With `validation`, end with the ``"best"`` weights under attack, or the ``"last"``.
        device: Where to move the model. By default it stays where it is.
        precision: ``"fp32"``, ``"bf16"``, or ``"auto"`` for bf16 on a GPU, and for an
            `Objective` on a CPU with AMX.
        out: A folder for the result, the metrics and a checkpoint, which is renewed after each
            epoch and every `save_seconds`. The same call continues from it.
        checkpoint_every: Also keep the weights of every so many epochs.
        distributed: Share the run among the processes of ``torchrun``, if there are several.
        seed: Fixes the whole run, and leaves the global generators untouched.

    Raises:
        FloatingPointError: If the loss turns NaN. The model gets its last sound weights back.
    """
    epochs, callbacks = check_count("epochs", epochs), _checked_callbacks(callbacks)
    if not callable(objective) or isinstance(objective, type):
        raise TypeError(f"Expected an objective such as AT(Linf(8 / 255)), but got {objective!r}.")
    if checkpoint_every is not None:
        check_count("checkpoint_every", checkpoint_every)
        if out is None:
            raise ValueError("checkpoint_every needs a folder to write to. Pass out= too.")
    intervals = check_amount("save_seconds", save_seconds), checkpoint_every
    classifier, path = as_classifier(model), None if out is None else Path(out).expanduser()
    device = place(model, device)
    team = _team(classifier, device) if distributed else ALONE
    classifier = classifier.local() if distributed else classifier
    module, verbose = classifier.module, verbose and team.leads
    forget_surveys(classifier)
    if path:
        savable(module)
    usual = state.resolve_precision(precision, device, isinstance(objective, Objective))
    with ExitStack() as stack:
        team.from_leader(lambda: stack.enter_context(owning(path)))
        folder = team.from_leader(lambda: Folder(path) if path else None)
        # A run goes on as it began, though another kind of CPU would choose otherwise.
        if folder and precision == "auto" and device.type == "cpu":
            usual = folder.began_with("precision") or usual
        precision = team.from_leader(lambda: usual) if precision == "auto" else precision
        given = folder.began_with("seed") if folder and seed is None else seed
        seed = team.from_leader(lambda: state.resolve_seed(given))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(state.seeded(seed, device))
        stack.enter_context(training_mode(module, freeze))
        order = state.resolve_seed(None)
        held = validation, validation_limit
        feed = Feed(classifier, data, *held, batch_size, accumulate, augment, order, team)
        built = build_optimizer(optimizer, model, lr=lr, weight_decay=weight_decay)

        def extra_epoch(other: Loss) -> None:
            for share in feed.updates():
                update(run, other, share)

        run = Run(model, objective, built, epochs, len(feed), extra_epoch, path, team.rank)
        stepper, per_update = stack.enter_context(scheduling(scheduler, built, epochs, len(feed)))
        watch = Watch(validation_threats, unseen, unseen_every, keep, average)
        keeper, stored = Keeper(run, feed, watch, precision, seed, team), None
        update = Updater(classifier, team, precision, clip_norm, clip_value)
        if folder or team.size > 1:
            others: dict[str, Any] = {"augment": augment, "keep": keep, "average": average}
            others |= {"clip_norm": clip_norm, "clip_value": clip_value}
            others |= {"precision": precision, "seed": seed}
            named = scheduler if isinstance(scheduler, Named) else stepper
            named = repr(named) if isinstance(named, Milestones) else named
            settings = run_settings(run, feed, named, callbacks, keeper.attacks, **others)
            team.check_agreed(settings.binding, "training run")
            stored = team.from_leader(lambda: folder.open(settings) if folder else None)
            if folder and folder.finished:
                return _result(folder, module, team, verbose)
            team.follow([*_learnt(module, objective, built), *keeper.average.values])
        if verbose:
            choices = Choices(scheduler, augment, keep, device, precision, seed, team.size)
            callbacks.append(Progress(describe(run, feed, callbacks, choices)))
        stack.enter_context(repeated(run.steps * accumulate))
        stack.callback(built.zero_grad)
        for callback in callbacks:
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        saving = Saving(folder, *intervals) if folder and team.leads else None
        loop = Epochs(run, objective, feed, update, keeper, stepper, per_update, callbacks, saving)
        if stored:
            loop.load_state_dict(stored)
        else:
            team.from_leader(loop.save)
        loop.run_all()
        team.gather(None)  # So that the result is on disk when any process returns.
    return run.history
