"""Corruptions, transfer and the attack discriminator."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fastrobust as fr
from fastrobust import analysis
from fastrobust.analysis.corruptions import STANDARD
from tests.helpers import Function, blobs, small_resnet, with_statistics


def brightest_channel():
    return Function(lambda m, x: x.mean((2, 3)) * m.gain, gain=nn.Parameter(torch.ones(())))


@pytest.fixture
def folder(tmp_path):
    """Ten images in each severity. Corruption n spoils the last n + s of severity s, from 0."""
    labels = np.tile(np.arange(10) % 3, 5).astype(np.uint8)
    np.save(tmp_path / "labels.npy", labels)
    for number, name in enumerate(["fog", "spatter"]):
        spoilt = np.arange(50) % 10 >= 10 - number - np.arange(50) // 10
        colours = np.eye(3, dtype=np.uint8)[(labels + spoilt) % 3] * 200
        np.save(tmp_path / f"{name}.npy", np.broadcast_to(colours[:, None, None], (50, 32, 32, 3)))
    (tmp_path / "._fog.npy").write_bytes(b"left by macOS")
    return tmp_path


def test_corruption_accuracy_by_severity(folder):
    found = analysis.corruptions(brightest_channel(), folder, batch_size=4)
    assert found.accuracy == {"fog": [1, 0.9, 0.8, 0.7, 0.6], "spatter": [0.9, 0.8, 0.7, 0.6, 0.5]}
    assert found.mean == pytest.approx(0.75)
    assert found.standard_mean is None
    found.figure(folder / "figure.png")
    few = analysis.corruptions(brightest_channel(), folder, names="fog", limit=8)
    assert few.accuracy == {"fog": [1, 1, 1, 7 / 8, 6 / 8]}
    for name in set(STANDARD) - {"fog"}:
        (folder / f"{name}.npy").symlink_to(folder / "fog.npy")
    assert analysis.corruptions(brightest_channel(), folder).data()[-1]["mean"] == pytest.approx(
        0.8
    )


@pytest.mark.parametrize("data", ["pixels", "normalized"])
def test_corruptions_get_the_models_own_normalisation(folder, data):
    model = fr.Classifier(brightest_channel(), mean=[0, 1, 1], std=1, data=data)
    assert analysis.corruptions(model, folder, names=["fog"]).accuracy["fog"][0] == 0.4


def test_a_wrong_corruption_folder_is_named(folder):
    with pytest.raises(FileNotFoundError, match=r"must hold labels\.npy"):
        analysis.corruptions(brightest_channel(), folder / "inner")
    with pytest.raises(ValueError, match="Did you mean 'fog'"):
        analysis.corruptions(brightest_channel(), folder, names=["fogg"])
    (folder / "fog.npy").write_bytes((folder / "fog.npy").read_bytes()[:999])
    with pytest.raises(ValueError, match=r"fog\.npy is cut short"):
        analysis.corruptions(brightest_channel(), folder)
    np.save(folder / "fog.npy", np.zeros((50, 32, 32, 3)))
    with pytest.raises(ValueError, match="must hold uint8 images"):
        analysis.corruptions(brightest_channel(), folder)


def test_transfer_learns_and_leaves_the_backbone_bit_for_bit():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten()
    network = with_statistics(nn.Sequential(*layers, nn.Linear(288, 10))).train()
    model = fr.Classifier(network, mean=0.5, std=0.25, data="pixels")
    before = copy.deepcopy(network.state_dict())
    options = {"classes": 4, "seeds": (0, 1), "epochs": 3, "augment": None, "batch_size": 16}
    found = analysis.transfer(model, blobs(120), blobs(40), **options)
    assert found.accuracy > 0.9
    assert network.training
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    for copied in found.models.values():
        for name, value in copied.model.state_dict().items():
            assert name.startswith("5.") or torch.equal(value, before[name])
        assert copied(torch.rand(2, 3, 8, 8)).shape == (2, 4)
    assert len(found.figure().axes[0].lines) == 2
    with pytest.raises(ValueError, match=r"must name an nn\.Linear"):
        analysis.transfer(model, blobs(8), blobs(8), classes=4, head="0")


def test_the_authors_transfer_standardises_and_lets_the_statistics_adapt():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 2)).eval()
    data, options = blobs(64), {"classes": 4, "seeds": [0], "epochs": 2, "augment": None}
    (model,) = analysis.transfer(network, data, data, authors=True, **options).models.values()
    torch.testing.assert_close(model.std, data[0].std((0, 2, 3)), rtol=1e-3, atol=0)
    assert model.model[0].running_mean.any()
    assert not network[0].running_mean.any()
    assert torch.equal(model.model[0].weight, network[0].weight)


def discriminate(attacks, **options):
    model = small_resnet().eval()
    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2)
    )
    sets = [(x, model(x).argmax(1)) for x in torch.rand(2, 60, 3, 8, 8)]
    return analysis.discriminate(
        model, *sets, attacks, backbone=backbone, size=8, seed=0, **options
    )


def pgd(threat):
    return fr.PGD(threat, steps=2, keep="last")


def test_the_discriminator_tells_norms_apart_but_not_an_attack_from_itself():
    found = discriminate({"a": pgd(fr.Linf(0.03)), "b": pgd(fr.L1(1))}, batch_size=25)
    assert found.interval[0] > 0.9
    assert found.counts.sum(1).tolist() == [60, 60]
    assert "taken for b" in str(found)
    assert found.figure().axes[0].images
    low, high = discriminate({"a": pgd(fr.Linf(0.03)), "b": pgd(fr.Linf(0.03))}).interval
    assert low < 0.5 < high


def test_only_pooling_lets_the_discriminator_see_sizes():
    sizes = [pgd(fr.Linf(0.001)), pgd(fr.Linf(0.002))]
    assert discriminate(sizes).accuracy < 0.7 < 0.9 < discriminate(sizes, authors=True).accuracy


def test_an_image_that_an_attack_left_alone_is_skipped():
    def some(model, x, y):
        return torch.where(
            x[:, :1, :1, :1] > 0.5, x, (x + 0.01 * torch.randn_like(x).sign()).clamp(0, 1)
        )

    found = discriminate({"a": fr.Attack(some, fr.Linf(0.02)), "b": pgd(fr.L2(1))})
    assert 15 < found.skipped < 45
    assert found.counts.sum(1).tolist() == [60 - found.skipped] * 2
