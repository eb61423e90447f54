"""95% intervals for a mean over images, and over the seeds of the models that saw them."""

import math

import numpy as np
from numpy.typing import ArrayLike


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    """The mean of a table (seeds, images), and the half-width of its 95% interval.

    For a paired comparison, pass the differences between two models' tables. A result can be
    lucky in two ways: in the images that were drawn for testing, and in the seeds. Each gets its
    own share of the width, and the shares add like independent errors. With one seed, only the
    images can be counted.
    """
    table = np.atleast_2d(np.asarray(values, dtype=float))
    seeds, images = table.shape
    mean = float(table.mean())
    if images < 2:
        return mean, math.nan
    by_seed, by_image = table.mean(1, keepdims=True), table.mean(0, keepdims=True)
    squared = _t(images - 1) ** 2 * by_image.var(ddof=1) / images
    if seeds > 1:
        # Seeds differ partly by noise on single images, which the line above has counted already.
        noise = ((table - by_seed - by_image + mean) ** 2).sum() / (seeds - 1) / (images - 1)
        squared += _t(seeds - 1) ** 2 * max(0.0, by_seed.var(ddof=1) - noise / images) / seeds
    return mean, math.sqrt(squared)


def _t(freedom: int) -> float:
    """Student's 97.5% point. With t = √ν tan θ, the density of θ is proportional to cos^(ν-1) θ."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
