"""What evaluate.py prints and draws: the labels of new photos, or the scores of known ones."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import data
from support import evidence_picture, image_folders, predictions
from support.console import progress, say, show
from support.errors import UserError
from support.evidence_picture import Panel
from support.hardware import Forward
from support.scores import Scores, describe, mistakes
from svdvit import SVDViT, preprocess


@torch.no_grad()
def label_photos(
    model: SVDViT, forward: Forward, classes: list[str], args: argparse.Namespace
) -> tuple[list[Panel], str | None]:
    """Print each one's class. Return the first few to draw, and a message if any was unreadable."""
    top = min(args.top, len(classes))
    names, panels = image_folders.find_photos(args.images), list[Panel]()
    read = partial(read_photos, model.config.image_size, model.crop)
    workers = args.workers if len(names) > args.micro_batch else 0
    files: Any = names  # A list is a dataset too, and `read` turns a batch of it into photos.
    loader = DataLoader(files, args.micro_batch, num_workers=workers, collate_fn=read)

    def labelled() -> Iterator[tuple[str, predictions.Guesses]]:
        for readable, images in filter(None, progress(loader, "classifying")):
            batch = predictions.finite(forward(images))
            for name, image, logits in zip(readable, images, batch, strict=True):
                guesses = predictions.best(logits, classes, top)
                if len(panels) <= evidence_picture.MOST:
                    caption = predictions.caption(name, guesses)
                    panels.append(Panel(image.clone(), int(logits.argmax()), caption))
                yield name, guesses

    skipped = len(names) - predictions.report_labels(labelled(), top, args.csv, args.json)
    problem = f"{skipped:,} of {len(names):,} files can't be read, and are named above."
    return panels, problem if skipped else None


def read_photos(size: int, crop: float, names: list[str]) -> tuple[list[str], Tensor] | None:
    """Prepare photos just as the model's test photos were. They go into one tensor, because each
    tensor that a worker process hands over holds a file descriptor open."""
    readable, images = [], []
    for name in names:
        try:
            photo = data.read_image(name, data.pixels_needed(size, crop))
            images.append(preprocess(photo, size, crop))
            readable.append(name)
        except (UserError, OSError) as error:
            say(f"skipped: {error}")
    return (readable, torch.stack(images)) if images else None


def report_scores(
    scores: Scores, logits: Tensor, split: data.Split, args: argparse.Namespace
) -> None:
    truth = split.labels, split.classes
    show(json.dumps(scores) if args.json else f"{describe(scores)}\n{mistakes(logits, *truth)}")
    if args.csv:
        top = min(args.top, len(split.classes))
        predictions.write_predictions(args.csv, logits, split.names, *truth, top)


def surest_mistakes(logits: Tensor, photos: data.Photos) -> list[Panel]:
    """The photos that the model got wrong most confidently, to draw."""
    split, (sure, answers) = photos.split, logits.softmax(1).max(1)
    wrong = [i for i in sure.argsort(descending=True).tolist() if answers[i] != split.labels[i]]
    panels = []
    for i in wrong[: evidence_picture.MOST + 1]:
        caption = predictions.caption(split.names[i], predictions.best(logits[i], split.classes, 1))
        caption += f"\ntrue class: {split.classes[split.labels[i]]}"
        panels.append(Panel(photos[i, None][0], int(logits[i].argmax()), caption))
    return panels


def draw(path: Path, panels: list[Panel], model: SVDViT, evidence: Callable[..., Tensor]) -> None:
    """`evidence` is the function of that name in evaluate.py."""
    evidence_picture.draw(path, panels, partial(evidence, model), partial(kept_patches, model))


@torch.no_grad()
def kept_patches(model: SVDViT, images: Tensor) -> Tensor:
    """Whether each patch reaches the last block, as booleans (batch, N)."""
    kept = model.pos_embed.new_zeros(len(images), model.config.patches, dtype=torch.bool)
    if not model.selection:
        return ~kept
    tokens = model.tokens_after(images.to(model.pos_embed), model.config.layer)
    return kept.scatter(1, model.selection.kept(tokens), True)
