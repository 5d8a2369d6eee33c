import itertools
import json
import math
import shlex
from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fastrobust as fr
from fastrobust.cli import catalogue, published
from fastrobust.cli.config import Config
from fastrobust.cli.subjects import Model

NONE = "rex-mnist-none (published)"


def brittle():
    """Linear in centred pixels around most images, so that any working attack breaks it."""
    torch.manual_seed(0)
    conv, linear = nn.Conv2d(3, 4, 3, 2), nn.Linear(196, 4, bias=False)
    conv.bias.data = -conv.weight.data.sum((1, 2, 3)) / 2
    linear.weight.data -= linear.weight.data.mean(1, keepdim=True)
    features = nn.Sequential(conv, nn.ReLU(), nn.Flatten())
    return nn.Sequential(OrderedDict(features=features, classifier=linear))


def its_answers():
    x = torch.rand(10, 3, 16, 16, generator=torch.Generator().manual_seed(0)) / 4 + 3 / 8
    return x, brittle()(x).argmax(1)


def shrunk(config):
    here = "tests.cli.test_recipes"
    words = [f"model={here}:brittle", f"data={here}:its_answers", f"data.test={here}:its_answers"]
    words += [f"{key}=none" for key in ("classes", "mean", "std", "size", "random_crop")]
    words += ["epochs=2", "lr=1e-4", "limit=2", "validation=0.2"]
    values = {"start": 2, "pretraining": 1, "network": "self"}
    return words + [f"{key}={value}" for key, value in values.items() if key in config.needed]


def check_run(run, name, *overrides, file=None):
    config = Config.of(name, overrides)
    result = json.loads(run("train", file or name, *overrides, *shrunk(config), "--json"))
    assert all(math.isfinite(record["loss"]) for record in result["history"])
    trained = fr.models.load(brittle(), result["out"])
    assert not torch.equal(trained.classifier.weight, brittle().classifier.weight)
    report = fr.Report.load(f"{result['out']}/evaluation")
    assert list(report.columns) == list(config.table["evaluate"].get("threats", ()))
    assert report.clean == 1
    assert not report.columns or report.union < 1
    if columns := config.protocol.get("columns"):
        ((row, cells),) = result["paper"]["cells"].items()  # Another model has no published row.
        assert row == "here"
        assert set(columns) - set(cells) <= {"seen"}


@pytest.mark.parametrize("name", catalogue.texts("recipe"))
def test_each_recipe_trains_and_evaluates_from_its_printed_file(name, run, tmp_path):
    assert name in run("recipes")
    text = run("recipes", name).replace("\n", "\r\n")
    (tmp_path / "mine.toml").write_text(text, "utf-8-sig", newline="")
    check_run(run, name, file="mine.toml")


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("atvr-cifar10", "protocol=atvr-stages"),
        ("atvr-cifar10", "protocol=atvr-others"),
        ("rex-cifar10-tuned-pinf", "protocol=rex-beyond-lp"),
        ("rex-cifar10-tuned-pinf", "protocol=rex-wider"),
        ("atvr-cifar10-l2", "authors=true"),
        ("tradesvr-cifar10-l2", "authors=true"),
        ("rex-mnist-avg-pgds", "authors=true"),
    ],
)
def test_the_other_protocols_and_the_authors_switch(name, override, run):
    check_run(run, name, override)


@pytest.mark.parametrize(
    "name", ["atvr-cifar100", "atvr-imagenette", "atvr-cifar10-wrn", "atvr-cifar10-vgg"]
)
def test_each_architecture_has_the_features_that_its_recipe_names(name):
    config = Config.of(name, ["layer=features"])
    model = Model(**config.section("model")).build(True)[0].eval()
    x = torch.rand(1, 3, 32, 32)
    assert model.read(x, config.values["layer"]).shape[1] in (512, 640)
    assert model(x).shape[1] == (100 if "100" in name else 10)


@pytest.mark.parametrize("name", catalogue.texts("table"))
def test_each_published_row_is_found_and_its_unions_are_below_their_members(name):
    table = published.read_table(name)
    for row, text in table["rows"].items():
        recipe, *overrides = published.words(table, row)
        config = Config.of(recipe, overrides)
        if not text:
            continue
        paper = published.paper_of(config, 10_000, table | {"rows": {row: text}})
        assert len(text.split()) == len(paper["columns"])
        assert not paper["trained_otherwise"]
        for one, other in itertools.permutations(paper["figures"], 2):
            if set(paper["columns"][one]["threats"]) < set(paper["columns"][other]["threats"]):
                assert paper["figures"][one][0] >= paper["figures"][other][0], (row, one, other)


