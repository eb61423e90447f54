"""Two drawn data sets, where the true foreground is known and there is nothing to download."""

import random
from functools import cache

import numpy as np
from PIL import Image, ImageDraw

# A class is an outline with so many corners, filled with stripes in a direction of its own.
# Colour, size, place, tilt and background say nothing about it.
SHAPES = {"disc": 24, "square": 4, "triangle": 3, "hexagon": 6}


@cache  # Drawing takes about as long as training on the picture does.
def draw_shape(seed: int) -> tuple[Image.Image, Image.Image]:
    """A 64 × 64 picture of class `seed % 4`, and its true mask."""

    def colour(rng: random.Random) -> tuple[int, ...]:
        return tuple(rng.randrange(256) for _ in range(3))

    rng = random.Random(f"background {seed}")
    image = Image.new("RGB", (64, 64), colour(rng))
    pen = ImageDraw.Draw(image)
    for _ in range(6):
        x, y, x2, y2 = (rng.randrange(64) for _ in range(4))
        radius, corners = rng.randint(3, 9), rng.choice([3, 4, 6, 24])
        pen.regular_polygon((x, y, radius), corners, x2 * 6, colour(rng))
        pen.line((y, x2, y2, x), colour(rng), width=2)

    rng, label = random.Random(f"object {seed}"), seed % len(SHAPES)
    radius = rng.randint(14, 22)
    circle = (rng.randint(radius, 64 - radius), rng.randint(radius, 64 - radius), radius)
    mask = Image.new("L", (64, 64))
    corners = list(SHAPES.values())[label]
    ImageDraw.Draw(mask).regular_polygon(circle, corners, rng.randrange(360), 255)
    row, column = np.indices((64, 64))
    stripes = [row, row + column, row - column, column][label] // 2 % 2
    base, contrast = np.array(colour(rng)), rng.randint(2, 50)  # Faint stripes are the hard cases.
    inks = np.stack([base - contrast, base + contrast]).clip(0, 255).astype(np.uint8)
    image.paste(Image.fromarray(inks[stripes]), mask=mask)
    return image, mask


# ---- Decoys: the same shapes, on a background whose colour may mislead ----

TINTS = ((255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0))  # the usual one of each class
TINTED_BY_CLASS = 0.9  # the share of training pictures that get their class's tint on purpose
# Without noise, a run either escapes the shortcut or doesn't, and so seeds differ widely. Noise
# makes the faint stripes hard, which gives steady seeds and leaves room to improve.
NOISE = 100  # the standard deviation of what we add to each pixel


def decoy_tint(seed: int, training: bool) -> int:
    """In training the tint mostly gives the class away. In testing, a class gets each in turn."""
    if training and random.Random(f"tint {seed}").random() < TINTED_BY_CLASS:
        return seed % len(SHAPES)
    return seed // len(SHAPES) % len(TINTS)


@cache
def draw_decoy(seed: int, tint: int) -> Image.Image:
    """`draw_shape`'s picture, with its background blended half and half with a tint, plus noise."""
    image, mask = draw_shape(seed)
    background = Image.blend(image, Image.new("RGB", image.size, TINTS[tint]), 0.5)
    noise = NOISE * np.random.default_rng(seed).standard_normal((64, 64, 3), np.float32)
    pixels = np.asarray(Image.composite(image, background, mask)) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
