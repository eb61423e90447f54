import hashlib
import io
import pickle
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.io
import torch
from conftest import ROOT, as_json, fails, flags, noise_photos, run
from PIL import Image
from torchvision import datasets

import data
import train as training
from support import datasets as named
from support import download


@pytest.mark.parametrize(
    "name, counts",
    [("cub", (50, 1500, 1389)), ("cars", (40, 1106, 534)), ("food101", (10, 1000, 750))],
)
def test_real_slices(real_data, capsys, name, counts):
    train, test = data.load(name, real_data)
    assert (len(train.classes), len(train), len(test)) == counts
    assert f"not the official {name}" in capsys.readouterr().err
    assert not set(train.sources) & set(test.sources)
    for split in (train, test):
        assert [p.parent.name for p in split.sources] == [split.classes[i] for i in split.labels]
        assert split.picture(0).mode == "RGB"


def test_real_class_folders(real_data):
    train, test = data.load(str(real_data / "cifar100_folders"))
    assert (len(train.classes), len(train), len(test)) == (100, 2000, 1000)


def copy_labels(real_data, name, tmp_path):
    for path in (real_data / "annotations_only" / name).rglob("*.*"):
        target = tmp_path / path.relative_to(real_data / "annotations_only")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
    return tmp_path / name


def test_aircraft_with_its_real_labels(real_data, tmp_path, capsys):
    folder = copy_labels(real_data, "fgvc-aircraft-2013b", tmp_path) / "data"
    (folder / "images").mkdir()
    with pytest.raises(FileNotFoundError, match="aircraft is incomplete"):
        data.load("aircraft", tmp_path)
    for line in (folder / "images_box.txt").read_text().splitlines():
        (folder / "images" / f"{line.split()[0]}.jpg").touch()
    train, test = data.load("aircraft", tmp_path)
    assert (len(train.classes), len(train), len(test)) == (100, 6667, 3333)
    assert capsys.readouterr().err == ""
    listed = (folder / "images_variant_test.txt").read_text().splitlines()
    assert [
        f"{p.stem} {test.classes[i]}" for p, i in zip(test.sources, test.labels, strict=True)
    ] == listed

    photo = Image.new("L", (50, 60), 255)
    photo.paste(0, (0, 40, 50, 60))
    photo.save(test.sources[0], "PNG")
    assert test.picture(0).size == (50, 40) and np.asarray(test.picture(0)).min() == 255


def test_cars_with_its_real_labels(real_data, tmp_path, monkeypatch, capsys):
    folder = copy_labels(real_data, "stanford_cars", tmp_path)
    with pytest.raises(FileNotFoundError, match="no official download.*car_data.*cars_train"):
        data.load("cars", tmp_path)
    for part, count in ("cars_train", 8144), ("cars_test", 8041):
        (folder / part).mkdir()
        for i in range(count):
            (folder / part / f"{i + 1:05}.jpg").touch()
    train, test = data.load("cars", tmp_path)
    truth = scipy.io.loadmat(folder / "cars_test_annos_withlabels.mat")["annotations"]["class"][0]
    assert (len(train.classes), len(train)) == (196, 8144)
    assert test.labels == [label.item() - 1 for label in truth]

    assert capsys.readouterr().err == ""
    official = (path := folder / "cars_test_annos_withlabels.mat").read_bytes()
    annotations = scipy.io.loadmat(path)["annotations"]
    annotations["class"] = np.roll(annotations["class"], 1)
    scipy.io.savemat(path, {"annotations": annotations})
    data.load("cars", tmp_path)
    assert hashlib.md5(official).hexdigest() in capsys.readouterr().err
    path.write_bytes(official)

    for part in ("cars_train", "cars_test"):  # Kaggle's copy doubles both folders.
        (folder / part).rename(folder / "inner")
        (folder / part).mkdir()
        (folder / "inner").rename(folder / part / part)
    doubled = data.load("cars", tmp_path)[1]
    assert (doubled.labels, doubled.sources[0].parent) == (test.labels, folder / part / part)
    (folder / "cars_test_annos_withlabels.mat").rename("labels.mat")
    with pytest.raises(FileNotFoundError, match=r"lacks: cars_test_annos_withlabels\.mat\.$"):
        data.load("cars", tmp_path)
    shutil.move("labels.mat", folder / "cars_test_annos_withlabels.mat")
    monkeypatch.setattr(named, "find_spec", lambda name: None)
    with pytest.raises(OSError, match="pip install scipy"):
        data.load("cars", tmp_path)


def serve(server, monkeypatch, name, files, with_sum=True):
    folder, address = server
    with tarfile.open(folder / "a.tgz", "w:gz") as tar:
        for path, content in files.items():
            (info := tarfile.TarInfo(f"{name}/{path}")).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    md5 = hashlib.md5((folder / "a.tgz").read_bytes()).hexdigest() if with_sum else None
    monkeypatch.setitem(named.ARCHIVES, name, (f"{address}/a.tgz", md5))
    return folder / "a.tgz"


CUB = {
    "classes.txt": b"1 gull\n2 tern\n",
    "images.txt": b"1 a.jpg\r\n2 b.jpg\r\n3 c.jpg\r\n\r\n",
    "image_class_labels.txt": b"3 2\n1 2\n2 1\n",
    "train_test_split.txt": b"1 1\n2 1\n3 0\n",
    **{f"images/{name}.jpg": np.random.default_rng(0).bytes(9999) for name in "abc"},
}


