"""Finding the versions of one photo: copies that were resized, mirrored, turned, brightened or
saved again, and neighbouring frames of a video.

A file's name or hash can't tell us that, so we compare small summaries of the pixels, which we call
signatures. No fixed limit on their distance would do, since distinct pictures of a crowded class,
such as handwritten digits, are near each other too. But a photo's versions are not just near: a
wide gap parts them from all the other photos.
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
GAP = 0.22  # A set is one photo if its longest link is below this share of its gap to the rest,
SAME = 0.002  # or below this.
MANY = 10  # It takes this many frames to see that they form a clip.
ALIKE, STILL = 0.1, 0.01  # With the mean left in, a scene's links and a still clip's are shorter.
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
    if scene_of(photos) == "clip":  # A whole class has no other photos to be far from.
        return [0] * len(photos)

    # If one clip fills most of the class, the mean is that clip, and without it only noise is left.
    mean = mean_of(photos)
    typical = (F.normalize(firsts(photos)) @ mean).argsort(descending=True)[: len(photos) // 2]
    if scene_of([photos[i] for i in typical]) == "clip":
        mean = torch.zeros(LENGTH)

    # Single-linkage clustering joins sets of photos, nearest first. So the link that next joins a
    # set is its distance to the rest. Until a set proves to be one photo, it keeps a list of parts.
    parts = {i: [i] for i in range(len(photos))}
    longest, original = [0.0] * len(photos), [*parts]

    def close(member: int, distance_to_rest: float) -> None:
        if longest[member] < max(SAME, GAP * min(distance_to_rest, 1)):
            first = min(parts[member])
            for part in parts[member]:
                original[part] = first
            parts[member] = [first]

    for a, b, distance in links(len(photos), *near_pairs(photos, mean)):
        close(a, distance)
        close(b, distance)
        parts[a] += parts.pop(b)
        longest[a] = distance
    # If several sets are left, no shortlist leads from one to another, so they are far apart. If
    # one is left, it is the whole class. Only a small one may be a photo with a few edits of it.
    for member in parts:
        close(member, 1 if len(parts) > 1 else 0.5 if len(photos) < MANY else 0)
    for i in range(len(photos)):  # Each photo points to an earlier one, which is settled by now.
        original[i] = original[original[i]]
    return original


def scene_of(photos: list[np.ndarray]) -> str | None:
    """Whether some photos all show one scene, as a "clip" or as distinct "scans" of it.

    Scans from a fixed camera each differ in their own way, so none is much nearer than another.
    A clip's frames either hardly differ, or lie along a path, where the next one is far nearer than
    most. Subtracting the mean would remove the scene, so we leave it in. A sample is enough.
    """
    if len(photos) < 2:
        return None
    sample = photos[:: 1 + len(photos) // SHORTLIST]
    pairs, distances = near_pairs(sample, torch.zeros(LENGTH))
    steps = [distance for _, _, distance in links(len(sample), pairs, distances)]
    if max(steps) > ALIKE:
        return None
    # Simple drawings vary in few ways, and so come near to forming a path. But their steps are
    # longer than a wandering camera's, and a larger share of the usual distance than a pan's.
    usual, step = distances.median().item(), np.quantile(steps, 0.75)
    is_path = step < usual / 12 or step < min(0.013, GAP * usual)
    return "clip" if usual < STILL or is_path else "scans"


def links(count: int, pairs: Tensor, distances: Tensor) -> Iterator[tuple[int, int, float]]:
    """The shortest links that join the photos, in order: Kruskal's minimum spanning tree. Each
    comes with the numbers of the two sets that it joins. The first then stands for both."""
    leader, order = list(range(count)), distances.argsort(stable=True)
    order = order[(pairs[0] < pairs[1])[order]]

    def set_of(i: int) -> int:
        while leader[i] != i:
            leader[i] = leader[leader[i]]  # This shortens the next search.
            i = leader[i]
        return i

    for i, j, distance in zip(*pairs[:, order].tolist(), distances[order].tolist(), strict=True):
        a, b = sorted((set_of(i), set_of(j)))
        if a != b:
            leader[b] = a
            yield a, b, distance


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
