"""Runs a captured graph once to see what its nodes do, and removes its in-place operations."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fastrobust.engine.calls import RELUS
from fastrobust.engine.capture import UnsupportedError

_RELUS = {*RELUS, "relu", "relu_"}
_ADDS = {operator.add, operator.iadd, torch.add, "add", "add_"}


def is_call(node: fx.Node, targets: Any) -> bool:
    return node.op in ("call_function", "call_method") and node.target in targets


def is_relu(node: fx.Node) -> bool:
    return is_call(node, _RELUS) and bool(node.args)


def is_add(node: fx.Node) -> bool:
    return is_call(node, _ADDS) and len(node.args) == 2 and not node.kwargs


@dataclass
class Trace:
    """What one run showed.

    Attributes:
        values: Each node's tensor.
        writes: The inputs that a node changed in place.
        switches_modes: Whether the graph turns gradients or autocast on or off for a part of it.
    """

    values: dict[fx.Node, Tensor] = field(default_factory=dict)
    writes: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    switches_modes: bool = False

    def aliases(self, node: fx.Node) -> list[fx.Node]:
        storage = self.values[node].untyped_storage()
        return [other for other, value in self.values.items() if value.untyped_storage() is storage]


class Tracer(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.trace = Trace()

    def run_node(self, n: fx.Node) -> Any:
        values = self.trace.values
        versions = {arg: values[arg]._version for arg in n.all_input_nodes if arg in values}
        result = super().run_node(n)
        if isinstance(result, Tensor):
            values[n] = result
        if written := [arg for arg, version in versions.items() if values[arg]._version != version]:
            self.trace.writes[n] = written
        if not torch.is_grad_enabled() or "autocast" in getattr(n.target, "__name__", ""):
            self.trace.switches_modes = True
        return result


def remove_writes(graph: fx.Graph, trace: Trace) -> bool:
    """Leave no write that another node could see, so that nodes can be moved and merged.

    Returns:
        Whether that was possible. If it was not, the graph still computes the same function.
    """
    for changed in trace.writes.values():
        if any(alias.op == "placeholder" for arg in changed for alias in trace.aliases(arg)):
            raise UnsupportedError("it changes its own weights or buffers while it runs")
        if len(changed) > 1:
            return False
    for node, (written,) in trace.writes.items():
        shared = trace.aliases(written)
        target = next(arg for arg in node.all_input_nodes if arg in shared)
        others = [alias for alias in shared if alias < node and alias is not target]
        if any(user > node for alias in others for user in alias.users):
            return False
        if is_relu(node) or is_add(node):
            node.op, node.kwargs = "call_function", {}
            node.target, node.args = (
                (operator.add, node.args) if is_add(node) else (torch.relu, node.args[:1])
            )
            result = node
        elif others or len(target.users) > 1:
            with graph.inserting_before(node):
                result = graph.call_method("clone", (target,))
            trace.values[result] = trace.values[target]
        else:
            continue
        for user in [user for user in target.users if user > result]:
            user.replace_input_with(target, result)
    return True
