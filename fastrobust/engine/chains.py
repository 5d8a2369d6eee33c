"""Finds the runs of nodes that one fused layer can replace: convolution, BatchNorm, add, ReLU."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fastrobust.engine.trace import Trace, is_add, is_call, is_relu

_CONV = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}
_NORM = {
    "input": None,
    "running_mean": None,
    "running_var": None,
    "weight": None,
    "bias": None,
    "training": False,
    "momentum": 0.1,
    "eps": 1e-5,
}


@dataclass
class Chain:
    """Consecutive nodes, each the only user of the one before. Any of the parts may be missing.

    Attributes:
        conv: The arguments of a convolution or linear layer.
        norm: The arguments of a BatchNorm in eval mode.
    """

    source: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)
    conv: dict[str, Any] | None = None
    norm: dict[str, Any] | None = None
    addend: fx.Node | None = None
    relu: bool = False


def _arguments(node: fx.Node, defaults: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments by name, if all but its input are stored tensors or constants."""
    named = defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
    computed: list[fx.Node] = []
    fx.map_arg([v for name, v in named.items() if name != "input"], computed.append)  # type: ignore[arg-type]
    return named if all(arg.op == "placeholder" for arg in computed) else None


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _conv(node: fx.Node, trace: Trace) -> dict[str, Any] | None:
    if not is_call(node, (F.conv2d, F.linear)) or (conv := _arguments(node, _CONV)) is None:
        return None
    weight = trace.values[conv["weight"]]
    if weight.ndim != trace.values[node].ndim or weight.ndim not in (2, 4) or not weight.numel():
        return None
    if conv["bias"] is not None and trace.values[conv["bias"]].shape != weight.shape[:1]:
        return None
    if conv["padding"] == "same":
        reach = [
            d * (k - 1) for d, k in zip(_pair(conv["dilation"]), weight.shape[2:], strict=True)
        ]
        if reach[0] % 2 or reach[1] % 2:
            return None
        conv["padding"] = reach[0] // 2, reach[1] // 2
    elif conv["padding"] == "valid":
        conv["padding"] = 0
    return conv | {name: _pair(conv[name]) for name in ("stride", "padding", "dilation")}


def _norm(node: fx.Node) -> dict[str, Any] | None:
    if not is_call(node, (F.batch_norm,)) or (norm := _arguments(node, _NORM)) is None:
        return None
    return None if norm["training"] else norm


def _is_activation(value: Tensor | None) -> bool:
    return value is not None and value.ndim in (2, 4) and value.dtype == torch.float32


def _addend(node: fx.Node, to: fx.Node, trace: Trace) -> fx.Node | None:
    """The other operand, if the node adds two activations of one shape."""
    if not is_add(node):
        return None
    other: Any = node.args[1] if node.args[0] is to else node.args[0]
    value = trace.values.get(other)
    fits = value is not None and _is_activation(value) and value.shape == trace.values[to].shape
    return other if fits and other is not to else None


def _chain(first: fx.Node, trace: Trace, taken: set[fx.Node]) -> Chain | None:
    source: Any = first.args[0] if first.args else first.kwargs.get("input")
    if not isinstance(source, fx.Node) or not _is_activation(trace.values.get(source)):
        return None
    chain = Chain(source)

    def following() -> fx.Node | None:
        users = list(chain.nodes[-1].users) if chain.nodes else [first]
        return users[0] if len(users) == 1 and users[0] not in taken else None

    if conv := _conv(first, trace):
        chain.conv = conv
        chain.nodes.append(first)
    if (node := following()) and (norm := _norm(node)):
        chain.norm = norm
        chain.nodes.append(node)
    if (node := following()) and (addend := _addend(node, [source, *chain.nodes][-1], trace)):
        chain.addend = addend
        chain.nodes.append(node)
    if (node := following()) and is_relu(node):
        chain.relu = True
        chain.nodes.append(node)
    return chain if chain.conv or chain.norm or len(chain.nodes) > 1 else None


def find_chains(graph: fx.Graph, trace: Trace) -> list[Chain]:
    """Every chain of a graph that has no visible writes, in the order in which they end."""
    chains: list[Chain] = []
    taken: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in taken and (chain := _chain(node, trace, taken)):
            chains.append(chain)
            taken.update(chain.nodes)
    return sorted(chains, key=lambda chain: chain.nodes[-1])
