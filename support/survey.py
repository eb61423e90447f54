"""One pass over some photos before any work: a hash of each, and the names of the unreadable.

Names can lie: a photo may be copied, renamed or replaced. So the split, resuming, evaluate.py, the
grids and the cache all know a photo by the hash of its contents.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

import data
from support.console import progress, say


def survey(*splits: data.Split, decode: bool = False, memo: Path | None = None) -> dict[str, str]:
    """Each image's hash, by its name. With `decode`, every file must also be a whole picture.
    `memo` is a file of the hashes that have been found so before, which need no decoding again."""
    known = set(memo.read_text().split()) if memo and memo.exists() else set()
    hashes, problems, readable = {}, [], []
    images = [pair for split in splits for pair in zip(split.names, split.sources, strict=True)]
    for name, source in progress(images, "checking photos"):
        try:
            is_file = isinstance(source, Path)
            content = source.read_bytes() if is_file else np.array(source).tobytes()
            hashes[name] = digest = hashlib.sha256(content).hexdigest()[:32]
            if decode and is_file and digest not in known:
                data.read_image(source, at_least=1)
                known.add(digest)
                readable.append(digest)
        except (ValueError, OSError) as error:
            problems.append(str(error))
    if memo and readable:
        with suppress(OSError):  # It only saves time.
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
