"""A checkpoint -> its accuracy, or its answer for each photo.

    python evaluate.py ckpt.pt              scores the test images of the run's data set
    python evaluate.py ckpt.pt gull.jpg     names the photo's class
    python evaluate.py ckpt.pt new/ --top 3 --csv answers.csv      labels a whole folder

A model gives one number for each class, its "logits". The largest is its answer, and softmax
turns them into probabilities. A checkpoint carries its settings, class names and precision, so
nothing else need be given.

An accuracy is an estimate from a sample of images, and comes with a 95% interval. On CUB's 5,794
test images that is about ±0.9 points, which is worth remembering when two models differ by less.

Read `predict` and `score`, which train.py also uses, and then `main`, the command.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
from support import answers, hardware, layouts, survey
from support.console import plain_errors, progress
from support.files import user_path
from svdvit import load_checkpoint


def predict(
    forward: Callable[[Tensor], Tensor], loader: data.Loader, device: torch.device, precision: str
) -> Tensor:
    """Logits (images, classes) in the loader's order. Put the model in eval mode first."""
    batches = progress(loader.epoch(), "evaluating", len(loader))
    return torch.cat([_logits(forward, device, precision, x) for x, _ in batches])


@torch.no_grad()  # No backward pass will follow, so nothing need be remembered for one.
def _logits(
    forward: Callable[[Tensor], Tensor], device: torch.device, precision: str, x: Tensor
) -> Tensor:
    with hardware.autocast(device, precision):
        logits = forward(hardware.move(x, device)).float().cpu()
    if not logits.isfinite().all():  # The largest of some NaNs would pass for an answer.
        raise FloatingPointError(
            "the model's outputs are not finite. Try --precision float32, or a lower --lr."
        )
    return logits


def score(logits: Tensor, labels: list[int]) -> dict[str, Any]:
    """Accuracies in percent.

    Top-1 counts an image if its true class comes first, and top-5 if it is among the first five.
    Both favour a model that is good at the common classes. The mean per class doesn't: every
    class counts alike, however few its images.
    """
    count, classes = logits.shape
    truth = torch.tensor(labels)
    # The true class comes first if it beats all others. In a tie, the lower class number wins.
    true_logit = logits.gather(1, truth[:, None])  # (images, 1)
    wins_tie = truth[:, None] < torch.arange(classes)
    beats = torch.where(wins_tie, true_logit >= logits, true_logit > logits)  # (images, classes)
    place = classes - 1 - beats.count_nonzero(dim=1)  # 0 for first

    correct = (place == 0).double()
    top1 = correct.mean().item()
    per_class = truth.bincount(weights=correct) / truth.bincount()  # NaN for a class with no image
    return {
        "top1": 100 * top1,
        "top1_interval": _wilson(top1, count),
        "top5": 100 * (place < 5).double().mean().item() if classes >= 5 else None,
        "mean_per_class": 100 * per_class.nanmean().item(),
        "count": count,
    }


def _wilson(share: float, count: int) -> list[float]:
    """Wilson's 95% confidence interval for the true accuracy, when we measured `share`.

    If the true accuracy is a, a test of `count` images has the standard error √(a (1 - a) / count).
    The ends are the two a that lie z = 1.96 standard errors from `share`: a quadratic's roots.
    Unlike share ± 2 standard errors, this stays sensible near 0 or 100% and with few images.
    """
    z2 = 1.959964**2
    middle = count * share + z2 / 2
    spread = math.sqrt(z2 * count * share * (1 - share) + z2**2 / 4)
    low, high = (middle - spread) / (count + z2), (middle + spread) / (count + z2)
    return [100 * max(0, low), 100 * min(1, high)]


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    model, saved = load_checkpoint(args.checkpoint)
    device = hardware.pick_device(args.device)
    precision = args.precision or hardware.pick_precision(saved["precision"], device)
    model.to(device)

    if args.images:  # New photos have no labels, so each gets a stand-in.
        names = layouts.find_photos(args.images)
        split = data.Split([Path(name) for name in names], [0] * len(names), [], names)
    else:
        split = photos_to_score(saved, args.split, args.dataset, args.data_dir)
    # A photo must be prepared just as it was for this model's tests in training.
    photos = data.Photos(split, model.config.image_size, saved["settings"]["crop"])
    dataset = answers.Forgiving(photos) if args.images else photos  # It skips a broken file.
    workers = hardware.pick_workers(args.workers, device) if len(split) > args.micro_batch else 0
    loader = data.Loader(dataset, range(len(split)), args.micro_batch, workers)

    if args.images:  # Answers are written batch by batch.
        batches = progress(loader.epoch(), "classifying", len(loader))
        results = ((_logits(model, device, precision, x), faults) for x, faults in batches)
        answers.report_labels(results, split.names, saved["classes"], args)
    else:
        logits = predict(model, loader, device, precision)
        scores = {**score(logits, split.labels), "split": args.split}
        answers.report_scores(scores, logits, split, args)


def photos_to_score(
    saved: dict[str, Any], part: str, dataset: str | None = None, data_dir: str | None = None
) -> data.Split:
    """The data set's test split, if it has one. Otherwise, photos that the model never saw: those
    that its run held out, which the checkpoint names, or all that are new in another folder."""
    name = dataset or saved["settings"]["dataset"]
    train_split, test_split = data.load(name, data_dir or saved["settings"]["data_dir"])
    saved = survey.with_hashes(saved)
    if part == "test" and test_split is not None:
        split, why = test_split, survey.own_test_split(name, test_split)
    else:
        indices, why = survey.unseen(saved, part, train_split, name, dataset is not None)
        split = train_split.subset(indices)
    split = split.relabel(saved["classes"])  # The head's outputs are in the checkpoint's order.
    survey.announce(saved, split, name, why)
    return split


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Score a checkpoint, or classify photos with it.")
    add = parser.add_argument
    add("checkpoint", help="a ckpt.pt that train.py wrote, or its folder")
    add("images", nargs="*", help="photos or folders to classify (default: score the test images)")
    add("--dataset", help="a data set or folder to score (default: the run's)")
    add("--data-dir", help="where the named data sets live (default: the run's)")
    add("--split", choices=("test", "val"), default="test", help="what to score (default: test)")
    add("--top", type=int, default=1, help="guesses to give for each photo (default: 1)")
    add("--csv", type=user_path, help="also write a row per photo to this file (default: none)")
    add("--json", action="store_true", help="print JSON (default: text)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    precisions = ("float32", "bfloat16", "float16")
    add("--precision", choices=precisions, help="(default: the run's, if this device has it)")
    add("--micro-batch", type=int, default=16, help="images per forward pass (default: 16)")
    add("--workers", type=int, help="loader processes (default: as train.py)")
    args = parser.parse_intermixed_args(argv)
    answers.check_flags(args)
    return args


if __name__ == "__main__":
    main()
