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
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import data
import train
from experiments import labels, report
from support import commands, console, flags
from support.errors import UserError, plain_errors
from support.files import user_path
from svdvit import InputError
from train import Settings
from weights_convert import SHAPE, look_up
from workflow import defaults, origin, resuming, run_folder, splits

MAX_RUNS = 10_000


@dataclass
class Run:
    given: dict[str, Any]  # the train.py settings that the grid names, seed included
    values: dict[str, Any]  # all of them, as train.py will decide
    marks: dict[str, Any]  # for the report: the paper's figure, and what to compare

    @property
    def identity(self) -> dict[str, Any]:
        found = report.identity(self.values)  # The weights' name stands for their shape.
        if self.values["variant"] == "auto":  # For it, naming the paper's value is a change too.
            suited = {"whitened_share", *defaults.for_variant("whitened", 0, 1, 1)} - {"layer"}
            found |= {name: self.given[name] for name in sorted(suited & self.given.keys())}
        return {n: value for n, value in found.items() if n in self.given or n not in SHAPE}

    @property
    def name(self) -> str:
        identity = self.identity
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
        words = [Path(identity["dataset"]).name, identity["variant"], identity.get("layer"), digest]
        return "-".join(str(w) for w in words if w is not None) + f"-seed{self.values['seed']}"

    def flags(self, root: Path) -> list[str]:
        # Without a named data set, --resume would refuse to start a new run.
        given = {"dataset": self.values["dataset"]} | self.given
        return commands.flags({**given, "out": root / self.name, "resume": True})


def expand(
    path: str, seeds: list[str] | None, overrides: dict[str, Any], config: str | None = None
) -> list[Run]:
    """Every run of a grid. A list of values is an axis; several lists give every combination."""
    grid, weights = flags.read_yaml(path), functools.cache(look_up)
    entries, compare = grid.pop("runs", [{}]), _listed(grid.pop("compare", []))
    if unknown := [name for name in compare if not hasattr(Settings, str(name))]:
        raise UserError(f"{path}: there is no setting {unknown[0]!r} to compare by.")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{path}: runs must be a list of lines like `- {{variant: cls}}`.")
    typed = flags.recipe(Settings, config) if config else {}
    runs: dict[str, Run] = {}
    plans = []
    for entry in ({**grid, **entry} for entry in entries):
        recipe = flags.recipe(Settings, str(entry.pop("config"))) if "config" in entry else {}
        recipe |= typed
        baseline = flags.typed_as(bool, entry.pop("baseline", "no"), f"{path}: baseline")
        marks = {"paper": None, "baseline": baseline} | ({"compare": compare} if compare else {})
        listed = _listed(entry.pop("seeds", entry.pop("seed", recipe.get("seed", 0))))
        figures = _listed(entry.pop("paper", []))
        axes = [_listed(value) for value in entry.values()]
        if len(runs) + math.prod(map(len, [*axes, seeds or listed])) > MAX_RUNS:
            raise UserError(f"{path} has more than {MAX_RUNS:,} runs. Split it.")
        cells = list(itertools.product(*axes))
        if figures and len(figures) != len(cells):
            raise UserError(f"{path}: {len(figures)} paper figures for {len(cells)} settings.")
        with_figures = itertools.zip_longest(cells, figures)
        for (cell, figure), seed in itertools.product(with_figures, seeds or listed):
            texts = dict(zip(entry, cell, strict=True), seed=seed)
            own = flags.convert(Settings, texts, f"{path}: ")
            given = recipe | own | overrides
            plans.append(defaults.decide(Settings, given, weights))
            run = Run(given, defaults.without_choice(plans[-1]), dict(marks))
            # The paper's figure belongs to one data set, variant and layer.
            known = run.identity.keys() & own.keys() & set(report.ALWAYS)
            if figure and all(own[name] == run.values[name] for name in known):
                run.marks["paper"] = flags.typed_as(float, figure, f"{path}: paper")
            if run.name not in runs or run.marks["paper"]:
                runs[run.name] = run
    problems = []
    for plan in plans:
        try:
            Settings(**plan.values)
            return list(runs.values())  # One can work. Any that can't will show as failures.
        except (UserError, InputError) as error:
            problems.append(str(error))
    raise UserError(problems[0] if problems else f"{path} holds no runs.")


