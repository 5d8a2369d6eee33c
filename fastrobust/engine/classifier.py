"""The one place for a model's normalisation and for outputs that are more than logits."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.checks import check_choice
from fastrobust.engine.taps import Layer, Taps, collect, tapped, uncompiled

Selector = int | str | Callable[[Any], Tensor] | None
PerChannel = float | Sequence[float] | Tensor


def _select(output: Any, selector: Selector) -> Tensor:
    if callable(selector):
        return selector(output)
    if isinstance(selector, str) and not isinstance(output, Mapping):
        return getattr(output, selector)
    if selector is not None:
        return output[selector]
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list) and len(output) == 1:
        return output[0]
    raise TypeError(
        f"The model returns a {type(output).__name__} with nothing named 'logits'. Say which part "
        "holds them: Classifier(model, logits=0), with an index, a key or a function."
    )


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    if len(values) not in (1, x.shape[1]):
        raise ValueError(
            f"mean and std have {len(values)} channels, but the images have {x.shape[1]}. "
            "Images must be (N, C, H, W); for NHWC use x.permute(0, 3, 1, 2)."
        )
    return values.to(x.device).view(-1, *[1] * (x.ndim - 2))


def run_model(
    module: nn.Module,
    pixels: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    dtype: torch.dtype,
    selector: Selector,
    taps: Taps,
) -> list[Tensor]:
    """From pixels to the logits and each tapped layer. This is the function that is attacked."""
    if mean is None or std is None:
        x = pixels.to(dtype, copy=True)  # The model may write to its input.
    else:
        x = ((pixels - _per_channel(mean, pixels)) / _per_channel(std, pixels)).to(dtype)
    return [_select(module(x), selector), *collect(taps)]


def _unwrap(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's and DistributedDataParallel's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrap(inner)


class Classifier(nn.Module):
    """Tells fastrobust how to call a model. A model from [0, 1] images to logits needs none.

    Radii are always measured in [0, 1] pixels, and results come back in the space of the input.

    Args:
        mean: With `std`, the normalisation that `model` expects to have been applied.
        data: What the images handed to fastrobust are: ``"pixels"`` in [0, 1], or
            ``"normalized"`` already. Required with `mean`.
        logits: An index, key, attribute or function that picks the logits from the output.
    """

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        model: nn.Module,
        *,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        data: str | None = None,
        logits: Selector = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or isinstance(model, Classifier):
            raise TypeError(
                f"The model must be a torch.nn.Module that is not already a Classifier, but got "
                f"{type(model).__name__}."
            )
        self.model, self.logits, self.data = model, logits, data or "pixels"
        self.training = model.training
        check_choice("data", self.data, ("pixels", "normalized"))
        if (mean is None) != (std is None) or (mean is None and data == "normalized"):
            raise ValueError("A normalisation needs both mean and std.")
        if mean is not None and data is None:
            raise ValueError(
                "With mean and std, say what the images you hand in are: data='pixels' if they lie "
                "in [0, 1], or data='normalized' if your loader has normalised them."
            )
        config = getattr(self.module, "pretrained_cfg", None)
        if mean is None and isinstance(config, Mapping) and config.get("mean") is not None:
            raise ValueError(
                "This model expects normalised images. Declare that with Classifier(model, "
                f"mean={config['mean']}, std={config.get('std')}, data='pixels')."
            )
        device, statistics = self.device, [None, None]
        if mean is not None:
            given = (torch.as_tensor(v).detach().float().flatten().to(device) for v in (mean, std))
            statistics = _check_statistics(*given)
        self.register_buffer("mean", statistics[0])
        self.register_buffer("std", statistics[1])

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers: searches run it, and layer names refer to it."""
        return _unwrap(self.model)

    @property
    def parallel(self) -> nn.parallel.DistributedDataParallel | None:
        inner = dict(self.model.named_children()).get("_orig_mod", self.model)
        return inner if isinstance(inner, nn.parallel.DistributedDataParallel) else None

    def local(self) -> "Classifier":
        """The same without DistributedDataParallel, so that its passes exchange nothing."""
        if self.parallel is None:
            return self
        statistics: Any = {"mean": self.mean, "std": self.std, "data": self.data}
        return Classifier(self.parallel.module, **statistics, logits=self.logits)

    def _weight(self) -> Tensor:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((t for t in tensors if t.is_floating_point()), torch.empty(0))

    @property
    def device(self) -> torch.device | None:
        """Where the weights are, or None for a model that has none."""
        weight = self._weight()
        return weight.device if weight.numel() else None

    def arguments(self) -> tuple[Tensor | None, Tensor | None, torch.dtype, Selector]:
        """What `run_model` needs between the pixels and the taps."""
        return self.mean, self.std, self._weight().dtype, self.logits

    def to_pixels(self, x: Tensor) -> Tensor:
        if self.data == "pixels" or self.mean is None or self.std is None:
            return x
        return x * _per_channel(self.std, x) + _per_channel(self.mean, x)

    def from_pixels(self, pixels: Tensor) -> Tensor:
        if self.data == "pixels" or self.mean is None or self.std is None:
            return pixels
        return (pixels - _per_channel(self.mean, pixels)) / _per_channel(self.std, pixels)

    def read(self, pixels: Tensor, layer: Layer = None) -> Tensor:
        """One layer's values for [0, 1] images, from the model as given and in its own mode."""
        layers = [] if layer is None else [layer]
        with tapped(self.module, layers) as taps, uncompiled() if layers else nullcontext():
            return run_model(self.model, pixels, *self.arguments(), taps)[-1]

    def forward(self, x: Tensor) -> Tensor:
        """The logits, for images of the kind that `data` names."""
        return self.read(self.to_pixels(x))


def _check_statistics(mean: Tensor, std: Tensor) -> list[Any]:
    if len(mean) != len(std) and 1 not in (len(mean), len(std)):
        raise ValueError(f"mean has {len(mean)} channels, but std has {len(std)}.")
    if not ((mean.abs() <= 1).all() and (std > 0).all() and std.isfinite().all()):
        raise ValueError(
            f"mean and std describe [0, 1] pixels and std must be positive, but got mean "
            f"{mean.tolist()} and std {std.tolist()}. If they are in bytes, divide by 255."
        )
    with torch.inference_mode(False):
        return [mean.clone(), std.clone()]


def as_classifier(model: nn.Module) -> Classifier:
    """The model as a `Classifier`, also when it is one that has been compiled."""
    inner = _unwrap(model) if isinstance(model, nn.Module) else model
    if not isinstance(inner, Classifier):
        return Classifier(model)
    wrappers = (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel))
    if any(_unwrap(wrapper) is inner for wrapper in wrappers):
        raise TypeError(  # Loss passes would go round it, and exchange no gradients.
            "DistributedDataParallel must be inside the Classifier, not around it: "
            "Classifier(DistributedDataParallel(net), ...)."
        )
    return inner
