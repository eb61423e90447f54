"""Does SVD make a ViT attend more to the foreground? Measure it against true masks.

    python -m experiments.foreground --images DIR --masks DIR
    python -m experiments.foreground --dataset cub --checkpoint vit.pt --checkpoint spc.pt

It is easy to be fooled here: photographers centre their subjects, so a bump in the middle scores
well without seeing the image. Every figure therefore stands beside three controls: a flat map
(chance), that bump (centre), and the same model's map of another image (other).

Checkpoints that differ only in seed count as one model, and each model is compared with the first.
docs/foreground.md defines the measures.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import data
from experiments import subjects
from experiments.intervals import between, mean_interval
from support import hardware
from support.console import progress, show
from support.datasets import cub_table
from support.errors import InputError, plain_errors
from support.files import user_path
from support.image_folders import list_images, text
from support.shapes import draw_shape
from support.tables import escape, table
from svdvit import Config, SVDViT, center_crop, center_prior, foreground_score, preprocess
from workflow.settings import PORTABLE

_ARTIFACT = 4  # A token this many times the median length is an artifact.
_LONGEST = "longest token ÷ median"  # the one measure that is not a percentage
_Figures = dict[tuple[int | None, str], dict[str, Tensor]]  # (layer, measure): column: per image
_Pair = tuple[Image.Image, Image.Image]  # a photo and its mask, where 255 is foreground
_Scene = tuple[Callable[[], _Pair], str | None]  # how to read a pair, and its class if it has one
_View = Callable[[int], tuple[Image.Image, Tensor]]  # the same as a model sees it, by its number


# ---- Photos whose true foreground is known ----


def from_folders(images: Path, masks: Path) -> list[_Scene]:
    def read(photo: Path, truth: Path) -> _Pair:
        values = np.asarray(data.read_image(truth)).max(axis=2)
        inside = values > values.max() / 2  # Some tools save foreground as 255, and others as 1.
        return data.read_image(photo), Image.fromarray(inside).convert("L")

    by_name, scenes = defaultdict(list), list[_Scene]()
    for path in list_images(masks):
        by_name[text(str(path.relative_to(masks).with_suffix("")))].append(path)
    for path in list_images(images):
        found = by_name[text(str(path.relative_to(images).with_suffix("")))]
        if len(found) != 1:
            raise InputError(f"{path} needs one mask of its name in {masks}, not {len(found)}.")
        scenes.append((partial(read, path, found[0]), None))
    return scenes


def from_dataset(name: str, data_dir: str, first_classes: int = 0) -> list[_Scene]:
    def bird(path: Path) -> _Pair:
        photo = data.read_image(path)
        x, y, width, height = map(float, box_of[path].split())
        box = Image.new("L", photo.size)
        ImageDraw.Draw(box).rectangle((x, y, x + width - 1, y + height - 1), 255)
        return photo, box

    test = data.load(name, data_dir, first_classes)[1]
    assert test is not None
    if name == "cub":
        folder = user_path(data_dir) / "CUB_200_2011"
        files, boxes = cub_table(folder, "images"), cub_table(folder, "bounding_boxes")
        box_of = {folder / "images" / files[i]: box for i, box in boxes.items()}
    read: Any = bird if name == "cub" else draw_shape
    classes = [test.classes[label] for label in test.labels]
    return [(partial(read, x), label) for x, label in zip(test.sources, classes, strict=True)]


# ---- The SVD's mask, as an outline in pixels ----


def mask_layer(config: Config) -> int:
    """A third of the way up, tokens know what they show and still know where they are."""
    return config.depth // 3


def to_mask(score: Tensor, height: int, width: int, threshold: float = 2 / 3) -> Tensor:
    """One image's scores (N,) -> booleans (height, width). Cutting after the resize, not before,
    gives an outline finer than the patch grid."""
    side = math.isqrt(len(score))
    smooth = F.interpolate(score.view(1, 1, side, side), (height, width), mode="bilinear")
    return smooth[0, 0] > threshold


# ---- How well maps (images, N) agree with a region: one number per image ----


def share(maps: Tensor, region: Tensor) -> Tensor:
    return (maps * region).sum(-1) / maps.sum(-1)


def auc(maps: Tensor, region: Tensor) -> Tensor:
    """The chance that a foreground patch outranks a background one; NaN if either is absent."""
    inside = region > 0.5
    ordered, maps = maps.sort(-1).values.contiguous(), maps.contiguous()
    ranks = (torch.searchsorted(ordered, maps) + torch.searchsorted(ordered, maps, right=True)) / 2
    n = inside.sum(-1)
    pairs = n * (inside.shape[-1] - n)
    return torch.where(pairs > 0, ((ranks * inside).sum(-1) - n**2 / 2) / pairs, math.nan)


def best_auc(u: Tensor, region: Tensor) -> Tensor:
    """An oracle: the true mask picks the best of the vectors (images, N, n), and its sign."""
    each = torch.stack([auc(vector, region) for vector in u.unbind(-1)])
    return torch.maximum(each, 1 - each).amax(0)


def iou(found: Tensor, truth: Tensor) -> float:
    union = int((found | truth).sum())
    return int((found & truth).sum()) / union if union else 1.0


def controlled(
    measure: Callable[[Tensor, Tensor], Tensor], maps: Tensor, region: Tensor
) -> dict[str, Tensor]:
    bump = center_prior(maps.shape[1]).expand(region.shape)
    bump = bump[..., None] if maps.ndim == 3 else bump
    versions = {
        "value": maps,
        "chance": torch.ones_like(bump),
        "centre": bump,
        "other": maps.roll(len(maps) // 2, 0),
    }
    return {column: measure(version, region) for column, version in versions.items()}


# ---- Measuring a model ----


def _observe(
    model: SVDViT, view: _View, count: int, precision: str, args: argparse.Namespace
) -> dict[Any, Tensor]:
    """One pass over the images, keeping the few numbers per patch that the measures need."""
    c, device = model.config, model.pos_embed.device
    masked = mask_layer(c) if args.mask_layer is None else args.mask_layer
    if not 0 <= masked <= c.depth:
        raise InputError(f"the mask needs a layer from 0 to {c.depth}.")
    kept: dict[Any, list[Tensor]] = defaultdict(list)
    for batch in progress(torch.arange(count).split(4), "maps"):
        pairs = [view(i) for i in batch.tolist()]
        for _, truth in pairs:
            region = F.adaptive_avg_pool2d(truth[None].float(), math.isqrt(c.patches))
            kept["region"].append(region.flatten(1))
        with hardware.autocast(device, precision):
            images = torch.stack([preprocess(photo, c.image_size, 0) for photo, _ in pairs])
            layers = list(model.inspect_all(images.to(device)))
            kept["logits"].append(model.finish(layers[-1].tokens, c.depth).float().cpu())
        patches = layers[masked].tokens[:, -c.patches :].cpu()
        kept["score"].append(foreground_score(patches))
        for layer, seen in enumerate(layers):
            lengths = seen.tokens[:, -c.patches :].norm(dim=-1).cpu()
            kept[layer, "length"].append(lengths / lengths.median(1, True).values)
            kept[layer, "u"].append(seen.u[:, -c.patches :].cpu())
            if seen.attention is not None:
                kept[layer, "attention"].append(seen.attention[:, -c.patches :].cpu())
    return {key: torch.cat(parts) for key, parts in kept.items()}


def _layer_figures(got: dict[Any, Tensor], layer: int) -> _Figures:
    u, region, artifacts = got[layer, "u"], got["region"], got[layer, "length"] > _ARTIFACT
    maps = {"vectors": ((u**2).mean(-1), artifacts), "vector 1": (u[..., 0] ** 2, artifacts)}
    if layer:  # A block's attention falls on the tokens of the layer before.
        maps["attention"] = got[layer, "attention"], got[layer - 1, "length"] > _ARTIFACT
    figures: _Figures = {}
    for name, (values, long) in maps.items():
        figures[layer, f"{name}: foreground share"] = controlled(share, values, region)
        figures[layer, f"{name}: AUC"] = controlled(auc, values, region)
        figures[layer, f"{name}: artifact share"] = controlled(share, values, long)
    figures[layer, "best vector: oracle AUC"] = controlled(best_auc, u, region)
    figures[layer, _LONGEST] = {"value": got[layer, "length"].amax(1)}
    return figures


def _mask_figures(scores: Tensor, view: _View) -> _Figures:
    ious, bump = [], center_prior(scores.shape[1])
    for i, score in enumerate(scores):
        truth = view(i)[1]
        height, width = truth.shape
        found = (
            to_mask(score, height, width),
            torch.ones_like(truth),
            to_mask(bump, height, width, 0.4),  # its best on ECSSD
            to_mask(scores[i - len(scores) // 2], height, width),
        )
        ious.append([iou(each, truth) for each in found])
    columns = ("value", "chance", "centre", "other")
    return {(None, "mask IoU"): dict(zip(columns, torch.tensor(ious).T, strict=True))}


def _measure(subject: subjects.Subject, photos: list[_Scene], args: argparse.Namespace) -> _Figures:
    device = hardware.pick_device(args.device)
    model, checkpoint = subject.model.to(device), subject.checkpoint
    precision = hardware.native_precision(device)
    if checkpoint:
        precision = hardware.pick_precision(checkpoint["precision"], device)

    def view(index: int) -> tuple[Image.Image, Tensor]:
        """A data set's images are cropped as in evaluation; a folder's are kept whole."""
        (photo, truth), size = photos[index][0](), model.config.image_size
        if args.dataset:
            photo, truth = (center_crop(each, size, model.crop) for each in (photo, truth))
        return photo, torch.from_numpy(np.asarray(truth) > 127)

    got = _observe(model, view, len(photos), precision, args)

    figures: _Figures = {}
    for layer in range(model.config.depth + 1):
        figures |= _layer_figures(got, layer)
    figures |= _mask_figures(got["score"], view)
    if checkpoint and {name for _, name in photos} <= set(checkpoint["classes"]):
        labels = torch.tensor([checkpoint["classes"].index(str(name)) for _, name in photos])
        right = (got["logits"].argmax(1) == labels).float()
        chance = torch.full_like(right, 1 / model.config.num_classes)
        figures[None, "accuracy"] = {"value": right, "chance": chance}
    return figures


# ---- The report ----


def _summarize(results: dict[str, dict[Any, _Figures]]) -> list[dict[str, Any]]:
    """`results` has each model's figures by seed."""

    def interval(values: Tensor) -> list[float | None]:
        values = values[:, values.isfinite().all(0)]
        pair = mean_interval(values.numpy()) if values.numel() else (math.nan, math.nan)
        return [round(x, 4) if math.isfinite(x) else None for x in pair]

    def stack(model: dict[Any, _Figures], seeds: Any, key: Any, column: str = "value") -> Tensor:
        return torch.stack([model[seed][key][column] for seed in seeds])

    rows, first = [], next(iter(results.values()))
    for name, seeds in results.items():
        shared = [] if seeds is first else [seed for seed in seeds if seed in first]
        for key, columns in next(iter(seeds.values())).items():
            tables = {column: stack(seeds, seeds, key, column) for column in columns}
            if shared and key in first[shared[0]]:
                tables["minus first"] = stack(seeds, shared, key) - stack(first, shared, key)
            row = {"model": name, "seeds": len(seeds), "layer": key[0], "measure": key[1]}
            rows.append(row | {column: interval(values) for column, values in tables.items()})
    return rows


