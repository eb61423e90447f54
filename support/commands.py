"""Command lines that we print for the user to paste into a shell."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any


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
