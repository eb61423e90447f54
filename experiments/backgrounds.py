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
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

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
Layout = Iterable[tuple[str, Path | Image.Image]]  # each photo's place in a new folder, and itself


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


def few(photos: list[tuple[str, Path]], draw: int) -> list[tuple[str, Path]]:
    """200 training photos, of which 95% have the background that goes with their class."""
    rng = random.Random(draw)
    return [x for group, n in FEW.items() for x in rng.sample(part(photos, f"train/{group}"), n)]


def twins(root: Path) -> Layout:
    """CUB, with each test bird twice: on its own background, and on its one in Waterbirds."""
    train, test = data.load("cub", root)
    assert test is not None
    yield from ((f"train/{n}", path) for n, path in zip(train.names, train.sources, strict=True))
    for name, path in zip(test.names, test.sources, strict=True):
        yield f"test/{path.parent.name}/own/{path.name}", path
        yield f"test/{path.parent.name}/swapped/{path.name}", root / ARCHIVE / name


def cars_on_food(root: Path) -> Iterator[tuple[str, Image.Image]]:
    """A shortcut where the patches do help: each class of car stands on one kind of dish, nine
    times in ten. Every fourth training car is scored, on its usual dish and on another. No test
    photo of either data set is used, and no dish is used both for training and for scoring."""
    cars, food, rng = data.load("cars", root)[0], data.load("food101", root)[0], random.Random(0)
    kinds = len(food.classes)
    dishes = [[i for i, label in enumerate(food.labels) if label == k] for k in range(kinds)]

    def pasted(car: int, kind: int, scored: bool) -> Image.Image:
        picture = food.picture(rng.choice(dishes[kind][scored::2])).resize((256, 256))
        picture.paste(
            cars.picture(car).resize((176, 128)), (rng.randint(20, 60), rng.randint(44, 84))
        )
        return picture

    for i, label in enumerate(cars.labels):
        usual, other = label % kinds, (label + rng.randrange(1, kinds)) % kinds
        name = cars.classes[label].replace("/", "-")
        if i % 4:
            yield f"train/{name}/{i}.png", pasted(i, usual if rng.random() < 0.9 else other, False)
        else:
            yield f"test/{name}/usual/{i}.png", pasted(i, usual, True)
            yield f"test/{name}/other/{i}.png", pasted(i, other, True)


def lay_out(folder: Path, photos: Layout) -> None:
    """The folder gets its name only once it is whole, and one that is there stays as it is."""
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(".part", f".{folder.name}", folder.parent) as scratch:
            for name, photo in photos:
                (target := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
                if target.exists():  # Writing to a hard link would change the original.
                    raise InputError(f"two photos would both become {folder / name}. Rename one.")
                if isinstance(photo, Image.Image):
                    photo.save(target)
                    continue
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
    add("--studies", action="store_true", help="add the studies' smaller folders (default: off)")
    add("--twins", action="store_true", help="add CUB on two backgrounds (default: off)")
    add("--cars-on-food", action="store_true", help="add our own shortcut (default: off)")
    args = parser.parse_args(argv)
    root, photos = args.data_dir, waterbirds(args.data_dir)
    lay_out(root / "waterbirds", photos)
    if args.studies:  # A folder that has val/ and no test/ is scored on val/.
        lay_out(root / "waterbirds-200", few(photos, 0) + part(photos, "test"))
        lay_out(root / "waterbirds-val", part(photos, "train") + part(photos, "val"))
        for draw in range(1, 6):
            lay_out(root / f"waterbirds-val-200-{draw}", few(photos, draw) + part(photos, "val"))
    if args.twins:
        lay_out(root / "twins", twins(root))
    if args.cars_on_food:
        lay_out(root / "cars-on-food", cars_on_food(root))


if __name__ == "__main__":
    main()
