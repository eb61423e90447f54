"""Which photos are learned from, held out and left out, so that no score is too high."""

import random
import re
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import (
    as_json,
    as_version_1,
    birds,
    fails,
    flags,
    held_out,
    labelled,
    make_photos,
    noise_photos,
    plan,
    rate,
    run,
)
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import minimum_spanning_tree

import data
import train
from own_photos import leakage, versions
from support.shapes import draw_shape


def split(dataset, **settings):
    """The names of the photos that a new run learns from, and of those that it sets aside."""
    photos = train.choose_photos(*plan(flags(dataset, None, **settings)))
    return {"learn": photos.learn.names, "scored": photos.scored.names, **photos.record["held_out"]}


def test_hold_out_is_stratified_and_seeded():
    photos = labelled([0] * 50 + [1] * 10 + [2] * 2 + [3], "abcd")
    photos.sources = list(range(63))
    held, again, other = (data.hold_out(photos, 0.2, seed, set(), {}) for seed in (0, 0, 1))
    assert Counter(photos.without({*photos.hashes} - held).labels) == {0: 10, 1: 2, 2: 1}
    assert held == again != other


def test_tuning_never_touches_the_test_images(tmp_path):
    make_photos(tmp_path / "set" / "train")
    for path in make_photos(tmp_path / "set" / "test").rglob("*.png"):
        path.write_text("unreadable")
    assert run("set", "run", val_fraction=0.3)["count"] == 6
    parts = split("set/train", val_fraction=0.3)
    assert [len(parts[part]) for part in ("learn", "val", "test")] == [12, 6, 3]
    assert len(set().union(*parts.values())) == 21


def test_a_classs_split_depends_on_that_class_alone():
    def terns():
        parts = split("set", val_fraction=0.25)
        return [
            [name for name in parts[part] if name.startswith("tern")] for part in ("test", "val")
        ]

    birds("set", count=20)
    before = terns()
    noise_photos("set/auk", "set/gull/more")
    assert terns() == before and [len(names) for names in before] == [4, 4]


def write_versions(photo, stem):
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    views = (
        photo,
        ImageOps.mirror(photo),
        photo.reduce(2),
        photo.rotate(8),
        ImageEnhance.Brightness(photo).enhance(1.2),
    )
    for number, view in enumerate(views):
        view.save(f"{stem} {number}.jpg", quality=85)
    photo.save(f"{stem} rated.jpg", quality=85, comment="five stars")
    shutil.copy(f"{stem} 0.jpg", f"{stem} copy.jpg")


def originals(parts):
    return [{name.split(" ")[0] for name in parts[part]} for part in ("learn", "test", "val")]


@pytest.mark.parametrize("split_seed", range(3))
def test_versions_of_one_photo_stay_on_one_side(split_seed):
    birds("first")
    for path in Path("first").glob("*/*"):
        write_versions(Image.open(path), f"set/{path.parent.name}/{path.stem}")
    sides = originals(split("set", val_fraction=0.25, split_seed=split_seed))
    assert [len(side) for side in sides] == [12, 4, 4] and len(set().union(*sides)) == 20


def test_versions_of_real_birds_stay_on_one_side(real_data):
    for folder in sorted((real_data / "CUB_200_2011/images").iterdir())[28:43]:
        for number, path in enumerate(sorted(folder.iterdir())[:10]):
            write_versions(Image.open(path).convert("RGB"), f"set/{folder.name}/{number}")
    learn, test, _ = originals(split("set"))
    assert not learn & test and len(test) == 30


