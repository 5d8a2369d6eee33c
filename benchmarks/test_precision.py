"""Whether bf16 may be a default: the strength of an attack, and of a short training run."""

import statistics
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fastrobust as fr
from benchmarks import zoo
from fastrobust.engine import state

PRECISIONS = "fp32", "bf16"


@pytest.fixture(autouse=True)
def bf16_units():
    """A CPU without them gets their arithmetic, bf16 products summed in fp32, from fp32 kernels."""
    library = torch.library.Library("aten", "IMPL")

    def widened(kernel):
        def call(keys, *args, **kwargs):
            if args[0].dtype != torch.bfloat16:
                return kernel.call_boxed(keys, *args, **kwargs)
            wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
            result = kernel.call_boxed(keys, *wide, **kwargs)
            return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)

        return call

    if not torch.cpu._is_avx512_bf16_supported():
        for name in ("convolution", "convolution_backward", "mm", "addmm"):
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            with warnings.catch_warnings(action="ignore"):
                library.impl(name, widened(kernel), "CPU", with_keyset=True)
    yield
    library._destroy()


@pytest.mark.parametrize("norm", zoo.CIFAR)
def test_attack_in_bf16(benchmark, norm):
    """The search that training runs, on 256 images."""
    model, x, y, balls = subject = zoo.load("ResNet-32", 256)

    def compare():
        for precision in PRECISIONS:
            with state.autocast(precision, x.device):
                z = fr.pgd(model, x, y, balls[norm], steps=10, keep="last", seed=0)
            benchmark.extra_info[precision] = zoo.strength(subject, z)

    benchmark.pedantic(compare, rounds=1)


def small_network():
    layers = []
    for before, after in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 49, 10)).to(zoo.DEVICE)


def test_training_in_bf16(benchmark, check_data):
    """AT-VR on 6,000 MNIST digits for two epochs, with three seeds."""
    data, ball = [t[:6000] for t in check_data[0].load("mnist", "train")], fr.Linf(0.1)

    def accuracies(precision, seed):
        torch.manual_seed(seed)
        options = {"epochs": 2, "batch_size": 64, "lr": 0.02, "seed": seed, "verbose": False}
        model = small_network()
        fr.train_atvr(model, data, threat=ball, lam=0.1, precision=precision, **options)
        report = fr.evaluate(model, zoo.images("mnist"), ball, limit=1000, precision="fp32", seed=0)
        return 100 * report.clean, 100 * report.union

    def compare():
        for precision in PRECISIONS:
            clean, robust = zip(*(accuracies(precision, seed) for seed in range(3)), strict=True)
            benchmark.extra_info[precision] = {
                "clean": statistics.mean(clean),
                "accuracy": statistics.mean(robust),
                "deviation": statistics.stdev(robust),
            }

    benchmark.pedantic(compare, rounds=1)
