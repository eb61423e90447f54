"""The table of a report that gives each group's accuracy, and the worst group's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from experiments.intervals import between, mean_interval
from experiments.records import Record, right
from support.scores import MOST_GROUPS, large_groups
from support.tables import by_column, escape, table

LEGEND = (
    "A group is a folder inside a class folder. Each figure is the percentage of its images that "
    "are right, with a 95% interval. Where two models have different worst groups, the difference "
    "between those is not paired."
)


class Model(NamedTuple):
    dataset: str
    label: str
    runs: dict[int, Record]  # the finished ones, by seed
    baselines: Mapping[str, dict[int, Record]]  # the same for each model to compare with


def members(run: Record) -> dict[str, list[int]]:
    """Each group's images. If the groups are many, but the classes share a few folder names such
    as day and night, then we pool each of those over the classes."""
    groups = [name for name, count in run.get("groups", []) for _ in range(count)]
    pooled = ["*/" + name.partition("/")[2] for name in groups]
    many = len(set(groups)) > MOST_GROUPS >= len(set(pooled))
    return large_groups(pooled if many else groups)


def answers(runs: dict[int, Record], seeds: list[int]) -> np.ndarray:
    """`right` for each of these seeds: (seeds, images)."""
    return np.array([right(runs[seed]) for seed in seeds])


def worst(correct: np.ndarray, groups: dict[str, list[int]]) -> str:
    return min(groups, key=lambda name: correct[:, groups[name]].mean())


def lead(ours: np.ndarray, theirs: np.ndarray, groups: dict[str, list[int]]) -> tuple[float, float]:
    """How far one model's worst group is above another's, and the half-width of the interval."""
    first, second = worst(ours, groups), worst(theirs, groups)
    if first == second:
        return mean_interval((ours - theirs)[:, groups[first]])
    a, half_a = mean_interval(ours[:, groups[first]])
    b, half_b = mean_interval(theirs[:, groups[second]])
    return a - b, math.hypot(half_a, half_b)


def cells(model: Model) -> dict[str, str]:
    """One model's row, by column. It is empty if the model's images have no groups."""
    first = next(iter(model.runs.values()), {})
    if not (groups := members(first)) or len({run["images"] for run in model.runs.values()}) > 1:
        return {}

    def figure(mean: float, half: float, signed: bool = False) -> str:
        low, high = between(mean, half, -100 * signed, 100)
        return "{0:{3}.1f} [{1:{3}.1f}, {2:{3}.1f}]".format(mean, low, high, "+" * signed)

    correct = answers(model.runs, list(model.runs))
    found = {name: figure(*mean_interval(correct[:, images])) for name, images in groups.items()}
    row = {"Data": escape(model.dataset), "Model": escape(model.label)}
    row |= {escape(name): text for name, text in found.items() if len(found) <= MOST_GROUPS}
    row["Worst group"] = found[worst(correct, groups)]
    for name, other in model.baselines.items():
        if seeds := [s for s in model.runs if other.get(s, {}).get("images") == first["images"]]:
            difference = lead(answers(model.runs, seeds), answers(other, seeds), groups)
            row[f"Worst, minus {escape(name)}"] = figure(*difference, signed=True)
    return row


def markdown(models: list[Model]) -> str:
    if not (rows := list(filter(None, map(cells, models)))):
        return ""
    return f"\n{table(*by_column(rows, last='Worst'))}\n{LEGEND}\n"
