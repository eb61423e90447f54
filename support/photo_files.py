"""Photo files: finding them, decoding them, and knowing each by the hash of its contents.

Names can lie: a photo may be copied, renamed or replaced. So the split, resuming, evaluate.py, the
grids and the cache all go by the hash.
"""

import glob
import hashlib
import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from support.console import note, progress, say
from support.layouts import list_images
from svdvit import as_seen

if TYPE_CHECKING:
    from data import Split

MAX_PIXELS = 80_000_000


def find(arguments: list[str]) -> list[str]:
    """Each file that is named or matches a pattern, and every photo in and below each folder."""
    names: list[str] = []
    for argument in map(os.path.expanduser, arguments):
        if not (paths := [argument] if os.path.exists(argument) else sorted(glob.glob(argument))):
            raise FileNotFoundError(f"there is no photo or folder {argument}.")
        for path in paths:
            if not (found := list_images(Path(path)) if os.path.isdir(path) else [path]):
                note(f"{path} holds no photos.")
            names += map(str, found)
    if not names:
        raise ValueError("there are no photos to classify.")
    return names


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


def hash_of(source: Any) -> str:
    content = source.read_bytes() if isinstance(source, Path) else np.array(source).tobytes()
    return hashlib.sha256(content).hexdigest()[:32]


def survey(*splits: "Split", decode: bool = False, memo: Path | None = None) -> dict[str, str]:
    """Each image's hash, by its name. With `decode`, every file must also be a whole picture.
    `memo` is a file of the hashes that have been found so before, which need no decoding again."""
    known = set()
    with suppress(OSError):  # The memo only saves time, whatever has happened to it.
        known = set(memo.read_text("latin-1").split() if memo else ())
    hashes, problems, readable = {}, [], []
    images = [pair for split in splits for pair in zip(split.names, split.sources, strict=True)]
    for name, source in progress(images, "checking photos"):
        try:
            hashes[name] = digest = hash_of(source)
            if decode and isinstance(source, Path) and digest not in known:
                read_image(source, at_least=1)
                known.add(digest)
                readable.append(digest)
        except (ValueError, OSError) as error:
            problems.append(str(error))
    if memo and readable:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with open(memo, "a") as file:
                file.write("\n".join(["", *readable]))
    if len(problems) > 1:
        say("\n".join(problems))
        raise ValueError(f"{len(problems):,} photos can't be read. They are listed above.")
    if problems:
        raise ValueError(problems[0])
    return hashes


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """What has happened to the photos between two surveys; empty if nothing has."""
    kinds = {
        "changed": [name for name in before if now.get(name, before[name]) != before[name]],
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "; ".join(f"{len(v):,} {kind}, such as {v[0]}" for kind, v in kinds.items() if v)
