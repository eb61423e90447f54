import gc
import shutil
import sys
import time
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from conftest import birds, fails, flags, make_photos, noise_photos, run
from PIL import Image

import data
import train


def test_litter_is_neither_class_nor_image(photos):
    for name in (
        ".ipynb_checkpoints/a.jpg",
        "__MACOSX/gull/._a.jpg",
        "gull/._a.jpg",
        ".DS_Store",
        "gull/Thumbs.db",
        "gull/notes.txt",
        "notes.txt",
        "docs/notes.txt",
        "gull/.ipynb_checkpoints/0-checkpoint.png",
    ):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("litter")
    shutil.copy(photos / "gull/0.png", photos / "gull/Möwe 1.JPG")
    split, test = data.load(str(photos))
    assert (split.classes, Counter(split.labels), test) == (
        ["gull", "tern", "wren"],
        {0: 8, 1: 7, 2: 7},
        None,
    )


@pytest.mark.parametrize("name", ["test", "val", "Test"])
def test_labels_are_matched_by_name(tmp_path, name):
    make_photos(tmp_path / "train", ["auk", "gull", "möwe"])
    make_photos(tmp_path / name, [unicodedata.normalize("NFD", "möwe")])
    assert data.load(".")[1].labels == [2] * 7
    make_photos(tmp_path / name, ["dodo"])
    with pytest.raises(ValueError, match="dodo"):
        data.load(".")


def test_a_class_may_be_called_train(tmp_path):
    make_photos(tmp_path, ["bus", "train"])
    assert data.load(".")[0].classes == ["bus", "train"]


@pytest.mark.parametrize(
    "first, second",
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training", "Test"),
        ("train", "eval"),
        ("trainSet", "valSet"),
        ("traindata", "testdata"),
        ("trainset", "validationset"),
        ("Train Images", "Validation"),
        ("birds-train-2024", "birds-test-2024"),
    ],
)
def test_splits_by_other_names(first, second, capsys):
    birds(f"set/{first}")
    birds(f"set/{second}", count=3)
    noise_photos("set/seg_pred")
    training, test = data.load("set")
    assert (training.classes, len(training), len(test)) == (["gull", "tern"], 20, 6)
    assert "seg_pred" in capsys.readouterr().err


@pytest.mark.parametrize(
    "classes",
    [
        ["contest", "train", "valley"],
        ["bullet_train", "test_tube"],
        ["bus", "test"],
        ["a", "b/c"],
        ["invalid/day1", "valid/day1"],
        ["test_negative/a", "test_positive/b"],
        ["bullet_train/day1", "bus/day1"],
    ],
)
def test_classes_that_only_sound_like_splits(classes):
    noise_photos(*(f"set/{name}" for name in classes))
    training, test = data.load("set")
    assert (training.classes, test) == ([name.partition("/")[0] for name in classes], None)


@pytest.mark.parametrize(
    "folders",
    [("train_images", "test_images"), ("train", "test"), ("images",), ("a_train", "test")],
)
def test_labels_in_a_csv_file_are_refused(folders):
    noise_photos(*(f"set/{name}" for name in folders))
    Path("set/train.csv").write_text("image,label")
    message = fails(train.main, *flags("set", "run"))
    assert "CSV" in message


@pytest.mark.parametrize(
    "roots",
    [
        ("train", "holdout"),
        ("test", "val"),
        ("a_train", "b_train"),
        (".", "test"),
        ("train_birds", "holdout_birds"),
        ("birds_train", "holdout"),
        ("learn_birds", "test_birds"),
    ],
)
def test_an_ambiguous_layout_says_what_was_found_and_what_to_type(roots):
    birds(*(f"set/{root}" for root in roots))
    with pytest.raises(ValueError, match=f"holds .*{roots[1]}.* or give --dataset set"):
        data.load("set")


def test_a_lone_split_beside_unlabelled_photos_is_not_a_class():
    birds("set/seg_train")
    noise_photos("set/seg_pred")
    with pytest.raises(ValueError, match="seg_train.*split"):
        data.load("set")


def test_an_unlabelled_test_folder_gives_way(capsys):
    birds("set/train")
    noise_photos("set/test")
    assert data.load("set")[1] is None
    birds("set/valid", count=2)
    train.main(flags("set", "run"))
    said = capsys.readouterr().err
    assert "class folders" in said
    assert "Scoring 4 images, such as valid/" in said and "(gull, tern)" in said


def test_photos_in_no_class_are_counted(capsys):
    birds("set")
    noise_photos("set", count=7)
    assert len(data.load("set")[0]) == 20
    assert "7 photos" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="links need special rights on Windows")
@pytest.mark.parametrize("targets", [["."], [".", "."], [".."]])
def test_a_link_loop_is_named(targets):
    birds("set")
    for i, target in enumerate(targets):
        Path(f"set/gull/again{i}").symlink_to(target)
    with pytest.raises(ValueError, match=r"again0.* again, through a link"):
        data.load("set")


@pytest.mark.skipif(sys.platform == "win32", reason="links need special rights on Windows")
def test_a_link_to_a_neighbour_is_no_loop():
    noise_photos("set/gull/2024", "set/tern")
    Path("set/gull/latest").symlink_to("2024")
    assert Counter(data.load("set")[0].labels) == {0: 20, 1: 10}


def test_listing_and_splitting_grow_linearly():
    def seconds(classes):
        for i in range(classes):
            (folder := Path(f"{classes}/{i}")).mkdir(parents=True)
            for j in range(5):
                (folder / f"{j}.jpg").touch()
        times = []
        for _ in range(3):
            began = time.process_time()
            split = data.load(str(classes))[0]
            split.hashes = split.names
            data.hold_out(split, 0.2, 0, set(), {})
            times.append(time.process_time() - began)
        return min(times)

    gc.disable()  # Its pauses depend on what other tests have left in memory.
    try:
        assert seconds(5000) < 20 * seconds(500)
    finally:
        gc.enable()


def test_no_class_or_file_vanishes_without_a_word(capsys):
    birds("set")
    Path("set/skua").mkdir()
    Image.new("RGB", (8, 8), "red").save("set/skua/a.jp2")
    Path("set/petrel").mkdir()
    for name in ("petrel/1.DNG", "petrel/2.dng", "gull/report.pdf"):
        Path("set", name).write_text("not a photo")
    split = data.load("set")[0]
    assert split.classes == ["gull", "skua", "tern"]
    assert split.picture(split.names.index("skua/a.jp2")).getpixel((0, 0)) == (255, 0, 0)
    said = capsys.readouterr().err
    assert "2 .dng, 1 .pdf" in said and "give no class: petrel." in said


def test_our_own_folders_never_become_classes():
    noise_photos("gull", "tern")
    for out in (None, "elsewhere/mine"):
        folder = run(".", out, freeze=2, augment=False)["out"]
        noise_photos(folder, "runs", "data/CUB_200_2011/images", count=1)
    assert data.load(".")[0].classes == ["gull", "tern"]


def test_a_users_class_may_have_one_of_those_names():
    noise_photos("set/runs", "set/cache", "set/data")
    assert data.load("set")[0].classes == ["cache", "data", "runs"]
