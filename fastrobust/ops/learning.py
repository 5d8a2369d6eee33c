"""What a training pass needs beyond `layers`, with the twins. Only the CPU has kernels for it."""

import torch
from torch import Tensor

from fastrobust.ops.backend import Fused
from fastrobust.ops.layers import Filter


@Fused
def weight_gradient(x: Tensor, grad: Tensor, filter: Filter) -> Tensor:
    """The gradient of a convolution's unscaled weights, from its input and its output's."""
    geometry = filter.stride, filter.padding, filter.dilation, False, (0, 0), filter.groups
    wanted = False, True, False
    return torch.ops.aten.convolution_backward(grad, x, filter.weight, None, *geometry, wanted)[1]


@Fused
def moments(first: Tensor, second: Tensor, first_centre: Tensor, second_centre: Tensor) -> Tensor:
    """Each channel's sum of `first` and of its product with `second`, both centred, in doubles."""
    u = (first - first_centre[:, None, None]).double()
    v = (second - second_centre[:, None, None]).double()
    return torch.stack([u.sum((0, 2, 3)), (u * v).sum((0, 2, 3))])


@Fused
def blend(first: Tensor, second: Tensor, factors: Tensor) -> Tensor:
    """``a * first + b * second + c``, with `factors` (3, C) giving each channel's a, b and c."""
    a, b, c = factors[:, :, None, None]
    return a * first + b * second + c