@pytest.mark.parametrize("lost", [5, 15_000])  # Only gzip's own check sees the first.
@pytest.mark.parametrize("with_sum", [True, False])
def test_a_cut_download_is_never_taken_for_a_whole_one(
    server, monkeypatch, tmp_path, with_sum, lost
):
    archive = serve(server, monkeypatch, "CUB_200_2011", CUB, with_sum)
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-lost])
    with pytest.raises((OSError, ValueError), match="a.tgz"):
        data.load("cub")
    assert not list((tmp_path / "data").glob("CUB*"))
    if not with_sum and lost > 5:  # This one was cut too early to look like an archive at all.
        (tmp_path / "data" / "a.tgz").unlink(missing_ok=True)

    archive.write_bytes(whole)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(data.load, ["cub"] * 3))
    assert all((train.labels, test.names) == ([1, 0], ["c.jpg"]) for train, test in results)
    assert [path.name for path in (tmp_path / "data").glob("[!.]*")] == ["CUB_200_2011"]


def test_an_archive_put_there_by_hand_is_used(server, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    serve(server, monkeypatch, "CUB_200_2011", CUB).rename(tmp_path / "data" / "a.tgz")
    assert data.load("cub")[0].classes == ["gull", "tern"]


def test_a_half_extracted_food101_is_refused(tmp_path):
    (tmp_path / "food-101" / "images").mkdir(parents=True)
    with pytest.raises(ValueError, match="incomplete"):
        data.load("food101", tmp_path)


def test_cifar100(server, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), np.uint8)
    batch = pickle.dumps({"data": pixels, "fine_labels": [1, 0]})
    meta = pickle.dumps({"fine_label_names": ["apple", "bear"]})
    serve(server, monkeypatch, "cifar-100-python", {"train": batch, "test": batch, "meta": meta})
    for part in ("train", "test"):
        monkeypatch.setattr(
            datasets.CIFAR100, f"{part}_list", [[part, hashlib.md5(batch).hexdigest()]]
        )
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", hashlib.md5(meta).hexdigest())
    test = data.load("cifar100")[1]
    assert (test.labels, test.classes) == ([1, 0], ["apple", "bear"])
    assert test.picture(1).getpixel((0, 0)) == tuple(pixels[1, ::1024])
    assert run("cifar100", "run")["count"] == 2


def test_a_verified_archive_outlives_a_failure_to_unpack(server, monkeypatch):
    served = serve(server, monkeypatch, "CUB_200_2011", CUB)

    def refuse(old, new, rename=download.rename):
        if old.is_file():
            return rename(old, new)
        raise PermissionError("a virus scanner has the folder open")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="scanner.*has been kept"):
        patch.setattr(download, "rename", refuse)
        data.load("cub")
    served.unlink()
    assert data.load("cub")[0].classes == ["gull", "tern"]


def test_unpacking_needs_no_extraction_filter_and_stays_inside(server, monkeypatch, tmp_path):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # Debian 12's takes no `filter`.
    download.unpack(serve(server, monkeypatch, "set", {"a/b.txt": b"hello"}), tmp_path / "out")
    assert (tmp_path / "out/set/a/b.txt").read_text() == "hello"
    with pytest.raises(tarfile.TarError, match="outside"):
        download.unpack(serve(server, monkeypatch, "set", {"../../b.txt": b""}), tmp_path / "out")
    assert not (tmp_path / "b.txt").exists()


@pytest.mark.slow
def test_importing_reads_none_of_torchvisions_private_names():
    code = (
        "from torchvision import datasets as d; "
        "d.FGVCAircraft = d.Food101 = d.CIFAR100 = None; import train"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    "dataset, data_dir",
    [("here/CUB_200_2011", "data"), ("here", "data"), ("cub", "here/CUB_200_2011")],
)
def test_cubs_own_folder_in_the_wrong_flag_says_what_to_type(tmp_path, dataset, data_dir):
    noise_photos("here/CUB_200_2011/images/gull", "here/CUB_200_2011/segmentations/gull")
    (tmp_path / "here/CUB_200_2011/image_class_labels.txt").touch()
    with pytest.raises(ValueError, match="Give --dataset cub --data-dir .*here$"):
        data.load(dataset, data_dir)


def test_a_car_is_the_same_class_in_both_layouts(capsys):
    noise_photos(*(f"data/car_data/{p}/{n}" for p in ("train", "test") for n in ("Ram C-V", "Z4")))
    scores = run("cars", "run")
    saved = torch.load("run/ckpt.pt")
    torch.save(saved | {"classes": ["Ram C/V", "Z4"]}, "other.pt")
    assert as_json(capsys, "other.pt")["top1"] == scores["top1"]
    assert named.class_numbers(["a.jpg"], ["Ram C/V"], ["Z4", "Ram C-V"]) == [1]


def test_the_first_classes_are_trained_and_scored_alone(photos, capsys):
    noise_photos(*(f"data/car_data/{part}/{n}" for part in ("train", "test") for n in "abc"))
    for split in data.load("cars", "data", 2):
        assert (split.classes, len(split), set(split.labels)) == (["a", "b"], 20, {0, 1})
    assert run("cars", "run", first_classes=2)["count"] == as_json(capsys, "run")["count"] == 20
    assert "from 2 to 3" in fails(training.main, *flags("cars", "more", first_classes=4))
    assert "only for cub" in fails(training.main, *flags(photos, "own", first_classes=2))
