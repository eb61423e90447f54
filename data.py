"""Photos -> batches.

Every data set, however it is stored, is reduced to the same thing: a `Split`, which lists where
each image is and what its class is called. From there one path leads to the model:

    load -> Split -> Photos (crop, flip) -> Loader (scale)

Nothing on that path draws on a shared random state. The order of an epoch is a function of the
seed and the epoch, and so is each image's crop. That is why a resumed run sees the same batches
as an unbroken one, with any number of worker processes.

Read from top to bottom. The paper's data sets come with test photos, so its command never calls
`hold_out`, which sets some aside. How each data set is laid out on disk is left to support/.
"""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

from support import datasets, hardware, photo_files
from support.console import progress
from support.errors import InputError, plain_worker_errors
from support.files import hash_of
from support.shapes import draw_decoy, draw_shape
from svdvit import as_seen, center_crop, scale_pixels

_SMALL = 448  # We never decode a JPEG reduced below this many pixels a side: it saves little.


@dataclass
class Split:
    """Labelled images. A source is a file, an array of pixels, or the seed of a drawn picture."""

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
            return draw_shape(source)[0].copy()
        if isinstance(source, tuple):
            return draw_decoy(*source).copy()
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

    def without(self, hashes: Collection[str]) -> "Split":
        return self.subset([n for n, digest in self.by_name().items() if digest not in hashes])


def load(
    dataset: str, data_dir: str | Path = "data", first_classes: int = 0
) -> tuple[Split, Split | None]:
    """The training and test split of a named data set or a folder. A folder may have no test."""
    classes, train, test = datasets.read(dataset, data_dir)
    if first_classes:
        classes, train, test = datasets.first(first_classes, dataset, classes, train, test)
    banner = 20 if dataset == "aircraft" else 0
    return _numbered(train, classes, banner), _numbered(test, classes, banner) if test else None


def _numbered(rows: list[Any], classes: list[str], banner: int) -> Split:
    """Rows of (name, source, class name) -> a `Split`, with each class name turned into a number.
    Both splits use one list of classes, so a class that the test folder lacks shifts no other."""
    names, sources, labels = ([row[column] for row in rows] for column in range(3))
    return Split(sources, datasets.class_numbers(names, labels, classes), classes, names, banner)


def hold_out(
    split: Split, share: float, seed: int, learned: set[str], originals: dict[str, str]
) -> set[str]:
    """Choose a `share` of each class to score on, a "stratified" split, and return their hashes.

    A network can memorize its training photos, which is called overfitting. So only photos that it
    has never seen tell how good it is. A mirrored or resized copy counts as seen. `originals` maps
    such a copy's hash to its photo's, and a photo is held out with its copies or not at all.
    """
    classes: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for digest, label in sorted({*zip(split.hashes, split.labels, strict=True)}):
        classes[label][originals.get(digest, digest)].append(digest)
    chosen = set[str]()
    for groups in (list(members.values()) for members in classes.values()):
        total, held = sum(map(len, groups)), set[str]()
        # We never hold out a class's only group, nor a group that an earlier run has `learned`.
        free = [group for group in groups if learned.isdisjoint(group) and len(groups) > 1]
        # A group's sort key depends only on its hash, so adding photos doesn't reshuffle the rest.
        for group in sorted(free, key=lambda group: random.Random(f"{seed} {group[0]}").random()):
            if len(held) + len(group) <= min(round(share * total), total - 1):
                held.update(group)
        chosen |= held or {*min(free, key=len, default=[])}  # If none fits, take the smallest.
    return chosen


def read_image(path: str | Path, at_least: float | None = None) -> Image.Image:
    """The upright, 8-bit RGB picture that a viewer shows.

    A JPEG stores each 8 × 8 block as frequencies (a DCT). Skipping the high ones decodes it at a
    half, a quarter or an eighth of its size, for far less work. Given `at_least`, we take the
    smallest of those sizes at which both sides still have that many pixels.
    """
    image = photo_files.decode(path, at_least)
    try:
        return as_seen(image)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def pixels_needed(size: int, crop: float) -> float:
    """The size to decode at: twice what the crop needs, which is nearly as good as full size."""
    return max(_SMALL, 2 * size / (crop or 1))


