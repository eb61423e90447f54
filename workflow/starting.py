"""A command line -> `Settings`, and what the run starts from: weights, or its own checkpoint."""

import os
from dataclasses import fields, replace
from pathlib import Path

import weights_convert
from support import flags, weight_files
from support.console import say, some
from support.errors import InputError
from support.files import user_path
from support.flags import Values
from svdvit import Checkpoint, SVDViT, load_checkpoint
from weights_convert import SHAPE, Weights
from workflow import defaults, runs, upgrade
from workflow.defaults import PAPER
from workflow.runs import Start
from workflow.settings import PORTABLE, Settings

AS_IT_WAS = "To go on with it as it was, give only --out {} --resume."


def from_command_line(argv: list[str] | None) -> tuple[Settings, Start]:
    given = read_flags(argv)
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "a run uses one device, so under torchrun each process would repeat it. To use "
            "several GPUs, share out a grid of runs with experiments.tables: see docs/grids.md."
        )
    if given.get("resume") and (folder := find(given)):
        return resumed(folder, given)
    return new(given)


def read_flags(argv: list[str] | None) -> Values:
    """The settings that a command line names, in its flags or in its --config. A flag wins."""
    texts = vars(flags.parser(Settings).parse_args(argv))
    recipe = defaults.read_recipe(texts.pop("config")) if "config" in texts else {}
    given = recipe | flags.convert(fields(Settings), texts)
    if given.get("out") and (out := user_path(given["out"])).name == "ckpt.pt" and not out.is_dir():
        given["out"] = str(out.parent)  # The user named the file in place of its folder.
    return given


def new(given: Values, command: Values | None = None) -> tuple[Settings, Start]:
    weights = open_weights(defaults.weights_name(given), given)
    values, expected = defaults.merge(given, weights), PAPER | given
    if values["variant"] == "cls8" and values["freeze"]:
        raise InputError("cls8's new tokens can't learn beneath frozen blocks. Give --freeze 0.")
    if suited := [f"{n} {v}" for n, v in values.items() if v != expected[n] and n not in SHAPE]:
        say(f"Defaults that suit this run: {', '.join(suited)}")
    return Settings(**values), Start(given, command or runs.command_of(given), weights)


def open_weights(source: str, given: Values) -> Weights:
    """Named weights are not read yet, so that a wrong setting stops us before their download."""
    if source == "none" or source in weights_convert.NAMED:
        return Weights(source, weights_convert.NAMED.get(source, [{}])[0])
    weights = weights_convert.convert(source)
    if not weights.earlier_run:
        return weights
    earlier = upgrade.upgrade(weights.earlier_run, given.get("dataset"), given.get("data_dir"))
    return replace(weights, earlier_run=earlier)


def find(given: Values) -> Path | None:
    """The run that --resume means: the one that --out names, or the newest that this very command
    began. If there is none, a command with a --dataset or a --config starts afresh, and we return
    None. But without --out, a typing error could hide an existing run, so then we list those."""
    folders = [path.parent for path in Path("runs").glob("*/config.yaml")]
    folders = sorted(filter(runs.settings_in, folders), key=unfinished_then_newest, reverse=True)
    if given.get("out"):
        folder = user_path(given["out"])
        if (folder / "ckpt.pt").exists() or runs.settings_in(folder):
            return folder
    else:
        for folder in folders:
            if runs.origin_in(folder).get("command") == runs.command_of(given):
                return folder
    place = given.get("out") or "runs/ that this command began"
    if given.keys() & {"dataset", "config"} and (given.get("out") or not folders):
        say(f"There is no run to resume in {place}, so this one starts afresh")
        return None
    raise InputError(
        f"there is no run to resume in {place}. Name one with --out, or leave out --resume to "
        f"start a new one. The runs under runs/ are: {some(list(map(str, folders)), 20) or 'none'}"
    )


