"""Photos whose true foreground is known."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import data
from support.datasets import cub_table
from support.layouts import text

Pair = tuple[Image.Image, Image.Image]  # a photo and its mask, where 255 is foreground


@dataclass
class Scenes:
    items: list[Any]
    read: Callable[[Any], Pair]
    classes: list[str] | None = None  # one name per item, if the images have classes

    def __len__(self) -> int:
        return len(self.items)

    def view(self, index: int, size: int, crop: float) -> Pair:
        """A data set's images are cropped as in evaluation; a folder's are kept whole."""
        photo, truth = self.read(self.items[index])
        if self.classes is None:
            return photo, truth
        return data.center_crop(photo, size, crop), data.center_crop(truth, size, crop)


def from_folders(images: Path, masks: Path) -> Scenes:
    by_name = defaultdict(list)
    for path in data.list_images(masks):
        by_name[text(str(path.relative_to(masks).with_suffix("")))].append(path)
    pairs = []
    for path in data.list_images(images):
        found = by_name[text(str(path.relative_to(images).with_suffix("")))]
        if len(found) != 1:
            raise ValueError(f"{path} needs one mask of its name in {masks}, not {len(found)}.")
        pairs.append((path, found[0]))

    def read(pair: tuple[Path, Path]) -> Pair:
        values = np.asarray(data.read_image(pair[1])).max(axis=2)
        inside = values > values.max() / 2  # Some tools save foreground as 255, and others as 1.
        return data.read_image(pair[0]), Image.fromarray(inside).convert("L")

    return Scenes(pairs, read)


def from_dataset(name: str, data_dir: str) -> Scenes:
    test = data.load(name, data_dir)[1]
    assert test is not None
    classes = [test.classes[label] for label in test.labels]
    if name == "shapes":
        return Scenes(test.sources, data.draw_shape, classes)
    folder = Path(data_dir).expanduser() / "CUB_200_2011"
    files, boxes = cub_table(folder, "images"), cub_table(folder, "bounding_boxes")
    box_of = {folder / "images" / files[i]: box for i, box in boxes.items()}

    def read(path: Path) -> Pair:
        photo = data.read_image(path)
        x, y, width, height = map(float, box_of[path].split())
        box = Image.new("L", photo.size)
        ImageDraw.Draw(box).rectangle((x, y, x + width - 1, y + height - 1), 255)
        return photo, box

    return Scenes(test.sources, read, classes)


def booleans(truth: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(truth) > 127)


def paste(subject: Pair, donor: Pair) -> Image.Image:
    """The donor's own object is painted over with its background's mean colour."""
    pixels, hole = np.array(donor[0]), np.asarray(donor[1]) > 0
    pixels[hole] = 128 if hole.all() else pixels[~hole].mean(axis=0)
    return Image.composite(subject[0], Image.fromarray(pixels), subject[1])
