"""The paper's five data sets: where each comes from, and how it lists its images."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchvision import datasets

from support import shapes
from support.console import note
from support.download import download
from support.layouts import Listing, class_folders, from_pairs, read_folder

OFFICIAL = {  # classes, training images, test images
    "cub": (200, 5994, 5794),
    "aircraft": (100, 6667, 3333),
    "cars": (196, 8144, 8041),
    "food101": (101, 75750, 25250),
    "cifar100": (100, 50000, 10000),
}
NAMES = (*OFFICIAL, "shapes")
ARCHIVES = {  # the folder that each unpacks to: its address, and its md5 if one is published
    "CUB_200_2011": (
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
    "fgvc-aircraft-2013b": (
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        None,
    ),
    "food-101": (
        "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
        "85eeb15f3717b99a5da872d97d918f87",
    ),
    "cifar-100-python": (
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
    ),
}


def read(dataset: str, data_dir: str | Path) -> tuple[Listing, Listing | None]:
    """The training and test images of whatever `--dataset` names."""
    if dataset == "shapes":
        return shapes.listings()
    if dataset not in OFFICIAL:
        root = Path(dataset).expanduser()
        if not root.is_dir():
            names = ", ".join(NAMES)
            raise FileNotFoundError(f"the dataset {root} is neither a folder nor one of {names}.")
        return read_folder(root)

    readers = dict(zip(OFFICIAL, (cub, aircraft, cars, food101, cifar100), strict=True))
    try:
        train, test = readers[dataset](Path(data_dir).expanduser())
    except (KeyError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the {dataset} files in {data_dir} are incomplete or damaged ({error}). "
            "Remove them, and fetch them again."
        ) from error
    for source in train.sources + test.sources:
        if isinstance(source, Path) and not source.is_file():
            raise FileNotFoundError(
                f"{source} is listed but missing, so {dataset} is incomplete. "
                "Remove its folder, and fetch it again."
            )
    counts = (len(train.classes), len(train.sources), len(test.sources))
    if counts != OFFICIAL[dataset]:
        has, wanted = ("{} classes and {:,} + {:,}".format(*c) for c in (counts, OFFICIAL[dataset]))
        note(f"this is not the official {dataset}: it has {has} images in place of {wanted}.")
    return train, test


def fetch(root: Path, name: str) -> Path:
    """Return root/name, downloaded and unpacked if need be. The work is done under temporary
    names, so the folder is whole or absent, whatever interrupts us or runs beside us."""
    url, md5 = ARCHIVES[name]
    folder, archive = root / name, root / url.rpartition("/")[2]
    if folder.is_dir():
        return folder
    ours = not archive.exists()
    if ours:
        download(url, archive, "md5", md5)
    try:
        if not ours and not datasets.utils.check_integrity(archive, md5):
            raise tarfile.TarError("wrong checksum")
        with tempfile.TemporaryDirectory(".part", name, root) as scratch:
            unpack(archive, Path(scratch))
            Path(scratch, name).rename(folder)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if not folder.is_dir():  # Otherwise another process got there first.
            damaged = isinstance(error, gzip.BadGzipFile) or not isinstance(error, OSError)
            advice = "Remove it" if damaged else "It has been kept. Fix that"
            raise OSError(f"can't unpack {archive} ({error}). {advice}, and try again.") from error
    if ours:
        archive.unlink(missing_ok=True)
    return folder


def unpack(archive: Path, folder: Path) -> None:
    """Plain files only, and none outside `folder`. Not every Python's `extractall` ensures that."""
    folder = folder.resolve()
    with tarfile.open(archive, "r:gz") as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder):
                raise tarfile.TarError(f"{member.name} would land outside the folder")
            if member.isfile() and (content := tar.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file)


def cub_table(folder: Path, name: str) -> dict[str, str]:
    """One of CUB's index files: an id, then a value, on each line."""
    lines = (folder / f"{name}.txt").read_text("utf-8-sig").splitlines()
    rows = [line.strip().split(maxsplit=1) for line in lines if line.strip()]
    return {row[0]: row[1] for row in rows}


def cub(root: Path) -> list[Listing]:
    folder = fetch(root, "CUB_200_2011")
    classes, files = cub_table(folder, "classes"), cub_table(folder, "images")
    labels, is_train = (
        cub_table(folder, "image_class_labels"),
        cub_table(folder, "train_test_split"),
    )
    number = {class_id: i for i, class_id in enumerate(classes)}
    pairs: dict[str, list[tuple[Path, int]]] = {"1": [], "0": []}
    for image_id, name in files.items():
        pairs[is_train[image_id]].append((folder / "images" / name, number[labels[image_id]]))
    return [from_pairs(part, list(classes.values()), folder / "images") for part in pairs.values()]


def listed(dataset: Any, root: Path, banner: int = 0) -> Listing:
    """With `loader=Path`, a torchvision dataset lists its files and opens none."""
    return from_pairs([dataset[i] for i in range(len(dataset))], dataset.classes, root, banner)


def aircraft(root: Path) -> list[Listing]:
    folder = fetch(root, "fgvc-aircraft-2013b")
    parts = [datasets.FGVCAircraft(root, part, loader=Path) for part in ("trainval", "test")]
    return [listed(part, folder, banner=20) for part in parts]  # a copyright notice


def food101(root: Path) -> list[Listing]:
    folder = fetch(root, "food-101")
    return [listed(datasets.Food101(root, part, loader=Path), folder) for part in ("train", "test")]


def cifar100(root: Path) -> list[Listing]:
    fetch(root, "cifar-100-python")
    parts = {part: datasets.CIFAR100(root, train=part == "train") for part in ("train", "test")}
    return [
        Listing(list(d.data), d.targets, d.classes, [f"{part}/{i}" for i in range(len(d))])
        for part, d in parts.items()
    ]


def cars(root: Path) -> list[Listing]:
    for folder in (root / "car_data" / "car_data", root / "car_data"):
        if (folder / "train").is_dir() and (folder / "test").is_dir():
            return [class_folders(folder / part, folder) for part in ("train", "test")]

    folder = root / "stanford_cars"
    labels = {"train": "devkit/cars_train_annos.mat", "test": "cars_test_annos_withlabels.mat"}
    needed = ["cars_train", "cars_test", "devkit/cars_meta.mat", *labels.values()]
    if missing := [name for name in needed if not (folder / name).exists()]:
        raise FileNotFoundError(
            f"Stanford Cars has no official download. Put class folders in {root / 'car_data'}"
            f"/train and /test, or add what {folder} lacks: {', '.join(missing)}."
        )
    if find_spec("scipy") is None:
        raise OSError(f"the labels in {folder} are MATLAB files, which need: pip install scipy")
    listings = []
    for part in labels:
        found = listed(datasets.StanfordCars(root, part, loader=Path), folder)
        doubled = folder / f"cars_{part}" / f"cars_{part}"  # as Kaggle's copy unzips
        if doubled.is_dir():
            found.sources[:] = [doubled / path.name for path in found.sources]
        listings.append(found)
    return listings
