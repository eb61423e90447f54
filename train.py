"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

The other settings default to the paper's recipe: ImageNet-21k weights, nothing frozen, random
crops, Adam, 50 epochs, and scoring on the data set's own test split. `Settings` lists them all.

This is ordinary fine-tuning (§4.1). We start from pretrained weights and repeat one step: show the
model a batch of photos, measure how wrong it is (the loss), work out how each weight would change
that (the gradient), and move every weight a little the better way. An epoch shows each photo once.

    loss = F.cross_entropy(model(photos), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The SVD needs no loss of its own, since gradients flow through it as through any other layer.

Read the recipe, `Settings`. Then `begin` and `train` are the whole program, in five stages. Below
them come their parts: the epoch, the step, the schedule, the loss and the optimizer.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import evaluate
import weights_convert
from data import Loader, Photos, Split
from support import flags, hardware, history, limits
from support.checkpoint_type import Checkpoint
from support.console import progress, say
from support.errors import plain_errors
from support.hardware import Forward, Machine
from support.scores import Scores
from svdvit import READOUTS, Config, InputError, SVDViT
from workflow import cross_validation, defaults, resuming, run_folder, splits, token_cache
from workflow.defaults import Plan
from workflow.earlier_run import carry_over
from workflow.run_folder import Run

Loss = Callable[[Tensor, Tensor], Tensor]  # inputs and their labels -> one number


@dataclass(kw_only=True)
class Settings(Config):
    """The paper's recipe (§4.1). Each field, here and in `Config`, is a flag (`--batch-size 32`)
    and a YAML key (`batch_size: 32`), and its comment is its `--help`. workflow/defaults.py
    changes a few for a user's own photos, for frozen blocks and for variants that the paper lacks.
    """

    # -- The photos --
    dataset: str = "cub"  # cub, aircraft, cars, food101, cifar100, shapes, or a folder of your own
    data_dir: str = "data"  # where the named data sets live or are downloaded
    num_classes: int = 0  # the number of classes to expect; 0 accepts what the data has
    test_fraction: float = 0.2  # share held out for testing, in a folder with no test split
    val_fraction: float = 0.0  # share of the training set to hold out and score in place of test
    split_seed: int = 0  # chooses the held-out images, so that runs of any seed share them
    find_versions: bool = True  # in a folder, count edited copies of a photo as that same photo
    augment: bool = True  # random crops and flips
    crop: float = 0.875  # the central crop's share of the shorter side, or 0 for the whole photo

    # -- The starting point --
    weights: str = "in21k"  # in21k, augreg, dinov2-small, none, a file of weights or an earlier run
    freeze: int = 0  # keep the embedding and this many blocks fixed; 0 trains everything
    freeze_norm: bool = False  # with every block frozen, keep the last LayerNorm fixed too
    cache: bool = True  # with freeze and no augmentation, keep the frozen blocks' output on disk
    cache_dir: str = "cache"  # where that output is kept

    # -- Training --
    epochs: int = 50  # passes over the training set
    warmup_epochs: float = 5.0  # epochs in which the learning rate rises; at most half of the run
    min_steps: int = 0  # each epoch repeats its photos until the run has about this many steps
    enough_photos: int = 0  # below this many photos per class, a readout relies more on [CLS]
    batch_size: int = 128  # images per optimizer step
    optimizer: str = "adam"  # the update rule
    lr: float = 1e-4  # peak learning rate
    head_lr: float | None = None  # peak rate of the head and any readout; unset, it is lr
    momentum: float = 0.9  # SGD's momentum, or Adam's first beta
    weight_decay: float = 0.0  # decoupled for Adam, as in AdamW
    label_smoothing: float = 0.0  # share of each label that is spread over all classes
    logit_adjustment: float = 0.0  # how far the loss makes up for classes of uneven size (tau)
    calibrate: bool = False  # at the end, scale the logits so that probabilities can be trusted
    seed: int = 0  # decides the initial weights, the order, the crops and the SVD's sketches

    # -- The machine --
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    precision: str = "auto"  # auto is bfloat16 if native, else float16 on CUDA, else float32
    micro_batch: int = 32  # images per forward pass; gradients add up to a whole batch
    workers: int | None = None  # loader processes; unset, none on a CPU and up to 8 beside a GPU
    compile: bool = False  # run the model through torch.compile

    # -- The run's folder --
    out: str | None = None  # the run's folder; unset, a new one under runs/
    eval_every: int = 1  # epochs between scorings; the last epoch is always scored
    save_every: int = 1  # epochs between checkpoints; the last epoch is always saved
    resume: bool = False  # go on from the run's last saved epoch, if it has one

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.check(vars(self) | {"patches": self.patches})
        self.freeze = defaults.frozen_blocks(self.variant, self.layer, self.freeze, self.depth)


class Learner(NamedTuple):
    """What a step needs."""

    loss_of: Loss
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler  # See `step`.


@contextmanager
def begin(plan: Plan, machine: Machine) -> Iterator[Run]:
    """A new run. A resumed one skips this, and gets its photos and model from its checkpoint."""
    # 1. List the photos: those to learn from, and those to score on.
    photos = splits.divide(plan.values, plan.weights.checkpoint)

    # 2. Build the model. `--variant auto` uses `cls` unless `whitened` wins in cross-validation.
    model = new_model(plan, photos.learn)
    with run_folder.started(plan) as folder:  # It stays locked until the run has ended.
        if plan.fallback and not cross_validation.wins(plan.values, model, photos.learn, machine):
            plan = plan.fallback
            model = new_model(plan, photos.learn)
        yield run_folder.new_run(folder, plan, model, photos, sys.modules[__name__])


def train(run: Run, machine: Machine) -> Scores:
    """Train for the epochs that are left, and return the final scores."""
    model, checkpoint = run.model.to(machine.device), run.checkpoint
    s, epochs = Settings(**checkpoint["settings"]), checkpoint["history"]
    checkpoint["precision"] = machine.precision
    run_folder.write_records(run)

    # 3. Make the batches, the loss and the optimizer.
    forward, train_loader, scored_loader = make_batches(s, run, machine)
    # Autocast goes inside torch.compile. Outside, it would put the SVD's backward pass in 16 bits.
    loss_of = make_loss(torch.compile(forward) if s.compile else forward, s, run.learn, machine)
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "float16")
    learner = Learner(loss_of, make_optimizer(model, s), scaler)
    for part, state in checkpoint.pop("optimizer", {}).items():  # A resumed run has these.
        if state:
            getattr(learner, part).load_state_dict(state)

    # 4. Loop: a step for every batch, and then a score on photos that no step has seen.
    losses, logits, began = list[float | None](), None, time.monotonic()
    split = "val" if s.val_fraction else "test"
    for done, epoch in enumerate(range(len(epochs) + 1, s.epochs + 1), start=1):
        model.train()
        train_epoch(s, epoch, train_loader, learner, losses)
        epochs.append(history.summarize(epoch, losses[-len(train_loader) :]))

        model.eval()
        if epoch == s.epochs and s.calibrate:
            answers = evaluate.predict(forward, scored_loader), run.scored.labels
            checkpoint["temperature"] = evaluate.calibrate(model.head, *answers, s.label_smoothing)
        if epoch == s.epochs or epoch % s.eval_every == 0:
            logits = evaluate.predict(forward, scored_loader)
            epochs[-1] |= evaluate.score(logits, run.scored, split)

        # 5. Write the checkpoint.
        if epoch == s.epochs or epoch % s.save_every == 0:
            save(run, learner, finished=epoch == s.epochs)
        run_folder.write_metrics(run)
        history.report(epochs[-1], s.epochs, (time.monotonic() - began) / done)

    # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
    logits = evaluate.predict(forward, scored_loader) if logits is None else logits
    run_folder.write_predictions(run, logits)
    return evaluate.score(logits, run.scored, split) | {"out": str(run.folder)}


