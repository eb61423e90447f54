"""Which photos a checkpoint has learned from or held out, and whether they have changed since."""

import hashlib
import json
import os
from contextlib import suppress
from typing import Any

from support import datasets
from support.console import UserError, note
from support.files import hash_of


def fingerprint(*listings: tuple[list[str], list[int], list[str]]) -> str:
    """A hash of the names, labels and classes of a run's training split and its scored photos."""
    return hashlib.sha256(json.dumps(listings).encode()).hexdigest()


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """What has happened to the photos, given their hashes by name; empty if nothing has."""
    kinds = {
        "changed": [name for name in before if now.get(name, before[name]) != before[name]],
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "; ".join(f"{len(v):,} {kind}, such as {v[0]}" for kind, v in kinds.items() if v)


def learned(saved: dict[str, Any], dataset: str, now: dict[str, str]) -> set[str]:
    """The hashes that a run has learned from. `now` has those of `dataset`'s training split."""
    saved = with_hashes(saved)
    held = {*saved["held_out"]["test"], *saved["held_out"]["val"]}
    same = saved["settings"]["dataset"] in (dataset, os.path.abspath(os.path.expanduser(dataset)))
    if not saved["hashes"] and (same or held & now.keys()):  # We can be sure of no other photo.
        return {each for name, each in now.items() if name not in held}
    return set(saved["learned"])


def note_leaks(scored: dict[str, str], learned: list[str]) -> None:
    seen = set(learned)
    if leaks := [name for name, each in scored.items() if each in seen]:
        note(
            f"{len(leaks):,} of the {len(scored):,} scored images, such as {leaks[0]}, are copies "
            "of images that the model learns from, so its score is too high."
        )


def unseen(
    saved: dict[str, Any], part: str, now: dict[str, str], folder: str, given: bool
) -> tuple[list[str], str]:
    """In the run's own folder, the names of the images that it held out. In any other that is
    `given`, those that are new to it. The second result says which."""
    then = saved["hashes"] or now  # With no hashes to go by, a name is taken at its word.
    held_out, learned = saved["held_out"][part], set(saved["learned"])
    by_hash = {each: name for name, each in now.items()}  # A photo may have been renamed.
    missing = [name for name in held_out if then.get(name) not in by_hash]
    here = [name for name in held_out if then.get(name) in by_hash]
    found = [name if now.get(name) == then[name] else by_hash[then[name]] for name in here]

    new = [name for name, each in now.items() if each not in learned]
    own_folder = bool(found) and (len(new) < len(now) or not learned)
    if part == "test" and given and not own_folder:
        if not new:
            raise UserError(f"the model learned from every image in {folder}. Score other ones.")
        if len(new) < len(now):
            note(f"{len(now) - len(new):,} images in {folder} are training images, and left out.")
        return new, f"all those in {folder} that are new to the model"
    if not held_out:
        advice = "Leave out --split." if part == "val" else "Name a folder with --dataset."
        raise UserError(f"this run held out no {part} images. {advice}")
    if missing:
        raise UserError(
            f"{len(missing):,} of this run's {part} images are not in the folder, or have changed, "
            f"such as {missing[0]}. Restore them, or put the ones to score under test/."
        )
    others = len(now) - len(set(found))
    return found, f"those that the run held out, and not the other {others:,} in {folder}"


def with_hashes(saved: dict[str, Any]) -> dict[str, Any]:
    """A version 1 checkpoint has no hashes. Its folder can give them, if that hasn't changed."""
    if saved["hashes"]:
        return saved
    held = saved["held_out"]
    if saved["settings"]["dataset"] not in datasets.NAMES:
        with suppress(UserError, OSError, KeyError):
            classes, train, test = datasets.read(saved["settings"]["dataset"], "")
            if names := set(held["val"] or held["test"]):
                test = [row for row in train if row[0] in names]
            number = {name: i for i, name in enumerate(classes)}
            listings = [
                ([name for name, _, _ in rows], [number[label] for _, _, label in rows], classes)
                for rows in (train, test)
            ]
            if fingerprint(*listings) == saved["fingerprint"]:
                hashes = {name: hash_of(path) for name, path, _ in train}
                learned = [hashes[name] for name in hashes.keys() - held["val"] - set(held["test"])]
                return saved | {"hashes": hashes, "learned": learned}
    note("this checkpoint knows its images by name alone, so copies of them go unnoticed.")
    return saved
