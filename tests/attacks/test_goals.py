"""Each goal's score against its formula, and its closed-form ascent against autograd."""

import pytest
import torch
from torch.nn import functional as F

from fastrobust.attacks.goals import Diverge, Misclassify, pick, ranked_rivals


def assert_ascends(goal, logits, y, target, want):
    torch.testing.assert_close(goal.measure(logits, y, target)[0], want)
    (grad,) = torch.autograd.grad(want.sum(), logits)
    got = goal.ascent(logits.detach(), y, target)
    torch.testing.assert_close(F.normalize(got), F.normalize(grad))


@pytest.mark.parametrize("aim", ["away", "rival", "target"])
def test_dlr(aim):
    logits = torch.randn(50, 10, dtype=torch.float64, requires_grad=True)
    y = logits.argsort(descending=True)[torch.arange(50), torch.arange(50) % 2]
    target, z = ranked_rivals(logits, y)[:, 4], logits.sort(descending=True).values

    def best_but(classes):
        return (logits - 1e9 * F.one_hot(classes, 10)).amax(1)

    aimed = z[:, 0] - (z[:, 2] + z[:, 3]) / 2
    goal, want = {
        "away": (Misclassify("dlr"), (best_but(y) - pick(logits, y)) / (z[:, 0] - z[:, 2])),
        "rival": (Misclassify("dlr", rival=4), (pick(logits, target) - pick(logits, y)) / aimed),
        "target": (Misclassify("dlr", True), (pick(logits, target) - best_but(target)) / aimed),
    }[aim]
    assert_ascends(goal, logits, y, target, want)


@pytest.mark.parametrize(("classes", "rival"), [(2, None), (2, 0), (3, 0)])
def test_dlr_is_the_margin_where_there_are_too_few_classes(classes, rival):
    logits = torch.randn(9, classes, requires_grad=True)
    y, target = torch.zeros(9, dtype=torch.long), torch.ones(9, dtype=torch.long)
    assert_ascends(Misclassify("dlr", rival=rival), logits, y, target, logits[:, 1] - logits[:, 0])


def test_the_divergence_of_trades():
    clean, logits = torch.randn(2, 9, 5, dtype=torch.float64).unbind()
    y, logits = clean.argmax(1), logits.requires_grad_()
    want = F.kl_div(logits.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
    assert_ascends(Diverge(), logits, y, Diverge().aim(y, y, clean), want)


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_the_divergence_has_a_direction_on_a_confident_or_unmoved_model(shift):
    clean, y = torch.tensor([[500.0, 0.0, -50.0, -torch.inf]]), torch.tensor([0])
    logits, target = clean + torch.tensor([0, shift, 0, 0]), Diverge().aim(y, y, clean)
    up = Diverge().ascent(logits, y, target)
    torch.testing.assert_close(up / up[0, 1].abs(), torch.tensor([[-1.0, 1.0, 0.0, 0.0]]))
    assert Diverge().measure(logits, y, target)[0].isfinite().all()


def test_a_class_that_is_ruled_out_is_still_ranked_before_the_label():
    logits = torch.tensor([[1.0, -torch.inf, 0.5, torch.nan]])
    assert ranked_rivals(logits, torch.tensor([0])).tolist() == [[2, 3, 1]]
