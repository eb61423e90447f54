"""One picture of some photos, each beside the evidence for its answer."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from support import predictions
from support.console import say
from support.errors import InputError
from support.files import atomic

MOST = 12  # photos in one picture
SIDE, WIDTH, HEIGHT = 224, 464, 288  # of a photo, and of a pair with its caption
FOR, AGAINST = (255, 140, 0), (0, 114, 255)  # Orange and blue differ for colour-blind eyes too.
NEAREST = Image.Resampling.NEAREST  # so that each patch shows as a square
LEGEND = "Orange is for the answer, blue against."
DROPPED = " Pale patches were dropped."


class Panel(NamedTuple):
    pixels: Tensor  # the model's input, in bytes
    answer: int  # the number of the class that the caption names
    caption: str


def check(path: Path) -> None:
    is_ours = not path.exists() or b"Software\0SVD-ViT" in path.read_bytes()[:99]
    if path.suffix.lower() != ".png" or not is_ours:
        raise InputError(f"--picture must name a new .png file or one that we drew, not {path}.")


def surest_mistakes(
    logits: Tensor, names: list[str], labels: list[int], classes: list[str]
) -> list[tuple[int, int, str]]:
    """The index, the answer and a caption of each photo that was most confidently got wrong."""
    sure, answers = logits.softmax(1).max(1)
    wrong = [i for i in sure.argsort(descending=True).tolist() if answers[i] != labels[i]]
    found = []
    for i in wrong[: MOST + 1]:
        caption = predictions.caption(names[i], predictions.best(logits[i], classes, 1))
        found.append((i, int(logits[i].argmax()), f"{caption}\ntrue class: {classes[labels[i]]}"))
    return found


def draw(path: Path, panels: list[Panel], maps: Iterator[tuple[Tensor, Tensor]]) -> None:
    """For each panel, `maps` gives a number for every patch, and says which patches reach the last
    block. The font has only ASCII, so we also print the captions."""
    if not panels:
        return say(f"There is no photo to draw, so {path} is not written.")
    if len(panels) > MOST:
        say(f"The picture holds {MOST} photos, so the others are not drawn.")
    panels, columns = panels[:MOST], min(3, len(panels))
    sheet = Image.new("RGB", (columns * WIDTH, math.ceil(len(panels) / 3) * HEIGHT + 24), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for number, (pixels, _, caption) in enumerate(panels):
        say(f"Drawing {number + 1} of {len(panels)}: " + caption.replace("\n", ", "))
        left, top = number % 3 * WIDTH + 8, number // 3 * HEIGHT + 8
        photo = to_pil_image(pixels).resize((SIDE, SIDE))
        sheet.paste(photo, (left, top))
        sheet.paste(photo.convert("L"), (left + SIDE, top))
        values, kept = next(maps)
        dropped = torch.ones(values.numel()).index_fill(0, kept, 0).view_as(values)
        sheet.paste("white", (left, top), to_pil_image(0.8 * dropped).resize((SIDE, SIDE), NEAREST))
        values = 0.9 * values / values.abs().max().clamp_min(torch.finfo().tiny)
        for colour, strength in (FOR, values), (AGAINST, -values):
            mask = to_pil_image(strength.relu().sqrt()).resize((SIDE, SIDE), NEAREST)
            sheet.paste(colour, (left + SIDE, top), mask)
        lines = [line[:60] for line in f"{number + 1}. {caption}".splitlines()[:3]]
        pen.text((left, top + SIDE + 4), "\n".join(lines), "black", font, spacing=2)
    pen.text((8, sheet.height - 22), LEGEND + DROPPED * bool(dropped.any()), "black", font)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "SVD-ViT")
    with atomic(path) as file:
        sheet.save(file, "PNG", pnginfo=notes)
    say(f"Wrote {path}")
