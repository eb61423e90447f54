"""95% intervals for a mean over images, and over the seeds of the models that saw them."""

import math
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike

from evaluate import accuracy


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    """The mean of a table (seeds, images), and the half-width of its 95% interval.

    For a paired comparison, pass the differences between two models' tables. A result can be
    lucky in two ways: in the images that were drawn for testing, and in the seeds. Each gets its
    own share of the width, and the shares add like independent errors. With one seed, only the
    images can be counted.
    """
    table = np.atleast_2d(np.asarray(values, dtype=float))
    if table.shape[1] < 2:
        return float(table.mean()), math.nan
    return float(table.mean()), _half_width(*_spreads(table), len(table))


def between(mean: float, half: float, lowest: float, highest: float) -> tuple[float, float]:
    """An interval's ends. With two seeds, they may otherwise lie beyond what is possible."""
    return float(max(lowest, mean - half)), float(min(highest, mean + half))


def accuracy_interval(correct: np.ndarray) -> tuple[float, float, float]:
    """The percentage of right answers in a table (seeds, images), and its interval's ends. That is
    Wilson's interval, as train.py prints it, widened by the seeds' share as above."""
    found = accuracy(torch.from_numpy(correct.mean(axis=0) / 100))
    mean, (low, high) = found["top1"], found["top1_interval"]
    seeds = _half_width(0, _spreads(correct)[1], len(correct))
    below, above = math.hypot(mean - low, seeds), math.hypot(high - mean, seeds)
    return mean, max(0, mean - below), min(100, mean + above)


def _spreads(table: np.ndarray) -> tuple[float, float]:
    """The half-width that the images give, and the variance between seeds."""
    seeds, images = table.shape
    by_seed, by_image = table.mean(1, keepdims=True), table.mean(0, keepdims=True)
    from_images = _t(images - 1) * math.sqrt(by_image.var(ddof=1) / images)
    if seeds == 1:
        return from_images, 0
    # Seeds differ partly by noise on single images, which `from_images` has counted already.
    noise = ((table - by_seed - by_image + table.mean()) ** 2).sum() / (seeds - 1) / (images - 1)
    return from_images, max(0.0, by_seed.var(ddof=1) - noise / images)


def _half_width(from_images: float, seed_variance: float, seeds: int) -> float:
    from_seeds = _t(seeds - 1) * math.sqrt(seed_variance / seeds) if seed_variance else 0
    return math.hypot(from_images, from_seeds)


@cache
def _t(freedom: int) -> float:
    """Student's 97.5% point. With t = √ν tan θ, the density of θ is proportional to cos^(ν-1) θ."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