def _markdown(rows: list[dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], column: str) -> str:
        mean, half = row.get(column, (None, None))
        scale, highest = (1, math.inf) if row["measure"] == _LONGEST else (100, 1)
        if mean is None or not half:
            return "" if mean is None else f"{scale * mean:.1f}"
        low, high = between(mean, half, -highest if column == "minus first" else 0, highest)
        if (low, high) == (mean - half, mean + half):
            return f"{scale * mean:.1f} ± {scale * half:.1f}"
        return f"{scale * mean:.1f} [{scale * low:.1f}, {scale * high:.1f}]"

    possible = ("value", "chance", "centre", "other", "minus first")
    columns = [column for column in possible if any(column in row for row in rows)]
    lines = []
    for row in sorted(rows, key=lambda row: (row["measure"], row["layer"] or 0)):
        layer = "" if row["layer"] is None else str(row["layer"])
        figures = [cell(row, column) for column in columns]
        lines.append([row["measure"], layer, escape(row["model"]), *figures])
    return table(["Measure (%)", "Layer", "Model", *map(str.capitalize, columns)], lines)


def _chosen_scenes(args: argparse.Namespace) -> list[_Scene]:
    if bool(args.images) != bool(args.masks) or bool(args.images) == bool(args.dataset):
        raise InputError("give either --images with --masks, or --dataset.")
    if args.first < 1 or args.every < 1:
        raise InputError("--first and --every must be at least 1.")
    if args.dataset:
        found = from_dataset(args.dataset, args.data_dir, args.first_classes)
    else:
        found = from_folders(args.images, args.masks)
    if len(found := found[args.first - 1 : args.last : args.every]) < 2:
        raise InputError("at least two images are needed: each is another's control.")
    return found


