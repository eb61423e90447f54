"""Which photos a new run learns from and scores, and which ones a resumed run had.

A data set may come with a test split. If it doesn't, we hold one out. Settings that are chosen by
their test score overfit the test photos, so for tuning, `val_fraction` holds out validation photos
too, and the run scores those instead. Either way, no photo that the model learns is scored.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import data
from data import Split
from support import datasets
from support.checkpoint_type import Checkpoint
from support.console import say, some
from support.errors import UserError
from support.files import user_path
from workflow import leakage
from workflow.defaults import Values
from workflow.leakage import Learned, Signatures, hashes_by_class, without

DISTINCT = "If photos that look the same are truly distinct, give --no-find-versions."


class Division(NamedTuple):
    learn: Split
    scored: Split
    record: Checkpoint  # the keys in which a checkpoint describes these photos


def divide(s: Values, earlier: Checkpoint | None) -> Division:
    """The photos of a new run. `earlier` is the run that its weights come from, if any."""
    whole, test = load(s)
    given_test = None if s["val_fraction"] else test
    is_folder = s["dataset"] not in datasets.NAMES  # The official splits stay as they are.
    signatures = signatures_of(s, whole, test) if is_folder else {}

    before = leakage.learned_before(earlier, s["dataset"], whole) if earlier else Learned()
    before = before.plus(without(whole, {*whole.hashes} - before.hashes), signatures)
    learn = without(whole, left_out(whole, test)) if is_folder else whole
    refuse_empty_classes(whole, learn)
    held: dict[str, list[str]] = {"test": [], "val": []}
    for part, share in ("test", 0 if test else s["test_fraction"]), ("val", s["val_fraction"]):
        if share:
            chosen = hold_out(learn, share, s["split_seed"], before, signatures)
            held[part] = [name for name, digest in learn.by_name().items() if digest in chosen]
            learn = without(learn, chosen)
    scored = given_test or whole.subset(held["val" if s["val_fraction"] else "test"])
    if is_folder:
        learn, scored = separate(learn, scored, before, signatures)
        if test and not given_test:  # A run that is tuned may be scored on these later.
            readable = without(test, {*test.hashes} - signatures.keys())
            learn = separate(learn, readable, Learned(), signatures)[0] if readable else learn
        refuse_empty_classes(whole, learn)
    if given_test:
        held["not_scored"] = sorted({*given_test.names} - {*scored.names})
    else:
        held["val" if s["val_fraction"] else "test"] = scored.names
    used = {*learn.names, *held["test"], *held["val"]}
    held["left_out"] = [name for name in whole.names if name not in used]

    learned = before.plus(learn, signatures)
    record = describe(whole, given_test or scored)
    record |= {"held_out": held, "learned": sorted(learned.hashes)}
    record["signatures"] = leakage.pack(leakage.entries(whole, signatures) | learned.signatures)
    return announce(s["dataset"], Division(learn, scored, record), bool(given_test))


def as_before(s: Values, checkpoint: Checkpoint) -> Division:
    """The photos of a resumed run, which must be the very ones that it began with."""
    whole, test = load(s)
    held, given_test = checkpoint["held_out"], None if s["val_fraction"] else test
    learn = whole.subset(set(whole.names).difference(*held.values()))
    if given_test:
        scored = given_test.subset({*given_test.names} - {*held.get("not_scored", [])})
    else:
        scored = whole.subset(held["val" if s["val_fraction"] else "test"])

    record = describe(whole, given_test or scored)
    changed = differences(checkpoint["hashes"] or record["hashes"], record["hashes"])
    if changed or checkpoint["fingerprint"] != record["fingerprint"]:
        raise UserError(
            f"the images are not those that the run began with "
            f"({changed or 'their names or labels differ'}). Restore them, or start a new run."
        )
    record["learned"] = sorted({*checkpoint["learned"], *learn.hashes})
    return announce(s["dataset"], Division(learn, scored, record), bool(given_test))


def load(s: Values) -> tuple[Split, Split | None]:
    whole, test = data.load(s["dataset"], s["data_dir"])
    if len(whole.classes) < 2 or s["num_classes"] not in (0, len(whole.classes)):
        raise UserError(datasets.wrong_classes(s["dataset"], whole.classes, s["num_classes"]))
    return whole, test


def signatures_of(s: Values, whole: Split, test: Split | None) -> Signatures:
    """This also checks that every photo which the run will use can be read."""
    cache_dir = user_path(s["cache_dir"]) if s["cache"] else None
    used = [whole, test] if test and not s["val_fraction"] else [whole]
    signatures = leakage.read_signatures(used, cache_dir)
    if test and s["val_fraction"]:
        signatures |= leakage.read_signatures([test], cache_dir, strict=False)
    return signatures if s["find_versions"] else {}


def left_out(train: Split, test: Split | None) -> set[str]:
    """The hashes of the training photos that are in two classes, or are also in the test split."""
    places: dict[str, dict[int, str]] = defaultdict(dict)
    for name, label, digest in zip(train.names, train.labels, train.hashes, strict=True):
        places[digest].setdefault(label, name)
    twice = {key: " = ".join(found.values()) for key, found in places.items() if len(found) > 1}
    if twice:
        listed = some(list(twice.values()), 10)
        say(f"Leaving out {len(twice):,} photos that are in more than one class: {listed}")
    if copies := {*train.hashes} & {*(test.hashes if test else [])}:
        say(f"Leaving out {len(copies):,} training photos that are copies of test photos")
    return twice.keys() | copies


def hold_out(
    split: Split, share: float, seed: int, before: Learned, signatures: Signatures
) -> set[str]:
    """The hashes of the photos to hold out. Every class gives the same share, which is called a
    stratified split. A photo that an earlier run learned can't be among them."""
    learned, held = before.versions_in(split, signatures)[0], set[str]()
    for hashes in hashes_by_class(split).values():
        held |= data.hold_out(leakage.version_groups(hashes, signatures), share, seed, learned)
    if not held:
        cause = "each class holds only one photo, or only versions of one, and must keep it"
        cause = "the earlier run learned the others" if learned else cause
        raise UserError(f"no photo is left to hold out, since {cause}. Add new photos. {DISTINCT}")
    return held


