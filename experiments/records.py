"""A finished run -> its record: what it is called, and which images it got right."""

import hashlib
import json
from collections import Counter
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from support.errors import InputError
from support.flags import Values, quoted
from support.scores import groups_of
from support.tables import read_csv
from svdvit import IDRSVD, POOLINGS, READOUTS, SELECTIONS, SSVA, Config, sketch_sizes
from weights_convert import SHAPE
from workflow import runs
from workflow.defaults import PAPER
from workflow.settings import PORTABLE

Record = dict[str, Any]  # a line of a report's .jsonl file
ALWAYS = ("dataset", "variant", "layer")  # the settings that every run is known by
# An option is a field of `Config` that belongs to the method, or one that a user has added.
NOT_OPTIONS = {"variant", "image_size", "num_classes", *SHAPE}
OPTIONS = {field.name for field in fields(Config)} - NOT_OPTIONS
# What a record means by a setting that it leaves out. This must not change when a default does.
UNSTATED = PAPER | {"signs": "sum"}


def ignored(variant: str) -> set[str]:
    """The options that only other variants declare. A class that declares none may read any."""
    makers = POOLINGS | READOUTS | SELECTIONS | {"ssva": SSVA, "idrsvd": IDRSVD}
    declared = {name: vars(maker).get("options") for name, maker in makers.items()}
    declared |= {"cls": set(), "cls8": set(), "auto": declared["whitened"]}
    own = [declared.get(name) for name in {variant, *{"ssva", "idrsvd"} & {*variant.split("+")}}]
    others = set().union(*filter(None, declared.values()))
    unused = set() if None in own else others.difference(*filter(None, own))
    return unused if variant in POOLINGS or variant in SELECTIONS else unused | {"layer"}


def label(settings: Values) -> str:
    """Such as "spc" or "spc rank=4". The layer is left out, since reports show it by itself."""
    settings = UNSTATED | settings
    names = settings.keys() & OPTIONS - ignored(settings["variant"]) - {"layer"}
    if settings["freeze"] >= settings["depth"]:
        names -= {"stop_gradient"}  # With every block frozen, that is the default.
    usual = PAPER | sketch_sizes(settings | {"sketch_size": 0, "idrsvd_dim": 0})
    changed = {name: settings[name] for name in sorted(names) if settings[name] != usual[name]}
    words = [name if value is True else f"{name}={value}" for name, value in changed.items()]
    return " ".join([settings["variant"], *words])


def identity(settings: Values) -> Values:
    """What decides a run's result, apart from the seed and whatever may go unstated."""
    skip = {"seed", *PORTABLE, *ignored(settings["variant"])}
    differing = [name for name in sorted(settings) if settings[name] != UNSTATED.get(name)]
    return {name: settings[name] for name in (*ALWAYS, *differing) if name not in skip}


def stored_settings(folder: Path) -> Values:
    if not (settings := runs.settings_in(folder)):
        raise InputError(f"{folder} holds no config.yaml that train.py wrote.")
    return PAPER | settings


def results(folder: Path, other_photos: Path | None = None) -> Record:
    """All that a report needs from a finished run, small enough to keep in git. `other_photos` is
    a CSV file from evaluate.py, whose answers then stand in for the run's own."""
    history = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rows = read_csv(other_photos or folder / "predictions.csv", ("image", "label", "correct"))
    rows.sort(key=lambda row: row["image"])  # A spreadsheet may have changed their order.
    groups = groups_of([row["image"] for row in rows], [row["label"] for row in rows])
    last, marks = history[-1], Counter(row["correct"] for row in rows)
    hits = round(last["top1"] * last["count"] / 100)
    agrees = marks == Counter({"1": hits, "0": last["count"] - hits})
    if not other_photos and (not agrees or ("groups" in last and not groups)):
        raise InputError(
            f"{folder / 'predictions.csv'} has been edited: it no longer agrees with the run's "
            f"score. To write it again, give train.py --out {quoted(folder)} --resume, or give "
            "its grid --redo with its variant."
        )
    images = json.dumps([(row["image"], row["label"]) for row in rows])
    record = {
        "variant": stored_settings(folder)["variant"],  # what `auto` turned out to be
        "code": runs.origin_in(folder).get("code", "")[:8],
        "split": "test" if other_photos else last["split"],
        "loss": last["loss"],
        "skipped": sum(epoch["skipped"] for epoch in history),
        "curve": [round(epoch["top1"], 2) if "top1" in epoch else None for epoch in history],
        "images": hashlib.sha256(images.encode()).hexdigest()[:8],
        "correct": "".join(row["correct"] for row in rows),
    }
    if any("/" in group for group in groups):  # a name, and how many images in a row have it
        record["groups"] = [(name, len(list(same))) for name, same in groupby(groups)]
    return record


def right(run: Record) -> np.ndarray:
    """100 for each image that a run got right, and 0 for the others."""
    return np.array([100.0 * int(digit) for digit in run["correct"]])
