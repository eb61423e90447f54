"""A lock that keeps two processes from writing to the same place."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from support.console import note, say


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
