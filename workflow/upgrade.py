"""A checkpoint of any release -> one in today's format. Nothing on disk changes.

`svdvit.restore` does the same for the weights. No other code knows that formats have differed.
"""

import os
from contextlib import suppress

import data
from support import datasets, weight_files
from support.console import note
from support.errors import InputError
from support.files import user_path
from svdvit import Checkpoint
from workflow import defaults, runs, splits
from workflow.defaults import PAPER, SUITED
from workflow.settings import PORTABLE


def upgrade(old: Checkpoint, dataset: str | None = None, data_dir: str | None = None) -> Checkpoint:
    """`dataset` and `data_dir` say where the user's photos are now, if they have named that."""
    absent: Checkpoint = {"origin": {}, "temperature": 1.0, "signatures": {}}
    new = absent | old
    # A setting that a release lacked has the default that leaves its runs as they were.
    settings = new["settings"] = runs.relocated(PAPER | old["settings"])
    origin = new["origin"] = dict(new["origin"])

    if "chosen" not in old:  # Before version 4, we go by which values are the variant's usual.
        variant, depth = settings["variant"], settings["depth"]
        layer = defaults.usual_layer(variant, depth)
        usual = defaults.for_variant(variant, layer, settings["freeze"], depth)
        new["chosen"] = [name for name in usual if settings[name] == usual[name]]
    if old["version"] < 5:  # Nor did the user name a value that was left at the paper's.
        unnamed = SUITED - origin.get("command", {}).keys()
        new["chosen"] = sorted({*new["chosen"], *(n for n in unnamed if settings[n] == PAPER[n])})
    if "command" not in origin:  # Before version 4. Naming every setting begins the same run.
        origin["command"] = {n: value for n, value in settings.items() if n not in PORTABLE}
    if "weights" not in origin:  # Before version 3, so the file's present hash must serve.
        origin["weights"] = weight_files.digest(settings["weights"])
    if settings["warmup_epochs"] >= settings["epochs"]:  # Before version 4, that meant a tenth.
        settings["warmup_epochs"] = settings["epochs"] / 10
    if not old.get("hashes"):  # version 1
        new |= hashes_from_the_photos(new, dataset, data_dir or settings["data_dir"])
    return new


def hashes_from_the_photos(old: Checkpoint, dataset: str | None, data_dir: str) -> Checkpoint:
    """The run's own folder can tell what it learned, if that hasn't changed. Otherwise we know only
    the names that it held out, so in a folder that has those it may have learned all others."""
    own, held = old["settings"]["dataset"], old["held_out"]
    found: Checkpoint = {"hashes": {}, "learned": []}
    if own not in datasets.NAMES or dataset in (None, own):  # We download no data set for this.
        with suppress(InputError, OSError):
            record = splits.divide(*data.load(own, data_dir), held, set()).record
            if record["fingerprint"] == old["fingerprint"]:
                return {"hashes": record["hashes"], "learned": record["learned"]}
    note("this checkpoint knows its images by name alone, so copies of them go unnoticed.")
    with suppress(InputError, OSError):
        whole, test = data.load(dataset or own, data_dir)
        same_place = os.path.abspath(user_path(dataset or own)) == own
        record = splits.divide(whole, test, held, set()).record
        known = {*held["test"], *held["val"]} & {*whole.names}
        if same_place or known or record["fingerprint"] == old["fingerprint"]:
            found = {"hashes": record["hashes"], "learned": record["learned"]}
    return found
