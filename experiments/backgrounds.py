"""Lay out folders that show whether a model relies on the background.

    python -m experiments.backgrounds --data-dir data
    python train.py --dataset data/waterbirds --variant foreground

Waterbirds (Sagawa, Koh, Hashimoto and Liang, ICLR 2020) has CUB's birds, cut out and pasted on land
or water. In training, 95% of the birds stand on the background that goes with their class. In
testing, half do. Each background is a folder inside the class, so it is scored as a group.
"""

import argparse
import os
import random
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import data
from support import download
from support.console import show
from support.errors import InputError, plain_errors
from support.files import rename, user_path
from support.tables import read_csv

ARCHIVE = "waterbird_complete95_forest2water2"
URL = f"https://nlp.stanford.edu/data/dro/{ARCHIVE}.tar.gz"
SPLITS = {"0": "train", "1": "val", "2": "test"}
CLASSES, PLACES = {"0": "landbird", "1": "waterbird"}, {"0": "land", "1": "water"}
FEW = {"landbird/land": 95, "landbird/water": 5, "waterbird/land": 5, "waterbird/water": 95}
Layout = Iterable[tuple[str, Path]]  # each photo's place in a new folder, and itself


def waterbirds(root: Path) -> list[tuple[str, Path]]:
    source = root / ARCHIVE
    if not source.is_dir():
        download.fetch(source, URL, md5=None)  # Its makers publish no checksum.
    index, photos = source / "metadata.csv", []
    for row in read_csv(index, ("img_filename", "y", "split", "place")):
        path = source / row["img_filename"]
        try:
            name = f"{SPLITS[row['split']]}/{CLASSES[row['y']]}/{PLACES[row['place']]}/{path.name}"
        except KeyError as error:
            raise InputError(f"{index} has the unknown code {error} for {path.name}.") from None
        photos.append((name, path))
    return photos


def part(photos: list[tuple[str, Path]], prefix: str) -> list[tuple[str, Path]]:
    return [(name, path) for name, path in photos if name.startswith(prefix + "/")]


def few(photos: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
    """200 training photos, of which 95% have the background that goes with their class."""
    rng = random.Random(0)
    return [x for group, n in FEW.items() for x in rng.sample(part(photos, f"train/{group}"), n)]


def twins(root: Path, first_classes: int) -> Layout:
    """CUB, with each test bird twice: on its own background, and on its one in Waterbirds."""
    train, test = data.load("cub", root, first_classes)
    assert test is not None
    yield from ((f"train/{n}", path) for n, path in zip(train.names, train.sources, strict=True))
    for name, path in zip(test.names, test.sources, strict=True):
        yield f"test/{path.parent.name}/own/{path.name}", path
        yield f"test/{path.parent.name}/swapped/{path.name}", root / ARCHIVE / name


def lay_out(folder: Path, photos: Layout) -> None:
    """The folder gets its name only once it is whole, and one that is there stays as it is."""
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(".part", f".{folder.name}", folder.parent) as scratch:
            for name, photo in photos:
                (target := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
                if target.exists():  # Writing to a hard link would change the original.
                    raise InputError(f"two photos would both become {folder / name}. Rename one.")
                try:
                    os.link(photo, target)  # A hard link takes no room.
                except OSError:
                    shutil.copyfile(photo, target)
            rename(Path(scratch, "new"), folder)
    show(str(folder))


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Download Waterbirds, and lay it out in groups.")
    add = parser.add_argument
    add("--data-dir", type=user_path, default="data", help="where it goes (default: data)")
    add("--studies", action="store_true", help="add one of 200 training photos (default: off)")
    add("--twins", action="store_true", help="add CUB on two backgrounds (default: off)")
    add("--first-classes", type=int, default=0, help="for --twins, as in train.py (default: all)")
    args = parser.parse_args(argv)
    root, photos = args.data_dir, waterbirds(args.data_dir)
    lay_out(root / "waterbirds", photos)
    if args.studies:
        lay_out(root / "waterbirds-200", few(photos) + part(photos, "test"))
    if args.twins:
        lay_out(root / "twins", twins(root, args.first_classes))


if __name__ == "__main__":
    main()