def test_distinct_scans_that_look_alike_still_give_a_fifth():
    birds("noise", count=41)
    scanner = Image.open("noise/gull/040.jpg")
    for path in Path("noise").glob("*/0[0-3]*"):
        Path("set", path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.blend(scanner, Image.open(path), 0.1).save(f"set/{path.parent.name}/{path.stem}.png")
    assert Counter(name[:4] for name in split("set")["test"]) == {"gull": 8, "tern": 8}


def test_every_twin_is_found_in_a_class_that_is_far_larger_than_the_shortlist():
    first = np.random.default_rng(0).standard_normal((1000, 30, 192)).astype(np.float16)
    twins = first[:, ::-1] + 0.2 * first[:, 15:16].astype(np.float16)
    twins[:, 3] = first[:, 0]  # It matches only once it is turned, but is roughly like it anyway.
    twins[:, 0] = first[:, 0] + first[:, 1]
    assert versions.originals([*first, *twins]) == [*range(1000)] * 2


def write_digits(folder, count):
    """Simple pictures, all distinct, and many of them nearly alike."""
    Path(folder).mkdir(parents=True)
    rng = random.Random(folder)
    for i in range(count):
        corners = [(7, 6), (21, 6), (16, 14), (12, 24)] if "7" in folder else [(14, 4), (14, 24)]
        slant, picture = rng.gauss(0, 0.25), Image.new("L", (112, 112))
        moved = [(x + slant * (14 - y) + rng.gauss(0, 1), y + rng.gauss(0, 1)) for x, y in corners]
        ImageDraw.Draw(picture).line([(4 * x, 4 * y) for x, y in moved], 255, rng.randint(6, 14))
        picture.reduce(4).save(f"{folder}/{i}.png")


def test_the_distinct_pictures_of_a_crowded_class_are_kept():
    for name in "17":
        write_digits(f"set/train/{name}", 400)
        write_digits(f"set/test/{name}", 100)
    assert len(split("set")["learn"]) > 0.97 * 800
    assert Counter(name[0] for name in split("set/train")["test"]) == {"1": 80, "7": 80}


def test_so_are_those_of_a_small_crowded_class():
    for name in "17":
        write_digits(f"set/{name}", 25)
    assert Counter(name[0] for name in split("set")["test"]) == {"1": 5, "7": 5}


def test_a_straightened_photo_stays_with_its_original():
    birds("first", count=20)
    for path in Path("first").glob("*/*"):
        (folder := Path("set", path.parent.name)).mkdir(parents=True, exist_ok=True)
        photo = Image.open(path)
        photo.save(folder / f"{path.stem} old.jpg")
        photo.rotate(5, Image.Resampling.BILINEAR).crop((5, 4, 91, 60)).save(
            folder / f"{path.stem} new.jpg"
        )
    learn, test, _ = originals(split("set"))
    assert (len(learn), len(test)) == (32, 8) and not learn & test


@pytest.mark.parametrize("contrast", [1, 0.6, 0.4])
def test_a_still_scene_stays_on_one_side(contrast):
    """The duller the scene, the more of a frame is the sensor's noise."""
    birds("scenes", count=5)
    for path in Path("scenes").glob("*/*"):
        (folder := Path("set", path.parent.name)).mkdir(parents=True, exist_ok=True)
        scene = np.array(ImageEnhance.Contrast(Image.open(path)).enhance(contrast))
        for i in range(40):
            frame = scene + np.random.default_rng(i).normal(0, 6, (64, 96, 3))
            Image.fromarray(frame.clip(0, 255).astype("u1")).save(folder / f"{path.stem} {i}.jpg")
    learn, test, _ = originals(split("set"))
    assert (len(learn), len(test)) == (8, 2) and not learn & test


def write_clip(photo, folder, frames):
    """The camera pans slowly over a scene."""
    Path(folder).mkdir(parents=True)
    width, height = photo.size
    for i in range(frames):
        box = (0.008 * i * width, 0.1 * height, (0.008 * i + 0.8) * width, 0.9 * height)
        photo.crop(box).save(f"{folder}/{i:03}.jpg")


@pytest.mark.parametrize("split_seed", range(3))
def test_a_clips_frames_stay_on_one_side(split_seed):
    birds("scenes", count=2)
    for path, frames in zip(sorted(Path("scenes").glob("*/*")), (15, 10, 25, 3), strict=True):
        write_clip(
            Image.open(path).resize((384, 256)), f"set/{path.parent.name}/{path.stem}", frames
        )
    parts = split("set", split_seed=split_seed)
    assert {name[:8] for name in parts["test"]} == {"gull/001", "tern/001"}
    assert (len(parts["test"]), len(parts["learn"])) == (13, 40)


def test_one_clip_a_class_gives_no_score_at_all():
    birds("scenes", count=1)
    for path in Path("scenes").glob("*/*"):
        write_clip(Image.open(path).resize((384, 256)), f"set/{path.parent.name}", 15)
    assert "--no-find-versions" in fails(train.main, *flags("set", "run"))
    assert run("set", "run", find_versions=False)["count"] == 6


def test_nor_does_a_test_folder_with_frames_of_every_clip():
    birds("scenes", count=2)
    for path in Path("scenes").glob("*/*"):
        clip = Path("set/train", path.parent.name, path.stem)
        write_clip(Image.open(path).resize((384, 256)), clip, 15)
        Path("set/test", path.parent.name).mkdir(parents=True, exist_ok=True)
        (clip / "007.jpg").rename(Path("set/test", path.parent.name, path.name))
    assert "has a version in the test split" in fails(train.main, *flags("set", "run"))


def test_objects_on_white_are_told_apart_but_not_from_their_copies():
    birds("objects", count=20)
    for path in Path("objects").glob("*/*"):
        (folder := Path("set", path.parent.name)).mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", (256, 256), "white")
        picture.paste(Image.open(path).resize((120, 120)), (68, 68))
        picture.save(folder / f"{path.stem} large.jpg")
        picture.reduce(2).save(folder / f"{path.stem} small.jpg")
    learn, test, _ = originals(split("set"))
    assert (len(learn), len(test)) == (32, 8) and not learn & test


@pytest.mark.parametrize("name", ["cub", "food101", "cars"])
def test_distinct_real_photos_stay_distinct(real_data, name):
    """Each slice does hold up to three pairs of true versions, besides identical files."""
    photos = data.load(name, real_data)[0]
    sizes = Counter(leakage.Album(leakage.read_signatures(photos, None, None)).originals.values())
    assert len(sizes) >= len({*photos.hashes}) - 3 and max(sizes.values()) <= 2


def test_the_signature_of_a_picture_never_changes():
    """Checkpoints store signatures, so another projection would forget what they learned."""
    found = versions.signatures(Image.linear_gradient("L").convert("RGB"))
    np.testing.assert_allclose(found[0, :4], [-0.75, 72, -65.25, -64.5], atol=2)


def test_versions_of_test_photos_leave_training_and_evaluate_agrees(capsys):
    birds("set/train", "set/test")
    for path in sorted(Path("set/train/gull").iterdir())[:3]:
        Image.open(path).reduce(2).save(f"set/test/gull/small{path.name}")
    assert run("set", "run")["count"] == as_json(capsys, "run")["count"] == 23
    assert held_out("run")["left_out"] == [f"train/gull/00{i}.jpg" for i in range(3)]


@pytest.mark.parametrize("classes", [("gull", "tern"), ("Larus", "Sterna")])
def test_test_photos_that_an_earlier_run_learned_are_not_scored(classes, capsys):
    birds("first")
    run("first", "one")
    for old, new in zip(("gull", "tern"), classes, strict=True):
        noise_photos(f"set/train/{new}")
        shutil.copytree(f"first/{old}", f"set/test/{new}")
    rate("set")
    scores = run("set", "two", weights="one", calibrate=True)
    assert "on 4 images" in capsys.readouterr().err  # the temperature's photos
    assert scores["count"] == as_json(capsys, "two")["count"] == 4
    assert run("set", "two", resume=True, weights="one", calibrate=True) == scores


def test_a_rating_hides_nothing_that_an_earlier_run_learned():
    birds("set")
    run("set", "first")
    rate("set")
    run("set", "second", weights="first", split_seed=1)
    assert held_out("second")["test"] == held_out("first")["test"]


def test_a_learned_photo_is_known_in_another_class():
    birds("set")
    run("set", "first")
    Path("set/skua").mkdir()
    for name in {f"gull/00{i}.jpg" for i in range(6)} - {*held_out("first")["test"]}:
        Image.open(f"set/{name}").save(f"set/skua/{name[5:]}", quality=90)
        Path("set", name).unlink()
    run("set", "second", weights="first")
    assert not any(name.startswith("skua") for name in held_out("second")["test"])


def scans(folder, cameras, count):
    noise_photos(f"noise/{folder}", count=count)
    noise_photos("cameras", count=cameras)
    Path(folder).mkdir(parents=True)
    for i in range(count):
        both = Image.open(f"cameras/00{i % cameras}.jpg"), Image.open(f"noise/{folder}/{i:03}.jpg")
        Image.blend(*both, 0.1).save(f"{folder}/{i}.png")


def test_two_cameras_are_taken_for_two_clips_unless_that_leaves_nothing_to_learn(capsys):
    for name in ("sound", "cracked"):
        scans(f"set/train/{name}", 2, 40)
        scans(f"set/test/{name}", 2, 6)
    held = split("set/train")["test"]
    assert len(held) == 40 and len({(name[0], int(Path(name).stem) % 2) for name in held}) == 2
    assert re.search("cracked, sound.*for frames.*--no-find-versions", capsys.readouterr().err)
    assert len(split("set")["learn"]) == 80
    assert re.search("cracked, sound.*for distinct scans.*test/", capsys.readouterr().err)
    run("set/train", "run")
    assert as_json(capsys, "run", "--dataset", "set/test")["count"] == 12


def test_a_few_scans_of_one_form_are_distinct_and_a_line_says_so(capsys):
    for name in ("claim", "order"):
        scans(f"set/train/{name}", 1, 20)
        scans(f"set/test/{name}", 1, 5)
    assert len(split("set")["learn"]) == 40
    assert re.search("claim, order.*for distinct scans", capsys.readouterr().err)
    birds("ordinary")
    split("ordinary")
    assert "note" not in capsys.readouterr().err


def hand_held(seed, frames, drift=0.004, shake=0.0):
    """The signatures of a clip whose camera wanders and shakes, with a sensor's noise."""
    rng = np.random.default_rng(seed)
    scene = Image.fromarray(rng.integers(0, 256, (8, 8, 3), "u1")).resize((256, 256))
    place, found = np.zeros(2), []
    for _ in range(frames):
        place = 0.95 * place + rng.normal(0, drift, 2)
        x, y = 256 * (0.11 + place + rng.normal(0, shake, 2))
        frame = np.array(scene.resize((96, 96), box=(x, y, x + 200, y + 200)))
        noisy = (frame + rng.normal(0, 2, frame.shape)).clip(0, 255).astype("u1")
        found.append(versions.signatures(Image.fromarray(noisy)))
    return found


@pytest.mark.parametrize(
    "lengths, motion",
    [
        ([45] * 4, {}),
        ([150] * 2, {}),
        ([45], {}),
        ([60] + [1] * 10, {}),
        ([45] * 4, {"drift": 0, "shake": 0.01}),
    ],
)
def test_each_hand_held_clip_is_one_photo(lengths, motion):
    clips = [hand_held(seed, frames, **motion) for seed, frames in enumerate(lengths)]
    firsts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths).tolist()
    assert versions.originals([frame for clip in clips for frame in clip]) == firsts


