"""PGD and AT-VR under l-infinity in plain PyTorch: as the paper runs them, and as an expert would.

Nothing here uses fastrobust's search. Both take the same steps of the same size as it does.
"""

import copy
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_weights


def atvr_loss(model, points, y, lam):
    adversarial, first, second = points
    attack = F.cross_entropy(model(adversarial), y)
    return attack + lam * (model(first).float() - model(second).float()).norm(dim=1).mean()


def random_start(x, eps):
    return (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(0, 1)


def sign_step(z, x, grad, eps, size):
    return (z + size * grad.sign()).clamp(x - eps, x + eps).clamp(0, 1)


def eager_pgd(model, x, y, eps, size, steps):
    """The usual loop, on the model as it is."""
    z = random_start(x, eps)
    for _ in range(steps):
        (grad,) = torch.autograd.grad(F.cross_entropy(model(z.requires_grad_()), y), z)
        z = sign_step(z.detach(), x, grad, eps, size)
    return z


def paper_search(model, x, y, eps, size, steps):
    """One search after the other, in the model's own mode, with .backward() into the weights."""

    def ascend(points, loss):
        for _ in range(steps):
            points = [z.detach().requires_grad_() for z in points]
            loss(*points).backward()
            points = [sign_step(z.detach(), x, z.grad, eps, size) for z in points]
        return points

    attack = ascend([random_start(x, eps)], lambda z: F.cross_entropy(model(z), y))
    starts = [random_start(x, eps), random_start(x, eps)]
    pair = ascend(starts, lambda a, b: (model(a) - model(b)).norm(dim=1).mean())
    model.zero_grad()
    return (*attack, *pair)


def conv_norm_pairs(model):
    """The names of each convolution and of the BatchNorm that alone reads its output."""
    if not any(isinstance(m, nn.BatchNorm2d) for m in model.modules()):
        return []

    def is_a(node, kind):
        return node.op == "call_module" and isinstance(model.get_submodule(node.target), kind)

    return [
        (node.args[0].target, node.target)
        for node in torch.fx.symbolic_trace(model).graph.nodes
        if is_a(node, nn.BatchNorm2d)
        and is_a(node.args[0], nn.Conv2d)
        and len(node.args[0].users) == 1
    ]


class TunedSearch:
    """Eval mode, input gradients only, folded BatchNorm, channels-last, weights cast once.

    On a GPU the whole search, folding included, is one CUDA graph.

    Args:
        compiled: Compile the network with its loss, and the step.
        joined: Search the three points as one batch, which suits a GPU, instead of in turn.
        variation: Search for the variation pair too, and not only for the adversarial point.
        chunk: Search this many images at a time, which keeps a CPU's allocator and caches warm.
    """

    def __init__(
        self, model, eps, size, steps, dtype, *, compiled, joined, variation=True, chunk=None
    ):
        self.model, self.settings, self.dtype = model, (eps, size), dtype
        self.steps, self.joined, self.variation = steps, joined, variation
        self.chunk, self.graph = chunk, None
        self.pairs = conv_norm_pairs(model)
        net = copy.deepcopy(model).eval()
        for conv, norm in self.pairs:
            layer = net.get_submodule(conv)
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels))
            net.set_submodule(norm, nn.Identity())
        self.net = net.requires_grad_(False).to(dtype, memory_format=torch.channels_last)

        def attack(z, y):
            return F.cross_entropy(net(z.to(dtype)).float(), y, reduction="sum")

        def pair(first, second):
            return (net(first.to(dtype)).float() - net(second.to(dtype)).float()).norm(dim=1).sum()

        def both(z, y):
            logits, first, second = net(z.to(dtype)).float().chunk(3)
            return F.cross_entropy(logits, y, reduction="sum") + (first - second).norm(dim=1).sum()

        wrap = torch.compile(dynamic=False) if compiled else lambda function: function
        self.attack, self.pair, self.both, self.step = map(wrap, (attack, pair, both, sign_step))

    @torch.no_grad()
    def fold(self):
        live, target = self.model.state_dict(), self.net.state_dict()
        for conv, norm in self.pairs:
            layer, bn = self.model.get_submodule(conv), self.model.get_submodule(norm)
            statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
            folded = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
            live[f"{conv}.weight"], live[f"{conv}.bias"] = folded
        for name, tensor in target.items():
            tensor.copy_(live[name])

    def ascend(self, centre, count, loss):
        points = [random_start(centre, self.settings[0]) for _ in range(count)]
        for _ in range(self.steps):
            points = [z.requires_grad_() for z in points]
            grads = torch.autograd.grad(loss(*points), points)
            moves = zip(points, grads, strict=True)
            points = [self.step(z.detach(), centre, grad, *self.settings) for z, grad in moves]
        return points

    def points(self, x, y):
        x = (torch.cat([x] * 3) if self.joined else x).to(memory_format=torch.channels_last)
        if self.joined:
            return self.ascend(x, 1, lambda z: self.both(z, y))[0].chunk(3)
        attack = self.ascend(x, 1, lambda z: self.attack(z, y))
        return (*attack, *self.ascend(x, 2, self.pair)) if self.variation else attack

    def search(self, x, y):
        self.fold()
        size = self.chunk or len(x)
        parts = map(self.points, x.split(size), y.split(size))
        return [torch.cat(point) for point in zip(*parts, strict=True)]

    def __call__(self, x, y):
        if not x.is_cuda:
            return self.search(x, y)
        if self.graph is None:
            self.inputs, self.graph = (x.clone(), y.clone()), torch.cuda.CUDAGraph()
            self.search(*self.inputs)
            with torch.cuda.graph(self.graph):
                self.outputs = self.search(*self.inputs)
        for slot, value in zip(self.inputs, (x, y), strict=True):
            slot.copy_(value)
        self.graph.replay()
        return tuple(z.clone() for z in self.outputs)


def fastest_chunk(model, x, y):
    """How many images at a time suit the tuned search on this CPU."""

    def seconds(chunk):
        options = {"compiled": False, "joined": False, "variation": False}
        search = TunedSearch(model, 0.03, 0.01, 1, torch.float32, **options)
        search.points(x[:chunk], y[:chunk])
        began, parts = time.perf_counter(), 0
        while time.perf_counter() - began < 1:
            search.points(x[:chunk], y[:chunk])
            parts += 1
        return (time.perf_counter() - began) / (parts * chunk)

    sizes = [size for size in (8, 16, 32, 64, 128, 256) if not len(x) % size] or [len(x)]
    times = {sizes[0]: seconds(sizes[0])}
    for size in sizes[1:]:
        times[size] = seconds(size)
        if times[size] > 1.1 * min(times.values()):
            break
    return min(times, key=times.get)


def tuned_flavours(model, x, y, variation=False, compiled=True):
    """The settings of `TunedSearch` worth timing on a device. The fastest is the baseline."""
    gpu = x.is_cuda
    native_bf16 = gpu or torch.cpu._is_avx512_bf16_supported()
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if native_bf16 else {})
    chunk = None if gpu else fastest_chunk(model, x, y)
    layout = {"joined": gpu and variation, "variation": variation, "chunk": chunk}
    return {
        f"tuned {name} {way}": {"dtype": dtype, "compiled": way == "compiled", **layout}
        for name, dtype in dtypes.items()
        for way in ("eager", "compiled")[: 1 + compiled]
    }
