"""Runs -> a table of paired comparisons.

    python -m experiments.report runs/cls runs/spc       compares any finished runs
    python -m experiments.report docs/results/cars.jsonl

experiments.tables calls this, and keeps what it needs of a grid's runs in NAME.jsonl. From that
file alone, the second form makes the Markdown, the CSV file and the plots again.
"""

import argparse
import csv
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments import group_report, labels
from experiments.group_report import right
from experiments.intervals import between, mean_interval, seeds_needed
from experiments.labels import ignored
from experiments.markdown import escape, table
from support.console import show
from support.errors import UserError, plain_errors
from support.files import atomic, user_path, write_csv
from support.scores import groups_of
from train import Settings
from weights_convert import SHAPE
from workflow import run_folder
from workflow.defaults import PORTABLE

PLAIN = ("cls", "cls8")
ALWAYS = ("dataset", "variant", "layer")  # the settings that every run is known by


def identity(s: dict[str, Any]) -> dict[str, Any]:
    """What decides a run's result, apart from the seed: where it leaves the paper's recipe."""
    skip = {"seed", *PORTABLE, *ignored(s["variant"])}
    differing = [name for name in sorted(s) if s[name] != getattr(Settings, name, None)]
    return {name: s[name] for name in (*ALWAYS, *differing) if name not in skip}


