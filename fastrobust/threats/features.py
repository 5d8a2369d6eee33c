"""The feature maps that LPIPS compares, and which network and layers they come from."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier, as_classifier, run_model
from fastrobust.engine.memo import remember
from fastrobust.engine.network import any_batch, searching
from fastrobust.engine.plan import plain_forward
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.survey import probe_images, survey
from fastrobust.engine.taps import Layer, uncompiled
from fastrobust.models.alexnet import IMAGENET_MEAN, IMAGENET_STD, AlexNet

Embed = Callable[[Tensor], Tensor]

_ALEXNET_DEPTH = 12  # Up to the fifth ReLU. The pool after it fails on small images.
_trunks: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


def join(maps: Sequence[Tensor]) -> Tensor:
    """One vector (N, D): each position's channels scaled to length 1, and each map to length 1."""
    parts = []
    for values in maps:
        values = values.float().movedim(1, -1)
        length = torch.linalg.vector_norm(values, dim=-1, keepdim=True) + 1e-10
        parts.append((values / (length * math.prod(values.shape[1:-1]) ** 0.5)).flatten(1))
    return torch.cat(parts, 1)


def _join_output(output: Any) -> Tensor:
    return join([output] if isinstance(output, Tensor) else output)


def _first(output: Sequence[Tensor]) -> Tensor:
    return output[0]


def _whole(output: Any) -> Any:
    return output


def _is_map(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


@functools.cache
@torch.inference_mode(False)
def imagenet_alexnet(device: torch.device) -> nn.Module:
    from torchvision import models  # Importing it takes a second.

    weights = models.AlexNet_Weights.IMAGENET1K_V1
    try:
        with state.seeded(0, torch.device("cpu")):
            return models.alexnet(weights=weights).to(device).eval()
    except OSError as error:
        raise OSError(
            f"torchvision's AlexNet could not be downloaded ({error}). Fetch {weights.url} "
            f"elsewhere, and put it in {torch.hub.get_dir()}/checkpoints."
        ) from None


def _without_head(network: Classifier) -> Classifier:
    """An AlexNet's convolutions alone. Its head would be a third of the work."""
    module: Any = network.module
    stock = type(module).__module__, type(module).__name__
    mean: Any
    std: Any
    if type(module) is AlexNet and network.mean is None:
        mean, std = module.mean, module.std
    elif stock == ("torchvision.models.alexnet", "AlexNet"):
        given = network.mean is not None
        mean, std = (network.mean, network.std) if given else (IMAGENET_MEAN, IMAGENET_STD)
    else:
        return network
    layers = list(module.features)[:_ALEXNET_DEPTH]
    if module not in _trunks or list(_trunks[module].children()) != layers:
        _trunks[module] = nn.Sequential(*layers)
    return Classifier(_trunks[module], mean=mean, std=std, data="pixels")


def _inspect(network: Classifier, x: Tensor) -> tuple[tuple[str, ...], bool, bool]:
    """The usual layers to compare; whether the output is a list of maps; whether it is one map."""
    module, seen = network.module, defaultdict[tuple[bool, str], list[bool]](list)
    with ExitStack() as stack:
        for manager in (
            torch.no_grad(),
            uncompiled(),
            state.mode(module, training=False),
            state.buffers_restored(module),
            state.seeded(0, x.device),
        ):
            stack.enter_context(manager)
        for name, layer in module.named_modules():
            if isinstance(layer, nn.ReLU) or re.search(r"(^|\.)layer\d+$", name):
                note = seen[isinstance(layer, nn.ReLU), name].append
                hook = layer.register_forward_hook(lambda _, __, out, note=note: note(_is_map(out)))
                stack.enter_context(hook)
        output = run_model(module, probe_images(x, 2), *network.arguments()[:3], _whole, [])[0]
    stages, relus = (
        tuple(name for (relu, name), maps in seen.items() if relu == kind and maps == [True])
        for kind in (False, True)
    )
    listed = isinstance(output, list | tuple) and all(map(_is_map, output))
    return stages or relus, listed, _is_map(output)


@dataclass(frozen=True)
class Features:
    """A network, with the layers that are compared. With none, its own output is."""

    network: Classifier
    layers: Sequence[Layer]

    @classmethod
    def of(cls, model: nn.Module, layers: Sequence[Layer] | None, x: Tensor) -> "Features":
        network = as_classifier(model)
        if network.device not in (None, x.device):
            raise ValueError(
                f"LPIPS's feature network is on {network.device}, and the images are on "
                f"{x.device}. Move it there."
            )
        network = network if layers else _without_head(network)
        usual, listed, single = remember(network, x, ("maps",), lambda: _inspect(network, x))
        layers = layers or (() if listed else usual)
        if not (layers or listed or single):
            raise ValueError(
                f"{type(network.module).__name__} has no layer1, layer2, ... and no nn.ReLU that "
                "gives a feature map once. Name its maps: LPIPS(eps, features=..., layers=[...])."
            )
        if listed or not layers:
            given = {"mean": network.mean, "std": network.std, "data": network.data}
            network = Classifier(network.module, **given, logits=_first if layers else _join_output)  # type: ignore[arg-type]
        facts = survey(network, x, layers)
        if facts.random or not facts.independent:
            raise ValueError(
                "LPIPS is no distance with this feature network, which in eval mode is random or "
                "mixes the images of a batch. Name another in features=."
            )
        return cls(network, layers)

    def _embed(self, forward: Forward) -> Embed:
        def embed(images: Tensor) -> Tensor:
            with state.exact(images.device):  # 16 bits would be coarser than the steps.
                outputs = forward(images)
                return join(outputs[1:]) if self.layers else outputs[0]

        return embed

    @contextmanager
    def plain(self, x: Tensor) -> Iterator[Embed]:
        """The network as the user wrote it, in eval mode."""
        module = self.network.module
        with state.mode(module, training=False), state.buffers_restored(module):
            facts = survey(self.network, x, self.layers)
            yield self._embed(any_batch(plain_forward(self.network, self.layers), facts))

    @contextmanager
    def fast(self, x: Tensor, passes: int) -> Iterator[Embed]:
        """The same by the fastest path, for as long as its weights stay as they are."""
        with ExitStack() as stack:
            with state.exact(x.device):
                held = stack.enter_context(searching(self.network, x, self.layers, passes, 0))
                forward = held.folded(x)
            yield self._embed(forward)
