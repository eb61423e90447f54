import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import birds, fails, flags, make_photos, run

import data
import train
from settings import Settings
from support.task import load_task


def test_tuning_never_touches_the_test_images(tmp_path):
    make_photos(tmp_path / "set" / "train")
    for path in make_photos(tmp_path / "set" / "test").rglob("*.png"):
        path.write_text("unreadable")
    assert run("set", "run", val_fraction=0.3)["count"] == 6
    task = load_task(Settings(dataset="set/train", val_fraction=0.3))
    assert sorted(task.learn + task.held_out["val"] + task.held_out["test"]) == list(range(21))


@pytest.mark.parametrize("split_seed", range(3))
def test_copies_stay_on_one_side_of_our_split(split_seed):
    birds("set")
    for path in list(Path("set").glob("*/*.jpg")):
        shutil.copy(path, path.with_stem(path.stem + " (1)"))
    shutil.copy("set/gull/000.jpg", "set/tern/mislabelled.jpg")
    task = load_task(Settings(dataset="set", val_fraction=0.25, split_seed=split_seed))
    parts = task.learn, task.held_out["test"], task.held_out["val"]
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
    load_task(Settings(dataset=str(photos)))
    assert [call.args for call in read.call_args_list] == [(photos / "gull" / "0.png",)]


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
