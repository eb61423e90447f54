"""A run's folder: its name, its lock, its records, and what may change when it resumes."""

import glob
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml
from tqdm import tqdm

from support import answers, console, datasets, survey, weight_files
from support.files import atomic, locked, user_path
from support.weight_configs import BASE
from svdvit import CHECKPOINT_VERSION, POOLINGS, SVDViT, load_checkpoint

if TYPE_CHECKING:
    from data import Split, Task
    from settings import Settings

# These say where and how fast a run goes, not what it learns, so they may change on resuming.
PORTABLE = {"data_dir", "cache", "cache_dir", "micro_batch", "device", "workers", "compile"}
PORTABLE |= {"out", "save_every", "eval_every", "resume"}
NOT_PATHS = {"dataset": datasets.NAMES, "weights": ("none", *weight_files.NAMED)}
RESUME = "Fix that, then add --resume."


def numbered(s: dict[str, Any]) -> tuple[str, int]:
    """The name of such runs under runs/, less its number, and the last number taken."""
    layer = f"-{s['layer']}" if s["variant"] in POOLINGS else ""
    stem = f"{Path(s['dataset']).resolve().name}-{s['variant']}{layer}-run"
    endings = (path.name.removeprefix(stem) for path in Path("runs").glob(glob.escape(stem) + "*"))
    return stem, max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def begun(s: dict[str, Any]) -> Path | None:
    """The folder of the run that these settings would resume, if there is one."""
    out = Path(s["out"]).expanduser() if s["out"] else Path("runs", "{}{}".format(*numbered(s)))
    whole = (out / "ckpt.pt").exists() and (out / "config.yaml").exists()
    return out if s["resume"] and whole else None


def claim(s: dict[str, Any]) -> Path:
    """`--out`, or else the next free number under runs/; when resuming, the last one taken."""
    if s["out"] is not None:
        out = Path(s["out"]).expanduser()
        out.mkdir(parents=True, exist_ok=True)
        return out
    stem, number = numbered(s)
    if s["resume"] and number:
        return Path("runs", f"{stem}{number}")
    while True:
        number += 1
        with suppress(FileExistsError):  # Another run may be starting at this very moment.
            (out := Path("runs", f"{stem}{number}")).mkdir(parents=True)
            return out


