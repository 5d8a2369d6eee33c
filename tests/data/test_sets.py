import gzip
import struct

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import fastrobust as fr

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 5, 3), np.uint8)
WANT, LABELS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2), np.arange(6) % 3


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"x": PIXELS.transpose(0, 3, 1, 2), "y": LABELS.astype(np.uint16)},
        {"x": PIXELS.astype(np.int64), "y": LABELS[:, None]},
        {"x": (PIXELS / 255).astype(">f8"), "y": LABELS.astype(float)},
        {"x_train": PIXELS[:1], "y_train": LABELS[:1], "x_test": PIXELS, "y_test": LABELS},
    ],
)
def test_an_npz_is_read_as_people_save_it(arrays, tmp_path):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    x, y = fr.data.load(tmp_path / "set.npz", "test")
    torch.testing.assert_close(x / 255 if x.dtype == torch.uint8 else x, WANT / 255)
    assert y.flatten().tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: np.savez(path, PIXELS, LABELS), "arr_0.*numpy.savez"),
        (lambda path: np.savez(path, x=PIXELS, y=list("abcabc")), "needs numbers"),
        (lambda path: np.savez(path, x=np.array([{}]), y=[0]), "plain arrays"),
        (lambda path: path.write_text("<html>"), "no whole .npz"),
    ],
)
def test_a_bad_npz_is_named(write, message, tmp_path):
    write(tmp_path / "set.npz")
    with pytest.raises(ValueError, match=message):
        fr.data.load(tmp_path / "set.npz")


def write_folder(root, names, pixels=PIXELS):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(root / name / f"{number}.PNG")


def test_a_folder_keeps_its_labels_across_splits_and_ignores_litter(tmp_path):
    write_folder(tmp_path / "train", ["ant", "bee", "cat", ".ipynb_checkpoints"])
    write_folder(tmp_path / "Val", ["ant", "cat"])
    for litter in ("._0.PNG", "Thumbs.db", "notes.pdf"):
        (tmp_path / "Val" / "cat" / litter).write_text("litter")
    images, labels = zip(*fr.data.load(tmp_path, "test"), strict=True)
    assert labels == (0, 2)
    assert torch.equal(torch.stack(images), WANT[:2])
    assert len(fr.data.load(tmp_path)) == 3


def test_folders_named_by_numbers_are_those_labels(tmp_path):
    write_folder(tmp_path, ["10", "2", "0"])
    assert [label for _, label in fr.data.load(tmp_path, "test")] == [0, 2, 10]


def test_a_limit_takes_every_class_and_missing_folders_are_warned_of(tmp_path):
    write_folder(tmp_path, "aaabbb")
    model = nn.Sequential(nn.Flatten(), nn.Linear(120, 3))
    assert [label for _, label in fr.data.load(tmp_path)][:2] == [0, 1]
    with pytest.warns(UserWarning, match="2 class folders and the model 3"):
        fr.evaluate(model, fr.data.load(tmp_path), {})


def test_image_files_stream_into_training_whatever_their_size_and_mode(tmp_path):
    write_folder(
        tmp_path, ["a", "b", "b"], [PIXELS[0], PIXELS[1, :, :, 0], PIXELS.reshape(12, 15, 4)]
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"differ in shape.*size"):
        fr.evaluate(model, fr.data.load(tmp_path), {})
    (data := fr.data.load(tmp_path, size=4, augment=True)).workers = 1
    assert fr.train(model, data, fr.AT(fr.L2(1)), epochs=1, verbose=False)[0]["loss"] > 0
    assert fr.evaluate(model, fr.data.load(tmp_path, size=4), {}).protocol["shape"] == [3, 4, 4]
    (tmp_path / "a" / "0.PNG").write_text("broken")
    with pytest.raises(ValueError, match=r"0\.PNG cannot be read"):
        fr.evaluate(model, fr.data.load(tmp_path, size=4), {})


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "t10k-images-idx3-ubyte.gz"),
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("svhn", "test_32x32.mat"),
        ("imagenette", "imagenette2-320.tgz"),
    ],
)
def test_a_failed_download_says_where_to_put_the_files(name, file, tmp_path, offline):
    with pytest.raises(OSError, match=f"{file}.*in {tmp_path}"):
        fr.data.load(name, "test", root=tmp_path)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **options):
        raise torchvision.datasets.utils.urllib.error.URLError("no route")

    monkeypatch.setattr(torchvision.datasets.utils.urllib.request, "urlopen", refuse)


def test_files_put_there_by_hand_are_read(tmp_path, offline, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *args, **options: True)
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 0x803, 6, 8, 5) + PIXELS[..., 0].tobytes()
        labels = struct.pack(">2i", 0x801, 6) + LABELS.astype(np.uint8).tobytes()
        (raw / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (raw / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    torch.testing.assert_close(
        fr.data.load("mnist", root=tmp_path), (WANT[:, :1], torch.tensor(LABELS))
    )
    svhn = {"X": PIXELS.transpose(1, 2, 3, 0), "y": np.where(LABELS, LABELS, 10)[:, None]}
    pytest.importorskip("scipy.io").savemat(tmp_path / "test_32x32.mat", svhn)
    torch.testing.assert_close(
        fr.data.load("svhn", "test", root=tmp_path), (WANT, torch.tensor(LABELS))
    )
    write_folder(tmp_path / "imagenette2-320" / "val", ["n01440764"])
    (tmp_path / "imagenette2-320/val/n01440764/0.PNG").rename(
        tmp_path / "imagenette2-320/val/n01440764/0.JPEG"
    )
    assert fr.data.load("imagenette", "test", root=tmp_path)[0][0].shape == (3, 224, 224)
