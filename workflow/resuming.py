"""Is this a resume? `starting_point` answers that once, with a `Plan` or with a `SavedRun`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from support import weight_files
from support.checkpoint_type import Checkpoint
from support.console import say, some
from support.errors import UserError
from support.files import user_path
from svdvit import SVDViT, load_checkpoint
from workflow import defaults, run_folder, splits
from workflow.defaults import PORTABLE, Plan, Values
from workflow.run_folder import NOT_PATHS, Run

AS_IT_WAS = "To go on with it as it was, give only --out RUN --resume."


@dataclass
class SavedRun:
    """A run that has a checkpoint to go on from."""

    values: Values  # every setting
    folder: Path
    model: SVDViT
    checkpoint: Checkpoint


def starting_point(schema: type, given: Values) -> Plan | SavedRun:
    """`schema` is `Settings`, and `given` is what the command line names."""
    paper = vars(schema())
    if given.get("out") and (out := user_path(given["out"])).name == "ckpt.pt" and not out.is_dir():
        given = given | {"out": str(out.parent)}  # The user named the file in place of its folder.
    folder = find(paper, given) if given.get("resume") else None
    if folder is None:
        plan = defaults.decide(schema, given)
        defaults.announce(plan, paper)
        return plan

    # A stored run goes on with its own settings, whatever today's defaults are.
    moved = {name: given[name] for name in given.keys() & {"dataset", *PORTABLE}}
    moved["out"] = str(folder)
    if not (folder / "ckpt.pt").exists():
        stored = run_folder.settings_in(folder)
        refuse_changes(folder, paper | run_folder.portable(given) | stored, given)
        say(f"Starting {folder} again, since it stopped before its first checkpoint")
        moved |= {"weights": given.get("weights", stored["weights"])}
        return restart(schema, folder, given | stored | moved)
    model, checkpoint = load_checkpoint(folder)
    stored = paper | checkpoint["settings"]
    refuse_changes(folder, stored, given)
    if "weights" in given:
        refuse_other_weights(checkpoint, given["weights"])
    say(f"Resuming {folder} after epoch {len(checkpoint['history'])}")
    return SavedRun(stored | moved, folder, model, checkpoint)


def restart(schema: type, folder: Path, settings: Values) -> Plan:
    """A plan with these settings, which still remembers the command that first began the run."""
    plan = defaults.decide(schema, settings | {"config": str(folder / "config.yaml")})
    command = run_folder.origin_in(folder).get("command", settings)

    def as_begun(each: Plan) -> Plan:
        v = each.values
        usual = defaults.for_variant(v["variant"], v["layer"], v["freeze"], v["depth"])
        return replace(each, given=command, chosen=sorted(usual.keys() - command.keys()))

    return replace(as_begun(plan), fallback=plan.fallback and as_begun(plan.fallback))


@contextmanager
def reopen(saved: SavedRun) -> Iterator[Run]:
    photos = splits.as_before(saved.values, saved.checkpoint)
    checkpoint = saved.checkpoint | photos.record
    checkpoint["settings"] = run_folder.portable(saved.values)
    del checkpoint["model"]
    with run_folder.claimed(saved.folder):
        yield Run(saved.folder, saved.model, photos.learn, photos.scored, checkpoint)


# ---- Which run is meant? ----


def find(paper: Values, given: Values) -> Path | None:
    """The folder of the run that --resume means, or None if a new run should start."""
    runs = [path.parent for path in Path("runs").glob("*/config.yaml")]
    runs = sorted(filter(run_folder.settings_in, runs), key=last_written, reverse=True)
    if given.get("out"):
        folder = user_path(given["out"])
        if (folder / "ckpt.pt").exists() or run_folder.settings_in(folder):
            return folder
    elif found := begun_by(paper, given, runs):
        return found
    place = given.get("out") or "runs/ that this command began"
    if not given.keys() & {"dataset", "config"}:  # A new run would start by downloading CUB.
        listed = some(list(map(str, runs)), 20) or "none"
        raise UserError(
            f"there is no run to resume in {place}. Name one with --out, or name a --dataset to "
            f"start afresh. The runs under runs/ are: {listed}"
        )
    say(f"There is no run to resume in {place}, so this one starts afresh")
    return None


def last_written(folder: Path) -> tuple[bool, int]:
    """A run that has saved epochs and more to do comes first. Otherwise the newest does."""
    saved = (folder / "ckpt.pt").exists()
    written = (folder / ("ckpt.pt" if saved else "config.yaml")).stat().st_mtime_ns
    return saved and not (folder / "predictions.csv").exists(), written


def begun_by(paper: Values, given: Values, runs: list[Path]) -> Path | None:
    """The newest run that this very command began. If other commands began unfinished runs that
    agree with it, we can't tell whether the user means one of those, and so we stop."""
    command, similar, unrecorded = run_folder.command_of(given), [], []
    for folder in runs:
        stored = paper | run_folder.settings_in(folder)
        theirs = run_folder.origin_in(folder).get("command")
        if not same_files(stored, {"dataset": paper["dataset"]} | command):
            continue
        if theirs is not None and without_paths(theirs) == without_paths(command):
            return folder
        if (folder / "ckpt.pt").exists() and not changes(stored, given):
            if theirs is None:  # Runs up to format version 3 don't record their command.
                unrecorded.append(folder)
            elif not (folder / "predictions.csv").exists():
                similar.append(folder)
    if len(unrecorded) == 1 and not similar and given.keys() & {"dataset", "config"}:
        return unrecorded[0]
    if doubtful := similar + unrecorded:
        raise UserError(
            f"--resume might mean {some(list(map(str, doubtful)), 20)}, but another command may "
            "have begun that. Name the run with --out, or leave out --resume to start a new one."
        )
    return None


