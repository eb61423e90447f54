"""A run's folder: its name, its lock, and the files in it. docs/checkpoints.md describes them."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType

import torch
import yaml
from torch import Tensor

from data import Split
from support import commands, datasets, predictions, scores, weight_files
from support.checkpoint_type import Checkpoint
from support.console import say, show
from support.errors import UserError
from support.files import atomic, user_path
from support.locks import locked
from support.scores import Scores
from svdvit import CHECKPOINT_VERSION, POOLINGS, SVDViT
from workflow import origin
from workflow.defaults import PORTABLE, Plan, Values, without_choice
from workflow.splits import Division

NOT_PATHS = {"dataset": datasets.NAMES, "weights": ("none", *weight_files.NAMED)}
FILES = ("ckpt.pt", "predictions.csv", "config.yaml", "photos.json", "origin.json", "metrics.jsonl")
RESUME = "Fix that, then add --resume."


@dataclass
class Run:
    """A run that is ready for its next epoch. A new one has an empty history."""

    folder: Path
    model: SVDViT
    learn: Split
    scored: Split
    checkpoint: Checkpoint  # It lacks the weights, which are in `model`.


def portable(values: Values) -> Values:
    """Settings as we save them, with paths that work from any folder."""
    stored = {
        name: value for name, value in values.items() if name not in ("out", "resume", "config")
    }
    for name in stored.keys() & {"dataset", "data_dir", "weights", "cache_dir"}:
        if stored[name] not in NOT_PATHS.get(name, ()):
            stored[name] = os.path.abspath(user_path(stored[name]))
    return stored


def command_of(given: Values) -> Values:
    """The part of a command that decides what its run learns."""
    command = {name: value for name, value in portable(given).items() if name not in PORTABLE}
    return command | ({"config": True} if "config" in given else {})  # It changes the defaults.


def settings_in(folder: Path) -> Values:
    """The settings in a run's config.yaml, or none if we didn't write that file."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        settings = dict(yaml.safe_load((folder / "config.yaml").read_bytes()))
        # Every release has written these, and a recipe of the user's would not name them all.
        if settings.keys() >= {"dataset", "variant", "weights", "split_seed", "cache_dir", "heads"}:
            return settings
    return {}


def origin_in(folder: Path) -> Values:
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads((folder / "origin.json").read_bytes()))
    return {}


# ---- Beginning a run ----


@contextmanager
def started(plan: Plan) -> Iterator[Path]:
    """Claim a new run's folder. Its settings go in first, so that --resume can start it again."""
    s = without_choice(plan)
    model = f"{s['variant']}-{s['layer']}" if s["variant"] in POOLINGS else s["variant"]
    folder = user_path(s["out"]) if s["out"] else new_folder(s["dataset"], model)
    with claimed(folder):
        refuse_to_overwrite(folder, s["resume"])
        write(folder / "origin.json", json.dumps({"command": command_of(plan.given)}))
        write_settings(folder, portable(s))
        yield folder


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


def new_run(folder: Path, plan: Plan, model: SVDViT, photos: Division, script: ModuleType) -> Run:
    hashes = origin.of(plan.values["variant"], plan.values["weights"], script)
    checkpoint: Checkpoint = {
        "classes": photos.learn.classes,
        "settings": portable(plan.values),
        "chosen": plan.chosen,
        "origin": hashes | {"command": command_of(plan.given)},
        "temperature": 1.0,
        "history": [],
    }
    return Run(folder, model, photos.learn, photos.scored, checkpoint | photos.record)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other processes out of the folder, and say how to go on if we are stopped."""
    with locked(folder / ".lock"):
        for draft in folder.glob("ckpt.pt*.part"):  # A killed run may have left one.
            draft.unlink()
        try:
            yield
        except KeyboardInterrupt:
            if not (folder / "ckpt.pt").exists():
                raise KeyboardInterrupt("No epoch is saved yet, so run the same command.") from None
            again = commands.command("train", *commands.flags({"out": folder, "resume": True}))
            raise KeyboardInterrupt(f"To go on from the last saved epoch, run:\n{again}") from None


def refuse_to_overwrite(folder: Path, resume: bool) -> None:
    """A new run may replace only one that stopped before its first checkpoint."""
    found = [name for name in FILES if (folder / name).exists()]
    if "ckpt.pt" in found:
        raise FileExistsError(f"{folder} holds a run. Add --resume, or choose another --out.")
    # A config.yaml that stands alone may be the user's own copy, unless they ask to resume it.
    begun = "command" in origin_in(folder) or (
        settings_in(folder) and (resume or "photos.json" in found)
    )
    if found and ("predictions.csv" in found or not begun):
        raise FileExistsError(f"{folder / found[0]} would be overwritten. Choose another --out.")


# ---- Writing its files ----


def write_records(run: Run) -> None:
    """Write the parts of the checkpoint that people and grids read, as text."""
    write_settings(run.folder, run.checkpoint["settings"])
    write(run.folder / "photos.json", json.dumps(run.checkpoint["hashes"], indent=0))
    write(run.folder / "origin.json", json.dumps(run.checkpoint["origin"]))
    write_metrics(run)


def write_settings(folder: Path, settings: Values) -> None:
    write(folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def write_metrics(run: Run) -> None:
    lines = [json.dumps(epoch) + "\n" for epoch in run.checkpoint["history"]]
    write(run.folder / "metrics.jsonl", "".join(lines))


def write(path: Path, text: str) -> None:
    with atomic(path, RESUME) as file:
        file.write(text.encode())


def write_checkpoint(run: Run, state: Checkpoint) -> None:
    """Save the run's record together with `state`, its weights and optimizer."""
    header: Checkpoint = {"format": "svdvit", "version": CHECKPOINT_VERSION}
    header["config"] = asdict(run.model.config)
    with atomic(run.folder / "ckpt.pt", RESUME) as file:
        torch.save(run.checkpoint | header | state, file)


def write_predictions(run: Run, logits: Tensor) -> None:
    """This file comes last, and so marks a finished run."""
    truth = run.scored.labels, run.scored.classes
    path = run.folder / "predictions.csv"
    predictions.write_predictions(path, logits, run.scored.names, *truth, top=1)
    say(scores.mistakes(logits, *truth))


def report(result: Scores) -> None:
    """Print a run's result, and the command that gives it again."""
    # A folder whose name starts with a dash would be taken for a flag.
    path = os.path.join("." if result["out"].startswith("-") else "", result["out"], "ckpt.pt")
    again = commands.command("evaluate", path, *["--split", "val"] * (result["split"] == "val"))
    show(f"{scores.describe(result)}\nTo evaluate it again:\n{again}")


def require_settings(folder: Path) -> Values:
    if not (settings := settings_in(folder)):
        raise UserError(f"{folder} holds no config.yaml that train.py wrote.")
    return settings
