"""Settings -> a trained checkpoint, on one device.

    python train.py --dataset cub --variant spc --layer 11

This is ordinary fine-tuning (§4.1): start from ImageNet-21k weights, and minimize cross-entropy
with Adam, under a learning rate that warms up and then decays. The SVD needs no loss of its own,
since gradients flow through it as through any other layer.

All chance in an epoch comes from one number, made of the seed and the epoch. So the weights and
the optimizer are a run's whole state, and saving them after each epoch makes resuming exact.

Read `train`, then `_Learner.step`. The rest prepares the data and keeps the run's folder.
"""

import csv
import glob
import hashlib
import io
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor
from tqdm import tqdm

import data
import evaluate
import settings
from cache import frozen_tokens
from settings import Settings
from svdvit import CHECKPOINT_VERSION, SVDViT, load_checkpoint
from weights_convert import _check_source, load_pretrained

_MAX_SKIPS = 20  # bad batches in a row; float16's loss scale may need about ten to settle


def train(s: Settings) -> dict[str, Any]:
    """Carry out a run, and return its final scores with its folder under "out"."""
    device = evaluate._pick_device(s.device)
    precision = evaluate._native_precision(device) if s.precision == "auto" else s.precision
    if s.weights == "in21k" or (s.weights != "none" and not s.resume):
        _check_source(s, s.weights)  # A resumed run no longer needs its file.
    task = _load_task(s)
    out, model, saved = _open_run(s, task)
    history = saved.get("history", [])

    with _explain_stops(out):
        train_loader, scored_loader, forward = _inputs(s, task, model.to(device), precision)
        learner = _Learner(s, model, forward, precision, len(train_loader))
        if "optimizer" in saved:
            learner.load_state_dict(saved.pop("optimizer"))
        logits, steps = None, len(train_loader)
        bar = tqdm(
            desc="training",
            total=s.epochs * steps,
            initial=len(history) * steps,
            leave=False,
            disable=None,
            smoothing=0,
        )
        for epoch in range(len(history), s.epochs):
            began, seed = time.monotonic(), s.seed * 1_000_003 + epoch
            torch.manual_seed(seed)  # for the sketches
            model.train()
            losses = []
            for step, (x, labels) in enumerate(train_loader.epoch(seed), epoch * steps):
                losses.append(learner.step(x, labels, step))
                bar.update()

            model.eval()
            logits = evaluate.predict(forward, scored_loader, device, precision)
            history.append(_epoch_record(epoch, losses, task.score(logits)))
            if len(history) % s.save_every == 0 or len(history) == s.epochs:
                _save(out, s, task, learner, history)
            _write_metrics(out, history)
            _report(history[-1], s.epochs, time.monotonic() - began)
        bar.close()

        # PAPER-SILENT: we report the last epoch. Picking the best by test accuracy inflates it.
        if logits is None:  # The run had trained to its end before.
            logits = evaluate.predict(forward, scored_loader, device, precision)
        _write_results(out, history, task.scored, logits)
    return {**task.score(logits), "out": str(out)}


def learning_rate(step: int, warmup: float, total: int) -> float:
    """The share of the peak rate: a straight rise over `warmup` steps, then half a cosine."""
    if step < warmup:
        return min(1.0, (step + 1) / warmup)
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


