import copy

import pytest
import torch

import fastrobust as fr
from tests.helpers import blobs, small_resnet

QUIET = {"batch_size": 8, "seed": 0, "verbose": False}


class Rates(fr.Callback):
    def on_start(self, run):
        self.seen = []

    def before_step(self, run):
        self.seen.append(run.optimizer.param_groups[0]["lr"])


def test_milestones_rise_and_then_fall():
    schedule, rates = fr.Milestones(4, 3, warmup=2), Rates()
    options = {"epochs": 5, "lr": 0.04, "scheduler": schedule, "callbacks": [rates]}
    fr.train(small_resnet(), blobs(16), fr.Clean(), **options, **QUIET)
    assert rates.seen == pytest.approx([0.01, 0.02, 0.03, *[0.04] * 3, *[4e-3] * 2, *[4e-4] * 2])


def test_other_milestones_are_another_run(tmp_path):
    options = {"epochs": 1, "out": tmp_path, **QUIET}
    fr.train(small_resnet(), blobs(16), fr.Clean(), scheduler=fr.Milestones(3), **options)
    with pytest.raises(ValueError, match=r"Milestones\(3\), and now Milestones\(4\)"):
        fr.train(small_resnet(), blobs(16), fr.Clean(), scheduler=fr.Milestones(4), **options)


def test_pretraining_is_clean_epochs_outside_the_count():
    model, data = small_resnet(), blobs(16)
    plain = copy.deepcopy(model)
    options = {"scheduler": "constant", "optimizer": lambda w: torch.optim.SGD(w, 0.01), **QUIET}
    history = fr.train(model, data, fr.Clean(), epochs=1, callbacks=[fr.Pretraining(2)], **options)
    assert [record["loss"] for record in history] == [
        fr.train(plain, data, fr.Clean(), epochs=3, **options)[-1]["loss"]
    ]


def test_a_limit_on_validation_is_a_random_part_of_the_share(capsys):
    x, y = blobs(200)
    data, options = (x[y.argsort()], y.sort().values), {"validation": 0.5, "validation_limit": 20}
    constant = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(x[0].numel(), 4))
    constant[1].bias.data[0] = 1e3
    with pytest.warns(UserWarning, match="collapsed"):
        (record,) = fr.train(constant, data, fr.Clean(), epochs=1, lr=0, seed=0, **options)
    assert record["validation_clean"] < 0.6
    printed = capsys.readouterr().out
    assert "100 images, batch" in printed
    assert "20 images, keep" in printed
