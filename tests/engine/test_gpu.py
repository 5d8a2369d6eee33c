import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.attacks.driver import search
from fastrobust.engine import graphs
from fastrobust.objectives.base import Part, Share
from fastrobust.ops import backend
from tests.helpers import Function, check_replayed_passes, small_resnet

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(id(graph)), replay(graph))
    )
    return seen


def batch(count):
    return torch.rand(count, 3, 16, 16, device="cuda"), torch.randint(10, (count,), device="cuda")


def bf16():
    return torch.autocast("cuda", torch.bfloat16)


@pytest.mark.parametrize("preactivation", [False, True])
@pytest.mark.parametrize("rules", [False, True])
def test_a_replay_equals_ordinary_launches_on_new_data_and_weights(
    rules, preactivation, fast, replays, monkeypatch
):
    model = small_resnet(preactivation).cuda()
    classifier, kept = fr.Classifier(model), []
    for seed, count in enumerate([16, 16, 13, 16]):
        (x, y), radius = batch(count), 1 + seed
        objective = fr.AT(fr.L1(radius)) + fr.Variation(fr.L2(radius), layer="layer1")
        if rules:
            balls = [fr.L1(radius), fr.Linf(radius / 50)]
            objective += fr.MSD(balls) + fr.RAMP(balls)
        jobs = [job for _, term in objective.terms for job in term.searches]
        with bf16():
            got = search(classifier, x, jobs, seed, y)
            with monkeypatch.context() as patch:
                patch.setattr(
                    graphs.GraphCache, "run", lambda _, function, key, inputs: function(*inputs)
                )
                kept.append((got, search(classifier, x, jobs, seed, y)))
        model.conv1.weight.data.normal_(0, 0.2)
        model.bn1.running_mean.normal_(0, 0.2)
    assert len(replays) == 3
    assert len(set(replays)) == 1
    for got, want in kept:  # Checked last: a later replay must not overwrite an earlier result.
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_replayed_passes_follow_images_and_weights_in_any_order(fast, replays):
    check_replayed_passes("cuda")
    assert len(set(replays)) == 3


@pytest.mark.parametrize("path", ["auto", "fast"])
def test_a_padded_average_pool_gives_its_true_gradient(path):
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.Tanh(),
        nn.AvgPool2d(3, 1, 1),
        nn.Flatten(),
        nn.Linear(3136, 10),
    )
    model, (x, y) = nn.Sequential(*layers), batch(8)
    attack = fr.PGD(fr.L2(1), steps=1, keep="last", random_start=False)
    with fr.use_backend("reference"):
        want = attack(model, x.cpu(), y.cpu()).cuda() - x
    with fr.use_backend(path):
        assert (attack(model.cuda(), x, y) - x - want).norm() < 0.01 * want.norm()


def test_an_update_never_waits_for_the_gpu(fast):
    classifier, (x, y) = fr.Classifier(small_resnet().cuda()), batch(16)
    objective = fr.ATVR(fr.Linf(0.03), lam=1)
    try:
        for mode in ("default", "default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with bf16():
                loss = objective.loss(classifier, Share([Part(x, y)], len(x)), 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss > 0


def test_a_model_that_waits_for_the_cpu_runs_without_a_graph(fast, replays):
    shift = torch.tensor([0.1])
    model = Function(lambda m, x: m.net(x + shift.to(x.device)), net=small_resnet()).cuda()
    x, y = batch(8)
    results = [fr.pgd(model, x, y, fr.Linf(0.03), steps=2) for _ in range(3)]
    assert not replays
    assert not torch.equal(results[-1], x)
    assert "no CUDA graph" in fr.explain(model, x).reason


def test_searches_run_on_the_callers_stream(fast):
    model, (x, y) = small_resnet().cuda(), batch(16)
    attack, late = fr.PGD(fr.Linf(0.03), steps=2), torch.zeros_like(x)
    with bf16():
        want = attack(model, x, y, seed=0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                late.zero_()
                torch.cuda._sleep(10**7)
                assert torch.equal(attack(model, late.copy_(x), y, seed=0), want)


def test_memory_is_flat_over_varying_batch_sizes(fast):
    model, sizes, used = small_resnet().cuda(), torch.randint(1, 65, (200,)).tolist(), []
    for number, count in enumerate(sizes):
        with bf16():
            fr.pgd(model, *batch(count), fr.Linf(0.03), steps=2)
        if number in (99, 199):
            gc.collect()
            used.append(torch.cuda.memory_allocated())
    assert used[1] <= 1.05 * used[0]


def test_a_wrong_kernel_falls_back_with_one_warning(monkeypatch):
    from fastrobust.kernels import launchers as kernels

    monkeypatch.setattr(backend, "_failed", set())
    monkeypatch.setattr(fr.ops.rows.topk, "_checked", set())
    monkeypatch.setattr(kernels, "topk", lambda scores, k: scores[:, 0] * 0)
    scores = torch.rand(3, 9, device="cuda")
    with pytest.warns(UserWarning, match="topk kernel failed") as caught:
        results = [fr.ops.topk(scores, 1) for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(result, scores.amax(1)) for result in results)


def test_starting_noise_is_the_cpus():
    model, x = small_resnet(), torch.rand(4, 3, 8, 8)
    for threat in (fr.Linf(0.1), fr.L2(1), fr.L1(5)):
        attack = fr.PGD(threat, steps=1, step_size=1e-9, keep="last")
        starts = [attack(model.to(device), x, [0] * 4, seed=5) for device in ("cpu", "cuda")]
        torch.testing.assert_close(*starts, rtol=0, atol=2e-6)


@pytest.mark.parametrize("threat", [fr.Linf(8 / 255), fr.L2(0.5), fr.L1(12)], ids=repr)
def test_bf16_attacks_as_hard_as_fp32_on_a_trained_network(threat, shared):
    images, networks = shared
    x, y = (t[:1000].cuda() for t in images.load("cifar10", "test"))
    model = networks.load("resnet32-linf").cuda()
    with fr.use_backend("reference"):
        want = F.cross_entropy(model(fr.pgd(model, x, y, threat, steps=10, seed=0)), y)
    with fr.use_backend("fast"), bf16():
        z = fr.pgd(model, x, y, threat, steps=10, seed=0)
        paths = {layer.path.partition(",")[0] for layer in fr.explain(model, x).layers}
        assert paths == {"Triton", "max-pool kernel", "autograd"}
    assert F.cross_entropy(model(z), y).item() == pytest.approx(want.item(), rel=0.02)
