"""A checkpoint -> its accuracy, or its answer for each photo.

    python evaluate.py ckpt.pt              scores the test images of the run's data set
    python evaluate.py ckpt.pt gull.jpg     names the photo's class
    python evaluate.py ckpt.pt new/ --top 3 --csv answers.csv      labels a whole folder
    python evaluate.py ckpt.pt gull.jpg --picture why.png          shows the evidence

A model gives one number for each class, its "logits". The largest is its answer, and softmax
turns them into probabilities. A checkpoint carries its settings, class names and precision, so
nothing else need be given.

An accuracy is an estimate from a sample of images, and comes with a 95% interval. On CUB's 5,794
test images that is about ±0.9 points, which is worth remembering when two models differ by less.

Read `predict`, `score` and `calibrate`, which train.py also uses, then `evidence`, and then the
command: `main` either scores a split or labels new photos.
"""

import argparse
import json
import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import data
from support import answers, datasets, hardware, layouts, seen, sheet
from support.console import UserError, plain_errors, progress, say, show, some
from support.files import user_path
from support.hardware import Forward
from svdvit import InputError, SVDViT, load_checkpoint, preprocess


def predict(forward: Forward, loader: data.Loader) -> Tensor:
    """Logits (images, classes) in the loader's order. Put the model in eval mode first."""
    batches = progress(loader.epoch(), "evaluating", len(loader))
    return torch.cat([_logits(forward, x) for x, _ in batches])


