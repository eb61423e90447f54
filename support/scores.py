"""What a score holds, and how it is printed."""

from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import TypedDict

from torch import Tensor

MOST_GROUPS = 8  # to print
FEWEST = 5  # photos in a group that is scored
MANY = "--json lists them all. Of many groups, a few do badly by chance."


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

    If the groups are many, but the classes share a few folder names such as day and night, we add
    each of those as a group over all classes: "*/day". With no subfolders there are no groups.
    """
    members, pooled = defaultdict(list), defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
        pooled["*/" + group.partition("/")[2]].append(index)
    if len(members) >= MOST_GROUPS > len(pooled):
        members |= {name: found for name, found in pooled.items() if name != "*/"}
    large = {name: members[name] for name in sorted(members) if len(members[name]) >= FEWEST}
    return large if any("/" in name for name in large) else {}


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
        own = {name: group for name, group in groups.items() if not name.startswith("*/")}
        hidden = sorted(own, key=lambda name: own[name]["top1"])[MOST_GROUPS:]
        for name in sorted(groups.keys() - hidden):
            lines.append(f"  {name}: {with_interval(groups[name])} on {groups[name]['count']:,}")
        if hidden:
            lines.append(f"  {len(hidden):,} other groups did at least as well. {MANY}")
        if small := scores["count"] - sum(group["count"] for group in own.values()):
            lines.append(f"  {small:,} images are in groups that are too small to score alone.")
        worst = scores["worst_group"]
        lines.append(f"Worst group: {worst['group']}, {with_interval(worst)}")
    return "\n".join(lines)


def is_guessing(scores: Scores, classes: int) -> bool:
    """Whether the mean per class is within two standard errors, and five points, of a guess's."""
    chance = 100 / classes
    margin = min(5, 2 * (chance * (100 - chance) / scores["count"]) ** 0.5)
    return classes > 1 and scores["mean_per_class"] <= chance + margin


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
