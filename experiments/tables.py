"""Run a grid of train.py settings over several seeds, and report it with error bars.

    python -m experiments.tables configs/table1.yaml --seeds 0 1 2

Each run is one train.py command with a folder of its own, named after its settings. That folder
is all the bookkeeping there is: a run with predictions is finished, any other is resumed, and
processes that share a grid need only agree on who takes which run. docs/grids.md has the format.
"""

import argparse
import csv
import hashlib
import itertools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import settings
import train
from experiments import report
from settings import Settings


@dataclass
class _Run:
    values: dict[str, Any]  # the train.py settings that the grid names, seed included
    paper: float | None
    baseline: bool

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the result, apart from the seed: the settings that are not defaults."""
        plain = self.values.get("variant") in ("cls", "cls8")
        ignored = ("seed", *train._PORTABLE, *(report._MODULE if plain else ()))
        named = {
            name: self.values.get(name, getattr(Settings, name))
            for name in ("dataset", "variant", *(() if plain else ("layer",)))
        }
        return named | {
            name: value
            for name, value in sorted(self.values.items())
            if name not in ignored and value != getattr(Settings, name)
        }

    @property
    def name(self) -> str:
        identity = self.identity
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
        words = [Path(identity["dataset"]).name, identity["variant"], identity.get("layer"), digest]
        return "-".join(str(w) for w in words if w is not None) + f"-seed{self.values['seed']}"

    def flags(self, root: Path) -> list[str]:
        return settings._flags({**self.values, "out": root / self.name, "resume": True})


def _expand(path: str, seeds: list[str] | None, overrides: dict[str, Any]) -> list[_Run]:
    """Every run of a grid. A list of values is an axis; several lists give every combination."""
    grid = settings._read_yaml(path)
    entries = grid.pop("runs", [{}])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{path}: runs must be a list of lines like `- {{variant: cls}}`.")
    runs: dict[str, _Run] = {}
    for entry in ({**grid, **entry} for entry in entries):
        recipe = settings._read_yaml(str(entry.pop("config"))) if "config" in entry else {}
        baseline = str(entry.pop("baseline", "")).lower() in ("true", "yes", "on")
        listed = _listed(entry.pop("seeds", entry.pop("seed", recipe.get("seed", 0))))
        figures = _listed(entry.pop("paper", []))
        cells = list(itertools.product(*map(_listed, entry.values())))
        if figures and len(figures) != len(cells):
            raise ValueError(f"{path}: {len(figures)} paper figures for {len(cells)} settings.")
        for (cell, figure), seed in itertools.product(
            itertools.zip_longest(cells, figures), seeds or listed
        ):
            own = settings._convert(
                {**recipe, **dict(zip(entry, cell, strict=True)), "seed": seed}, f"{path}: "
            )
            run = _Run(own | overrides, float(figure) if figure else None, baseline)
            # The paper's figure belongs to one data set, variant and layer.
            before = _Run(own, None, False).identity
            if any(run.identity.get(key) != before.get(key) for key in report._ALWAYS):
                run.paper = None
            if run.name not in runs or run.paper is not None:
                runs[run.name] = run
    problems = []
    for run in runs.values():
        try:
            Settings(**run.values)
            return list(runs.values())  # Runs that can't work will show as failures.
        except ValueError as error:
            problems.append(str(error))
    raise ValueError(problems[0] if problems else f"{path} holds no runs.")


def _listed(value: Any) -> list[Any]:
    return [x for item in value for x in _listed(item)] if isinstance(value, list) else [value]


def _share() -> tuple[int, int]:
    """Which of how many processes this is, under torchrun, a Slurm job array, or both."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    offset = number("SLURM_ARRAY_TASK_ID", 0) - number("SLURM_ARRAY_TASK_MIN", 0)
    task, tasks = offset // number("SLURM_ARRAY_TASK_STEP", 1), number("SLURM_ARRAY_TASK_COUNT", 1)
    if task >= tasks:
        raise ValueError("the Slurm array has gaps, so runs can't be shared out. Use --array=0-N.")
    return task * number("WORLD_SIZE", 1) + number("RANK", 0), tasks * number("WORLD_SIZE", 1)


