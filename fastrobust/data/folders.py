"""Image files in a folder for each class. They are read as they are needed."""

import os
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from fastrobust.checks import check_count

Transform = Callable[[Image.Image], Tensor]
SPLITS = {"train": ("train", "training"), "test": ("test", "val", "valid", "validation")}

_MOST_WORKERS = 8


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _files(folder: Path) -> list[Path]:
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    found = (_files(path) if path.is_dir() else [path] for path in _visible(folder))
    return [path for paths in found for path in paths if path.suffix.lower() in readable]


def splits_in(root: Path) -> list[Path]:
    """A class may be called "train", but its folder then holds images and no folders."""
    inside = {path.name.lower(): path for path in _visible(root) if path.is_dir()}
    parts = [inside[name] for names in SPLITS.values() for name in names if name in inside]
    return [part for part in parts if any(path.is_dir() for path in _visible(part))]


def usual_transform(size: int | None, augment: bool) -> Transform:
    """A random crop and flip, or else the centre of the image at 255 / 224 of `size`."""
    from torchvision import transforms as T  # Importing it takes a second.

    if size is None:
        return T.PILToTensor()
    size = check_count("size", size)
    random = [T.RandomResizedCrop(size), T.RandomHorizontalFlip()]
    fixed = [T.Resize(round(size * 255 / 224)), T.CenterCrop(size)]
    return T.Compose([*(random if augment else fixed), T.PILToTensor()])


class ImageFolder(Dataset):
    """Classes are numbered in the order of their names, unless all the names are numbers.

    Attributes:
        classes: From each folder's name to its label.
        workers: The processes that read it for `train` and `evaluate`.
    """

    def __init__(self, root: Path, split: str, transform: Transform, grey: bool = False) -> None:
        parts = splits_in(root)
        chosen = [part for part in parts if part.name.lower() in SPLITS[split]] if parts else [root]
        if not chosen:
            raise ValueError(
                f"{root} has splits, but no folder named {' or '.join(SPLITS[split])}."
            )
        # From every split, so that a class which one of them lacks does not shift the others.
        names = sorted({p.name for part in parts or [root] for p in _visible(part) if p.is_dir()})
        self.numbered = all(name.isdecimal() for name in names)
        self.classes = {name: int(name) if self.numbered else n for n, name in enumerate(names)}
        folders = (path for path in _visible(chosen[0]) if path.is_dir())
        groups = ((_files(folder), self.classes[folder.name]) for folder in folders)
        # Interleaved, so that the first so many are a fair share of every class.
        dealt = ((n / len(files), label, f) for files, label in groups for n, f in enumerate(files))
        self.samples = [(file, label) for _, label, file in sorted(dealt)]
        if not self.samples:
            raise ValueError(
                f"{chosen[0]} has no images in folders. They must lie in one for each class, such "
                f"as {chosen[0] / 'cat' / '1.png'}."
            )
        self.transform, self.mode = transform, "L" if grey else "RGB"
        self.workers = min((os.cpu_count() or 1) // 4, _MOST_WORKERS)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        try:
            with Image.open(path) as image:
                if image.mode.startswith(("I", "F")):
                    raise OSError("it has over 8 bits a pixel, which would be clipped")
                return self.transform(ImageOps.exif_transpose(image).convert(self.mode)), label
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error}. Replace or remove it.") from None
