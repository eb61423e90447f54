"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

The other settings default to the paper's recipe: ImageNet-21k weights, nothing frozen, random
crops, Adam, 50 epochs, and scoring on the data set's own test split. settings.py lists them all.

This is ordinary fine-tuning (§4.1). We start from pretrained weights and repeat one step: show the
model a batch of photos, measure how wrong it is (the loss), work out how each weight would change
that (the gradient), and move every weight a little the better way. An epoch shows each photo once.

    loss = F.cross_entropy(model(photos), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The SVD needs no loss of its own, since gradients flow through it as through any other layer.

Start with `train`, at the top: it is the whole program, in five stages. The functions below it
fill in the photos, the model and the batches, then the schedule, and then the step itself.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cache
import data
import settings
from evaluate import predict, score
from settings import Settings
from support import advice, hardware
from support.console import plain_errors, progress
from support.run_folder import open_run, report
from svdvit import SVDViT
from weights_convert import load_pretrained


def train(s: Settings) -> dict[str, Any]:
    """Carry out a run, and return its final scores with its folder under "out"."""
    device = hardware.pick_device(s.device)
    precision = hardware.native_precision(device) if s.precision == "auto" else s.precision
    advice.check_settings(s, device, precision)

    # 1. List the photos, and hold some out.
    task = _list_photos(s)

    # `run` locks the run's folder and writes its files. `run.saved` is the checkpoint that we are
    # resuming from, and is empty for a new run.
    with open_run(s) as run:
        # 2. Build the model. A resumed run goes on with its own, and with its own held-out photos.
        if run.saved:
            model, task.held_out = run.saved_model, run.saved["held_out"]
        else:
            model = _new_model(s, task.train.classes)
        run.begin(model.to(device), task, precision)  # It refuses to resume if anything changed.

        # 3. Make the loaders and the optimizer. Frozen blocks, whose weights don't learn, always
        # turn the same crop into the same tokens. So we can cache those, and start from them.
        cached = s.cache and s.freeze > 0 and not s.augment
        train_loader, scored_loader = _loaders(s, task, model, precision, cached)
        forward = partial(model.finish, start=s.freeze) if cached else model
        steps = len(train_loader)  # in one epoch
        labels_seen = torch.tensor(task.train.labels)[task.learn]
        class_sizes = labels_seen.bincount(minlength=len(task.train.classes))
        learner = _Learner(s, model, forward, precision, steps, class_sizes)
        if "optimizer" in run.saved:
            learner.load_state_dict(run.saved["optimizer"])

        def test() -> tuple[Tensor, dict[str, Any]]:
            model.eval()
            logits = predict(forward, scored_loader, device, precision)
            return logits, {"split": task.part, **score(logits, task.scored.labels)}

        # 4. Loop: a step for every batch, and then a score on photos that no step has seen.
        logits = None
        for epoch in run.remaining_epochs():
            # All randomness in an epoch (order, crops and sketches) comes from this one seed. So
            # the weights and the optimizer are a run's whole state, and are enough to resume it.
            seed = s.seed * 1_000_003 + epoch
            torch.manual_seed(seed)
            model.train()
            losses = []
            batches = progress(train_loader.epoch(seed), f"epoch {epoch + 1}", steps)
            for number, (inputs, labels) in enumerate(batches, start=epoch * steps):
                losses.append(learner.step(inputs, labels, number))

            last = epoch + 1 == s.epochs
            scores: dict[str, Any] = {}
            if last or (epoch + 1) % s.eval_every == 0:
                logits, scores = test()
            run.add_epoch(losses, scores)

            # 5. Save ckpt.pt. A finished run has no more use for the optimizer's state.
            if last:
                run.save(model=model.state_dict())
            elif (epoch + 1) % s.save_every == 0:
                run.save(model=model.state_dict(), optimizer=learner.state_dict())
            run.report_epoch()

        # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
        if logits is None:  # The run had trained to its end before.
            logits, scores = test()
        run.finish(logits, task.scored)
    return {**scores, "out": str(run.out)}


# ---- The photos, the model and the batches ----


def _list_photos(s: Settings) -> data.Task:
    """A data set may come with a test split. If it doesn't, we hold one out ourselves.

    Settings that are chosen by their test score overfit the test photos. So for tuning,
    `val_fraction` holds out validation photos too, and the run never looks at the test ones.
    """
    train_split, test_split = data.load(s.dataset, s.data_dir)
    shares = {"test": 0 if test_split else s.test_fraction, "val": s.val_fraction}
    if s.val_fraction:
        test_split = None
    hashes = advice.check_photos(s, train_split, test_split)  # a hash of each photo's contents
    held_out = data.set_aside(train_split, hashes, shares, s.split_seed)
    return data.Task(train_split, test_split, held_out, hashes)


def _new_model(s: Settings, classes: list[str]) -> SVDViT:
    """A pretrained ViT, with the variant's own parts and a new head for these classes."""
    torch.manual_seed(s.seed)
    config = s.model_config(len(classes))
    return SVDViT(config) if s.weights == "none" else load_pretrained(config, s.weights, classes)


def _loaders(
    s: Settings, task: data.Task, model: SVDViT, precision: str, cached: bool
) -> tuple[data.Loader, data.Loader]:
    """Batches to learn from, and batches to score: of photos, or of their cached tokens."""
    device = model.pos_embed.device
    workers, pin = hardware.pick_workers(s.workers, device), device.type == "cuda"

    def dataset(split: data.Split) -> Any:
        photos = data.Photos(split, s.image_size, s.crop, s.augment)
        if not cached:
            return photos
        folder = Path(s.cache_dir).expanduser()
        few = max(4, 800 // model.config.patches)  # A CPU likes about 800 tokens at a time.
        batch_size = few if device.type == "cpu" else s.micro_batch
        return cache.frozen_tokens(
            model, photos, s.freeze, precision, folder, batch_size, workers, task.hashes
        )

    whole = dataset(task.train)
    train_loader = data.Loader(whole, task.learn, s.batch_size, workers, pin)
    scored = dataset(task.test) if task.test else whole
    indices = range(len(task.test)) if task.test else task.held
    return train_loader, data.Loader(scored, indices, s.micro_batch, workers, pin)


# ---- The schedule ----


def learning_rate(step: int, warmup: float, total: int) -> float:
    """The share of the peak rate: a straight rise over `warmup` steps, then half a cosine.

    Why warm up? At first the head knows nothing, and Adam has seen too few gradients to judge
    their size. Full steps then would wreck what pretraining built. Why decay? Each batch pulls a
    different way, and only small steps let the weights settle between them.
    """
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


# ---- The step ----


def _optimizer(model: SVDViT, s: Settings) -> torch.optim.Optimizer:
    """Adam keeps two running averages for every weight: of its gradient, and of that squared.

    It moves the weight by the learning rate times the first over the root of the second. So a
    weight whose gradients agree moves about as far as the rate says, however large or small they
    are, and one whose gradients disagree moves less. Those averages are the optimizer's "state".
    They are twice the model's size, and resuming needs them.
    """
    if s.freeze:  # That many blocks keep their weights, and need no gradients computed.
        for part in (model.cls_token, model.pos_embed, model.patch_embed, model.blocks[: s.freeze]):
            part.requires_grad_(False)
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    body = [p for name, p in learning.items() if not name.startswith("head.")]
    # The head starts from nothing, so it can be given a higher rate than all the rest.
    groups = [
        {"params": body, "peak": s.lr},
        {"params": list(model.head.parameters()), "peak": s.head_lr or s.lr},
    ]
    # Weight decay shrinks every weight a little at each step. Without it, AdamW is plain Adam.
    # `fused` updates all weights in one go.
    common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay, "fused": True}
    if s.optimizer == "sgd":  # SGD keeps only a fading sum of the gradients, its momentum.
        return torch.optim.SGD(groups, momentum=s.momentum, **common)
    return torch.optim.AdamW(groups, betas=(s.momentum, 0.999), **common)


class _Learner:
    """A model with its optimizer. `forward` is the model, or what follows its cached blocks."""

    def __init__(
        self,
        s: Settings,
        model: SVDViT,
        forward: Callable[[Tensor], Tensor],
        precision: str,
        steps_per_epoch: int,
        class_sizes: Tensor,
    ) -> None:
        self.s, self.model, self.device = s, model, model.pos_embed.device
        self.optimizer = _optimizer(model, s)
        # A run no longer than its warm-up would never decay, so it warms up for a tenth instead.
        warmup_epochs = s.warmup_epochs if s.warmup_epochs < s.epochs else s.epochs / 10
        self.warmup, self.total = warmup_epochs * steps_per_epoch, s.epochs * steps_per_epoch
        self.skips = 0
        shares = class_sizes.clamp_min(1) / class_sizes.max()
        self.offsets = s.logit_adjustment * shares.log().to(self.device)  # for `loss`: (classes,)

        # Mixed precision: matrix products, nearly all of the work, run several times faster in 16
        # bits. The weights stay in 32, since a step is often too small to change a 16-bit number.
        def mixed(x: Tensor) -> Tensor:
            with hardware.autocast(self.device, precision):
                return forward(x).float()

        # Compile around autocast, not inside it, or the SVD's backward pass would get 16 bits too.
        self.logits = torch.compile(mixed) if s.compile else mixed
        # In float16 small gradients round to zero. So we enlarge the loss, and undo that later.
        # bfloat16 has float32's range and needs none of that: then the scaler does nothing.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "float16")

    def step(self, inputs: Tensor, labels: Tensor, number: int) -> float | None:
        """Learn from one batch. Return its loss, or None if it had to be skipped."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * learning_rate(number, self.warmup, self.total)

        # Accumulation: a whole batch may not fit in memory. But its gradient is the sum of its
        # images' gradients, and `backward` adds to what is there, so we can go a piece at a time.
        batch_loss = torch.zeros((), device=self.device)
        size = self.s.micro_batch
        for x, y in zip(inputs.split(size), labels.split(size), strict=True):
            x, y = hardware.move(x, self.device), hardware.move(y, self.device)
            logits = self.logits(x)  # a score for each class: (size, classes)
            loss = self.loss(logits, y) / len(labels)  # this piece's share of the batch's mean
            self.scaler.scale(loss).backward()
            batch_loss += loss.detach()

        self.scaler.unscale_(self.optimizer)
        finite = self._is_finite(batch_loss)
        if finite:
            self.scaler.step(self.optimizer)  # This is `optimizer.step()`: the weights move.
        self.scaler.update()
        self.optimizer.zero_grad()
        return batch_loss.item() if finite else None

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, summed over the images: -log of the probability given to the true class.

        Label smoothing asks for less than certainty, which keeps a wide head from overfitting.

        With class imbalance, a model learns to favour the common classes. Logit adjustment (Menon
        et al., ICLR 2021) adds τ · log(class size) to the logits, in training alone, where τ is
        `logit_adjustment`. These offsets supply the class prior, so the model need not learn it.
        Smoothing must spread in the same proportions, or it would push every answer toward the rare
        classes. With even classes, or τ = 0, the offsets are zero and this is the usual loss.
        """
        smoothing, truth = self.s.label_smoothing, F.one_hot(labels, len(self.offsets))
        targets = (1 - smoothing) * truth + smoothing * self.offsets.softmax(0)
        return F.cross_entropy(logits + self.offsets, targets, reduction="sum")

    def _is_finite(self, loss: Tensor) -> bool:
        """One NaN would spread to every weight, so its batch is skipped, up to 20 in a row."""
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        finite = bool((loss + torch.nn.utils.get_total_norm(gradients)).isfinite())
        self.skips = 0 if finite else self.skips + 1
        if self.skips >= min(20, self.total):  # float16's scale may need about ten to settle.
            raise FloatingPointError(
                f"{self.skips} batches in a row had a loss or gradient that is not finite. "
                "Try a lower --lr, or --precision float32."
            )
        return finite

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # Empty unless the run was in float16.
            self.scaler.load_state_dict(state["scaler"])


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    report(train(settings.parse(argv)))


if __name__ == "__main__":
    main()
