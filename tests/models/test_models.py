import argparse
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastrobust as fr
from tests.check_data import FOLDER
from tests.helpers import small_resnet, with_statistics

# The published counts.
SIZES = {
    "mlp": 669_706,
    "resnet18": 11_173_962,
    "resnet50": 23_520_842,
    "preact_resnet18": 11_172_170,
    "wrn28_10": 36_479_194,
    "vgg16": 15_253_578,
    "imagenette_resnet18": 11_181_642,
}


@pytest.mark.parametrize("name", SIZES)
def test_each_architecture_has_its_published_size(name):
    with torch.device("meta"):
        model = getattr(fr.models, name)()
        assert sum(p.numel() for p in model.parameters()) == SIZES[name]
        assert model(torch.empty(2, *((1, 28, 28) if name == "mlp" else (3, 32, 32)))).shape == (
            2,
            10,
        )


def test_vggs_keys_are_the_papers():
    with torch.device("meta"):
        weights = [k for k, t in fr.models.vgg16().state_dict().items() if t.ndim > 1]
    convolutions = 0, 3, 7, 10, 14, 17, 20, 24, 27, 30, 34, 37, 40
    assert weights == [f"features.{n}.weight" for n in convolutions] + [
        f"classifier.{n}.weight" for n in (1, 4, 6)
    ]


def wide():
    return with_statistics(fr.models.ResNet((2, 1), width=4, widen=2, preactivation=True))


def renamed(model, *pairs):
    def rename(name):
        for ours, theirs in pairs:
            name = re.sub(ours, theirs, name)
        return name

    return {rename(k): t for k, t in model.state_dict().items() if "tracked" not in k}


REX = ("downsample", "shortcut"), ("^classifier", "linear")
LAYOUTS = {
    "AT-VR": (
        small_resnet,
        lambda m: {"state_dict": renamed(m, ("^", "module.")), "test_acc": 0.5},
    ),
    "AT-VR wide": (
        wide,
        lambda m: renamed(
            m, (r"^layer(\d)", r"module.block\1.layer"), ("downsample", "convShortcut")
        ),
    ),
    "REx": (
        small_resnet,
        lambda m: {
            "current_model": renamed(m, *REX),
            "loss": np.float64(1),
            "all": np.ones(2),
            "args": argparse.Namespace(),
        },
    ),
    "PreAct": (wide, lambda m: renamed(m, ("downsample", "shortcut.0"), REX[1])),
    "compiled": (small_resnet, lambda m: renamed(m, ("^", "_orig_mod."))),
    "Lightning": (small_resnet, lambda m: {"state_dict": renamed(m, ("^", "model."))}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_checkpoints_load_in_the_papers_layouts(layout, tmp_path):
    (make, stored), x = LAYOUTS[layout], torch.rand(2, 3, 8, 8)
    model = make().eval()
    torch.save(stored(model), tmp_path / "net.safetensors")
    assert torch.equal(fr.models.load(make().eval(), tmp_path / "net.safetensors")(x), model(x))


def test_a_checkpoint_in_the_old_format_is_refused_with_its_cause(tmp_path):
    model = small_resnet()
    torch.save(model.state_dict(), tmp_path / "net.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"format before torch 1\.6.*weights_only=False"):
        fr.models.load(model, tmp_path / "net.pt")


@pytest.mark.parametrize(
    "save", [fr.models.save, lambda model, path: torch.save(model.state_dict(), path)]
)
def test_a_stored_normalisation_is_used_and_never_contradicted(save, tmp_path):
    model = fr.Classifier(small_resnet(), mean=(0.4, 0.5, 0.6), std=0.2, data="pixels").eval()
    save(model, path := tmp_path / "net")
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(fr.models.load(small_resnet().eval(), path)(x), model(x))
    with pytest.raises(ValueError, match="another normalisation"):
        fr.models.load(fr.Classifier(small_resnet(), mean=0.5, std=0.2, data="pixels"), path)


def test_tied_weights_are_saved(tmp_path):
    layer = nn.Linear(3, 3)
    fr.models.save(nn.Sequential(layer, layer), tmp_path / "net")
    loaded = fr.models.load(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), tmp_path / "net")
    assert all(torch.equal(each.weight, layer.weight) for each in loaded)


class Trap:
    def __reduce__(self):
        return print, ("ran",)


def cut(save):
    def write(path):
        save(small_resnet(), path)
        path.write_bytes(path.read_bytes()[:9000])

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (cut(fr.models.save), "cut short"),
        (cut(lambda model, path: torch.save(model.state_dict(), path)), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_text("\n<!DOCTYPE html><title>Sign in</title>"), "HTML page"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda path: torch.save({"state_dict": Trap()}, path), "could run code"),
        (lambda path: torch.save({"args": Path()}, path), "could run code"),
        (lambda path: torch.save({"weights": {}, "epoch": 1}, path), "no state dict"),
        (
            lambda path: fr.models.save(fr.models.ResNet((1, 1), width=16, classes=5), path),
            r"\(5,\), not \(10,\)",
        ),
        (lambda path: fr.models.save(fr.models.ResNet((1,), width=16), path), "lacks layer2"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(write, message, tmp_path, capsys):
    write(tmp_path / "net.pt")
    model = small_resnet()
    before = model.conv1.weight.clone()
    with pytest.raises(ValueError, match=message):
        fr.models.load(model, tmp_path / "net.pt")
    assert torch.equal(model.conv1.weight, before)
    assert "ran" not in capsys.readouterr().out


def test_the_rex_authors_mlp_loads(shared):
    x, y = shared[0].load("mnist", "test")
    model = fr.models.load("mlp", FOLDER / "models" / "mlp-plain.safetensors")
    assert (model(x).argmax(1) == y).sum() == 9798
