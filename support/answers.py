"""A model's answers and scores, as text, JSON and CSV."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from support.console import UserError, command, show
from support.files import write_csv

Guesses = list[tuple[str, float]]  # classes with their probabilities, best first


def check_csv(path: Path) -> None:
    if path.exists() and path.suffix.lower() != ".csv":
        raise UserError(f"--csv would overwrite {path}. Give a name that ends in .csv.")
    in_a_run = path.resolve().with_name("metrics.jsonl").exists()
    if in_a_run and path.resolve().name.lower() == "predictions.csv":
        raise UserError(f"{path} is a run's own record. Give --csv another name.")
    path.parent.mkdir(parents=True, exist_ok=True)  # Better to fail now than after the work.
    tempfile.TemporaryFile(dir=path.parent).close()


def describe(scores: dict[str, Any]) -> str:
    low, high = scores["top1_interval"]
    top5 = "" if scores["top5"] is None else f"top-5 {scores['top5']:.2f}%, "
    return (
        f"top-1 {scores['top1']:.2f}% (95% interval {low:.2f} to {high:.2f}), {top5}"
        f"mean per class {scores['mean_per_class']:.2f}%, "
        f"on {scores['count']:,} {scores['split']} images"
    )


def report_run(scores: dict[str, Any]) -> None:
    """A run's result, and the command that gives it again."""
    out = scores["out"]
    checkpoint = os.path.join("." if out.startswith("-") else "", out, "ckpt.pt")  # not a flag
    split = ["--split", "val"] if scores["split"] == "val" else []
    show(f"{describe(scores)}\nTo evaluate it again:\n{command('evaluate', checkpoint, *split)}")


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


def best(logits: Tensor, classes: list[str], top: int) -> Guesses:
    """One image's best guesses. A tie goes to the lower class number, as in `evaluate.score`."""
    order = logits.argsort(descending=True, stable=True)[:top]
    probabilities = logits.softmax(0)[order].tolist()
    return [(classes[i], p) for i, p in zip(order.tolist(), probabilities, strict=True)]


def caption(name: str, guesses: Guesses) -> str:
    return f"{Path(name).name}\n{guesses[0][0]} ({guesses[0][1]:.1%})"


def surest_mistakes(
    logits: Tensor, names: list[str], labels: list[int], classes: list[str]
) -> list[tuple[int, str]]:
    """The index of each photo that the model got wrong, with its caption."""
    sure, guesses = logits.softmax(1).max(1)
    wrong = [i for i in sure.argsort(descending=True).tolist() if guesses[i] != labels[i]]
    said = {i: caption(names[i], best(logits[i], classes, 1)) for i in wrong}
    return [(i, f"{said[i]}\ntrue class: {classes[labels[i]]}") for i in wrong]


def cells(guesses: Guesses) -> list[str]:
    return [cell for name, probability in guesses for cell in (name, f"{probability:.4f}")]


def columns(top: int) -> list[str]:
    ranks = ["", *range(2, top + 1)]
    return [f"{column}{rank}" for rank in ranks for column in ("prediction", "probability")]


def write_predictions(
    path: Path, logits: Tensor, names: list[str], labels: list[int], classes: list[str], top: int
) -> None:
    """A row for each labelled image, with its truth."""
    rows: list[list[Any]] = [["image", "label", *columns(top), "correct"]]
    for name, label, row in zip(names, labels, logits, strict=True):
        guesses = best(row, classes, top)
        rows.append([name, classes[label], *cells(guesses), int(guesses[0][0] == classes[label])])
    write_csv(path, rows)


def report_labels(
    answers: Iterable[tuple[str, Guesses]], top: int, csv: Path | None, as_json: bool
) -> int:
    """Print each photo's answer as it comes, and return how many there were."""
    rows = [["image", *columns(top)]]
    show("[" if as_json else "", end="")
    for name, guesses in answers:
        text = f"{name}: " + ", ".join(f"{label} ({p:.1%})" for label, p in guesses) + "\n"
        if as_json:
            ranked = [{"label": label, "probability": p} for label, p in guesses]
            answer = {"path": name, **ranked[0]} | ({"top": ranked} if top > 1 else {})
            text = (", " if len(rows) > 1 else "") + json.dumps(answer)
        if not show(text, end="") and not csv:
            raise SystemExit  # Nobody is reading any more.
        rows.append([name, *cells(guesses)])
    show("]\n" if as_json else "", end="")
    if csv:
        write_csv(csv, rows)
    return len(rows) - 1
