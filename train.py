"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

This is ordinary fine-tuning (§4.1). We start from pretrained weights and repeat one step: show the
model a batch of photos, measure how wrong it is (the loss), work out how each weight would change
that (the gradient), and move every weight a little the better way. An epoch shows each photo once.

    loss = F.cross_entropy(model(photos), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The SVD needs no loss of its own, since gradients flow through it as through any other layer.

The file has three parts: the schedule, which says how far to move; the step; and the loop.
support/run.py does the rest. It finds the photos, builds the model, and keeps the run's folder.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import settings
from evaluate import predict, score
from settings import Settings
from support.console import plain_errors, progress
from support.hardware import autocast, move
from support.run import open_run, report
from svdvit import SVDViT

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
    # The head starts from nothing, so it can be given a higher rate than the pretrained body.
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
    """A model with its optimizer.

    `forward` is the model. Or, if cache.py has saved what the frozen blocks make of each photo,
    the inputs are those tokens, and `forward` is the rest of the model.
    """

    def __init__(
        self,
        s: Settings,
        model: SVDViT,
        forward: Callable[[Tensor], Tensor],
        precision: str,
        steps_per_epoch: int,
    ) -> None:
        self.s, self.model, self.device = s, model, model.pos_embed.device
        self.optimizer = _optimizer(model, s)
        # A run no longer than its warm-up would never decay, so it warms up for a tenth instead.
        warmup_epochs = s.warmup_epochs if s.warmup_epochs < s.epochs else s.epochs / 10
        self.warmup, self.total = warmup_epochs * steps_per_epoch, s.epochs * steps_per_epoch
        self.skips = 0

        # Mixed precision: matrix products, nearly all of the work, run several times faster in 16
        # bits. The weights stay in 32, since a step is often too small to change a 16-bit number.
        def mixed(x: Tensor) -> Tensor:
            with autocast(self.device, precision):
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
            logits = self.logits(move(x, self.device))  # a score for each class: (size, classes)
            # Cross-entropy is -log of the probability given to the true class. Label smoothing
            # asks for less than certainty, which keeps a wide head from learning by heart.
            losses = F.cross_entropy(
                logits,
                move(y, self.device),
                reduction="sum",
                label_smoothing=self.s.label_smoothing,
            )
            loss = losses / len(labels)  # this piece's share of the batch's mean
            self.scaler.scale(loss).backward()
            batch_loss += loss.detach()

        self.scaler.unscale_(self.optimizer)
        finite = self._is_finite(batch_loss)
        if finite:
            self.scaler.step(self.optimizer)  # This is `optimizer.step()`: the weights move.
        self.scaler.update()
        self.optimizer.zero_grad()
        return batch_loss.item() if finite else None

    def _is_finite(self, loss: Tensor) -> bool:
        """One NaN would spread to every weight, so its batch is skipped. Many stop the run."""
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


# ---- The loop ----


def train(s: Settings) -> dict[str, Any]:
    """Carry out a run, and return its final scores with its folder under "out"."""
    with open_run(s) as run:
        steps = len(run.train_loader)  # in one epoch
        learner = _Learner(s, run.model, run.forward, run.precision, steps)
        if run.optimizer_state:  # We are resuming.
            learner.load_state_dict(run.optimizer_state)

        def test() -> tuple[Tensor, dict[str, Any]]:
            run.model.eval()
            logits = predict(run.forward, run.scored_loader, run.device, run.precision)
            return logits, {"split": run.task.part, **score(logits, run.task.scored.labels)}

        logits = None
        for epoch in range(len(run.history), s.epochs):
            # All chance in an epoch (order, crops and sketches) comes from this one number. So the
            # weights and the optimizer are a run's whole state, and saving those lets it resume.
            seed = s.seed * 1_000_003 + epoch
            torch.manual_seed(seed)
            run.model.train()
            losses = []
            batches = progress(run.train_loader.epoch(seed), f"epoch {epoch + 1}", steps)
            for number, (inputs, labels) in enumerate(batches, start=epoch * steps):
                losses.append(learner.step(inputs, labels, number))

            scores: dict[str, Any] = {}
            if (epoch + 1) % s.eval_every == 0 or epoch + 1 == s.epochs:
                logits, scores = test()
            run.end_epoch(losses, scores, learner.state_dict())

        # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
        if logits is None:  # The run had trained to its end before.
            logits, scores = test()
        run.finish(logits)
    return {**scores, "out": str(run.out)}


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        report(train(settings.parse(argv)))


if __name__ == "__main__":
    main()