def record(s: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are saved, with paths that work from any folder."""
    saved = {name: value for name, value in s.items() if name not in ("out", "resume")}
    for name in ("dataset", "data_dir", "weights", "cache_dir"):
        if saved[name] not in NOT_PATHS.get(name, ()):
            saved[name] = os.path.abspath(os.path.expanduser(saved[name]))
    return saved


def origin(weights: str) -> dict[str, str | None]:
    """Hashes of what makes a run, apart from its settings and photos."""
    scripts = ("rsvd", "svdvit", "weights_convert", "data", "cache", "train")
    paths = [path for name in scripts for path in Path(__file__).parents[1].glob(f"{name}.py")]
    code = "".join(path.read_text("utf-8") for path in paths)
    is_file = weights not in NOT_PATHS["weights"] and user_path(weights).is_file()
    return {
        "code": hashlib.sha256(code.encode()).hexdigest()[:32],
        "weights": survey.hash_of(user_path(weights)) if is_file else None,
    }


def refuse_changes(out: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Stop if these settings would compute something other than the earlier ones did."""
    if changed := [n for n in before.keys() & now.keys() - PORTABLE if now[n] != before[n]]:
        changes = ", ".join(f"{n} was {before[n]} and is now {now[n]}" for n in sorted(changed))
        raise ValueError(
            f"can't resume {out}: {changes}. Its own settings are in {out / 'config.yaml'}: give "
            "that as --config, or use another --out."
        )


@contextmanager
def open_run(s: "Settings") -> Iterator["Run"]:
    """A new run, or one to resume. Its folder is ours until the `with` block ends."""
    out = claim(vars(s))
    with locked(out):
        try:
            yield Run(s, out)
        except KeyboardInterrupt:
            if not (out / "config.yaml").exists():
                raise
            flags = console.flags({"config": out / "config.yaml", "out": out, "resume": True})
            again = console.command("train", *flags)
            raise KeyboardInterrupt(f"To go on from the last whole epoch, run:\n{again}") from None
        except FloatingPointError as error:
            if (out / "ckpt.pt").exists():
                error.args = (f"{error} {out / 'ckpt.pt'} holds the last good epoch.",)
            raise


class Run:
    def __init__(self, s: "Settings", out: Path) -> None:
        self.s, self.out = s, out
        self.saved: dict[str, Any] = {}
        if (out / "ckpt.pt").exists():
            if not s.resume:
                raise FileExistsError(f"{out} holds a run. Add --resume, or choose another --out.")
            self.saved_model, self.saved = load_checkpoint(out / "ckpt.pt")
        elif (out / "predictions.csv").exists():
            raise FileExistsError(f"{out} holds a finished run's results. Choose another --out.")
        self.history: list[dict[str, Any]] = self.saved.get("history", [])

    def begin(self, model: SVDViT, task: "Task", precision: str) -> None:
        """Check a resumed run, say what is learned and scored, and write the first records."""
        s, train, scored = self.s, task.train, task.scored
        if s.weights != "none":  # From Python, the weights decide what was left at its default.
            unset = [name for name, value in BASE.items() if getattr(s, name) == value]
            s = replace(s, **{name: getattr(model.config, name) for name in unset})
        learned = self.saved.get("learned", [])
        if not self.saved and (earlier := weight_files.earlier_run(s.weights)):
            learned = survey.with_hashes(earlier)["learned"]
        listings = [(split.names, split.labels, split.classes) for split in (train, scored)]
        self.facts: dict[str, Any] = {  # all of a checkpoint that training doesn't change
            "format": "svdvit",
            "version": CHECKPOINT_VERSION,
            "config": asdict(model.config),
            "classes": train.classes,
            "precision": precision,
            "settings": record(vars(s)),
            "origin": self.saved.get("origin", {}) if self.saved else origin(s.weights),
            "fingerprint": survey.fingerprint(*listings),
            "held_out": task.held_out,
            "hashes": task.hashes,
            "learned": sorted({*learned, *(task.hashes[train.names[i]] for i in task.learn)}),
        }
        if self.saved:
            self.check_resuming()

        why = "held out of each class, since the folder has no labelled test split"
        if task.test:
            why = survey.own_test_split(s.dataset, scored)
        elif s.val_fraction:
            why = "held out of each class by --val-fraction, in place of any test images"
        console.say(f"{s.dataset}: {len(train.classes):,} classes ({console.some(train.classes)})")
        console.say(f"Training on {len(task.learn):,} images, and scoring {len(scored):,}: {why}")
        survey.note_leaks(scored, task.hashes, self.facts["learned"])

        for draft in self.out.glob("ckpt.pt*.part"):  # A killed run may have left one.
            draft.unlink()
        settings = yaml.safe_dump(self.facts["settings"], sort_keys=False, allow_unicode=True)
        self.write("config.yaml", settings)
        self.write("photos.json", json.dumps(task.hashes, indent=0))
        self.write("origin.json", json.dumps(self.facts["origin"]))

    def check_resuming(self) -> None:
        """Photos and weights may have moved, as long as they are the same."""
        saved, now = self.saved, self.facts["settings"]
        before = {name: saved["settings"].get(name, getattr(type(self.s), name)) for name in now}
        moved = {n for n in NOT_PATHS if os.path.isabs(before[n]) and os.path.isabs(now[n])}
        if "weights" in moved and before["weights"] != now["weights"]:
            old = self.facts["origin"].get("weights") or origin(before["weights"])["weights"]
            new = origin(now["weights"])["weights"]
            if not (old and new):  # There is nothing to compare, so the record keeps its file.
                console.note(f"this run began from {before['weights']}, and goes on as it was.")
                now["weights"] = before["weights"]
            elif old != new:
                moved.remove("weights")
        refuse_changes(self.out, {n: before[n] for n in before.keys() - moved}, now)
        changed = survey.differences(saved["hashes"] or self.facts["hashes"], self.facts["hashes"])
        if changed or saved["fingerprint"] != self.facts["fingerprint"]:
            raise ValueError(
                f"the images are not those that {self.out} began with "
                f"({changed or 'their names or labels differ'}). Restore them, or start a new run."
            )

    def remaining_epochs(self) -> Iterator[int]:
        for epoch in range(len(self.history), self.s.epochs):
            self.began = time.monotonic()
            yield epoch

    def add_epoch(self, losses: list[float | None], scores: dict[str, Any]) -> None:
        """A loss of None is a skipped batch; `scores` may be empty."""
        good = [loss for loss in losses if loss is not None]
        epoch, skipped = len(self.history) + 1, len(losses) - len(good)
        loss = sum(good) / len(good) if good else None
        self.history.append({"epoch": epoch, "loss": loss, "skipped": skipped, **scores})

    def save(self, **states: dict[str, Any]) -> None:
        with atomic(self.out / "ckpt.pt", RESUME) as file:
            torch.save({**self.facts, "history": self.history, **states}, file)

    def report_epoch(self) -> None:
        self.write_metrics()
        last, epochs, seconds = self.history[-1], self.s.epochs, time.monotonic() - self.began
        parts = ["loss none" if last["loss"] is None else f"loss {last['loss']:.4f}"]
        if "top1" in last:
            parts.append(f"{last['split']} top-1 {last['top1']:.2f}%")
        if last["skipped"]:
            parts.append(f"{last['skipped']} batches skipped as not finite")
        times = f"{seconds:.0f} s, {tqdm.format_interval(seconds * (epochs - last['epoch']))} left"
        console.say(f"epoch {last['epoch']}/{epochs}: {', '.join(parts)} ({times})")

    def finish(self, logits: torch.Tensor, scored: "Split") -> None:
        """predictions.csv is written last, so it marks a finished run."""
        self.write_metrics()
        answers.write_predictions(self.out / "predictions.csv", logits, scored)
        console.say(answers.mistakes(logits, scored))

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
