"""Decides whether a model may take the fast path, by comparing that path with the model itself."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from fastrobust.engine import state
from fastrobust.engine.capture import Binding, Capture, UnsupportedError
from fastrobust.engine.classifier import Classifier, run_model
from fastrobust.engine.graphs import GraphCache
from fastrobust.engine.memo import has_backward_hooks, remember
from fastrobust.engine.rewrite import Forward, Rewritten
from fastrobust.engine.survey import probe_images
from fastrobust.engine.taps import Layer, tapped, uncompiled
from fastrobust.ops.backend import FallbackError

_PROBES = 5
_OUTPUT_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-3
# Folding and Winograd round differently, which flips a few ReLUs that sit at zero. Each flip
# moves a sample's gradient by up to a percent, and a large network has some in every sample.
_FUSED_GRADIENT_TOLERANCE = 5e-2
_RECAPTURES = 8


class MismatchError(UnsupportedError):
    """The graph is not the model's function at every batch size, so batches must stay as given."""


@dataclass(eq=False)
class Plan:
    """A checked rewrite of one captured graph, with the CUDA graphs made from it, if it can be."""

    rewritten: Rewritten
    graphs: GraphCache | None
    _autocast_errors: dict[torch.dtype, str] = field(default_factory=dict)

    def check_autocast(self, binding: Binding, x: Tensor) -> None:
        """The graph was captured in float32, and may have that dtype written into it."""
        dtype = state.autocast_dtype(x.device)
        if dtype is not None and dtype not in self._autocast_errors:
            try:
                _respond(self.rewritten.forward(binding), probe_images(x, _PROBES).requires_grad_())
                self._autocast_errors[dtype] = ""
            except (torch.OutOfMemoryError, FallbackError):
                raise
            except RuntimeError as error:
                self._autocast_errors[dtype] = str(error)
        if dtype is not None and self._autocast_errors[dtype]:
            raise UnsupportedError(
                f"its graph fails under autocast: {self._autocast_errors[dtype]}"
            )


def plain_forward(classifier: Classifier, layers: Sequence[Layer]) -> Forward:
    module, arguments = classifier.module, classifier.arguments()

    def forward(images: Tensor) -> list[Tensor]:
        with tapped(module, layers) as taps, uncompiled():
            return run_model(module, images, *arguments, taps)

    return forward


def _respond(forward: Forward, probe: Tensor) -> tuple[list[Tensor], Tensor]:
    """The outputs, and the input gradient of a fixed random mixture of them."""
    with state.seeded(0, probe.device):
        outputs = forward(probe)
        mixture = sum((out * torch.randn(out.shape, device=out.device)).sum() for out in outputs)
    if not isinstance(mixture, Tensor) or not mixture.requires_grad:
        return outputs, torch.zeros_like(probe)
    (grad,) = torch.autograd.grad(mixture, probe, materialize_grads=True)
    return [out.detach() for out in outputs], grad


def _compare(
    got: tuple[list[Tensor], Tensor], want: tuple[list[Tensor], Tensor], tolerance: float
) -> str | None:
    for mine, theirs in zip(got[0], want[0], strict=True):
        mine, theirs = (
            t.nan_to_num(torch.nan, neginf=0) for t in (mine, theirs)
        )  # Masked classes.
        if not (mine - theirs).abs().max() <= _OUTPUT_TOLERANCE * theirs.abs().max():
            return "outputs"
    error, length = (g.flatten(1).double().norm(dim=1) for g in (got[1] - want[1], want[1]))
    return None if (error <= tolerance * length).sum() > len(error) // 2 else "gradients"


def _waits_for_host(binding: Binding, probe: Tensor) -> bool:
    """Whether a pass needs the CPU's attention, which a CUDA graph cannot give."""
    if any(isinstance(value, Tensor) and value.device != probe.device for value in binding.inputs):
        return True
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            _respond(lambda images: binding.call(binding.graph, images), probe)
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _make_plan(binding: Binding, plain: Forward, x: Tensor) -> Plan:
    probe = probe_images(x, _PROBES).requires_grad_()
    with state.exact(x.device):
        want = _respond(plain, probe)
        try:
            captured = _respond(lambda images: binding.call(binding.graph, images), probe)
            if part := _compare(captured, want, _GRADIENT_TOLERANCE):
                raise MismatchError(f"its captured graph gives other {part} than it does")
            with state.seeded(0, x.device):
                rewritten = Rewritten(binding, probe)
            fused = _respond(rewritten.forward(binding), probe)
        except (torch.OutOfMemoryError, FallbackError, UnsupportedError):
            raise
        except Exception as error:  # The model itself has just run, so the plain path will work.
            raise UnsupportedError(f"its rewritten graph fails: {error!r}") from None
        if part := _compare(fused, want, _FUSED_GRADIENT_TOLERANCE):
            raise UnsupportedError(f"the fused layers give other {part} than it does")
        graphable = x.is_cuda and not _waits_for_host(binding, probe)
    return Plan(rewritten, GraphCache() if graphable else None)


@dataclass
class _Planner:
    """A model's plans: one for each graph that its attributes have led to."""

    capture: Capture
    plans: "WeakKeyDictionary[fx.GraphModule, Plan]" = field(default_factory=WeakKeyDictionary)
    refusal: tuple[type[UnsupportedError], str] | None = None
    recaptures: int = 0

    def plan(
        self, classifier: Classifier, x: Tensor, layers: Sequence[Layer]
    ) -> tuple[Plan, Binding]:
        if has_backward_hooks(classifier.module):
            raise UnsupportedError("it has backward hooks")
        if classifier.arguments()[2] != torch.float32:
            raise UnsupportedError("its weights are not float32")
        self.capture.make_room()
        binding = self.capture.bind(classifier, x)
        if binding.graph in self.plans:
            self.recaptures = 0
            return self.plans[binding.graph], binding
        self.recaptures += 1
        if self.recaptures > _RECAPTURES:
            raise UnsupportedError("it changes between one search and the next, every time")
        with state.buffers_restored(classifier.module):
            plan = _make_plan(binding, plain_forward(classifier, layers), x)
        self.plans[binding.graph] = plan
        if self.capture.bind(classifier, x).graph is not binding.graph:
            raise UnsupportedError("it changes its own attributes while it runs")
        return plan, binding


def plan_for(classifier: Classifier, x: Tensor, layers: Sequence[Layer]) -> tuple[Plan, Binding]:
    """The plan for a model in eval mode, and its live weights.

    Raises:
        UnsupportedError: With the reason. It is remembered, since finding it takes a second.
    """
    planner = remember(classifier, x, ("plan", *layers), lambda: _Planner(Capture(layers)))
    if planner.refusal is None:
        try:
            plan, binding = planner.plan(classifier, x, layers)
        except UnsupportedError as error:
            planner.refusal = type(error), str(error)
        else:
            plan.check_autocast(binding, x)
            return plan, binding
    kind, reason = planner.refusal
    raise kind(reason)
