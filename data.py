"""Images on disk -> labelled tensors.

Every data set, however it is stored, is reduced to the same thing: a `Split`, which lists where
each image is and what its class is called. From there one path leads to the model:

    load -> Split -> read_image -> Photos (crop, flip, scale to [-1, 1]) -> Loader (batches)

Nothing on that path draws on a shared random state. The order of an epoch is a function of the
seed and the epoch, and an image's crop is a function of those and its index. That is why a resumed
run is the same as an unbroken one, with any number of worker processes.

Read down to `Loader` for the path. The rest is one reader for each data set.
"""

import contextlib
import math
import random
import sys
import tarfile
import tempfile
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms

MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class Split:
    """Labelled images. A source is a file, an array of pixels, or the seed of a drawn shape."""

    sources: list[Any]
    labels: list[int]  # indices into `classes`
    classes: list[str]
    names: list[str]  # what reports call each image
    banner: int = 0  # rows of pixels to cut from the bottom

    def __len__(self) -> int:
        return len(self.sources)

    def picture(self, index: int) -> Image.Image:
        source = self.sources[index]
        if isinstance(source, Path):
            image = read_image(source)
            return image.crop((0, 0, image.width, max(1, image.height - self.banner)))
        return draw_shape(source)[0] if isinstance(source, int) else Image.fromarray(source)

    def subset(self, indices: Sequence[int]) -> "Split":
        return Split(
            [self.sources[i] for i in indices],
            [self.labels[i] for i in indices],
            self.classes,
            [self.names[i] for i in indices],
            self.banner,
        )

    def relabel(self, classes: list[str]) -> "Split":
        """Number the labels as in `classes`. Names are matched, since positions can differ."""
        number = {name: i for i, name in enumerate(classes)}
        for name, label in zip(self.names, self.labels, strict=True):
            if self.classes[label] not in number:
                raise ValueError(
                    f"{name} is of class {self.classes[label]!r}, which is not among "
                    "the training classes. Rename or remove its folder."
                )
        return replace(self, labels=[number[self.classes[i]] for i in self.labels], classes=classes)


def load(dataset: str, data_dir: str | Path = "data") -> tuple[Split, Split | None]:
    """The training and test split of a named data set or a folder. A folder may have no test."""
    if dataset == "shapes":
        return _shapes(range(4000)), _shapes(range(4000, 5000))
    if dataset not in _OFFICIAL:
        return _folder(Path(dataset).expanduser())
    reader = {
        "cub": _cub,
        "aircraft": _aircraft,
        "cars": _cars,
        "food101": _food101,
        "cifar100": _cifar100,
    }[dataset]
    try:
        train, test = reader(Path(data_dir).expanduser())
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the {dataset} files in {data_dir} are incomplete or damaged "
            f"({error}). Remove them, and fetch them again."
        ) from error
    for source in train.sources + test.sources:
        if isinstance(source, Path) and not source.is_file():
            raise FileNotFoundError(
                f"{source} is listed but missing, so {dataset} is incomplete. "
                "Remove its folder, and fetch it again."
            )
    counts = (len(train.classes), len(train), len(test))
    if counts != _OFFICIAL[dataset]:
        print(
            "note: this is not the official {}: it has {} classes and {:,} + {:,} images in place"
            " of {} and {:,} + {:,}.".format(dataset, *counts, *_OFFICIAL[dataset]),
            file=sys.stderr,
        )
    return train, test.relabel(train.classes)


