"""Finding the versions of one photo: copies that were resized, mirrored, turned, brightened or
saved again, and neighbouring frames of a video.

A file's name or hash can't tell us that, so we compare small summaries of the pixels, which we call
signatures. No fixed limit on their distance would do, since distinct pictures of a crowded class,
such as handwritten digits, are near each other too. But a true version is not just near: it is far
nearer than the photo's other neighbours.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SIDE = 16  # A signature describes a thumbnail of this many pixels a side.
LENGTH = 192  # the numbers in a signature
TURNS, ZOOMS = (0, -6, 6, -12, 12), (1, 0.9, 0.8)  # in degrees, and as shares of the photo's sides
VIEWS = 2 * len(TURNS) * len(ZOOMS)
NEIGHBOUR = 30  # A photo's "reach" is its distance to this nearest neighbour, and at most 1.
NEARER = 0.12  # Two photos are versions if their distance is below this share of both reaches,
SAME = 0.002  # or below this, or below what a sensor's noise explains.
# To save time in a large class, we try every view only on a shortlist of each photo's neighbours.
# Six rough views choose those: the photo as it is and turned by ±12°, each also mirrored.
SHORTLIST, ROUGH = 100, [0, 3, 4, 15, 18, 19]
AT_ONCE = 250  # We compare this many photos with all others at a time, to save memory.

# A random projection keeps cosines nearly as they were, with a quarter of the numbers. Checkpoints
# store signatures, so its signs must never change: they come from a hash, not from a generator.
_BYTES = hashlib.shake_256(b"svdvit").digest(3 * SIDE**2 * LENGTH // 8)
_SIGNS = np.unpackbits(np.frombuffer(_BYTES, np.uint8)).reshape(-1, LENGTH) * 2.0 - 1


def signatures(photo: Image.Image) -> np.ndarray:
    """A signature for each view, (VIEWS, LENGTH). The first is of the photo as it is, and the
    second half are mirrored. We use the central three quarters, where turning leaves no gaps."""
    photo = photo.copy()
    photo.thumbnail((64, 64))
    smooth, (width, height) = Image.Resampling.BILINEAR, photo.size
    turned, thumbnails = [photo.rotate(degrees, smooth) for degrees in TURNS], []
    for edge in (1 / 2 - zoom * 3 / 8 for zoom in ZOOMS):
        box = (edge * width, edge * height, (1 - edge) * width, (1 - edge) * height)
        thumbnails += [each.resize((SIDE, SIDE), smooth, box).tobytes() for each in turned]
    views = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, SIDE, SIDE, 3)
    views = np.concatenate([views, views[:, :, ::-1]]).astype(np.float64)
    views -= views.mean(axis=(1, 2), keepdims=True)  # Overall brightness then makes no difference.
    return (views.reshape(VIEWS, -1) @ _SIGNS / SIDE).astype(np.float16)


def originals(photos: list[np.ndarray]) -> list[int]:
    """Given the signatures of one class's photos, the index of each photo's first version.

    A photo may come with its first signature alone. A version of a version counts too, so a
    video's first and last frames are joined if the frames between them are there.
    """
    mean = mean_of(photos)
    pairs, distances = near_pairs(photos, mean)
    if len(photos) > NEIGHBOUR:
        each = distances.split(pairs[0].bincount().tolist())
        reach = torch.stack([its.kthvalue(NEIGHBOUR).values for its in each]).clamp_max(1)
        limits = torch.maximum(NEARER * reach, noise_floor(photos, mean))
        linked = distances < limits[pairs].amin(dim=0)
    else:
        # A small class has a reach of 1. But it may be one short clip, whose middle frames are too
        # near the mean to be compared. So we also try it with the mean left in.
        uncentred = near_pairs(photos, torch.zeros(LENGTH))[1]
        linked = (distances < NEARER) | (uncentred < NEARER * uncentred.median())
    ours, theirs = pairs[:, linked]

    # Each photo takes the lowest number among its versions, until no number changes.
    numbers, before = torch.arange(len(photos)), torch.empty(0)
    while not numbers.equal(before):
        before = numbers
        numbers = numbers.scatter_reduce(0, ours, numbers[theirs], "amin")
        numbers = numbers[numbers]  # This shortens a long chain.
    return numbers.tolist()


def noise_floor(photos: list[np.ndarray], mean: Tensor) -> Tensor:
    """For each photo, the distance at which another differs from it by only 3 grey levels in 255.

    In a long still clip, all of a frame's neighbours are other frames, so its reach says nothing.
    They differ by the sensor's noise, which weighs more in a dull scene. The cap keeps faint but
    distinct pictures apart, such as scans of one form.
    """
    contrast = (firsts(photos) - mean).norm(dim=1) / (3 * LENGTH) ** 0.5  # grey levels
    return ((3 / contrast) ** 2 / 2).clamp(SAME, 0.01)  # For a small angle θ, 1 - cos θ ≈ θ² / 2.


def near_pairs(photos: list[np.ndarray], mean: Tensor) -> tuple[Tensor, Tensor]:
    """Pairs of neighbours (2, pairs), in both orders and sorted, and the distance of each: 1 minus
    the best cosine between any view of one photo and the first signature of the other."""
    first, count = F.normalize(firsts(photos) - mean), len(photos)
    keys, cosines = [], []  # The key of the pair (i, j) is i × count + j.
    for start, views in in_batches(photos, mean):
        rough = (views[:, ROUGH] @ first.T).amax(dim=1)
        rough.diagonal(start).fill_(-2)  # A photo is no neighbour of its own.
        theirs = rough.topk(min(SHORTLIST, count - 1), sorted=False).indices
        ours = torch.arange(start, start + len(views))[:, None]
        keys += [(ours * count + theirs).flatten(), (theirs * count + ours).flatten()]
        cosines += 2 * [(views @ first[theirs].mT).amax(dim=1).flatten()]
    unique, places = torch.cat(keys).unique(return_inverse=True)
    best = torch.full((len(unique),), -1.0).scatter_reduce(0, places, torch.cat(cosines), "amax")
    return torch.stack([unique // count, unique % count]), 1 - best


def copies(photos: list[np.ndarray], others: list[np.ndarray]) -> list[bool]:
    """Between classes, likeness means less. So we ask only whether each photo, as it is or
    mirrored, is all but identical to one of the others. Blank photos say nothing."""
    mean, found = mean_of(others), list[bool]()
    first = F.normalize(firsts(others) - mean)
    for _, views in in_batches(photos, mean):
        found += ((views[:, :: VIEWS // 2] @ first.T).amax(dim=(1, 2)) > 1 - SAME).tolist()
    return [is_copy and bool(rows.any()) for is_copy, rows in zip(found, photos, strict=True)]


def firsts(photos: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.array([rows[0] for rows in photos], np.float32))


def mean_of(photos: list[np.ndarray]) -> Tensor:
    """Scans from a fixed camera all look alike, and so do objects on white. So we compare how
    photos differ from their mean. That counts one blank photo too: otherwise, in a class of only
    the versions of one photo, subtracting it would leave nothing to compare."""
    return firsts(photos).sum(dim=0) / (len(photos) + 1)


def in_batches(photos: list[np.ndarray], mean: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The index of a batch's first photo, and its views as unit vectors: (batch, VIEWS, LENGTH)."""
    for start in range(0, len(photos), AT_ONCE):
        views = [np.broadcast_to(rows, (VIEWS, LENGTH)) for rows in photos[start : start + AT_ONCE]]
        yield start, F.normalize(torch.from_numpy(np.array(views)).float() - mean, dim=2)
