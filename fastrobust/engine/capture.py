"""Captures a model as a graph with Dynamo, and asks it before each search if the graph still holds.

Dynamo keeps custom backward functions and guards on attributes, which the other tracers do not.
Its compiled function is never used to compute: calling it only checks the guards and hands over
the graph with its live weights.
"""

import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fastrobust.engine.classifier import Classifier, run_model
from fastrobust.engine.taps import Layer, tapped


class UnsupportedError(Exception):
    """The model has to take the plain path, for the reason given."""


@dataclass(frozen=True)
class Binding:
    """A graph and the current values of its inputs.

    Attributes:
        images: Which input is the batch of images.
        sizes: Which inputs are the batch size.
        order: Where the logits and each tapped layer are among the graph's outputs.
    """

    graph: fx.GraphModule
    inputs: list[Any]
    images: int
    sizes: list[int]
    order: list[int]

    def call(self, graph: Callable, images: Tensor, *extra: Any) -> list[Tensor]:
        """Run `graph`, which takes the captured graph's inputs and then `extra`."""
        inputs = list(self.inputs)
        inputs[self.images] = images
        for position in self.sizes:
            inputs[position] = len(images)
        outputs = graph(*inputs, *extra)
        return [outputs[position] for position in self.order]


def _backend(handed: list[tuple], outputs: int) -> Callable:
    def fastrobust(graph: fx.GraphModule, examples: list[Any]) -> Callable:
        if len(graph.graph.output_node().args[0]) != outputs:  # type: ignore[arg-type]
            raise UnsupportedError("it stores tensors while it runs")
        sizes = [i for i, example in enumerate(examples) if isinstance(example, torch.SymInt)]

        def hand_over(*inputs: Any) -> list[Tensor]:
            markers = [torch.empty(0) for _ in range(outputs)]
            handed.append((graph, inputs, sizes, markers))
            return markers

        return hand_over

    return fastrobust


def _position(value: Tensor, among: Sequence[Any]) -> int:
    for position, other in enumerate(among):
        if other is value:
            return position
    raise UnsupportedError("its output does not come from its input")


class Capture:
    """The graphs of one model, image shape and set of tapped layers."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._handed: list[tuple] = []
        self._renew()

    def _renew(self) -> None:
        # Dynamo caches by code object, so a private copy spends nobody else's compilations.
        clone = types.FunctionType(run_model.__code__.replace(), run_model.__globals__)
        backend = _backend(self._handed, 1 + len(self._layers))
        self._function = torch.compile(clone, backend=backend, fullgraph=True, dynamic=False)
        self._graphs: set[fx.GraphModule] = set()

    def make_room(self) -> None:
        """Start afresh if two more graphs would pass the limit at which Dynamo stops compiling."""
        if len(self._graphs) + 2 > torch._dynamo.config.recompile_limit:
            self._renew()

    def bind(self, classifier: Classifier, x: Tensor) -> Binding:
        """The graph of the model as it is now, on a batch of `x`'s size.

        Raises:
            UnsupportedError: If the model is not one graph.
        """
        module = classifier.module
        blank = x.new_zeros(max(len(x), 2), *x.shape[1:]).requires_grad_()
        torch._dynamo.mark_dynamic(blank, 0)
        try:
            with tapped(module, self._layers) as taps, torch.autocast(x.device.type, enabled=False):
                outputs = self._function(module, blank, *classifier.arguments(), taps)
        except Exception as error:  # Dynamo's errors share no base class.
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise UnsupportedError(f"it cannot be captured as one graph: {cause}") from None
        if not self._handed:
            raise UnsupportedError("torch.compile is switched off")
        graph, inputs, sizes, markers = self._handed.pop()
        self._graphs.add(graph)
        if any(inputs[position] != len(blank) for position in sizes):
            raise UnsupportedError("it has dynamic sizes other than the batch's")
        order = [_position(output, markers) for output in outputs]
        references = [weakref.ref(marker) for marker in markers]
        del outputs, markers
        if any(reference() is not None for reference in references):
            raise UnsupportedError("it stores tensors while it runs")
        return Binding(
            graph,
            [value.detach() if isinstance(value, Tensor) else value for value in inputs],
            _position(blank, inputs),
            sizes,
            order,
        )
