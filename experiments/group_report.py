"""The table of a report that gives each group's accuracy, and the worst group's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from experiments.intervals import accuracy_interval, mean_interval
from experiments.records import Record, right
from support.scores import MOST_GROUPS, large_groups
from support.tables import by_column, escape, table

LEGEND = (
    "A group is a part of a class, such as its images on one background, and `*` stands for every "
    "class. Each figure is the percentage of a group's images that are right, with a 95% interval. "
    "Where two models have different worst groups, the difference between those is not paired. Of "
    "many groups, the worst is low partly by chance."
)


class Model(NamedTuple):
    dataset: str
    label: str
    runs: dict[int, Record]  # the finished ones, by seed
    baselines: Mapping[str, dict[int, Record]]  # the same for each model to compare with


def members(run: Record) -> dict[str, list[int]]:
    """Each group's images, by train.py's own rule."""
    return large_groups([name for name, count in run.get("groups", []) for _ in range(count)])


def answers(runs: dict[int, Record], seeds: list[int]) -> np.ndarray:
    """`right` for each of these seeds: (seeds, images)."""
    return np.array([right(runs[seed]) for seed in seeds])


def worst(correct: np.ndarray, groups: dict[str, list[int]]) -> str:
    return min(groups, key=lambda name: correct[:, groups[name]].mean())


def lead(ours: np.ndarray, theirs: np.ndarray, groups: dict[str, list[int]]) -> str:
    """How far one model's worst group is above another's, with the interval."""
    first, second = groups[worst(ours, groups)], groups[worst(theirs, groups)]
    if first == second:
        mean, half = mean_interval((ours - theirs)[:, first])
        # Two models that agree on a few photos may still differ on as many as Wilson allows.
        below = above = max(half, accuracy_interval(np.zeros((1, len(first))))[2])
    else:  # Newcombe's method joins the two intervals.
        a, a_low, a_high = accuracy_interval(ours[:, first])
        b, b_low, b_high = accuracy_interval(theirs[:, second])
        mean = a - b
        below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return f"{mean:+.1f} [{max(-100, mean - below):+.1f}, {min(100, mean + above):+.1f}]"


def cells(model: Model) -> dict[str, str]:
    """One model's row, by column. It is empty if the model's images have no groups."""
    first = next(iter(model.runs.values()), {})
    if not (groups := members(first)) or len({run["images"] for run in model.runs.values()}) > 1:
        return {}

    correct = answers(model.runs, list(model.runs))

    def figure(group: str) -> str:
        return "{:.1f} [{:.1f}, {:.1f}]".format(*accuracy_interval(correct[:, groups[group]]))

    shown = [name for name in groups if len(groups) <= MOST_GROUPS or name.startswith("*/")]
    row = {"Data": escape(model.dataset), "Model": escape(model.label)}
    row |= {escape(name): figure(name) for name in shown}
    row["Worst group"] = f"{figure(lowest := worst(correct, groups))} in {escape(lowest)}"
    pooled = {name: images for name, images in groups.items() if name.startswith("*/")}
    for name, other in model.baselines.items():
        seeds = [s for s in model.runs if other.get(s, {}).get("images") == first["images"]]
        both = answers(model.runs, seeds), answers(other, seeds)
        row[f"Worst, minus {escape(name)}"] = lead(*both, groups)
        for group, images in pooled.items():
            row[f"{escape(group)}, minus {escape(name)}"] = lead(*both, {group: images})
    return row


def markdown(models: list[Model]) -> str:
    if not (rows := list(filter(None, map(cells, models)))):
        return ""
    return f"\n{table(*by_column(rows, last='Worst'))}\n{LEGEND}\n"