def same_files(stored: Values, command: Values) -> bool:
    """Whether both may name the same photos and weights. If the stored path no longer exists, the
    files may have been moved. Their hashes are compared later, when the run is opened."""

    def may_be_same(old: str, new: str) -> bool:
        moved = os.path.isabs(old) and not os.path.exists(old)
        return old == new or (moved and os.path.basename(old) == os.path.basename(new))

    return all(may_be_same(stored[name], command[name]) for name in command.keys() & NOT_PATHS)


def without_paths(command: Values) -> Values:
    return {name: name in NOT_PATHS or value for name, value in command.items()}


# ---- What may change? ----


def changes(stored: Values, given: Values) -> str:
    """Say how `given` contradicts a stored run. Photos and weights may have moved."""
    given = run_folder.portable(given)
    if given.get("variant") == "auto" and stored["variant"] in ("cls", "whitened"):
        del given["variant"]
    limited = defaults.settled(stored | given)
    moved = {n for n in NOT_PATHS if os.path.isabs(stored[n]) and os.path.isabs(given.get(n, ""))}
    names = [n for n in given.keys() - PORTABLE - moved if stored[n] not in (given[n], limited[n])]
    return ", ".join(f"{n} was {stored[n]} and is now {given[n]}" for n in sorted(names))


def refuse_changes(folder: Path, stored: Values, given: Values) -> None:
    if changed := changes(stored, given):
        raise UserError(
            f"can't resume {folder}: {changed}. {AS_IT_WAS} To train its model for longer or in "
            f"another way, start a new run with --weights {folder}."
        )


def refuse_other_weights(checkpoint: Checkpoint, weights: str) -> None:
    old = checkpoint["origin"].get("weights")
    old = old or weight_files.digest(checkpoint["settings"]["weights"])
    new = weight_files.digest(weights)
    if old and new and old != new:
        raise UserError(
            f"can't resume: {weights} doesn't hold the weights that the run began from. {AS_IT_WAS}"
        )