def _check_data(run: _Run, root: Path) -> None:
    """A finished run on a slice of a data set must not pass for a run on the whole."""
    if (root / run.name / "predictions.csv").exists():
        before = settings._read_yaml(root / run.name / "config.yaml")
        now = train._record(Settings(**run.values))
        for name in ("dataset", "data_dir"):
            if before[name] != now[name]:
                raise ValueError(
                    f"{root / run.name} ran with {name} {before[name]}, not "
                    f"{now[name]}. Undo that, or choose another --out."
                )


def _carry_out(run: _Run, root: Path) -> None:
    """In a process of its own, so that no crash of one run can stop the next."""
    folder, flags = root / run.name, run.flags(root)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "failed.txt").unlink(missing_ok=True)
    if (
        "LOCAL_RANK" in os.environ
        and run.values.get("device", "auto") in ("auto", "cuda")
        and (gpus := torch.cuda.device_count())
    ):
        flags += ["--device", f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}"]
    with open(folder / "log.txt", "wb") as log:
        code = subprocess.call([sys.executable, train.__file__, *flags], stdout=log, stderr=log)
    if code:
        last = (folder / "log.txt").read_text("utf-8", "replace").strip().rpartition("\n")[2]
        (folder / "failed.txt").write_text(f"exit status {code}: {last}", "utf-8")
        print(f"failed: {run.name}: {last}", file=sys.stderr)


def _record(run: _Run, root: Path) -> dict[str, Any]:
    """All that the report needs from a run, small enough to keep in git."""
    folder = root / run.name
    record = {
        "settings": run.identity,
        "seed": run.values["seed"],
        "paper": run.paper,
        "baseline": run.baseline,
    }
    if (folder / "predictions.csv").exists():
        with open(folder / "predictions.csv", encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        images = json.dumps([(row["image"], row["label"]) for row in rows])
        record |= {
            "split": history[-1]["split"],
            "curve": [round(e["top1"], 2) for e in history],
            "images": hashlib.sha256(images.encode()).hexdigest()[:8],
            "correct": "".join(row["correct"] for row in rows),
        }
    elif (folder / "failed.txt").exists():
        record["failure"] = (folder / "failed.txt").read_text("utf-8")
    return record


def _main(argv: list[str] | None) -> None:
    parser = argparse.ArgumentParser(
        description="Run a grid of train.py settings, and report it.",
        epilog="Any other train.py flag overrides the grid.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("grid", help="a YAML file of train.py settings; give it first")
    add("--seeds", nargs="+", help="repeat every setting with these (default: the grid's)")
    add("--out", type=Path, default="runs/grids", help="holds the runs (default: runs/grids)")
    add("--report-dir", type=Path, help="where the report goes (default: --out)")
    add("--dry-run", action="store_true", help="only print the commands (default: off)")
    add("--report-only", action="store_true", help="report what has finished (default: off)")
    add("--keep-checkpoints", action="store_true", help="of finished runs (default: delete them)")
    args, rest = parser.parse_known_args(argv)
    runs = _expand(args.grid, args.seeds, settings._given(rest))
    if args.dry_run:
        print("\n".join(settings._command("train.py", *run.flags(args.out)) for run in runs))
        return

    index, processes = _share()
    mine = [] if args.report_only else runs[index::processes]
    for run in mine:
        _check_data(run, args.out)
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
    print(text)
    # torchrun kills every process once one fails, so under it failures show in the report alone.
    if any("failure" in record for record in records) and "LOCAL_RANK" not in os.environ:
        sys.exit("error: some runs failed. The report says why; the same command tries them again.")


def main(argv: list[str] | None = None) -> None:
    try:
        _main(argv)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")


if __name__ == "__main__":
    main()
