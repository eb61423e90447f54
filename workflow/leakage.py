"""Has the model learned this photo? Training, scoring and calibration all ask that here.

A photo counts as learned if it was in the training set of the run, or of a run that this one
started from, or if it is a version of such a photo (support/near_duplicates.py). A score on such
photos is too high, which is called leakage.
"""

import hashlib
import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import Split
from support import cache, datasets, near_duplicates, photo_files
from support.checkpoint_type import Checkpoint
from support.console import note, progress, say
from support.errors import UserError
from support.hashes import hash_code, hash_of
from svdvit import as_seen

Signatures = dict[str, np.ndarray]  # each photo's signatures, by the hash of its file


@dataclass
class Learned:
    """The photos that a model has learned."""

    hashes: set[str] = field(default_factory=set)
    # Each photo's class and first signature, by its hash. Older checkpoints have none, and nor do
    # the named data sets. For those we recognize only exact copies, and their versions beside them.
    signatures: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)

    def plus(self, split: Split, signatures: Signatures) -> "Learned":
        return Learned(self.hashes | {*split.hashes}, self.signatures | entries(split, signatures))

    def versions_in(self, split: Split, signatures: Signatures) -> tuple[set[str], set[str]]:
        """The hashes of the photos in `split` that count as learned, and of the learned photos
        that they are versions of."""
        found = self.hashes & {*split.hashes}
        sources, by_class = set(found), defaultdict[str, Signatures](dict)
        if not (signatures and self.hashes):
            return found, sources
        for digest, (name, signature) in self.signatures.items():
            by_class[name][digest] = signature

        # A photo may be any kind of version of a learned photo of its own class.
        for name, digests in hashes_by_class(split).items():
            wanted = set(digests)
            photos = by_class.get(name, {}) | {digest: signatures[digest] for digest in digests}
            for group in version_groups(sorted(photos), photos):
                if self.hashes.intersection(group) and (versions := wanted.intersection(group)):
                    found |= versions
                    sources |= self.hashes.intersection(group)
        # It may also have been moved to another class, or its class may have been renamed.
        ours = [signatures[digest] for digest in split.hashes]
        for learned in progress(by_class.values(), "comparing photos"):
            theirs = list(learned)
            for i, j in near_duplicates.copies(ours, list(learned.values())):
                found.add(split.hashes[i])
                sources.add(theirs[j])
        return found, sources


def hashes_by_class(split: Split) -> dict[str, list[str]]:
    members = defaultdict(set)
    for label, digest in zip(split.labels, split.hashes, strict=True):
        members[split.classes[label]].add(digest)
    return {name: sorted(hashes) for name, hashes in members.items()}


def without(split: Split, hashes: set[str]) -> Split:
    return split.subset([name for name, digest in split.by_name().items() if digest not in hashes])


def version_groups(hashes: list[str], signatures: Signatures) -> list[list[str]]:
    """One class's photos in groups, each a photo with its versions."""
    if not signatures:
        return [[digest] for digest in hashes]
    groups = defaultdict(list)
    numbers = near_duplicates.group_numbers([signatures[digest] for digest in hashes])
    for digest, number in zip(hashes, numbers, strict=True):
        groups[number].append(digest)
    return list(groups.values())


def read_signatures(splits: list[Split], cache_dir: Path | None, strict: bool = True) -> Signatures:
    """Decode every photo at a small size. A broken one thus stops us now, and not hours later.
    Without `strict`, a broken one is only left out."""
    key = hash_code(near_duplicates, photo_files, as_seen)
    folder = cache_dir / f"photos-{key}" if cache_dir else None
    places = {digest: (split, i) for split in splits for i, digest in enumerate(split.hashes)}
    found, problems = {}, []
    for digest, (split, index) in progress(places.items(), "checking photos"):
        stored = cache.read(folder / digest, np.float16) if folder else None
        if stored is None:
            try:
                stored = near_duplicates.signatures(split.picture(index, at_least=64))
                refuse_if_edited(split, index)
            except (UserError, OSError) as error:
                problems.append(str(error))
                continue
            if folder:
                with suppress(OSError):  # The file only saves decoding the photo next time.
                    cache.write(folder / digest, stored)
        found[digest] = stored.reshape(-1, near_duplicates.LENGTH)
    if strict and len(problems) > 1:
        say("\n".join(problems))
        raise UserError(f"{len(problems):,} photos can't be read. They are listed above.")
    if strict and problems:
        raise UserError(problems[0])
    return found


