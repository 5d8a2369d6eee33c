"""The perceptual threat of Laidlaw et al. (2021). Its parameter is the image itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust.checks import check_choice
from fastrobust.engine import state
from fastrobust.engine.classifier import as_classifier
from fastrobust.engine.inputs import check_pixels
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.threats.base import Noise, Threat
from fastrobust.threats.cube import check_planes, set_amount
from fastrobust.threats.features import Embed, Features, imagenet_alexnet

_NEWTON_STEPS = _HALVINGS = 10
_JUMP = 0.01
_SLACK, _ROUNDING = 1 + 1e-4, 1e-5  # A network's sums differ with the size of its batch.


def lengths(values: Tensor) -> Tensor:
    """Each row's l2 norm, shaped to scale that row."""
    return torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)


def unit(values: Tensor) -> Tensor:
    """Rows of length 1, or 0, however small they were."""
    values = values.nan_to_num(0, 0, 0)
    peak = values.abs().amax(tuple(range(1, values.ndim)), keepdim=True)
    values = values / peak.clamp(min=1e-38)
    return values / lengths(values).clamp(min=1)


class Point(NamedTuple):
    """Images, with their features and distances (N, 1, 1, 1) under autograd."""

    image: Tensor
    features: Tensor
    distance: Tensor
    free: Tensor

    def slope(self) -> Tensor:
        (grad,) = torch.autograd.grad(self.distance.sum(), self.image)
        return grad.nan_to_num(0, 0, 0) * self.free


class Ruler(NamedTuple):
    """Measures from one batch of clean images, whose features it holds.

    Where all of a position's channels are 0, as on black under convolutions with no bias, the least
    change makes the distance jump.

    Attributes:
        free: The pixels that may move: all but the black ones of an image with such a jump.
        sound: Whether each image has no jump among those.
    """

    embed: Embed
    x: Tensor
    home: Tensor
    free: Tensor
    sound: Tensor

    @classmethod
    def around(cls, embed: Embed, x: Tensor, lanes: int = 1) -> "Ruler":
        with torch.no_grad():
            home, free = embed(x), torch.ones_like(x, dtype=torch.bool)
            sound = lengths(embed(x + _ROUNDING / 10) - home)[:, 0] < _JUMP
            if not sound.all():
                free = (x > 0) | sound.view(-1, 1, 1, 1)
                sound = lengths(embed(x + _ROUNDING / 10 * free) - home)[:, 0] < _JUMP
        return cls(embed, *(torch.cat([t] * lanes) for t in (x, home, free, sound)))

    @torch.no_grad()
    def between(self, z: Tensor, features: Tensor) -> Tensor:
        return lengths(self.embed(z) - features)[..., None, None]

    def at(self, z: Tensor, rows: Tensor | slice = slice(None)) -> Point:
        with state.differentiable():
            image = z.detach().requires_grad_()
            features = self.embed(image)
            return Point(
                image,
                features,
                lengths(features - self.home[rows])[..., None, None],
                self.free[rows],
            )

    def project(self, z: Tensor, eps: float, depth: float = 0.01) -> Tensor:
        """Newton's steps to `depth` radii inside the set. If they fail, bisection towards x."""
        z = z.detach().where(~z.isnan(), self.x).clamp(0, 1)
        given, rows = z.clone(), torch.arange(len(z), device=z.device)
        for step in range(_NEWTON_STEPS + 1):
            with state.differentiable():
                point = self.at(z[rows], rows)
                outside = ~(point.distance.flatten() <= eps)
                if not outside.any():
                    return z
                if step < _NEWTON_STEPS:
                    slope, excess = point.slope(), point.distance.detach() - (1 - depth) * eps
                    move = (1.1 * excess / lengths(slope) ** 2 * slope).nan_to_num(0, 0, 0)
                    z[rows[outside]] = (z[rows] - move)[outside].clamp(0, 1)
            rows = rows[outside]
        near, far = self.x[rows], given[rows]
        for _ in range(_HALVINGS):
            inside = self.between(middle := (near + far) / 2, self.home[rows]) <= eps
            near, far = middle.where(inside, near), far.where(inside, middle)
        return z.index_copy_(0, rows, near)


