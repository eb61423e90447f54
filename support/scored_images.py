"""Which images evaluate.py scores. It says which, and why."""

from contextlib import suppress
from typing import Any

import data
from support import datasets
from support.console import note, say
from support.survey import survey
from support.task import note_leaks, some, test_split


def choose(
    saved: dict[str, Any], part: str, dataset: str | None, data_dir: str | None
) -> data.Split:
    """The images to score, labelled with the checkpoint's class numbers."""
    name = dataset or saved["settings"]["dataset"]
    folder, test = data.load(name, data_dir or saved["settings"]["data_dir"])
    saved = with_hashes(saved)
    if part == "test" and test is not None:
        split, why = test, test_split(name, test)
    else:
        indices, why = from_folder(saved, part, folder, name, given=dataset is not None)
        split = folder.subset(indices)
    split = split.relabel(saved["classes"])
    hashes = survey(split, decode=name not in datasets.NAMES)
    say(f"The model knows {len(saved['classes']):,} classes ({some(saved['classes'])})")
    say(f"Scoring {len(split):,} images: {why}")
    note_leaks(split, hashes, saved["learned"])
    return split


def from_folder(
    saved: dict[str, Any], part: str, folder: data.Split, name: str, given: bool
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
    """A version 1 checkpoint has no hashes, but its own folder may still be there to give them."""
    if saved["hashes"]:
        return saved
    held = {name for names in saved["held_out"].values() for name in names}
    if saved["settings"]["dataset"] not in datasets.NAMES:
        with suppress(ValueError, OSError):
            hashes = survey(data.load(saved["settings"]["dataset"])[0])
            learned = [digest for name, digest in hashes.items() if name not in held]
            return saved | {"hashes": hashes, "learned": learned}
    note("this checkpoint knows its images by name alone, so copies of them go unnoticed.")
    return saved
