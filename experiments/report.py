"""Runs -> a table of paired comparisons.

    python -m experiments.report runs/cls runs/spc       compares any finished runs
    python -m experiments.report docs/results/cars.jsonl

experiments.tables calls this, and keeps what it needs of a grid's runs in NAME.jsonl. From that
file alone, the second form makes the Markdown, the CSV file and the plots again.
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments import group_report
from experiments.intervals import between, mean_interval
from experiments.records import (
    ALWAYS,
    OPTIONS,
    UNSTATED,
    Record,
    identity,
    ignored,
    label,
    results,
    right,
    stored_settings,
)
from support.console import show
from support.datasets import OFFICIAL
from support.errors import InputError, plain_errors
from support.files import atomic, user_path
from support.flags import Values
from support.tables import by_column, escape, table, write_csv
from weights_convert import SHAPE
from workflow.defaults import PAPER


class _Lead(NamedTuple):
    """How far a model is above a baseline, on the same images with the same seeds."""

    baseline: "_Cell"
    pairs: list[np.ndarray]  # for each seed, the difference on each image
    mean: float
    half: float  # of the width of its 95% interval


@dataclass(eq=False)
class _Cell:
    """One setting, with its runs under all seeds."""

    settings: Values
    runs: list[Record]
    label: str = ""  # the variant, with whatever else sets it apart in this grid
    is_older: bool = False  # whether some of its runs were made by another version of the code
    leads: dict[str, _Lead] = field(default_factory=dict)  # by the baseline's name

    @property
    def done(self) -> dict[int, Record]:
        return {run["seed"]: run for run in self.runs if "correct" in run}

    @property
    def compare(self) -> list[str]:
        """A grid that tunes each model by itself names the few settings that must agree."""
        return self.runs[0].get("compare", [])

    def value(self, name: str) -> Any:
        return self.settings.get(name, UNSTATED.get(name))

    @cached_property
    def unused(self) -> set[str]:
        """The settings that the variant doesn't read, or that follow from the others."""
        return {*ignored(self.settings["variant"]), *self.runs[0].get("automatic", ())}

    @property
    def departures(self) -> list[str]:
        """How its recipe and its data differ from the paper's."""
        s = UNSTATED | self.settings
        skip = {*ALWAYS, "precision", *ignored(s["variant"]), *SHAPE * (s["weights"] != "none")}
        skip |= {"weights"} if s["weights"] == "augreg" else set()  # The paper doesn't say which.
        found = [f"{n} {s[n]}" for n in s if n not in skip and s[n] != PAPER.get(n)]
        if s["dataset"] not in OFFICIAL:
            return [*found, f"the data {s['dataset']}"]
        counts = {len(run["correct"]) for run in self.done.values()} - {OFFICIAL[s["dataset"]][2]}
        return found + [f"only {count:,} scored photos of {s['dataset']}" for count in counts]

    def differences(self, other: "_Cell") -> set[str]:
        shared = (self.settings | other.settings).keys() - self.unused - other.unused
        return {name for name in self.compare or shared if self.value(name) != other.value(name)}

    @property
    def accuracies(self) -> list[float]:
        return [float(right(run).mean()) for run in self.done.values()]


def _cells(records: list[Record]) -> list[_Cell]:
    found: dict[str, _Cell] = {}
    for record in records:
        key = json.dumps(record["settings"], sort_keys=True)
        found.setdefault(key, _Cell(record["settings"], [])).runs.append(record)
    datasets = list(dict.fromkeys(cell.settings["dataset"] for cell in found.values()))
    cells = sorted(found.values(), key=lambda cell: datasets.index(cell.settings["dataset"]))

    names = sorted({name for cell in cells for name in cell.settings} - {*ALWAYS, *OPTIONS})
    varying = [n for n in names if len({c.value(n) for c in cells if n not in c.unused}) > 1]
    recipes = defaultdict(list)  # Only cells of one recipe can be compared.
    finished = [record for record in records if "correct" in record]
    newest = min(finished, key=lambda record: record.get("older", False), default={}).get("code")
    for cell in cells:
        cell.label = _label(cell, varying)
        cell.is_older = any(run.get("code") != newest for run in cell.done.values())
        recipe = cell.compare or sorted({"dataset", *varying} - cell.unused - {"freeze"})
        recipes[repr([cell.value(name) for name in recipe])].append(cell)
    for cell, alike in ((cell, same) for same in recipes.values() for cell in same):
        for name, other in _baselines(cell, alike).items():
            same = [
                s
                for s, run in cell.done.items()
                if other.done.get(s, {}).get("images") == run["images"]
            ]
            pairs = [right(cell.done[seed]) - right(other.done[seed]) for seed in same]
            if len({len(pair) for pair in pairs}) == 1:
                cell.leads[name] = _Lead(other, pairs, *mean_interval(pairs))
    return cells