@torch.no_grad()  # No backward pass will follow, so nothing need be remembered for one.
def _logits(forward: Forward, x: Tensor) -> Tensor:
    logits = forward(x).cpu()
    if not logits.isfinite().all():  # The largest of some NaNs would pass for an answer.
        raise UserError(
            "the model's outputs are not finite. Evaluate it with --precision float32, or start a "
            "new run with that or a lower --lr."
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
    ranking = logits.argsort(dim=1, descending=True, stable=True)  # A tie goes to the lower class.
    hits = ranking[:, :5] == truth[:, None]  # (images, 5)

    correct = hits[:, 0].double()
    top1 = correct.mean().item()
    per_class = truth.bincount(weights=correct) / truth.bincount()  # NaN for a class with no image
    return {
        "top1": 100 * top1,
        "top1_interval": _wilson(top1, count),
        "top5": 100 * hits.any(dim=1).double().mean().item() if classes >= 5 else None,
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


@torch.no_grad()
def calibrate(head: nn.Module, logits: Tensor, labels: list[int]) -> float:
    """Make the probabilities mean what they say: of the answers given at 80%, 80% should be right.

    Training doesn't ensure that. Overfitting makes a model too sure, and label smoothing too timid.
    So we divide the logits by one number, the temperature, which we return (Guo et al., ICML 2017).
    That changes no answer, so test photos may fit it. We divide the head's weights in place.
    """
    count, classes = logits.shape
    # If every answer is right, the best fit is certainty. So we soften the targets (Platt).
    doubt, truth = 1 / (count + 2), F.one_hot(torch.tensor(labels), classes)
    targets = torch.where(truth == 1, 1 - doubt, doubt / (classes - 1))
    # The cross-entropy is lowest where its slope is zero, so we close in on that from both sides.
    cold, hot = 0.01, 100.0
    for _ in range(20):
        temperature = math.sqrt(cold * hot)
        too_sure = (((logits / temperature).softmax(1) - targets) * logits).sum() > 0
        cold, hot = (temperature, hot) if too_sure else (cold, temperature)
    for parameter in head.parameters():
        parameter.div_(temperature)
    say(f"Calibrated the probabilities on {count:,} images: the temperature is {temperature:.2f}")
    return temperature


@torch.no_grad()
def evidence(model: SVDViT, images: Tensor) -> Tensor:
    """A map (batch, √N, √N) that is above zero where a patch speaks for the model's answer.

    Attention says where a model looks, but not what it makes of that. So we take things away, and
    watch the answer's log-odds, since a probability near 1 hardly moves. One way is sure but
    coarse, and the other sharp but noisy. We multiply the two, where they agree in sign.
    """
    images = images.to(model.pos_embed)
    logits = model(images)
    is_answer = F.one_hot(logits.argmax(1), logits.shape[1]).bool()  # (batch, classes)

    def odds(logits: Tensor) -> Tensor:
        return logits[is_answer] - logits.masked_fill(is_answer, -math.inf).logsumexp(1)

    coarse = _occlusion(model, images, lambda hidden: odds(logits) - odds(model(hidden)))
    sharp = _integrated_gradients(model, images, odds).view_as(coarse)
    return coarse.sign() * (coarse * sharp).relu()


def _occlusion(model: SVDViT, images: Tensor, drop: Forward) -> Tensor:
    """Paint over each of 25 windows in turn (Zeiler and Fergus, ECCV 2014). A patch gets the mean
    `drop` in the answer's score, over the windows that hid it."""
    side = math.isqrt(model.config.patches)
    edges, windows = [round(i * side / 6) for i in range(7)], images.new_zeros(25, side, side)
    for number, (row, column) in enumerate(product(range(5), repeat=2)):
        windows[number, edges[row] : edges[row + 2], edges[column] : edges[column + 2]] = 1
    pixels, paint = F.interpolate(windows[:, None], images.shape[2:]), images.mean((2, 3), True)
    drops = torch.stack([drop(images.lerp(paint, each)) for each in pixels], dim=1)  # (batch, 25)
    return torch.tensordot(drops, windows, dims=1) / windows.sum(dim=0)


def _integrated_gradients(model: SVDViT, images: Tensor, odds: Forward, steps: int = 4) -> Tensor:
    """Fade the patch tokens in from their mean (Sundararajan et al., ICML 2017). In each step the
    score changes by its gradient times the move: a sum, in which each patch has its own term."""
    c, tokens = model.config, model.embed(images)
    # Early tokens show only edges and colours, and late ones no longer stand for their own patch.
    layer = min(2 * c.depth // 3, c.layer if model.spc else c.depth)
    for block in model.blocks[:layer]:
        tokens = block(tokens)  # (batch, T, C)
    blank = tokens.clone()
    blank[:, -c.patches :] = tokens[:, -c.patches :].mean(dim=1, keepdim=True)
    move, total = (tokens - blank) / steps, torch.zeros_like(tokens)
    for step in range(steps):
        with torch.enable_grad():
            x = (blank + (step + 0.5) * move).requires_grad_()
            total += torch.autograd.grad(odds(model.finish(x, layer)).sum(), x)[0] * move
    return total[:, -c.patches :].sum(dim=2)  # (batch, N)


# ---- The command ----


@plain_errors(InputError)
def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    model, saved = load_checkpoint(args.checkpoint)
    device = hardware.pick_device(args.device)
    precision = args.precision or hardware.pick_precision(saved["precision"], device)
    forward = hardware.running(model.to(device), device, precision)
    args.top = min(args.top, len(saved["classes"]))
    args.workers = hardware.pick_workers(args.workers, device)
    (label_photos if args.images else score_split)(model, forward, saved, args)


def score_split(
    model: SVDViT, forward: Forward, saved: dict[str, Any], args: argparse.Namespace
) -> None:
    """Score the data set's test split, if it has one. Otherwise, photos that the model never saw:
    those that its run held out, which the checkpoint names, or all that are new in another one."""
    name = args.dataset or saved["settings"]["dataset"]
    whole, test = data.load(name, args.data_dir or saved["settings"]["data_dir"])
    saved = seen.with_hashes(saved)
    if test and args.split == "test":
        whole, names, why = test, test.names, datasets.test_split(name, test.names)
    else:
        names, why = seen.unseen(saved, args.split, whole.by_name(), name, bool(args.dataset))
    split = whole.subset(names, saved["classes"])  # numbered as the head's outputs are
    if name not in datasets.NAMES:
        data.thumbnails([split], None)
    say(f"The model knows {len(split.classes):,} classes ({some(split.classes)})")
    say(f"Scoring {len(split):,} images: {why}")
    seen.note_leaks(split.by_name(), saved["learned"])

    photos = data.Photos(split, model.config.image_size, model.crop)
    loader = data.Loader(photos, range(len(split)), args.micro_batch, args.workers)
    logits = predict(forward, loader)
    scores = {**score(logits, split.labels), "split": args.split}
    truth = split.labels, split.classes
    text = f"{answers.describe(scores)}\n{answers.mistakes(logits, *truth)}"
    show(json.dumps(scores) if args.json else text)
    if args.csv:
        answers.write_predictions(args.csv, logits, split.names, *truth, args.top)
    if args.picture:
        captions = answers.surest_mistakes(logits, split.names, *truth)[: sheet.MOST + 1]
        panels = [(photos[index, None][0], caption) for index, caption in captions]
        sheet.draw(args.picture, panels, partial(evidence, model))


def label_photos(
    model: SVDViT, forward: Forward, saved: dict[str, Any], args: argparse.Namespace
) -> None:
    """Name the class of each new photo. One that can't be read costs no other its answer."""
    names, panels = layouts.find_photos(args.images), list[tuple[Tensor, str]]()
    read = partial(_read_photos, model.config.image_size, model.crop)
    workers = args.workers if len(names) > args.micro_batch else 0
    files: Any = names  # A list is a dataset too, and `read` turns a batch of it into photos.
    loader = DataLoader(files, args.micro_batch, num_workers=workers, collate_fn=read)

    def labelled() -> Iterator[tuple[str, answers.Guesses]]:
        for batch in filter(None, progress(loader, "classifying")):
            logits = _logits(forward, torch.stack([image for _, image in batch]))
            for (name, image), row in zip(batch, logits, strict=True):
                guesses = answers.best(row, saved["classes"], args.top)
                if len(panels) <= sheet.MOST:
                    panels.append((image, answers.caption(name, guesses)))
                yield name, guesses

    count = answers.report_labels(labelled(), args.top, args.csv, args.json)
    if args.picture:
        sheet.draw(args.picture, panels, partial(evidence, model))
    if skipped := len(names) - count:
        raise UserError(f"{skipped:,} of {len(names):,} files can't be read, and are named above.")


def _read_photos(size: int, crop: float, names: list[str]) -> list[tuple[str, Tensor]]:
    """A photo must be prepared just as it was for this model's tests in training."""
    batch = []
    for name in names:
        try:
            photo = data.read_image(name, data.pixels_needed(size, crop))
            batch.append((name, preprocess(photo, size, crop)))
        except (UserError, OSError) as error:
            say(f"skipped: {error}")
    return batch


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
    add("--picture", type=user_path, help="draw the evidence in this .png file (default: none)")
    add("--json", action="store_true", help="print JSON (default: text)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add("--precision", choices=hardware.PRECISIONS, help="(default: the run's, if it is native)")
    add("--micro-batch", type=int, default=16, help="images per forward pass (default: 16)")
    add("--workers", type=int, help="loader processes (default: as train.py)")
    args = parser.parse_intermixed_args(argv)
    if min(args.micro_batch, args.top) < 1 or (args.workers or 0) < 0:
        raise UserError("--micro-batch and --top must be above 0, and --workers 0 or more.")
    if args.csv:
        answers.check_csv(args.csv)
    if args.picture:
        sheet.check(args.picture)
    return args


if __name__ == "__main__":
    main()
