import dataclasses

import numpy as np
import pytest
import torch

import fastrobust as fr
from fastrobust.ops.noise import row_keys
from tests.helpers import BALLS, Tint, interior


def test_threats_are_immutable_values():
    assert fr.L2(1) == fr.L2(np.float32(1)) == fr.L2(torch.tensor(1.0)) != fr.L1(1)
    assert len({fr.Linf(0.1), fr.Linf(0.1), fr.L2(0.1)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        fr.Linf(0.1).eps = 0.2
    assert [repr(t) for t in (fr.Linf(8 / 255), fr.Linf(0.2), fr.L1(12))] == [
        "Linf(8/255)",
        "Linf(0.2)",
        "L1(12)",
    ]
    assert all(isinstance(threat, fr.Threat) for threat in (*BALLS, Tint(0.1)))


def test_grey_levels_as_a_radius_get_a_suggestion():
    with pytest.raises(ValueError, match="8/255"):
        fr.Linf(8)


@pytest.mark.parametrize("kind", [fr.Linf, fr.L2, fr.L1])
@pytest.mark.parametrize("eps", [-0.1, float("nan"), float("inf"), "0.1", None, torch.ones(4) / 9])
def test_bad_radius_is_refused(kind, eps):
    with pytest.raises((ValueError, TypeError), match="radius must be"):
        kind(eps)


@pytest.mark.parametrize("threat", BALLS, ids=repr)
def test_check_draws_the_line_at_the_radius_and_the_box(threat):
    x = interior(1, 20).repeat(4, 1)
    x[2, 0] = 1
    z = x.clone()
    z[:, 0] += torch.tensor([threat.eps, threat.eps * 1.001, 0.001, torch.nan])
    assert threat.check(z, x).tolist() == [True, False, False, False]


@pytest.mark.parametrize("threat", BALLS, ids=repr)
def test_start_lies_at_its_share_of_the_radius(threat):
    x, reach = interior(3, 2, 30, 30), torch.tensor([0.25, 0.5, 1])
    z = threat.start(x, fr.Noise(row_keys(0, torch.arange(3), 0, 0), reach))
    length = torch.linalg.vector_norm((z - x).flatten(1), threat.order, dim=1) / threat.eps
    want = torch.ones(3) if isinstance(threat, fr.Linf) else reach
    torch.testing.assert_close(length, want, rtol=0.01, atol=0)
    assert torch.equal(threat.start(x, None), x)
