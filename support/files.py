"""Writing files so that a kill or a full disk never leaves half of one."""

import csv
import io
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4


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


def write_csv(path: Path, rows: Iterable[Sequence[Any]], newline: str = "\r\n") -> None:
    """An apostrophe keeps a spreadsheet from running a name as a formula. Excel needs a byte-order
    mark to read UTF-8, but that can trip other programs, so only a file beyond ASCII gets one."""

    def cell(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return "'" + value if risky else value

    with atomic(path) as file:
        table = io.StringIO()
        csv.writer(table, lineterminator=newline).writerows(map(cell, row) for row in rows)
        text = table.getvalue()
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))