@pytest.mark.parametrize(
    ("words", "source", "clean"),
    [
        ("atvr-cifar10", "Table 1", 0.7291),
        ("atvr-cifar10 lam=3/10 seed=2 root=elsewhere authors=true", "Table 6", 0.7936),
        ("atvr-cifar10 model=wrn28_10 lam=0.7", "Table 1", 0.7273),
        ("atvr-cifar10-features", "Table 13", 0.7558),
        ("atvr-cifar10-one-step", "Table 12", 0.8688),
        ("rex-cifar10-avg-pgds-rex start=5", "Table 5", 0.790),
        ("rex-cifar10-msd-rex start=5", "Table 5", 0.751),
        ("rex-cifar10-msd-rex start=301 epochs=370", "Table 5", 0.751),
        ("rex-mnist-msd-rex beta=10", None, None),
        ("rex-mnist-msd domains=tunings.mixed", None, None),
        *[(f"atvr-cifar10 {other}", None, None) for other in ("lam=0.4", "eps=4/255", "steps=5")],
        *[(f"atvr-cifar10 {other}", None, None) for other in ("weights=w.pt", "data=mine.npz")],
    ],
)
def test_only_the_papers_model_has_its_row(words, source, clean):
    recipe, *overrides = words.split()
    paper = published.paper_of(Config.of(recipe, overrides), 10_000)
    if source is None:
        assert list(paper) == ["columns"]
    else:
        assert paper["source"].endswith(source)
        assert paper["figures"]["clean"] == [pytest.approx(clean)]