def unfinished_then_newest(folder: Path) -> tuple[bool, int]:
    unfinished = (folder / "ckpt.pt").exists() and not (folder / "predictions.csv").exists()
    return unfinished, (folder / "config.yaml").stat().st_mtime_ns


def resumed(folder: Path, given: Values) -> tuple[Settings, Start]:
    """A stored run goes on with its own settings, whatever today's defaults are."""
    moved = {name: given[name] for name in given.keys() & {"dataset", *PORTABLE}}
    moved["out"] = str(folder)
    if not (folder / "ckpt.pt").exists():
        stored = runs.relocated(runs.settings_in(folder))
        refuse_changes(folder, PAPER | runs.portable(given) | stored, given)
        say(f"Starting {folder} again, since it stopped before its first checkpoint")
        moved["weights"] = given.get("weights", stored["weights"])
        return new(given | stored | moved, runs.origin_in(folder).get("command"))

    model, saved = load_checkpoint(weight_files.checked(folder))
    saved = upgrade.upgrade(saved, given.get("dataset"), given.get("data_dir"))
    del saved["model"]  # The weights are in `model` now, which may move to a GPU.
    command = saved["origin"]["command"]  # A flag that the first command had may be repeated.
    refuse_changes(folder, saved["settings"], dict(given.items() - command.items()))
    digests = saved["origin"]["weights"], weight_files.digest(given.get("weights", "none"))
    if all(digests) and digests[0] != digests[1]:
        raise InputError(
            f"can't resume: {given['weights']} doesn't hold the weights that the run began from. "
            + AS_IT_WAS.format(flags.quoted(folder))
        )
    say(f"Resuming {folder} after epoch {len(saved['history'])}")
    start = Start(given, command, Weights("none", {}), saved, model)
    return Settings(**saved["settings"] | moved), start


def changes(stored: Values, given: Values) -> str:
    """Say how `given` contradicts a stored run. Photos and weights may have moved."""
    given = runs.portable(given)
    if given.get("variant") == "auto" and stored["variant"] in ("cls", "whitened"):
        del given["variant"]
    limited = defaults.settled(stored | given)
    paths = {n for n in ("dataset", "weights") if os.path.isabs(stored[n])}
    moved = {n for n in paths if os.path.isabs(given.get(n, ""))}
    names = [n for n in given.keys() - PORTABLE - moved if stored[n] not in (given[n], limited[n])]
    return ", ".join(f"{n} was {stored[n]} and is now {given[n]}" for n in sorted(names))


def refuse_changes(folder: Path, stored: Values, given: Values) -> None:
    if changed := changes(stored, given):
        advice = AS_IT_WAS.format(place := flags.quoted(folder))
        if (folder / "ckpt.pt").exists():
            advice += f" To train its model further, start a new run with --weights {place}."
        raise InputError(f"can't resume {folder}: {changed}. {advice}")


def carry_over(model: SVDViT, earlier: Checkpoint, classes: list[str]) -> None:
    """Keep the pooling or readout if the variant is the same, and its head if the classes are."""
    own, old, kept = model.state_dict(), earlier["model"], ["backbone"]
    same_variant = earlier["config"]["variant"] == model.config.variant
    for part, prefixes, matches in (
        ("pooling" if model.spc else "readout", ("spc.", "readout."), same_variant),
        ("head", "head.", earlier["classes"] == classes),
    ):
        # We don't copy the SVD's random sketch: it isn't learned, and depends on the image's size.
        names = [name for name in old if name.startswith(prefixes) and "sketch" not in name]
        if matches and names and all(n in own and own[n].shape == old[n].shape for n in names):
            # Calibration divided the head by a temperature. We undo that before training goes on.
            scale = earlier["temperature"] if part == "head" else 1
            own |= {name: scale * old[name] for name in names}
            kept.append(part)
        elif matches and names:
            say(f"The earlier run's {part} has another shape than this one's, so it starts afresh")
    model.load_state_dict(own)
    say(f"Starting from the earlier run's {', '.join(kept)}")
