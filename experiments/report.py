"""A grid's runs -> a Markdown table, a CSV file and plots.

experiments.tables calls this, and keeps what it needs of the runs in NAME.jsonl. To make the
report again from that file alone:

    python -m experiments.report docs/results/variants.jsonl
"""

import argparse
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.intervals import mean_interval
from experiments.markdown import escape, table
from settings import Settings
from support.advice import OPTIONS, ignored
from support.console import plain_errors
from support.files import atomic, user_path, write_csv

PLAIN = ("cls", "cls8")
ALWAYS = ("dataset", "variant", "layer")  # the settings that every run is known by


@dataclass
class _Cell:
    """One setting, with its runs under all seeds."""

    settings: dict[str, Any]
    runs: list[dict[str, Any]]
    label: str = ""  # the variant, with whatever else sets it apart in this grid

    @property
    def done(self) -> dict[int, dict[str, Any]]:
        return {run["seed"]: run for run in self.runs if "correct" in run}

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings on which a run and its baseline must agree."""
        if self.compare:
            return {name: self.value(name) for name in self.compare}
        return {k: v for k, v in self.settings.items() if k not in ("variant", *OPTIONS)}

    @property
    def compare(self) -> list[str]:
        """A grid that tunes each model by itself names the few settings that must agree."""
        return self.runs[0].get("compare", [])

    def value(self, name: str) -> Any:
        return self.settings.get(name, getattr(Settings, name))

    def uses(self, name: str) -> bool:
        return name not in ignored(self.settings["variant"])

    @property
    def accuracies(self) -> list[float]:
        return [float(_correct(run).mean()) for run in self.done.values()]


def _correct(run: dict[str, Any]) -> np.ndarray:
    return np.array([100.0 * int(digit) for digit in run["correct"]])


def _cells(records: list[dict[str, Any]]) -> list[_Cell]:
    found: dict[str, _Cell] = {}
    for record in records:
        key = json.dumps(record["settings"], sort_keys=True)
        found.setdefault(key, _Cell(record["settings"], [])).runs.append(record)
    datasets = [cell.settings["dataset"] for cell in found.values()]
    cells = sorted(found.values(), key=lambda cell: datasets.index(cell.settings["dataset"]))

    names = sorted({name for cell in cells for name in cell.settings} - set(ALWAYS))
    varying = [n for n in names if len({cell.value(n) for cell in cells if cell.uses(n)}) > 1]
    for cell in cells:
        cell.label = _label(cell, varying)
    return cells


def _label(cell: _Cell, varying: list[str]) -> str:
    words = [cell.settings["variant"]]
    for name in varying:
        value = cell.value(name)
        if not cell.uses(name) or (cell.compare and name not in cell.compare):
            continue
        if getattr(Settings, name) is False:  # A switch is named only when it is on.
            if value:
                words.append(name)
        elif name != "freeze" or value != cell.settings.get("layer"):
            words.append(f"{name}={value}")
    return " ".join(words)


def _baseline_name(cell: _Cell, other: _Cell) -> str | None:
    """What to call `other` if `cell` is to be compared with it."""
    if other is cell or other.recipe != cell.recipe:
        return None
    if other.settings["variant"] == "cls":
        return "cls"
    if not other.runs[0]["baseline"]:
        return None
    if cell.compare:
        return other.settings["variant"]
    layers = {each.settings["layer"] for each in (cell, other) if "layer" in each.settings}
    return other.label if len(layers) < 2 and cell.settings["variant"] not in PLAIN else None


def _rows(cells: list[_Cell]) -> list[dict[str, Any]]:
    """A row of figures per setting. "versus" maps a baseline to (difference, half-width, seeds),
    and "pairs" tells for each pair of settings whether its interval excludes zero."""
    rows = []
    for cell in cells:
        versus, decided = {}, {}
        for other in cells:
            if (name := _baseline_name(cell, other)) is None:
                continue
            pairs = [
                _correct(run) - _correct(other.done[seed])
                for seed, run in cell.done.items()
                if other.done.get(seed, {}).get("images") == run["images"]
            ]
            if pairs and len({len(pair) for pair in pairs}) == 1:
                mean, half = mean_interval(pairs)
                versus[name] = (mean, half, len(pairs))
                decided[frozenset([id(cell), id(other)])] = abs(mean) > half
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
        }
        rows.append(row)
    return rows


def _difference(mean: float, half: float, seeds: int) -> str:
    text = f"{mean:+.2f} [{mean - half:+.2f}, {mean + half:+.2f}]"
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


def _markdown(rows: list[dict[str, Any]], cells: list[_Cell]) -> str:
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
        "Differences are in points, with paired 95% intervals over seeds and images. "
        f"{sum(pairs.values())} of {len(pairs)} exclude zero (bold), counting each pair once; "
        f"with no real differences, about {0.05 * len(pairs):.1f} would."
    )
    notes = [legend] if pairs else []
    if any(seeds == 1 for row in rows for *_, seeds in row["versus"].values()):
        notes.append("† One seed: the interval counts the images alone, and is too narrow.")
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
    return table(header, lines) + "".join(f"\n{note}\n" for note in notes)


def _csv(rows: list[dict[str, Any]]) -> list[list[Any]]:
    flat = []
    for row in rows:
        fields = {key: value for key, value in row.items() if key not in ("versus", "pairs")}
        for name, (mean, half, _) in row["versus"].items():
            for end, value in ("", mean), (" low", mean - half), (" high", mean + half):
                fields[f"minus {name}{end}"] = value
        flat.append({k: round(v, 3) if isinstance(v, float) else v for k, v in fields.items()})
    columns = list(dict.fromkeys(key for fields in flat for key in fields))
    return [columns, *([fields.get(column) for column in columns] for fields in flat)]


def _plot(cells: list[_Cell]) -> bytes:
    """A row per data set: accuracy by layer on the left, learning curves on the right."""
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
    figure.savefig(png := io.BytesIO(), format="png", dpi=80)
    return png.getvalue()


def write(records: list[dict[str, Any]], stem: Path) -> str:
    """Write STEM.jsonl, .md, .csv and .png, and return the Markdown."""
    cells = _cells(records)
    rows = _rows(cells)
    markdown = _markdown(rows, cells)
    files = {
        "jsonl": "".join(json.dumps(record) + "\n" for record in records).encode(),
        "md": markdown.encode(),
        "png": _plot(cells),
    }
    write_csv(Path(f"{stem}.csv"), _csv(rows), newline="\n")
    for suffix, content in files.items():
        with atomic(Path(f"{stem}.{suffix}")) as file:
            file.write(content)
    return markdown


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Make a grid's report again from its runs.")
    parser.add_argument("runs", type=user_path, help="a .jsonl file that experiments.tables wrote")
    path = parser.parse_args(argv).runs
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        print(write(records, path.with_suffix("")))
    except (ValueError, KeyError, TypeError, IndexError):
        raise ValueError(f"{path} is not a file of runs from experiments.tables.") from None


if __name__ == "__main__":
    main()
