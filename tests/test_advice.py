"""What is checked, held out and said before a run starts."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import birds, fails, flags, make_photos, noise_photos, run
from PIL import Image

import data
import evaluate
import train
from settings import Settings

load_task = train._list_photos


def indices(task, part):
    return [task.train.names.index(name) for name in task.held_out[part]]


def test_tuning_never_touches_the_test_images(tmp_path):
    make_photos(tmp_path / "set" / "train")
    for path in make_photos(tmp_path / "set" / "test").rglob("*.png"):
        path.write_text("unreadable")
    assert run("set", "run", val_fraction=0.3)["count"] == 6
    task = load_task(Settings(dataset="set/train", val_fraction=0.3))
    assert sorted(task.learn + indices(task, "val") + indices(task, "test")) == list(range(21))


@pytest.mark.parametrize("split_seed", range(3))
def test_copies_stay_on_one_side_of_our_split(split_seed):
    birds("set")
    for path in list(Path("set").glob("*/*.jpg")):
        shutil.copy(path, path.with_stem(path.stem + " (1)"))
    shutil.copy("set/gull/000.jpg", "set/tern/mislabelled.jpg")
    task = load_task(Settings(dataset="set", val_fraction=0.25, split_seed=split_seed))
    parts = task.learn, indices(task, "test"), indices(task, "val")
    sides = [{task.train.sources[i].read_bytes() for i in part} for part in parts]
    assert [len(side) for side in sides] == [12, 4, 4] and len(set().union(*sides)) == 20
    assert sum(map(len, parts)) == 41


def test_copies_across_a_users_split_are_counted(capsys):
    birds("set/train", "set/test")
    for i in range(3):
        shutil.copy(f"set/train/gull/00{i}.jpg", f"set/test/gull/other{i}.jpg")
    run("set", "run")
    assert "3 of the 23 scored images" in capsys.readouterr().err


def test_every_broken_photo_is_named_before_any_work(capsys):
    birds("set/train", "set/test")
    broken = [
        Path("set", n) for n in ("train/gull/001.jpg", "train/tern/002.jpg", "test/tern/003.jpg")
    ]
    for path in broken:
        path.write_bytes(path.read_bytes()[:-400])
    assert "3 photos can't be read" in fails(train.main, *flags("set", "run"))
    said = capsys.readouterr().err
    assert all(str(path) in said for path in broken) and not Path("run").exists()


def test_a_photo_is_decoded_for_checking_only_once(photos, monkeypatch):
    load_task(Settings(dataset=str(photos)))
    data.draw_shape(999)[0].save(photos / "gull" / "0.png")
    monkeypatch.setattr(data, "read_image", read := Mock())
    load_task(Settings(dataset=str(photos), crop=0))
    assert [call.args for call in read.call_args_list] == [(photos / "gull" / "0.png", 1)]


def test_a_named_data_set_is_not_decoded(monkeypatch):
    birds("data/car_data/train", "data/car_data/test")
    monkeypatch.setattr(data, "read_image", Mock(side_effect=AssertionError))
    assert len(set(load_task(Settings(dataset="cars")).hashes.values())) == 40


def test_other_photos_under_the_old_names_are_no_way_to_resume(checkpoint, photos):
    data.draw_shape(999)[0].save(photos / "tern" / "3.png")
    message = fails(train.main, *flags(photos, checkpoint.parent, resume=True))
    assert "1 changed, such as tern/3.png" in message


def test_resuming_checks_hashes_and_decodes_nothing(checkpoint, photos, monkeypatch):
    monkeypatch.setattr(data, "read_image", Mock(side_effect=AssertionError))
    s = Settings(dataset=str(photos), out=str(checkpoint.parent), resume=True, cache=False)
    assert len(load_task(s).hashes) == 21


def test_stray_bytes_in_the_memo_do_no_harm(photos):
    Path("cache").mkdir()
    Path("cache/readable.txt").write_bytes(b"\xff\xfe\x81\0 junk")
    assert len(load_task(Settings(dataset=str(photos))).hashes) == 21


def test_a_classs_split_depends_on_that_class_alone():
    def held_out():
        parts = load_task(Settings(dataset="set", val_fraction=0.25)).held_out
        return {part: [n for n in names if n.startswith("tern")] for part, names in parts.items()}

    birds("set", count=20)
    before = held_out()
    noise_photos("set/auk", "set/gull/more")
    assert held_out() == before and [len(names) for names in before.values()] == [4, 4]


def test_photos_under_two_labels_are_counted_and_named(capsys):
    birds("set")
    for i in range(8):
        shutil.copy(f"set/gull/00{i}.jpg", f"set/tern/copy{i}.jpg")
    run("set", "run")
    evaluate.main(["run"])
    training, scoring = (s for s in capsys.readouterr().err.splitlines() if "than one class" in s)
    assert "8 photos" in training and "gull/007.jpg = tern/copy7.jpg" in training
    assert " = tern/copy" in scoring


def test_a_class_of_copies_is_refused():
    birds("set")
    shutil.move(shutil.copytree("set", "backup"), "set/other birds")
    assert "class other birds is also in another" in fails(train.main, *flags("set", "run"))


@pytest.mark.parametrize("extra", [0, 14])
def test_uneven_classes_get_a_note(photos, capsys, extra):
    noise_photos(photos / "gull", count=extra)
    load_task(Settings(dataset=str(photos)))
    expected = "wren has 7 photos, and gull has 21. Try --logit-adjustment"
    assert (expected in capsys.readouterr().err) == bool(extra)


@pytest.mark.parametrize("size, crop", [((96, 64), 0.875), ((64, 256), 0), ((64, 256), 0.875)])
def test_a_crop_that_drops_half_gets_a_note(photos, capsys, size, crop):
    for path in photos.rglob("*.png"):
        Image.open(path).resize(size).save(path)
    load_task(Settings(dataset=str(photos), crop=crop))
    assert ("--crop 0" in capsys.readouterr().err) == (size == (64, 256) and crop > 0)


@pytest.mark.parametrize("freeze", [0, 1])
def test_with_no_crop_a_class_at_one_end_is_learned_scored_and_labelled(capsys, freeze):
    for colour in ("red", "blue"):
        Path("set", colour).mkdir(parents=True)
        for i in range(20):
            picture = Image.new("RGB", (256, 64), (110 + i,) * 3)
            picture.paste(colour, (0, 0, 64, 64) if i % 2 else (192, 0, 256, 64))
            picture.save(f"set/{colour}/{i}.png")
    recipe = {"variant": "cls", "augment": False, "epochs": 15, "freeze": freeze}
    assert run("set", "cropped", **recipe)["top1"] < 80
    assert run("set", "whole", crop=0, **recipe)["top1"] == 100
    evaluate.main(["whole", "set/red"])
    assert capsys.readouterr().out.count(".png: red") == 20
