"""The benchmark's third table: our path from a JPEG to a tensor, against torchvision's."""

import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

import data
from experiments.markdown import table
from experiments.timing import race, ratio

PHOTO = Path(__file__).parent.parent / "docs" / "cat.jpg"
# A size, its grain, and how many photos make a round.
CASES = [((4000, 3000), 4, 2), ((4000, 3000), 0, 2), ((500, 375), 4, 64)]


def enlarged(photo: Image.Image, size: tuple[int, int], grain: int = 4) -> Image.Image:
    """Grain, like a sensor's, makes the JPEG as large as a camera's, and as slow to read."""
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC))
    noise = grain * np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def compare(rounds: int, image_size: int) -> str:
    resize = transforms.Resize(round(image_size / 0.875))
    crops = {
        "central": [resize, transforms.CenterCrop(image_size)],
        "random": [transforms.RandomResizedCrop(image_size), transforms.RandomHorizontalFlip()],
    }
    scaling = [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    rows = []
    for size, grain, photos in CASES:
        with tempfile.TemporaryDirectory() as root:
            (path := Path(root, "cat", "cat.jpg")).parent.mkdir()
            enlarged(data.read_image(PHOTO), size, grain).save(path, quality=90)
            for crop, steps in crops.items():
                theirs = datasets.ImageFolder(root, transforms.Compose(steps + scaling))
                ours = data.Photos(data.load(root)[0], image_size, 0.875, crop == "random")
                jobs = {
                    "theirs": partial(from_torchvision, theirs, photos, count()),
                    "ours": partial(from_photos, ours, photos, count()),
                }
                times = race(jobs, rounds, torch.device("cpu"), time.process_time)
                each = [f"{1000 * np.median(t) / photos:.1f}" for t in times.values()]
                name = f"{size[0]} × {size[1]}, {path.stat().st_size / 1e6:.2f} MB"
                rows.append([name, crop, *each, ratio(times["theirs"], times["ours"])])
    return table(["Photo", "Crop", "ImageFolder, CPU ms", "Ours, CPU ms", "Speed-up"], rows)


def from_photos(dataset: data.Photos, photos: int, seeds: Any) -> None:
    torch.stack([dataset[0, next(seeds)][0] for _ in range(photos)])


def from_torchvision(dataset: Any, photos: int, seeds: Any) -> None:
    """With the same seeds, it draws the same crops."""
    tensors = []
    for _ in range(photos):
        torch.default_generator.manual_seed(next(seeds))
        tensors.append(dataset[0][0])
    torch.stack(tensors)
