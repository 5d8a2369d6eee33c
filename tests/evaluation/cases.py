"""Evaluations whose answer is known."""

import torch

from tests.helpers import dual_norm, interior, linear


def linear_case(classes, threat, scale=1.0, shape=(40,), count=100):
    """A model, data with five wrong labels, a radius that breaks half, and who is robust."""
    x = interior(count, *shape)
    weight = torch.randn(classes, x[0].numel())
    bias = -weight.sum(1) / 2
    logits = x.flatten(1) @ weight.T + bias
    y = logits.argmax(1)
    reach = dual_norm(weight[y][:, None] - weight, threat)
    radius = ((logits.amax(1, keepdim=True) - logits) / reach).nan_to_num(torch.inf).amin(1)
    eps = radius.sort().values[count // 2 - 1 : count // 2 + 1].mean().item()
    robust = radius > eps
    y[:5], robust[:5] = (y[:5] + 1) % classes, False
    return linear(weight * scale, bias * scale), (x, y), type(threat)(eps), robust


def wider(threat, factor):
    return type(threat)(threat.eps * factor)
