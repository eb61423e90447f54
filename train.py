"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

That is the paper's method and recipe (§4.1). It starts from the ViT authors' own weights, and
`--weights augreg` gives those that the paper probably used. workflow/settings.py has every setting.

    a ViT-B/16 that was pretrained on ImageNet-21k, with nothing frozen
    50 epochs, in batches of 128 random crops
    Adam, whose learning rate rises to 1e-4 over 5 epochs, and then falls along a cosine

This is ordinary fine-tuning. We start from pretrained weights and repeat one step: show the model
a batch of photos, measure how wrong it is (the loss), work out how each weight would change that
(the gradient), and move every weight a little the better way. An epoch shows each photo once.

    loss = F.cross_entropy(model(photos), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The SVD needs no loss of its own, since gradients flow through it as through any other layer.

Read from `main` downward. `run` and `train` show the five stages, and their parts follow.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import evaluate
import weights_convert
from data import Loader, Photos, Split
from own_photos import auto, leakage
from support import datasets, hardware
from support.console import note, progress, say
from support.errors import plain_errors
from support.hardware import Forward, Machine
from support.scores import Scores
from svdvit import SVDViT
from weights_convert import Weights
from workflow import runs, splits, starting, token_cache
from workflow.runs import Journal, Start
from workflow.settings import Settings
from workflow.splits import Division

Loss = Callable[[Tensor, Tensor], Tensor]  # inputs and their labels -> one number


class Learner(NamedTuple):
    """What a step needs. `step` explains the last two."""

    loss_of: Loss
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    micro_batch: int


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    runs.report(run(argv))


def run(argv: list[str] | None = None) -> Scores:
    """Do what a command line asks for, and return the final scores."""
    # 1. The settings, and what we start from: pretrained weights, or the run that is resumed.
    s, start = starting.from_command_line(argv)
    precision_so_far = start.saved["precision"] if start.saved else None
    machine = hardware.for_training(s.device, s.precision, precision_so_far)
    if machine.device.type == "cpu" and s.weights != "none" and not s.freeze:
        note(
            "on a CPU, training every block takes hours or days. --config configs/laptop.yaml "
            "trains only the last, and on all of CUB needs about 40 minutes and 7 GB of disk."
        )

    # 2. The photos: those to learn from, and those to score on.
    photos = choose_photos(s, start)

    with runs.claim(s, start) as folder:
        if s.variant == "auto":  # This is not in the paper: the photos choose the variant.
            s = auto.choose(start, photos, machine)

        # 3. The model: pretrained blocks, SPC and a new head.
        model = start.model or new_model(s, start.weights, photos.learn)
        journal = runs.open_journal(folder, s, start, photos.record, machine.precision)
        return train(s, model.to(machine.device), photos, machine, journal)


def train(
    s: Settings, model: SVDViT, photos: Division, machine: Machine, journal: Journal
) -> Scores:
    """Train for the epochs that are left, and return the final scores."""
    # 4. The batches, the loss and the optimizer.
    if s.freeze:
        freeze(model, s)
    forward, learn_loader, scored_loader = make_batches(s, model, photos, machine)
    learner = make_learner(s, model, make_loss(forward, s, photos.learn, machine), machine)
    if state := journal.checkpoint.pop("optimizer", None):  # A resumed run has this.
        learner.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # It is empty if the run had its scaler switched off.
            learner.scaler.load_state_dict(state["scaler"])
    if s.compile:  # The blocks all run the same code, so one compiled block serves for all.
        for block in model.blocks:
            block.compile()

    # 5. The loop: a step for every batch, and now and then a score and a checkpoint.
    logits, split = None, "val" if s.val_fraction else "test"
    eval_every = s.eval_every or max(1, round(s.epochs / 10))
    for epoch in range(len(journal.history) + 1, s.epochs + 1):
        model.train()
        began, is_last = time.monotonic(), epoch == s.epochs
        losses = train_epoch(s, epoch, learn_loader, learner, journal)
        images_a_second = len(learn_loader.indices) / (time.monotonic() - began)

        model.eval()
        result = None
        if is_last or epoch % eval_every == 0:
            logits = evaluate.predict(forward, scored_loader)
            if is_last and s.calibrate:
                answers = logits, photos.scored.labels
                temperature = evaluate.calibrate(model.head, *answers, s.label_smoothing)
                logits, journal.checkpoint["temperature"] = logits / temperature, temperature
            result = evaluate.score(logits, photos.scored, split)
        journal.add_epoch(losses, result)

        if is_last:
            journal.save(model, optimizer=None)
        elif journal.save_is_due():  # To resume, we also need what the optimizer has gathered.
            optimizer, scaler = learner.optimizer.state_dict(), learner.scaler.state_dict()
            journal.save(model, {"optimizer": optimizer, "scaler": scaler})
        journal.report_epoch(images_a_second, time.monotonic() - began)

    # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
    if logits is None:  # The run had no epoch left when it was resumed.
        logits = evaluate.predict(forward, scored_loader)
    result = evaluate.score(logits, photos.scored, split)
    journal.finish(logits, photos.scored, result)
    return result | {"out": str(journal.folder)}


def train_epoch(
    s: Settings, epoch: int, loader: Loader, learner: Learner, journal: Journal
) -> Tensor:
    """Take a step for every batch, and return their losses. Epochs count from 1."""
    # All randomness in an epoch (order, crops and sketches) comes from this one seed. So a
    # checkpoint needs no random state, and a resumed run takes the same steps as an unbroken one.
    seed, steps, losses = s.seed * 1_000_003 + epoch - 1, len(loader), list[Tensor]()
    torch.manual_seed(seed)
    for inputs, labels in progress(loader.epoch(seed), f"epoch {epoch}", steps):
        for group in learner.optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(s, (epoch - 1) * steps + len(losses), steps)
        losses.append(step(learner, inputs, labels))
        # Python only queues work for a GPU, and runs ahead of it. Reading any result makes it wait
        # until the queue is empty, and the GPU then idles. So we look at the losses seldom.
        if len(losses) % 50 == 0 or len(losses) == steps:
            seen = torch.stack(losses).cpu()
            journal.stop_if_diverging(seen, steps)
    return seen


def step(learner: Learner, inputs: Tensor, labels: Tensor) -> Tensor:
    """Learn from one batch, and return its loss. These are the four lines at the top of the file,
    with three additions.

    Gradient accumulation: a whole batch may not fit in memory. But its gradient is the sum of its
    images' gradients, and `backward` adds to what is there, so we can go a piece at a time.

    Loss scaling: in float16 small gradients round to zero, so the scaler enlarges the loss, and
    undoes that later. Its factor is a power of two, so in other precisions it changes nothing.

    Skipping: one NaN would spread to every weight, so the scaler lets such a batch take no step.
    That is why we use it in every precision. We then return NaN as the loss.
    """
    loss_of, optimizer, scaler, micro_batch = learner
    total = inputs.new_zeros(())
    for x, y in zip(inputs.split(micro_batch), labels.split(micro_batch), strict=True):
        loss = loss_of(x, y) / len(labels)  # this piece's share of the batch's mean
        scaler.scale(loss).backward()  # `loss.backward()`: the gradients
        total += loss.detach()
    skipped = hardware.guarded_step(optimizer, scaler)  # `optimizer.step()`: the weights move
    optimizer.zero_grad()
    return total.masked_fill(skipped, math.nan)


def schedule(s: Settings, steps_done: int, steps_per_epoch: int) -> float:
    """The learning rate as a share of its peak: a straight rise, the warm-up, then half a cosine.

    Why warm up? At first the head knows nothing, and Adam has seen too few gradients to judge
    their size. Full steps then would wreck what pretraining built. Why decay? Each batch pulls a
    different way, and only small steps let the weights settle between them.
    """
    warmup, total = s.warmup_epochs * steps_per_epoch, s.epochs * steps_per_epoch
    if steps_done < warmup:
        return min(1.0, (steps_done + 1) / warmup)
    return (1 + math.cos(math.pi * (steps_done - warmup) / (total - warmup))) / 2


# ---- The parts of stages 2 to 4, in the order in which they are made. ----


def choose_photos(s: Settings, start: Start) -> Division:
    if start.saved:
        photos = splits.as_before(s, start.saved)
    elif s.dataset in datasets.NAMES:
        photos = splits.official(s, start.weights.earlier_run)
    else:
        photos = leakage.divide_folder(s, start.weights.earlier_run)
    say(f"Training on {len(photos.learn):,} images")
    splits.announce(s.dataset, photos.scored, photos.record["learned"])
    return photos


def new_model(s: Settings, weights: Weights, learn: Split) -> SVDViT:
    """A pretrained ViT, with the variant's own parts and a new head for these classes."""
    torch.manual_seed(s.seed)
    model = weights_convert.build(s.model_config(len(learn.classes), len(learn)), weights)
    if weights.earlier_run:  # Its head and its pooling may fit too.
        starting.carry_over(model, weights.earlier_run, learn.classes)
    return model


def freeze(model: SVDViT, s: Settings) -> None:
    """Frozen parts keep their weights, and need no gradients computed. The paper freezes none."""
    for part in (model.cls_token, model.pos_embed, model.patch_embed, model.blocks[: s.freeze]):
        part.requires_grad_(False)
    if s.freeze == s.depth and s.freeze_norm:
        model.norm.requires_grad_(False)


def make_batches(
    s: Settings, model: SVDViT, photos: Division, machine: Machine
) -> tuple[Forward, Loader, Loader]:
    """The part of the model that a batch goes through, batches to learn from, and ones to score."""
    network: Forward = model
    both = photos.learn, photos.scored  # Scoring passes no seed, so it gets no random crops.
    sets: list[Any] = [Photos(x, s.image_size, s.crop, s.augment, s.min_crop) for x in both]
    # Frozen blocks always turn the same crop into the same tokens, so we compute those only once.
    if s.cache and s.freeze and not s.augment:
        network, sets = token_cache.skip_frozen(s, model, sets, machine)

    # This is 1, unless `min_steps` asks for more steps than a few photos would give.
    repeats = max(1, round(s.min_steps * s.batch_size / s.epochs / len(photos.learn)))
    if repeats > 1:
        say(f"Each epoch shows the photos {repeats} times, for about {s.min_steps:,} steps in all")
    order, device = repeats * [*range(len(photos.learn))], machine.device
    # If only the head is left, its inputs are ready in memory, and need no workers.
    workers = 0 if network is model.head else hardware.pick_workers(s.workers, device)
    learn_loader = Loader(sets[0], order, s.batch_size, workers, device)
    at_once = s.micro_batch or hardware.images_at_once(model, s.batch_size, machine, training=False)
    scored_loader = Loader(sets[1], range(len(photos.scored)), at_once, workers, device)
    if network is model and s.dataset in datasets.OFFICIAL:  # Nothing has decoded these photos yet.
        for _ in progress(scored_loader.epoch(), "checking photos", len(scored_loader)):
            pass  # A broken one should stop us now, and not after hours of training.
    # Mixed precision: matrix products, nearly all of the work, run several times faster in 16
    # bits. The weights stay in 32, since a step is often too small to change a 16-bit number.
    return hardware.with_autocast(network, *machine), learn_loader, scored_loader


def make_loss(forward: Forward, s: Settings, learn: Split, machine: Machine) -> Loss:
    """Cross-entropy, summed over the images: -log of the probability given to the true class.

    The paper's loss is `plain_loss`. Two settings that it doesn't use give `adjusted_loss`.

    Label smoothing moves part of each target onto the other classes, to reduce overfitting. The
    cross-entropy then can't reach zero, so we subtract its minimum, which gives the KL divergence.

    With uneven classes, a model learns to favour the common ones. Logit adjustment (Menon et al.,
    ICLR 2021) adds log(prior) to the logits in training only, with the prior ∝ (class size)^τ.
    That term favours the common classes, so the weights need not. Smoothing spreads its share by
    the same prior, or it would favour the rare classes. With even classes, the prior does nothing.
    """

    def plain_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = forward(inputs)  # a score for each class: (batch, classes)
        return F.cross_entropy(logits, labels, reduction="sum")

    if not (s.label_smoothing or s.logit_adjustment):
        return plain_loss

    sizes = torch.tensor(learn.labels).bincount(minlength=len(learn.classes)).clamp_min(1)
    log_prior = (s.logit_adjustment * (sizes / sizes.max()).log()).log_softmax(0)  # (classes,)
    log_prior, classes = log_prior.to(machine.device), torch.arange(len(sizes)).to(machine.device)

    def adjusted_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = forward(inputs) + log_prior
        truth = labels[:, None] == classes  # "one-hot": true in the right class alone
        targets = (1 - s.label_smoothing) * truth + s.label_smoothing * log_prior.exp()
        return F.kl_div(logits.log_softmax(dim=1), targets, reduction="sum")

    return adjusted_loss


def make_learner(s: Settings, model: SVDViT, loss_of: Loss, machine: Machine) -> Learner:
    at_once = s.micro_batch or hardware.images_at_once(model, s.batch_size, machine, training=True)
    if at_once < s.batch_size:
        say(f"Each batch of {s.batch_size} goes through the model {at_once} images at a time")
    # Apple's GPU may lack the scaler's kernels, so there `guarded_step` does its checking.
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.device.type != "mps")
    return Learner(loss_of, make_optimizer(model, s), scaler, at_once)


