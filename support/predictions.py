"""A model's predictions for single photos, as captions and as rows of a CSV file."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from support.errors import InputError
from support.tables import write_csv

Guesses = list[tuple[str, float]]  # classes with their probabilities, best first


def check_csv(path: Path) -> None:
    """Find out before the work whether we may write this file."""
    if path.exists() and path.suffix.lower() != ".csv":
        raise InputError(f"--csv would overwrite {path}. Give a name that ends in .csv.")
    in_a_run = path.resolve().with_name("metrics.jsonl").exists()
    if in_a_run and path.resolve().name.lower() == "predictions.csv":
        raise InputError(f"{path} is a run's own record. Give --csv another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


def finite(logits: Tensor) -> Tensor:
    """The logits on the CPU. We refuse NaNs, among which `argmax` would still pick a class."""
    if not (logits := logits.cpu()).isfinite().all():
        raise InputError(
            "the model's outputs are not finite. Evaluate it with --precision float32, or start a "
            "new run with that or a lower --lr."
        )
    return logits


def best(logits: Tensor, classes: list[str], top: int) -> Guesses:
    """One image's best guesses. A tie goes to the lower class number, as in `evaluate.score`."""
    order = logits.argsort(descending=True, stable=True)[:top]
    probabilities = logits.softmax(0)[order].tolist()
    return [(classes[i], p) for i, p in zip(order.tolist(), probabilities, strict=True)]


def caption(name: str, guesses: Guesses) -> str:
    return f"{Path(name).name}\n{guesses[0][0]} ({guesses[0][1]:.1%})"


def cells(guesses: Guesses) -> list[str]:
    return [cell for name, probability in guesses for cell in (name, f"{probability:.4f}")]


def columns(top: int) -> list[str]:
    ranks = ["", *range(2, top + 1)]
    return [f"{column}{rank}" for rank in ranks for column in ("prediction", "probability")]


def write_predictions(
    path: Path, logits: Tensor, names: list[str], labels: list[int], classes: list[str], top: int
) -> None:
    """A row for each labelled image, with its true class and whether the model was right."""
    rows: list[list[Any]] = [["image", "label", *columns(min(top, len(classes))), "correct"]]
    for name, label, row in zip(names, labels, logits, strict=True):
        guesses = best(row, classes, top)
        rows.append([name, classes[label], *cells(guesses), int(guesses[0][0] == classes[label])])
    write_csv(path, rows)
