"""Knowing photos by the hash of their contents: which have changed, are copies, or are unseen.

Names can lie, since a photo may be copied, renamed or replaced.
"""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from support import datasets
from support.console import note, progress, say, some

if TYPE_CHECKING:
    from data import Split


def hash_of(source: Any) -> str:
    content = source.read_bytes() if isinstance(source, Path) else np.array(source).tobytes()
    return hashlib.sha256(content).hexdigest()[:32]


def survey(*splits: "Split", decode: bool = False, memo: Path | None = None) -> dict[str, str]:
    """Each image's hash, by its name. With `decode`, every file must also be a whole picture.
    `memo` is a file of the hashes that have been found so before, which need no decoding again."""
    known = set()
    with suppress(OSError):  # The memo only saves time, whatever has happened to it.
        known = set(memo.read_text("latin-1").split() if memo else ())
    hashes, problems, readable = {}, [], []
    images = [(split, i) for split in splits for i in range(len(split))]
    for split, i in progress(images, "checking photos"):
        try:
            hashes[split.names[i]] = digest = hash_of(split.sources[i])
            if decode and digest not in known:
                split.picture(i, at_least=1)
                known.add(digest)
                readable.append(digest)
        except (ValueError, OSError) as error:
            problems.append(str(error))
    if memo and readable:
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            with open(memo, "a") as file:
                file.write("\n".join(["", *readable]))
    if len(problems) > 1:
        say("\n".join(problems))
        raise ValueError(f"{len(problems):,} photos can't be read. They are listed above.")
    if problems:
        raise ValueError(problems[0])
    return hashes


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """What has happened to the photos between two surveys; empty if nothing has."""
    kinds = {
        "changed": [name for name in before if now.get(name, before[name]) != before[name]],
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
    }
    return "; ".join(f"{len(v):,} {kind}, such as {v[0]}" for kind, v in kinds.items() if v)


def own_test_split(dataset: str, split: "Split") -> str:
    if dataset in datasets.NAMES:
        return f"the test split of {dataset}"
    return f"those in {os.path.join(dataset, split.names[0].partition('/')[0])}"


def announce(saved: dict[str, Any], split: "Split", dataset: str, why: str) -> None:
    hashes = survey(split, decode=dataset not in datasets.NAMES)
    say(f"The model knows {len(split.classes):,} classes ({some(split.classes)})")
    say(f"Scoring {len(split):,} images: {why}")
    note_leaks(split, hashes, saved["learned"])
    note_two_labels([split], hashes)


def note_leaks(scored: "Split", hashes: dict[str, str], learned: list[str]) -> None:
    seen = set(learned)
    if leaks := [name for name in scored.names if hashes[name] in seen]:
        note(
            f"{len(leaks):,} of the {len(scored):,} scored images, such as {leaks[0]}, are copies "
            "of images that the model learns from, so its score is too high."
        )


def note_two_labels(splits: list["Split"], hashes: dict[str, str]) -> set[str]:
    """Name the photos that are in more than one class, and return their hashes."""
    places: dict[str, dict[int, str]] = defaultdict(dict)
    for split in splits:
        for name, label in zip(split.names, split.labels, strict=True):
            places[hashes[name]].setdefault(label, name)
    twice = {key: " = ".join(names.values()) for key, names in places.items() if len(names) > 1}
    if twice:
        note(f"{len(twice):,} photos are in more than one class: {some(list(twice.values()), 10)}")
    return set(twice)


def fingerprint(*listings: tuple[list[str], list[int], list[str]]) -> str:
    """A hash of the names, labels and classes of a run's training split and its scored photos."""
    return hashlib.sha256(json.dumps(listings).encode()).hexdigest()


def unseen(
    saved: dict[str, Any], part: str, folder: "Split", name: str, given: bool
) -> tuple[list[int], str]:
    """In the run's own folder, the images that it held out. In any other, those new to it."""
    now = survey(folder)
    then = saved["hashes"] or now  # With no hashes to go by, a name is taken at its word.
    held_out, learned = saved["held_out"][part], set(saved["learned"])
    by_hash = {now[image]: i for i, image in enumerate(folder.names)}
    by_name = {image: i for i, image in enumerate(folder.names)}
    found, missing = [], []
    for image in held_out:
        if image in now and now[image] == then.get(image):
            found.append(by_name[image])
        elif then.get(image) in by_hash:  # It has been renamed.
            found.append(by_hash[then[image]])
        else:
            missing.append(image)

    new = [i for i, image in enumerate(folder.names) if now[image] not in learned]
    own_folder = bool(found) and (len(new) < len(folder) or not learned)
    if part == "test" and given and not own_folder:
        if not new:
            raise ValueError(f"the model learned from every image in {name}. Score other ones.")
        if len(new) < len(folder):
            note(f"{len(folder) - len(new):,} images in {name} are training images, and left out.")
        return new, f"all those in {name} that are new to the model"
    if found and not missing:
        found = list(dict.fromkeys(found))  # Of two copies, one may have been deleted.
        others = len(folder) - len(found)
        return found, f"those that the run held out, and not the other {others:,} in {name}"
    if not held_out:
        advice = "Leave out --split." if part == "val" else "Name a folder with --dataset."
        raise ValueError(f"this run held out no {part} images. {advice}")
    raise ValueError(
        f"{len(missing):,} of this run's {part} images are not in the folder, or have changed, "
        f"such as {missing[0]}. Restore them, or put the ones to score under test/."
    )


def with_hashes(saved: dict[str, Any]) -> dict[str, Any]:
    """A version 1 checkpoint has no hashes. Its folder can give them, if that hasn't changed."""
    if saved["hashes"]:
        return saved
    held = saved["held_out"]
    if saved["settings"]["dataset"] not in datasets.NAMES:
        with suppress(ValueError, OSError, KeyError):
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
