"""A checkpoint -> its accuracy, or its answer for each photo.

    python evaluate.py ckpt.pt              scores the test images of the run's data set
    python evaluate.py ckpt.pt gull.jpg     names the photo's class
    python evaluate.py ckpt.pt new/ --top 3 --csv answers.csv      labels a whole folder
    python evaluate.py ckpt.pt gull.jpg --picture why.png          shows the evidence

A model gives one number for each class, its "logits". The largest is its answer, and softmax
turns them into probabilities. A checkpoint carries its settings, class names and precision, so
nothing else need be given.

An accuracy is an estimate from a sample of images, and comes with a 95% interval. On the 5,794 test
birds of the data set CUB, that is ±0.9 points: remember it when two models differ by less.

Read `predict`, `score` and `main`, which are all that the paper needs. `calibrate` and `evidence`
go past it.
"""

import argparse
import json
import math
from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
from own_photos import labelling, leakage
from support import datasets, evidence_picture, hardware, predictions
from support.console import progress, say, show
from support.errors import InputError, plain_errors
from support.evidence_picture import Panel
from support.files import user_path
from support.hardware import Forward
from support.scores import Accuracy, Scores, describe, groups_of, large_groups, mistakes
from svdvit import Checkpoint, SVDViT, scale_pixels
from workflow import runs, splits
from workflow.upgrade import upgrade


@torch.no_grad()  # No backward pass will follow, so nothing need be remembered for one.
def predict(forward: Forward, loader: data.Loader) -> Tensor:
    """Logits (images, classes) in the loader's order. Put the model in eval mode first."""
    batches = progress(loader.epoch(), "evaluating", len(loader))
    return predictions.finite(torch.cat([forward(x) for x, _ in batches]))


def score(logits: Tensor, split: data.Split, part: str = "test") -> Scores:
    """Accuracies in percent.

    Top-1 counts an image if its true class comes first, and top-5 if it is among the first five.
    Both favour a model that is good at the common classes. In the mean per class, every class
    counts alike. An average can still hide a shortcut, such as calling every bird on water a
    waterbird. So a folder inside a class, such as landbird/water, is a group with its own score.
    """
    truth = torch.tensor(split.labels)
    ranking = logits.argsort(dim=1, descending=True, stable=True)  # A tie goes to the lower class.
    hits = ranking[:, :5] == truth[:, None]  # (images, 5)
    correct = hits[:, 0].double()
    per_class = truth.bincount(weights=correct) / truth.bincount()  # NaN for a class with no image

    scores: Scores = {"split": part, **accuracy(correct)}
    scores["top5"] = accuracy(hits.any(dim=1))["top1"] if logits.shape[1] >= 5 else None
    scores["mean_per_class"] = 100 * per_class.nanmean().item()
    if members := large_groups(groups_of(split.names, [split.classes[i] for i in split.labels])):
        groups = scores["groups"] = {name: accuracy(correct[i]) for name, i in members.items()}
        worst = min(groups, key=lambda name: groups[name]["top1"])
        scores["worst_group"] = {"group": worst, **groups[worst]}
    return scores


def accuracy(correct: Tensor) -> Accuracy:
    """The share of right answers, with Wilson's 95% confidence interval for the true accuracy.

    If the true accuracy is a, a test of `count` images has the standard error √(a (1 - a) / count).
    The interval holds every a within z = 1.96 standard errors of what we measured, and its ends
    are a quadratic's roots. Unlike the share ± 2 standard errors, it stays between 0 and 100%.
    """
    count, share, z2 = len(correct), correct.double().mean().item(), 1.959964**2
    middle = count * share + z2 / 2
    spread = math.sqrt(z2 * count * share * (1 - share) + z2**2 / 4)
    low, high = max(0, (middle - spread) / (count + z2)), min(1, (middle + spread) / (count + z2))
    return {"top1": 100 * share, "top1_interval": [100 * low, 100 * high], "count": count}


