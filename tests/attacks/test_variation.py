import pytest
import torch
from torch import nn

import fastrobust as fr
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Misclassify, Separate
from fastrobust.attacks.job import Job
from tests.helpers import (
    BALLS,
    Function,
    Tint,
    dual_norm,
    interior,
    linear,
    saturated,
    small_resnet,
)


def distance(function, pair):
    with torch.no_grad():
        return (function(pair[0]) - function(pair[1])).flatten(1).norm(dim=1)


@pytest.mark.parametrize("threat", BALLS, ids=repr)
@pytest.mark.parametrize("outputs", [1, 10])
def test_reaches_the_closed_form_for_a_rank_one_matrix(threat, outputs, backend, device):
    u, v, x = torch.randn(outputs), torch.randn(192), interior(8, 3, 8, 8).to(device)
    model = linear(u.outer(v)).to(device)
    got = distance(model, fr.variation_pair(model, x, threat)).cpu()
    want = 2 * threat.eps * u.norm() * dual_norm(v, threat)
    torch.testing.assert_close(got, want.expand(8), rtol=0.01, atol=0)


@pytest.mark.parametrize("shape", [(10, 192), (5, 25), (64, 64)])
def test_reaches_the_largest_singular_value_in_l2(shape, backend):
    weight, x = torch.randn(shape), interior(8, shape[1])
    got = distance(
        linear(weight), fr.variation_pair(linear(weight), x, fr.L2(0.3), steps=500, step_size=0.3)
    )
    torch.testing.assert_close(
        got, 0.6 * torch.linalg.matrix_norm(weight, 2).expand(8), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("layer", ["1", fr.input_of("2")], ids=repr)
def test_an_inner_layer_is_read_before_an_in_place_relu(layer, backend, device):
    v, x = torch.randn(30), interior(4, 30).to(device)
    inner = linear(torch.ones(2).outer(v), torch.full((2,), -99.0))  # The ReLU passes nothing.
    model = nn.Sequential(*inner, nn.ReLU(inplace=True), nn.Linear(2, 3)).to(device)
    got = distance(inner, fr.variation_pair(model, x, fr.Linf(0.05), layer=layer)).cpu()
    torch.testing.assert_close(got, (0.1 * 2**0.5 * v.abs().sum()).expand(4), rtol=0.01, atol=0)


@pytest.mark.parametrize("threat", [fr.Linf(0.1), fr.L2(1), fr.L1(8)], ids=repr)
@pytest.mark.parametrize("layer", [None, "layer1.0.conv2", fr.input_of("classifier")], ids=repr)
def test_both_backends_separate_allowed_points_equally(threat, layer):
    model, x = small_resnet().eval(), saturated(16, 3, 8, 8)
    read, reached = fr.Classifier(model).read, {}
    for backend in ("reference", "fast"):
        with fr.use_backend(backend):
            pair = fr.variation_pair(model, x, threat, layer=layer, steps=10, seed=0)
        assert all(threat.check(point, x).all() for point in pair)
        reached[backend] = distance(lambda z: read(z, layer), pair).mean().item()
    start = fr.variation_pair(model, x, threat, layer=layer, steps=1, step_size=1e-9)
    assert reached["fast"] == pytest.approx(reached["reference"], rel=0.03)
    assert reached["fast"] > 1.5 * distance(lambda z: read(z, layer), start).mean()


def test_points_with_equal_outputs_still_separate():
    """Coarse outputs with a straight-through gradient are equal at the start."""
    model = Function(
        lambda _, x: (lambda s: s + (s.round() - s).detach())((x - 0.5).mean(1, keepdim=True) * 10)
    )
    x = torch.full((4, 10_000), 0.5)
    assert distance(model, fr.variation_pair(model, x, fr.Linf(0.1))).tolist() == [2] * 4


def test_bad_layers_are_named():
    shared = nn.ReLU()
    model, x = nn.Sequential(nn.Linear(4, 4), shared, nn.Linear(4, 4), shared), interior(2, 4)
    with pytest.raises(ValueError, match="'1' ran 2 times"):
        fr.variation_pair(model, x, fr.L2(1), layer="1")
    with pytest.raises(ValueError, match=r"no submodule 'clasifier'. Did you mean 'classifier'"):
        fr.variation_pair(small_resnet(), interior(2, 3, 8, 8), fr.L2(1), layer="clasifier")
    time_first = Function(lambda m, x: m.inner(x.T).T, inner=nn.Tanh())
    with pytest.raises(ValueError, match=r"layer 'inner' gives .*\(4, 2\).*first dimension"):
        fr.variation_pair(time_first, x, fr.L2(1), layer="inner")
    with pytest.raises(TypeError, match="layer must be"):
        fr.variation_pair(model, x, fr.L2(1), layer=shared)


def test_each_lane_of_a_joint_search_is_that_search_alone(backend, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
    classifier, x, y = (
        fr.Classifier(model),
        saturated(5, 3, 4, 4).to(device),
        torch.arange(5).to(device) % 4,
    )
    jobs = [
        Job(Misclassify(), fr.L1(2), 2, keep="best"),
        Job(Separate("2"), Tint(0.1), 7),
        Job(Separate(), fr.L2(0.5), 4),
        Job(Misclassify("margin"), fr.Linf(0.1), 1, restarts=2),
        Job(Misclassify(), fr.L2(0.2), 5, random_start=False, keep="best"),
    ]
    with fr.engine.state.exact(device):
        for number, together in enumerate(search(classifier, x, jobs, 10, y)):
            (alone,) = search(classifier, x, [jobs[number]], 10 + number, y)
            torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-5)
            assert together.moved.all()