def test_the_links_are_scipys_minimum_spanning_tree():
    rows = list(np.random.default_rng(0).standard_normal((40, 30, 192)).astype(np.float16))
    pairs, distances = versions.near_pairs(rows, versions.mean_of(rows))
    tree = minimum_spanning_tree(coo_matrix((distances.numpy(), pairs.numpy())))
    ours = [distance for *_, distance in versions.links(40, pairs, distances)]
    assert ours == pytest.approx(sorted(tree.data))


def test_new_scans_from_the_same_camera_were_not_learned():
    for name in ("old/a", "old/b", "new/c", "new/d"):
        scans(name, 1, 20)
    run("old", "first")
    assert run("new", "second", weights="first")["count"] == 8


def test_a_run_that_is_tuned_also_keeps_the_test_split_whole(capsys):
    birds("set/train", "set/test")
    for path in sorted(Path("set/train/gull").iterdir())[:5]:
        Image.open(path).reduce(2).save(f"set/test/gull/small{path.name}")
    run("set", "run", val_fraction=0.2)
    assert as_json(capsys, "run")["count"] == 25


def test_a_class_with_one_photo_is_named(capsys):
    birds("set")
    noise_photos("set/lone auk", count=1)
    split("set")
    assert "lone auk" in capsys.readouterr().err.splitlines()[-1]


