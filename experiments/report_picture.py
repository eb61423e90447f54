"""A report's picture, from the rows of its CSV file."""

from collections import defaultdict
from typing import Any

from experiments.pictures import Figure

Row = dict[str, Any]


def draw(rows: list[Row]) -> Figure:
    """A panel for each data set: differences from cls, or accuracy by layer if that varies."""
    panels = by("dataset", [row for row in rows if row["finished"]])
    figure = Figure(figsize=(9, 4.5 * max(1, len(panels))), layout="constrained")
    for number, (dataset, members) in enumerate(panels.items(), 1):
        axis = figure.add_subplot(len(panels), 1, number)
        compared = [row for row in members if "minus cls" in row]
        if compared and len(by("model", members)) == len(members):
            differences(axis, compared)
        else:
            by_layer(axis, members)
        recipe = "the paper's" if any(row["as published"] for row in members) else "not the paper's"
        axis.set_title(f"{dataset}: {recipe} recipe and data", parse_math=False, fontsize=14)
        if len(axis.get_legend_handles_labels()[1]) <= 20:  # More would leave no room to draw.
            axis.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def by(column: str, rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def differences(axis: Any, rows: list[Row]) -> None:
    places, means = range(len(rows)), [row["minus cls"] for row in rows]
    bars = [[abs(r[f"minus cls {end}"] - r["minus cls"]) for r in rows] for end in ("low", "high")]
    axis.axvline(0, color="grey")
    axis.errorbar(means, places, xerr=bars, fmt="o", capsize=5, label="ours (95% interval)")
    if any(claims := [row.get("paper minus cls") for row in rows]):
        axis.plot(claims, places, "D", color="C3", label="the paper's")
    names = [f"{r['model']}{'‡' * r['other code']}\nseeds: {r['seeds with cls']}" for r in rows]
    axis.set_yticks(places, names, parse_math=False, fontsize=min(13, 100 / len(rows)))
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.set_xlabel("top-1 accuracy minus that of cls, in points", fontsize=13)


def by_layer(axis: Any, rows: list[Row]) -> None:
    for i, (name, members) in enumerate((series := by("model", rows)).items()):
        means, spread = ([row[column] or 0 for row in members] for column in ("top1", "sd"))
        if members[0]["layer"] is None:
            axis.axhline(means[0], linestyle="--", color=f"C{i}", label=name)
            continue
        places = [row["layer"] + 0.3 * (i / len(series) - 0.5) for row in members]
        axis.errorbar(places, means, spread, fmt="o-", color=f"C{i}", label=name)
    layers = sorted({row["layer"] for row in rows} - {None})
    axis.set(xlabel="layer (bars: s.d. over seeds)", xticks=layers, ylabel="top-1 (%)")
