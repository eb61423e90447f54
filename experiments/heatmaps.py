"""Draw what the SVD sees in a photo: the paper's Figures 1 and 6.

    python -m experiments.heatmaps photo.jpg --out maps.png
    python -m experiments.heatmaps photo.jpg --checkpoint vit.pt --checkpoint spc.pt --out maps.png

A left singular vector has one number per token, so without the [CLS] entry it folds back into the
patch grid (§3.1). Each photo and model gets a row: the mask of experiments/mask.py, the leading
vectors at each chosen layer, and where the pooled tokens look in the last block.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import data
from experiments import mask
from svdvit import Config, SVDViT, load_checkpoint
from weights_convert import load_pretrained

_MAX_ROWS = 64


def _model_name(config: Config) -> str:
    return config.variant + f" at layer {config.layer}" * config.has_module


def _whole(image: Image.Image, size: int) -> Tensor:
    """The model's input with nothing cropped away, so that its maps cover the whole photo."""
    return data.to_tensor(image.resize((size, size), Image.Resampling.BILINEAR))


def _draw_row(
    axes: Any, model: SVDViT, photo: Image.Image, layers: list[int], vectors: int
) -> tuple[Any, Any]:
    c = model.config
    seen = list(model.inspect_all(_whole(photo, c.image_size)[None]))
    photo = photo.copy()
    photo.thumbnail((400, 400))

    def heatmap(axis: Any, values: Tensor, title: str, **colours: Any) -> Any:
        grid = values[-c.patches :].view(math.isqrt(c.patches), -1)
        axis.set_title(title, fontsize=9)
        return axis.imshow(
            (grid / grid.abs().max()).numpy(),
            extent=(0, photo.width, photo.height, 0),
            vmax=1,
            **colours,
        )

    axes[0].imshow(photo)
    score = mask.foreground_score(seen[mask.mask_layer(c)].tokens[:, -c.patches :])[0]
    axes[1].imshow(photo)
    outside = ~mask.to_mask(score, photo.height, photo.width)
    axes[1].imshow(outside.numpy() * 0, cmap="gray", alpha=0.75 * outside.numpy())
    axes[1].set_title(f"SVD mask, layer {mask.mask_layer(c)}", fontsize=9)
    panels = [(layer, i) for layer in layers for i in range(vectors)]
    for axis, (layer, i) in zip(axes[2:-1], panels, strict=True):
        signed = heatmap(
            axis, seen[layer].u[0, :, i], f"layer {layer}, vector {i + 1}", cmap="RdBu_r", vmin=-1
        )
    assert seen[-1].attention is not None
    return signed, heatmap(
        axes[-1], seen[-1].attention[0], f"attention, block {c.depth}", cmap="magma", vmin=0
    )


def _figure(args: argparse.Namespace) -> Figure:
    if len(args.images) * max(1, len(args.checkpoint)) > _MAX_ROWS:
        raise ValueError(f"one picture holds at most {_MAX_ROWS} rows of photo and model.")
    photos = [(Path(path).name, data.read_image(path)) for path in args.images]
    models = [
        (f"{_model_name(model.config)}\n{Path(path).resolve().parent.name}", model)
        for path in args.checkpoint
        for model in [load_checkpoint(path)[0]]
    ]
    models = models or [("pretrained ViT", load_pretrained(Config(variant="cls")).eval())]
    depth, rank = (min(getattr(m.config, key) for _, m in models) for key in ("depth", "rank"))
    layers = args.layers or [1, max(1, depth - 2)]
    if not all(0 <= layer <= depth for layer in layers) or not 1 <= args.vectors <= rank:
        raise ValueError(f"--layers must be from 0 to {depth}, and --vectors from 1 to {rank}.")

    rows = [(photo, model) for photo in photos for model in models]
    columns = 3 + len(layers) * args.vectors
    figure = Figure(figsize=(1.6 * columns, 1.7 * len(rows) + 0.6), layout="constrained")
    grid = figure.subplots(
        len(rows), columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for axes, ((photo_name, photo), (model_name, model)) in zip(grid, rows, strict=True):
        signed, attention = _draw_row(axes, model, photo, layers, args.vectors)
        axes[0].set_title(photo_name[:24], fontsize=9, parse_math=False)
        axes[0].set_ylabel(model_name, fontsize=7, parse_math=False)
    figure.colorbar(
        signed,
        ax=grid[-1, 2:-1],
        location="bottom",
        aspect=60,
        ticks=[-1, 0, 1],
        label="a patch's entry in the vector, as a share of the map's largest",
    )
    figure.colorbar(attention, ax=grid[-1, -1], location="bottom", aspect=10, ticks=[0, 1])
    for axis in grid.flat:
        axis.set_anchor("S")  # as the colour bars have done to their own panels
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw singular vectors, attention and a mask.")
    add = parser.add_argument
    add("images", nargs="+", help="photos")
    add(
        "--checkpoint",
        action="append",
        default=[],
        help="repeat it to compare models (default: the pretrained weights)",
    )
    add("--layers", nargs="+", type=int, help="whose vectors to draw (default: 1 and depth - 2)")
    add("--vectors", type=int, default=3, help="how many for each layer (default: 3)")
    add("--out", type=Path, required=True, help="the picture to write (required)")
    args = parser.parse_args(argv)
    try:
        if args.out.resolve() in [Path(path).resolve() for path in args.images]:
            raise ValueError(f"--out would overwrite the photo {args.out}.")
        figure = _figure(args)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.out, dpi=100)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