class _Learner:
    """A model with its optimizer."""

    def __init__(
        self,
        s: Settings,
        model: SVDViT,
        forward: Callable[[Tensor], Tensor],
        precision: str,
        steps_per_epoch: int,
    ) -> None:
        self.model, self.forward, self.precision = model, forward, precision
        self.device, self.micro_batch = model.pos_embed.device, s.micro_batch
        # A run no longer than its warm-up would never decay, so it warms up for a tenth instead.
        warmup = s.warmup_epochs if s.warmup_epochs < s.epochs else s.epochs / 10
        self.warmup, self.total = warmup * steps_per_epoch, s.epochs * steps_per_epoch
        self.skips = 0

        if s.freeze:
            for frozen in (
                model.cls_token,
                model.pos_embed,
                model.patch_embed,
                model.blocks[: s.freeze],
            ):
                frozen.requires_grad_(False)
        body = [
            p
            for name, p in model.named_parameters()
            if p.requires_grad and not name.startswith("head.")
        ]
        groups = [
            {"params": body, "peak": s.lr},
            {"params": list(model.head.parameters()), "peak": s.head_lr or s.lr},
        ]
        common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay, "fused": True}
        self.optimizer = (
            torch.optim.SGD(groups, momentum=s.momentum, **common)
            if s.optimizer == "sgd"  # With no decay, AdamW is plain Adam.
            else torch.optim.AdamW(groups, betas=(s.momentum, 0.999), **common)
        )
        # Small gradients vanish in float16, so the loss is scaled up and the gradients back down.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "float16")

    def step(self, inputs: Tensor, labels: Tensor, step: int) -> float | None:
        """Learn from one batch. Return its loss, or None if it had to be skipped.

        At heart this is `loss.backward()` and `optimizer.step()`. The rest is micro-batches,
        float16's loss scale, and a guard against NaN.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * learning_rate(step, self.warmup, self.total)

        # A batch's gradient is the sum of its images', so it can be gathered a piece at a time.
        total = torch.zeros((), device=self.device)
        pieces = zip(inputs.split(self.micro_batch), labels.split(self.micro_batch), strict=True)
        for x, y in pieces:
            x, y = x.to(self.device, non_blocking=True), y.to(self.device, non_blocking=True)
            with evaluate._autocast(self.device, self.precision):
                logits = self.forward(x)
            loss = F.cross_entropy(logits.float(), y, reduction="sum") / len(labels)
            self.scaler.scale(loss).backward()
            total += loss.detach()

        # One NaN would spread to every weight. Two numbers tell, at one wait for the GPU.
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        mean_loss, norm = torch.stack([total, torch.nn.utils.get_total_norm(gradients)]).tolist()
        good = math.isfinite(mean_loss + norm)
        if good:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

        self.skips = 0 if good else self.skips + 1
        if self.skips >= min(_MAX_SKIPS, self.total):
            raise FloatingPointError(
                f"{self.skips} batches in a row had a loss or gradient that "
                "is not finite. Try a lower --lr, or --precision float32."
            )
        return mean_loss if good else None

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # Empty unless the run was in float16.
            self.scaler.load_state_dict(state["scaler"])


# ---- The model and the data ----


def _new_model(s: Settings, num_classes: int) -> SVDViT:
    torch.manual_seed(s.seed)
    config = s.model_config(num_classes)
    return SVDViT(config) if s.weights == "none" else load_pretrained(config, s.weights)


@dataclass
class _Task:
    """Which images a run learns from, and which it is scored on."""

    train: data.Split  # the data set's whole training split, so that all runs share its cache
    test: data.Split | None  # the official test split, if that is what is scored
    learn: list[int]  # indices into `train`
    held_out: dict[str, list[int]]  # "test" and "val": indices into `train`
    part: str  # which of the two is scored

    @property
    def scored(self) -> data.Split:
        return self.test or self.train.subset(self.held_out[self.part])

    def score(self, logits: Tensor) -> dict[str, Any]:
        return {"split": self.part, **evaluate.score(logits, self.scored.labels)}

    def fingerprint(self) -> str:
        listing = [(part.names, part.labels, part.classes) for part in (self.train, self.scored)]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


def _load_task(s: Settings) -> _Task:
    whole, test = data.load(s.dataset, s.data_dir)
    if len(whole.classes) < 2 or s.num_classes not in (0, len(whole.classes)):
        raise ValueError(
            f"expected {s.num_classes or 'at least 2'} classes, but {s.dataset} has "
            f"{len(whole.classes)}: {', '.join(whole.classes[:5])}, ..."
        )
    learn = list(range(len(whole)))
    held_out: dict[str, list[int]] = {"test": [], "val": []}
    for part, share in ("test", 0 if test else s.test_fraction), ("val", s.val_fraction):
        if share:
            keep, held = data.hold_out([whole.labels[i] for i in learn], share, s.split_seed)
            learn, held_out[part] = [learn[i] for i in keep], [learn[i] for i in held]
    # A run with validation images never looks at the test images, so tuning can't lean on them.
    task = _Task(
        whole,
        None if s.val_fraction else test,
        learn,
        held_out,
        "val" if s.val_fraction else "test",
    )
    print(
        f"{s.dataset}: {len(whole.classes)} classes, {len(learn):,} training and "
        f"{len(task.scored):,} {task.part} images",
        file=sys.stderr,
    )
    return task


def _inputs(
    s: Settings, task: _Task, model: SVDViT, precision: str
) -> tuple[data.Loader, data.Loader, Callable[[Tensor], Tensor]]:
    """The two loaders, and the part of the model that turns what they hold into logits."""
    device = model.pos_embed.device
    workers, pin = evaluate._pick_workers(s.workers, device), device.type == "cuda"
    batch_size = 4 if device.type == "cpu" else s.micro_batch  # for the frozen blocks
    cached = s.freeze > 0 and s.cache and not s.augment
    print(f"{s.variant} on {device} in {precision}", file=sys.stderr)

    def dataset(split: data.Split) -> Any:
        photos = data.Photos(split, s.image_size, s.crop, s.augment)
        if not cached:
            return photos
        return frozen_tokens(
            model, photos, s.freeze, precision, Path(s.cache_dir).expanduser(), batch_size, workers
        )

    train_set = dataset(task.train)
    scored = (
        (dataset(task.test), range(len(task.test)))
        if task.test
        else (train_set, task.held_out[task.part])
    )
    forward: Any = partial(model.finish, start=s.freeze) if cached else model
    return (
        data.Loader(train_set, task.learn, s.batch_size, workers, pin),
        data.Loader(scored[0], scored[1], s.micro_batch, workers, pin),
        torch.compile(forward) if s.compile else forward,
    )


# ---- The run's folder ----

# These say where and how fast a run goes, not what its recipe is, so they may change on resuming.
_PORTABLE = (
    "data_dir",
    "cache",
    "cache_dir",
    "micro_batch",
    "device",
    "workers",
    "compile",
    "out",
    "save_every",
    "resume",
)


def _record(s: Settings) -> dict[str, Any]:
    """The settings as they are saved, with paths that work from any folder."""
    record = {name: value for name, value in asdict(s).items() if name not in ("out", "resume")}
    for name in ("dataset", "data_dir", "weights", "cache_dir"):
        keywords = {"dataset": (*data._OFFICIAL, "shapes"), "weights": ("in21k", "none")}
        if record[name] not in keywords.get(name, ()):
            record[name] = os.path.abspath(os.path.expanduser(record[name]))
    return record


def _changes(before: dict[str, Any], s: Settings) -> str:
    """How `s` would compute something other than a saved run did; empty if it wouldn't."""
    now, before = _record(s), asdict(Settings()) | before
    return ", ".join(
        f"{name} was {before[name]} and is now {value}"
        for name, value in now.items()
        if name not in _PORTABLE
        and value != before[name]
        and not all(os.path.isabs(str(path)) for path in (value, before[name]))
    )


