"""A user's folder -> its photos, their classes and its splits. docs/data.md has the rules."""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.console import note, some
from support.errors import InputError
from support.flags import quoted
from support.photo_files import SUFFIXES

TRAIN_WORDS = ("train", "training", "trainval")
TEST_WORDS = ("test", "val", "valid", "validation", "testing", "eval")  # best first
FILLER = re.compile("(images?|imgs?|photos|data|dataset|set)$")  # alone, or as in "traindata"
DOWNLOADS = ("CUB_200_2011", "fgvc-aircraft-2013b", "food-101", "waterbirds")  # under data/
Rows = list[tuple[str, Any, str]]  # for each image: its name, its source and its class


def text(name: str) -> str:
    """Normalize a name, since macOS stores é as two characters and other systems as one."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's contents in order, without hidden files and without our own output."""
    found = [e for e in os.scandir(folder) if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    found = [entry for entry in found if not (entry.is_dir() and is_ours(Path(entry.path)))]
    return sorted(found, key=lambda entry: text(entry.name))


def is_ours(folder: Path) -> bool:
    """Whether we wrote this folder. With `--dataset .`, it lies among the user's classes."""
    if folder.name in ("runs", "cache") and folder.parent.resolve() == Path.cwd():
        return True
    if folder.name == "runs" and any(folder.glob("*/origin.json")):
        return True
    if folder.name == "data" and any((folder / name).is_dir() for name in DOWNLOADS):
        return True
    return (folder / "config.yaml").is_file() and (folder / "origin.json").is_file()


def walk(folder: Path, above: dict[str, Path] | None = None) -> Iterator[Path]:
    """The files in and below a folder, in order."""
    above = dict(above or {})  # the folders on the way here, by their real paths
    if (first := above.setdefault(os.path.realpath(folder), folder)) != folder:
        raise InputError(f"{folder} is {first} again, through a link. Remove the link.")
    for entry in entries(folder):
        if entry.is_dir():
            yield from walk(folder / entry.name, above)
        else:
            yield folder / entry.name


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def has_photos(folder: Path) -> bool:
    return any(map(is_photo, walk(folder)))


def list_images(folder: Path) -> list[Path]:
    """The photos in and below a folder, in order. A line counts the other files."""
    files = list(walk(folder))
    if others := Counter(path.suffix.lower() for path in files if not is_photo(path)):
        counts = [f"{n:,} {suffix or 'with no suffix'}" for suffix, n in others.most_common()]
        note(f"some files in {folder} are not photos that we can read: {some(counts)}.")
    return list(filter(is_photo, files))


def find_photos(arguments: list[str]) -> list[str]:
    """Each file that is named or matches a pattern, and every photo in and below each folder."""
    names: list[str] = []
    for argument in map(os.path.expanduser, arguments):
        pattern = argument.replace("[", "[[]")  # Only * and ? are special.
        if not (paths := [argument] if os.path.exists(argument) else sorted(glob.glob(pattern))):
            raise FileNotFoundError(f"there is no photo or folder {argument}.")
        for path in paths:
            if not (found := list_images(Path(path)) if os.path.isdir(path) else [path]):
                note(f"{path} holds no photos.")
            names += map(str, found)
    if not names:
        raise InputError("there are no photos to classify.")
    return names


def subfolders(folder: Path) -> list[Path]:
    """The subfolders that hold an image, at any depth."""
    found = (folder / entry.name for entry in entries(folder) if entry.is_dir())
    return [path for path in found if has_photos(path)]


def row(path: Path, root: Path, label: str) -> tuple[str, Path, str]:
    """A photo is named by its path from `root`."""
    return text(path.relative_to(root).as_posix()), path, label


def class_folders(folder: Path, root: Path) -> Rows:
    """Each subfolder is a class."""
    photos = [(path, path.parts[len(folder.parts) :]) for path in list_images(folder)]
    rows = [row(path, root, text(parts[0])) for path, parts in photos if len(parts) > 1]
    if not rows:
        raise InputError(
            f"{folder} has no class folders with images, like {folder / 'gull' / '1.jpg'}."
            + csv_advice(root)
        )
    if loose := len(photos) - len(rows):
        note(f"{loose:,} photos in {folder} are in no class folder, and are left out.")
    for ours in (folder / name for name in ("runs", "cache")):
        if ours.is_dir() and is_ours(ours) and any(map(is_photo, ours.iterdir())):
            note(f"we keep our own files in {ours}, so it is no class. If it is one, rename it.")
    folders = {text(entry.name) for entry in entries(folder) if entry.is_dir()}
    if empty := sorted(folders - {label for _, _, label in rows}):
        note(f"these folders in {folder} hold no photos, and give no class: {some(empty)}.")
    return rows


def csv_advice(root: Path) -> str:
    if not root.is_dir() or not any(e.name.lower().endswith(".csv") for e in entries(root)):
        return ""
    return " Labels in a CSV file aren't read: move each photo into a folder named for its label."


def role(folder: Path) -> tuple[str | None, list[str]]:
    """Split a folder's name into the word that marks a split, such as "train", and its other
    words. `seg_train` gives ("train", ["seg"]), and `contest` gives (None, ["contest"])."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower())
    words = [FILLER.sub("", word) for word in words]
    found = next((word for word in words if word in TRAIN_WORDS + TEST_WORDS), None)
    return found, [word for word in words if word and word != found]


def inside(split: Path) -> Path:
    """Unzipping often doubles a folder, as in seg_train/seg_train."""
    return split / split.name if subfolders(split) == [split / split.name] else split


def may_be_split(folder: Path) -> bool:
    """Whether a lone folder with a name like "train" holds class folders, and so is a split."""

    def names_in(path: Path) -> set[str]:
        return {each.name for each in subfolders(inside(path))}

    if not (inner := names_in(folder)):
        return False
    word, rest = role(folder)
    if not rest and word in TRAIN_WORDS:
        return True
    if len(inner) > 1 and (not rest or word in TRAIN_WORDS):
        return True
    others = [path for path in subfolders(folder.parent) if path != folder]
    return any(other.name in inner or len(inner & names_in(other)) > 1 for other in others)


def find_splits(root: Path) -> tuple[list[Path], list[Path]]:
    """The folders that are training and test splits. Both are empty if all are classes.

    `train` beside `bus` is a class, and so are `bullet_train` and `test_tube`. A folder is a split
    only if another has the same name apart from that word, or if it holds class folders itself.
    """
    named = {root / e.name: role(root / e.name) for e in entries(root) if e.is_dir()}
    named = {path: words for path, words in named.items() if words[0] and has_photos(path)}
    if not named:
        return [], []
    trains = [path for path, (word, _) in named.items() if word in TRAIN_WORDS]
    tests = [path for path in named if path not in trains]
    tests.sort(key=lambda p: (p.name.lower() != named[p][0], TEST_WORDS.index(str(named[p][0]))))
    trains = [path for path in trains if path.name.lower() == "train"] or trains
    pairs = [(a, b) for a in trains for b in tests if named[a][1] == named[b][1]]
    if pairs:
        paired = {path for pair in pairs for path in pair}
        return [a for a in trains if a in paired], [b for b in tests if b in paired]
    if csv_advice(root) and len(named) == len(subfolders(root)):
        return trains, tests
    return list(filter(may_be_split, trains)), list(filter(may_be_split, tests))


def read_folder(root: Path) -> tuple[Rows, Rows]:
    """The training photos, and the test photos if the folder sets any apart."""
    trains, tests = find_splits(root)
    if not trains and not tests:
        return class_folders(root, root), []
    others = [path for path in subfolders(root) if path not in trains + tests]
    paired = len(trains) == 1 and any(role(path)[1] == role(trains[0])[1] for path in tests)
    if not paired and (len(trains) != 1 or tests or others):
        split = (trains + tests)[0]
        raise InputError(
            f"{split} looks like a split, not a class, but {root} holds "
            f"{', '.join(path.name for path in subfolders(root)[:6])}. Name one split train and "
            f"one test, or give --dataset {quoted(split)}. If it is a class, rename it."
            + csv_advice(root)
        )

    train = class_folders(inside(trains[0]), root)
    test = next((path for path in tests if subfolders(inside(path))), None)
    for path in tests + others:
        if path != test:
            reason = "" if subfolders(inside(path)) else ", since it has no class folders"
            note(f"{path} is not used{reason}.")
    return train, class_folders(inside(test), root) if test else []