def results(folder: Path) -> dict[str, Any]:
    """All that a report needs from a finished run, small enough to keep in git."""
    with open(folder / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    images = json.dumps([(row["image"], row["label"]) for row in rows])
    groups = groups_of([row["image"] for row in rows], [row["label"] for row in rows])
    grouped = any("/" in group for group in groups)
    return (
        ({"groups": group_report.pack(groups)} if grouped else {})
        | {
            "variant": run_folder.require_settings(folder)[
                "variant"
            ],  # what `auto` turned out to be
            "split": history[-1]["split"],
            "loss": history[-1]["loss"],
            "curve": [round(e["top1"], 2) if "top1" in e else None for e in history],
            "images": hashlib.sha256(images.encode()).hexdigest()[:8],
            "correct": "".join(row["correct"] for row in rows),
        }
    )


@dataclass(eq=False)
class _Cell:
    """One setting, with its runs under all seeds."""

    settings: dict[str, Any]
    runs: list[dict[str, Any]]
    label: str = ""  # the variant, with whatever else sets it apart in this grid

    @property
    def done(self) -> dict[int, dict[str, Any]]:
        return {run["seed"]: run for run in self.runs if "correct" in run}

    @property
    def compare(self) -> list[str]:
        """A grid that tunes each model by itself names the few settings that must agree."""
        return self.runs[0].get("compare", [])

    def value(self, name: str) -> Any:
        return self.settings.get(name, getattr(Settings, name, None))

    def uses(self, name: str) -> bool:
        """Whether a setting counts: the variant reads it, and it doesn't follow from the others."""
        return name not in (*ignored(self.settings["variant"]), *self.runs[0].get("automatic", ()))

    def differences(self, other: "_Cell") -> set[str]:
        shared = [n for n in self.settings | other.settings if self.uses(n) and other.uses(n)]
        return {name for name in self.compare or shared if self.value(name) != other.value(name)}

    @property
    def accuracies(self) -> list[float]:
        return [float(right(run).mean()) for run in self.done.values()]


def _cells(records: list[dict[str, Any]]) -> list[_Cell]:
    found: dict[str, _Cell] = {}
    for record in records:
        key = json.dumps(record["settings"], sort_keys=True)
        found.setdefault(key, _Cell(record["settings"], [])).runs.append(record)
    datasets = [cell.settings["dataset"] for cell in found.values()]
    cells = sorted(found.values(), key=lambda cell: datasets.index(cell.settings["dataset"]))

    names = sorted(
        {name for cell in cells for name in cell.settings} - {*ALWAYS, *labels.options()}
    )
    varying = [n for n in names if len({cell.value(n) for cell in cells if cell.uses(n)}) > 1]
    for cell in cells:
        cell.label = _label(cell, varying)
    return cells


def _label(cell: _Cell, varying: list[str]) -> str:
    """The model's label, and the settings of its recipe that differ within this report."""
    words, typed = [labels.label(cell.settings)], cell.runs[0].get("typed")
    for name in varying:
        value = cell.value(name)
        if not cell.uses(name) or (cell.compare and name not in cell.compare and not typed):
            continue
        if getattr(Settings, name, None) is False:  # A switch is named only when it is on.
            if value:
                words.append(name)
        elif name != "freeze" or value != cell.settings.get("layer"):
            words.append(f"{name}={value}")
    return " ".join(words)


def _baselines(cell: _Cell, cells: list[_Cell]) -> dict[str, _Cell]:
    """What to compare `cell` with, by name: the nearest `cls`, and each baseline of its recipe."""
    found, variant, layer = dict[str, _Cell](), cell.settings["variant"], cell.settings.get("layer")
    for other in sorted(cells, key=lambda other: len(cell.differences(other))):
        theirs, marks, allowed = (
            other.settings["variant"],
            other.runs[0],
            {"variant", *labels.options()},
        )
        if theirs == "cls" and layer == cell.value("freeze") < other.value("freeze"):
            allowed.add("freeze")  # It stopped at the pooling.
        if other is cell or cell.differences(other) - (set() if cell.compare else allowed):
            continue
        same_layer = layer is None or other.settings.get("layer", layer) == layer
        if marks.get("typed"):
            found |= {other.label: other} if marks["baseline"] else {}
        elif theirs == "cls" != variant or (marks["baseline"] and cell.compare):
            found.setdefault(theirs, other)
        elif marks["baseline"] and same_layer and variant not in PLAIN:
            found.setdefault(other.label, other)
    return dict(sorted(found.items(), key=lambda item: cells.index(item[1])))


def _rows(cells: list[_Cell]) -> list[dict[str, Any]]:
    """A row of figures per setting. "versus" maps a baseline to (difference, half-width, seeds),
    and "pairs" tells for each pair of settings whether its interval excludes zero."""
    rows = []
    for cell in cells:
        versus, decided, open_questions = {}, {}, []
        for name, other in _baselines(cell, cells).items():
            pairs = [
                right(run) - right(other.done[seed])
                for seed, run in cell.done.items()
                if other.done.get(seed, {}).get("images") == run["images"]
            ]
            if pairs and len({len(pair) for pair in pairs}) == 1:
                mean, half = mean_interval(pairs)
                versus[name] = (mean, half, len(pairs))
                decided[frozenset([cell, other])] = abs(mean) > half
                if len(pairs) > 1 and half > abs(mean):
                    open_questions.append((half, _advice(cell, name, pairs)))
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
            "top1": float(np.mean(scores)) if scores else None,
            "sd": float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
            "paper": cell.runs[0]["paper"],
            "versus": versus,
            "pairs": decided,
            "advice": open_questions,
        }
        rows.append(row)
    return rows


def _advice(cell: _Cell, baseline: str, pairs: list[np.ndarray]) -> str:
    """What it would take to settle a difference whose interval holds zero."""
    seeds = seeds_needed(pairs)
    needed = f"about {seeds} seeds" if seeds else "more test images, since 100 seeds would not do"
    layer = f" at layer {cell.settings['layer']}" if "layer" in cell.settings else ""
    return escape(f"{cell.label}{layer} against {baseline} on {cell.settings['dataset']}, {needed}")


def _difference(mean: float, half: float, seeds: int) -> str:
    low, high = between(mean, half, -100, 100)
    text = f"{mean:+.2f} [{low:+.2f}, {high:+.2f}]"
    if seeds == 1:
        text += "†"
    return f"**{text}**" if abs(mean) > half else text


