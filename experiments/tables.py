"""Run a grid of train.py settings over several seeds, and report it with error bars.

    python -m experiments.tables configs/table1.yaml --seeds 0 1 2

Each run is one train.py command with a folder of its own, named after its settings. That folder
is all the bookkeeping there is: a run with predictions is finished, any other is resumed, and
processes that share a grid need only agree on who takes which run. docs/grids.md has the format.
"""

import argparse
import csv
import functools
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import data
import settings
import train
from experiments import report
from experiments.grid import Run, expand
from support import console, options, run_folder
from support.files import user_path
from support.survey import differences, survey


def _share() -> tuple[int, int]:
    """Which of how many processes this is, under torchrun, a Slurm job array, or both."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    offset = number("SLURM_ARRAY_TASK_ID", 0) - number("SLURM_ARRAY_TASK_MIN", 0)
    task, tasks = offset // number("SLURM_ARRAY_TASK_STEP", 1), number("SLURM_ARRAY_TASK_COUNT", 1)
    if task >= tasks:
        raise ValueError("the Slurm array has gaps, so runs can't be shared out. Use --array=0-N.")
    return task * number("WORLD_SIZE", 1) + number("RANK", 0), tasks * number("WORLD_SIZE", 1)


def _check_photos(runs: list[Run], root: Path) -> None:
    """Finished runs must not pass for runs on other photos, such as the rest of a data set."""
    surveys: dict[tuple[Any, ...], dict[str, str]] = {}
    for run in runs:
        folder, s = root / run.name, settings.complete(run.values)
        if (folder / "photos.json").exists():
            if (key := (s.dataset, s.data_dir, bool(s.val_fraction))) not in surveys:
                whole, test = data.load(s.dataset, s.data_dir)
                surveys[key] = survey(whole, test) if test and not s.val_fraction else survey(whole)
            changed = differences(json.loads((folder / "photos.json").read_bytes()), surveys[key])
        else:  # The first release kept no hashes, so only the place can be checked.
            before, now = options.read_yaml(folder / "config.yaml"), run_folder.record(vars(s))
            moved = [name for name in ("dataset", "data_dir") if before[name] != now[name]]
            changed = ", ".join(f"{name} was {before[name]}" for name in moved)
            console.note(f"{folder} has no photos.json, so a change to its photos would not show.")
        if changed:
            raise ValueError(
                f"{folder} ran on other images ({changed}). Undo that, or choose another --out."
            )


def _note_older(runs: list[Run], root: Path) -> None:
    origin = functools.cache(run_folder.origin)
    for run in runs:
        path, now = root / run.name / "origin.json", origin(run.values.get("weights", "none"))
        then = json.loads(path.read_bytes()) if path.exists() else {}
        older = [name for name, digest in now.items() if digest and then.get(name) != digest]
        if older and path.with_name("config.yaml").exists():
            console.note(f"{path.parent} is older than the {' and the '.join(older)}.")


def _carry_out(run: Run, root: Path) -> None:
    """In a process of its own, so that no crash of one run can stop the next."""
    folder, flags = root / run.name, run.flags(root)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "failed.txt").unlink(missing_ok=True)
    gpus = torch.cuda.device_count() if "LOCAL_RANK" in os.environ else 0
    if gpus and run.values.get("device", "auto") in ("auto", "cuda"):
        flags += ["--device", f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"]
    with open(folder / "log.txt", "wb") as log:
        try:
            code = subprocess.call([sys.executable, train.__file__, *flags], stdout=log, stderr=log)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The same command goes on from here.") from None
    if code:
        last = (folder / "log.txt").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        (folder / "failed.txt").write_text(f"exit status {code}: {last}", "utf-8")
        print(f"failed: {run.name}: {last}", file=sys.stderr)


def _record(run: Run, root: Path) -> dict[str, Any]:
    """All that the report needs from a run, small enough to keep in git."""
    folder = root / run.name
    record = {
        "settings": run.identity,
        "seed": run.values["seed"],
        "paper": run.paper,
        "baseline": run.baseline,
    }
    if run.compare:
        record["compare"] = run.compare
    if (folder / "predictions.csv").exists():
        with open(folder / "predictions.csv", encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        images = json.dumps([(row["image"], row["label"]) for row in rows])
        record |= {
            "split": history[-1]["split"],
            "loss": history[-1]["loss"],
            "curve": [round(e["top1"], 2) if "top1" in e else None for e in history],
            "images": hashlib.sha256(images.encode()).hexdigest()[:8],
            "correct": "".join(row["correct"] for row in rows),
        }
    elif (folder / "failed.txt").exists():
        record["failure"] = (folder / "failed.txt").read_text("utf-8")
    return record


@console.plain_errors()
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
    args, rest = parser.parse_known_args(argv)
    runs = expand(args.grid, args.seeds, options.given(settings.Settings, rest, {}))
    if args.dry_run:
        print("\n".join(console.command("train", *run.flags(args.out)) for run in runs))
        return

    index, processes = _share()
    mine = [] if args.report_only else runs[index::processes]
    _note_older(runs if args.report_only else mine, args.out)
    if finished := [run for run in mine if (args.out / run.name / "predictions.csv").exists()]:
        _check_photos(finished, args.out)
        console.say(
            f"Reusing {len(finished)} of {len(mine)} runs, which have finished. To redo them, "
            f"delete their folders in {args.out}, or choose another --out."
        )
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
    while (records := [_record(run, args.out) for run in runs]) != written:
        text, written = report.write(records, stem), records
    console.show(text)
    # torchrun kills every process once one fails, so under it failures show in the report alone.
    if any("failure" in record for record in records) and "LOCAL_RANK" not in os.environ:
        raise ValueError("some runs failed: see the report. The same command tries them again.")


if __name__ == "__main__":
    main()
