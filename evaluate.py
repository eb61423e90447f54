"""A checkpoint -> its accuracy, or its answer for each photo.

    python evaluate.py ckpt.pt              scores the test images of the run's data set
    python evaluate.py ckpt.pt gull.jpg     names the photo's class
    python evaluate.py ckpt.pt new/ --top 3 --csv answers.csv      labels a whole folder

A model gives one number for each class, its "logits". The largest is its answer, and softmax
turns them into probabilities. A checkpoint carries its settings, class names and precision, so
nothing else need be given.

An accuracy is an estimate from a sample of images, and comes with a 95% interval. On CUB's 5,794
test images that is about ±0.9 points, which is worth remembering when two models differ by less.

Read `predict` and `score`, which train.py also uses, then `main`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import data
from support import answers, hardware, scored_images
from support.console import plain_errors, progress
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
    """Wilson's 95% interval: the true accuracies under which `share` would be no surprise.

    If the true accuracy is a, a test of `count` images scatters around it by √(a (1 - a) / count).
    The ends are the two a that lie z = 1.96 of those from `share`: the roots of a quadratic.
    Unlike share ± 2 standard errors, this stays sensible near 0 or 100% and with few images.
    """
    z2 = 1.959964**2
    middle = count * share + z2 / 2
    spread = math.sqrt(z2 * count * share * (1 - share) + z2**2 / 4)
    low, high = (middle - spread) / (count + z2), (middle + spread) / (count + z2)
    return [100 * max(0, low), 100 * min(1, high)]


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        args = answers.parse(argv)
        model, saved = load_checkpoint(args.checkpoint)
        device = hardware.pick_device(args.device)
        precision = args.precision or hardware.pick_precision(saved["precision"], device)
        model.to(device)

        # A photo must be prepared just as it was for this model's tests in training.
        size, crop = model.config.image_size, saved["settings"]["crop"]
        if args.images:
            split = answers.find_photos(args.images)
            photos: data.Photos = answers.Unlabelled(split, size, crop)
        else:
            split = scored_images.choose(saved, args.split, args.dataset, args.data_dir)
            photos = data.Photos(split, size, crop)
        workers = hardware.pick_workers(None, device) if len(split) > args.micro_batch else 0
        loader = data.Loader(photos, range(len(split)), args.micro_batch, workers)

        if args.images:
            forward = partial(_logits, model, device, precision)
            answers.label_photos(forward, loader, split.names, saved["classes"], args)
        else:
            logits = predict(model, loader, device, precision)
            answers.report(
                {**score(logits, split.labels), "split": args.split}, logits, split, args
            )


if __name__ == "__main__":
    main()
