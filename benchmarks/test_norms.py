"""`multi_pgd` and `msd` as users call them, in l1, l2 and l-infinity."""

from functools import partial

import pytest

import fastrobust as fr
from benchmarks import zoo
from benchmarks.baselines import tuned_flavours
from benchmarks.norm_baselines import TunedLanes, TunedMSD
from fastrobust.attacks.lanes import lp_table


@pytest.mark.parametrize(
    ("attack", "name", "batch", "steps"),
    zoo.cases(
        *[("multi_pgd", "MLP", 128, 40), ("multi_pgd", "ResNet-18", 32, 10)],
        *[("msd", "MLP", 128, 40), ("msd", "ResNet-18", 32, 10)],
    ),
)
def test_three_norms(race, attack, name, batch, steps):
    model, x, y, balls = subject = zoo.load(name, batch)
    threats = [balls[norm] for norm in ("l1", "l2", "linf")]
    if attack == "msd":
        ours, baseline = partial(fr.msd, model, x, y, threats, steps=steps), TunedMSD
        table = fr.MSDAttack(threats, steps=steps).job().table(x[0].numel())
    else:
        ours = partial(fr.multi_pgd, model, x, y, threats, steps=steps, keep="last")
        jobs = [fr.PGD(threat, steps=steps).job() for threat in threats]
        baseline, table = TunedLanes, lp_table(jobs, x[0].numel())

    def strength(points):
        losses = [zoo.strength(subject, z)["loss"] for z in points]
        return {"loss": sum(losses) / len(losses)}

    contenders = zoo.ours(lambda: ours().view(-1, *x.shape))
    for flavour, options in tuned_flavours(model, x, y).items():
        layout = {"joined": x.is_cuda or name == "MLP", "chunk": options["chunk"]}
        tuned = baseline(model, table, options["dtype"], compiled=options["compiled"], **layout)
        contenders[flavour] = partial(tuned, x, y)
    race(contenders, strength)
