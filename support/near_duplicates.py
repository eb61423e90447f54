"""Finding the versions of one photo: copies that were resized, mirrored, turned, brightened or
saved again, and neighbouring frames of a video.

A file's name or hash can't tell us that, so we compare small summaries of the pixels, which we call
signatures. This is the project's only test of whether two different files show the same photo.
"""

import hashlib
from collections.abc import Iterator
from itertools import chain

import numpy as np
from PIL import Image

SIDE = 16  # A signature describes a thumbnail of this many pixels a side.
LENGTH = 192  # the numbers in a signature
TURNS = (0, -6, 6, -12, 12)  # in degrees
ALIKE = 0.93  # Two signatures with a larger cosine belong to versions of one photo.
AT_ONCE = 500  # We compare this many signatures with all others at a time, to save memory.
# Some photos' numbers, and for each a row that says which of all the photos it matches.
Matches = Iterator[tuple[np.ndarray, np.ndarray]]

# A random projection keeps cosines nearly as they were, with a quarter of the numbers. Checkpoints
# store signatures, so its signs must never change: they come from a hash, not from a generator.
_BYTES = hashlib.shake_256(b"svdvit").digest(3 * SIDE**2 * LENGTH // 8)
_SIGNS = np.unpackbits(np.frombuffer(_BYTES, np.uint8)).reshape(-1, LENGTH) * 2.0 - 1


def signatures(photo: Image.Image) -> np.ndarray:
    """Ten signatures, (10, LENGTH). The first is of the photo as it is, and the others are of
    the photo turned and mirrored. We use its central three quarters, where turning leaves no gaps.
    """
    photo = photo.copy()
    photo.thumbnail((64, 64))
    box = (photo.width / 8, photo.height / 8, photo.width * 7 / 8, photo.height * 7 / 8)
    smooth = Image.Resampling.BILINEAR
    views = np.array([photo.rotate(t, smooth).resize((SIDE, SIDE), smooth, box) for t in TURNS])
    views = np.concatenate([views, views[:, :, ::-1]]).astype(np.float64)  # (10, SIDE, SIDE, 3)
    views -= views.mean(axis=(1, 2), keepdims=True)  # Overall brightness then makes no difference.
    return (views.reshape(len(views), -1) @ _SIGNS / SIDE).astype(np.float16)


def group_numbers(photos: list[np.ndarray]) -> list[int]:
    """Given the signatures of one class's photos, give the same number to all versions of a photo.

    A photo may come with its first signature alone, as (1, LENGTH). Likeness is passed along, so
    a video's first and last frames are in one group if the frames between them are there.
    """
    numbers = linked(photos)
    # A class may hold scans from two fixed cameras. Each camera's scans then look like versions of
    # one photo, but they fall apart once we subtract their own mean, and true versions don't.
    for number in np.flatnonzero(np.bincount(numbers) > 8):
        members = np.flatnonzero(numbers == number)
        first, mean = first_and_mean(group := [photos[i] for i in members])
        if typical_distance(first, mean) < (1 - ALIKE) * (mean**2).sum():
            parts = linked(group)
            if np.bincount(parts).max() <= len(group) / 4:
                numbers[members] = members[parts]
    return numbers.tolist()


def copies(photos: list[np.ndarray], others: list[np.ndarray]) -> Iterator[tuple[int, int]]:
    """A stricter test for photos of different classes, where likeness means less: the pairs (i, j)
    for which `photos[i]`, as it is or mirrored, is all but identical to `others[j]`."""
    first, mean = first_and_mean(others)
    limit, lengths = 0.05 * typical_distance(first, mean), (first**2).sum(axis=1)
    for start in range(0, len(photos), AT_ONCE):
        views = np.array([rows[:: len(TURNS)] for rows in photos[start : start + AT_ONCE]], "f4")
        views = views.reshape(-1, LENGTH)  # two rows for each photo
        sums = (views**2).sum(axis=1)[:, None] + lengths
        close = sums - 2 * views @ first.T < np.minimum(limit, 0.005 * sums)
        yield from ((start + i // 2, j) for i, j in np.argwhere(close).tolist())


def linked(photos: list[np.ndarray]) -> np.ndarray:
    """For each photo, the lowest index of any photo that a chain of matches leads to."""
    numbers = np.arange(len(photos))
    for owners, alike in chain(alike_apart_from_the_mean(photos), nearly_the_same(photos)):
        alike[np.arange(len(owners)), owners] = False  # Each photo is like itself.
        for row in np.flatnonzero(alike.any(axis=1)):
            met = np.append(numbers[alike[row]], numbers[owners[row]])
            if met.min() < met.max():  # Join their groups into one.
                numbers[np.isin(numbers, met)] = met.min()
    return numbers


def alike_apart_from_the_mean(photos: list[np.ndarray]) -> Matches:
    """The main rule. Scans from a fixed camera all look alike, and so do objects on white. So we
    compare how two photos differ from their class's mean."""
    first, mean = first_and_mean(photos)
    first, every = unit(first - mean), np.concatenate(photos)
    owners = np.arange(len(photos)).repeat([len(rows) for rows in photos])
    for start in range(0, len(every), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        yield owners[part], unit(every[part] - mean) @ first.T > ALIKE


def nearly_the_same(photos: list[np.ndarray]) -> Matches:
    """If a class is a single clip, its middle frames hardly differ from the mean, and the main rule
    misses them. But unlike scans, neighbouring frames are far closer to each other than a typical
    photo of the class is to the mean."""
    first, mean = first_and_mean(photos)
    typical, lengths = typical_distance(first, mean), (first**2).sum(axis=1)
    for start in range(0, len(first), AT_ONCE):
        part = slice(start, start + AT_ONCE)
        sums = lengths[part, None] + lengths
        distances = sums - 2 * first[part] @ first.T  # squared, like the lengths
        # The second bound amounts to a cosine above 0.98.
        yield np.arange(len(first))[part], distances < np.minimum(0.3 * typical, 0.02 * sums)


def first_and_mean(photos: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The mean counts one blank photo too. Otherwise, in a class that holds only the versions of
    one photo, subtracting the mean would leave nothing to compare."""
    first = np.array([rows[0] for rows in photos], np.float32)
    return first, first.sum(axis=0) / (len(photos) + 1)


def typical_distance(first: np.ndarray, mean: np.ndarray) -> float:
    """The median of the photos' squared distances from their mean."""
    return float(np.median(((first - mean) ** 2).sum(axis=1)))


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-6)
