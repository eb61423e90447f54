"""A run's folder: its name, its lock, and the files in it. docs/checkpoints.md describes them."""

import glob
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from tqdm import tqdm

from data import Split
from support import datasets, flags, predictions, scores, weight_files
from support.console import note, say, show
from support.errors import InputError
from support.files import atomic, hash_of, locked, user_path
from support.flags import Values
from support.scores import Scores
from svdvit import CHECKPOINT_VERSION, POOLINGS, Checkpoint, SVDViT, load_checkpoint
from weights_convert import Weights
from workflow import defaults
from workflow.settings import PORTABLE, Settings

NOT_PATHS = {"dataset": datasets.NAMES, "weights": ("none", *weight_files.NAMED)}
FILES = ("ckpt.pt", "predictions.csv", "config.yaml", "photos.json", "origin.json", "metrics.jsonl")
RESUME = "Fix that, then add --resume."


@dataclass(frozen=True)
class Start:
    """What a run starts from."""

    given: Values  # the settings that the user named
    command: Values  # those of the command that first began the run, as `command_of` gives them
    weights: Weights
    saved: Checkpoint | None = None  # A resumed run has these two, and needs no other weights.
    model: SVDViT | None = None


@dataclass
class Journal:
    """What a run records as it goes."""

    s: Settings
    folder: Path
    checkpoint: Checkpoint  # `save` adds the history, the model and the optimizer.
    history: list[dict[str, Any]]  # the loss and the scores of each epoch
    last_save: float = field(default_factory=time.monotonic)
    save_took: float = 0.0  # seconds
    seconds: list[float] = field(default_factory=list)  # of each epoch, with scoring and saving

    def stop_if_diverging(self, losses: Tensor, steps_per_epoch: int) -> None:
        """Stop a run that skips many batches. `losses` has this epoch's, with NaN for a skip.
        In float16 the loss scale takes about ten skips to settle, and then one in 2,000 steps."""
        new, before = int(losses.isnan().sum()), sum(epoch["skipped"] for epoch in self.history)
        steps = len(self.history) * steps_per_epoch + len(losses)
        if new and new + before > min(20 + steps / 1000, self.s.epochs * steps_per_epoch / 2):
            raise InputError(
                f"{new + before:,} of {steps:,} batches had a gradient that is not finite. Start a "
                "new run, in another --out, with a lower --lr or with --precision float32."
            )

    def add_epoch(self, losses: Tensor, result: Scores | None) -> None:
        good = losses[~losses.isnan()].double()
        loss, skipped = good.mean().item() if len(good) else None, len(losses) - len(good)
        epoch = {"epoch": len(self.history) + 1, "loss": loss, "skipped": skipped}
        self.history.append(epoch | (result or {}))

    def save_is_due(self) -> bool:
        """Writing 1 GB can take as long as an epoch, so we save in a twentieth of the time."""
        if self.s.save_every:
            return len(self.history) % self.s.save_every == 0
        return time.monotonic() - self.last_save >= 20 * self.save_took

    def save(self, model: SVDViT, optimizer: dict[str, Any] | None) -> None:
        """A checkpoint holds the weights and, until the run has finished, the optimizer's state."""
        content = self.checkpoint | {"config": asdict(model.config), "history": self.history}
        content["model"], began = model.state_dict(), time.monotonic()
        with atomic(self.folder / "ckpt.pt", RESUME) as file:
            torch.save(content | ({"optimizer": optimizer} if optimizer else {}), file)
        self.last_save, self.save_took = time.monotonic(), time.monotonic() - began

    def report_epoch(self, images_a_second: float, seconds: float) -> None:
        self.write_metrics()
        self.seconds.append(seconds)
        last = self.history[-1]
        parts = ["loss none" if last["loss"] is None else f"loss {last['loss']:.4f}"]
        if "top1" in last:
            parts.append(f"{last['split']} top-1 {last['top1']:.2f}%")
        if "worst_group" in last:
            parts.append(f"worst group {last['worst_group']['top1']:.2f}%")
        if last["skipped"]:
            parts.append(f"{last['skipped']} batches skipped as not finite")
        left = sum(self.seconds) / len(self.seconds) * (self.s.epochs - last["epoch"])
        pace = f"{images_a_second:,.2f} images/s, {tqdm.format_interval(left)} left"
        say(f"epoch {last['epoch']}/{self.s.epochs}: {', '.join(parts)} ({pace})")

    def write_metrics(self) -> None:
        write(self.folder / "metrics.jsonl", "".join(json.dumps(e) + "\n" for e in self.history))

    def finish(self, logits: Tensor, scored: Split, result: Scores) -> None:
        """The predictions come last, and so mark a finished run."""
        self.history[-1] |= result  # A finished run may be scored again on another device.
        self.write_metrics()
        path, truth = self.folder / "predictions.csv", (scored.labels, scored.classes)
        predictions.write_predictions(path, logits, scored.names, *truth, top=1)
        say(scores.mistakes(logits, *truth))
        if scores.is_guessing(result, len(set(scored.labels))):
            say(
                "The model has learned nothing: it does no better than guessing. Too high an --lr "
                "does that, and so do too low a one and too few --epochs."
            )