def _listed(value: Any) -> list[Any]:
    return [x for item in value for x in _listed(item)] if isinstance(value, list) else [value]


def _share() -> tuple[int, int]:
    """Which of how many processes this is, under torchrun, a Slurm job array, or both."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    offset = number("SLURM_ARRAY_TASK_ID", 0) - number("SLURM_ARRAY_TASK_MIN", 0)
    task, tasks = offset // number("SLURM_ARRAY_TASK_STEP", 1), number("SLURM_ARRAY_TASK_COUNT", 1)
    if task >= tasks:
        raise UserError("the Slurm array has gaps, so runs can't be shared out. Use --array=0-N.")
    return task * number("WORLD_SIZE", 1) + number("RANK", 0), tasks * number("WORLD_SIZE", 1)


def _older(runs: list[Run], root: Path) -> tuple[dict[Path, str], list[Path]]:
    """Runs from before a change must not be averaged or paired with runs from after it. Return
    those that a change may have affected, with the causes, and those whose variant was edited."""

    @functools.cache
    def photos(dataset: str, data_dir: str, tuning: bool) -> dict[str, str]:
        whole, test = data.load(dataset, data_dir)
        return whole.by_name() | (test.by_name() if test and not tuning else {})

    hashes, older, edited = functools.cache(origin.of), {}, []
    for run in runs:
        folder, s = root / run.name, run.values
        if not ((folder / "ckpt.pt").exists() or (folder / "predictions.csv").exists()):
            continue
        stored = vars(Settings()) | run_folder.require_settings(folder)
        then, now = run_folder.origin_in(folder), hashes(stored["variant"], s["weights"], train)
        if then.get("variant", now["variant"]) != now["variant"]:
            edited.append(folder)
            continue
        causes = [f"the {name}" for name in ("code", "weights") if then.get(name) != now[name]]
        used = {name: s[name] for name in s.keys() - labels.ignored(s["variant"])}
        causes += [resuming.changes(stored, used)]
        if (folder / "photos.json").exists():
            before = json.loads((folder / "photos.json").read_bytes())
            present = photos(s["dataset"], s["data_dir"], s["val_fraction"] > 0)
            if changed := splits.differences(before, present):
                causes += [f"the photos ({changed})"]
        if any(causes):
            older[folder] = "; ".join(filter(None, causes))
    return older, edited


def _set_aside_older(runs: list[Run], mine: list[Run], args: argparse.Namespace) -> None:
    """Runs that we do again move to older/, so nothing is lost. An edit to a variant surely calls
    for that. After any other change, only the user knows whether it is worth the time."""
    older, again = _older(runs, args.out)
    if args.redo_older:
        again += older
    elif older and not args.reuse_older:
        console.say("\n".join(f"{path} ran before a change: {why}" for path, why in older.items()))
        raise UserError(
            f"{len(older)} runs, listed above, are older than a change. Add --redo-older to run "
            "them again, or --reuse-older if it can't have changed their results."
        )
    if again and args.report_only:
        raise UserError(f"{again[0]} must be run again after a change. Leave out --report-only.")
    ours = [args.out / run.name for run in mine if args.out / run.name in again]
    for folder in ours:
        (args.out / "older").mkdir(exist_ok=True)
        folder.rename(args.out / "older" / f"{folder.name}-{time.time_ns()}")
    if ours:
        console.say(f"Redoing {len(ours)} runs. Their old folders are in {args.out / 'older'}")


def _carry_out(run: Run, root: Path) -> None:
    """In a process of its own, so that no crash of one run can stop the next."""
    folder, words = root / run.name, run.flags(root)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "failed.txt").unlink(missing_ok=True)
    gpus = torch.cuda.device_count() if "LOCAL_RANK" in os.environ else 0
    if gpus and run.values["device"] in ("auto", "cuda"):
        words += ["--device", f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"]
    with open(folder / "log.txt", "wb") as log:
        try:
            code = subprocess.call([sys.executable, train.__file__, *words], stdout=log, stderr=log)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The same command goes on from here.") from None
    if code:
        last = (folder / "log.txt").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        (folder / "failed.txt").write_text(f"exit status {code}: {last}", "utf-8")
        console.say(f"failed: {run.name}: {last}")
    else:
        top1 = json.loads((folder / "metrics.jsonl").read_bytes().splitlines()[-1])["top1"]
        console.say(f"{labels.label(run.values)}, seed {run.values['seed']}: top-1 {top1:.2f}%")


def _records(runs: list[Run], root: Path) -> list[dict[str, Any]]:
    named = {*report.ALWAYS, *(name for run in runs for name in run.given)}
    records, automatic = [], sorted({name for run in runs for name in run.identity} - named)
    for run in runs:
        folder, record = root / run.name, {"settings": run.identity, "seed": run.values["seed"]}
        record |= run.marks | {"automatic": automatic}
        if (folder / "predictions.csv").exists():
            record |= report.results(folder)
        elif (folder / "failed.txt").exists():
            record["failure"] = (folder / "failed.txt").read_text("utf-8")
        records.append(record)
    return records


def _would_lose(records: list[dict[str, Any]], path: Path) -> bool:
    """Whether these are unfinished, and lack a finished run that the report at `path` has."""
    finished = [(r["settings"], r["seed"]) for r in records if "correct" in r]
    before = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    lost = any("correct" in r and (r["settings"], r["seed"]) not in finished for r in before)
    return lost and len(finished) < len(records)


@plain_errors(InputError)
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Run a grid of train.py settings, and report it.",
        epilog="Any other train.py flag overrides the grid.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("grid", help="a YAML file of train.py settings; give it first")
    add("--seeds", nargs="+", help="repeat every setting with these (default: the grid's)")
    add("--out", type=user_path, default="runs/grids", help="for the runs (default: runs/grids)")
    add("--report-dir", type=user_path, help="where the report goes (default: --out)")
    add("--dry-run", action="store_true", help="only print the commands (default: off)")
    add("--report-only", action="store_true", help="report what has finished (default: off)")
    add("--keep-checkpoints", action="store_true", help="of finished runs (default: delete them)")
    older = parser.add_mutually_exclusive_group().add_argument
    older(
        "--reuse-older", action="store_true", help="keep runs from before a change (default: stop)"
    )
    older("--redo-older", action="store_true", help="run those again (default: stop)")
    add("--config", help="a recipe, which the grid's own keys beat (default: the grid's)")
    args, rest = parser.parse_known_args(argv)
    runs = expand(args.grid, args.seeds, flags.given(Settings, rest, {}), args.config)
    if args.dry_run:
        print("\n".join(commands.command("train", *run.flags(args.out)) for run in runs))
        return

    index, processes = _share()
    mine = [] if args.report_only else runs[index::processes]
    _set_aside_older(runs, mine, args)
    if finished := [run for run in mine if (args.out / run.name / "predictions.csv").exists()]:
        console.say(f"Reusing {len(finished)} of {len(mine)} runs, which have finished")
    for number, run in enumerate(mine, 1):
        folder = args.out / run.name
        if not (folder / "predictions.csv").exists():
            print(f"run {number} of {len(mine)}: see {folder / 'log.txt'}", file=sys.stderr)
            _carry_out(run, args.out)
            if (folder / "predictions.csv").exists() and not args.keep_checkpoints:
                (folder / "ckpt.pt").unlink()

    # Another process may finish a run while we write, so write until nothing has changed.
    stem = (args.report_dir or args.out) / Path(args.grid).stem
    written: list[dict[str, Any]] = []
    while (records := _records(runs, args.out)) != written:
        if _would_lose(written := records, Path(f"{stem}.jsonl")):
            console.note(f"{stem}.jsonl has finished runs that {args.out} lacks, so it is kept.")
        else:
            report.write(records, stem)
    console.show(report.markdown(records))
    console.say(f"The report is in {stem}.md, with its .csv, .png and .jsonl beside it")
    # torchrun kills every process once one fails, so under it failures show in the report alone.
    if any("failure" in record for record in records) and "LOCAL_RANK" not in os.environ:
        raise UserError("some runs failed: see the report. The same command tries them again.")


if __name__ == "__main__":
    main()
