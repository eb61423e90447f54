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
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor
from tqdm import tqdm

import data
import evaluate
import train
from experiments import mask, report
from experiments.heatmaps import _model_name, _whole
from experiments.intervals import mean_interval
from svdvit import Config, SVDViT, load_checkpoint
from weights_convert import load_pretrained

_ARTIFACT = 4  # A token this many times the median length is an artifact.
_Pair = tuple[Image.Image, Image.Image]  # a photo and its mask, where 255 is foreground
_Figures = dict[tuple[int | None, str], dict[str, Tensor]]  # (layer, measure): column: per image


@dataclass
class _Scenes:
    items: list[Any]
    read: Callable[[Any], _Pair]
    classes: list[str] | None = None  # one name per item, if the images have classes


def _from_folders(images: Path, masks: Path) -> _Scenes:
    by_name = defaultdict(list)
    for path in data.list_images(masks):
        by_name[data._text(str(path.relative_to(masks).with_suffix("")))].append(path)
    pairs = []
    for path in data.list_images(images):
        found = by_name[data._text(str(path.relative_to(images).with_suffix("")))]
        if len(found) != 1:
            raise ValueError(f"{path} needs one mask of its name in {masks}, not {len(found)}.")
        pairs.append((path, found[0]))

    def read(pair: tuple[Path, Path]) -> _Pair:
        values = np.asarray(data.read_image(pair[1])).max(axis=2)
        inside = values > values.max() / 2  # Some tools save foreground as 255, and others as 1.
        return data.read_image(pair[0]), Image.fromarray(inside).convert("L")

    return _Scenes(pairs, read)


def _from_dataset(name: str, data_dir: str) -> _Scenes:
    test = data.load(name, data_dir)[1]
    assert test is not None
    classes = [test.classes[label] for label in test.labels]
    if name == "shapes":
        return _Scenes(test.sources, data.draw_shape, classes)
    folder = Path(data_dir).expanduser() / "CUB_200_2011"
    files, boxes = data._cub_table(folder, "images"), data._cub_table(folder, "bounding_boxes")
    box_of = {folder / "images" / files[i]: box for i, box in boxes.items()}

    def read(path: Path) -> _Pair:
        photo = data.read_image(path)
        x, y, width, height = map(float, box_of[path].split())
        box = Image.new("L", photo.size)
        ImageDraw.Draw(box).rectangle((x, y, x + width - 1, y + height - 1), 255)
        return photo, box

    return _Scenes(test.sources, read, classes)


# ---- Measures. Each takes maps (images, N) and gives one number per image. ----


def _share(maps: Tensor, region: Tensor) -> Tensor:
    return (maps * region).sum(-1) / maps.sum(-1)


def _auc(maps: Tensor, region: Tensor) -> Tensor:
    """The chance that a foreground patch outranks a background one; NaN if either is absent."""
    inside = region > 0.5
    ordered, maps = maps.sort(-1).values.contiguous(), maps.contiguous()
    ranks = (torch.searchsorted(ordered, maps) + torch.searchsorted(ordered, maps, right=True)) / 2
    n = inside.sum(-1)
    pairs = n * (inside.shape[-1] - n)
    return torch.where(pairs > 0, ((ranks * inside).sum(-1) - n**2 / 2) / pairs, math.nan)


def _best_auc(u: Tensor, region: Tensor) -> Tensor:
    """An oracle: the true mask picks the best of the vectors (images, N, n), and its sign."""
    each = torch.stack([_auc(vector, region) for vector in u.unbind(-1)])
    return torch.maximum(each, 1 - each).amax(0)


def _iou(found: Tensor, truth: Tensor) -> float:
    union = int((found | truth).sum())
    return int((found & truth).sum()) / union if union else 1.0


