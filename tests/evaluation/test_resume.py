"""`evaluate(out=)`: after a kill, with a new threat, and with anything else changed."""

import copy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fastrobust as fr
from fastrobust.engine import tally
from fastrobust.evaluation import trial
from tests.evaluation.cases import wider
from tests.helpers import Function, saturated, smooth

THREATS = {"linf": fr.Linf(0.02), "l1": fr.L1(0.3), "pgd": fr.PGD(fr.L2(0.1), steps=3, restarts=2)}


def make_case():
    torch.manual_seed(0)
    model, x = smooth(width=108), saturated(24, 3, 6, 6)
    return model, (x, model(x).argmax(1))


@pytest.fixture
def case():
    return make_case()


def run(case, out, threats=THREATS, **options):
    return fr.evaluate(*case, threats, out=out, **{"batch_size": 10, "seed": 0} | options)


def assert_same(got, want):
    assert got.to_json() == want.to_json()
    torch.testing.assert_close(got.examples, want.examples, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def searched(function):
    with tally.counting() as spent:
        result = function()
    return spent["backward"], result


@pytest.mark.parametrize("batches", [0, 2, 9, 25])
def test_an_interrupted_run_ends_as_an_unbroken_one_and_repeats_little(
    batches, case, tmp_path, monkeypatch
):
    whole, want = searched(lambda: run(case, None))
    search, calls = trial.search, iter(range(batches))

    def failing(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return search(*args)

    with monkeypatch.context() as patch, tally.counting() as first:
        patch.setattr(trial, "search", failing)
        with pytest.raises(KeyboardInterrupt):
            run(case, tmp_path)
    assert "interrupted before" in str(fr.Report.load(tmp_path))
    rest, got = searched(lambda: run(case, tmp_path, seed=None))
    assert 0 < want.union < 1
    assert whole <= first["backward"] + rest < 1.05 * whole  # Only the batch under way is lost.
    assert_same(got, want)
    assert_same(fr.Report.load(tmp_path), want)
    assert not list(tmp_path.glob("unfinished*"))


def test_a_run_killed_in_the_middle_of_a_write_continues(case, tmp_path):
    script = f"""
import os, itertools
from tests.evaluation.test_resume import make_case, run
calls = itertools.count()
os.fsync = lambda file: next(calls) < 12 or (os.ftruncate(file, 9), os.kill(os.getpid(), 9))
run(make_case(), {str(tmp_path)!r})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert done.returncode == -signal.SIGKILL
    assert_same(run(case, tmp_path), run(case, None))


def test_a_finished_run_is_loaded_and_a_new_threat_runs_alone(case, tmp_path):
    first = run(case, tmp_path, {"linf": THREATS["linf"]})
    assert searched(lambda: run(case, tmp_path, {"linf": THREATS["linf"]}, batch_size=3))[0] == 0
    spent, report = searched(lambda: run(case, tmp_path, {"l1": THREATS["l1"]}))
    assert (spent, list(report.robust)) == (report.passes["l1"][1], ["l1"])
    assert fr.Report.load(tmp_path).accuracy == first.accuracy | report.accuracy


def test_a_column_that_skipped_samples_is_run_in_full_when_it_is_needed(case, tmp_path):
    assert "l1" not in run(case, tmp_path, union_only=True).accuracy
    kept = fr.Report.load(tmp_path).columns["l1"].broken_by
    with torch.inference_mode():
        full = run(case, tmp_path)
    assert full.accuracy == run(case, None).accuracy
    assert torch.equal(full.columns["l1"].broken_by[kept >= 0], kept[kept >= 0])


def test_a_stored_ball_inherits_from_a_narrower_one_that_comes_later(case, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fr.evaluation.suites, "run_fast", lambda trial, threat: None)
        run(case, tmp_path, {"wide": fr.Linf(0.03)})
    narrow = run(case, tmp_path, {"narrow": fr.Linf(0.02)})
    stored = fr.Report.load(tmp_path)
    assert stored.accuracy["wide"] == narrow.union < 1
    assert torch.equal(stored.examples["wide"], narrow.examples["narrow"])


def test_a_users_code_that_prints_alike_is_told_apart(case, tmp_path):
    class Rows(fr.Linf):
        def __init__(self, eps, rows):
            super().__init__(eps)
            vars(self)["rows"] = rows

    def shifting(amount):
        return fr.Attack(lambda model, x, y: (x + amount).clamp(0, 1), fr.Linf(0.1))

    for make in (lambda n: fr.PGD(Rows(0.1, n), steps=1), lambda n: shifting(n / 50)):
        name = str(id(make))
        for _ in range(2):
            run(case, tmp_path, {name: make(1)})
        with pytest.raises(ValueError, match="other code or settings"):
            run(case, tmp_path, {name: make(2)})


def test_autoattack_starts_from_the_fast_suites_survivors(case, tmp_path, monkeypatch):
    fast, sizes = run(case, tmp_path, {"t": wider(THREATS["linf"], 2)}), []

    def harmless(member, network, x, y, keys):
        sizes.append(len(x))
        return fr.attacks.job.Found.of(x, 0 * x[:, 0, 0, 0], y < 0, y >= 0)

    monkeypatch.setattr(fr.attacks.autoattack.Member, "run", harmless)
    both = run(case, tmp_path, {"t": wider(THREATS["linf"], 2)}, suite="autoattack", batch_size=99)
    assert sizes == [fast.robust["t"].sum()] * 4
    assert "the fast suite, then AutoAttack" in both.attacks["t"]
    assert torch.equal(both.examples["t"], fast.examples["t"])


def test_anything_else_is_refused_and_the_folder_stays_intact(case, tmp_path):
    (model, (x, y)), threats = case, {"t": THREATS["pgd"]}
    run(case, tmp_path, threats)
    before, nudged, other = contents(tmp_path), copy.deepcopy(model), copy.deepcopy(model)
    nudged[1].weight.data[0, 0] += 1e-6
    other[2] = nn.ReLU()
    for changed, options, message in [
        ((nudged, (x, y)), {}, "other weights"),
        ((fr.Classifier(model, mean=0.5, std=1, data="pixels"), (x, y)), {}, "normalisation"),
        ((other, (x, y)), {}, "gave other outputs"),
        (
            (Function(lambda m, x: m.net((x * 255).round() / 255), net=model), (x, y)),
            {},
            "other outputs",
        ),
        ((Function(lambda m, x: m.net(x + torch.randn_like(x)), net=model), (x, y)), {}, "random"),
        ((model, (x.flip(0), y.flip(0))), {}, "other images"),
        (case, {"limit": 5}, "another limit"),
        (case, {"seed": 1}, "another seed"),
        (case, {"precision": "bf16"}, "another precision"),
        (case, {"threats": {"t": fr.L2(0.1)}}, r"'t' is PGD.*now it is L2"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(changed, tmp_path, **{"threats": threats} | options)
    assert contents(tmp_path) == before


SIZE = 0.0


def test_a_foreign_attack_is_told_by_the_global_numbers_that_it_reads(tmp_path, monkeypatch):
    attack = fr.Attack(lambda model, x, y: (x + SIZE).clamp(0, 1), fr.Linf(0.1))
    model, data = torch.nn.Linear(3, 2), (torch.rand(4, 3), torch.arange(4) % 2)
    fr.evaluate(model, data, attack, out=tmp_path)
    monkeypatch.setitem(globals(), "SIZE", 0.1)
    with pytest.raises(ValueError, match="other code or settings"):
        fr.evaluate(model, data, attack, out=tmp_path)
