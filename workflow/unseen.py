"""Which photos evaluate.py scores: those of a data set that the model has not learned."""

import data
from data import Split
from support import datasets
from support.checkpoint_type import Checkpoint
from support.console import say, some
from support.errors import UserError
from workflow import leakage
from workflow.leakage import Signatures, without


def choose(checkpoint: Checkpoint, dataset: str | None, data_dir: str | None, part: str) -> Split:
    """The data set's test split, if it has one. Otherwise the photos that the run held out, or
    in another folder, all that are new. With no `dataset`, we use the run's own."""
    name = dataset or checkpoint["settings"]["dataset"]
    whole, test = data.load(name, data_dir or checkpoint["settings"]["data_dir"])
    checkpoint, is_folder = leakage.with_hashes(checkpoint), name not in datasets.NAMES
    has_test = test is not None and part == "test"
    photos = test if test and has_test else whole
    signatures = leakage.read_signatures([photos], None) if is_folder else {}

    held = None if has_test else held_out(checkpoint, part, photos, signatures, bool(dataset))
    if held is not None:
        others = len(photos) - len(held)
        where = f"those that the run held out, and not the other {others:,} in {name}"
    else:
        where = datasets.test_split(name, photos.names) if has_test else f"those in {name}"
    # The head's outputs follow the checkpoint's classes, so the labels must do so too.
    split = photos.subset(photos.names if held is None else held, checkpoint["classes"])
    if held is None and (is_folder or not has_test):
        split = without_learned(split, checkpoint, signatures, name)

    say(f"The model knows {len(split.classes):,} classes ({some(split.classes)})")
    say(f"Scoring {len(split):,} images: {where}")
    leakage.note_leaks(split, checkpoint["learned"])
    return split


def without_learned(
    split: Split, checkpoint: Checkpoint, signatures: Signatures, folder: str
) -> Split:
    learned, size = leakage.learned_by(checkpoint), len(split)
    while leaks := learned.versions_in(split, signatures)[0]:  # `splits.separate` repeats it too.
        split = without(split, leaks)
    if not split:
        raise UserError(f"the model learned from every image in {folder}. Score other ones.")
    if len(split) < size:
        say(f"Not scoring {size - len(split):,} images in {folder} that the model learned")
    return split


def held_out(
    checkpoint: Checkpoint, part: str, photos: Split, signatures: Signatures, named: bool
) -> list[str] | None:
    """The present names of the photos that the run held out. If the user has `named` a folder,
    and it turns out not to be the run's own, the result is None."""
    now = former_hashes(checkpoint, photos, signatures)
    then = checkpoint["hashes"] or now  # A checkpoint with no hashes can only go by names.
    wanted, learned = checkpoint["held_out"][part], set(checkpoint["learned"])
    by_hash = {digest: name for name, digest in now.items()}  # A photo may have been renamed.
    missing = [name for name in wanted if then.get(name) not in by_hash]
    here = [name for name in wanted if then.get(name) in by_hash]
    found = [name if now.get(name) == then[name] else by_hash[then[name]] for name in here]

    # The run's own folder holds both held-out photos and training photos.
    own_folder = bool(found) and (not learned.isdisjoint(now.values()) or not learned)
    if part == "test" and named and not own_folder:
        return None
    if not wanted:
        advice = "Leave out --split." if part == "val" else "Name a folder with --dataset."
        raise UserError(f"this run held out no {part} images. {advice}")
    if missing:
        raise UserError(
            f"{len(missing):,} of this run's {part} images are not in the folder, or have changed, "
            f"such as {missing[0]}. Restore them, or put the ones to score under test/."
        )
    return list(dict.fromkeys(found))


def former_hashes(checkpoint: Checkpoint, photos: Split, signatures: Signatures) -> dict[str, str]:
    """Each photo's hash by name, as the run knew it. A rating or a caption changes a file's hash
    but not its pixels, and so not its signature."""
    known = {digest: row.tobytes() for digest, (_, row) in leakage.unpack(checkpoint).items()}
    by_pixels = {pixels: digest for digest, pixels in known.items() if any(pixels)}
    now = photos.by_name()
    for name, digest in now.items():
        if digest in signatures and digest not in known:
            pixels, former = signatures[digest][:1].tobytes(), checkpoint["hashes"].get(name, "")
            now[name] = former if known.get(former) == pixels else by_pixels.get(pixels, digest)
    return now
