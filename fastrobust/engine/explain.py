"""Says which path a model and each of its layers take, and why."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fastrobust.engine import state
from fastrobust.engine.fused import FusedLayer
from fastrobust.engine.inputs import Batch
from fastrobust.engine.network import SMALL_SEARCH, Network, choose_path
from fastrobust.engine.rewrite import Site
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.ops.backend import current_backend
from fastrobust.ops.layers import conv_method
from fastrobust.tables import format_table

_BOOKKEEPING = ("getitem", "size", "to")


@dataclass(frozen=True)
class LayerPath:
    name: str
    path: str
    why: str


@dataclass(frozen=True)
class Explanation:
    """How searches on a model run. Print it for a table.

    Attributes:
        path: ``"fast"`` or ``"plain"``.
        reason: Why the path is plain, or the conditions of the fast one.
        layers: Each fused layer, and each operation left to autograd. Empty on the plain path.
    """

    path: str
    reason: str
    layers: tuple[LayerPath, ...] = ()

    def __str__(self) -> str:
        rows = [(layer.name, layer.path, layer.why) for layer in self.layers]
        table = ["", format_table(("layer", "path", "why"), rows, numbers=False)] if rows else []
        return "\n".join([f"{self.path.capitalize()} path: {self.reason}.", *table])


def _describe(site: Site, layer: FusedLayer, name: str, rows: int, like: torch.Tensor) -> LayerPath:
    chain, path = site.chain, "pointwise kernel"
    parts = (
        ["BatchNorm"] * bool(chain.norm) + ["residual"] * bool(chain.addend) + ["ReLU"] * chain.relu
    )
    why = f"fuses {', '.join(parts)}" if parts else "nothing follows that can be fused"
    if layer.window:
        path, why = "max-pool kernel", "keeps a byte for each maximum"
    if layer.filter:
        x = layer.cast(like.new_empty(())).expand(rows, *site.input_shape[1:])
        path = conv_method(x, layer.filter) or "PyTorch, folded"
        if not layer.filter.dense:
            why += "; it is grouped, dilated or unevenly strided"
        elif path.startswith("PyTorch"):
            why += f"; no kernel takes it in {str(x.dtype).removeprefix('torch.')}"
    return LayerPath(name, path, why)


def _layers(network: Network, x: torch.Tensor) -> list[LayerPath]:
    assert network.fast
    rewritten, binding = network.fast[0].rewritten, network.fast[1]
    module = network.classifier.module
    stored = (*module.named_parameters(), *module.named_buffers())
    owners = {t.data_ptr(): name.rpartition(".")[0] for name, t in stored}
    inputs = zip(rewritten.graph.find_nodes(op="placeholder"), binding.inputs, strict=False)
    names = {n: owners.get(t.data_ptr()) for n, t in inputs if isinstance(t, torch.Tensor)}
    sites = {
        site.node: (site, layer)
        for site, layer in zip(rewritten.sites, rewritten.fold(binding), strict=True)
    }
    rows = math.ceil(len(x) / network.chunks(x, 1))

    def name(node: fx.Node, arguments: Any) -> str:
        used: list[fx.Node] = []
        fx.map_arg(arguments, used.append)  # type: ignore[arg-type]
        return next((owner for arg in used if (owner := names.get(arg))), node.name)

    found = []
    for node in rewritten.graph.nodes:
        operation = getattr(node.target, "__name__", node.target)
        if node in sites:
            site, layer = sites[node]
            label = name(site.chain.nodes[0], (site.chain.conv, site.chain.norm))
            found.append(_describe(site, layer, label, rows, x))
        elif node.op.startswith("call") and operation not in _BOOKKEEPING:
            why = rewritten.note or f"no fused layer matches this {operation}"
            found.append(LayerPath(name(node, node.args), "autograd", why))
    return found


def explain(model: nn.Module, x: Any, *, layer: Layer = None) -> Explanation:
    """Report the path that a search on images like `x` takes, under the caller's autocast.

    Args:
        layer: The inner layer of a variation search, if any.
    """
    check_layer(layer)
    batch, layers = Batch.of(model, x), [] if layer is None else [layer]
    with state.differentiable(), state.mode(batch.classifier.module, training=False):
        network, reason = choose_path(batch.classifier, batch.pixels, layers, math.inf, False)
        if not network.fast:
            return Explanation("plain", reason)
        notes = ["captured, checked against the model, and run without weight gradients"]
        if batch.pixels.is_cuda:
            graphable = network.fast[0].graphs is not None
            notes.append(
                "in one CUDA graph" if graphable else "no CUDA graph, as it waits for the CPU"
            )
        if current_backend() == "auto":
            least = math.ceil(SMALL_SEARCH / network.facts.products)
            notes.append(
                f"a call with images x steps under {least:,} is too small, and stays plain"
            )
        return Explanation("fast", "; ".join(notes), tuple(_layers(network, batch.pixels)))
