"""Photos -> batches.

Every data set, however it is stored, is reduced to the same thing: a `Split`, which lists where
each image is and what its class is called. From there one path leads to the model:

    load -> Split -> hold_out (some photos, to score on) -> Photos (crop, flip, scale) -> Loader

Nothing on that path draws on a shared random state. The order of an epoch is a function of the
seed and the epoch, and so is each image's crop. That is why a resumed run sees the same batches
as an unbroken one, with any number of worker processes.

Read from top to bottom. How each data set is laid out on disk is left to support/.
"""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision.transforms import RandomResizedCrop

from support import datasets, photo_files
from support.console import progress
from support.errors import UserError, plain_worker_errors
from support.hashes import hash_of
from support.shapes import draw_shape
from svdvit import InputError, as_seen, preprocess

_SMALL = 448  # We never decode a JPEG reduced below this many pixels a side: it saves little.


@dataclass
class Split:
    """Labelled images. A source is a file, an array of pixels, or the seed of a drawn shape."""

    sources: list[Any]
    labels: list[int]  # indices into `classes`
    classes: list[str]
    names: list[str]  # what reports call each image
    banner: int = 0  # rows of pixels to cut from the bottom: Aircraft has a copyright notice there

    def __len__(self) -> int:
        return len(self.sources)

    @cached_property
    def hashes(self) -> list[str]:
        """A hash of each image's contents. Copies have the same one, whatever their names."""
        return [hash_of(source) for source in progress(self.sources, "reading photos")]

    def by_name(self) -> dict[str, str]:
        return dict(zip(self.names, self.hashes, strict=True))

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

    def subset(self, names: Collection[str], classes: list[str] | None = None) -> "Split":
        """The images of these names, with their labels numbered as in `classes`, if given."""
        wanted = set(names)
        kept = [i for i, name in enumerate(self.names) if name in wanted]
        rows = [(self.names[i], self.sources[i], self.classes[self.labels[i]]) for i in kept]
        part = _numbered(rows, classes or self.classes, self.banner)
        part.hashes = [self.hashes[i] for i in kept]
        return part


def load(dataset: str, data_dir: str | Path = "data") -> tuple[Split, Split | None]:
    """The training and test split of a named data set or a folder. A folder may have no test."""
    classes, train, test = datasets.read(dataset, data_dir)
    banner = 20 if dataset == "aircraft" else 0
    return _numbered(train, classes, banner), _numbered(test, classes, banner) if test else None


def _numbered(rows: list[Any], classes: list[str], banner: int) -> Split:
    """Rows of (name, source, class name) -> a `Split`, with each class name turned into a number.
    Both splits use one list of classes, so a class that the test folder lacks shifts no other."""
    names, sources, labels = ([row[column] for row in rows] for column in range(3))
    return Split(sources, datasets.class_numbers(names, labels, classes), classes, names, banner)


def hold_out(groups: list[list[str]], share: float, seed: int, learned: set[str]) -> set[str]:
    """Choose a `share` of one class's photos to score on, and return their hashes.

    A network can memorize its training photos, which is called overfitting. So only photos that it
    has never seen tell how good it is. A mirrored or resized copy counts as seen, so each photo
    comes in a group with its copies, and a group is held out whole or not at all.
    """
    total, held = sum(map(len, groups)), set[str]()
    # We never hold out a class's only group, nor a group that an earlier run has `learned`.
    free = [group for group in groups if learned.isdisjoint(group) and len(groups) > 1]
    # Each group's sort key depends only on its hash, so adding photos doesn't reshuffle the rest.
    for group in sorted(free, key=lambda group: random.Random(f"{seed} {group[0]}").random()):
        if len(held) + len(group) <= min(round(share * total), total - 1):
            held.update(group)
    return held or {*min(free, key=len, default=[])}  # If no group fits, take the smallest.


def read_image(path: str | Path, at_least: float | None = None) -> Image.Image:
    """The upright, 8-bit RGB picture that a viewer shows.

    A JPEG stores each 8 × 8 block as frequencies (a DCT). Skipping the high ones decodes it at a
    half, a quarter or an eighth of its size, for far less work. Given `at_least`, we take the
    smallest of those sizes at which both sides still have that many pixels.
    """
    try:
        return as_seen(photo_files.decode(path, at_least))
    except InputError as error:
        raise UserError(f"{path}: {error}") from None


def pixels_needed(size: int, crop: float) -> float:
    """The size to decode at: twice what the crop needs, which is nearly as good as full size."""
    return max(_SMALL, 2 * size / (crop or 1))


class Photos(Dataset):
    """A split as (tensor, label) pairs. The key is (index, seed), with no seed in testing."""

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
            image = self.split.picture(index, at_least=pixels_needed(self.size, self.crop))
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


class Order(Sampler):
    """One epoch's order, with a seed for each photo's crop. With no seed, nothing is shuffled.

    Photos are listed class by class, so without shuffling each batch would pull toward one class.
    """

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices
        self.seed: int | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[tuple[int, int | None]]:
        if self.seed is None:
            return ((index, None) for index in self.indices)
        rng = random.Random(self.seed)
        keys = [(index, rng.getrandbits(32)) for index in self.indices]
        rng.shuffle(keys)
        return iter(keys)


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
        self._order = Order(indices)
        self._loader = DataLoader(
            dataset,
            batch_size,
            sampler=self._order,
            num_workers=workers,
            pin_memory=pin,
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # This leaves the global random state alone.
        )

    def __len__(self) -> int:
        return len(self._loader)

    def epoch(self, seed: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass, in the `Order` of this seed."""
        self._order.seed = seed
        with plain_worker_errors():
            yield from self._loader