@plain_errors()
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure how much a model favours the foreground.")
    add = parser.add_argument
    add("--images", type=user_path, help="a folder of photos (default: none)")
    add("--masks", type=user_path, help="a folder of masks with the photos' names (default: none)")
    add("--dataset", choices=("cub", "shapes"), help="its test images (default: none)")
    add("--data-dir", default="data", help="where CUB lives (default: data)")
    add("--first-classes", type=int, default=0, help="as in train.py (default: all)")
    add("--checkpoint", action="extend", nargs="+", help="models (default: the pretrained weights)")
    add("--first", type=int, default=1, help="the first image to use, counting from 1 (default: 1)")
    add("--last", type=int, help="the last image to use (default: the last there is)")
    add("--every", type=int, default=1, help="use every so many images (default: 1)")
    add("--layers", type=int, nargs="+", help="the layers to print (default: all)")
    add("--mask-layer", type=int, help="whose tokens make the mask (default: a third of the depth)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add("--json", action="store_true", help="print JSON (default: a Markdown table)")
    subjects.add_weights_flag(parser)
    add("--image-size", type=int, help="what those weights see (default: 224)")
    args = parser.parse_args(argv)
    photos = _chosen_scenes(args)
    groups: dict[str, tuple[str, dict[Any, _Figures]]] = {}
    size = {} if args.image_size is None else {"image_size": args.image_size}
    if size and args.checkpoint:
        raise InputError("a checkpoint keeps its own size, so leave out --image-size.")
    for subject in subjects.load(args.checkpoint, args.weights, **size):
        name, recipe = subject.name, subject.checkpoint.get("settings", {})
        key = repr([item for item in recipe.items() if item[0] not in ("seed", *PORTABLE)])
        while key in groups and recipe.get("seed") in groups[key][1]:
            key += "'"  # The same seed again, such as another epoch, is another model.
        if any(name == taken for taken, _ in groups.values()):
            name += f" ({len(groups) + 1})"
        groups.setdefault(key, (name, {}))[1][recipe.get("seed")] = _measure(subject, photos, args)

    rows = _summarize(dict(groups.values()))
    rows = [row for row in rows if not args.layers or row["layer"] in (None, *args.layers)]
    if args.json:
        first_iou = next(row["value"][0] for row in rows if row["measure"] == "mask IoU")
        print(json.dumps({"iou": first_iou, "count": len(photos), "rows": rows}))
    else:
        show(f"{len(photos)} images, with 95% intervals.\n\n{_markdown(rows)}")
        if any(row["seeds"] == 2 for row in rows):
            print("Two seeds give very wide intervals. A third narrows their part about threefold.")


if __name__ == "__main__":
    main()
