"""A model's answers and scores, as text, JSON and CSV."""

import json
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from support.console import say, show
from support.files import write_csv

if TYPE_CHECKING:
    from data import Photos, Split

Guesses = list[tuple[str, float]]  # classes with their probabilities, best first


def check_flags(args: Namespace) -> None:
    if min(args.micro_batch, args.top) < 1:
        raise ValueError("--micro-batch and --top must be above 0.")
    if args.csv and args.csv.exists() and args.csv.suffix.lower() != ".csv":
        raise ValueError(f"--csv would overwrite {args.csv}. Give a name that ends in .csv.")
    in_a_run = args.csv and args.csv.resolve().with_name("metrics.jsonl").exists()
    if in_a_run and args.csv.resolve().name.lower() == "predictions.csv":
        raise ValueError(f"{args.csv} is a run's own record. Give --csv another name.")


def report_scores(scores: dict[str, Any], logits: Tensor, split: "Split", args: Namespace) -> None:
    parts = [describe(scores), mistakes(logits, split), thresholds(logits, split)]
    show(json.dumps(scores) if args.json else "\n".join(parts))
    if args.csv:
        write_predictions(args.csv, logits, split, args.top)


def describe(scores: dict[str, Any]) -> str:
    low, high = scores["top1_interval"]
    top5 = "" if scores["top5"] is None else f"top-5 {scores['top5']:.2f}%, "
    return (
        f"top-1 {scores['top1']:.2f}% (95% interval {low:.2f} to {high:.2f}), {top5}"
        f"mean per class {scores['mean_per_class']:.2f}%, "
        f"on {scores['count']:,} {scores['split']} images"
    )


def mistakes(logits: Tensor, split: "Split") -> str:
    """The classes that do worst, which a good average can hide, and the most confused pairs."""
    pairs = Counter(zip(split.labels, logits.argmax(1).tolist(), strict=True))
    sizes, names = Counter(split.labels), split.classes
    flawed = sorted((pairs[i, i] / n, -n, i) for i, n in sizes.items() if pairs[i, i] < n)
    worst = [f"{names[i]} {pairs[i, i]} / {sizes[i]}" for *_, i in flawed[:5]]
    wrong = [(a, b) for (a, b), _ in pairs.most_common() if a != b]
    confused = [f"{names[a]} taken for {names[b]} ({pairs[a, b]})" for a, b in wrong[:3]]
    return (
        f"Worst classes, right / all: {'; '.join(worst) or 'none'}\n"
        f"Most confused: {'; '.join(confused) or 'none'}"
    )


def thresholds(logits: Tensor, split: "Split") -> str:
    """The accuracy of the surest 90, 75, 50 and 25% of the answers, rounded as in a CSV file."""
    sure = logits.softmax(1).amax(1).double().round(decimals=4)
    right = (logits.argmax(1) == torch.tensor(split.labels)).double()
    cuts = sure.quantile(sure.new_tensor([0.1, 0.25, 0.5, 0.75]), interpolation="lower")
    lines = ["Which answers to trust, by their probability:"]
    for cut in cuts.unique():
        kept = right[sure >= cut]
        share = len(kept) / len(right)
        lines.append(f"  at or above {cut:.4f}: {share:.0%} of the photos, {kept.mean():.1%} right")
    return "\n".join(lines)


def best(logits: Tensor, classes: list[str], top: int) -> Guesses:
    """One image's best guesses. A tie goes to the lower class number, as in `evaluate.score`."""
    near = (logits >= logits.topk(min(top, len(classes))).values[-1]).nonzero()[:, 0]
    order = near[logits[near].argsort(descending=True, stable=True)][:top]
    probabilities = logits.softmax(0)[order].tolist()
    return [(classes[i], p) for i, p in zip(order.tolist(), probabilities, strict=True)]


def cells(guesses: Guesses) -> list[str]:
    return [cell for name, probability in guesses for cell in (name, f"{probability:.4f}")]


def columns(top: int) -> list[str]:
    ranks = ["", *range(2, top + 1)]
    return [f"{column}{rank}" for rank in ranks for column in ("prediction", "probability")]


def write_predictions(path: Path, logits: Tensor, split: "Split", top: int = 1) -> None:
    """A row for each labelled image, with its truth."""

    def rows() -> Iterator[list[Any]]:
        yield ["image", "label", *columns(min(top, len(split.classes))), "correct"]
        for name, label, row in zip(split.names, split.labels, logits, strict=True):
            guesses, truth = best(row, split.classes, top), split.classes[label]
            yield [name, truth, *cells(guesses), int(guesses[0][0] == truth)]

    write_csv(path, rows())


class Forgiving:
    """Photos whose "label" is the reason that they can't be read, and empty if they can."""

    def __init__(self, photos: "Photos") -> None:
        self.photos = photos

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, str]:
        try:
            return self.photos[key][0], ""
        except (ValueError, OSError) as error:
            return torch.zeros(3, self.photos.size, self.photos.size), str(error)


def report_labels(
    batches: Iterable[tuple[Tensor, Any]], names: list[str], classes: list[str], args: Namespace
) -> None:
    """Print and write each answer as it comes, so that memory stays flat."""
    unreadable = 0

    def rows() -> Iterator[list[str]]:
        nonlocal unreadable
        results = chain.from_iterable(zip(*batch, strict=True) for batch in batches)
        separator = ""
        for name, (logits, problem) in zip(names, results, strict=True):
            if problem:
                unreadable += 1
                say(f"skipped: {problem}")
                continue
            guesses = best(logits, classes, args.top)
            text = separator + as_json(name, guesses) if args.json else as_text(name, guesses)
            if not show(text, end="") and not args.csv:
                return  # Nobody is reading any more.
            separator = ", "
            yield [name, *cells(guesses)]

    show("[" if args.json else "", end="")
    if args.csv:
        write_csv(args.csv, chain([["image", *columns(min(args.top, len(classes)))]], rows()))
    else:
        deque(rows(), maxlen=0)
    show("]\n" if args.json else "", end="")
    if unreadable:
        raise ValueError(
            f"{unreadable:,} of {len(names):,} files can't be read, and are named above."
        )


def as_text(name: str, guesses: Guesses) -> str:
    return f"{name}: " + ", ".join(f"{label} ({p:.1%})" for label, p in guesses) + "\n"


def as_json(name: str, guesses: Guesses) -> str:
    ranked = [{"label": label, "probability": p} for label, p in guesses]
    return json.dumps({"path": name, **ranked[0]} | ({"top": ranked} if len(ranked) > 1 else {}))