def _controlled(
    measure: Callable[[Tensor, Tensor], Tensor], maps: Tensor, region: Tensor
) -> dict[str, Tensor]:
    bump = mask.center_prior(math.isqrt(maps.shape[1])).expand(region.shape)
    bump = bump[..., None] if maps.ndim == 3 else bump
    versions = {
        "value": maps,
        "chance": torch.ones_like(bump),
        "centre": bump,
        "other": maps.roll(len(maps) // 2, 0),
    }
    return {column: measure(version, region) for column, version in versions.items()}


# ---- One model on all scenes ----


def _measure(model: SVDViT, saved: dict[str, Any], scenes: _Scenes, precision: str) -> _Figures:
    c, device = model.config, model.pos_embed.device
    side, indices = math.isqrt(c.patches), range(len(scenes.items))

    def view(i: int) -> _Pair:
        """A data set's images are cropped as in evaluation; a folder's are kept whole."""
        photo, truth = scenes.read(scenes.items[i])
        if scenes.classes is None:
            return photo, truth
        crop = saved["settings"]["crop"] if saved else 0.875
        return data.center_crop(photo, c.image_size, crop), data.center_crop(
            truth, c.image_size, crop
        )

    kept: dict[Any, list[Tensor]] = defaultdict(list)
    for begin in tqdm(indices[::4], "maps", leave=False, disable=None):
        pairs = [view(i) for i in indices[begin : begin + 4]]
        kept["region"] += [
            F.adaptive_avg_pool2d(_booleans(truth)[None].float(), side).flatten(1)
            for _, truth in pairs
        ]
        with evaluate._autocast(device, precision):
            batch = torch.stack([_whole(photo, c.image_size) for photo, _ in pairs]).to(device)
            layers = list(model.inspect_all(batch))
            kept["logits"].append(model.finish(layers[-1].tokens, c.depth).float().cpu())
        kept["score"].append(
            mask.foreground_score(layers[mask.mask_layer(c)].tokens[:, -c.patches :])
        )
        for layer, seen in enumerate(layers):
            lengths = seen.tokens[:, -c.patches :].norm(dim=-1).cpu()
            kept[layer, "artifacts"].append(lengths > _ARTIFACT * lengths.median(1, True).values)
            kept[layer, "u"].append(seen.u[:, -c.patches :].cpu())
            if seen.attention is not None:
                kept[layer, "attention"].append(seen.attention[:, -c.patches :].cpu())
    got = {key: torch.cat(parts) for key, parts in kept.items()}

    figures: _Figures = {}
    for layer in range(c.depth + 1):
        u = got[layer, "u"]
        maps = {
            "vectors": ((u**2).mean(-1), got[layer, "artifacts"]),
            "vector 1": (u[..., 0] ** 2, got[layer, "artifacts"]),
        }
        if layer:  # A block's attention falls on the tokens of the layer before.
            maps["attention"] = got[layer, "attention"], got[layer - 1, "artifacts"]
        for name, (values, artifacts) in maps.items():
            figures[layer, f"{name}: foreground share"] = _controlled(_share, values, got["region"])
            figures[layer, f"{name}: AUC"] = _controlled(_auc, values, got["region"])
            figures[layer, f"{name}: artifact share"] = _controlled(_share, values, artifacts)
        figures[layer, "best vector: oracle AUC"] = _controlled(_best_auc, u, got["region"])

    ious = []
    for i in indices:
        truth = _booleans(view(i)[1])
        height, width = truth.shape
        found = (
            mask.to_mask(got["score"][i], height, width),
            torch.ones_like(truth),
            mask.to_mask(mask.center_prior(side), height, width, 0.4),  # its best on ECSSD
            mask.to_mask(got["score"][i - len(indices) // 2], height, width),
        )
        ious.append([_iou(each, truth) for each in found])
    columns = ("value", "chance", "centre", "other")
    figures[None, "mask IoU"] = dict(zip(columns, torch.tensor(ious).T, strict=True))

    if saved and scenes.classes and set(scenes.classes) <= set(saved["classes"]):
        labels = torch.tensor([saved["classes"].index(name) for name in scenes.classes])
        logits = {
            "accuracy": got["logits"],
            "accuracy on its own class's background": _swapped(
                model, view, labels, True, precision
            ),
            "accuracy on another class's background": _swapped(
                model, view, labels, False, precision
            ),
        }
        for name, values in logits.items():
            figures[None, name] = {
                "value": (values.argmax(1) == labels).float(),
                "chance": torch.full(labels.shape, 1 / c.num_classes),
            }
    return figures


def _booleans(truth: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(truth) > 127)


def _swapped(
    model: SVDViT, view: Callable[[int], _Pair], labels: Tensor, same_class: bool, precision: str
) -> Tensor:
    """Logits with each object pasted on another image's background. Pasting leaves seams, and a
    swap within the class shows what those alone cost."""
    rng, device, logits = np.random.default_rng(0), model.pos_embed.device, []
    for batch in tqdm(torch.arange(len(labels)).split(4), "swaps", leave=False, disable=None):
        pasted = []
        for i in batch.tolist():
            donors = [j for j in np.flatnonzero((labels == labels[i]) == same_class) if j != i]
            pasted.append(data.to_tensor(_paste(view(i), view(int(rng.choice(donors or [i]))))))
        with evaluate._autocast(device, precision):
            logits.append(model(torch.stack(pasted).to(device)).float().cpu())
    return torch.cat(logits)


def _paste(subject: _Pair, donor: _Pair) -> Image.Image:
    """The donor's own object is painted over with its background's mean colour."""
    pixels, hole = np.array(donor[0]), np.asarray(donor[1]) > 0
    pixels[hole] = 128 if hole.all() else pixels[~hole].mean(axis=0)
    return Image.composite(subject[0], Image.fromarray(pixels), subject[1])


# ---- The report ----


def _summarize(models: dict[str, list[_Figures]]) -> list[dict[str, Any]]:
    def interval(table: Tensor) -> list[float | None]:
        table = table[:, table.isfinite().all(0)]
        pair = mean_interval(table.numpy()) if table.numel() else (math.nan, math.nan)
        return [round(x, 4) if math.isfinite(x) else None for x in pair]

    rows, first = [], next(iter(models.values()))
    for name, seeds in models.items():
        for key, columns in seeds[0].items():
            tables = {
                column: torch.stack([seed[key][column] for seed in seeds]) for column in columns
            }
            if seeds is not first and key in first[0] and len(first) == len(seeds):
                tables["minus first"] = tables["value"] - torch.stack(
                    [s[key]["value"] for s in first]
                )
            rows.append(
                {
                    "model": name,
                    "seeds": len(seeds),
                    "layer": key[0],
                    "measure": key[1],
                    **{column: interval(table) for column, table in tables.items()},
                }
            )
    return rows


def _markdown(rows: list[dict[str, Any]]) -> str:
    def cell(mean: float | None = None, half: float | None = None) -> str:
        return (
            "" if mean is None else f"{100 * mean:.1f}" + (f" ± {100 * half:.1f}" if half else "")
        )

    columns = [
        c
        for c in ("value", "chance", "centre", "other", "minus first")
        if any(c in row for row in rows)
    ]
    return report._table(
        ["Measure (%)", "Layer", "Model", *(column.capitalize() for column in columns)],
        [
            [
                row["measure"],
                "" if row["layer"] is None else str(row["layer"]),
                row["model"],
                *(cell(*row.get(column, ())) for column in columns),
            ]
            for row in sorted(rows, key=lambda row: (row["measure"], row["layer"] or 0))
        ],
    )


@torch.no_grad()
def _run(args: argparse.Namespace) -> None:
    if bool(args.images) != bool(args.masks) or bool(args.images) == bool(args.dataset):
        raise ValueError("give either --images with --masks, or --dataset.")
    scenes = (
        _from_dataset(args.dataset, args.data_dir)
        if args.dataset
        else _from_folders(args.images, args.masks)
    )
    if args.first < 1 or args.every < 1:
        raise ValueError("--first and --every must be at least 1.")
    chosen = slice(args.first - 1, args.last, args.every)
    scenes = _Scenes(scenes.items[chosen], scenes.read, scenes.classes and scenes.classes[chosen])
    if len(scenes.items) < 2:
        raise ValueError("at least two images are needed: each is another's control.")
    device = evaluate._pick_device(args.device)

    groups: dict[str, tuple[str, dict[Any, _Figures]]] = {}
    for path in args.checkpoint or [None]:
        model, saved = (
            load_checkpoint(path) if path else (load_pretrained(Config(variant="cls")), {})
        )
        precision = (
            evaluate._pick_precision(saved, device) if saved else evaluate._native_precision(device)
        )
        recipe = saved.get("settings", {})
        key = repr([item for item in recipe.items() if item[0] not in ("seed", *train._PORTABLE)])
        while key in groups and recipe.get("seed") in groups[key][1]:
            key += "'"  # The same seed again, such as another epoch, is another model.
        name = _model_name(model.config) if saved else "pretrained"
        if any(name == taken for taken, _ in groups.values()):
            name += f" ({len(groups) + 1})"
        figures = _measure(model.to(device).eval(), saved, scenes, precision)
        groups.setdefault(key, (name, {}))[1][recipe.get("seed")] = figures

    rows = _summarize({name: [seeds[s] for s in sorted(seeds)] for name, seeds in groups.values()})
    rows = [row for row in rows if not args.layers or row["layer"] in (None, *args.layers)]
    iou = next(row["value"][0] for row in rows if row["measure"] == "mask IoU")
    print(
        json.dumps({"iou": iou, "count": len(scenes.items), "rows": rows})
        if args.json
        else f"{len(scenes.items)} images, with 95% intervals.\n\n{_markdown(rows)}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure how much a model favours the foreground.")
    add = parser.add_argument
    add("--images", type=Path, help="a folder of photos (default: none)")
    add("--masks", type=Path, help="a folder of masks with the photos' names (default: none)")
    add("--dataset", choices=("cub", "shapes"), help="its test images (default: none)")
    add("--data-dir", default="data", help="where CUB lives (default: data)")
    add("--checkpoint", action="extend", nargs="+", help="models (default: the pretrained weights)")
    add("--first", type=int, default=1, help="the first image to use, counting from 1 (default: 1)")
    add("--last", type=int, help="the last image to use (default: the last there is)")
    add("--every", type=int, default=1, help="use every so many images (default: 1)")
    add("--layers", type=int, nargs="+", help="the layers to print (default: all)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add("--json", action="store_true", help="print JSON (default: a Markdown table)")
    try:
        _run(parser.parse_args(argv))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