@contextmanager
def claim(s: Settings, start: Start) -> Iterator[Path]:
    """Lock the run's folder, and say how to go on if we are stopped."""
    model = f"{s.variant}-{s.layer}" if s.variant in POOLINGS else s.variant
    folder = user_path(s.out) if s.out else new_folder(s.dataset, model)
    with locked(folder / ".lock"):
        for draft in folder.glob("ckpt.pt*.part"):  # A killed run may have left one.
            draft.unlink()
        if not start.saved:  # Its command and settings go in first, so that it can start again.
            if found := [name for name in FILES if (folder / name).exists()]:
                refuse_to_overwrite(folder, found, s.resume)
            write(folder / "origin.json", json.dumps({"command": start.command}))
            undecided = defaults.LEFT_TO_AUTO - start.command.keys()
            write_settings(folder, s, leave_out=undecided if s.variant == "auto" else set())
        try:
            yield folder
        except KeyboardInterrupt:
            if not (folder / "ckpt.pt").exists():
                raise KeyboardInterrupt("No epoch is saved yet, so run the same command.") from None
            again = flags.command("train", *flags.as_flags({"out": folder, "resume": True}))
            raise KeyboardInterrupt(f"To go on from the last saved epoch, run:\n{again}") from None


def open_journal(
    folder: Path, s: Settings, start: Start, photo_record: Checkpoint, precision: str
) -> Journal:
    """Begin the record, or take it up again, and write the parts that people and grids read."""
    checkpoint = start.saved
    if checkpoint is None:
        command, earlier = start.command, start.weights.earlier_run
        named = {*command, *(defaults.inherited(command, earlier, s.variant) if earlier else ())}
        origin = {"code": code_hash(), "weights": start.weights.digest, "command": command}
        # A later run that starts from this one works these out again, and inherits the others.
        chosen = sorted(defaults.SUITED - named)
        checkpoint = {"origin": origin, "chosen": chosen, "temperature": 1.0}
    checkpoint |= photo_record
    checkpoint |= {"format": "svdvit", "version": CHECKPOINT_VERSION, "precision": precision}
    checkpoint["settings"] = portable(asdict(s))
    write_settings(folder, s, leave_out=set())
    write(folder / "photos.json", json.dumps(checkpoint["hashes"], indent=0))
    write(folder / "origin.json", json.dumps(checkpoint["origin"]))
    return Journal(s, folder, checkpoint, checkpoint.pop("history", []))


