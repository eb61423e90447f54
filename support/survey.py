"""Knowing photos by their contents: which can be read, are copies, or are versions of one photo.

Names can lie, since a photo may be copied, renamed or replaced.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from support.console import UserError, progress, say, some

ALIKE = 0.95  # Two thumbnails with a larger cosine are versions of one photo.


def thumbnails(
    pictures: Mapping[str, Callable[[], Image.Image]], memo: Path | None
) -> dict[str, str]:
    """Each photo at 8 × 8 pixels, in hexadecimal and by its hash. Every unreadable one is named.
    The `memo` file only saves decoding a photo again, whatever has happened to it."""
    known: dict[str, str] = {}
    if memo and memo.is_file():
        known.update(re.findall(r"([0-9a-f]{32}) ([0-9a-f]{384})\n", memo.read_text("latin-1")))
    problems, lines = [], []
    for each, picture in progress(pictures.items(), "checking photos"):
        try:
            if each not in known:
                known[each] = picture().resize((8, 8), Image.Resampling.BOX).tobytes().hex()
                lines.append(f"{each} {known[each]}\n")
        except (UserError, OSError) as error:
            problems.append(str(error))
    if memo and lines:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with open(memo, "a") as file:
                file.writelines(lines)
    if len(problems) > 1:
        say("\n".join(problems))
        raise UserError(f"{len(problems):,} photos can't be read. They are listed above.")
    if problems:
        raise UserError(problems[0])
    return known


def versions(hashes: list[str], thumbnails: dict[str, str]) -> list[list[str]]:
    """One class's photos in groups, each a photo with its resized, mirrored or retouched versions.

    Scans from a fixed camera all look alike at this size, so a large group that swallows over
    half of its class, or any that swallows all of it, is taken for distinct photos.
    """
    if not thumbnails:
        return [[each] for each in hashes]
    small = np.frombuffer(bytes.fromhex("".join(map(thumbnails.__getitem__, hashes))), np.uint8)
    small = small.reshape(-1, 64, 3).astype(np.float32)
    unit = (small - small.mean(1, keepdims=True)).reshape(-1, 192)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True).clip(1e-6)
    mirrored = unit.reshape(-1, 8, 8, 3)[:, :, ::-1].reshape(-1, 192)
    number = np.arange(len(unit))  # of each photo's group
    for first in range(0, len(unit), 500):  # All pairs at once would fill the memory.
        rows = unit[first : first + 500]
        for alike in np.maximum(rows @ unit.T, rows @ mirrored.T) > ALIKE:
            if len(met := number[alike]) and met.min() < met.max():
                number[np.isin(number, met)] = met.min()
    sizes, groups = np.bincount(number)[number], defaultdict(list)
    swallowed = (sizes > max(8, len(hashes) / 2)) | (sizes == len(hashes))
    for each, group, alone in zip(hashes, number.tolist(), swallowed, strict=True):
        groups[each if alone else group].append(each)
    return list(groups.values())


def in_two_classes(names: list[str], labels: list[int], hashes: list[str]) -> set[str]:
    """Name the photos that are in more than one class, and return their hashes."""
    places: dict[str, dict[int, str]] = defaultdict(dict)
    for name, label, each in zip(names, labels, hashes, strict=True):
        places[each].setdefault(label, name)
    twice = {key: " = ".join(found.values()) for key, found in places.items() if len(found) > 1}
    if twice:
        listed = some(list(twice.values()), 10)
        say(f"Leaving out {len(twice):,} photos that are in more than one class: {listed}")
    return set(twice)
