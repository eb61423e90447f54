"""What the commands say: notes, errors, and lines to paste into a shell."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import torch
from tqdm import tqdm

# Each device has its own words for it, and only CUDA has an exception of its own.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
NO_SHARED_MEMORY = ("out of shared memory", "allocate shared memory", "</torch_")


class UserError(ValueError):
    """A fault in what the user gave. Any other ValueError is a bug, and keeps its traceback."""


def say(message: str) -> None:
    """Messages go to standard error, above any progress bar. Standard output is for results."""
    show(message, stream=sys.stderr)


def show(result: str, end: str = "\n", stream: TextIO | None = None) -> bool:
    """A result, with whatever the terminal can't encode escaped. If its reader has gone, as `head`
    does, this returns False and sends all further output nowhere, so that no work is lost."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        tqdm.write(result.encode(encoding, "backslashreplace").decode(encoding), stream, end)
        stream.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # The second is Windows' word for it.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def some(names: list[str], most: int = 5) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def note(message: str) -> None:
    say(f"note: {message}")


def progress(items: Any, title: str, total: int | None = None) -> Any:
    """A bar that shows only on a terminal, and leaves no trace."""
    return tqdm(items, title, total, leave=False, disable=None)


@contextmanager
def plain_errors(*ours: type[Exception], smaller: str = "--micro-batch") -> Iterator[None]:
    """Wraps each command's `main`, so that a user's mistake or Ctrl-C shows no traceback."""
    ours += (UserError, OSError)
    try:
        yield
    except ours as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        if any(words in f"{error} {error.__cause__}" for words in NO_SHARED_MEMORY):
            sys.exit(
                "error: the loader's workers ran out of shared memory. In Docker, raise it with "
                "--shm-size 8g. Or give --workers 0."
            )
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not known and not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        sys.exit(
            f"error: the device ran out of memory. Lower {smaller}. If that doesn't help, the "
            "model is too large: a wide readout's head grows with the number of classes."
        )
    except KeyboardInterrupt as stop:  # It may say how to go on.
        say(f"\nStopped. {stop}".rstrip())
        sys.exit(130)


def flags(values: dict[str, Any]) -> list[str]:
    """The flags that set these values."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            text = "null" if value is None else str(value)
            words += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return words


def command(script: str, *arguments: str) -> str:
    """A line to paste into a shell, which runs `train` or `evaluate` as this program was run."""
    running = Path(sys.argv[0])
    if running.name.startswith("svdvit-"):
        start = [str(running.with_name(f"svdvit-{script}"))]
    else:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        path = Path(__file__).resolve().parent.with_name(f"{script}.py")
        start = [python, path.name if path.parent == Path.cwd() else str(path)]
    words = [*start, *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