def refuse_if_edited(split: Split, index: int) -> None:
    """Call this before caching anything under a photo's hash, which must still be its hash."""
    if hash_of(split.sources[index]) != split.hashes[index]:
        raise UserError(f"{split.sources[index]} changed while we read it. Run the command again.")


def note_leaks(scored: Split, learned: list[str]) -> None:
    """For a split that must stay as it is: an official one, or that of an older run."""
    hashes = set(learned)
    if leaks := [name for name, digest in scored.by_name().items() if digest in hashes]:
        note(
            f"{len(leaks):,} of the {len(scored):,} scored images, such as {leaks[0]}, are copies "
            "of images that the model learns from, so its score is too high."
        )


# ---- What a checkpoint records ----


def entries(split: Split, signatures: Signatures) -> dict[str, tuple[str, np.ndarray]]:
    pairs = zip(split.hashes, split.labels, strict=True) if signatures else ()
    return {digest: (split.classes[label], signatures[digest][:1]) for digest, label in pairs}


def pack(photos: dict[str, tuple[str, np.ndarray]]) -> dict[str, Any]:
    """Signatures as a checkpoint stores them: two lists, and a tensor with a row for each photo."""
    rows = np.array([row for _, row in photos.values()], np.float16)
    return {
        "hashes": list(photos),
        "classes": [name for name, _ in photos.values()],
        "rows": torch.from_numpy(rows.reshape(-1, near_duplicates.LENGTH)),
    }


def unpack(checkpoint: Checkpoint) -> dict[str, tuple[str, np.ndarray]]:
    stored = checkpoint.get("signatures") or pack({})
    photos = zip(stored["classes"], stored["rows"].numpy()[:, None], strict=True)
    return dict(zip(stored["hashes"], photos, strict=True))


def learned_by(checkpoint: Checkpoint) -> Learned:
    hashes = set(checkpoint["learned"])
    return Learned(hashes, {h: photo for h, photo in unpack(checkpoint).items() if h in hashes})


def learned_before(checkpoint: Checkpoint, dataset: str, split: Split) -> Learned:
    """What an earlier run learned, for a new run whose training photos are `split`."""
    checkpoint = with_hashes(checkpoint)
    held = {*checkpoint["held_out"]["test"], *checkpoint["held_out"]["val"]}
    path = os.path.abspath(os.path.expanduser(dataset))
    same_photos = checkpoint["settings"]["dataset"] in (dataset, path) or held & {*split.names}
    if not checkpoint["hashes"] and same_photos:
        # All that we know is the names that it held out, so it may have learned any other photo.
        return Learned({digest for name, digest in split.by_name().items() if name not in held})
    return learned_by(checkpoint)


def fingerprint(*listings: tuple[list[str], list[int], list[str]]) -> str:
    """A hash of the names, labels and classes of a run's training split and its scored photos."""
    return hashlib.sha256(json.dumps(listings).encode()).hexdigest()


def with_hashes(checkpoint: Checkpoint) -> Checkpoint:
    """A version 1 checkpoint has no hashes. Its folder can give them, if that hasn't changed."""
    if checkpoint["hashes"]:
        return checkpoint
    held, dataset = checkpoint["held_out"], checkpoint["settings"]["dataset"]
    if dataset not in datasets.NAMES:
        with suppress(UserError, OSError, KeyError):
            classes, train, test = datasets.read(dataset, "")
            if names := set(held["val"] or held["test"]):
                test = [row for row in train if row[0] in names]
            number = {name: i for i, name in enumerate(classes)}
            listings = [
                ([name for name, _, _ in rows], [number[label] for _, _, label in rows], classes)
                for rows in (train, test)
            ]
            if fingerprint(*listings) == checkpoint["fingerprint"]:
                hashes = {name: hash_of(path) for name, path, _ in train}
                learned = [hashes[name] for name in hashes.keys() - held["val"] - set(held["test"])]
                return checkpoint | {"hashes": hashes, "learned": learned}
    note("this checkpoint knows its images by name alone, so copies of them go unnoticed.")
    return checkpoint