def new_folder(dataset: str, model: str) -> Path:
    """A folder with the next free number under runs/."""
    stem = f"{user_path(dataset).resolve().name}-{model}-run"
    endings = (path.name.removeprefix(stem) for path in Path("runs").glob(glob.escape(stem) + "*"))
    number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):  # Another run may be starting at this very moment.
            (folder := Path("runs", f"{stem}{number}")).mkdir(parents=True)
            return folder


def refuse_to_overwrite(folder: Path, found: list[str], resume: bool) -> None:
    """A new run may replace only one that stopped before its first checkpoint."""
    if "ckpt.pt" in found:
        raise FileExistsError(f"{folder} holds a run. Add --resume, or choose another --out.")
    # A config.yaml that stands alone may be the user's own copy, unless they ask to resume it.
    ours = settings_in(folder) and (resume or "photos.json" in found)
    if "predictions.csv" in found or not (ours or "command" in origin_in(folder)):
        raise FileExistsError(f"{folder / found[0]} would be overwritten. Choose another --out.")


def portable(values: Values) -> Values:
    """Settings as we save them, with paths that work from any folder."""
    stored = {n: value for n, value in values.items() if n not in ("out", "resume", "config")}
    for name in stored.keys() & {"dataset", "data_dir", "weights", "cache_dir"}:
        if stored[name] not in NOT_PATHS.get(name, ()):
            stored[name] = os.path.abspath(user_path(stored[name]))
    return stored


def relocated(stored: Values) -> Values:
    """A stored run's settings. If its project has moved, data/ and cache/ have moved with it."""
    gone = [name for name in ("data_dir", "cache_dir") if not os.path.isdir(stored[name])]
    return stored | portable({name: defaults.PAPER[name] for name in gone})


def load_model(path: str | Path) -> tuple[SVDViT, Checkpoint]:
    """`load_checkpoint` for a command, which says why a model is missing or unfinished."""
    model, checkpoint = load_checkpoint(weight_files.checked(user_path(path)))
    done, planned = len(checkpoint["history"]), checkpoint["settings"]["epochs"]
    if done < planned:
        note(f"{path} is not a finished model: its run has done {done} of its {planned} epochs.")
    return model, checkpoint


def command_of(given: Values) -> Values:
    """The part of a command that decides what its run learns."""
    command = {name: value for name, value in portable(given).items() if name not in PORTABLE}
    return command | ({"config": True} if "config" in given else {})  # It changes the defaults.


def code_hash() -> str:
    """A hash of all the code that a run can use, by which a grid notices older runs."""
    scripts = ["rsvd", "svdvit", "weights_convert", "data", "evaluate", "train"]
    patterns = [f"{name}.py" for name in scripts] + ["support/*.py", "workflow/*.py", "own_*/*.py"]
    paths = sorted(path for pattern in patterns for path in flags.HOME.glob(pattern))
    return hash_of([path.read_text("utf-8") for path in paths])


def settings_in(folder: Path) -> Values:
    """The settings in a run's config.yaml, or none if we didn't write that file."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        settings = dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
        # We always write these, and a recipe of the user's would not name them all.
        if settings.keys() >= {"dataset", "variant", "weights", "split_seed", "cache_dir", "heads"}:
            return settings
    return {}


def origin_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((folder / "origin.json").read_bytes()))
    return {}


def write_settings(folder: Path, s: Settings, leave_out: set[str]) -> None:
    values = {name: value for name, value in portable(asdict(s)).items() if name not in leave_out}
    write(folder / "config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def write(path: Path, text: str) -> None:
    with atomic(path, RESUME) as file:
        file.write(text.encode())


def report(result: Scores) -> None:
    """Print a run's result, and the command that gives it again."""
    # A folder whose name starts with a dash would be taken for a flag.
    path = os.path.join("." if result["out"].startswith("-") else "", result["out"], "ckpt.pt")
    again = flags.command("evaluate", path, *["--split", "val"] * (result["split"] == "val"))
    show(f"{scores.describe(result)}\nTo evaluate it again:\n{again}")