def train_epoch(
    s: Settings, epoch: int, loader: Loader, learner: Learner, losses: list[float | None]
) -> None:
    """Take a step for every batch, and add its loss to `losses`. Epochs count from 1."""
    # All randomness in an epoch (order, crops and sketches) comes from this one seed. So the
    # weights and the optimizer are a run's whole state, and are enough to resume it.
    seed, steps = s.seed * 1_000_003 + epoch - 1, len(loader)
    torch.manual_seed(seed)
    batches = progress(loader.epoch(seed), f"epoch {epoch}", steps)
    for number, (inputs, labels) in enumerate(batches, start=(epoch - 1) * steps):
        for group in learner.optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(s, number, steps)
        losses.append(step(learner, inputs, labels, s.micro_batch))
        history.check_skips(losses, s.epochs * steps)


def step(learner: Learner, inputs: Tensor, labels: Tensor, micro_batch: int) -> float | None:
    """Learn from one batch, and return its loss. These are the four lines at the top of the file,
    with three additions.

    Gradient accumulation: a whole batch may not fit in memory. But its gradient is the sum of its
    images' gradients, and `backward` adds to what is there, so we can go a piece at a time.

    Loss scaling: in float16 small gradients round to zero, so the scaler enlarges the loss, and
    undoes that later. In bfloat16 and float32, which have a wider range, it does nothing.

    Skipping: one NaN would spread to every weight, so such a batch takes no step, and returns None.
    """
    loss_of, optimizer, scaler = learner
    losses = []
    for x, y in zip(inputs.split(micro_batch), labels.split(micro_batch), strict=True):
        loss = loss_of(x, y) / len(labels)  # this piece's share of the batch's mean
        scaler.scale(loss).backward()  # `loss.backward()`: the gradients
        losses.append(loss.detach())
    scaler.unscale_(optimizer)

    # 0 × norm is NaN if any gradient is NaN or infinite, so `total` checks them and the loss.
    # `item` waits for a GPU to finish, which is why we call it only once.
    gradients = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    total = (torch.stack(losses).sum() + 0 * torch.nn.utils.get_total_norm(gradients)).item()
    if math.isfinite(total):
        scaler.step(optimizer)  # `optimizer.step()`: the weights move
    scaler.update()
    optimizer.zero_grad()
    return total if math.isfinite(total) else None


