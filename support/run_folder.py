"""A run's folder: its name, its lock, its records, and what may change when it resumes."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml
from tqdm import tqdm

from support import console, datasets, photo_files, seen, shapes, survey, weight_files
from support.console import UserError
from support.files import atomic, hash_code, user_path

# These say where and how fast a run goes, not what it learns, so they may change on resuming.
PORTABLE = {"data_dir", "cache", "cache_dir", "micro_batch", "device", "workers", "compile"}
PORTABLE |= {"out", "save_every", "eval_every", "resume"}
NOT_PATHS = {"dataset": datasets.NAMES, "weights": ("none", *weight_files.NAMED)}
FILES = ("ckpt.pt", "predictions.csv", "config.yaml", "photos.json", "origin.json", "metrics.jsonl")
RESUME = "Fix that, then add --resume."
AS_IT_WAS = "Start a new run, or go on with the old one by giving only --out RUN --resume."


def record(s: dict[str, Any]) -> dict[str, Any]:
    """Settings as they are saved, with paths that work from any folder."""
    saved = {name: value for name, value in s.items() if name not in ("out", "resume", "config")}
    for name in saved.keys() & {"dataset", "data_dir", "weights", "cache_dir"}:
        if saved[name] not in NOT_PATHS.get(name, ()):
            saved[name] = os.path.abspath(user_path(saved[name]))
    return saved


def origin(weights: str, *scripts: Any) -> dict[str, str | None]:
    code = hash_code(*scripts, photo_files, shapes, survey)
    return {"code": code, "weights": weight_files.digest(weights)}


def settings_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        return dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
    raise UserError(f"{folder} holds no config.yaml that train.py wrote.")


def changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The settings of `now` that would compute something other than `before` did. Photos and
    weights may move: it is their contents that must stay the same."""
    now = record(now)
    moved = {n for n in NOT_PATHS if os.path.isabs(before[n]) and os.path.isabs(now.get(n, ""))}
    changed = sorted(n for n in now.keys() - PORTABLE - moved if now[n] != before[n])
    return ", ".join(f"{n} was {before[n]} and is now {now[n]}" for n in changed)


def runs_on(dataset: str, weights: str | None) -> Iterator[Path]:
    """The folders under runs/ with a checkpoint of these photos and weights, the newest first."""
    pattern = glob.escape(user_path(dataset).resolve().name) + "-*-run*/ckpt.pt"
    ours = record({"dataset": dataset, "weights": weights or "none"})
    for path in sorted(Path("runs").glob(pattern), key=lambda path: -path.stat().st_mtime_ns):
        theirs = settings_in(path.parent)
        names = ours.keys() if weights else ["dataset"]
        # What has gone from its place may have moved to ours. Its contents will tell.
        if all(theirs[name] == ours[name] or not os.path.exists(theirs[name]) for name in names):
            yield path.parent


def refuse_other_weights(saved: dict[str, Any], weights: str) -> None:
    old = saved["origin"].get("weights") or weight_files.digest(saved["settings"]["weights"])
    new = weight_files.digest(weights)
    if old and new and old != new:
        raise UserError(
            f"can't resume: {weights} doesn't hold the weights that the run began from. {AS_IT_WAS}"
        )


def refuse_other_photos(saved: dict[str, Any], now: dict[str, Any]) -> None:
    changed = seen.differences(saved["hashes"] or now["hashes"], now["hashes"])
    if changed or saved["fingerprint"] != now["fingerprint"]:
        raise UserError(
            f"the images are not those that the run began with "
            f"({changed or 'their names or labels differ'}). Restore them, or start a new run."
        )


def new_folder(dataset: str, model: str) -> Path:
    """The next free number under runs/."""
    stem = f"{user_path(dataset).resolve().name}-{model}-run"
    endings = (path.name.removeprefix(stem) for path in Path("runs").glob(glob.escape(stem) + "*"))
    number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):  # Another run may be starting at this very moment.
            (out := Path("runs", f"{stem}{number}")).mkdir(parents=True)
            return out


@contextmanager
def claimed(out: Path, resuming: bool) -> Iterator[None]:
    """Keep other processes out of the folder, and say how to go on if we are stopped."""
    out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OSError(f"another run is using {out}. Wait, or choose another --out.") from None
    except (OSError, NotImplementedError):  # Some clusters' file systems have no locks.
        pass
    try:
        if not resuming:
            refuse_to_overwrite(out)
        for draft in out.glob("ckpt.pt*.part"):  # A killed run may have left one.
            draft.unlink()
        yield
    except KeyboardInterrupt:
        if not (out / "ckpt.pt").exists():
            raise KeyboardInterrupt("No epoch is saved yet, so run the same command.") from None
        again = console.command("train", *console.flags({"out": out, "resume": True}))
        raise KeyboardInterrupt(f"To go on from the last saved epoch, run:\n{again}") from None
    finally:
        lock.release()


def refuse_to_overwrite(out: Path) -> None:
    found = [name for name in FILES if (out / name).exists()]
    if "ckpt.pt" in found:
        raise FileExistsError(f"{out} holds a run. Add --resume, or choose another --out.")
    if found and found[:2] != ["config.yaml", "photos.json"]:  # Those mark a start of ours.
        raise FileExistsError(f"{out / found[0]} would be overwritten. Choose another --out.")


def write_records(out: Path, checkpoint: dict[str, Any]) -> None:
    """The parts of a checkpoint that people and grids read, as text."""
    settings = yaml.safe_dump(checkpoint["settings"], sort_keys=False, allow_unicode=True)
    write(out / "config.yaml", settings)
    write(out / "photos.json", json.dumps(checkpoint["hashes"], indent=0))
    write(out / "origin.json", json.dumps(checkpoint["origin"]))
    write_metrics(out, checkpoint["history"])


def write_metrics(out: Path, history: list[dict[str, Any]]) -> None:
    write(out / "metrics.jsonl", "".join(json.dumps(epoch) + "\n" for epoch in history))


def write(path: Path, text: str) -> None:
    with atomic(path, RESUME) as file:
        file.write(text.encode())


def epoch_record(epoch: int, losses: list[float | None]) -> dict[str, Any]:
    """A loss of None is a skipped batch."""
    good = [loss for loss in losses if loss is not None]
    mean = sum(good) / len(good) if good else None
    return {"epoch": epoch, "loss": mean, "skipped": len(losses) - len(good)}


def report_epoch(last: dict[str, Any], epochs: int, seconds: float) -> None:
    """`seconds` is the mean time of an epoch so far."""
    parts = ["loss none" if last["loss"] is None else f"loss {last['loss']:.4f}"]
    if "top1" in last:
        parts.append(f"{last['split']} top-1 {last['top1']:.2f}%")
    if last["skipped"]:
        parts.append(f"{last['skipped']} batches skipped as not finite")
    left = tqdm.format_interval(seconds * (epochs - last["epoch"]))
    console.say(f"epoch {last['epoch']}/{epochs}: {', '.join(parts)} ({left} left)")
