"""The tutorial's two ways of showing a tensor. Each writes a PNG file, and a notebook shows it."""

import builtins
import math
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

try:
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("error: drawing needs matplotlib: pip install matplotlib") from None

folder = Path("runs/tutorial")  # experiments.tutorial points this at the docs


def save(figure: Figure, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{name}.png", dpi=100)
    with Image.open(folder / f"{name}.png") as full:  # A palette makes it a third of the size.
        small = full.convert("RGB").quantize(256, dither=Image.Dither.NONE)
    small.save(folder / f"{name}.png", optimize=True)
    if hasattr(builtins, "display"):  # IPython puts it there, in Jupyter and Colab alike.
        builtins.display(small)


def panel(axis: Any, values: Tensor) -> None:
    """A model's input (3, size, size), a grey picture, or one number per patch."""
    values = values.detach()
    if values.ndim == 3:
        axis.imshow((values.permute(1, 2, 0) + 1).div(2).clamp(0, 1))
    elif values.ndim == 2:
        axis.imshow(values, cmap="gray", vmin=-1, vmax=1)
    else:
        grid, limit = values.view(math.isqrt(len(values)), -1), values.abs().max()
        axis.imshow(grid, cmap="RdBu_r", vmin=-limit, vmax=limit)
    axis.set(xticks=[], yticks=[])


def show(name: str, panels: dict[str, Tensor]) -> None:
    """Titled panels, four to a row. In a map, red is positive and blue is negative."""
    columns, rows = min(4, len(panels)), math.ceil(len(panels) / 4)
    figure = Figure(figsize=(8, rows * min(3.2, 8 / columns + 0.3)), layout="constrained")
    for number, (title, values) in enumerate(panels.items(), 1):
        panel(axis := figure.add_subplot(rows, columns, number), values)
        axis.set_title(title, fontsize=12)
    save(figure, name)


def plot(
    name: str, curves: dict[str, Tensor], across: str, up: str, first: int = 1, at: Any = None
) -> None:
    """Curves on a logarithmic scale: the upright one, or the level one if `at` gives its values."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axis = figure.add_subplot()
    for label, values in curves.items():
        places = first + torch.arange(len(values)) if at is None else at
        axis.plot(places, values.detach(), ".-", label=label)
    axis.locator_params(axis="x", integer=True)
    axis.set(**{"yscale" if at is None else "xscale": "log"})
    axis.set_xlabel(across, fontsize=12)
    axis.set_ylabel(up, fontsize=12)
    axis.legend(fontsize=12)
    save(figure, name)