def schedule(s: Settings, step: int, steps_per_epoch: int) -> float:
    """The learning rate as a share of its peak: a straight rise, the warm-up, then half a cosine.

    Why warm up? At first the head knows nothing, and Adam has seen too few gradients to judge
    their size. Full steps then would wreck what pretraining built. Why decay? Each batch pulls a
    different way, and only small steps let the weights settle between them.
    """
    # Older releases allowed warmup_epochs >= epochs, and then warmed up for a tenth of the run.
    warmup_epochs = s.warmup_epochs if s.warmup_epochs < s.epochs else s.epochs / 10
    warmup, total = warmup_epochs * steps_per_epoch, s.epochs * steps_per_epoch
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def make_loss(forward: Forward, s: Settings, learn: Split, machine: Machine) -> Loss:
    """Cross-entropy, summed over the images: -log of the probability given to the true class.

    Label smoothing moves part of each target onto the other classes, to reduce overfitting. The
    cross-entropy then can't reach zero, so we subtract its minimum, which gives the KL divergence.

    With uneven classes, a model learns to favour the common ones. Logit adjustment (Menon et al.,
    ICLR 2021) adds log(prior) to the logits in training only, with the prior ∝ (class size)^τ.
    That term favours the common classes, so the weights need not. Smoothing spreads its share by
    the same prior, or it would favour the rare classes. With even classes, the prior does nothing.
    """
    sizes = torch.tensor(learn.labels).bincount(minlength=len(learn.classes)).clamp_min(1)
    log_prior = (s.logit_adjustment * (sizes / sizes.max()).log()).log_softmax(0)  # (classes,)
    log_prior = log_prior.to(machine.device)

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = forward(inputs) + log_prior  # a score for each class: (batch, classes)
        truth = F.one_hot(hardware.move(labels, machine.device), len(sizes))
        targets = (1 - s.label_smoothing) * truth + s.label_smoothing * log_prior.exp()
        return F.kl_div(logits.log_softmax(dim=1), targets, reduction="sum")

    return loss_of