def _line(row: dict[str, Any], baselines: list[str]) -> list[str]:
    dataset, seeds = escape(row["dataset"]), str(row["finished"])
    if row["images"]:
        dataset += f" ({row['images']} {row['split']})"
    if row["finished"] < row["planned"]:
        seeds += f" of {row['planned']}"
    if row["failed"]:
        seeds += f", {row['failed']} failed"
    top1 = "failed" if row["failed"] else "not run"
    if row["finished"]:
        top1 = f"{row['top1']:.2f}"
    if row["sd"] is not None:
        top1 += f" ± {row['sd']:.2f}"
    layer = "" if row["layer"] is None else str(row["layer"])
    versus = [_difference(*row["versus"][b]) if b in row["versus"] else "" for b in baselines]
    return [dataset, escape(row["model"]), layer, seeds, top1, *versus]


def markdown(records: list[dict[str, Any]]) -> str:
    rows = _rows(cells := _cells(records))
    baselines = list(dict.fromkeys(name for row in rows for name in row["versus"]))
    with_paper = any(row["paper"] for row in rows)

    header = ["Data (images)", "Model", "Layer", "Seeds", "Top-1 ± s.d."]
    header += [f"Minus {escape(name)}" for name in baselines]
    lines = [_line(row, baselines) for row in rows]
    if with_paper:
        header.append("Paper")
        for line, row in zip(lines, rows, strict=True):
            line.append(f"{row['paper']:.2f}" if row["paper"] else "")
    pairs = {pair: clear for row in rows for pair, clear in row["pairs"].items()}
    legend = (
        "Top-1 is the percentage of images that are right, as a mean ± its standard deviation over "
        "seeds. `cls` is the plain ViT. Layer is the number of blocks before a variant's own step. "
        "Differences are in points, with paired 95% intervals over seeds and images. "
        f"{sum(pairs.values())} of {len(pairs)} exclude zero (bold), counting each pair once; "
        f"with no real differences, about {0.05 * len(pairs):.1f} would."
    )
    notes = [legend] if pairs else []
    if any(seeds == 1 for row in rows for *_, seeds in row["versus"].values()):
        notes.append("† One seed: the interval counts the images alone, and is too narrow.")
    if widest := sorted((each for row in rows for each in row["advice"]), reverse=True)[:3]:
        listed = "; ".join(text for _, text in widest)
        notes.append(f"To settle the least certain differences, if they stay as large: {listed}.")
    for cell in cells:
        if cell.settings["variant"] == "auto" and cell.done:
            chosen = " and ".join(sorted({run["variant"] for run in cell.done.values()}))
            notes.append(f"On {escape(cell.settings['dataset'])}, auto chose {chosen}.")
    scored = {(c.settings["dataset"], run["images"]) for c in cells for run in c.done.values()}
    if len(scored) > len(dict(scored)):
        notes.append("Some runs on one data set were scored on other images, and are not paired.")
    if with_paper:
        notes.append("The paper's figures are for its own recipe, on the full data sets.")
    notes += [
        f"Failed: {escape(cell.settings['dataset'])}, {escape(cell.label)}, seed "
        f"{run['seed']}: {escape(run['failure'])}"
        for cell in cells
        for run in cell.runs
        if "failure" in run
    ]
    text = table(header, lines) + "".join(f"\n{note}\n" for note in notes)
    return text + group_report.markdown([_for_groups(cell, cells) for cell in cells])


def _for_groups(cell: _Cell, cells: list[_Cell]) -> group_report.Model:
    layers = {c.settings.get("layer") for c in cells if c.label == cell.label}
    label = f"{cell.label} at layer {cell.settings['layer']}" if len(layers) > 1 else cell.label
    baselines = {name: other.done for name, other in _baselines(cell, cells).items()}
    return group_report.Model(cell.settings["dataset"], label, cell.done, baselines)


