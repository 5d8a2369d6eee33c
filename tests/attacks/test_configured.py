import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
import torch

import fastrobust as fr
from tests.helpers import Function, interior, losses, smooth

ATTACKS = [
    fr.PGD(fr.L1(6), steps=5, pixels=(2, 9)),
    fr.APGD(fr.L2(1), steps=5, loss="dlr", rivals=2),
    fr.MSDAttack([fr.L1(1), fr.L2(0.1), fr.Linf(0.2)], steps=5),
    fr.DeepFool(fr.Linf(0.2), steps=5),
    fr.CW2(steps=20, lr=0.1, rounds=5, radius=2),
    fr.presets.PaperPGD(fr.L2(1), steps=20, step_size=0.1),
]


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_it_is_a_value(attack):
    assert {attack, pickle.loads(pickle.dumps(attack))} == {attack}
    assert eval(repr(attack), vars(fr) | vars(fr.presets)) == attack
    with pytest.raises(FrozenInstanceError):
        attack.steps = 3


@pytest.mark.parametrize("attack", ATTACKS, ids=repr)
def test_it_stands_wherever_a_threat_does(attack):
    model, x = smooth(), interior(20, 48)
    y = model(x).argmax(1)
    z = fr.pgd(model, x, y, attack, seed=0)
    report = fr.evaluate(model, (x, y), {"it": attack}, seed=0)
    assert report.accuracy["it"] == (model(z).argmax(1) == y).sum().item() / 20 < 0.5
    for objective in (fr.AT(attack), fr.Avg({"adversarial": attack})):
        objective(model, x, y, seed=0)
        assert objective.metrics["adversarial_accuracy"] == pytest.approx(report.accuracy["it"])


def test_an_unbounded_attack_joins_a_union_only_when_named():
    model, x = smooth(), interior(20, 48)
    report = fr.evaluate(model, (x, model(x).argmax(1)), {"l2": fr.L2(0.01), "cw2": fr.CW2()})
    assert report.union == report.accuracy["l2"] > report.union_of("l2", "cw2") == 0
    with pytest.raises(ValueError, match="there is no union"):
        _ = fr.evaluate(model, (x, model(x).argmax(1)), fr.CW2(steps=2)).union


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda model, x, y: x + 0.11, "20 of the 20 images .* lie outside Linf"),
        (lambda model, x, y: x * torch.nan, "lie outside"),
        (lambda model, x, y: (x, y), r"must give images \(20, 48\), but gave tuple"),
    ],
)
def test_foreign_code_that_cheats_is_caught(fn, message):
    model, x, attack = smooth(), interior(20, 48), fr.Attack(fn, fr.Linf(0.1))
    with pytest.raises(ValueError, match=message):
        fr.evaluate(model, (x, model(x).argmax(1)), attack)
    assert all(weight.requires_grad for weight in model.parameters())


def test_foreign_code_that_meets_a_dead_gradient_is_reported():
    def attack(model, x, y):
        assert model(x[:0]).shape == (0, 5)
        return x

    model, x = (
        Function(lambda m, x: m.head((x * 255).round() / 255), head=smooth()),
        interior(4, 48),
    )
    with pytest.warns(UserWarning, match="4 of 4 images had a zero or NaN gradient"):
        fr.Attack(attack, fr.Linf(0.1))(model, x, model(x).argmax(1))


@pytest.mark.parametrize("kind", [fr.PGD, fr.APGD])
def test_restarts_start_at_random_though_the_first_run_does_not(kind):
    model, x = smooth(), interior(30, 48)
    once, again = (kind(fr.L2(2), steps=2, random_start=False, restarts=n) for n in (1, 5))
    y = model(x).argmax(1)
    assert losses(model, again(model, x, y), y).sum() > losses(model, once(model, x, y), y).sum()


def test_msd_over_the_papers_pgds_is_the_papers_msd():
    paper = fr.presets.REX_CIFAR10
    sparse = fr.MSD(list(paper.pgds.values())).searches[0].choices[0]
    assert (sparse.threat, sparse.pixels, sparse.step_size) == (fr.L1(10), (5, 20), 40 / 255)


def test_the_papers_p1_moves_one_pixel_even_if_it_cannot():
    model, x = torch.nn.Linear(3, 2, bias=False), torch.tensor([[1, 0.5, 0.5], [0.2, 0.5, 0.5]])
    model.weight.data = torch.tensor([[0.0, 0, 0], [3, 2, 1]])
    attack = fr.presets.PaperPGD(fr.L1(0.25), steps=4, step_size=0.1, random_start=False)
    want = torch.tensor([[1, 0.5, 0.5], [0.45, 0.5, 0.5]])
    torch.testing.assert_close(attack(model, x, [0, 0]), want)


def test_the_presets_reproduce_the_undefended_column_of_rex_table_1(shared):
    x, y = (t[:1000] for t in shared[0].load("mnist", "test"))
    paper = fr.presets.REX_MNIST
    attacks = {
        name: replace(attack, restarts=10) if isinstance(attack, fr.PGD) else attack
        for name, attack in (paper.pgds | paper.mixed | paper.unseen).items()
    }
    report = fr.evaluate(shared[1].load("mlp-plain"), (x, y), attacks, seed=0)
    published = {"p1": 95.5, "p2": 1.8, "pinf": 0, "deepfool": 3.3, "cw2": 4.4}
    published |= {"pinf_hard": 0, "deepfool_hard": 0, "cw2_hard": 2.3}
    assert report.clean == 0.981
    assert {k: 100 * v for k, v in report.accuracy.items()} == pytest.approx(published, abs=1)


@pytest.mark.parametrize("attack", [fr.pgd, fr.apgd])
def test_100_l1_steps_come_within_3_points_of_autoattack(attack, shared):
    x, y = (t[:100] for t in shared[0].load("cifar10", "test"))
    model = shared[1].load("resnet32-linf")
    z = attack(model, x, y, fr.L1(12), steps=100, seed=0)
    assert fr.L1(12).check(z, x).all()
    assert (model(z).argmax(1) == y).sum() <= 6 + 3  # AutoAttack leaves 6 of these 100.
