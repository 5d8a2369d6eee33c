"""A random search, for the samples whose gradient says nothing."""

import torch
from torch import Tensor

from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.network import searching
from fastrobust.ops.noise import row_keys
from fastrobust.threats.base import Noise, Threat, direction

QUERIES = 1000
_STREAM = 2  # Lanes 0 and 1 belong to the gradient searches.


def blind_search(
    classifier: Classifier, x: Tensor, y: Tensor, threat: Threat, seed: int, positions: Tensor
) -> Found:
    """Push a shrinking random share of the parameter, and keep what raises the margin."""
    keys = row_keys(seed, positions, _STREAM, 0).to(x.device)
    noise, goal = Noise(keys, torch.ones(len(x), device=x.device)), Misclassify("margin")
    with searching(classifier, x, (), QUERIES, seed) as network, torch.no_grad():
        forward = network.forward(x)

        def visit(parameter: Tensor) -> Found:
            parameter = threat.project(parameter, x)
            image = threat.render(parameter, x).clamp(0, 1)
            score, success = goal.measure(forward(image)[0].float(), y, y)
            return Found(
                parameter[:, None], image[:, None], score, success, torch.zeros_like(success)
            )

        best = visit(threat.start(x, noise))
        for query in range(QUERIES):
            if best.success.all():
                break
            parameter = best.parameter[:, 0]
            share = max(0.5 * 0.004 ** (query / QUERIES), 1 / parameter[0].numel())
            draw = noise.uniform(*parameter.shape[1:])
            # The chosen entries of a full-length step, so that its length shrinks with their share.
            heading = direction(threat, noise.normal(*parameter.shape[1:]), parameter, x)
            best = best.better(visit(parameter + 2 * threat.eps * heading * (draw.abs() < share)))
    return best
