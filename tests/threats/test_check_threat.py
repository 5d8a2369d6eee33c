import re
from pathlib import Path

import pytest
import torch

import fastrobust as fr
from tests.helpers import BALLS, Tint
from tests.threats.cases import THREATS, problem

FAULTS = {
    "lacks render": {"render": property()},
    "eps must be": {"eps": property(lambda self: "8/255", lambda self, value: None)},
    r"start\(\) raised AttributeError": {"start": lambda self, x, noise: noise.uniform(3)},
    "must render x itself": {"render": lambda self, s, x: 1 - x + s[:, :, None, None]},
    "random by itself": {"start": lambda self, x, noise: 0.01 * torch.rand(len(x), 3)},
    "ignores `noise`": {"start": lambda self, x, noise: torch.zeros(len(x), 3)},
    "row for each": {"start": lambda self, x, noise: torch.zeros(3)},
    "writes to its arguments": {"project": lambda self, s, x: s.clamp_(-self.eps, self.eps)},
    "nothing bounds": {"project": lambda self, s, x: s},
    r"rejects what project\(\)": {"check": lambda self, s, x: s.abs().amax(1) < self.eps / 2},
    "guards nothing": {"check": lambda self, s, x: s.isfinite().all(1)},
    "accepts NaN": {"check": lambda self, s, x: ~(s.abs().amax(1) > self.eps)},
    r"check\(\) must give a bool": {"check": lambda self, s, x: s.abs().max() <= self.eps},
    r"check\(\) mixes": {"check": lambda self, s, x: (s.abs().max() <= self.eps).expand(len(s))},
    r"project\(\) mixes": {"project": lambda self, s, x: s * (self.eps / s.norm()).clamp(max=1)},
    "another result each": {"render": lambda self, s, x: x + s[..., None, None] * torch.rand(())},
    r"of shape \(4, 3, 32, 32\)": {"render": lambda self, s, x: x.flatten(1)},
    "zero or NaN gradient": {"render": lambda self, s, x: x + s.detach()[:, :, None, None]},
    "NaN or infinity": {"render": lambda self, s, x: x + (s / s.abs())[:, :, None, None]},
    "miss part of the set": {"project": lambda self, s, x: s.clamp(-self.eps / 10, self.eps / 10)},
    "too lenient": {"check": lambda self, s, x: s.amax(1) <= self.eps},
    "Part of the parameter": {
        "render": lambda self, s, x: (
            x + torch.cat([s[:, :1], s[:, 1:].detach()], 1)[..., None, None]
        )
    },
    "at the clean image": {
        "pgd_random_start": False,
        "render": lambda self, s, x: x + s[..., None, None] ** 2,
    },
    "scales with the gradient": {"direction": lambda self, grad, s, x: grad},
    r"direction\(\) mixes": {"direction": lambda self, grad, s, x: grad / grad.norm()},
    "uphill": {"vertex": lambda self, grad, s, x: -self.eps * grad.sign()},
    "hashable": {"recordable": True, "__hash__": None},
    "do not raise": {"direction": lambda self, grad, s, x: -grad.sign()},
    r"penalty\(\) must give": {"penalty": lambda self, s, x: s.square().sum()},
    r"penalty\(\) has no gradient": {"penalty": lambda self, s, x: s.detach().square().sum(1)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message):
    with pytest.raises(AssertionError, match=message):
        fr.testing.check_threat(type("Broken", (Tint,), FAULTS[message])(0.1))


@pytest.mark.parametrize(
    "threat", [*BALLS, Tint(0.1), fr.Elastic(0.25, zoom=True), *THREATS.values()], ids=repr
)
def test_sound_threats_pass_and_the_generator_is_left_alone(threat):
    model, x, _ = problem()
    before = torch.get_rng_state()
    if isinstance(threat, fr.LPIPS):
        fr.testing.check_threat(threat, x, model=model)
    else:
        fr.testing.check_threat(threat)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_manuals_threat_is_short_and_works_everywhere():
    page = (Path(__file__).parents[2] / "docs" / "threats.md").read_text()
    code = re.search(r"## Your own threat.*?```python\n(.*?)```", page, re.S)[1]
    assert len(code.splitlines()) < 30
    exec(code, names := {})
    threat, (model, x, y) = names["Lighting"](0.3), problem(12)
    assert fr.evaluate(model, (x, y), threat).union < 0.8
    objective = fr.REx([threat, fr.L2(0.1)]) + fr.Variation(threat)
    objective(model, x, y).backward()
    assert objective.metrics["lighting_loss"] > objective.metrics["clean_loss"]
    assert objective.metrics["variation"] > 0