def hold_out(labels: Sequence[int], fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """Indices to keep and to hold out. Each class gives its share: at least one, never all."""
    shuffler, held = random.Random(seed), set()
    for label in sorted(set(labels)):
        members = [i for i, other in enumerate(labels) if other == label]
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        held.update(shuffler.sample(members, count))
    if not held:
        raise ValueError("every class has just one image, so none can be held out. Add images.")
    return [i for i in range(len(labels)) if i not in held], sorted(held)


def read_image(path: str | Path) -> Image.Image:
    """The upright, 8-bit RGB picture that a viewer shows."""
    too_large = ValueError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink or remove it.")
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # Our limit is lower.
        try:
            image: Image.Image = Image.open(file)  # Reads the header alone.
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(image)  # Phones store pixels sideways, with a note.
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(
                f"{path} is empty, cut short or in a format that can't be read. "
                "Replace or remove it."
            ) from error
    if image.mode == "F":
        raise ValueError(f"{path} holds floating-point pixels of unknown range. Save it as a PNG.")
    if image.mode.startswith("I"):  # 16 bits: `convert` would clip all above 255 to white.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # What is transparent shows the white page behind it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def center_crop(image: Image.Image, size: int, crop: float) -> Image.Image:
    """The central square, `crop` times the shorter side, resized to `size`."""
    side = max(1, round(crop * min(image.size)))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = (left, top, left + side, top + side)
    return image.resize((size, size), Image.Resampling.BILINEAR, square)


def to_tensor(image: Image.Image) -> Tensor:
    """(3, H, W) in [-1, 1], the range that the pretrained weights have seen."""
    return transforms.functional.pil_to_tensor(image) / 127.5 - 1


class Photos(Dataset):
    """A split as (tensor, label) pairs. The key is (index, seed); a seed of None means testing."""

    def __init__(self, split: Split, size: int, crop: float, augment: bool = False) -> None:
        self.split, self.size, self.crop, self.augment = split, size, crop, augment

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        index, seed = key
        image = self.split.picture(index)
        # PAPER-SILENT: preprocessing. This is the common recipe: a random crop and flip for
        # training, and for testing the central 224 pixels of a photo resized to 256.
        if self.augment and seed is not None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                image = transforms.RandomResizedCrop(self.size)(image)
                image = transforms.RandomHorizontalFlip()(image)
        else:
            image = center_crop(image, self.size, self.crop)
        return to_tensor(image), self.split.labels[index]


class Loader:
    """Batches of some of a dataset's items, read ahead by workers that live across epochs."""

    def __init__(
        self,
        dataset: Any,
        indices: Sequence[int],
        batch_size: int,
        workers: int = 0,
        pin: bool = False,
    ) -> None:
        self.indices = indices
        # The DataLoader walks this list, and `epoch` refills it in place.
        self._keys: list[tuple[int, int | None]] = []
        self._loader = DataLoader(
            dataset,
            batch_size,
            sampler=self._keys,
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # Without its own, it would draw on the global one.
        )

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / (self._loader.batch_size or 1))

    def epoch(self, seed: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass: shuffled and augmented as `seed` decides, or in order and plain without it."""
        rng = random.Random(seed)
        self._keys[:] = [(i, None if seed is None else rng.getrandbits(32)) for i in self.indices]
        if seed is not None:
            rng.shuffle(self._keys)
        try:
            yield from self._loader
        except (ValueError, OSError) as error:  # A worker's message comes wrapped in a traceback.
            message = str(error).rpartition(f"\n{type(error).__name__}: ")[2].strip()
            raise type(error)(message) from None


# ---- A folder of your own ----

# HEIC is listed so that such photos get an error, where leaving them out would hide the loss.
_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".gif",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
    ".heif",
}


def list_images(folder: Path) -> list[Path]:
    """The image files in and below a folder, in order, without the litter that systems leave."""
    found: list[Path] = []
    for path in _entries(folder):
        if path.is_dir():
            found += list_images(path)
        elif path.suffix.lower() in _SUFFIXES:
            found.append(path)
    return found


def _entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(visible, key=lambda path: _text(path.name))


def _text(name: str) -> str:
    """macOS spells é as two characters and others as one. A name must match across systems."""
    return unicodedata.normalize("NFC", name)


def _folder(root: Path) -> tuple[Split, Split | None]:
    if not root.is_dir():
        raise FileNotFoundError(
            f"the dataset {root} is neither a folder nor one of {', '.join(_OFFICIAL)} or shapes."
        )
    parts = {p.name.lower(): p for p in _entries(root) if p.is_dir() and list_images(p)}
    tests = [parts[name] for name in ("test", "val", "valid", "validation") if name in parts]
    # "train" beside "bus" and "car" is a class; beside "test", or alone, it is a split.
    if "train" not in parts or not (tests or len(parts) == 1):
        for name, path in parts.items():
            if name.startswith("train") and all(p.parent != path for p in list_images(path)):
                raise ValueError(
                    f"{path} looks like a split, not a class. Name the splits train "
                    f"and test, or give --dataset {path}."
                )
        return _class_folders(root, root), None
    train = _class_folders(parts["train"], root)
    return train, _class_folders(tests[0], root).relabel(train.classes) if tests else None


def _class_folders(folder: Path, root: Path) -> Split:
    files = {path: list_images(path) for path in _entries(folder) if path.is_dir()}
    pairs = [(file, _text(path.name)) for path in files for file in files[path]]
    if not pairs:
        raise ValueError(f"{folder} has no class folders with images, like {folder}/gull/1.jpg.")
    classes = sorted({name for _, name in pairs})
    return _files([(file, classes.index(name)) for file, name in pairs], classes, root)


def _files(pairs: list[tuple[Path, int]], classes: list[str], root: Path, banner: int = 0) -> Split:
    names = [_text(path.relative_to(root).as_posix()) for path, _ in pairs]
    return Split([path for path, _ in pairs], [int(i) for _, i in pairs], classes, names, banner)


# ---- The paper's five data sets ----

_OFFICIAL = {  # classes, training images, test images
    "cub": (200, 5994, 5794),
    "aircraft": (100, 6667, 3333),
    "cars": (196, 8144, 8041),
    "food101": (101, 75750, 25250),
    "cifar100": (100, 50000, 10000),
}
_ARCHIVES = {  # the folder that each unpacks to: its address, and its md5 if one is published
    "CUB_200_2011": (
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
    "fgvc-aircraft-2013b": (datasets.FGVCAircraft._URL, None),
    "food-101": (datasets.Food101._URL, datasets.Food101._MD5),
    "cifar-100-python": (datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5),
}


def _fetch(root: Path, name: str) -> Path:
    """Return root/name, downloaded and unpacked if need be. The work is done under temporary
    names, so the folder is whole or absent, whatever interrupts us or runs beside us."""
    url, md5 = _ARCHIVES[name]
    folder, archive = root / name, root / url.rpartition("/")[2]
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", name, root) as scratch:
            if not archive.exists():
                print(f"Downloading {url}", file=sys.stderr)
                archive = Path(scratch, archive.name)
                torch.hub.download_url_to_file(url, str(archive))
            if not datasets.utils.check_integrity(archive, md5):
                raise OSError(f"{archive.name} has the wrong checksum")
            with tarfile.open(archive, "r:gz") as tar:
                tar.extractall(scratch, filter="data")
            with contextlib.suppress(OSError):  # Another process may have got there first.
                Path(scratch, name).rename(folder)
        if not folder.is_dir():
            raise OSError(f"{archive.name} holds no {name}")
    except (OSError, EOFError, tarfile.TarError) as error:
        raise OSError(
            f"can't fetch {name} ({error}). Download {url} and put it, or the folder "
            f"{name} from inside it, in {root}."
        ) from error
    return folder


def _cub_table(folder: Path, name: str) -> dict[str, str]:
    """One of CUB's index files: an id, then a value, on each line."""
    lines = (folder / f"{name}.txt").read_text("utf-8-sig").splitlines()
    rows = [line.strip().split(maxsplit=1) for line in lines if line.strip()]
    return {row[0]: row[1] for row in rows}


def _cub(root: Path) -> list[Split]:
    folder = _fetch(root, "CUB_200_2011")
    classes, files, labels, is_train = (
        _cub_table(folder, name)
        for name in ("classes", "images", "image_class_labels", "train_test_split")
    )
    number = {class_id: i for i, class_id in enumerate(classes)}
    images = folder / "images"
    return [
        _files(
            [(images / files[i], number[labels[i]]) for i in files if is_train[i] == flag],
            list(classes.values()),
            images,
        )
        for flag in "10"
    ]


def _listed(dataset: Any, root: Path, banner: int = 0) -> Split:
    """With `loader=Path`, a torchvision dataset lists its files and opens none."""
    return _files([dataset[i] for i in range(len(dataset))], dataset.classes, root, banner)


def _aircraft(root: Path) -> list[Split]:
    folder = _fetch(root, "fgvc-aircraft-2013b")
    # The bottom 20 pixels of each photo are a copyright notice.
    return [
        _listed(datasets.FGVCAircraft(root, part, loader=Path), folder, banner=20)
        for part in ("trainval", "test")
    ]


def _food101(root: Path) -> list[Split]:
    folder = _fetch(root, "food-101")
    return [
        _listed(datasets.Food101(root, part, loader=Path), folder) for part in ("train", "test")
    ]


def _cifar100(root: Path) -> list[Split]:
    _fetch(root, "cifar-100-python")
    parts = {part: datasets.CIFAR100(root, train=part == "train") for part in ("train", "test")}
    return [
        Split(list(d.data), d.targets, d.classes, [f"{part}/{i}" for i in range(len(d))])
        for part, d in parts.items()
    ]


def _cars(root: Path) -> list[Split]:
    for folder in (root / "car_data" / "car_data", root / "car_data"):
        if (folder / "train").is_dir() and (folder / "test").is_dir():
            return [_class_folders(folder / part, folder) for part in ("train", "test")]
    folder = root / "stanford_cars"
    needed = ("devkit", "cars_train", "cars_test", "cars_test_annos_withlabels.mat")
    if not all((folder / name).exists() for name in needed):
        raise FileNotFoundError(
            f"Stanford Cars has no official download. Put class folders in {root / 'car_data'}"
            f"/train and /test, or put {', '.join(needed)} in {folder}."
        )
    if find_spec("scipy") is None:
        raise OSError(f"the labels in {folder} are MATLAB files, which need: pip install scipy")
    return [
        _listed(datasets.StanfordCars(root, part, loader=Path), folder)
        for part in ("train", "test")
    ]


# ---- Shapes: a drawn data set, where the true foreground is known ----

# A class is an outline with so many corners, filled with stripes in a direction of its own.
# Colour, size, place, tilt and background say nothing about it.
_SHAPES = {"disc": 24, "square": 4, "triangle": 3, "hexagon": 6}


def draw_shape(seed: int) -> tuple[Image.Image, Image.Image]:
    """A 64 × 64 picture of class `seed % 4`, and its true mask."""

    def colour(rng: random.Random) -> tuple[int, ...]:
        return tuple(rng.randrange(256) for _ in range(3))

    rng = random.Random(f"background {seed}")
    image = Image.new("RGB", (64, 64), colour(rng))
    pen = ImageDraw.Draw(image)
    for _ in range(6):
        x, y, x2, y2 = (rng.randrange(64) for _ in range(4))
        radius, corners = rng.randint(3, 9), rng.choice([3, 4, 6, 24])
        pen.regular_polygon((x, y, radius), corners, x2 * 6, colour(rng))
        pen.line((y, x2, y2, x), colour(rng), width=2)

    rng, label = random.Random(f"object {seed}"), seed % len(_SHAPES)
    radius = rng.randint(14, 22)
    circle = (rng.randint(radius, 64 - radius), rng.randint(radius, 64 - radius), radius)
    mask = Image.new("L", (64, 64))
    corners = list(_SHAPES.values())[label]
    ImageDraw.Draw(mask).regular_polygon(circle, corners, rng.randrange(360), 255)
    row, column = np.indices((64, 64))
    stripes = [row, row + column, row - column, column][label] // 2 % 2
    base, contrast = np.array(colour(rng)), rng.randint(2, 50)  # Faint stripes are the hard cases.
    inks = np.stack([base - contrast, base + contrast]).clip(0, 255).astype(np.uint8)
    image.paste(Image.fromarray(inks[stripes]), mask=mask)
    return image, mask


def _shapes(seeds: range) -> Split:
    labels = [seed % len(_SHAPES) for seed in seeds]
    return Split(list(seeds), labels, list(_SHAPES), [f"shapes/{seed}" for seed in seeds])