# ---- The command ----


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    model, checkpoint = runs.load_model(args.checkpoint)
    device = hardware.pick_device(args.device)
    precision = args.precision or hardware.pick_precision(checkpoint["precision"], device)
    forward = hardware.with_autocast(model.requires_grad_(False).to(device), device, precision)
    machine, most = hardware.Machine(device, precision), 16 if device.type == "cpu" else 128
    args.micro_batch = args.micro_batch or hardware.images_at_once(model, most, machine, False)
    args.workers = hardware.pick_workers(args.workers, device)

    panels: list[Panel] = []
    problem = None
    if args.images:
        panels, problem = labelling.label_photos(model, forward, checkpoint["classes"], args)
    else:
        split, size = choose_photos(checkpoint, args), model.config.image_size
        photos = data.Photos(split, size, model.crop)
        loader = data.Loader(photos, range(len(split)), args.micro_batch, args.workers, device)
        logits, truth = predict(forward, loader), (split.labels, split.classes)
        scores = score(logits, split, args.split)
        show(json.dumps(scores) if args.json else f"{describe(scores)}\n{mistakes(logits, *truth)}")
        if args.csv:
            predictions.write_predictions(args.csv, logits, split.names, *truth, args.top)
        if args.picture:
            for i, answer, caption in evidence_picture.surest_mistakes(logits, split.names, *truth):
                panels.append(Panel(photos[i, None][0], answer, caption))
    if args.picture:
        evidence_picture.draw(args.picture, panels, explain(model, panels))
    if problem:
        raise InputError(problem)


def choose_photos(checkpoint: Checkpoint, args: argparse.Namespace) -> data.Split:
    """We score only photos that the model has not learned, by default those of the run's data."""
    checkpoint = upgrade(checkpoint, args.dataset, args.data_dir)
    settings = checkpoint["settings"]
    dataset = args.dataset or settings["dataset"]
    first_classes = settings["first_classes"] if dataset == settings["dataset"] else 0
    whole, test = data.load(dataset, args.data_dir or settings["data_dir"], first_classes)
    if dataset not in datasets.NAMES:
        split = leakage.unseen(checkpoint, whole, test, args.split, bool(args.dataset))
    elif test and args.split == "test":
        split = test
    else:
        split = splits.find_held_out(checkpoint, args.split, whole, whole.by_name())
    # The head's outputs follow the checkpoint's classes, so the labels must do so too.
    split = split.subset(split.names, checkpoint["classes"])
    splits.announce(dataset, split, checkpoint["learned"])
    return split


# ---- Past the paper: probabilities to trust, and the evidence for an answer ----


@torch.no_grad()
def calibrate(head: nn.Module, logits: Tensor, labels: list[int], smoothing: float = 0) -> float:
    """Make the probabilities mean what they say: of the answers given at 80%, 80% should be right.

    Training doesn't ensure that. Overfitting makes a model too sure, and label smoothing too timid.
    So we divide the logits by one number, the temperature, which we return (Guo et al., ICML 2017).
    The top class stays the same, so we may fit it on test photos. The head is rescaled in place.
    """
    # We try many temperatures, and take the one with the lowest cross-entropy. A few photos would
    # give a wild result, so we add a prior: a penalty for straying from a typical temperature.
    # In our runs that is about 1 without label smoothing, and about 1/3 with a smoothing of 0.3.
    usual, truth = (1 - smoothing) ** 3, torch.tensor(labels)

    def cost(log_ratio: float) -> float:
        loss = F.cross_entropy(logits / (usual * math.exp(log_ratio)), truth, reduction="sum")
        return loss.item() + (log_ratio / 0.4) ** 2 / 2

    temperature = usual * math.exp(min(torch.linspace(-3, 3, 241).tolist(), key=cost))
    for parameter in head.parameters():
        parameter.div_(temperature)
    say(f"Calibrated the probabilities on {len(labels):,} images: temperature {temperature:.2f}")
    return temperature


