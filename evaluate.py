"""A checkpoint -> its accuracy, or its answer for each photo.

    python evaluate.py ckpt.pt              scores the test images of the run's data set
    python evaluate.py ckpt.pt gull.jpg     names the photo's class

A checkpoint carries its settings, class names and precision, so nothing else need be given.

An accuracy is an estimate from a sample of images, and comes with a 95% interval. On CUB's 5,794
test images that is about ±0.9 points, which is worth remembering when two models differ by less.

Read `predict` and `score`, which train.py also uses, then `main`.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import data
from svdvit import SVDViT, load_checkpoint


@torch.no_grad()
def predict(
    forward: Callable[[Tensor], Tensor], loader: data.Loader, device: torch.device, precision: str
) -> Tensor:
    """Logits (images, classes) in the loader's order. Put the model in eval mode first."""
    batches = tqdm(loader.epoch(), "evaluating", len(loader), leave=False, disable=None)
    with _autocast(device, precision):
        logits = torch.cat([forward(x.to(device, non_blocking=True)) for x, _ in batches])
    if not logits.isfinite().all():
        raise FloatingPointError(
            "the model's outputs are not finite. Try --precision float32, "
            "or train with a lower --lr."
        )
    return logits.float().cpu()


def score(logits: Tensor, labels: list[int]) -> dict[str, Any]:
    """Accuracies in percent. With fewer than five classes top-5 says nothing, and is None."""
    truth = torch.tensor(labels)
    # A stable sort breaks ties as argmax does, by the lower class number.
    hits = logits.argsort(dim=1, descending=True, stable=True)[:, :5] == truth[:, None]
    correct = hits[:, 0].double()
    per_class = [correct[truth == label].mean() for label in truth.unique()]
    return {
        "top1": 100 * correct.mean().item(),
        "top1_interval": _wilson(correct.mean().item(), len(labels)),
        "top5": 100 * hits.any(dim=1).double().mean().item() if logits.shape[1] >= 5 else None,
        "mean_per_class": 100 * torch.stack(per_class).mean().item(),
        "count": len(labels),
    }


def _wilson(p: float, n: int) -> list[float]:
    """Wilson's 95% interval: the true accuracies under which p would be no surprise.
    Unlike p ± 2 standard errors, it stays sensible near 0 or 100% and with few images."""
    z2 = 1.959964**2
    spread = math.sqrt(z2 * n * p * (1 - p) + z2**2 / 4)
    return [100 * min(1, max(0, (n * p + z2 / 2 + side) / (n + z2))) for side in (-spread, spread)]


def _describe(scores: dict[str, Any]) -> str:
    low, high = scores["top1_interval"]
    top5 = "" if scores["top5"] is None else f"top-5 {scores['top5']:.2f}%, "
    return (
        f"top-1 {scores['top1']:.2f}% (95% interval {low:.2f} to {high:.2f}), {top5}"
        f"mean per class {scores['mean_per_class']:.2f}%, "
        f"on {scores['count']:,} {scores['split']} images"
    )


# ---- Where, and how precisely, to compute ----