def _label(cell: _Cell, varying: list[str]) -> str:
    """The model's label, and the settings of its recipe that differ within this report."""
    words, typed = [label(cell.settings)], cell.runs[0].get("typed")
    for name in varying:
        value = cell.value(name)
        if name in cell.unused or (cell.compare and name not in cell.compare and not typed):
            continue
        if PAPER.get(name) is False:  # A switch is named only when it is on.
            if value:
                words.append(name)
        elif name != "freeze" or value != cell.settings.get("layer"):
            words.append(f"{name}={value}")
    return " ".join(words)


def _baselines(cell: _Cell, cells: list[_Cell]) -> dict[str, _Cell]:
    """What to compare `cell` with, by name: the nearest `cls`, and each baseline of its recipe."""
    found, variant, layer = dict[str, _Cell](), cell.settings["variant"], cell.settings.get("layer")
    rivals = [c for c in cells if c.settings["variant"] == "cls" or c.runs[0]["baseline"]]
    for other in sorted(rivals, key=lambda other: len(cell.differences(other))):
        theirs, marks, allowed = other.settings["variant"], other.runs[0], {"variant", *OPTIONS}
        if theirs == "cls" and layer == cell.value("freeze") < other.value("freeze"):
            allowed.add("freeze")  # It stopped at the pooling.
        if other is cell or cell.differences(other) - (set() if cell.compare else allowed):
            continue
        same_layer = layer is None or other.settings.get("layer", layer) == layer
        if marks.get("typed"):
            found |= {other.label: other} if marks["baseline"] else {}
        elif theirs == "cls" != variant or (marks["baseline"] and cell.compare):
            found.setdefault(theirs, other)
        elif marks["baseline"] and same_layer and variant not in ("cls", "cls8"):
            found.setdefault(other.label, other)
    return dict(sorted(found.items(), key=lambda item: rivals.index(item[1])))


def _row(cell: _Cell) -> dict[str, Any]:
    """A setting's figures, by their columns in the CSV file."""
    first, scores = next(iter(cell.done.values()), {}), cell.accuracies
    row = {
        "dataset": cell.settings["dataset"],
        "split": first.get("split"),
        "images": len(first.get("correct", "")) or None,
        "model": cell.label,
        "layer": cell.settings.get("layer"),
        "finished": len(scores),
        "planned": len(cell.runs),
        "failed": sum("failure" in run for run in cell.runs),
        "skipped": sum(run.get("skipped", 0) for run in cell.runs),
        "top1": float(np.mean(scores)) if scores else None,
        "sd": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
        "paper": cell.runs[0]["paper"],
        "other code": cell.is_older,
        "as published": not cell.departures,
        "seeds with cls": len(cell.leads["cls"].pairs) if "cls" in cell.leads else None,
    }
    for name, lead in cell.leads.items():
        low, high = between(lead.mean, lead.half, -100, 100)
        row |= {f"minus {name}": lead.mean, f"minus {name} low": low, f"minus {name} high": high}
        if name == "cls" and row["paper"] and (theirs := lead.baseline.runs[0]["paper"]):
            row["paper minus cls"] = claim = round(row["paper"] - theirs, 2)
            if not cell.departures + lead.baseline.departures:  # Only then can we judge the paper.
                row["paper inside"] = low <= claim <= high
    return row


def _line(cell: _Cell) -> dict[str, str]:
    """The same figures, by their columns in the Markdown table."""
    row = _row(cell)
    seeds = str(row["finished"])
    seeds += f" of {row['planned']}" if row["finished"] < row["planned"] else ""
    seeds += f", {row['failed']} failed" if row["failed"] else ""
    seeds += f", {row['skipped']} batches skipped" if row["skipped"] else ""
    top1 = "failed" if row["failed"] else "not run"
    if row["finished"]:
        top1 = f"{row['top1']:.2f}" + ("" if row["sd"] is None else f" ± {row['sd']:.2f}")
    images = f" ({row['images']} {row['split']})" if row["images"] else ""
    line = {
        "Data (images)": escape(row["dataset"]) + images,
        "Model": escape(row["model"]) + "‡" * cell.is_older,
        "Layer": "" if row["layer"] is None else str(row["layer"]),
        "Seeds": seeds,
        "Top-1 ± s.d.": top1,
    }
    for name, lead in cell.leads.items():
        low, high = row[f"minus {name} low"], row[f"minus {name} high"]
        text = f"{lead.mean:+.2f} [{low:+.2f}, {high:+.2f}]" + "†" * (len(lead.pairs) == 1)
        line[f"Minus {escape(name)}"] = f"**{text}**" if abs(lead.mean) > lead.half else text
    if row["paper"]:
        line["Paper"] = f"{row['paper']:.2f}"
    if "paper minus cls" in row:
        line["Paper, minus cls"] = f"{row['paper minus cls']:+.2f}"
    if "paper inside" in row:
        place = "inside" if row["paper inside"] else "outside"
        line["Paper, minus cls"] += f", {place} our interval"
    return line


