"""The frozen blocks' output on disk: a file for each photo, named by the hash of its contents.

A stale cache is the worst kind of bug, since it gives plausible numbers. So the files' folder is
named by a hash of all else that the tokens depend on. That can't cover every edit to the model, so
each folder also holds the tokens of one fixed picture, the probe, which must come out the same.
"""

import hashlib
import shutil
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from support import photo_files, shapes
from support.console import say
from support.files import atomic, hash_code, user_path

PROBE = shapes.draw_shape(0)[0]
WAY_OUT = "Make room for the cache, or use --cache-dir or --no-cache."


class Tokens(Dataset):
    """Stands in for a dataset of the photos with these `hashes` and `labels`."""

    def __init__(self, folder: Path, probe: Tensor, hashes: list[str], labels: list[int]) -> None:
        self.folder, self.shape, self.hashes, self.labels = folder, probe.shape, hashes, labels

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        tokens = np.fromfile(self.folder / self.hashes[key[0]], np.float32)
        return torch.from_numpy(tokens).view(self.shape), self.labels[key[0]]

    def missing(self) -> list[int]:
        """The photos to compute, if there is room for them. Copies count once."""
        size = 4 * self.shape.numel()
        paths = {self.folder / each: index for index, each in enumerate(self.hashes)}
        absent = [i for at, i in paths.items() if not at.exists() or at.stat().st_size != size]
        needed = f"{len(absent):,} photos' tokens, {len(absent) * size / 1e9:.2f} GB,"
        if shutil.disk_usage(self.folder).free < len(absent) * size:
            raise OSError(f"{needed} don't fit in {self.folder}. {WAY_OUT}")
        if absent:
            say(f"Caching {needed} in {self.folder}")
        return absent

    def store(self, index: int, tokens: Tensor) -> None:
        write(self.folder / self.hashes[index], tokens)


def write(path: Path, tokens: Tensor) -> None:
    with atomic(path, WAY_OUT) as file:
        file.write(tokens.cpu().numpy().tobytes())


def folder_for(root: str, code: Any, recipe: Any, weights: Any, probe: Tensor) -> Path:
    """The folder for this code, recipe and weights whose probe is ours, up to rounding."""
    digest = hashlib.sha256(repr([hash_code(photo_files, shapes, *code), recipe]).encode())
    for tensor in weights:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    numbers, ours = count(1), probe.cpu().numpy().ravel()
    while True:
        path = user_path(root) / f"{digest.hexdigest()[:24]}-{next(numbers)}" / "probe"
        if not path.exists():
            write(path, probe)
        theirs = np.fromfile(path, np.float32)
        if theirs.size == ours.size and np.allclose(theirs, ours, 1e-4, 1e-4, equal_nan=True):
            return path.parent
