"""StAdv and ReColorAdv as an expert would write them in plain PyTorch: the transcription, tuned."""

import torch

from benchmarks.baselines import TunedSearch
from tests.threats import plain


class FieldStep:
    """All of a step but the network: both gradients, Adam, the projection and the next image.

    A `space` is a transcription's `Flow` or `Lattice`, whose grid or cells are computed once.
    """

    def __init__(self, compiled):
        def draw(space, parameter):
            return space.render(parameter), space.tau * plain.smoothness(parameter).sum()

        def adam(space, parameter, slope, mean, square, factors):
            mean, square = mean.lerp(slope, 0.1), square.lerp(slope * slope, 0.001)
            step = factors[0] * mean / (square.sqrt() * factors[1] + 1e-8)
            return space.project(parameter + step), mean, square

        wrap = torch.compile(dynamic=False) if compiled else lambda function: function
        self.draw, self.adam = wrap(draw), wrap(adam)

    def run(self, space, gradient, factors):
        """`gradient` gives the goal's for an image. `factors` has a row for each step."""
        parameter = space.project(space.zero)
        mean, square = torch.zeros_like(parameter), torch.zeros_like(parameter)
        for row in factors:
            image, cost = self.draw(space, parameter.requires_grad_())
            starts = gradient(image.detach()), -torch.ones_like(cost)
            (slope,) = torch.autograd.grad((image, cost), parameter, starts)
            parameter, mean, square = self.adam(space, parameter.detach(), slope, mean, square, row)
        return space.render(parameter)


def adam_factors(lr, steps, device):
    rows = [(lr / (1 - 0.9**t), (1 - 0.999**t) ** -0.5) for t in range(1, steps + 1)]
    return torch.tensor(rows, device=device)


class TunedField(TunedSearch):
    def __init__(self, model, kind, eps, lr, steps, dtype, *, compiled, chunk):
        super().__init__(model, eps, lr, steps, dtype, compiled=False, joined=False, chunk=chunk)
        self.kind, self.field = kind, FieldStep(compiled)
        self.factors = adam_factors(lr, steps, next(model.parameters()).device)

        def goal(z, y):
            logits = self.net(z.to(dtype, memory_format=torch.channels_last))
            return plain.margin(logits.float(), y).sum()

        self.goal = torch.compile(goal, dynamic=False) if compiled else goal

    def points(self, x, y):
        def gradient(z):
            return torch.autograd.grad(self.goal(z.requires_grad_(), y), z)[0]

        return [self.field.run(self.kind(x, self.settings[0]), gradient, self.factors)]

    def __call__(self, x, y):
        """Not as a CUDA graph: the transcription copies its constants from the host."""
        return self.search(x, y)[0]