def make_optimizer(model: SVDViT, s: Settings) -> torch.optim.Optimizer:
    """Adam keeps two running averages for every weight: of its gradient, and of that squared.

    It moves the weight by the learning rate times the first over the root of the second. So a
    weight whose gradients agree moves about as far as the rate says, however large or small they
    are, and one whose gradients disagree moves less. Those averages are the optimizer's "state".
    They are twice the model's size, and resuming needs them.
    """
    if s.freeze:  # That many blocks keep their weights, and need no gradients computed.
        for part in (model.cls_token, model.pos_embed, model.patch_embed, model.blocks[: s.freeze]):
            part.requires_grad_(False)
    if s.freeze == s.depth and s.freeze_norm:
        model.norm.requires_grad_(False)
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    # The head and a readout start from nothing, so they can have a higher rate than all the rest.
    new = [p for name, p in learning.items() if name.startswith(("head.", "readout."))]
    body = [p for name, p in learning.items() if not name.startswith(("head.", "readout."))]
    groups = [{"params": body, "peak": s.lr}, {"params": new, "peak": s.head_lr or s.lr}]
    # Weight decay shrinks every weight a little at each step. Without it, AdamW is plain Adam.
    # `fused` updates all weights in one go.
    common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay, "fused": True}
    if s.optimizer == "sgd":  # SGD keeps only a fading sum of the gradients, its momentum.
        return torch.optim.SGD(groups, momentum=s.momentum, **common)
    return torch.optim.AdamW(groups, betas=(s.momentum, 0.999), **common)


def save(run: Run, learner: Learner, finished: bool) -> None:
    """A checkpoint holds the weights and, until the run has finished, the optimizer's state."""
    state: Checkpoint = {"model": run.model.state_dict()}
    if not finished:
        _, optimizer, scaler = learner
        state["optimizer"] = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
    run_folder.write_checkpoint(run, state)


def new_model(plan: Plan, learn: Split) -> SVDViT:
    """A pretrained ViT, with the variant's own parts and a new head for these classes."""
    s = Settings(**plan.values)
    config = Config(**{field.name: getattr(s, field.name) for field in fields(Config)})
    config = replace(config, num_classes=len(learn.classes))
    if s.enough_photos:  # A wide head overfits a few photos, so we then give the patches less say.
        config.patch_weight *= min(1, len(learn) / config.num_classes / s.enough_photos)
    width = READOUTS[s.variant](config).width if s.variant in READOUTS else s.dim
    limits.check_size(vars(config), head=width * config.num_classes)
    torch.manual_seed(s.seed)
    model = weights_convert.build(config, plan.weights)
    if plan.weights.checkpoint:
        carry_over(model, plan.weights.checkpoint, learn.classes)
    return model


def make_batches(s: Settings, run: Run, machine: Machine) -> tuple[Forward, Loader, Loader]:
    """The part of the model that a batch goes through, batches to learn from, and ones to score."""
    network: Forward = run.model
    sets: list[Any] = [Photos(x, s.image_size, s.crop, s.augment) for x in (run.learn, run.scored)]
    # Frozen blocks always turn the same crop into the same tokens, so we compute those only once.
    if s.cache and s.freeze and not s.augment:
        network, sets = token_cache.skip_frozen(vars(s), run.model, sets, machine)

    repeats = max(1, round(s.min_steps * s.batch_size / s.epochs / len(run.learn)))
    if repeats > 1:
        say(f"Each epoch shows the photos {repeats} times, for about {s.min_steps:,} steps in all")
    workers = 0 if network is run.model.head else hardware.pick_workers(s.workers, machine.device)
    order, pin = repeats * [*range(len(run.learn))], machine.device.type == "cuda"
    train_loader = Loader(sets[0], order, s.batch_size, workers, pin)
    scored_loader = Loader(sets[1], range(len(run.scored)), s.micro_batch, workers, pin)
    # Mixed precision: matrix products, nearly all of the work, run several times faster in 16
    # bits. The weights stay in 32, since a step is often too small to change a 16-bit number.
    return hardware.with_autocast(network, *machine), train_loader, scored_loader


def run(argv: list[str] | None = None) -> Scores:
    """Do what a command line asks for."""
    given = flags.given(Settings, argv, defaults.CHOICES)
    start = resuming.starting_point(Settings, given)  # a `Plan`, or else a run to resume
    machine = hardware.for_training(vars(Settings(**start.values)))
    with begin(start, machine) if isinstance(start, Plan) else resuming.reopen(start) as ready:
        return train(ready, machine)


@plain_errors(InputError)
def main(argv: list[str] | None = None) -> None:
    run_folder.report(run(argv))


if __name__ == "__main__":
    main()