def _csv(rows: list[dict[str, Any]]) -> list[list[Any]]:
    flat = []
    for row in rows:
        fields = {
            key: value for key, value in row.items() if key not in ("versus", "pairs", "advice")
        }
        for name, (mean, half, _) in row["versus"].items():
            low, high = between(mean, half, -100, 100)
            for end, value in ("", mean), (" low", low), (" high", high):
                fields[f"minus {name}{end}"] = value
        flat.append({k: round(v, 3) if isinstance(v, float) else v for k, v in fields.items()})
    columns = list(dict.fromkeys(key for fields in flat for key in fields))
    return [columns, *([fields.get(column) for column in columns] for fields in flat)]


def _plot(cells: list[_Cell]) -> Any:
    """A row per data set: accuracy by layer on the left, learning curves on the right."""
    from experiments.pictures import Figure  # Only this needs matplotlib.

    cells = [cell for cell in cells if cell.done]
    datasets = list(dict.fromkeys(cell.settings["dataset"] for cell in cells))
    figure = Figure(figsize=(11, 3.6 * max(1, len(datasets))), layout="constrained")
    axes = figure.subplots(max(1, len(datasets)), 2, squeeze=False)
    for dataset, (by_layer, curves) in zip(datasets, axes, strict=False):
        series: dict[str, list[_Cell]] = {}
        for cell in (cell for cell in cells if cell.settings["dataset"] == dataset):
            series.setdefault(cell.label, []).append(cell)
            # An epoch that was not scored is None, and so NaN here.
            curve = np.array([run["curve"] for run in cell.done.values()], float).mean(0)
            scored = np.flatnonzero(np.isfinite(curve))
            layer = f", layer {cell.settings['layer']}" if "layer" in cell.settings else ""
            curves.plot(scored + 1, curve[scored], ".-", label=cell.label + layer)
        for i, (label, members) in enumerate(series.items()):
            means = [np.mean(cell.accuracies) for cell in members]
            if "layer" not in members[0].settings:
                by_layer.axhline(means[0], linestyle="--", color=f"C{i}", label=label)
                continue
            spread = [np.std(c.accuracies, ddof=min(1, len(c.done) - 1)) for c in members]
            places = [c.settings["layer"] + 0.3 * (i / len(series) - 0.5) for c in members]
            by_layer.errorbar(places, means, spread, fmt="o-", color=f"C{i}", label=label)
        layers = sorted({c.settings["layer"] for c in cells if "layer" in c.settings})
        by_layer.set(xlabel="layer (bars: s.d. over seeds)", xticks=layers)
        curves.set(xlabel="epoch")
        curves.locator_params(axis="x", integer=True)
        for axis in (by_layer, curves):
            axis.set_title(dataset, parse_math=False)
            axis.set_ylabel("top-1 (%)")
            if len(axis.get_legend_handles_labels()[1]) <= 20:  # More would cover the plots.
                axis.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def write(records: list[dict[str, Any]], stem: Path) -> None:
    """Write STEM.jsonl, .md, .csv and .png."""
    write_csv(Path(f"{stem}.csv"), _csv(_rows(_cells(records))), newline="\n")
    with atomic(Path(f"{stem}.jsonl")) as runs, atomic(Path(f"{stem}.md")) as page:
        runs.write("".join(json.dumps(record) + "\n" for record in records).encode())
        page.write(markdown(records).encode())
    with atomic(Path(f"{stem}.png")) as picture:
        _plot(_cells(records)).savefig(picture, format="png", dpi=80)


def _typed(folders: list[Path]) -> list[dict[str, Any]]:
    """Records of runs that no grid made. Each is compared with the first one's setting."""
    records: list[dict[str, Any]] = []
    for folder in folders:
        if not (folder / "predictions.csv").exists():
            raise UserError(f"{folder} is not the folder of a finished run.")
        s = vars(Settings()) | run_folder.require_settings(folder)
        record = {"settings": identity(s), "seed": s["seed"]}
        if any(record.items() <= other.items() for other in records):
            raise UserError(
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
        raise UserError(f"{paths[0]} is not a file of runs from experiments.tables.") from None
    write(records, paths[0].with_suffix(""))


if __name__ == "__main__":
    main()
