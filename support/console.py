"""Printing results to standard output, and messages and progress bars to standard error."""

import errno
import os
import sys
from typing import Any, TextIO

from tqdm import tqdm


def say(message: str) -> None:
    """Messages go to standard error, above any progress bar. Standard output is for results."""
    show(message, stream=sys.stderr)


def show(result: str, end: str = "\n", stream: TextIO | None = None) -> bool:
    """Print a result, escaping any character that the terminal can't encode.

    If the output is piped to a program that has exited, such as `head`, this returns False and
    discards all later output, so that the work itself can still finish.
    """
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        tqdm.write(result.encode(encoding, "backslashreplace").decode(encoding), stream, end)
        stream.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives EINVAL for that.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def some(names: list[str], most: int = 5) -> str:
    """The first few names, as text."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def note(message: str) -> None:
    say(f"note: {message}")


def progress(items: Any, title: str, total: int | None = None) -> Any:
    """A bar that shows only on a terminal, and leaves no trace."""
    return tqdm(items, title, total, leave=False, disable=None)