@torch.no_grad()
def evidence(model: SVDViT, images: Tensor, answers: Tensor | None = None) -> Tensor:
    """A map (batch, √N, √N) that is above zero where a patch speaks for the model's answer.

    Attention says where a model looks, but not what it concludes. So we remove parts of the input
    and watch the answer's log-odds, log(p / (1 - p)), which keeps moving even when p is near 1.
    Occlusion (hiding windows) is reliable but blurry. Integrated gradients (fading tokens in) are
    sharp but noisy. We multiply the two maps where they agree in sign, and give 0 elsewhere.
    """
    images = images.to(model.pos_embed)
    logits = model(images)
    answers = logits.argmax(1) if answers is None else answers.to(logits.device)
    is_answer = F.one_hot(answers, logits.shape[1]).bool()  # (batch, classes)

    def odds(logits: Tensor) -> Tensor:
        return logits[is_answer] - logits.masked_fill(is_answer, -math.inf).logsumexp(1)

    coarse = _occlusion(model, images, lambda hidden: odds(logits) - odds(model(hidden)))
    sharp = _integrated_gradients(model, images, odds).view_as(coarse)
    return coarse.sign() * (coarse * sharp).relu()


def _occlusion(model: SVDViT, images: Tensor, drop: Forward) -> Tensor:
    """Hide 25 overlapping windows in turn (Zeiler and Fergus, ECCV 2014). `drop` returns the fall
    in the answer's log-odds. Each patch gets the mean fall over the windows that cover it."""
    side = math.isqrt(model.config.patches)
    edges, windows = [round(i * side / 6) for i in range(7)], images.new_zeros(25, side, side)
    for number, (row, column) in enumerate(product(range(5), repeat=2)):
        windows[number, edges[row] : edges[row + 2], edges[column] : edges[column + 2]] = 1
    pixels, paint = F.interpolate(windows[:, None], images.shape[2:]), images.mean((2, 3), True)
    drops = torch.stack([drop(images.lerp(paint, each)) for each in pixels], dim=1)  # (batch, 25)
    return torch.tensordot(drops, windows, dims=1) / windows.sum(dim=0)


def _integrated_gradients(model: SVDViT, images: Tensor, odds: Forward, steps: int = 4) -> Tensor:
    """Fade the patch tokens in from their mean (Sundararajan et al., ICML 2017). In each step, the
    score changes by its gradient times the tokens' move. We add up each patch's part of that."""
    # Early tokens show only edges and colours, and late ones no longer stand for their own patch.
    c = model.config
    layer = min(2 * c.depth // 3, c.layer if model.spc or model.selection else c.depth)
    tokens = model.tokens_after(images, layer)  # (batch, T, C)
    blank = tokens.clone()
    blank[:, -c.patches :] = tokens[:, -c.patches :].mean(dim=1, keepdim=True)
    move, total = (tokens - blank) / steps, torch.zeros_like(tokens)
    for step in range(steps):
        with torch.enable_grad():
            x = (blank + (step + 0.5) * move).requires_grad_()
            total += torch.autograd.grad(odds(model.finish(x, layer)).sum(), x)[0] * move
    return total[:, -c.patches :].sum(dim=2)  # (batch, N)


def explain(model: SVDViT, panels: list[Panel]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each photo in turn, its evidence, and the numbers of the patches that the model kept."""
    for pixels, answer, _ in panels:
        image = scale_pixels(pixels[None]).to(model.pos_embed)
        kept = torch.arange(model.config.patches)
        if model.selection:
            kept = model.selection.kept(model.tokens_after(image, model.config.layer)[:, 1:])[0]
        yield evidence(model, image, torch.tensor([answer]))[0].cpu(), kept.cpu()


# ---- The flags ----


def parse(argv: list[str] | None) -> argparse.Namespace:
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
    add("--micro-batch", type=int, help="images per pass (default: 16, or up to 128 on a GPU)")
    add("--workers", type=int, help="loader processes (default: as train.py)")
    args = parser.parse_intermixed_args(argv)
    if args.top < 1 or args.micro_batch == 0 or min(args.micro_batch or 0, args.workers or 0) < 0:
        raise InputError("--micro-batch and --top must be above 0, and --workers 0 or more.")
    if args.csv:
        predictions.check_csv(args.csv)
    if args.picture:
        evidence_picture.check(args.picture)
    return args


if __name__ == "__main__":
    main()
