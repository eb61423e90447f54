"""Which folder a run gets, and what it may change when it resumes. Settings come as a dict."""

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from support import datasets, weight_files
from svdvit import POOLINGS

# These say where and how fast a run goes, not what it learns, so they may change on resuming.
PORTABLE = {"data_dir", "cache", "cache_dir", "micro_batch", "device", "workers", "compile"}
PORTABLE |= {"out", "save_every", "eval_every", "resume"}
NOT_PATHS = {"dataset": datasets.NAMES, "weights": ("none", *weight_files.NAMED)}


def numbered(s: dict[str, Any]) -> tuple[str, int]:
    """The name of such runs under runs/, less its number, and the last number taken."""
    layer = f"-{s['layer']}" if s["variant"] in POOLINGS else ""
    stem = f"{Path(s['dataset']).resolve().name}-{s['variant']}{layer}-run"
    endings = (path.name.removeprefix(stem) for path in Path("runs").glob(glob.escape(stem) + "*"))
    return stem, max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def begun(s: dict[str, Any]) -> Path | None:
    """The folder of the run that these settings would resume, if there is one."""
    out = Path(s["out"]).expanduser() if s["out"] else Path("runs", "{}{}".format(*numbered(s)))
    whole = (out / "ckpt.pt").exists() and (out / "config.yaml").exists()
    return out if s["resume"] and whole else None


def claim(s: dict[str, Any]) -> Path:
    """`--out`, or else the next free number under runs/; when resuming, the last one taken."""
    if s["out"] is not None:
        out = Path(s["out"]).expanduser()
        out.mkdir(parents=True, exist_ok=True)
        return out
    stem, number = numbered(s)
    if s["resume"] and number:
        return Path("runs", f"{stem}{number}")
    while True:
        number += 1
        with suppress(FileExistsError):  # Another run may be starting at this very moment.
            (out := Path("runs", f"{stem}{number}")).mkdir(parents=True)
            return out


def record(s: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are saved, with paths that work from any folder."""
    saved = {name: value for name, value in s.items() if name not in ("out", "resume")}
    for name in ("dataset", "data_dir", "weights", "cache_dir"):
        if saved[name] not in NOT_PATHS.get(name, ()):
            saved[name] = os.path.abspath(os.path.expanduser(saved[name]))
    return saved


def changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    """How one record would compute something other than another did; empty if it wouldn't."""
    found = []
    for name, value in now.items():
        moved = os.path.isabs(str(value)) and os.path.isabs(str(before[name]))
        if name not in PORTABLE and value != before[name] and not moved:
            found.append(f"{name} was {before[name]} and is now {value}")
    return ", ".join(found)
