"""A grid's YAML file -> its runs. docs/grids.md has the format."""

import hashlib
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.report import ALWAYS
from settings import Settings, complete
from support import advice, console, options, weight_files
from support.run_folder import PORTABLE
from svdvit import POOLINGS

MAX_RUNS = 10_000


@dataclass
class Run:
    values: dict[str, Any]  # the train.py settings that the grid names, seed included
    paper: float | None
    baseline: bool
    compare: list[str]  # if any, the only settings on which it must agree with a baseline

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the result, apart from the seed: the settings that are not defaults."""
        variant = self.values.get("variant", Settings.variant)
        ignored, always = {"seed", *PORTABLE}, list(ALWAYS)
        if variant not in POOLINGS:
            ignored |= advice.ignored(variant)
            always.remove("layer")
        named = {name: self.values.get(name, getattr(Settings, name)) for name in always}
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
        return console.flags({**self.values, "out": root / self.name, "resume": True})


def expand(path: str, seeds: list[str] | None, overrides: dict[str, Any]) -> list[Run]:
    """Every run of a grid. A list of values is an axis; several lists give every combination."""
    grid = options.read_yaml(path)
    entries, compare = grid.pop("runs", [{}]), _listed(grid.pop("compare", []))
    if unknown := [name for name in compare if not hasattr(Settings, str(name))]:
        raise ValueError(f"{path}: there is no setting {unknown[0]!r} to compare by.")
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{path}: runs must be a list of lines like `- {{variant: cls}}`.")
    runs: dict[str, Run] = {}
    for entry in ({**grid, **entry} for entry in entries):
        recipe = options.read_yaml(str(entry.pop("config"))) if "config" in entry else {}
        baseline = str(entry.pop("baseline", "")).lower() in ("true", "yes", "on")
        listed = _listed(entry.pop("seeds", entry.pop("seed", recipe.get("seed", 0))))
        figures = _listed(entry.pop("paper", []))
        axes = [_listed(value) for value in entry.values()]
        if len(runs) + math.prod(map(len, [*axes, seeds or listed])) > MAX_RUNS:
            raise ValueError(f"{path} has more than {MAX_RUNS:,} runs. Split it.")
        cells = list(itertools.product(*axes))
        if figures and len(figures) != len(cells):
            raise ValueError(f"{path}: {len(figures)} paper figures for {len(cells)} settings.")
        with_figures = itertools.zip_longest(cells, figures)
        for (cell, figure), seed in itertools.product(with_figures, seeds or listed):
            texts = {**recipe, **dict(zip(entry, cell, strict=True)), "seed": seed}
            own = options.convert(Settings, texts, f"{path}: ")
            values = weight_files.inherited(own | overrides) | own | overrides
            run = Run(values, float(figure) if figure else None, baseline, compare)
            # The paper's figure belongs to one data set, variant and layer.
            before = Run(own, None, False, []).identity
            if any(run.identity.get(key) != before.get(key) for key in ALWAYS):
                run.paper = None
            if run.name not in runs or run.paper is not None:
                runs[run.name] = run
    problems = []
    for run in runs.values():
        try:
            complete(run.values)
            return list(runs.values())  # Runs that can't work will show as failures.
        except ValueError as error:
            problems.append(str(error))
    raise ValueError(problems[0] if problems else f"{path} holds no runs.")


def _listed(value: Any) -> list[Any]:
    return [x for item in value for x in _listed(item)] if isinstance(value, list) else [value]
