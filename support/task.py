"""Which images a run learns from, and which it is scored on."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import data
from settings import Settings
from support import datasets, layouts, run_folder
from support.console import note, say
from support.survey import differences, survey


@dataclass
class Task:
    train: data.Split  # the data set's whole training split, so that all runs share its cache
    test: data.Split | None  # the data set's test split, if that is what is scored
    held_out: dict[str, list[int]]  # "test" and "val": indices into `train`
    part: str  # which of the two is scored
    hashes: dict[str, str]  # of every image in `train` and `test`, by name

    @property
    def learn(self) -> list[int]:
        held = {i for indices in self.held_out.values() for i in indices}
        return [i for i in range(len(self.train)) if i not in held]

    @property
    def scored(self) -> data.Split:
        return self.test or self.train.subset(self.held_out[self.part])

    def fingerprint(self) -> str:
        listing = [(part.names, part.labels, part.classes) for part in (self.train, self.scored)]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def restore(self, saved: dict[str, Any], out: Path) -> None:
        """Take a checkpoint's split, after making sure that these are its photos."""
        changed = differences(saved["hashes"] or self.hashes, self.hashes)
        held = {part: set(names) for part, names in saved["held_out"].items()}
        for part, names in held.items():
            self.held_out[part] = [i for i, name in enumerate(self.train.names) if name in names]
        if changed or saved["fingerprint"] != self.fingerprint():
            raise ValueError(
                f"the images are not those that {out} began with "
                f"({changed or 'their names or labels differ'}). Restore them, or start a new run."
            )


def load_task(s: Settings) -> Task:
    whole, test = data.load(s.dataset, s.data_dir)
    if len(whole.classes) < 2 or s.num_classes not in (0, len(whole.classes)):
        raise ValueError(
            f"expected {s.num_classes or 'at least 2'} classes, but {s.dataset} has "
            f"{len(whole.classes)}: {some(whole.classes)}. Each class needs a folder directly "
            "in --dataset, or in its train/." + layouts.csv_advice(Path(s.dataset).expanduser())
        )
    shares = {"test": 0 if test else s.test_fraction, "val": s.val_fraction}
    if s.val_fraction:  # Such a run never looks at the test images, so tuning can't lean on them.
        test = None
    hashes = survey(
        *filter(None, (whole, test)),
        decode=s.dataset not in datasets.NAMES and not run_folder.begun(vars(s)),
        memo=Path(s.cache_dir, "readable.txt").expanduser() if s.cache else None,
    )

    # The first of each photo's copies stands for them all, so they stay on one side of a split.
    first: dict[str, int] = {}
    leaders = [first.setdefault(hashes[name], i) for i, name in enumerate(whole.names)]
    left, held_out = list(first.values()), {part: list[int]() for part in shares}
    for part, share in shares.items():
        if share:
            keep, held = data.hold_out([whole.labels[i] for i in left], share, s.split_seed)
            left, chosen = [left[i] for i in keep], {left[i] for i in held}
            held_out[part] = [i for i, leader in enumerate(leaders) if leader in chosen]
    return Task(whole, test, held_out, "val" if s.val_fraction else "test", hashes)


def announce(task: Task, s: Settings, learned: list[str]) -> None:
    classes, scored = task.train.classes, task.scored
    say(f"{s.dataset}: {len(classes):,} classes ({some(classes)})")
    if task.test:
        why = test_split(s.dataset, scored)
    elif s.val_fraction:
        why = "held out of each class by --val-fraction, in place of any test images"
    else:
        why = "held out of each class, since the folder has no labelled test split"
    say(f"Training on {len(task.learn):,} images, and scoring {len(scored):,}: {why}")
    note_leaks(scored, task.hashes, learned)


def test_split(dataset: str, split: data.Split) -> str:
    if dataset in datasets.NAMES:
        return f"the test split of {dataset}"
    return f"those in {os.path.join(dataset, split.names[0].partition('/')[0])}"


def note_leaks(scored: data.Split, hashes: dict[str, str], learned: list[str]) -> None:
    seen = set(learned)
    if leaks := [name for name in scored.names if hashes[name] in seen]:
        note(
            f"{len(leaks):,} of the {len(scored):,} scored images, such as {leaks[0]}, are copies "
            "of images that the model learns from, so its score is too high."
        )


def some(names: list[str]) -> str:
    return ", ".join([*names[:5], "..."] if len(names) > 5 else names)
