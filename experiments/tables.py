"""Run a grid of train.py settings over several seeds, and report it with error bars.

    python -m experiments.tables configs/table1.yaml --seeds 0 1 2

Each run is one train.py command with a folder of its own, named after its settings. That folder
is all the bookkeeping there is: a run with predictions is finished, any other is resumed, and
processes that share a grid need only agree on who takes which run. docs/grids.md has the format.
"""

import argparse
import functools
import hashlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import data
import evaluate
import train
from experiments import records, report
from experiments.records import ALWAYS, Record
from support import console, flags
from support.errors import InputError, plain_errors
from support.files import locked, user_path
from support.flags import Values
from weights_convert import SHAPE
from workflow import defaults, runs, splits, starting
from workflow.settings import Settings

MAX_RUNS = 10_000
CODE = "the code"
Load = Callable[[str, str, int], tuple[data.Split, data.Split | None]]  # `data.load`, remembered


@dataclass
class Run:
    given: Values  # the train.py settings that the grid names, seed included
    values: Values  # all of them, as train.py will decide. They may turn out to be wrong.
    weights: str | None  # the hash of its file of weights
    marks: Record  # for the report: the paper's figure, and what to compare

    @functools.cached_property
    def identity(self) -> Values:
        found = records.identity(self.values)  # The weights' name stands for their shape.
        if self.values["variant"] == "auto":  # For it, naming the paper's value is a change too.
            named = self.given.keys() & defaults.LEFT_TO_AUTO - {"layer"}
            found |= {name: self.given[name] for name in sorted(named)}
        return {n: value for n, value in found.items() if n in self.given or n not in SHAPE}

    @property
    def name(self) -> str:
        identity = self.identity
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
        words = [Path(identity["dataset"]).name, identity["variant"], identity.get("layer"), digest]
        return "-".join(str(w) for w in words if w is not None) + f"-seed{self.values['seed']}"

    @property
    def photos(self) -> tuple[str, str, int]:
        return self.values["dataset"], self.values["data_dir"], self.values["first_classes"]

    def flags(self, root: Path) -> list[str]:
        # Without a named data set, --resume would refuse to start a new run.
        photos = [n for n in sorted(defaults.PHOTOS) if self.values[n] != defaults.PAPER[n]]
        given = {name: self.values[name] for name in ("dataset", *photos)} | self.given
        return flags.as_flags({**given, "out": root / self.name, "resume": True})


def expand(
    path: str, seeds: list[str] | None, overrides: Values, config: str | None = None
) -> list[Run]:
    """Every run of a grid. A list of values is an axis; several lists give every combination.
    `overrides` has the texts of flags, whose values replace the grid's."""
    grid = flags.read_yaml(path)
    entries, compare = grid.pop("runs", [{}]), _listed(grid.pop("compare", []))
    if unknown := [name for name in compare if str(name) not in defaults.PAPER]:
        raise InputError(f"{path}: there is no setting {unknown[0]!r} to compare by.")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: runs must be a list of lines like `- {{variant: cls}}`.")
    typed, found = defaults.read_recipe(config) if config else {}, dict[str, Run]()
    open_weights = functools.cache(lambda name: starting.open_weights(name, {}))
    for entry in ({**grid, **entry} for entry in entries):
        recipe = defaults.read_recipe(str(entry.pop("config"))) if "config" in entry else {}
        baseline = flags.typed_as(bool, entry.pop("baseline", "no"), f"{path}: baseline")
        marks = {"paper": None, "baseline": baseline} | ({"compare": compare} if compare else {})
        listed = entry.pop("seeds", entry.pop("seed", (recipe | typed).get("seed", 0)))
        figures, replacing = _listed(entry.pop("paper", [])), {"seed": seeds or listed} | overrides
        sizes = [len(_listed(axis)) for axis in (*entry.values(), *replacing.values())]
        if len(found) + math.prod(sizes) > MAX_RUNS:
            raise InputError(f"{path} has more than {MAX_RUNS:,} runs. Split it.")
        cells = _combinations(entry, f"{path}: ")
        if figures and len(figures) != len(cells):
            raise InputError(f"{path}: {len(figures)} paper figures for {len(cells)} settings.")
        with_figures = itertools.zip_longest(cells, figures)
        for (own, figure), changes in itertools.product(with_figures, _combinations(replacing, "")):
            given = recipe | typed | own | changes
            weights = open_weights(defaults.weights_name(given))
            run = Run(given, defaults.merge(given, weights), weights.digest, dict(marks))
            # The paper's figure belongs to the data set, variant and layer that the file gives.
            listed_as, known = defaults.PAPER | recipe | own, run.identity.keys() & set(ALWAYS)
            if figure and all(listed_as[name] == run.values[name] for name in known):
                run.marks["paper"] = flags.typed_as(float, figure, f"{path}: paper")
            if run.name not in found or run.marks["paper"]:
                found[run.name] = run
    # Every model runs with one seed before any has the next, so a grid that stops early has pairs.
    order, problems = list(dict.fromkeys(run.values["seed"] for run in found.values())), []
    for run in found.values():
        try:
            Settings(**run.values)  # One can work. Any that can't will show as failures.
            return sorted(found.values(), key=lambda run: order.index(run.values["seed"]))
        except InputError as error:
            problems.append(str(error))
    raise InputError(problems[0] if problems else f"{path} holds no runs.")