def test_a_given_test_split_stays_whole_and_its_copies_leave_training(capsys):
    birds("set/train", "set/test")
    for i in range(3):
        shutil.copy(f"set/train/gull/00{i}.jpg", f"set/test/gull/other{i}.jpg")
    assert run("set", "run")["count"] == 23
    said = capsys.readouterr().err
    assert (
        "Leaving out 3 training photos" in said and "Training on 17" in said and "note" not in said
    )
    assert held_out("run")["left_out"] == [f"train/gull/00{i}.jpg" for i in range(3)]
    assert split("set", val_fraction=0.2)["left_out"] == held_out("run")["left_out"]


def test_an_official_split_is_neither_decoded_nor_touched(monkeypatch, capsys):
    birds("data/car_data/train", "data/car_data/test")
    shutil.copy("data/car_data/train/gull/000.jpg", "data/car_data/test/gull/copy.jpg")
    shutil.copy("data/car_data/train/gull/001.jpg", "data/car_data/train/tern/copy.jpg")
    monkeypatch.setattr(data, "read_image", Mock(side_effect=AssertionError))
    assert len(split("cars")["learn"]) == 21
    assert "1 of the 21" in capsys.readouterr().err


def test_photos_under_two_labels_are_left_out_and_named(capsys):
    birds("set", count=18)
    for i in range(8):
        shutil.copy(f"set/gull/00{i}.jpg", f"set/tern/copy{i}.jpg")
    parts = split("set")
    assert [len(parts[part]) for part in ("left_out", "learn", "test")] == [16, 22, 6]
    assert {"gull/007.jpg", "tern/copy7.jpg"} < set(parts["left_out"])
    assert "gull/007.jpg = tern/copy7.jpg" in capsys.readouterr().err


