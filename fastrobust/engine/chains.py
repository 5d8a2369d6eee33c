"""Finds the runs of nodes that one fused layer can replace: convolution, BatchNorm, add, ReLU."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fastrobust.engine import calls
from fastrobust.engine.trace import Trace, is_add, is_call, is_relu
from fastrobust.ops import layers


@dataclass
class Chain:
    """Consecutive nodes, each the only user of the one before. Any of the parts may be missing.

    Attributes:
        conv: The arguments of a convolution or linear layer.
        norm: The arguments of a BatchNorm in eval mode.
        window: A max-pool's, which is a chain by itself.
    """

    source: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)
    conv: dict[str, Any] | None = None
    norm: dict[str, Any] | None = None
    addend: fx.Node | None = None
    relu: bool = False
    window: layers.Window | None = None


def _arguments(node: fx.Node, defaults: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments by name, if all but its input are stored tensors or constants."""
    named = calls.named(defaults, node.args, node.kwargs)
    computed: list[fx.Node] = []
    fx.map_arg([v for name, v in named.items() if name != "input"], computed.append)  # type: ignore[arg-type]
    return named if all(arg.op == "placeholder" for arg in computed) else None


def _conv(node: fx.Node, trace: Trace) -> dict[str, Any] | None:
    if not is_call(node, (F.conv2d, F.linear)) or (conv := _arguments(node, calls.CONV)) is None:
        return None
    weight = trace.values[conv["weight"]]
    if weight.ndim != trace.values[node].ndim or weight.ndim not in (2, 4) or not weight.numel():
        return None
    if conv["bias"] is not None and trace.values[conv["bias"]].shape != weight.shape[:1]:
        return None
    geometry = calls.conv_geometry(conv, weight)
    return geometry and {"weight": conv["weight"], "bias": conv["bias"], "geometry": geometry}


def _subsampling(index: Any) -> layers.Window | None:
    """``x[:, :, ::2, ::2]``, a shortcut without weights, is a max-pool over single pixels."""
    step = getattr(index[-1], "step", None) if isinstance(index, tuple) and index else None
    every, some = slice(None), slice(None, None, step)
    fits = (
        type(step) is int and step > 1 and index in ((every, every, some, some), (..., some, some))
    )
    return layers.Window((1, 1), (step, step), (0, 0)) if fits else None  # type: ignore[arg-type]


def _window(node: fx.Node, x: Tensor) -> layers.Window | None:
    window = None
    if is_call(node, (operator.getitem,)):
        window = _subsampling(node.args[1])
    elif is_call(node, calls.POOLS) and len(node.all_input_nodes) == 1:
        window = calls.window(calls.named(calls.POOL, node.args, node.kwargs))
    return window if window and layers.pools(x, window) else None


def _norm(node: fx.Node) -> dict[str, Any] | None:
    if not is_call(node, (F.batch_norm,)) or (norm := _arguments(node, calls.NORM)) is None:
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
    if window := _window(first, trace.values[source]):
        return Chain(source, [first], window=window)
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
