"""What the commands say: notes, errors, and lines to paste into a shell."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

# Each device has its own words for it, and only CUDA has an exception of its own.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


class Explained(KeyboardInterrupt):
    """Ctrl-C, once the user has been told how to go on."""


def say(message: str) -> None:
    """Messages go to standard error, above any progress bar. Standard output is for results."""
    tqdm.write(message, file=sys.stderr)


def show(result: str) -> None:
    """A result. A name that the terminal can't encode is escaped, as on standard error."""
    encoding = sys.stdout.encoding or "utf-8"
    tqdm.write(result.encode(encoding, "backslashreplace").decode(encoding))


def note(message: str) -> None:
    say(f"note: {message}")


def progress(items: Any, title: str, total: int | None = None, **options: Any) -> Any:
    """A bar that shows only on a terminal, and leaves no trace."""
    return tqdm(items, title, total, leave=False, disable=None, **options)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps each command's `main`, so that a user's mistake or Ctrl-C shows no traceback."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (RuntimeError, MemoryError) as error:
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not known and not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        sys.exit(
            "error: the device ran out of memory. Lower --micro-batch, which leaves the batch size "
            "as it is. A training run goes on with --resume."
        )
    except KeyboardInterrupt as stop:
        if not isinstance(stop, Explained):
            say("Stopped.")
        sys.exit(130)


def flags(values: dict[str, Any]) -> list[str]:
    """The flags that set these values."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            text = str(value)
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
