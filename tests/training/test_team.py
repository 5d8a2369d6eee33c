"""Two gloo processes under torchrun, against one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastrobust as fr
from tests.training import runs

pytestmark = pytest.mark.xdist_group("team")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    out = tmp_path_factory.mktemp("team")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launch, "-m", runs.__name__, "member", out],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return out, *(torch.load(out / f"{rank}.pt") for rank in range(2))


@pytest.mark.parametrize("name", [*runs.SHARED, "wrapped"])
def test_two_processes_train_as_one_does(team, name):
    weights, losses = runs.shared_run(name.replace("wrapped", "rex"), runs.network(noisy=False))
    for found in team[1:]:
        torch.testing.assert_close(
            [*found[name][0].values()], [*weights.values()], rtol=0, atol=1e-5
        )
        assert found[name][1] == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "exchanges"),
    [("own atvr", "atvr", 1), ("own rex", "rex", 1), ("own rex in parts", "rex", 2)],
)
def test_in_ones_own_loop_the_gradient_is_the_whole_batchs(team, name, kind, exchanges):
    want = runs.own_loop(runs.SHARED[kind]()[0], runs.network(noisy=False))
    for found in team[1:]:
        torch.testing.assert_close(found[name][0], want, rtol=0, atol=1e-5)
        assert found[name][1] == exchanges  # One for each backward pass, and none in a search.


def test_with_batchnorm_and_dropout_the_processes_agree_and_resume_exactly(team):
    _, first, second = team
    for weights in (first["batchnorm"][1], *second["batchnorm"]):
        torch.testing.assert_close(weights, first["batchnorm"][0], rtol=0, atol=0)
    torch.testing.assert_close(first["own batchnorm"], second["own batchnorm"], rtol=0, atol=0)


def test_each_of_101_samples_is_attacked_once(team):
    out, first, second = team
    want = runs.evaluate(seed=first["evaluation"][1])
    assert 0.1 < want.union < 0.9
    for robust in (
        first["evaluation"][0],
        second["evaluation"][0],
        fr.Report.load(out / "report").robust,
    ):
        torch.testing.assert_close(robust, want.robust)
    spent, total = (
        [found["evaluation"][2] for found in team[1:]],
        sum(b for _, b in want.passes.values()),
    )
    assert sum(spent) == total
    assert min(spent) > 0.3 * total
    assert (first["loader"], first["alone"]) == (40, 5)


def test_processes_with_other_settings_are_refused(team):
    assert all("differ in their optimizer" in found["refusal"] for found in team[1:])


def test_a_bad_sample_in_one_process_stops_both(team):
    assert all("NaN" in found["spoilt"] for found in team[1:])
