"""Rewrites a captured graph to call fused layers, and folds the live weights into them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from fastrobust.engine import calls
from fastrobust.engine.capture import Binding
from fastrobust.engine.chains import Chain, find_chains
from fastrobust.engine.fused import FusedLayer
from fastrobust.engine.trace import Tracer, is_call, remove_writes
from fastrobust.ops.layers import Filter

Forward = Callable[[Tensor], list[Tensor]]


@dataclass
class Site:
    """A chain's place in the rewritten graph. The flags are those of `FusedLayer`."""

    chain: Chain
    node: fx.Node
    input_shape: torch.Size
    masks_output: bool
    masks_input: bool = False
    relays: bool = False

    def fold(self, values: dict[fx.Node, Any]) -> FusedLayer:
        conv, norm = (fx.map_arg(part, values.get) for part in (self.chain.conv, self.chain.norm))
        flags = self.chain.relu, self.masks_output, self.masks_input, self.relays
        return FusedLayer(*_fold(conv, norm), self.chain.window, *flags)


def _fold(conv: Any, norm: Any) -> tuple[Filter | None, Tensor | None, Tensor | None]:
    scale, bias = None, conv["bias"] if conv else None
    if norm:
        scale = (norm["running_var"] + norm["eps"]).rsqrt()
        scale = scale if norm["weight"] is None else scale * norm["weight"]
        mean = norm["running_mean"] if bias is None else norm["running_mean"] - bias
        bias = (
            -mean * scale if norm["bias"] is None else norm["bias"].addcmul(mean, scale, value=-1)
        )
    if not conv:
        return None, scale, bias
    return Filter(conv["weight"], scale, *conv["geometry"]), None, bias


def _run_layer(layers: list[FusedLayer], number: int, x: Tensor, addend: Tensor | None) -> Any:
    return layers[number](x, addend)


def _relax_views(graph: fx.Graph) -> None:
    """Fused layers give channels-last tensors, which `reshape` takes and `view` does not."""
    for node in graph.nodes:
        reinterprets = node.kwargs or any(isinstance(arg, torch.dtype) for arg in node.args)
        if is_call(node, ("view", "view_as")) and not reinterprets:
            node.target = node.target.replace("view", "reshape")


def _guard_average_pools(graph: fx.Graph) -> None:
    """On a channels-last tensor, the backward pass of CUDA's average pool ignores its padding."""
    for node in list(graph.nodes):
        if is_call(node, (F.avg_pool2d,)):
            pool = calls.named(calls.POOL, node.args, node.kwargs)
            if pool["padding"] not in (0, (0, 0), [0, 0]):
                with graph.inserting_before(node):
                    plain = graph.call_method("contiguous", (pool["input"],))
                node.replace_input_with(pool["input"], plain)


class Rewritten:
    """A graph whose chains are fused layers. What is left runs as captured, under autograd.

    Attributes:
        note: Why nothing was fused, if that is so.
    """

    def __init__(self, binding: Binding, probe: Tensor) -> None:
        module = fx.GraphModule(binding.graph, _copy(binding.graph.graph))
        self.graph, tracer = module.graph, Tracer(module)
        binding.call(tracer.run, probe)
        self._inputs = self.graph.find_nodes(op="placeholder")
        self.sites: list[Site] = []
        self.note = ""
        if not remove_writes(self.graph, tracer.trace):
            self.note = "the model writes to a tensor through a view"
        elif tracer.trace.switches_modes:
            self.note = "the model switches gradients or autocast on or off"
        with self.graph.inserting_after(max(self._inputs)):
            layers = self.graph.placeholder("fused_layers")
        if not self.note:
            _relax_views(self.graph)
            self._fuse(find_chains(self.graph, tracer.trace), layers, tracer.trace.values)
            self._adopt()
            if probe.is_cuda:
                _guard_average_pools(self.graph)
        module.recompile()
        self._module = module

    def _fuse(self, chains: list[Chain], layers: fx.Node, values: dict[fx.Node, Tensor]) -> None:
        for number, chain in enumerate(chains):
            with self.graph.inserting_before(chain.nodes[-1]):
                node = self.graph.call_function(
                    _run_layer, (layers, number, chain.source, chain.addend)
                )
            self.sites.append(Site(chain, node, values[chain.source].shape, chain.relu))
        for site in self.sites:
            site.chain.nodes[-1].replace_all_uses_with(site.node)
        for site in self.sites:
            for node in reversed(site.chain.nodes):
                self.graph.erase_node(node)

    def _adopt(self) -> None:
        producers = {site.node: site for site in self.sites}
        for site in self.sites:
            value, addend = cast(tuple[fx.Node, ...], site.node.args[2:])
            if value not in producers or value is addend or min(value.users) is not site.node:
                continue
            producer = producers[value]
            site.masks_input, producer.masks_output = producer.masks_output, False
            if later := [user for user in value.users if user is not site.node]:
                site.relays = True
                users = list(site.node.users)
                with self.graph.inserting_after(site.node):
                    result, relayed = (
                        self.graph.call_function(operator.getitem, (site.node, i)) for i in (0, 1)
                    )
                for user in users:
                    user.replace_input_with(site.node, result)
                for user in later:
                    user.replace_input_with(value, relayed)
                producers[result] = producers.pop(site.node)
                # The next layer to use the value can relay it again, with no mask left to apply.
                producers[relayed] = producer

    def fold(self, binding: Binding) -> list[FusedLayer]:
        values = dict(zip(self._inputs, binding.inputs, strict=True))
        return [site.fold(values) for site in self.sites]

    def forward(self, binding: Binding) -> Forward:
        """The network with the weights as they are now."""
        layers = self.fold(binding)
        return lambda images: binding.call(self._module.forward, images, layers)


def _copy(graph: fx.Graph) -> fx.Graph:
    """The nodes alone, without Dynamo's notes on them."""
    result = fx.Graph()
    result.output(result.graph_copy(graph, {}))
    for node in result.nodes:
        node.meta, node.type = {}, None
    return result