def separate(
    learn: Split, scored: Split, before: Learned, signatures: Signatures
) -> tuple[Split, Split]:
    """Take the versions of scored photos out of training. It is too late for that if an earlier
    run learned them, and then they are not scored.

    Removing photos moves their class's mean, which can reveal more versions. So we repeat until we
    find none, and evaluate.py will then find none either.
    """
    sizes = len(learn), len(scored)
    while True:
        leaks, sources = before.plus(learn, signatures).versions_in(scored, signatures)
        if removable := sources - before.hashes:
            learn = without(learn, removable)
        elif leaks:
            scored = without(scored, leaks)
        else:
            break
    if removed := sizes[0] - len(learn):
        say(f"Leaving out {removed:,} training photos that are versions of scored photos")
    if not scored:
        raise UserError("the earlier run learned every test photo. Add new photos to score.")
    if removed := sizes[1] - len(scored):
        say(f"Not scoring {removed:,} photos that the earlier run learned")
    return learn, scored


def refuse_empty_classes(whole: Split, learn: Split) -> None:
    if empty := set(whole.labels) - set(learn.labels):
        raise UserError(
            f"every photo of the class {whole.classes[min(empty)]} is also in another class, or "
            f"has a version in the test split. Add other photos, or move the copies. {DISTINCT}"
        )


def describe(whole: Split, scored: Split) -> Checkpoint:
    listings = [(split.names, split.labels, split.classes) for split in (whole, scored)]
    hashes = whole.by_name() | scored.by_name()
    return {"hashes": hashes, "fingerprint": leakage.fingerprint(*listings)}


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """Say what has happened to the photos, given their hashes by name. It may be nothing."""
    kinds = {
        "changed": [name for name in before if now.get(name, before[name]) != before[name]],
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "; ".join(f"{len(v):,} {kind}, such as {v[0]}" for kind, v in kinds.items() if v)


def announce(dataset: str, photos: Division, has_test: bool) -> Division:
    learn, scored, record = photos
    where = datasets.test_split(dataset, scored.names) if has_test else "held out of each class"
    say(f"{dataset}: {len(learn.classes):,} classes ({some(learn.classes)})")
    say(f"Training on {len(learn):,} images, and scoring {len(scored):,}: {where}")
    counts = Counter(scored.labels)
    if unscored := [name for label, name in enumerate(learn.classes) if not counts[label]]:
        say(
            f"The score says nothing of these classes, with no photo to score: {some(unscored, 20)}"
        )
    leakage.note_leaks(scored, record["learned"])
    return photos
