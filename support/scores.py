"""What a score holds, and how it is printed."""

from collections import Counter
from pathlib import PurePosixPath
from typing import TypedDict

from torch import Tensor

MOST_GROUPS = 8  # to print


class Accuracy(TypedDict):
    top1: float  # in percent, like every other figure here
    top1_interval: list[float]
    count: int  # the number of images


class WorstGroup(Accuracy):
    group: str


class Scores(Accuracy, total=False):
    top5: float | None
    mean_per_class: float
    split: str  # "test" or "val"
    groups: dict[str, Accuracy]  # This and the next are there only if the photos have groups.
    worst_group: WorstGroup
    out: str  # the run's folder, in what `train.run` returns


def groups_of(names: list[str], classes: list[str]) -> list[str]:
    """Each photo's group, such as "waterbird/land" for test/waterbird/land/1.jpg. `classes` has
    each photo's class. A photo that lies directly in its class folder gets the class's name, and a
    data set that has no class folders gets an empty list."""
    folders = [PurePosixPath(name).parts[:-1] for name in names]
    pairs = list(zip(folders, classes, strict=True))
    for depth in range(3):  # Class folders may lie in a split's folder, and that in its double.
        if all(parts[depth : depth + 1] == (name,) for parts, name in pairs):
            return ["/".join(parts[depth : depth + 2]) for parts in folders]
    return []


def large_groups(groups: list[str]) -> dict[str, list[int]]:
    """The indices of the photos in each group that is large enough to be scored.

    Among many small groups, such as the clips of a video, one will do badly by chance alone. So
    where there are many, each needs more photos. With no subfolders there are no groups.
    """
    members: dict[str, list[int]] = {group: [] for group in sorted(set(groups))}
    for index, group in enumerate(groups):
        members[group].append(index)
    fewest = 5 if len(members) <= MOST_GROUPS else 30
    large = {group: found for group, found in members.items() if len(found) >= fewest}
    return large if any("/" in group for group in large) else {}


def with_interval(accuracy: Accuracy) -> str:
    low, high = accuracy["top1_interval"]
    return f"{accuracy['top1']:.2f}% (95% interval {low:.2f} to {high:.2f})"


def describe(scores: Scores) -> str:
    top5 = "" if scores["top5"] is None else f"top-5 {scores['top5']:.2f}%, "
    lines = [
        f"top-1 {with_interval(scores)}, {top5}mean per class {scores['mean_per_class']:.2f}%, "
        f"on {scores['count']:,} {scores['split']} images"
    ]
    if groups := scores.get("groups"):
        shown = sorted(groups, key=lambda name: groups[name]["top1"])[:MOST_GROUPS]
        for name in sorted(shown):
            lines.append(f"  {name}: {with_interval(groups[name])} on {groups[name]['count']:,}")
        if hidden := len(groups) - len(shown):
            lines.append(f"  {hidden:,} other groups did at least as well. --json lists them all.")
        if small := scores["count"] - sum(group["count"] for group in groups.values()):
            lines.append(f"  {small:,} images are in groups that are too small to score.")
        worst = scores["worst_group"]
        lines.append(f"Worst group: {worst['group']}, {with_interval(worst)}")
    return "\n".join(lines)


def mistakes(logits: Tensor, labels: list[int], names: list[str]) -> str:
    """The classes that do worst, which a good average can hide, and the most confused pairs."""
    pairs, sizes = Counter(zip(labels, logits.argmax(1).tolist(), strict=True)), Counter(labels)
    flawed = sorted((pairs[i, i] / n, -n, i) for i, n in sizes.items() if pairs[i, i] < n)
    worst = [f"{names[i]} {pairs[i, i]} / {sizes[i]}" for *_, i in flawed[:5]]
    wrong = [(a, b) for (a, b), _ in pairs.most_common() if a != b]
    confused = [f"{names[a]} taken for {names[b]} ({pairs[a, b]})" for a, b in wrong[:3]]
    return (
        f"Worst classes, right / all: {'; '.join(worst) or 'none'}\n"
        f"Most confused: {'; '.join(confused) or 'none'}"
    )