def _pick_device(name: str) -> torch.device:
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"there is no device {name!r} here. Try --device auto.") from error
    device = torch.device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def _native_precision(device: torch.device) -> str:
    """The fastest precision that the hardware has. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Intel's CPUs have AVX-512's bfloat16 too, but are slower in it than in float32 without AMX.
    cpu = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    needed = "amx_bf16" if "Intel" in cpu.get("cpu_name", "") else "avx512_bf16"
    return "bfloat16" if cpu.get(needed) else "float32"


def _autocast(device: torch.device, precision: str) -> torch.autocast:
    """Mixed precision: matrix products run in 16 bits, while weights and tokens keep 32."""
    half = torch.bfloat16 if precision == "bfloat16" else torch.float16
    return torch.autocast(device.type, half, enabled=precision != "float32")


def _pick_workers(workers: int | None, device: torch.device) -> int:
    if workers is not None:
        return workers
    return 0 if device.type == "cpu" else min(8, (os.cpu_count() or 1) - 1)


def _pick_precision(saved: dict[str, Any], device: torch.device) -> str:
    """The precision that a checkpoint was trained in, unless this device lacks it."""
    if saved["precision"] in ("float32", _native_precision(device)) or (
        saved["precision"] == "float16" and device.type == "cuda"
    ):
        return saved["precision"]
    print(f"note: {device} has no native {saved['precision']}; using float32.", file=sys.stderr)
    return "float32"


# ---- The command ----


def _scored_split(
    saved: dict[str, Any], part: str, dataset: str | None, data_dir: str | None
) -> data.Split:
    """The images to score, labelled with the checkpoint's class numbers."""
    settings = saved["settings"]
    train, test = data.load(dataset or settings["dataset"], data_dir or settings["data_dir"])
    if part == "test" and test is not None:
        return test.relabel(saved["classes"])
    # Images held out of a folder are remembered by name, so adding photos can't move the split.
    held_out = saved["held_out"][part]
    where = {name: i for i, name in enumerate(train.names)}
    if part == "test" and dataset and not any(name in where for name in held_out):
        return train.relabel(saved["classes"])  # A folder new to this model: all of it is test.
    if not held_out:
        raise ValueError(
            f"this run held out no {part} images. "
            + ("Leave out --split." if part == "val" else "Name a folder with --dataset.")
        )
    if missing := [name for name in held_out if name not in where]:
        raise ValueError(
            f"{len(missing)} of this run's {part} images are not in the folder, such "
            f"as {missing[0]}. Restore them, or put the ones to score under test/."
        )
    return train.subset([where[name] for name in held_out]).relabel(saved["classes"])


def _run(model: SVDViT, saved: dict[str, Any], args: argparse.Namespace) -> None:
    device = _pick_device(args.device)
    precision = args.precision or _pick_precision(saved, device)
    if args.images:
        split = data.Split([Path(p) for p in args.images], [0] * len(args.images), [], args.images)
    else:
        split = _scored_split(saved, args.split, args.dataset, args.data_dir)
    photos = data.Photos(split, model.config.image_size, saved["settings"]["crop"])
    workers = 0 if args.images else _pick_workers(None, device)
    loader = data.Loader(photos, range(len(photos)), args.micro_batch, workers)
    logits = predict(model.to(device), loader, device, precision)

    if not args.images:
        scores = {**score(logits, split.labels), "split": args.split}
        print(json.dumps(scores) if args.json else _describe(scores))
        return
    answers = [
        {"path": path, "label": saved["classes"][p.argmax()], "probability": p.max().item()}
        for path, p in zip(args.images, logits.softmax(dim=1), strict=True)
    ]
    lines = (f"{a['path']}: {a['label']} ({a['probability']:.1%})" for a in answers)
    print(json.dumps(answers) if args.json else "\n".join(lines))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score a checkpoint, or classify photos with it.")
    add = parser.add_argument
    add("checkpoint", help="a ckpt.pt that train.py wrote")
    add("images", nargs="*", help="photos to classify (default: score the test images)")
    add("--dataset", help="a data set or folder to score (default: the run's)")
    add("--data-dir", help="where the named data sets live (default: the run's)")
    add("--split", choices=("test", "val"), default="test", help="what to score (default: test)")
    add("--json", action="store_true", help="print JSON (default: text)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add(
        "--precision",
        choices=("float32", "bfloat16", "float16"),
        help="the precision of matrix products (default: the run's, if this device has it)",
    )
    add("--micro-batch", type=int, default=16, help="images per forward pass (default: 16)")
    args = parser.parse_intermixed_args(argv)
    try:
        if args.micro_batch < 1:
            raise ValueError("--micro-batch must be above 0.")
        _run(*load_checkpoint(args.checkpoint), args)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit("error: the GPU ran out of memory. Lower --micro-batch.")


if __name__ == "__main__":
    main()
