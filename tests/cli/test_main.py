import json

import pytest
import torch

import fastrobust as fr
from fastrobust.cli import expressions

SMALL = "model=cli_nets:small", "data=train.npz", "data.test=test.npz", "epochs=2", "batch_size=16"
QUICK = "validation=none", "evaluate.threats={linf='PGD(Linf(eps), steps=2)'}"


def test_a_sweep_becomes_a_table(run, tmp_path):
    results = [
        json.loads(
            run("train", "atvr-cifar10", *SMALL, *QUICK, f"lam={lam}", f"seed={seed}", "--json")
        )
        for lam in ("0", "1/4")
        for seed in (0, 1)
    ]
    assert len({result["history"][-1]["loss"] for result in results}) == 4
    assert ["variation" in result["history"][-1] for result in results] == [False] * 2 + [True] * 2
    folders = [result["out"] for result in results]
    cells = json.loads(run("report", *folders, "--json"))["cells"]
    assert [row["linf"]["runs"] for row in cells.values()] == [2, 2]
    run("report", f"50% & λ=0={folders[0]}", f"VR={folders[2]}", "--out", "table.tex")
    assert r"50\% \& $\lambda$=0 & 1 &" in (tmp_path / "table.tex").read_text()
    assert run("report", *folders, folders[0] + "/") == run("report", *folders)
    assert "differ in their callbacks and objective" in run("report", "all=runs/*", fails=True)
    assert "Move that folder" in run(
        "train", "atvr-cifar10", *SMALL, *QUICK, "lam=0", "seed=0", "limit=3", fails=True
    )
    (tmp_path / folders[1] / "evaluation" / "report.json").unlink()
    assert f"no evaluation yet: {tmp_path / folders[1]}." in run("report", *folders, fails=True)
    assert "<html" in run("report", folders[0], "--format", "html")
    again = json.loads(run("train", "atvr-cifar10", *SMALL, *QUICK, "seed=1", "lam=1/4", "--json"))
    assert again == results[3]

    options = "--model", "cli_nets.py:small", "--weights", folders[3], "--data", "test.npz"
    threat = "--threat", "linf=PGD(Linf(8/255), steps=2)", "--seed", "1"
    assert (
        json.loads(run("evaluate", *options, *threat, "--json"))["columns"]["linf"]["broken_by"]
        == again["report"]["columns"]["linf"]["broken_by"]
    )
    assert "another normalisation" in run(
        "evaluate", *options, "--mean", "0.5", "--std", "0.5", fails=True
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lamm=1"], "Did you mean 'values.lam'"),
        (["train.epoch=1"], "Did you mean 'train.epochs'"),
        (["lam"], "key=value"),
        (["eps=8"], r"Linf(8/255)"),
        (["epochs=ten"], "whole number"),
        (["data.test=none"], "no test split"),
        (["data.test=tset.npz"], "no file or folder tset.npz"),
        (["evaluate.threats.a=Linff(1)"], "Did you mean 'Linf'"),
        (["evaluate.suite=auto"], "suite must be"),
        (["model=resnet19"], "Did you mean 'resnet18'"),
        (["model=cli_nets:smal"], "Did you mean 'small'"),
        (["model=mlp"], "cannot take images"),
        (["protocol=atvr-other"], "Did you mean 'atvr-others'"),
        (["extends=rex-cifar10"], "belongs in a file"),
        (["objective=AT(threat)", "lam=1"], "Nothing in these settings uses values.lam"),
        (["eps=2*eps"], "depends on itself"),
        (["authors=yes"], "must be true or false"),
        (["device=gpu"], "device must be"),
        (["objective=__import__('os').getcwd()"], "no number, list or call"),
        (["objective=Linf(0.1).__class__"], "no number, list or call"),
    ],
)
def test_bad_input_is_one_message_before_any_training(words, message, run, tmp_path):
    assert message in run("train", "atvr-cifar10", *SMALL, *words, "--out", "out", fails=True)
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"eps = 8/255", "need quotes"),
        ("objective = 'x'".encode("utf-16"), "UTF-8"),
        (b"epochs = 3", "Did you mean 'train.epochs'"),
        (b"model = 'mlp'", "write [model]"),
        (b"[trian]", "Did you mean 'train'"),
        (b"extends = 'mine.toml'", "extends itself"),
        (b"extends = 'atvr-cifar1'", "Did you mean 'atvr-cifar10'"),
        (b"extends = ['atvr-cifar10']", "named by text"),
        (b"", "lack objective"),
    ],
)
def test_a_bad_file_is_one_message(content, message, run, tmp_path):
    (tmp_path / "mine.toml").write_bytes(content)
    assert message in run("train", "mine.toml", fails=True)


def test_an_architecture_without_weights_is_not_evaluated(run):
    assert "--weights" in run("evaluate", "--model", "resnet18", "--data", "test.npz", fails=True)


def test_a_timm_architecture_takes_a_users_weights_and_its_own_normalisation(run):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=4).eval()
    torch.save(network.state_dict(), "net.pt")
    words = "--model", "test_resnet", "--classes", "4", "--weights", "net.pt", "--data", "test.npz"
    statistics = {key: network.pretrained_cfg[key] for key in ("mean", "std")}
    want = fr.evaluate(
        fr.Classifier(network, **statistics, data="pixels"), fr.data.load("test.npz"), {}
    )
    assert (
        json.loads(run("evaluate", *words, "--json"))["protocol"]["weights"]
        == want.protocol["weights"]
    )


@pytest.mark.parametrize(
    ("text", "name", "threat"),
    [
        ("linf=8/255", "linf", fr.Linf(8 / 255)),
        ("L2:0.5", "L2", fr.L2(0.5)),
        ("StAdv(pixels=1)", None, fr.StAdv(pixels=1)),
        ("a b=PGD(l1(12), steps=3)", "a b", fr.PGD(fr.L1(12), steps=3)),
        ("p=ATVR_TARGETS['stadv']", "p", fr.presets.ATVR_TARGETS["stadv"]),
        ("p=replace(REX_MNIST.pinf, restarts=10)", "p", None),
    ],
)
def test_threats_as_text(text, name, threat):
    found = expressions.named_threat(text)
    assert found == (name, threat) if threat else found[1].restarts == 10


def test_doctor_passes_and_fails_on_a_wrong_kernel(run, monkeypatch):
    found = json.loads(run("doctor", "--json"))
    assert found["cpu: backend"] == "fast"
    monkeypatch.setattr(fr.ops.cpu, "step", lambda z, *rest: (z, z[:, 0]))
    assert run("doctor", fails=True) == 1


@pytest.mark.parametrize(
    "command", ["train", "reproduce", "evaluate", "report", "recipes", "demo", "doctor"]
)
def test_help_has_an_example(command, run):
    assert f"fastrobust {command}" in run(command, "--help").partition("Example")[2]
