"""The papers' data sets, through torchvision, and files of the user's own."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrobust.checks import check_choice, suggest
from fastrobust.data.folders import SPLITS, ImageFolder, Transform, splits_in, usual_transform

Pair = tuple[Tensor, Tensor]

# torchvision's class, and where under the root its downloads belong.
NAMED = {
    "mnist": ("MNIST", "MNIST/raw"),
    "cifar10": ("CIFAR10", ""),
    "cifar100": ("CIFAR100", ""),
    "svhn": ("SVHN", ""),
    "imagenette": ("Imagenette", ""),
}
_CHANNELS = 1, 3, 4


def _channels_first(x: np.ndarray) -> Tensor:
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in _CHANNELS:
        x = x.transpose(0, 3, 1, 2)
    return torch.from_numpy(np.ascontiguousarray(x, np.float32 if x.dtype.kind == "f" else None))


def _addresses(kind: Any, name: str, split: str) -> list[str]:
    if name == "mnist":
        return [kind.mirrors[0] + file for file, _ in kind.resources]
    if name == "svhn":
        return [kind.split_list[split][0]]
    return [kind._ARCHIVES["320px"][0] if name == "imagenette" else kind.url]


def _download(name: str, split: str, root: Path) -> Any:
    from torchvision import datasets  # Importing it takes a second.

    kind = getattr(datasets, NAMED[name][0])
    options: dict[str, Any] = {"split": split} if name == "svhn" else {"train": split == "train"}
    if name == "imagenette":
        options = {"split": "train" if split == "train" else "val", "size": "320px"}
    try:
        return kind(root, **options, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise OSError(
            f"{name} is not in {root}, and the download failed ({cause}). Fetch "
            f"{', '.join(_addresses(kind, name, split))} elsewhere, put the files as they are in "
            f"{(root / NAMED[name][1]).resolve()}, and run this again."
        ) from None


def _npz(path: Path, split: str) -> Pair:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            names = [f"{key}_{split}" if f"x_{split}" in arrays else key for key in "xy"]
            present, found = arrays.files, [arrays[name] for name in names if name in arrays]
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is no whole .npz of plain arrays: {error}") from None
    if len(found) < 2 or any(array.dtype.kind not in "buif" for array in found):
        raise ValueError(
            f"{path} holds {present}, but needs numbers under x and y. Write it with "
            "numpy.savez(path, x=images, y=labels)."
        )
    x, y = found
    if x.dtype.kind != "f" and x.size and 1 < x.max() <= 255 and x.min() >= 0:
        x = x.astype(np.uint8)  # Bytes that were saved in a wider type.
    return _channels_first(x), torch.from_numpy(
        y.astype(np.float32 if y.dtype.kind == "f" else np.int64)
    )


def has_splits(source: str) -> bool:
    """Whether `load` gives other data for testing than for training."""
    path = Path(source).expanduser()
    if source in NAMED or path.is_dir():
        return source in NAMED or bool(splits_in(path))
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as file:
        return "x_test.npy" in file.namelist()


def load(
    source: str | os.PathLike,
    split: str = "train",
    *,
    root: str | os.PathLike = "data",
    size: int | None = None,
    augment: bool = False,
    grey: bool = False,
    transform: Transform | None = None,
) -> Pair | ImageFolder:
    """Labelled images for `train` and `evaluate`. Arrays come whole, and image files stream.

    Args:
        source: ``"mnist"``, ``"cifar10"``, ``"cifar100"``, ``"svhn"`` or ``"imagenette"``; an
            ``.npz`` with `x` and `y`; or a folder that has a folder of images for each class.
        split: ``"train"`` or ``"test"``. A file or folder that has no splits is given whole.
        root: Where the named sets are, or are downloaded to.
        size: For image files: the side to crop them to. It is 224 for ImageNette, and otherwise
            they stay as they are.
        augment: With `size`: a random resized crop and a flip.
        grey: Read image files with one channel.
        transform: In place of `size`: from a PIL image to a tensor.
    """
    check_choice("split", split, SPLITS)
    path, root = Path(source).expanduser(), Path(root).expanduser()
    if source == "imagenette":
        _download(source, split, root)
        path, size = root / "imagenette2-320", size or 224
    elif isinstance(source, str) and source in NAMED:
        path = root
    elif not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {path}, and it is none of {', '.join(NAMED)}."
            f"{suggest(source, NAMED)}"
        )
    if source == "imagenette" or (source not in NAMED and path.is_dir()):
        if augment and size is None:
            raise ValueError("augment=True crops to size=, which is missing.")
        return ImageFolder(path, split, transform or usual_transform(size, augment), grey)
    if size or augment or grey or transform:
        raise ValueError(
            f"size, augment, grey and transform are for image files, and {source} is arrays. To "
            "augment those, pass augment='crop_flip' to train."
        )
    if source not in NAMED:
        return _npz(path, split)
    found = _download(str(source), split, root)
    labels = found.labels if source == "svhn" else found.targets
    return _channels_first(np.asarray(found.data)), torch.as_tensor(labels).long()