def _claim_folder(s: Settings) -> Path:
    """`--out`, or else the next free number under runs/; when resuming, the last one taken."""
    if s.out is not None:
        out = Path(s.out).expanduser()
        out.mkdir(parents=True, exist_ok=True)
        return out
    layer = f"-{s.layer}" if s.has_module else ""
    stem = f"{Path(s.dataset).resolve().name}-{s.variant}{layer}-run"
    endings = (path.name.removeprefix(stem) for path in Path("runs").glob(glob.escape(stem) + "*"))
    number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
    if s.resume and number:
        return Path("runs", f"{stem}{number}")
    while True:
        number += 1
        with suppress(FileExistsError):  # Another run may be starting at this very moment.
            (out := Path("runs", f"{stem}{number}")).mkdir(parents=True)
            return out


def _open_run(s: Settings, task: _Task) -> tuple[Path, SVDViT, dict[str, Any]]:
    """The run's folder, its model and, when resuming, all else in its checkpoint."""
    out, saved = _claim_folder(s), dict[str, Any]()
    if (out / "ckpt.pt").exists():
        if not s.resume:
            raise FileExistsError(f"{out} holds a run. Add --resume, or choose another --out.")
        model, saved = load_checkpoint(out / "ckpt.pt")
        if changes := _changes(saved["settings"], s):
            raise ValueError(f"can't resume {out}: {changes}. Undo that, or choose another --out.")
        if saved["fingerprint"] != task.fingerprint():
            raise ValueError(
                f"the images in {s.dataset} are not those that {out} began with. "
                "Restore them, or start a new run."
            )
    elif (out / "predictions.csv").exists():
        raise FileExistsError(f"{out} holds a finished run's results. Choose another --out.")
    else:
        model = _new_model(s, len(task.train.classes))
    with _atomic(out / "config.yaml") as file:
        yaml.safe_dump(_record(s), file, sort_keys=False, encoding="utf-8", allow_unicode=True)
    return out, model, saved


