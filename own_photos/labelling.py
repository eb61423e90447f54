"""`evaluate.py CHECKPOINT PHOTO...`: print the class of each new photo."""

import argparse
import json
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor

import data
from support import evidence_picture, image_folders, predictions
from support.console import progress, say, show
from support.errors import InputError
from support.evidence_picture import Panel
from support.hardware import Forward
from support.tables import write_csv
from svdvit import SVDViT, center_crop, scale_pixels


@torch.no_grad()
def label_photos(
    model: SVDViT, forward: Forward, classes: list[str], args: argparse.Namespace
) -> tuple[list[Panel], str | None]:
    """Print each one's class. Return the first few to draw, and a message if any was unreadable."""
    top, names = min(args.top, len(classes)), image_folders.find_photos(args.images)
    read = partial(read_photos, model.config.image_size, model.crop)
    workers = args.workers if len(names) > args.micro_batch else 0
    files: Any = names  # A list is a dataset too, and `read` turns a batch of it into photos.
    loader = DataLoader(files, args.micro_batch, num_workers=workers, collate_fn=read)

    rows, panels, unreadable = list[list[str]](), list[Panel](), 0
    show("[" if args.json else "", end="")
    for problems, batch in progress(loader, "classifying"):
        answers = predictions.finite(forward(scale_pixels(batch)))
        for (name, problem), pixels, logits in zip(problems, batch, answers, strict=True):
            guesses = [] if problem else predictions.best(logits, classes, top)
            comma = ", " if args.json and rows else ""
            if (
                not show(comma + as_text(name, guesses, problem, args.json), end="")
                and not args.csv
            ):
                raise SystemExit  # The pipe is closed and there is no file to write, so we stop.
            rows.append([name, *(predictions.cells(guesses) or 2 * top * [""]), problem])
            if problem:
                say(f"skipped: {problem}")
                unreadable += 1
            elif len(panels) <= evidence_picture.MOST:
                caption = predictions.caption(name, guesses)
                panels.append(Panel(pixels.clone(), int(logits.argmax()), caption))
    show("]\n" if args.json else "", end="")
    if args.csv:  # The last column is there only if it has something to say.
        rows.insert(0, ["image", *predictions.columns(top), "error"])
        write_csv(args.csv, rows if unreadable else [row[:-1] for row in rows])
    problem = f"{unreadable:,} of {len(names):,} files can't be read, and are named above."
    return panels, problem if unreadable else None


def read_photos(size: int, crop: float, names: list[str]) -> tuple[list[tuple[str, str]], Tensor]:
    """Each name with any problem, and the photos, prepared as the model's test photos were. They go
    into one tensor, because each tensor that a worker hands over holds a file descriptor open."""
    problems, images = [], torch.zeros(len(names), 3, size, size, dtype=torch.uint8)
    for name, pixels in zip(names, images, strict=True):
        try:
            photo = data.read_image(name, data.pixels_needed(size, crop))
            pixels.copy_(pil_to_tensor(center_crop(photo, size, crop)))
            problems.append((name, ""))
        except (InputError, OSError) as error:
            problems.append((name, str(error)))
    return problems, images


def as_text(name: str, guesses: predictions.Guesses, problem: str, as_json: bool) -> str:
    if problem:
        blank = {"path": name, "label": None, "probability": None, "error": problem}
        return json.dumps(blank) if as_json else ""
    if not as_json:
        return f"{name}: " + ", ".join(f"{label} ({p:.1%})" for label, p in guesses) + "\n"
    ranked = [{"label": label, "probability": p} for label, p in guesses]
    return json.dumps({"path": name, **ranked[0]} | ({"top": ranked} if len(ranked) > 1 else {}))
