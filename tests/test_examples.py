"""Runs each file of examples/, and the models that they download."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import fastrobust as fr
from benchmarks import table
from benchmarks.claims import collect
from fastrobust.cli import demo
from tests.helpers import losses, small_resnet


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return importlib.import_module(f"examples.{name}").main


@pytest.fixture(scope="module")
def digits():
    pytest.importorskip("mlxtend")
    return [(x[::step], y[::step]) for (x, y), step in zip(demo.digits(), (5, 20), strict=True)]


def test_the_script(digits, tmp_path):
    report = example("script")(*digits, out=tmp_path, epochs=4)
    assert report.clean > 0.5
    assert report.clean > report.union


def test_ones_own_loop(digits):
    assert fr.evaluate(example("own_loop")(digits[0], epochs=2), digits[1], {}).clean > 0.5


def test_lightning(digits):
    figures = example("with_lightning", "lightning")(*digits, epochs=3)
    assert figures["clean"] > max(figures["attacked"], 0.5)


def test_torchattacks_and_foolbox(fast):
    model, x = small_resnet().eval(), torch.rand(8, 3, 8, 8)
    y = model(x).argmax(1)
    want = losses(model, fr.pgd(model, x, y, fr.Linf(0.1), steps=10), y) - losses(model, x, y)
    for z in example("other_libraries", "torchattacks", "foolbox")(model, x, y, 0.1):
        assert fr.Linf(0.1).check(z, x).all()
        assert (losses(model, z, y) - losses(model, x, y)).mean() > 0.8 * want.mean()


def publishers_logits(name, photos):
    if name.startswith("timm/"):
        timm = importlib.import_module("timm")
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack([transform(photo) for photo in photos]))
    pipeline = importlib.import_module("transformers").pipeline(
        "image-classification", name, device="cpu"
    )
    return pipeline.model(**pipeline.image_processor(photos, return_tensors="pt")).logits


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_a_pretrained_model_is_its_publishers_and_is_attacked_as_on_the_reference(name):
    main = example("pretrained", "timm", "transformers")
    photos = [
        Image.open(Path(__file__).parents[1] / "docs" / "threats.png")
        .convert("RGB")
        .crop((12, 46, 204, 220))
    ]
    try:
        want = publishers_logits(name, photos)
    except OSError as error:
        pytest.skip(f"needs to download {name}: {error}")
    with fr.use_backend("fast"):
        model, x, z = main(name, photos, steps=2)
    torch.testing.assert_close(model(x), want, rtol=0, atol=1e-4)
    with fr.use_backend("reference"):
        plain = fr.pgd(model, x, y := want.argmax(1), fr.Linf(2 / 255), steps=2, seed=0)
    got, reference = (F.cross_entropy(model(each), y).item() for each in (z, plain))
    assert got == pytest.approx(reference, rel=0.05)
    assert model(z).argmax(1) != y


def test_the_benchmark_page_shows_the_stored_results():
    page = table.PAGE.read_text("utf-8")
    assert table.filled(page, table.stored()) == page


def test_the_reproduction_page_shows_the_stored_claims():
    page = collect.PAGE.read_text("utf-8")
    assert collect.filled(page) == page


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    modules = fr, fr.analysis, fr.models, fr.data, fr.ops, fr.testing
    assert not {name for module in modules for name in module.__all__} - set(
        re.findall(r"\w+", page)
    )