@contextmanager
def _explain_stops(out: Path) -> Iterator[None]:
    """If the run stops early, say how to go on, or what is left."""
    try:
        yield
    except KeyboardInterrupt:
        flags = settings._flags({"config": out / "config.yaml", "out": out, "resume": True})
        raise KeyboardInterrupt(settings._command("train.py", *flags)) from None
    except FloatingPointError as error:
        if not (out / "ckpt.pt").exists():
            raise
        raise FloatingPointError(f"{error} {out / 'ckpt.pt'} holds the last good epoch.") from None


@contextmanager
def _atomic(path: Path, shared: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path` and then rename, so that a kill or a full disk leaves the old file.
    A path that is `shared` between processes gets a draft for each."""
    draft = path.with_name(f"{path.name}.{uuid4().hex}.part" if shared else f"{path.name}.part")
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError.
        raise OSError(
            f"can't write {path} ({error.__context__ or error}). Fix that, then add --resume."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _save(out: Path, s: Settings, task: _Task, learner: _Learner, history: list[Any]) -> None:
    checkpoint = {
        "format": "svdvit",
        "version": CHECKPOINT_VERSION,
        "config": asdict(learner.model.config),
        "model": learner.model.state_dict(),
        "classes": task.train.classes,
        "precision": learner.precision,
        "settings": _record(s),
        "history": history,
        "fingerprint": task.fingerprint(),
        "held_out": {part: task.train.subset(held).names for part, held in task.held_out.items()},
    }
    if len(history) < s.epochs:  # Adam's state is twice the model's size; a finished run drops it.
        checkpoint["optimizer"] = learner.state_dict()
    with _atomic(out / "ckpt.pt") as file:
        torch.save(checkpoint, file)


def _write_metrics(out: Path, history: list[Any]) -> None:
    with _atomic(out / "metrics.jsonl") as file:
        file.write("".join(json.dumps(record) + "\n" for record in history).encode())


def _write_results(out: Path, history: list[Any], split: data.Split, logits: Tensor) -> None:
    """predictions.csv is written last, so it marks a finished run."""
    _write_metrics(out, history)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["image", "label", "prediction", "probability", "correct"])
    for name, label, row in zip(split.names, split.labels, logits, strict=True):
        best = int(row.argmax())
        words = [_cell(word) for word in (name, split.classes[label], split.classes[best])]
        writer.writerow([*words, f"{row.softmax(0)[best]:.4f}", int(best == label)])
    with _atomic(out / "predictions.csv") as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _epoch_record(epoch: int, losses: list[float | None], scores: dict[str, Any]) -> dict[str, Any]:
    good = [loss for loss in losses if loss is not None]
    return {
        "epoch": epoch + 1,
        "loss": sum(good) / len(good) if good else None,
        "skipped": len(losses) - len(good),
        **scores,
    }


def _report(record: dict[str, Any], epochs: int, seconds: float) -> None:
    loss = "none" if record["loss"] is None else f"{record['loss']:.4f}"
    skipped = f", {record['skipped']} batches skipped as not finite" if record["skipped"] else ""
    left = tqdm.format_interval(seconds * (epochs - record["epoch"]))
    tqdm.write(
        f"epoch {record['epoch']}/{epochs}: loss {loss}, {record['split']} top-1 "
        f"{record['top1']:.2f}%{skipped} ({seconds:.0f} s, {left} left)",
        file=sys.stderr,
    )


def main(argv: list[str] | None = None) -> None:
    try:
        scores = train(settings.parse(argv))
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError:
        sys.exit(
            "error: the GPU ran out of memory. Lower --micro-batch, which leaves the batch "
            "size as it is, and add --resume."
        )
    except KeyboardInterrupt as stop:
        how = str(stop) or "the same command again"
        print(f"\nStopped. To go on from the last whole epoch, run:\n{how}", file=sys.stderr)
        sys.exit(130)
    checkpoint = os.path.join(scores["out"], "ckpt.pt")
    if checkpoint.startswith("-"):  # It would be read as a flag.
        checkpoint = os.path.join(".", checkpoint)
    split = ["--split", "val"] if scores["split"] == "val" else []
    print(evaluate._describe(scores))
    print(f"To evaluate it again:\n{settings._command('evaluate.py', checkpoint, *split)}")


if __name__ == "__main__":
    main()
