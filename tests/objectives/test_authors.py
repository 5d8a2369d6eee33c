"""The switch for the authors' behaviour, against a plain statement of what their code does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Separate
from fastrobust.attacks.job import Job


def network():
    torch.manual_seed(0)
    layers = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)
    return nn.Sequential(nn.Flatten(), *layers).train()


def found(model, x, job):
    return search(fr.Classifier(model), x, [job], 0, train_mode=True)[0].image.unbind(1)


@pytest.mark.parametrize("ball", [fr.Linf(0.2), fr.L2(0.5)])
def test_the_pair_follows_summed_gradients_in_train_mode(ball):
    model, x, size = network(), torch.rand(8, 3, 2, 2), ball.eps / 4
    points, sums = found(model, x, Job(Separate(), ball, 0)), [0, 0]
    for _ in range(4):
        points = [z.detach().requires_grad_() for z in points]
        distance = (model(points[0]) - model(points[1])).norm(dim=1).mean()
        sums = [a + b for a, b in zip(sums, torch.autograd.grad(distance, points), strict=True)]
        if isinstance(ball, fr.L2):
            sums = [F.normalize(each.flatten(1)).view_as(x) for each in sums]
        steps = sums if isinstance(ball, fr.L2) else [each.sign() for each in sums]
        points = [
            ball.project(z.detach() + size * s, x) for z, s in zip(points, steps, strict=True)
        ]

    def error(authors):
        term = fr.Variation(ball, steps=4, step_size=size, authors=authors)
        assert term.search_mode == ("train" if authors else "eval")
        return (torch.stack(found(model, x, *term.searches)) - torch.stack(points)).abs().max()

    assert error(True) < 1e-5 < 1e-2 < error(False)


def test_what_else_the_switch_changes():
    def modes(objective):
        return [term.search_mode for _, term in objective.terms]

    assert modes(fr.ATVR(fr.L2(1), lam=1, authors=True)) == ["train", "train"]
    assert modes(trades := fr.TRADESVR(fr.L2(1), lam=1, authors=True)) == ["eval", "train"]
    assert [term.searches[0].size(0) for _, term in trades.terms] == [0.2, 0.15]
    assert modes(fr.ATVR(fr.StAdv(0.03), lam=1, authors=True)) == ["eval", "eval"]
    tunings = fr.presets.REX_CIFAR10.corrected
    assert tunings.deepfool_hard.threat.eps == pytest.approx(8 / 255)
    assert tunings.p1 == fr.APGD(fr.L1(10), steps=40)


def test_the_authors_have_no_warm_up():
    data = torch.rand(8, 3, 2, 2), torch.arange(8) % 3
    for authors in (True, False):
        options = {"threat": fr.Linf(0.1), "lam": 1, "epochs": 3, "verbose": False}
        history = fr.train_atvr(network(), data, authors=authors, **options)
        assert ("variation" in history[0]) == authors
