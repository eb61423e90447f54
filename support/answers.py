"""What evaluate.py is asked for, and its answers as text, JSON and CSV."""

import argparse
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
from support import layouts
from support.console import note, progress, say, show
from support.files import write_csv

Guesses = list[tuple[str, float]]  # classes with their probabilities, best first


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The flags of evaluate.py."""
    parser = argparse.ArgumentParser(description="Score a checkpoint, or classify photos with it.")
    add = parser.add_argument
    add("checkpoint", help="a ckpt.pt that train.py wrote")
    add("images", nargs="*", help="photos or folders to classify (default: score the test images)")
    add("--dataset", help="a data set or folder to score (default: the run's)")
    add("--data-dir", help="where the named data sets live (default: the run's)")
    add("--split", choices=("test", "val"), default="test", help="what to score (default: test)")
    add("--top", type=int, default=1, help="guesses to give for each photo (default: 1)")
    add("--csv", type=Path, help="also write a row for each photo to this file (default: none)")
    add("--json", action="store_true", help="print JSON (default: text)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    precisions = ("float32", "bfloat16", "float16")
    add("--precision", choices=precisions, help="(default: the run's, if this device has it)")
    add("--micro-batch", type=int, default=16, help="images per forward pass (default: 16)")
    args = parser.parse_intermixed_args(argv)
    if min(args.micro_batch, args.top) < 1:
        raise ValueError("--micro-batch and --top must be above 0.")
    if args.csv and args.csv.exists() and args.csv.suffix.lower() != ".csv":
        raise ValueError(f"--csv would overwrite {args.csv}. Give a name that ends in .csv.")
    return args


def report(scores: dict[str, Any], logits: Tensor, split: data.Split, args: Any) -> None:
    show(json.dumps(scores) if args.json else f"{describe(scores)}\n{confusions(logits, split)}")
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


def confusions(logits: Tensor, split: data.Split) -> str:
    pairs = zip(split.labels, logits.argmax(1).tolist(), strict=True)
    mistakes = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(3)
    worst = [f"{split.classes[a]} taken for {split.classes[b]} ({n})" for (a, b), n in mistakes]
    return f"Most confused: {'; '.join(worst) or 'none'}"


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


def write_predictions(path: Path, logits: Tensor, split: data.Split, top: int = 1) -> None:
    """A row for each labelled image, with its truth."""

    def rows() -> Iterator[list[Any]]:
        yield ["image", "label", *columns(min(top, len(split.classes))), "correct"]
        for name, label, row in zip(split.names, split.labels, logits, strict=True):
            guesses, truth = best(row, split.classes, top), split.classes[label]
            yield [name, truth, *cells(guesses), int(guesses[0][0] == truth)]

    write_csv(path, rows())


class Unlabelled(data.Photos):
    """Photos whose "label" is the reason that they can't be read, and empty if they can."""

    def __getitem__(self, key: tuple[int, int | None]) -> Any:
        try:
            return super().__getitem__(key)[0], ""
        except (ValueError, OSError) as error:
            return torch.zeros(3, self.size, self.size), str(error)


def find_photos(arguments: list[str]) -> data.Split:
    """Each file that is named, and every photo in and below each folder."""
    names: list[str] = []
    for argument in arguments:
        if not Path(argument).exists():
            raise FileNotFoundError(f"there is no photo or folder {argument}.")
        found = layouts.list_images(Path(argument)) if Path(argument).is_dir() else [argument]
        if not found:
            note(f"{argument} holds no photos.")
        names += map(str, found)
    if not names:
        raise ValueError("there are no photos to classify.")
    return data.Split([Path(name) for name in names], [0] * len(names), [], names)


def label_photos(
    forward: Callable[[Tensor], Tensor],
    loader: data.Loader,
    names: list[str],
    classes: list[str],
    args: Any,
) -> None:
    """Print and write each answer as it comes, so that memory stays flat."""
    unreadable = 0

    def answers() -> Iterator[tuple[str, Guesses]]:
        nonlocal unreadable
        remaining = iter(names)
        for images, problems in progress(loader.epoch(), "classifying", len(loader)):
            for logits, problem, name in zip(forward(images), problems, remaining, strict=False):
                if problem:
                    unreadable += 1
                    say(f"skipped: {problem}")
                else:
                    yield name, best(logits, classes, args.top)

    shown = as_json(answers()) if args.json else as_text(answers())
    if args.csv:
        header = ["image", *columns(min(args.top, len(classes)))]
        write_csv(args.csv, chain([header], ([name, *cells(g)] for name, g in shown)))
    else:
        deque(shown, maxlen=0)
    if unreadable:
        raise ValueError(
            f"{unreadable:,} of {len(names):,} files can't be read, and are named above."
        )


def as_text(answers: Iterable[tuple[str, Guesses]]) -> Iterator[tuple[str, Guesses]]:
    for name, guesses in answers:
        show(f"{name}: " + ", ".join(f"{label} ({p:.1%})" for label, p in guesses))
        yield name, guesses


def as_json(answers: Iterable[tuple[str, Guesses]]) -> Iterator[tuple[str, Guesses]]:
    print("[", end="")
    for i, (name, guesses) in enumerate(answers):
        ranked = [{"label": label, "probability": p} for label, p in guesses]
        record = {"path": name, **ranked[0]} | ({"top": ranked} if len(ranked) > 1 else {})
        print(", " if i else "", json.dumps(record), sep="", end="")
        yield name, guesses
    print("]")