@dataclass(frozen=True, repr=False)
class LPIPS:
    """The images whose normalised feature maps are within `eps` of the clean image's, in l2.

    There are no learnt channel weights, and the distance is the square root of the usual LPIPS.
    The same `eps` is another threat with another network.

    Attributes:
        features: A network on [0, 1] images, or a `Classifier` with its normalisation;
            ``"alexnet"`` for torchvision's, trained on ImageNet; or ``"self"`` for the model under
            attack, with the weights that it has then.
        layers: The maps to compare. By default they are those that the network returns as a list,
            or else the outputs of its ``layer1``, ``layer2``, ..., or else of its `nn.ReLU`s.
    """

    eps: float
    _: KW_ONLY
    features: nn.Module | str = None  # type: ignore[assignment]
    layers: Sequence[Layer] | None = None

    def __post_init__(self) -> None:
        set_amount(self, "eps")
        if isinstance(self.features, str):
            check_choice("features", self.features, ("self", "alexnet"))
        elif not isinstance(self.features, nn.Module):
            raise TypeError(
                "LPIPS needs the network whose features it compares: features='self', 'alexnet' "
                f"or a torch.nn.Module, but got {self.features!r}."
            )
        if self.layers is not None:
            layers: Any = self.layers if isinstance(self.layers, list | tuple) else [self.layers]
            if not layers or None in layers:
                raise ValueError(f"layers must name submodules, but got {self.layers!r}.")
            for layer in layers:
                check_layer(layer)
            object.__setattr__(self, "layers", tuple(dict.fromkeys(layers)))

    def __repr__(self) -> str:
        name = {"self": "the model's own", "alexnet": "ImageNet AlexNet"}.get(self.features)  # type: ignore[arg-type]
        name = name or type(as_classifier(self.features).module).__name__  # type: ignore[arg-type]
        layers = f" at {', '.join(map(str, self.layers))}" if self.layers else ""
        return f"LPIPS({self.eps:g} in {name} features{layers})"

    def network(self, x: Tensor) -> Features:
        check_planes(self, x)
        if self.features == "self":
            raise ValueError(
                f"Outside an attack, {self!r} has no model. Pass that model as features=."
            )
        model = self.features if isinstance(self.features, nn.Module) else None
        return Features.of(imagenet_alexnet(x.device) if model is None else model, self.layers, x)

    def distance(self, z: Tensor, x: Tensor) -> Tensor:
        """Between each image in [0, 1] and its clean one, (N,). It has no gradient."""
        check_pixels(x, ". LPIPS takes pixels, before any normalisation.")
        with torch.no_grad(), self.network(x).plain(x) as embed:
            return lengths(embed(z) - embed(x))[:, 0]

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x)
        return x.clone() if noise is None else x + 0.01 * noise.normal(*x.shape[1:])

    def direction(self, grad: Tensor, z: Tensor, x: Tensor) -> Tensor:
        return unit(grad)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        with state.differentiable(), self.network(x).plain(x) as embed:
            return Ruler.around(embed, x.clone()).project(z, self.eps)

    def render(self, z: Tensor, x: Tensor) -> Tensor:
        return z

    def check(self, z: Tensor, x: Tensor) -> Tensor:
        within = self.distance(z, x) <= self.eps * _SLACK + _ROUNDING
        return within & ((z >= 0) & (z <= 1)).flatten(1).all(1)


@dataclass(frozen=True, repr=False, kw_only=True)
class Held(LPIPS):
    """An LPIPS threat for the length of one search, with its network on the fast path."""

    given: LPIPS
    embed: Embed

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return Ruler.around(self.embed, x).project(z, self.eps)


@contextmanager
def held(threat: LPIPS, x: Tensor, passes: int, train_mode: bool) -> Iterator[Held]:
    """A train-mode search may be of this same network, which then cannot stay in eval mode."""
    network = threat.network(x)

    def switching(images: Tensor) -> Tensor:
        with network.plain(x) as embed:
            return embed(images)

    with nullcontext(switching) if train_mode else network.fast(x, 2 * passes) as embed:
        yield Held(threat.eps, features=threat.features, given=threat, embed=embed)


def for_model(threat: Threat, model: nn.Module) -> Threat:
    """The threat as it stands in an attack on this model."""
    own = isinstance(threat, LPIPS) and threat.features == "self"
    return replace(threat, features=model) if own else threat  # type: ignore[type-var]
