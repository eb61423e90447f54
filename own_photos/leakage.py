"""Which of a folder's photos a run may learn from, and which it may score.

A score on a photo that the model has learned is too high, which is called leakage. A photo counts
as learned if it was in the training set of the run, or of a run that this one started from, or if
it is a version of such a photo. `Album.among` is the only place that answers that question.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data import Split
from own_photos import versions
from own_photos.versions import MANY
from support import photo_files
from support.console import note, progress, say, some
from support.errors import InputError
from support.files import user_path
from svdvit import Checkpoint, as_seen
from workflow import splits, token_cache
from workflow.settings import Settings

Signatures = dict[str, tuple[str, np.ndarray]]  # each photo's class and signatures, by its hash
AS_CLIPS = (
    "in some classes ({}), we take the photos for frames of a few clips, and keep each on one side "
    "of the split. If they are distinct scans from a fixed camera, give --no-find-versions."
)
AS_SCANS = (
    "in some classes ({}), we take the photos for distinct scans from a fixed camera. If they are "
    "frames of a clip, the score is too high: put photos from another clip in a test/ folder."
)


class Album:
    """Some photos, sorted into versions. A photo that has no signature is known by its hash."""

    def __init__(self, signatures: Signatures, scored: Collection[str] = ()) -> None:
        """`scored` has the hashes of a test split that the user has made."""
        self.rows = {digest: rows for digest, (_, rows) in signatures.items()}
        self.originals: dict[str, str] = {}  # All versions of a photo map to the same hash.
        self.guesses: dict[str, list[str]] = defaultdict(list)  # the classes for each guess
        by_class = defaultdict(list)
        for digest in sorted(signatures):
            by_class[signatures[digest][0]].append(digest)
        for name, hashes in progress(by_class.items(), "comparing photos"):
            scenes = groups = self.sorted_out(hashes)
            # Scans from a few fixed cameras look like a few clips. Joining each camera's can't
            # inflate a score. But if that leaves nothing to learn from, we look again within each.
            is_stuck = all(len(each) >= MANY and any(h in scored for h in each) for each in scenes)
            if is_stuck and all(map(self.are_scans, scenes)):
                groups = [group for scene in scenes for group in self.sorted_out(scene)]
            self.originals |= {digest: group[0] for group in groups for digest in group}
            large = [group for group in groups if len(group) >= MANY]
            if len(groups) > len(scenes) or (len(groups) > 1 and self.are_scans(hashes)):
                self.guesses[AS_SCANS].append(name)
            elif large and (len(groups) <= 2 or any(map(self.are_scans, large))):
                self.guesses[AS_CLIPS].append(name)

    def sorted_out(self, hashes: list[str]) -> list[list[str]]:
        """These photos, in groups of versions."""
        groups, firsts = defaultdict(list), versions.originals([self.rows[h] for h in hashes])
        for digest, first in zip(hashes, firsts, strict=True):
            groups[first].append(digest)
        return list(groups.values())

    def are_scans(self, hashes: list[str]) -> bool:
        return versions.scene_of([self.rows[digest] for digest in hashes]) == "scans"

    def among(self, split: Split, others: set[str]) -> set[str]:
        """The hashes of the photos in `split` that are among `others`, or are versions of those."""
        ours = [digest for digest in split.hashes if digest in self.rows]
        theirs = [self.rows[digest] for digest in sorted(others) if digest in self.rows]
        if ours and theirs:  # A copy may lie in another class, or its class may have a new name.
            moved = versions.copies([self.rows[digest] for digest in ours], theirs)
            others = others.union(compress(ours, moved))
        wanted = {self.originals.get(digest, digest) for digest in others}
        return {digest for digest in split.hashes if self.originals.get(digest, digest) in wanted}


def divide_folder(s: Settings, earlier: Checkpoint | None) -> splits.Division:
    """The photos of a new run. `earlier` is the run that its weights come from, if any."""
    whole, test = splits.load(s)
    cache_dir = user_path(s.cache_dir) if s.cache else None
    # A run that is tuned doesn't use the test photos, but may be scored on them later.
    present = read_signatures(whole, test, cache_dir, need_test=not s.val_fraction)
    learned, stored = (set(earlier["learned"]), unpack(earlier)) if earlier else (set(), {})
    album = Album(stored | present if s.find_versions else {}, {*test.hashes} if test else ())
    for guess, classes in album.guesses.items():
        note(guess.format(some(sorted(classes), 20)))

    learn = whole.without(in_two_classes(whole))
    learn = leave_out(learn, album.among(learn, {*test.hashes}) if test else set(), whole)
    held: splits.HeldOut = {"test": [], "val": []}
    for part, share in ("test", 0 if test else s.test_fraction), ("val", s.val_fraction):
        if share:
            known = album.among(learn, learned)
            held[part] = splits.hold_out(learn, share, s.split_seed, known, album.originals)
            learn = learn.without(chosen := {*learn.subset(held[part]).hashes})
            learn = leave_out(learn, album.among(learn, chosen), whole)
    used = {*learn.names, *held["test"], *held["val"]}
    held["left_out"] = [name for name in whole.names if name not in used]
    if test and not s.val_fraction:
        new = not_learned(test, album.among(test, learned))
        held["not_scored"] = sorted({*test.names} - {*new.names})

    photos = splits.divide(whole, test, held, learned)
    ours = {digest: present[digest] for digest in whole.hashes if s.find_versions}
    photos.record["signatures"] = pack({h: stored[h] for h in stored if h in learned} | ours)
    photos.originals = album.originals
    return photos


def unseen(
    checkpoint: Checkpoint, whole: Split, test: Split | None, part: str, named: bool
) -> Split:
    """What evaluate.py scores in a folder: its test split, or else the photos that the run held
    out, or else, in another folder that the user has `named`, all that are new to the model."""
    has_test, learned = bool(test) and part == "test", set(checkpoint["learned"])
    photos, stored = test if test and has_test else whole, unpack(checkpoint)
    # The run has judged its own photos already, and we agree with it.
    names, held = checkpoint["hashes"], checkpoint["held_out"]
    learned |= {names[name] for name in held.get("not_scored", [])}
    cleared = {*names.values()} - learned - {names[name] for name in held.get("left_out", [])}
    present = read_signatures(photos.without(cleared | stored.keys()), None, None)

    if not has_test:
        now = former_hashes(photos, present, stored, names)
        here = set(now.values())  # The run's own folder has both held-out and training photos.
        is_own = here & learned and here & {names.get(name) for name in held[part]}
        if is_own or part == "val" or not named:
            return splits.find_held_out(checkpoint, part, photos, now)
    album = Album(stored | present, scored=present)
    return not_learned(photos, album.among(photos.without(cleared), learned))


def in_two_classes(split: Split) -> set[str]:
    places: dict[str, dict[int, str]] = defaultdict(dict)
    for name, label, digest in zip(split.names, split.labels, split.hashes, strict=True):
        places[digest].setdefault(label, name)
    twice = {key: " = ".join(found.values()) for key, found in places.items() if len(found) > 1}
    if twice:
        listed = some(list(twice.values()), 10)
        say(f"Leaving out {len(twice):,} photos that are in more than one class: {listed}")
    return set(twice)


def leave_out(learn: Split, hashes: set[str], whole: Split) -> Split:
    if hashes:
        say(f"Leaving out {len(hashes):,} training photos that are versions of scored photos")
    learn = learn.without(hashes)
    if empty := set(whole.labels) - set(learn.labels):
        raise InputError(
            f"every photo of the class {whole.classes[min(empty)]} is also in another class, or "
            "has a version in the test split. Add other photos, or move the copies. If photos "
            "that look the same are truly distinct, give --no-find-versions."
        )
    return learn


def not_learned(split: Split, learned: set[str]) -> Split:
    if not (new := split.without(learned)):
        raise InputError("the model has learned every one of these photos. Score other ones.")
    if len(new) < len(split):
        say(f"Not scoring {len(split) - len(new):,} images that the model has learned")
    return new


def former_hashes(
    photos: Split, present: Signatures, stored: Signatures, then: dict[str, str]
) -> dict[str, str]:
    """Each photo's hash by name, as the run knew it. A rating or a caption changes a file's hash
    but not its pixels, and so not its signature."""
    known = {digest: rows.tobytes() for digest, (_, rows) in stored.items()}
    by_pixels = {pixels: digest for digest, pixels in known.items() if any(pixels)}
    now = photos.by_name()
    for name, digest in now.items():
        if digest in present:
            pixels, former = present[digest][1][:1].tobytes(), then.get(name, "")
            now[name] = former if known.get(former) == pixels else by_pixels.get(pixels, digest)
    return now


def read_signatures(
    photos: Split, test: Split | None, cache_dir: Path | None, need_test: bool = True
) -> Signatures:
    """Decode every photo at a small size. A broken one thus stops us now, and not hours later."""
    key = token_cache.hash_code(versions, photo_files, as_seen)
    folder = cache_dir / f"photos-{key}" if cache_dir else None
    places = {h: (each, i) for each in (test, photos) if each for i, h in enumerate(each.hashes)}
    found, problems = {}, []
    for digest, (split, index) in progress(places.items(), "checking photos"):
        rows = token_cache.read_array(folder / digest, np.float16) if folder else None
        if rows is None:
            try:
                rows = versions.signatures(split.picture(index, at_least=64))
                token_cache.refuse_if_edited(split, index)
            except (InputError, OSError) as error:
                problems += [str(error)] if need_test or split is photos else []
                continue
            if folder:
                with suppress(OSError):  # The file only saves decoding the photo next time.
                    token_cache.write_array(folder / digest, rows)
        found[digest] = split.classes[split.labels[index]], rows.reshape(-1, versions.LENGTH)
    if len(problems) > 1:
        say("\n".join(problems))
        raise InputError(f"{len(problems):,} photos can't be read. They are listed above.")
    if problems:
        raise InputError(problems[0])
    return found


def pack(photos: Signatures) -> dict[str, Any]:
    """As a checkpoint stores them: two lists, and a tensor with each photo's first signature."""
    firsts = np.array([rows[0] for _, rows in photos.values()], np.float16)
    classes, rows = [name for name, _ in photos.values()], firsts.reshape(-1, versions.LENGTH)
    return {"hashes": list(photos), "classes": classes, "rows": torch.from_numpy(rows)}


def unpack(checkpoint: Checkpoint) -> Signatures:
    stored = checkpoint["signatures"] or pack({})
    photos = zip(stored["classes"], stored["rows"].numpy()[:, None], strict=True)
    return dict(zip(stored["hashes"], photos, strict=True))
