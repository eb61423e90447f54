"""A grid's runs -> a Markdown table, a CSV file and plots.

experiments.tables calls this, and keeps what it needs of the runs in NAME.jsonl. To make the
report again from that file alone:

    python -m experiments.report docs/results/variants.jsonl
"""

import argparse
import csv
import io
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import train
from experiments.intervals import mean_interval
from settings import Settings

_ALWAYS = ("dataset", "variant", "layer")
# The settings that mean nothing to a plain ViT. A run's baseline agrees with it on all others.
_MODULE = (
    "layer",
    "rank",
    "ssva_tokens",
    "sketch_size",
    "iterations",
    "idrsvd_dim",
    "signs",
    "stop_gradient",
    "squared",
    "normalize",
)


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
        return {k: v for k, v in self.settings.items() if k not in ("variant", *_MODULE)}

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

    def value(cell: _Cell, name: str) -> Any:
        return cell.settings.get(name, getattr(Settings, name))

    def uses(cell: _Cell, name: str) -> bool:
        if name in _MODULE and name != "normalize":
            return "spc" in cell.settings["variant"]
        return name not in _MODULE or "layer" in cell.settings

    names = sorted({name for cell in cells for name in cell.settings} - set(_ALWAYS))
    for cell in cells:
        words = [cell.settings["variant"]]
        for name in names:
            values = {value(other, name) for other in cells if uses(other, name)}
            if (name in cell.settings or uses(cell, name)) and len(values) > 1:
                if getattr(Settings, name) is False:
                    words += [name] * value(cell, name)
                elif name != "freeze" or value(cell, name) != cell.settings.get("layer"):
                    words.append(f"{name}={value(cell, name)}")
        cell.label = " ".join(words)
    return cells


def _rows(cells: list[_Cell]) -> list[dict[str, Any]]:
    """A row of figures per setting. "versus" maps a baseline to (difference, half-width, seeds)."""
    rows = []
    for cell in cells:
        versus = {}
        for other in cells:
            plain = other.settings["variant"] == "cls"
            same_layer = other.settings.get("layer") == cell.settings.get("layer")
            if (
                other is cell
                or other.recipe != cell.recipe
                or not (plain or (other.runs[0]["baseline"] and same_layer))
            ):
                continue
            pairs = [
                _correct(run) - _correct(other.done[seed])
                for seed, run in cell.done.items()
                if other.done.get(seed, {}).get("images") == run["images"]
            ]
            if pairs and len({len(pair) for pair in pairs}) == 1:
                versus["cls" if plain else other.label] = (*mean_interval(pairs), len(pairs))
        first, scores = next(iter(cell.done.values()), {}), cell.accuracies
        rows.append(
            {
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
            }
        )
    return rows


def _escape(text: object) -> str:
    """A user's text, as Markdown that shows it unchanged."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(text).split()))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _markdown(rows: list[dict[str, Any]], cells: list[_Cell]) -> str:
    baselines = list(dict.fromkeys(name for row in rows for name in row["versus"]))
    with_paper = any(row["paper"] for row in rows)

    def difference(mean: float, half: float, seeds: int) -> str:
        text = f"{mean:+.2f} [{mean - half:+.2f}, {mean + half:+.2f}]" + "†" * (seeds == 1)
        return f"**{text}**" if abs(mean) > half else text

    lines = []
    for row in rows:
        top1 = "failed" if row["failed"] else "not run"
        if row["finished"]:
            top1 = f"{row['top1']:.2f}" + ("" if row["sd"] is None else f" ± {row['sd']:.2f}")
        seeds = f"{row['finished']}" + f" of {row['planned']}" * (row["finished"] < row["planned"])
        lines.append(
            [
                _escape(row["dataset"])
                + f" ({row['images']} {row['split']})" * bool(row["images"]),
                _escape(row["model"]),
                "" if row["layer"] is None else str(row["layer"]),
                seeds + f", {row['failed']} failed" * bool(row["failed"]),
                top1,
                *(difference(*row["versus"][b]) if b in row["versus"] else "" for b in baselines),
                *[f"{row['paper']:.2f}" if row["paper"] else ""] * with_paper,
            ]
        )
    header = [
        "Data (images)",
        "Model",
        "Layer",
        "Seeds",
        "Top-1 ± s.d.",
        *(f"Minus {_escape(name)}" for name in baselines),
        *["Paper"] * with_paper,
    ]
    intervals = [interval for row in rows for interval in row["versus"].values()]
    notes = [
        "Differences are in points, with paired 95% intervals over seeds and images. "
        f"{sum(abs(mean) > half for mean, half, _ in intervals)} of {len(intervals)} exclude "
        f"zero (bold); with no real differences, about {0.05 * len(intervals):.1f} would."
    ]
    if any(seeds == 1 for *_, seeds in intervals):
        notes.append("† One seed: the interval counts the images alone, and is too narrow.")
    if with_paper:
        notes.append("The paper's figures are for its own recipe, on the full data sets.")
    notes += [
        f"Failed: {_escape(cell.settings['dataset'])}, {_escape(cell.label)}, seed "
        f"{run['seed']}: {_escape(run['failure'])}"
        for cell in cells
        for run in cell.runs
        if "failure" in run
    ]
    return _table(header, lines) + "\n" + "\n\n".join(notes) + "\n"


def _csv(rows: list[dict[str, Any]]) -> str:
    flat = []
    for row in rows:
        fields = {key: value for key, value in row.items() if key != "versus"}
        for name, (mean, half, _) in row["versus"].items():
            fields |= {
                f"minus {name}": mean,
                f"minus {name} low": mean - half,
                f"minus {name} high": mean + half,
            }
        flat.append(
            {
                key: train._cell(v) if isinstance(v, str) else round(v, 3)
                for key, v in fields.items()
                if v is not None
            }
        )
    columns = dict.fromkeys([*rows[0], *(key for fields in flat for key in fields)])
    writer = csv.DictWriter(
        text := io.StringIO(), [c for c in columns if c != "versus"], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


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
            runs = [run["curve"] for run in cell.done.values()]
            layer = f", layer {cell.settings['layer']}" if "layer" in cell.settings else ""
            curves.plot(
                range(1, len(runs[0]) + 1), np.mean(runs, 0), ".-", label=cell.label + layer
            )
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
        "csv": _csv(rows).encode(),
        "png": _plot(cells),
    }
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, content in files.items():
        with train._atomic(Path(f"{stem}.{suffix}"), shared=True) as file:
            file.write(content)
    return markdown


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Make a grid's report again from its runs.")
    parser.add_argument("runs", type=Path, help="a .jsonl file that experiments.tables wrote")
    path = parser.parse_args(argv).runs
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        print(write(records, path.with_suffix("")))
    except OSError as error:
        sys.exit(f"error: {error}")
    except (ValueError, KeyError, TypeError, IndexError):
        sys.exit(f"error: {path} is not a file of runs from experiments.tables.")


if __name__ == "__main__":
    main()