def test_a_class_of_copies_is_refused():
    birds("set")
    shutil.move(shutil.copytree("set", "backup"), "set/other birds")
    assert "class gull" in fails(train.main, *flags("set", "run"))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("added", [0, 10])
def test_a_run_from_an_earlier_one_never_holds_out_what_that_learned(version, added):
    birds("set")
    run("set", "first")
    if version == 1:
        as_version_1("first/ckpt.pt")
    noise_photos("set/gull/new", count=added)
    run("set", "second", weights="first", split_seed=1)
    old = {name for name in held_out("second")["test"] if "new" not in name}
    assert old and old <= set(held_out("first")["test"])
    if not added:
        message = fails(train.main, *flags("set", "third", weights="first", val_fraction=0.2))
        assert "earlier run" in message


def test_nor_a_new_version_of_what_it_learned():
    birds("set")
    run("set", "first")
    for path in list(Path("set").glob("*/*")):
        ImageOps.mirror(Image.open(path)).save(path.with_suffix(".png"))
    run("set", "second", weights="first", split_seed=1)
    first, second = ({name[:-4] for name in held_out(out)["test"]} for out in ("first", "second"))
    assert first == second


def test_every_broken_photo_is_named_before_any_work(capsys):
    birds("set/train", "set/test")
    broken = [
        Path("set", n) for n in ("train/gull/001.jpg", "train/tern/002.jpg", "test/tern/003.jpg")
    ]
    for path in broken:
        path.write_bytes(path.read_bytes()[:-400])
    assert "3 photos" in fails(train.main, *flags("set", "run"))
    said = capsys.readouterr().err
    assert all(str(path) in said for path in broken) and not Path("run").exists()


def test_a_photo_is_decoded_for_checking_only_once(photos, monkeypatch):
    split(photos)
    draw_shape(999)[0].save(photos / "gull" / "0.png")
    monkeypatch.setattr(data, "read_image", read := Mock(wraps=data.read_image))
    split(photos)
    assert [call.args[0] for call in read.call_args_list] == [photos / "gull" / "0.png"]


def test_damaged_signatures_in_the_cache_do_no_harm(photos):
    before, files = split(photos), list(Path("cache").glob("photos-*/*"))
    for path in files:
        path.write_bytes(files[0].read_bytes()[:-4] + b"junk")
    assert len(files) == 21 and split(photos) == before


def test_other_photos_under_the_old_names_are_no_way_to_resume(checkpoint, photos):
    draw_shape(999)[0].save(photos / "tern" / "3.png")
    message = fails(train.main, *flags(photos, checkpoint.parent, resume=True))
    assert "1 changed, such as tern/3.png" in message


@pytest.mark.parametrize("split_seed", range(3))
def test_versions_that_fill_most_of_a_small_class_stay_together(split_seed):
    birds("set", count=3)
    write_versions(Image.open("set/gull/000.jpg"), "set/gull/000")
    parts = split("set", split_seed=split_seed)
    assert sum(name.startswith("gull/000") for name in parts["learn"]) == 8


def test_evaluate_leaves_out_the_crop_that_the_run_left_out(capsys):
    birds("set/train", "set/test")
    run("set", "one")
    Image.open("set/train/gull/000.jpg").crop((10, 6, 86, 58)).save("set/test/gull/crop.jpg")
    assert run("set", "two", weights="one")["count"] == as_json(capsys, "two")["count"] == 20
