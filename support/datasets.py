"""The paper's five data sets: where each comes from, and how it lists its images."""

from importlib.util import find_spec
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from torchvision import datasets

from support import download, shapes
from support.console import note, some
from support.errors import InputError
from support.files import hash_file
from support.flags import quoted
from support.image_folders import Rows, class_folders, csv_advice, read_folder, row

OFFICIAL = {  # classes, training images, test images
    "cub": (200, 5994, 5794),
    "aircraft": (100, 6667, 3333),
    "cars": (196, 8144, 8041),
    "food101": (101, 75750, 25250),
    "cifar100": (100, 50000, 10000),
}
NAMES = (*OFFICIAL, "shapes", "decoys")
Found = tuple[list[str], Rows, Rows]  # the classes, the training images and any test images
MARKS = {  # A user may mistake these folders for their own. Each is known by one of its files.
    "cub": ("CUB_200_2011", "image_class_labels.txt"),
    "aircraft": ("fgvc-aircraft-2013b", "data/variants.txt"),
    "cars": ("stanford_cars", "devkit/cars_meta.mat"),
    "food101": ("food-101", "meta/train.json"),
}
CARS_LABELS = "b0a2b23655a3edd16d84508592a98d10"
ARCHIVES = {  # the folder that each unpacks to: its address, and its md5
    "CUB_200_2011": (
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
    "fgvc-aircraft-2013b": (
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        "d4acdd33327262359767eeaa97a4f732",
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


def read(dataset: str, data_dir: str | Path) -> Found:
    """The training and test images of whatever `--dataset` names."""
    if dataset in ("shapes", "decoys"):
        return drawn(dataset)
    root = Path(data_dir if dataset in OFFICIAL else dataset).expanduser()
    for name, (folder, mark) in MARKS.items():
        inside = (root / mark).is_file()
        if inside or (dataset not in OFFICIAL and (root / folder / mark).is_file()):
            raise InputError(
                f"{root} holds the data set {name}. Give --dataset {name} --data-dir "
                + quoted(root.resolve().parent if inside else root)
            )
    if dataset not in OFFICIAL:
        if not root.is_dir():
            names = ", ".join(NAMES)
            raise FileNotFoundError(f"the dataset {root} is neither a folder nor one of {names}.")
        train, test = read_folder(root)
        return sorted({label for _, _, label in train}), train, test

    readers = dict(zip(OFFICIAL, (cub, aircraft, cars, food101, cifar100), strict=True))
    try:
        classes, train, test = readers[dataset](root)
    except (KeyError, IndexError, RuntimeError, JSONDecodeError, UnicodeError) as error:
        raise InputError(
            f"the {dataset} files in {data_dir} are incomplete or damaged ({error}). "
            "Remove them, and fetch them again."
        ) from error
    for _, source, _ in train + test:
        if isinstance(source, Path) and not source.is_file():
            raise FileNotFoundError(
                f"{source} is listed but missing, so {dataset} is incomplete. "
                "Remove its folder, and fetch it again."
            )
    counts = (len(classes), len(train), len(test))
    if counts != OFFICIAL[dataset]:
        has, wanted = ("{} classes and {:,} + {:,}".format(*c) for c in (counts, OFFICIAL[dataset]))
        note(f"this is not the official {dataset}: it has {has} images in place of {wanted}.")
    return classes, train, test


def first(count: int, dataset: str, classes: list[str], train: Rows, test: Rows) -> Found:
    """A slice of a named data set: its first `count` classes, in both splits."""
    if dataset not in NAMES:
        raise InputError(f"first_classes is only for {', '.join(NAMES)}. Leave it out.")
    if not 2 <= count <= len(classes):
        raise InputError(f"first_classes must be from 2 to {len(classes)} for {dataset}.")
    kept = set(classes[:count])
    train, test = ([row for row in rows if row[2] in kept] for rows in (train, test))
    return classes[:count], train, test


def class_numbers(names: list[str], labels: list[str], classes: list[str]) -> list[int]:
    """The place of each photo's label in `classes`. A folder's name can't hold a slash, so the car
    that one layout of Stanford Cars calls "Ram C/V" is "Ram C-V" in the other."""
    number = {name.replace("/", "-"): i for i, name in enumerate(classes)}
    for name, label in zip(names, labels, strict=True):
        if label.replace("/", "-") not in number:
            raise InputError(
                f"{name} is of class {label!r}, which is not among the training classes. "
                "Rename or remove its folder."
            )
    return [number[label.replace("/", "-")] for label in labels]


def wrong_classes(dataset: str, classes: list[str], expected: int) -> str:
    return (
        f"expected {expected or 'at least 2'} classes, but {dataset} has {len(classes)}: "
        f"{some(classes)}. Each class needs a folder directly in --dataset, or in its train/."
    ) + csv_advice(Path(dataset).expanduser())


def drawn(dataset: str) -> Found:
    """A drawn picture's source is its seed. A decoy's has its tint too, which decides its group."""
    classes, rows = list(shapes.SHAPES), Rows()
    for seed in range(5000 if dataset == "shapes" else 6000):
        name = classes[label := seed % len(classes)]
        if dataset == "shapes":
            rows.append((f"shapes/{seed}", seed, name))
        else:
            tint = shapes.decoy_tint(seed, training=seed < 4000)
            group = "usual" if tint == label else "other"
            rows.append((f"decoys/{name}/{group}/{seed}", (seed, tint), name))
    return classes, rows[:4000], rows[4000:]


def fetch(root: Path, name: str) -> Path:
    """Return root/name, downloaded and unpacked if need be."""
    if not (root / name).is_dir():
        download.fetch(root / name, *ARCHIVES[name])
    return root / name


def cub_table(folder: Path, name: str) -> dict[str, str]:
    """One of CUB's index files: an id, then a value, on each line."""
    lines = (folder / f"{name}.txt").read_text("utf-8-sig").splitlines()
    rows = [line.strip().split(maxsplit=1) for line in lines if line.strip()]
    return {row[0]: row[1] for row in rows}


def cub(root: Path) -> Found:
    folder = fetch(root, "CUB_200_2011")
    classes, images = cub_table(folder, "classes"), folder / "images"
    labels = cub_table(folder, "image_class_labels")
    is_train = cub_table(folder, "train_test_split")
    rows: dict[str, Rows] = {"1": [], "0": []}
    for image_id, name in cub_table(folder, "images").items():
        rows[is_train[image_id]].append((name, images / name, classes[labels[image_id]]))
    return list(classes.values()), rows["1"], rows["0"]


def listed(kind: Any, folder: Path, parts: tuple[str, str] = ("train", "test")) -> Found:
    """With `loader=Path`, a torchvision dataset lists its files and opens none."""
    both = [kind(folder.parent, part, loader=Path) for part in parts]
    train, test = ([row(path, folder, d.classes[label]) for path, label in d] for d in both)
    return both[0].classes, train, test


def aircraft(root: Path) -> Found:
    return listed(datasets.FGVCAircraft, fetch(root, "fgvc-aircraft-2013b"), ("trainval", "test"))


def food101(root: Path) -> Found:
    return listed(datasets.Food101, fetch(root, "food-101"))


def cifar100(root: Path) -> Found:
    fetch(root, "cifar-100-python")
    rows = {}
    for part in ("train", "test"):
        d = datasets.CIFAR100(root, train=part == "train")
        rows[part] = [(f"{part}/{i}", d.data[i], d.classes[d.targets[i]]) for i in range(len(d))]
    return d.classes, rows["train"], rows["test"]


def cars(root: Path) -> Found:
    for folder in (root / "car_data" / "car_data", root / "car_data"):
        if (folder / "train").is_dir() and (folder / "test").is_dir():
            train, test = (class_folders(folder / part, folder) for part in ("train", "test"))
            return sorted({label for _, _, label in train}), train, test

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
    if hash_file(folder / labels["test"], "md5") != CARS_LABELS:  # Wrong ones circulate.
        note(
            f"{folder / labels['test']} is not the official file of test labels, whose md5 is "
            f"{CARS_LABELS}. If its labels differ, the score means nothing."
        )
    classes, train, test = listed(datasets.StanfordCars, folder)
    for part, rows in ("cars_train", train), ("cars_test", test):
        if (doubled := folder / part / part).is_dir():  # as Kaggle's copy unzips
            rows[:] = [(name, doubled / path.name, label) for name, path, label in rows]
    return classes, train, test
