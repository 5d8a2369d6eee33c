"""As much of the GPU path as a CPU can run."""

import re
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastrobust as fr
from fastrobust.attacks import driver
from fastrobust.attacks.boundary import Nearest
from fastrobust.attacks.goals import Misclassify
from fastrobust.engine import graphs, plan
from fastrobust.ops import backend
from tests.helpers import (
    check_replayed_passes,
    saturated,
    small_resnet,
)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU here")
@pytest.mark.parametrize("preactivation", [False, True])
def test_a_search_on_the_interpreted_triton_kernels_matches_the_reference(
    preactivation, monkeypatch
):
    pytest.importorskip("triton")
    from fastrobust.kernels import launchers as kernels

    model, x, y = small_resnet(preactivation), saturated(2, 3, 8, 8), [0, 1]
    attack = fr.PGD(fr.L2(1), steps=2, keep="last", random_start=False)
    with fr.use_backend("reference"):
        want = attack(model, x, y) - x
    monkeypatch.setattr(backend, "_load", lambda device_type: kernels)
    with fr.use_backend("fast"), torch.autocast("cpu", torch.float16):
        assert "Triton" in str(fr.explain(model, x))
        got = attack(model, x, y) - x
    assert (got - want).norm() < 0.1 * want.norm()


class Recorder(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded operations on the recorded tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays, self.launches = [], 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in (
            "_local_scalar_dense",
            "nonzero",
            "lift_fresh",
        )
        result = function(*args, **kwargs or {})
        if not function.is_view and isinstance(result, torch.Tensor | tuple | list):
            self.calls.append(lambda: self.repeat(result, function, args, kwargs or {}))
            self.launches += not re.search("empty|unsafe_view", function.__name__)
        return result

    @staticmethod
    def repeat(result, function, args, kwargs):
        new = function(*args, **kwargs)
        for old, value in zip(
            *(torch.utils._pytree.tree_leaves(t) for t in (result, new)), strict=True
        ):
            old.data.copy_(value)

    def pool(self):
        return None

    def replay(self):
        self.replays += 1
        with torch.no_grad():
            for call in self.calls:
                call()


@pytest.fixture
def recorded(monkeypatch):
    """Send CPU searches through the graph cache, with `Recorder` as the graph."""
    from fastrobust.ops import cpu

    fr.explain(small_resnet(), saturated(2, 3, 8, 8))  # Dynamo must first see the real torch.cuda.
    made, launch, make_plan = [], cpu._launch, plan._make_plan

    @contextmanager
    def recording(graph, *args, **options):
        def note(*arguments):
            graph.calls.append(lambda: launch(*arguments))
            graph.launches += 1
            launch(*arguments)

        made.append(graph)
        with monkeypatch.context() as patch, graph:
            patch.setattr(cpu, "_launch", note)
            patch.setattr(cpu.memory, "empty", lambda *shape, **kind: torch.empty(shape, **kind))
            yield

    monkeypatch.setattr(
        plan, "_make_plan", lambda *a: plan.Plan(make_plan(*a).rewritten, graphs.GraphCache())
    )
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    for name, stand_in in {
        "CUDAGraph": Recorder,
        "graph": recording,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return made


def plain_jobs(size):
    variation = fr.Variation(fr.L2(size), layer="layer1", steps=3)
    return [fr.PGD(fr.L1(size), steps=2).job(), *variation.searches]


def ruled_jobs(size):
    balls = [fr.L1(size), fr.L2(size), fr.Linf(size / 50)]
    attacks = [
        fr.MSDAttack(balls, steps=3),
        *(fr.APGD(ball, steps=4, loss="dlr") for ball in balls),
    ]
    nearest = Nearest(Misclassify("margin", rival=0), balls[0], 3, keep="best", random_start=False)
    return [nearest, *(attack.job() for attack in attacks), *fr.TRADES(balls[1], steps=2).searches]


def rendered_jobs(size):
    """Their numbers are fixed in the graph, so they stay the same."""
    threats = [fr.StAdv(0.1), fr.ReColor(0.05), fr.Elastic(0.5), fr.Wasserstein(0.1)]
    threats += [fr.JPEG(0.2), fr.JPEG(9, norm="l1")]
    attacks = [fr.PGD(threat, steps=2, random_start=True, keep="last") for threat in threats]
    corners = fr.PGD(threats[0], steps=2, rule="two_sided").job()
    return [*(a.job() for a in attacks), corners, *fr.Variation(threats[0], steps=2).searches]


# One graph is the search, one scores the clean images, and one gives TRADES their logits.
@pytest.mark.parametrize(
    ("make_jobs", "count"), [(plain_jobs, 2), (ruled_jobs, 3), (rendered_jobs, 1)]
)
def test_a_recorded_search_never_reads_a_value_and_follows_data_radii_and_weights(
    make_jobs, count, recorded, fast, monkeypatch
):
    model, kept = small_resnet(), []
    classifier = fr.Classifier(model, mean=0.5, std=0.25, data="pixels")
    for seed, size in enumerate([8, 8, 5, 8, 8]):
        side = 16 if make_jobs is rendered_jobs else 8
        x, y = saturated(size, 3, side, side), torch.randint(10, (size,))
        jobs = make_jobs(1 + seed)
        got = driver.search(classifier, x, jobs, seed, y)
        with monkeypatch.context() as patch:
            patch.setattr(
                graphs.GraphCache, "run", lambda _, function, key, inputs: function(*inputs)
            )
            kept.append((got, driver.search(classifier, x, jobs, seed, y)))
        model.conv1.weight.data.normal_(0, 0.2)
        model.bn1.running_mean.normal_(0, 0.2)
        if seed == 3:  # New addresses must not be served by the old graph.
            model.conv1.weight.data = -model.conv1.weight.data
    assert [graph.replays for graph in recorded] == [3] * count
    for got, want in kept:
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_replayed_passes_follow_images_and_weights_in_any_order(recorded, fast):
    check_replayed_passes("cpu")
    assert [graph.replays for graph in recorded] == [18, 18, 2]


BALLS = [fr.L1(12), fr.L2(0.5), fr.Linf(0.03)]
# The most launches in a step on ResNet-18, of which 42 are its layers in the two directions.
LAUNCHES = {
    "AT": (lambda steps: fr.AT(BALLS[2], steps=steps), 50),
    "AT-VR": (lambda steps: fr.ATVR(BALLS[2], lam=1, steps=steps), 52),
    "REx": (lambda steps: fr.REx(BALLS, steps=steps), 53),
    "MSD": (lambda steps: fr.MSD(BALLS, steps=steps), 111),
}


def test_a_step_takes_few_launches_beyond_the_networks(recorded, fast):
    model, x = fr.Classifier(fr.models.resnet18()), saturated(8, 3, 8, 8)

    def launches(objective):
        jobs = [job for _, term in objective.terms for job in term.searches]
        for _ in range(2):
            driver.search(model, x, jobs, 0, torch.arange(8))
        return recorded[-1].launches

    for name, (make, most) in LAUNCHES.items():
        assert 42 < launches(make(3)) - launches(make(2)) <= most, name
