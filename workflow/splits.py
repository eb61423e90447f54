"""Which photos a run learns from, and which it scores.

Settings that are chosen by their test score overfit the test photos. So for tuning, `val_fraction`
holds validation photos out of the training split, and the run scores those instead.
"""

import hashlib
import json
from dataclasses import dataclass, field

import data
from data import Split
from support import datasets
from support.console import note, say, some
from support.errors import InputError
from svdvit import Checkpoint
from workflow.settings import Settings

# The names of the photos that a run sets aside, under "test", "val", "left_out" and "not_scored".
HeldOut = dict[str, list[str]]


@dataclass
class Division:
    learn: Split
    scored: Split
    record: Checkpoint  # the keys in which a checkpoint describes these photos
    originals: dict[str, str] = field(default_factory=dict)  # as in `data.hold_out`


def official(s: Settings, earlier: Checkpoint | None) -> Division:
    """A named data set's own split. `earlier` is the run that the weights come from, if any."""
    whole, test = load(s)
    learned = set(earlier["learned"] if earlier else [])
    val = hold_out(whole, s.val_fraction, s.split_seed, learned, {}) if s.val_fraction else []
    photos = divide(whole, test, {"test": [], "val": val, "left_out": []}, learned)
    photos.record["signatures"] = earlier["signatures"] if earlier else {}
    return photos


def as_before(s: Settings, saved: Checkpoint) -> Division:
    """The photos of a resumed run, which must be the very ones that it began with."""
    photos = divide(*load(s), saved["held_out"], set(saved["learned"]))
    changed = differences(saved["hashes"], photos.record["hashes"])
    if changed or saved["fingerprint"] != photos.record["fingerprint"]:
        raise InputError(
            f"the images are not those that the run began with "
            f"({changed or 'their names or labels differ'}). Restore them, or start a new run."
        )
    return photos


def load(s: Settings) -> tuple[Split, Split | None]:
    whole, test = data.load(s.dataset, s.data_dir, s.first_classes)
    if len(whole.classes) < 2 or s.num_classes not in (0, len(whole.classes)):
        raise InputError(datasets.wrong_classes(s.dataset, whole.classes, s.num_classes))
    return whole, test


def hold_out(
    split: Split, share: float, seed: int, learned: set[str], originals: dict[str, str]
) -> list[str]:
    """The names of the photos that `data.hold_out` chooses, of which there must be some."""
    if not (chosen := data.hold_out(split, share, seed, learned, originals)):
        cause = "each class holds only one photo, or only versions of one, and must keep it"
        cause = "the earlier run learned the others" if learned & {*split.hashes} else cause
        raise InputError(
            f"no photo is left to hold out, since {cause}. Add new photos. If photos that look the "
            "same are truly distinct, give --no-find-versions."
        )
    return [name for name, digest in split.by_name().items() if digest in chosen]


def divide(whole: Split, test: Split | None, held: HeldOut, learned: set[str]) -> Division:
    """Take the `held` photos out of the training split. `learned` has earlier runs' hashes."""
    aside = {name for names in held.values() for name in names}
    learn = whole.subset({*whole.names} - aside) if aside else whole
    if test is None or held["val"]:
        scored = listed = whole.subset(held["val"] or held["test"])
    else:
        scored, listed = test.subset({*test.names} - aside) if aside else test, test
    listings = [(split.names, split.labels, split.classes) for split in (whole, listed)]
    record: Checkpoint = {
        "classes": whole.classes,
        "held_out": held,
        "hashes": whole.by_name() | listed.by_name(),
        "fingerprint": hashlib.sha256(json.dumps(listings).encode()).hexdigest(),
        "learned": sorted(learned.union(learn.hashes)),
    }
    return Division(learn, scored, record)


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """Say what has happened to the photos, given their hashes by name. It may be nothing."""
    kinds = {
        "changed": [name for name in before if now.get(name, before[name]) != before[name]],
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "; ".join(f"{len(v):,} {kind}, such as {v[0]}" for kind, v in kinds.items() if v)


def find_held_out(checkpoint: Checkpoint, part: str, whole: Split, now: dict[str, str]) -> Split:
    """The photos that a run held out, which may have been renamed. `now` has their hashes."""
    wanted = {name: checkpoint["hashes"].get(name, "") for name in checkpoint["held_out"][part]}
    if not wanted:
        advice = "Leave out --split." if part == "val" else "Name a folder with --dataset."
        raise InputError(f"this run held out no {part} images. {advice}")
    by_hash = {digest: name for name, digest in now.items()}
    if missing := [name for name, digest in wanted.items() if digest not in by_hash]:
        raise InputError(
            f"{len(missing):,} of this run's {part} images are not in the folder, or have changed, "
            f"such as {missing[0]}. Restore them, or put the ones to score under test/."
        )
    say(f"The run held out {len(wanted):,} of these {len(whole):,} images")
    return whole.subset([n if now.get(n) == d else by_hash[d] for n, d in wanted.items()])


def announce(dataset: str, scored: Split, learned: list[str]) -> None:
    """Say what is scored, and what the score can't show."""
    say(f"{dataset}: {len(scored.classes):,} classes ({some(scored.classes)})")
    say(f"Scoring {len(scored):,} images, such as {scored.names[0]}")
    labels, hashes = set(scored.labels), set(learned)
    if absent := [name for label, name in enumerate(scored.classes) if label not in labels]:
        say(f"The score says nothing of these classes, with no photo to score: {some(absent, 20)}")
    if leaks := [name for name, digest in scored.by_name().items() if digest in hashes]:
        note(  # An official split must stay as it is, and so must a stored run's.
            f"{len(leaks):,} of the {len(scored):,} scored images, such as {leaks[0]}, are copies "
            "of images that the model learns from, so its score is too high."
        )
