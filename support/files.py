"""Writing files so that no kill, full disk or second process can leave half of one."""

import csv
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4


def user_path(text: str) -> Path:
    """A shell leaves ~ as it is in quotes, after `--flag=`, and always on Windows."""
    return Path(os.path.expanduser(text))


def rename(old: Path, new: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has either one open."""
    for seconds in (0.1, 0.5, 1, 2, 4, 8):
        with suppress(PermissionError):
            return os.replace(old, new)
        time.sleep(seconds)
    os.replace(old, new)


@contextmanager
def atomic(path: Path, advice: str = "Fix that, and try again.") -> Iterator[BinaryIO]:
    """Write a draft beside `path`, and give it that name only once it is whole."""
    draft = path.with_name(f"{path.name}.{uuid4().hex[:8]}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "w+b") as file:
            yield file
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


def write_csv(path: Path, rows: Iterable[Sequence[Any]], newline: str = "\r\n") -> None:
    """One row at a time. An apostrophe keeps a spreadsheet from running a name as a formula."""

    def cell(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return "'" + value if risky else value

    with atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        csv.writer(text, lineterminator=newline).writerows(map(cell, row) for row in rows)
        text.detach()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. The system holds the lock, so it ends with a kill."""
    with open(folder / ".lock", "ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OSError(
                f"another run is using {folder}. Wait, or choose another --out."
            ) from None
        except OSError:  # Some clusters' file systems have no locks.
            pass
        yield
