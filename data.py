"""Photos -> batches.

Every data set, however it is stored, is reduced to the same thing: a `Split`, which lists where
each image is and what its class is called. From there one path leads to the model:

    load -> Split -> set_aside (what to learn from) -> Photos (crop, flip, scale) -> Loader

Nothing on that path draws on a shared random state. The order of an epoch is a function of the
seed and the epoch, and so is each image's crop. That is why a resumed run sees the same batches
as an unbroken one, with any number of worker processes.

Read from top to bottom. How each data set is laid out on disk is left to support/.
"""

import math
import random
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

from support import datasets
from support.layouts import list_images as list_images
from support.shapes import draw_shape
from svdvit import as_seen, preprocess
from svdvit import center_crop as center_crop
from svdvit import to_tensor as to_tensor

MAX_PIXELS = 80_000_000
_SMALL = 448  # A photo with sides of this many pixels is quick to decode, and we reduce none below.


@dataclass(frozen=True)
class Split:
    """Labelled images. A source is a file, an array of pixels, or the seed of a drawn shape."""

    sources: list[Any]
    labels: list[int]  # indices into `classes`
    classes: list[str]
    names: list[str]  # what reports call each image
    banner: int = 0  # rows of pixels to cut from the bottom: Aircraft has a copyright notice there

    def __len__(self) -> int:
        return len(self.sources)

    def picture(self, index: int, at_least: float | None = None) -> Image.Image:
        """One image. `at_least` is as in `read_image`."""
        source = self.sources[index]
        if isinstance(source, int):
            return draw_shape(source)[0]
        if not isinstance(source, Path):
            return Image.fromarray(source)
        if not self.banner:
            return read_image(source, at_least)
        image = read_image(source)
        return image.crop((0, 0, image.width, max(1, image.height - self.banner)))

    def subset(self, indices: Sequence[int]) -> "Split":
        return replace(
            self,
            sources=[self.sources[i] for i in indices],
            labels=[self.labels[i] for i in indices],
            names=[self.names[i] for i in indices],
        )

    def relabel(self, classes: list[str]) -> "Split":
        """The same images, with their labels numbered as in `classes`."""
        rows = zip(self.names, self.sources, [self.classes[i] for i in self.labels], strict=True)
        return _numbered(list(rows), classes, self.banner)


def load(dataset: str, data_dir: str | Path = "data") -> tuple[Split, Split | None]:
    """The training and test split of a named data set or a folder. A folder may have no test."""
    classes, train, test = datasets.read(dataset, data_dir)
    banner = 20 if dataset == "aircraft" else 0
    return _numbered(train, classes, banner), _numbered(test, classes, banner) if test else None


def _numbered(rows: list[tuple[str, Any, str]], classes: list[str], banner: int) -> Split:
    """Rows of (name, source, class name) -> a `Split`. If a test folder lacked one class and we
    numbered by position, every later class would be off by one. So we go by name."""
    number = {name: i for i, name in enumerate(classes)}
    split = Split([], [], classes, [], banner)
    for name, source, label in rows:
        if label not in number:
            raise ValueError(
                f"{name} is of class {label!r}, which is not among the training classes. "
                "Rename or remove its folder."
            )
        split.names.append(name)
        split.sources.append(source)
        split.labels.append(number[label])
    return split


def hold_out(
    labels: Sequence[int], fraction: float, seed: int, hashes: Sequence[str] | None = None
) -> tuple[list[int], list[int]]:
    """Indices to keep and to hold out.

    A network can memorize its training photos, which is called overfitting. So only photos that it
    has never seen tell how good it is. The split is stratified: every class gives the same share,
    and at least one photo, but always keeps one.

    With `hashes` of the photos' contents, each hash seeds a random number, and the lowest are held
    out. So adding photos or classes changes nothing in the other classes.
    """
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    lottery = [random.Random(f"{seed} {each}").random() for each in hashes or ()]
    shuffler, held = random.Random(seed), set()
    for _, indices in sorted(members.items()):
        count = min(max(1, round(fraction * len(indices))), len(indices) - 1)
        if lottery:
            held.update(sorted(indices, key=lambda i: lottery[i])[:count])
        else:
            held.update(shuffler.sample(indices, count))
    if not held:
        raise ValueError("every class has just one image, so none can be held out. Add images.")
    return [i for i in range(len(labels)) if i not in held], sorted(held)


def set_aside(
    split: Split, hashes: dict[str, str], shares: dict[str, float], seed: int
) -> dict[str, list[str]]:
    """Hold out each share in turn, such as "test" and then "val", and give its photos' names.

    A copy of a training photo would be no test at all. So photos with the same hash count as one,
    and stay together.
    """
    left: dict[str, int] = {}  # the label of each hash that is not yet held out
    for name, label in zip(split.names, split.labels, strict=True):
        left.setdefault(hashes[name], label)
    held_out = {}
    for part, share in shares.items():
        candidates = list(left)
        held = hold_out(list(left.values()), share, seed, candidates)[1] if share else []
        chosen = {candidates[i] for i in held}
        held_out[part] = [name for name in split.names if hashes[name] in chosen]
        left = {each: label for each, label in left.items() if each not in chosen}
    return held_out