def _notes(cells: list[_Cell]) -> list[str]:
    leads = [(cell, name, lead) for cell in cells for name, lead in cell.leads.items()]
    clear = {frozenset([cell, x.baseline]): abs(x.mean) > x.half for cell, _, x in leads}
    legend = (
        "Top-1 is the percentage of images that are right, as a mean ± its standard deviation over "
        "seeds. `cls` is the plain ViT. Layer is the number of blocks before a variant's own step. "
        "Differences are in points, with paired 95% intervals over seeds and images. "
        f"{sum(clear.values())} of {len(clear)} exclude zero (bold), counting each pair once. "
        "Even between equally good models, one interval in twenty does."
    )
    notes = [legend] if leads else []
    if any(len(lead.pairs) == 1 for *_, lead in leads):
        notes.append("† One seed: the interval counts the images alone, and is too narrow.")
    if any(run.get("skipped") for cell in cells for run in cell.runs):
        notes.append(
            "A batch is skipped if it isn't finite. In float16, about ten a run are normal."
        )
    if any(cell.is_older for cell in cells):
        notes.append("‡ Some of this row's runs were made by another version of the code.")
    for cell in cells:
        dataset = escape(cell.settings["dataset"])
        if cell.settings["variant"] == "auto" and cell.done:
            chosen = " and ".join(sorted({run["variant"] for run in cell.done.values()}))
            notes.append(f"On {dataset}, auto chose {chosen}.")
        for run in cell.runs:
            which = f"{dataset}, {escape(cell.label)}, seed {run['seed']}"
            if "failure" in run:
                notes.append(f"Failed: {which}: {escape(run['failure'])}")
    scored = {(c.settings["dataset"], run["images"]) for c in cells for run in c.done.values()}
    if len(scored) > len(dict(scored)):
        notes.append("Some runs on one data set were scored on other images, and are not paired.")
    return notes


def markdown(records: list[Record]) -> str:
    cells, groups = _cells(records), []
    layers = Counter(name for name, _ in {(c.label, c.settings.get("layer")) for c in cells})
    for cell in cells:
        name = cell.label + f" at layer {cell.value('layer')}" * (layers[cell.label] > 1)
        baselines = {name: lead.baseline.done for name, lead in cell.leads.items()}
        groups.append(group_report.Model(cell.settings["dataset"], name, cell.done, baselines))
    counts = Counter(each for cell in cells for each in cell.departures)
    listed = [each + " (in some rows)" * (n < len(cells)) for each, n in counts.items()]
    opening = f"Unlike the paper's, these runs have {escape(', '.join(listed))}."
    opening = opening if listed else "These runs have the paper's recipe and data."
    text = f"{opening}\n\n" + table(*by_column([_line(cell) for cell in cells], last="Paper"))
    return text + "".join(f"\n{note}\n" for note in _notes(cells)) + group_report.markdown(groups)


def write(records: list[Record], stem: Path) -> None:
    """Write STEM.jsonl, .md, .csv and .png."""
    from experiments import report_picture  # Only this needs matplotlib.

    figures = [_row(cell) for cell in _cells(records)]
    header, rows = by_column(figures, last="paper ")
    rounded = [[round(x, 3) if isinstance(x, float) else x for x in row] for row in rows]
    write_csv(Path(f"{stem}.csv"), [header, *rounded], newline="\n")
    with atomic(Path(f"{stem}.jsonl")) as runs, atomic(Path(f"{stem}.md")) as page:
        runs.write("".join(json.dumps(record) + "\n" for record in records).encode())
        page.write(markdown(records).encode())
    with atomic(Path(f"{stem}.png")) as picture:
        report_picture.draw(figures).savefig(picture, format="png", dpi=120)


def _typed(folders: list[Path]) -> list[Record]:
    """Records of runs that no grid made. Each is compared with the first one's setting."""
    records: list[Record] = []
    for folder in folders:
        if not (folder / "predictions.csv").exists():
            raise InputError(f"{folder} is not the folder of a finished run.")
        s = stored_settings(folder)
        record = {"settings": identity(s), "seed": s["seed"]}
        if any(record.items() <= other.items() for other in records):
            raise InputError(
                f"{folder} has the settings and the seed of another run. Leave one out."
            )
        record |= {"baseline": not records or record["settings"] == records[0]["settings"]}
        record |= {"paper": None, "typed": True, "compare": ["dataset"]}
        records.append(record | {"automatic": SHAPE * (s["weights"] != "none")} | results(folder))
    return records


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare runs, photo by photo and seed by seed.")
    parser.add_argument("runs", nargs="+", type=user_path, help="runs' folders, or a grid's .jsonl")
    paths = parser.parse_args(argv).runs
    if len(paths) > 1 or paths[0].is_dir():
        show(markdown(_typed(paths)))
        return
    try:
        records = [json.loads(line) for line in paths[0].read_bytes().splitlines() if line.strip()]
        show(markdown(records))
    except (ValueError, KeyError, TypeError, IndexError):
        raise InputError(f"{paths[0]} is not a file of runs from experiments.tables.") from None
    write(records, paths[0].with_suffix(""))


if __name__ == "__main__":
    main()