@pytest.fixture
def small_mnist(monkeypatch):
    x = torch.rand(8, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(fr.data, "load", lambda *_, **__: (x, torch.arange(8) % 2))


def test_published_figures_stand_beside_ours_only_under_their_protocol(
    run, small_mnist, monkeypatch
):
    def cells(folder, *overrides):
        words = "rex-mnist-none", "epochs=2", *overrides, "--out", folder
        return json.loads(run("train", *words, "--json"))["paper"]

    paper = cells("short")
    assert list(paper["cells"]) == ["here"]
    assert "as it is of 1,000 images" in " ".join(paper["notes"])
    protocols = catalogue.texts("protocol")
    monkeypatch.setitem(protocols, "rex-mnist", protocols["rex-mnist"].replace("= 1000", "= 8"))

    paper = cells("whole")
    assert paper["cells"][NONE]["p1"]["mean"] == pytest.approx(0.955)
    assert paper["cells"]["here"]["all"]["mean"] == 0
    assert "differed from the paper's recipe in train.epochs" in " ".join(paper["notes"])
    assert ["clean", "98.1"] in [line.split()[::2] for line in run("report", "whole").splitlines()]
    assert "rex-mnist-none (published),p1,0.955" in run("report", "whole=whole", "--format", "csv")

    assert list(cells("whole", "protocol=small-mnist")["cells"]) == ["here"]
    assert "98.1" not in run("report", "whole")
    assert "98.1" in run("report", "whole", "--protocol", "rex-mnist")

    paper = cells("weaker", "evaluate.threats.p1=REX_MNIST.p1")
    assert {"p2", "unseen by all"} <= set(paper["cells"][NONE])
    assert not {"p1", "all"} & set(paper["cells"][NONE])
    assert "attacks p1 otherwise" in " ".join(paper["notes"])
    assert "'p1' is not the same attack" in run("report", "whole", "weaker")

    paper = cells("fewer", "limit=4")
    assert list(paper["cells"]) == ["here"]
    assert "98.1" not in run("report", "fewer")
    assert "as it is of 8 images" in run("report", "fewer")


TABLE = """
seeds = [0, 1]
rows = ["atvr-mnist lam=0", "atvr-mnist lam=1/2"]
"""


def test_a_table_of_ones_own_is_run_listed_and_drawn(run, small_mnist, tmp_path, monkeypatch):
    (tmp_path / "table.toml").write_text(TABLE)
    quick = "epochs=2", "validation=0.25", "evaluate.threats={a='PGD(Linf(eps), steps=2)'}"
    cells = json.loads(run("reproduce", "table.toml", *quick, "--json"))["cells"]
    assert [row["a"]["runs"] for row in cells.values()] == [2, 2]
    folders = sorted(map(str, tmp_path.glob("runs/*")))
    for line in run("reproduce", "table.toml", *quick, "--list").splitlines():
        run(*shlex.split(line)[1:])
    assert sorted(map(str, tmp_path.glob("runs/*"))) == folders
    assert len(folders) == 4

    drawn, figure = [], fr.analysis.Result.figure
    monkeypatch.setattr(fr.analysis.Result, "figure", lambda *args: drawn.append(figure(*args)))
    run("report", *folders, "--out", "sweep.png")
    assert Image.open("sweep.png").width > 500
    (axes,) = drawn.pop().axes
    assert axes.get_xlabel() == "lam"
    line = axes.containers[1][0]
    assert line.get_xdata().tolist() == [0, 0.5]
    assert line.get_ydata().tolist() == [row["a"]["mean"] for row in cells.values()]

    run("report", f"$1$={folders[0]}", f"_same={folders[1]}", "--out", "bars.svg")
    assert len(drawn.pop().axes[0].patches) == 4
    assert "No folder matches" in run("report", "runs/other,lam=*", fails=True)
    run("report", *folders[:2], "--curves", "--out", "curves.pdf")
    assert [len(axes.lines) for axes in drawn.pop().axes] == [2, 2]
    rows = json.loads(run("report", f"a={folders[0]}", "--curves", "--json"))
    assert [(row["run"], row["epoch"]) for row in rows] == [("a", 1), ("a", 2)]


def test_an_override_goes_only_to_the_rows_that_have_it(run):
    lines = run("reproduce", "rex-1", "start=2", "--list").splitlines()
    assert [("start=2" in line) for line in lines] == ["-rex " in line for line in lines]
    assert "Did you mean" in run("reproduce", "rex-1", "epoch=2", "--list", fails=True)
    assert run("reproduce", "atvr-2", "--list").startswith("fastrobust train alexnet-cifar10\n")
    assert "alexnet" not in run("reproduce", "atvr-2", "network=self", "--list")
    assert run("reproduce", "atvr-11", "lam=2", "--list").count("lam=") == 2
    assert "atvr-13" in run("reproduce")
    lines = run("reproduce", "small-mnist", "beta=1", "--list").splitlines()
    assert len({frozenset(line.split()) for line in lines}) == len(lines) == 21


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = []", "seeds cannot be"),
        ("row = ['atvr-mnist']", "Did you mean 'rows'"),
        ("seeds = [0, 0]\nrows = ['atvr-mnist']", "each of the seeds"),
        ("seeds = [0, 1]\nrows = ['atvr-mnist seed=1']", "each of the seeds"),
        ("rows = ['rex-mnist-none', 'rex-mnist-avg-rex epochs=2']", "recipes, start)"),
        ("protocol = 'atvr'", "needs a list of runs"),
        ("rows = ['atvr-mnist', 'atvr-mnist lamm=1']", "Did you mean 'values.lam'"),
    ],
)
def test_a_bad_table_is_one_message_before_any_run(text, message, run, tmp_path):
    (tmp_path / "table.toml").write_text(text)
    assert message in run("reproduce", "table.toml", fails=True)
    assert not (tmp_path / "runs").exists()


def test_another_protocol_adds_to_the_same_run():
    assert Config.of("atvr-cifar10", ["network=self", "protocol=atvr-others"]).points == []
    assert Config.of("patvr-cifar10", ["network=self"]).points == ["network=self"]


def test_randomly_cropped_files_validate_on_a_plain_share(run, tmp_path):
    for split, label, number in itertools.product(("train", "val"), "ab", range(5)):
        (folder := tmp_path / "photos" / split / label).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    words = "model=cli_nets:small", "data=photos", "size=16", "epochs=1", "validation=0.3"
    run("train", "atvr-imagenette", *words, "evaluate=none", "--out", "out")
    binding = json.loads((tmp_path / "out" / "run.json").read_text())["binding"]
    assert (binding["data"].split()[0], binding["validation"].split()[0]) == ("7", "3")
