"""Draw what the SVD sees in a photo: the paper's Figures 1 and 6.

    python -m experiments.heatmaps docs/cat.jpg --out maps.png
    python -m experiments.heatmaps shapes/4000 --checkpoint runs/demo/ckpt.pt --out maps.png

A left singular vector has one number per token, so without the [CLS] entry it folds back into the
patch grid (§3.1). Each photo and model gets a row: the SVD's foreground mask, the leading
vectors at each chosen layer, and where the pooled tokens look in the last block.
"""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import data
from experiments import subjects
from experiments.foreground import mask_layer, to_mask
from experiments.pictures import Figure
from support.console import show
from support.errors import InputError, plain_errors
from support.files import user_path
from support.shapes import draw_shape
from svdvit import foreground_score, preprocess

_MAX_ROWS = 64


def _read(name: str) -> Image.Image:
    """A file, or a drawn shape by the name that it has in predictions.csv."""
    if (shape := re.fullmatch(r"shapes/(\d+)", name)) and not Path(name).exists():
        return draw_shape(int(shape[1]))[0]
    return data.read_image(user_path(name), at_least=1024)


@torch.no_grad()
def _prediction(subject: subjects.Subject, photo: Image.Image) -> str:
    if not subject.checkpoint:
        return ""
    image = subject.model.preprocess(photo)
    probability, best = subject.model(image[None])[0].softmax(0).max(0)
    return f"{subject.checkpoint['classes'][best][:28]} ({probability:.0%})"


def _draw_row(
    axes: Any, subject: subjects.Subject, photo: Image.Image, layers: list[int], vectors: int
) -> tuple[Any, Any]:
    c = subject.model.config
    seen = list(subject.model.inspect_all(preprocess(photo, c.image_size, crop=0)[None]))
    axes[0].set_xlabel(_prediction(subject, photo), loc="left", fontsize=9, parse_math=False)
    photo = photo.copy()
    photo.thumbnail((400, 400))
    extent = (0, photo.width, photo.height, 0)

    def heatmap(axis: Any, values: Tensor, title: str, **colours: Any) -> Any:
        grid = values[-c.patches :].view(math.isqrt(c.patches), -1)
        axis.set_title(title, fontsize=10)
        return axis.imshow((grid / grid.abs().max()).numpy(), extent=extent, vmax=1, **colours)

    for axis in axes[:2]:
        axis.imshow(photo, extent=extent)
    score = foreground_score(seen[mask_layer(c)].tokens[:, -c.patches :])[0]
    outside = ~to_mask(score, photo.height, photo.width).numpy()
    axes[1].imshow(outside * 0, cmap="gray", alpha=0.75 * outside, extent=extent)
    axes[1].set_title(f"SVD mask, layer {mask_layer(c)}", fontsize=10)

    panels = [(layer, i) for layer in layers for i in range(vectors)]
    for axis, (layer, i) in zip(axes[2:-1], panels, strict=True):
        title = f"layer {layer}, vector {i + 1}"
        signed = heatmap(axis, seen[layer].u[0, :, i], title, cmap="RdBu_r", vmin=-1)

    assert seen[-1].attention is not None
    axes[-1].imshow(photo.convert("L"), cmap="gray", extent=extent)
    title = f"attention, block {c.depth}"
    looks = heatmap(axes[-1], seen[-1].attention[0], title, cmap="inferno", vmin=0, alpha=0.6)
    return signed, looks


def _figure(args: argparse.Namespace) -> Figure:
    if len(args.images) * max(1, len(args.checkpoint)) > _MAX_ROWS:
        raise InputError(f"one picture holds at most {_MAX_ROWS} rows of photo and model.")
    photos = [(Path(name).name, _read(name)) for name in args.images]
    models = list(subjects.load(args.checkpoint, args.weights))
    paths = [user_path(path).resolve() for path in args.checkpoint]
    origins = [(p if p.is_dir() else p.parent).name for p in paths] or [args.weights]
    depth = min(subject.model.config.depth for subject in models)
    rank = min(subject.model.config.rank for subject in models)
    layers = args.layers or [1, max(1, depth - 2)]
    if not all(0 <= layer <= depth for layer in layers) or not 1 <= args.vectors <= rank:
        raise InputError(f"--layers must be from 0 to {depth}, and --vectors from 1 to {rank}.")

    rows = [(*photo, *model) for photo in photos for model in zip(models, origins, strict=True)]
    columns = 3 + len(layers) * args.vectors
    figure = Figure(figsize=(1.6 * columns, 1.9 * len(rows) + 0.6), layout="constrained")
    bare: dict[str, Any] = {"xticks": [], "yticks": []}
    grid = figure.subplots(len(rows), columns, squeeze=False, subplot_kw=bare)
    for axes, (photo_name, photo, subject, origin) in zip(grid, rows, strict=True):
        signed, attention = _draw_row(axes, subject, photo, layers, args.vectors)
        axes[0].set_title(photo_name[:24], fontsize=10, parse_math=False)
        axes[0].set_ylabel(f"{subject.name}\n{origin[:24]}", fontsize=8, parse_math=False)
    bar = figure.colorbar(signed, ax=grid[-1, 2:-1], location="bottom", aspect=60, ticks=[-1, 0, 1])
    bar.set_label("a patch's entry in the vector, as a share of the map's largest")
    figure.colorbar(attention, ax=grid[-1, -1], location="bottom", aspect=10, ticks=[0, 1])
    for axis in grid.flat:
        axis.set_anchor("S")  # as the colour bars have done to their own panels
    return figure


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw singular vectors, attention and a mask.")
    add = parser.add_argument
    add("images", nargs="+", help="photos, or drawn shapes such as shapes/4000")
    add("--checkpoint", action="append", default=[], help="repeat it to compare (default: none)")
    subjects.add_weights_flag(parser)
    add("--layers", nargs="+", type=int, help="whose vectors to draw (default: 1 and depth - 2)")
    add("--vectors", type=int, default=3, help="how many for each layer (default: 3)")
    add("--out", type=user_path, required=True, help="the picture to write (required)")
    args = parser.parse_args(argv)
    if args.out.resolve() in [user_path(path).resolve() for path in args.images]:
        raise InputError(f"--out would overwrite the photo {args.out}.")
    figure = _figure(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=100, bbox_inches="tight")
    show(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
