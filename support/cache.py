"""Arrays on disk that save us from computing them again, with a file for each.

Each file ends in a checksum, so a damaged one counts as missing and is computed again.
"""

import zlib
from pathlib import Path

import numpy as np

from support.files import atomic

WAY_OUT = "Make room for the cache, or use --cache-dir or --no-cache."


def write(path: Path, array: np.ndarray) -> None:
    content = array.tobytes()
    with atomic(path, WAY_OUT, flush=False) as file:
        file.write(content + zlib.crc32(content).to_bytes(4, "little"))


def read(path: Path, dtype: type) -> np.ndarray | None:
    """The file's numbers in one row, or None if it is missing or damaged."""
    if not path.is_file():
        return None
    raw = np.fromfile(path, np.uint8)
    if len(raw) <= 4 or zlib.crc32(raw[:-4].data) != int.from_bytes(raw[-4:].data, "little"):
        return None
    return raw[:-4].view(dtype)


def reread(path: Path, dtype: type, count: int) -> np.ndarray:
    """The numbers of a file that `read` has already checked."""
    return np.fromfile(path, dtype, count)