def make_optimizer(model: SVDViT, s: Settings) -> torch.optim.Optimizer:
    """Adam keeps two running averages for every weight: of its gradient, and of that squared.

    It moves the weight by the learning rate times the first over the root of the second. So a
    weight whose gradients agree moves about as far as the rate says, however large or small they
    are, and one whose gradients disagree moves less. Those averages are the optimizer's "state".
    They are twice the model's size, and resuming needs them.
    """
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # The head and a readout start from nothing, so they can have a higher rate than all the rest.
    new = [p for name, p in learning.items() if name.startswith(("head.", "readout."))]
    body = [p for name, p in learning.items() if not name.startswith(("head.", "readout."))]
    groups = [{"params": body, "peak": s.lr}, {"params": new, "peak": s.head_lr or s.lr}]
    # Weight decay shrinks every weight a little at each step. Without it, AdamW is plain Adam.
    # `fused` updates all weights in one go.
    common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay, "fused": True}
    if s.optimizer == "adam":
        return torch.optim.AdamW(groups, betas=(s.momentum, 0.999), **common)
    # SGD keeps only a fading sum of the gradients, its momentum. We start that at zero ourselves,
    # since PyTorch's fused SGD leaves it uninitialized if the first step is skipped.
    optimizer = torch.optim.SGD(groups, momentum=s.momentum, **common)
    for weight in learning.values():
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


if __name__ == "__main__":
    main()
