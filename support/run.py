"""All that surrounds the training loop: its model, its batches and its files."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor
from tqdm import tqdm

import data
from cache import frozen_tokens
from settings import Settings
from support import answers, console, hardware, run_folder, warm_start, weight_files
from support.advice import advise
from support.files import atomic, locked
from support.scored_images import with_hashes
from support.task import Task, announce, load_task
from svdvit import CHECKPOINT_VERSION, SVDViT, load_checkpoint
from weights_convert import load_pretrained

RESUME = "Fix that, then add --resume."


@contextmanager
def open_run(s: Settings) -> Iterator["Run"]:
    """A new run, or one to resume. Its folder is ours until the `with` block ends."""
    device = hardware.pick_device(s.device)
    precision = hardware.native_precision(device) if s.precision == "auto" else s.precision
    console.say(f"{s.variant} on {device} in {precision}")
    advise(s, device)
    if s.weights not in ("none", *weight_files.NAMED) and not run_folder.begun(vars(s)):
        weight_files.locate(s.weights)  # A missing file should stop us before any download.
    task = load_task(s)
    out = run_folder.claim(vars(s))
    with locked(out):
        run = Run(s, task, out, device, precision)
        try:
            run.prepare_batches()
            yield run
        except KeyboardInterrupt:
            flags = console.flags({"config": out / "config.yaml", "out": out, "resume": True})
            again = console.command("train", *flags)
            console.say(f"\nStopped. To go on from the last whole epoch, run:\n{again}")
            raise console.Explained from None
        except FloatingPointError as error:
            if (out / "ckpt.pt").exists():
                error.args = (f"{error} {out / 'ckpt.pt'} holds the last good epoch.",)
            raise


def new_model(s: Settings, classes: list[str]) -> SVDViT:
    torch.manual_seed(s.seed)
    config = s.model_config(len(classes))
    return SVDViT(config) if s.weights == "none" else load_pretrained(config, s.weights, classes)


class Run:
    def __init__(
        self, s: Settings, task: Task, out: Path, device: torch.device, precision: str
    ) -> None:
        self.task, self.out, self.device, self.precision = task, out, device, precision
        saved: dict[str, Any] = {}
        if (out / "ckpt.pt").exists():
            if not s.resume:
                raise FileExistsError(f"{out} holds a run. Add --resume, or choose another --out.")
            model, saved = load_checkpoint(out / "ckpt.pt")
        elif (out / "predictions.csv").exists():
            raise FileExistsError(f"{out} holds a finished run's results. Choose another --out.")
        else:
            model = new_model(s, task.train.classes)
        unset = [name for name, value in weight_files.BASE.items() if getattr(s, name) == value]
        self.s = replace(s, **{name: getattr(model.config, name) for name in unset})
        self.record = run_folder.record(vars(self.s))
        if saved:
            if changes := run_folder.changes(vars(Settings()) | saved["settings"], self.record):
                raise ValueError(f"can't resume {out}: {changes}. Undo that, or use another --out.")
            task.restore(saved, out)

        self.model = model.to(device)
        self.history: list[dict[str, Any]] = saved.get("history", [])
        self.optimizer_state: dict[str, Any] | None = saved.get("optimizer")
        before = saved.get("learned", [])
        if not saved and (earlier := warm_start.earlier_run(s.weights)):
            before = with_hashes(earlier)["learned"]
        self.learned = sorted({*before, *(task.hashes[task.train.names[i]] for i in task.learn)})
        announce(task, self.s, self.learned)

        for draft in out.glob("ckpt.pt*.part"):  # A killed run may have left one.
            draft.unlink()
        self.write("config.yaml", yaml.safe_dump(self.record, sort_keys=False, allow_unicode=True))
        self.write("photos.json", json.dumps(task.hashes, indent=0))

    def prepare_batches(self) -> None:
        """The two loaders, and the part of the model that turns what they hold into logits."""
        s, task = self.s, self.task
        workers, pin = hardware.pick_workers(s.workers, self.device), self.device.type == "cuda"
        cached = s.freeze > 0 and s.cache and not s.augment

        def dataset(split: data.Split) -> Any:
            photos = data.Photos(split, s.image_size, s.crop, s.augment)
            if not cached:
                return photos
            folder = Path(s.cache_dir).expanduser()
            batch_size = 4 if self.device.type == "cpu" else s.micro_batch
            return frozen_tokens(
                self.model,
                photos,
                s.freeze,
                self.precision,
                folder,
                batch_size,
                workers,
                task.hashes,
            )

        whole = dataset(task.train)
        self.train_loader = data.Loader(whole, task.learn, s.batch_size, workers, pin)
        scored = dataset(task.test) if task.test else whole
        indices = range(len(task.test)) if task.test else task.held_out[task.part]
        self.scored_loader = data.Loader(scored, indices, s.micro_batch, workers, pin)
        self.forward: Callable[[Tensor], Tensor] = (
            partial(self.model.finish, start=s.freeze) if cached else self.model
        )
        self.began = time.monotonic()

    def end_epoch(
        self, losses: list[float | None], scores: dict[str, Any], optimizer: dict[str, Any]
    ) -> None:
        """Record, save and report. A loss of None is a skipped batch; `scores` may be empty."""
        good = [loss for loss in losses if loss is not None]
        epoch, skipped = len(self.history) + 1, len(losses) - len(good)
        loss = sum(good) / len(good) if good else None
        self.history.append({"epoch": epoch, "loss": loss, "skipped": skipped, **scores})
        if epoch % self.s.save_every == 0 or epoch == self.s.epochs:
            self.save(optimizer)
        self.write_metrics()

        parts = ["loss none" if loss is None else f"loss {loss:.4f}"]
        if scores:
            parts.append(f"{scores['split']} top-1 {scores['top1']:.2f}%")
        if skipped:
            parts.append(f"{skipped} batches skipped as not finite")
        seconds, self.began = time.monotonic() - self.began, time.monotonic()
        left = tqdm.format_interval(seconds * (self.s.epochs - epoch))
        console.say(
            f"epoch {epoch}/{self.s.epochs}: {', '.join(parts)} ({seconds:.0f} s, {left} left)"
        )

    def save(self, optimizer: dict[str, Any]) -> None:
        task = self.task
        checkpoint = {
            "format": "svdvit",
            "version": CHECKPOINT_VERSION,
            "config": asdict(self.model.config),
            "model": self.model.state_dict(),
            "classes": task.train.classes,
            "precision": self.precision,
            "settings": self.record,
            "history": self.history,
            "fingerprint": task.fingerprint(),
            "held_out": {k: task.train.subset(held).names for k, held in task.held_out.items()},
            "hashes": task.hashes,
            "learned": self.learned,
        }
        if len(self.history) < self.s.epochs:  # A finished run has no more use for it.
            checkpoint["optimizer"] = optimizer
        with atomic(self.out / "ckpt.pt", RESUME) as file:
            torch.save(checkpoint, file)

    def finish(self, logits: Tensor) -> None:
        """predictions.csv is written last, so it marks a finished run."""
        self.write_metrics()
        answers.write_predictions(self.out / "predictions.csv", logits, self.task.scored)

    def write_metrics(self) -> None:
        self.write("metrics.jsonl", "".join(json.dumps(record) + "\n" for record in self.history))

    def write(self, name: str, text: str) -> None:
        with atomic(self.out / name, RESUME) as file:
            file.write(text.encode())


def report(scores: dict[str, Any]) -> None:
    """The result of `train.train`, and the command that gives it again."""
    checkpoint = os.path.join(scores["out"], "ckpt.pt")
    if checkpoint.startswith("-"):  # It would be read as a flag.
        checkpoint = os.path.join(".", checkpoint)
    split = ["--split", "val"] if scores["split"] == "val" else []
    console.show(answers.describe(scores))
    console.show(f"To evaluate it again:\n{console.command('evaluate', checkpoint, *split)}")