@dataclass
class Photos(Dataset):
    """A split as (pixels, label) pairs. The key is (index, seed), with no seed in testing."""

    split: Split
    size: int
    crop: float
    augment: bool = False
    min_crop: float = 0.08

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        index, seed = key
        if self.augment and seed is not None:
            # A 3:4 crop with 8% of the photo's area has √(0.08 × 3/4) = 0.24 of its width.
            narrowest = 0.24 * math.sqrt(self.min_crop / 0.08)
            image = self.split.picture(index, at_least=max(_SMALL, self.size / narrowest))
            pixels = _random_crop(image, self.size, self.min_crop, seed)
        else:
            image = self.split.picture(index, at_least=pixels_needed(self.size, self.crop))
            pixels = TF.pil_to_tensor(center_crop(image, self.size, self.crop))
        return pixels, self.split.labels[index]  # (3, size, size), in bytes


def _random_crop(image: Image.Image, size: int, min_crop: float, seed: int) -> Tensor:
    """Augmentation: a different view of the photo in every epoch.

    A bird is the same bird nearer, off centre or facing left. Showing it so teaches the model to
    ignore those things, and makes overfitting far harder.

    PAPER-SILENT: this is the common recipe. It takes from `min_crop`, by default 8%, to all of the
    photo's area, in a shape from 3:4 to 4:3, and mirrors it half of the time.
    """
    with torch.random.fork_rng(devices=[]):  # Afterwards, the global random state is as it was.
        torch.default_generator.manual_seed(seed)
        areas, shapes = (min_crop, 1), (3 / 4, 4 / 3)
        top, left, height, width = RandomResizedCrop.get_params(image, areas, shapes)
        mirror = torch.rand(1) < 0.5
    crop = np.array(image.crop((left, top, left + width, top + height)))  # (height, width, 3)
    pixels = torch.from_numpy(crop)[None].permute(0, 3, 1, 2)
    # On bytes, PyTorch resizes faster than Pillow.
    pixels = F.interpolate(pixels, (size, size), mode="bilinear", antialias=True)[0]
    return pixels.flip(-1) if mirror else pixels


def order(indices: Sequence[int], seed: int | None) -> list[tuple[int, int | None]]:
    """One epoch's keys: each photo's index, and a seed for its crop. Testing has no seed.

    Photos are listed class by class, so without shuffling each batch would pull toward one class.
    """
    if seed is None:
        return [(index, None) for index in indices]
    rng = random.Random(seed)
    keys: list[tuple[int, int | None]] = [(index, rng.getrandbits(32)) for index in indices]
    rng.shuffle(keys)
    return keys


class Loader:
    """Batches of some of a dataset's items, on the device.

    A GPU can learn from photos faster than one core can decode them. So `workers` processes
    prepare the next batches while it works on this one. The pixels travel as bytes, a quarter of
    the size of floats, and wait in "pinned" memory, from which a GPU can copy while it computes.
    """

    def __init__(
        self,
        dataset: Any,
        indices: Sequence[int],
        batch_size: int,
        workers: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.indices, self.device = indices, torch.device(device)
        self._keys: list[Any] = list(indices)  # `epoch` fills this list, and the loader reads it.
        self._loader = DataLoader(
            dataset,
            batch_size,
            sampler=self._keys,
            num_workers=workers,
            pin_memory=self.device.type == "cuda",
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # This leaves the global random state alone.
        )

    def __len__(self) -> int:
        return len(self._loader)

    def epoch(self, seed: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass, in the `order` of this seed."""
        self._keys[:] = order(self.indices, seed)
        with plain_worker_errors():
            for batch in self._loader:
                inputs, labels = (hardware.move(each, self.device) for each in batch)
                yield scale_pixels(inputs) if inputs.dtype == torch.uint8 else inputs, labels