@dataclass
class Task:
    """Which photos a run learns from, and which it is scored on."""

    train: Split  # the whole training split, held-out photos included, so all runs share a cache
    test: Split | None  # the data set's own test split, if that is what is scored
    held_out: dict[str, list[str]]  # from `set_aside`
    hashes: dict[str, str]  # of every photo's contents, by name

    @property
    def part(self) -> str:
        return "val" if self.held_out["val"] else "test"

    @property
    def learn(self) -> list[int]:
        held = {*self.held_out["test"], *self.held_out["val"]}
        return [i for i, name in enumerate(self.train.names) if name not in held]

    @property
    def held(self) -> list[int]:
        names = set(self.held_out[self.part])
        return [i for i, name in enumerate(self.train.names) if name in names]

    @property
    def scored(self) -> Split:
        return self.test or self.train.subset(self.held)


def read_image(path: str | Path, at_least: float | None = None) -> Image.Image:
    """The upright, 8-bit RGB picture that a viewer shows.

    A JPEG stores blocks of 8 × 8 pixels as waves, so leaving out the fine ones decodes it at a
    half, a quarter or an eighth of its size, for far less work. Given `at_least`, we take the
    smallest of those whose sides keep that many pixels.
    """
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of large photos, and of odd tags in them.
        is_heic = file.peek(12)[4:].startswith((b"ftyphe", b"ftypmif1", b"ftypmsf1"))
        try:
            image = Image.open(file)  # This reads the header alone.
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (math.ceil(at_least), math.ceil(at_least)))
            return as_seen(image)
        except Image.DecompressionBombError:
            problem = f"has more than {MAX_PIXELS:,} pixels. Shrink or remove it"
        except Exception:  # What a broken file raises depends on its format, and where it broke.
            problem = "is empty, cut short or in a format that can't be read. Replace or remove it"
    if is_heic:
        problem = "is a HEIC photo, which can't be read. Convert it to JPEG"
    raise ValueError(f"{path} {problem}.")


class Photos(Dataset):
    """A split as (tensor, label) pairs. The key is (index, seed); a seed of None means testing."""

    def __init__(self, split: Split, size: int, crop: float, augment: bool = False) -> None:
        self.split, self.size, self.crop, self.augment = split, size, crop, augment

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        index, seed = key
        if self.augment and seed is not None:
            # The smallest random crop is about a quarter as wide as the photo.
            image = self.split.picture(index, at_least=max(_SMALL, self.size / 0.24))
            tensor = _random_crop(image, self.size, seed)
        else:
            # With twice the pixels that it needs, the resize gives nearly what all would give.
            needed = self.size / (self.crop or 1)
            image = self.split.picture(index, at_least=max(_SMALL, 2 * needed))
            tensor = preprocess(image, self.size, self.crop)
        return tensor, self.split.labels[index]


def _random_crop(image: Image.Image, size: int, seed: int) -> Tensor:
    """Augmentation: a different view of the photo in every epoch.

    A bird is the same bird nearer, off centre or facing left. Showing it so teaches the model to
    ignore those things, and makes overfitting far harder.

    PAPER-SILENT: this is the common recipe. It takes 8 to 100% of the photo's area, in a shape
    from 3:4 to 4:3, and mirrors it half of the time.
    """
    with torch.random.fork_rng(devices=[]):  # Afterwards, the global random state is as it was.
        torch.default_generator.manual_seed(seed)
        top, left, height, width = RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        mirror = torch.rand(1) < 0.5
    pixels = TF.pil_to_tensor(image.crop((left, top, left + width, top + height)))
    pixels = TF.resize(pixels, [size, size])  # On bytes, PyTorch resizes faster than Pillow.
    if mirror:
        pixels = pixels.flip(-1)
    return pixels.float().div_(127.5).sub_(1)  # as in `to_tensor`


class Loader:
    """Batches of some of a dataset's items.

    A GPU can learn from photos faster than one core can decode them. So `workers` processes
    prepare the next batches while it works on this one. With `pin`, they arrive in memory that
    the GPU can copy from without waiting.
    """

    def __init__(
        self,
        dataset: Any,
        indices: Sequence[int],
        batch_size: int,
        workers: int = 0,
        pin: bool = False,
    ) -> None:
        self.indices, self.batch_size = indices, batch_size
        # The DataLoader walks this list of keys, and `epoch` refills it in place.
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
        return math.ceil(len(self.indices) / self.batch_size)

    def epoch(self, seed: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass: shuffled and augmented as `seed` decides, or in order and plain without it.

        Photos are listed class by class. Unshuffled, each batch would pull toward one class.
        """
        if seed is None:
            self._keys[:] = [(i, None) for i in self.indices]
        else:
            rng = random.Random(seed)
            self._keys[:] = [(i, rng.getrandbits(32)) for i in self.indices]
            rng.shuffle(self._keys)
        try:
            yield from self._loader
        except (ValueError, OSError) as error:  # A worker's message comes wrapped in a traceback.
            message = str(error).rpartition(f"\n{type(error).__name__}: ")[2].strip()
            raise type(error)(message) from None
