"""Keeping files sound: whole after a kill, safe from a second process, and known by their hash."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import filelock
import numpy as np

from support.console import note, say


def user_path(text: str | Path) -> Path:
    """Expand ~, which a shell leaves alone in quotes, after `--flag=`, and on Windows."""
    return Path(os.path.expanduser(text))


def rename(old: Path, new: Path) -> None:
    """Rename, with retries: Windows refuses while a virus scanner has either file open."""
    for seconds in (0.1, 0.5, 1, 2, 4, 8):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(seconds)
    os.replace(old, new)


@contextmanager
def atomic(
    path: Path, advice: str = "Fix that, and try again.", flush: bool = True
) -> Iterator[BinaryIO]:
    """Write a draft beside `path`, and give it that name only once it is whole. With `flush`, we
    wait until it is on the disk, so that it also survives a power cut."""
    draft = path.with_name(f"{path.name}.{uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "w+b") as file:
            yield file
            if flush:
                file.flush()
                os.fsync(file.fileno())
        rename(draft, path)
    except (OSError, RuntimeError) as error:
        # torch.save hides whatever stopped it, a full disk or Ctrl-C, behind a RuntimeError.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if isinstance(cause, OSError) and cause.errno:
            raise OSError(f"can't write {path} ({cause}). {advice}") from error
        raise
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold the lock in the file `path`. If another process has it, wait or raise an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    if has_locks(path.parent):
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            if not wait:
                raise OSError(
                    f"another run is using {path.parent}. Wait, or choose another --out."
                ) from None
            say(f"Waiting for another process that is writing to {path.parent}")
            lock.acquire()
    else:
        note(f"the file system of {path.parent} has no locks, so start only one process there.")
    try:
        yield
    finally:
        lock.release()


def has_locks(folder: Path) -> bool:
    """Some clusters' file systems have no locks, and filelock can mistake that for a lock that is
    taken. Nobody else can hold the lock on a new temporary file, so trying one tells us."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def hash_file(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def hash_of(source: Any) -> str:
    """The hash of a file's contents, or of values such as pixels, a drawn shape's seed or texts."""
    if isinstance(source, Path):
        return hash_file(source, "sha256")[:32]
    return hashlib.sha256(np.array(source).tobytes()).hexdigest()[:32]