def _combinations(axes: Values, where: str) -> list[Values]:
    """Every choice of one value from each axis, with the last axis changing fastest."""
    choices = itertools.product(*map(_listed, axes.values()))
    texts = [dict(zip(axes, choice, strict=True)) for choice in choices]
    return [flags.convert(fields(Settings), each, where) for each in texts]


def _listed(value: Any) -> list[Any]:
    return [x for item in value for x in _listed(item)] if isinstance(value, list) else [value]


def _share() -> tuple[int, int]:
    """Which of how many processes this is, under torchrun, a Slurm job array, or both."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    offset = number("SLURM_ARRAY_TASK_ID", 0) - number("SLURM_ARRAY_TASK_MIN", 0)
    task, tasks = offset // number("SLURM_ARRAY_TASK_STEP", 1), number("SLURM_ARRAY_TASK_COUNT", 1)
    if task >= tasks:
        raise InputError("the Slurm array has gaps, so runs can't be shared out. Use --array=0-N.")
    return task * number("WORLD_SIZE", 1) + number("RANK", 0), tasks * number("WORLD_SIZE", 1)


def _changes_since(run: Run, folder: Path, code: str, load: Load) -> list[str]:
    """Runs from before a change must not be averaged or paired with runs from after it."""
    stored, then = records.stored_settings(folder), runs.origin_in(folder)
    causes = [] if then.get("code") == code else [CODE]
    if then.get("weights") != run.weights:
        causes.append("the weights")
    unused = records.ignored(run.values["variant"])
    if run.values["variant"] == "auto":
        unused |= defaults.LEFT_TO_AUTO
    causes.append(
        starting.changes(stored, {n: v for n, v in run.values.items() if n not in unused})
    )
    if (folder / "photos.json").exists():  # We read it first: another process may move the folder.
        before = json.loads((folder / "photos.json").read_bytes())
        whole, test = load(*run.photos)
        now = whole.by_name() | (test.by_name() if test and not run.values["val_fraction"] else {})
        if changed := splits.differences(before, now):
            causes.append(f"the photos ({changed})")
    return list(filter(None, causes))


def _is_to_redo(run: Run, args: argparse.Namespace, load: Load) -> bool:
    """After a change, only the user knows which runs it touched, and if they are worth the time."""
    folder = args.out / run.name
    if not ((folder / "ckpt.pt").exists() or (folder / "predictions.csv").exists()):
        return False
    causes = _changes_since(run, folder, args.code, load)
    if run.values["variant"] in args.redo or (causes and args.redo_older):
        return True
    if causes and not args.reuse_older and not (args.redo and causes == [CODE]):
        raise InputError(
            f"{folder} ran before a change: {'; '.join(causes)}. Add --redo-older to run all such "
            "runs again, --redo VARIANT if you edited only that variant, or --reuse-older if the "
            "change can't have touched their results."
        )
    return False


def _carry_out_all(mine: list[Run], args: argparse.Namespace, load: Load) -> None:
    """We first load every data set, so that a missing one stops us now, and not after a day."""

    def is_finished(run: Run) -> bool:
        return (args.out / run.name / "predictions.csv").exists()

    todo = [run for run in mine if _is_to_redo(run, args, load) or not is_finished(run)]
    try:
        work = [len(load(*run.photos)[0]) * run.values["epochs"] for run in todo]
    except (InputError, OSError) as error:
        raise InputError(f"{error} Or name the data sets that you have with --dataset.") from None
    if len(todo) < len(mine):
        console.say(f"Reusing {len(mine) - len(todo)} of {len(mine)} runs, which have finished")

    done = seconds = 0.0
    for number, run in enumerate(todo):
        # Hours may have passed, in which another grid has done this run, or the code was edited.
        with locked(args.out / f".{run.name}.lock", wait=True):
            if runs.code_hash() != args.code:
                raise InputError("the code was edited while the grid ran. Give the command again.")
            folder, began = args.out / run.name, time.monotonic()
            if _is_to_redo(run, args, load):  # The old folder is kept.
                (args.out / "older").mkdir(exist_ok=True)
                folder.rename(args.out / "older" / f"{run.name}-{time.time_ns()}")
                console.say(f"Redoing {run.name}. Its old folder is in {args.out / 'older'}")
            elif is_finished(run):
                console.say(f"Reusing {run.name}, which another grid has finished")
                continue
            left = sum(work[number:]) * seconds / done if done else 0
            estimate = f", about {tqdm.format_interval(left)} left" if done else ""
            console.say(f"run {number + 1} of {len(todo)}{estimate}: see {folder / 'log.txt'}")
            if _carry_out(run, args.out):
                done, seconds = done + work[number], seconds + time.monotonic() - began
                if not args.keep_checkpoints and run.values["seed"] != args.first_seed:
                    (folder / "ckpt.pt").unlink()


def _carry_out(run: Run, root: Path) -> bool:
    """Return whether it finished."""
    folder, words = root / run.name, run.flags(root)
    folder.mkdir(exist_ok=True)
    (folder / "failed.txt").unlink(missing_ok=True)
    if not (folder / "ckpt.pt").exists():  # It starts afresh, with today's defaults.
        (folder / "config.yaml").unlink(missing_ok=True)
    gpus = torch.cuda.device_count() if "LOCAL_RANK" in os.environ else 0
    if gpus and run.values["device"] in ("auto", "cuda"):
        words += ["--device", f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"]
    if failure := _train(words, folder / "log.txt"):
        (folder / "failed.txt").write_text(failure, "utf-8")
        console.say(f"failed: {run.name}: {failure}")
    else:
        top1 = json.loads((folder / "metrics.jsonl").read_bytes().splitlines()[-1])["top1"]
        console.say(f"{records.label(run.values)}, seed {run.values['seed']}: top-1 {top1:.2f}%")
    return not failure


def _train(words: list[str], log_path: Path) -> str | None:
    """Run train.py in a process of its own, so that no crash of one run can stop the next. Return
    the cause if it fails."""
    alone = os.environ | {"WORLD_SIZE": "1"}  # train.py refuses to be one of several.
    command, last = [sys.executable, train.__file__, *words], ""
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=alone)
    with child, open(log_path, "ab", buffering=0) as log:
        try:
            for line in child.stdout or ():
                log.write(line)
                if (last := line.decode("utf-8", "replace").strip()).startswith("epoch "):
                    console.say(f"  {last}")
        except KeyboardInterrupt:
            child.kill()  # It writes its files so that a kill leaves them whole.
            advice = "The same command goes on from here, with --reuse-older for any --redo."
            raise KeyboardInterrupt(advice) from None
    if child.returncode < 0:
        return f"it was killed by signal {-child.returncode}, perhaps for lack of memory"
    return f"exit status {child.returncode}: {last}" if child.returncode else None


def _records(grid: list[Run], args: argparse.Namespace) -> list[Record]:
    named = {*ALWAYS, *(name for run in grid for name in run.given)}
    found, automatic = [], sorted({name for run in grid for name in run.identity} - named)
    for run in grid:
        settings = run.identity | ({"dataset": args.score_on.name} if args.score_on else {})
        folder, record = args.out / run.name, {"settings": settings, "seed": run.values["seed"]}
        record |= run.marks | {"automatic": automatic} | ({"paper": None} if args.score_on else {})
        if (folder / "predictions.csv").exists():
            record |= records.results(folder, args.score_on and _scored_on(args.score_on, folder))
            record["older"] = not args.code.startswith(record["code"] or "unknown")
        elif (folder / "failed.txt").exists():
            record["failure"] = (folder / "failed.txt").read_text("utf-8")
        found.append(record)
    return found


@functools.cache
def _scored_on(photos: Path, folder: Path) -> Path:
    """A CSV file of a finished run's answers for another folder's test photos."""
    path = folder / f"on-{photos.name}.csv"
    with redirect_stdout(sys.stderr):
        evaluate.main([f"--dataset={photos.resolve()}", f"--csv={path}", str(folder.resolve())])
    return path


def _would_lose(found: list[Record], path: Path) -> bool:
    """Whether these are unfinished, and lack a finished run that the report at `path` has."""
    finished = [(r["settings"], r["seed"]) for r in found if "correct" in r]
    before = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    lost = any("correct" in r and (r["settings"], r["seed"]) not in finished for r in before)
    return lost and len(finished) < len(found)


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Run a grid of train.py settings, and report it.",
        epilog="Any other train.py flag overrides the grid, and may have several values.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("grid", help="a YAML file of train.py settings; give it first")
    add("--seeds", nargs="+", help="repeat every setting with these (default: the grid's)")
    add("--out", type=user_path, default="runs/grids", help="for the runs (default: runs/grids)")
    add("--report-dir", type=user_path, help="where the report goes (default: --out)")
    add("--dry-run", action="store_true", help="only print the commands (default: off)")
    add("--report-only", action="store_true", help="report what has finished (default: off)")
    add("--keep-checkpoints", action="store_true", help="of every seed (default: the first's)")
    add("--score-on", type=user_path, help="report on this folder's test photos (default: none)")
    older = parser.add_mutually_exclusive_group().add_argument
    older(
        "--reuse-older", action="store_true", help="keep runs older than a change (default: stop)"
    )
    older("--redo-older", action="store_true", help="run those again (default: stop)")
    add("--redo", nargs="+", default=[], help="variants to run again after an edit (default: none)")
    add("--config", help="a recipe, which the grid's own keys beat (default: the grid's)")
    args, rest = parser.parse_known_args(argv)
    overrides = vars(flags.parser(Settings, nargs="+").parse_args(rest))
    grid = expand(args.grid, args.seeds, overrides, args.config)
    if args.dry_run:
        console.show("\n".join(flags.command("train", *run.flags(args.out)) for run in grid))
        return

    if unknown := set(args.redo) - {run.values["variant"] for run in grid}:
        raise InputError(f"--redo names {min(unknown)}, which is no variant of this grid.")
    (index, processes), load = _share(), functools.cache(data.load)
    args.code, args.first_seed = runs.code_hash(), grid[0].values["seed"]
    if not args.report_only:
        _carry_out_all(grid[index::processes], args, load)
    elif again := [run for run in grid if _is_to_redo(run, args, load)]:
        raise InputError(f"{again[0].name} must be run again. Leave out --report-only.")

    # Another process may finish a run while we write, so write until nothing has changed.
    ending = f"-{args.score_on.name}" if args.score_on else ""
    stem = (args.report_dir or args.out) / (Path(args.grid).stem + ending)
    written: list[Record] = []
    while (found := _records(grid, args)) != written:
        if _would_lose(written := found, Path(f"{stem}.jsonl")):
            console.note(f"{stem}.jsonl has finished runs that {args.out} lacks, so it is kept.")
        else:
            report.write(found, stem)
    console.show(report.markdown(found))
    console.say(f"The report is in {stem}.md, with its .csv, .png and .jsonl beside it")
    # torchrun kills every process once one fails, so under it failures show in the report alone.
    if any("failure" in record for record in found) and "LOCAL_RANK" not in os.environ:
        raise InputError("some runs failed: see the report. The same command tries them again.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop as on Ctrl-C, with our run.
    main()
