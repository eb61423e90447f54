import csv
import json
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import scipy.stats
import torch
from conftest import (
    as_json,
    as_version_1,
    birds,
    fails,
    labelled,
    make_photos,
    noise_photos,
    rate,
    run,
    script,
)
from PIL import Image, ImageOps

import data
import evaluate
from own_photos import labelling
from support.scores import mistakes
from support.shapes import draw_shape
from svdvit import center_crop, load_checkpoint, preprocess, to_tensor


def test_scores_by_hand():
    logits = torch.tensor([[6.0, 5, 4, 3, 2, 1]]).repeat(5, 1)
    scores = evaluate.score(logits, labelled([0, 0, 0, 4, 5], "abcdef"))
    assert [scores[key] for key in ("top1", "top5", "mean_per_class", "count")] == pytest.approx(
        [60, 80, 100 / 3, 5]
    )
    assert evaluate.score(torch.zeros(2, 4), labelled([0, 3], "abcd"))["top5"] is None


@pytest.mark.parametrize("right, count", [(0, 5), (5, 5), (1, 1), (1234, 1389)])
def test_the_interval_matches_scipy(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert evaluate.accuracy(torch.arange(count) < right)["top1_interval"] == pytest.approx(
        [100 * x for x in expected], abs=1e-4
    )


@pytest.mark.parametrize("changes", [{}, {"val_fraction": 0.3}, {"freeze": 2, "augment": False}])
def test_it_repeats_the_runs_scores_from_any_folder(photos, tmp_path, capsys, monkeypatch, changes):
    scores = run("photos", "run", **changes)
    del scores["out"]
    monkeypatch.chdir(photos / "gull")
    assert as_json(capsys, tmp_path / "run/ckpt.pt", "--split", scores["split"]) == scores


def test_the_split_is_remembered(checkpoint, photos, tmp_path, capsys):
    before = as_json(capsys, checkpoint)
    for i in range(9):
        draw_shape(100 + i)[0].save(photos / "gull" / f"0-new-{i}.png")
    assert as_json(capsys, checkpoint) == before and before["count"] == 3
    moved = shutil.move(photos, tmp_path / "moved")
    assert as_json(capsys, checkpoint, "--dataset", moved) == before
    (moved / load_checkpoint(checkpoint)[1]["held_out"]["test"][0]).unlink()
    assert "test/" in fails(evaluate.main, checkpoint, "--dataset", moved)


def test_a_new_folder_is_scored_whole(checkpoint, tmp_path, capsys):
    (tmp_path / "new" / "wren").mkdir(parents=True)
    for i in range(4):
        draw_shape(100 + i)[0].save(tmp_path / "new" / "wren" / f"new-{i}.png")
    assert as_json(capsys, checkpoint, "--dataset", "new")["count"] == 4
    noise_photos("new/dodo")
    assert "dodo" in fails(evaluate.main, checkpoint, "--dataset", "new")


def test_photos_get_the_models_answer(checkpoint, photos, capsys):
    paths = [photos / "gull/0.png", photos / "wren/1.png"]
    model, saved = load_checkpoint(checkpoint)
    for path, answer in zip(paths, as_json(capsys, checkpoint, *paths), strict=True):
        image = to_tensor(center_crop(data.read_image(path), 16, 0.875))
        probability, best = model(image[None])[0].softmax(0).max(0)
        assert answer == {
            "path": str(path),
            "label": saved["classes"][best],
            "probability": pytest.approx(probability.item(), abs=1e-5),
        }


def test_missing_things_are_named(checkpoint):
    assert "gone.pt" in fails(evaluate.main, "gone.pt")
    assert "gone.jpg" in fails(evaluate.main, checkpoint, "gone.jpg")
    assert "no val images" in fails(evaluate.main, checkpoint, "--split", "val")


def test_scores_match_a_full_sort_ties_included():
    torch.manual_seed(0)
    logits, labels = torch.randint(4, (200, 9)).float(), torch.randint(7, (200,))
    hits = logits.argsort(dim=1, descending=True, stable=True) == labels[:, None]
    scores = evaluate.score(logits, labelled(labels.tolist(), "abcdefghi"))
    assert (scores["top1"], scores["top5"]) == pytest.approx(
        (hits[:, 0].sum().item() / 2, hits[:, :5].sum().item() / 2)
    )


@pytest.mark.parametrize("version", [1, 2])
def test_other_photos_under_the_same_names_are_all_scored(capsys, version):
    birds("first")
    birds("second", count=40)
    run("first", "run")
    if version == 1:
        as_version_1("run/ckpt.pt")
    assert as_json(capsys, "run/ckpt.pt", "--dataset", "second")["count"] == 80


def test_version_1_says_when_it_can_only_go_by_names(checkpoint, photos, capsys):
    as_version_1(checkpoint)
    evaluate.main([str(checkpoint), "--dataset", str(photos.rename("moved"))])
    said = capsys.readouterr().err
    assert "by name alone" in said and "Scoring 3 images" in said and "3 of these 21" in said


def test_renamed_training_photos_never_pass_for_test_photos(checkpoint, photos, capsys):
    held = load_checkpoint(checkpoint)[1]["held_out"]["test"]
    trained = [path for path in photos.glob("gull/*") if f"gull/{path.name}" not in held]
    Path("new/gull").mkdir(parents=True)
    for path in trained:
        shutil.copy(path, f"new/gull/renamed-{path.name}")
    assert "learned" in fails(evaluate.main, checkpoint, "--dataset", "new")
    noise_photos("new/gull", count=4)
    evaluate.main([str(checkpoint), "--dataset", "new"])
    out, said = capsys.readouterr()
    assert "on 4 test images" in out and "6 images" in said

    shutil.copytree(photos, "split/train")
    shutil.copytree("new", "split/test")
    assert as_json(capsys, checkpoint, "--dataset", "split")["count"] == 4


@pytest.mark.parametrize("renamed", [False, True])
def test_a_rating_changes_nothing_about_which_photos_are_scored(capsys, renamed):
    birds("set")
    run("set", "run")
    before = as_json(capsys, "run")
    rate("set")
    for path in list(Path("set").glob("*/*")) * renamed:
        path.rename(path.with_stem("rated " + path.stem))
    assert as_json(capsys, "run") == as_json(capsys, "run", "--dataset", "set") == before


def test_edited_training_photos_are_not_scored_in_another_folder(capsys):
    birds("set")
    run("set", "run")
    birds("new", count=3)
    for path in Path("set").glob("*/*"):
        ImageOps.mirror(Image.open(path)).reduce(2).save(f"new/{path.parent.name}/x{path.name}")
    assert as_json(capsys, "run", "--dataset", "new")["count"] == 6 + 4  # the new and the held out


def test_each_worker_hands_over_one_tensor_for_a_batch(photos):
    """Each tensor holds a file descriptor open, and 8 workers × 2 batches × 128 are too many."""
    names, images = labelling.read_photos(16, 0, [str(path) for path in photos.glob("*/*")])
    assert len(names) == 21 and images.shape == (21, 3, 16, 16)


def test_a_held_out_photo_is_followed_by_its_contents(checkpoint, photos, capsys):
    before = as_json(capsys, checkpoint)
    path = photos / load_checkpoint(checkpoint)[1]["held_out"]["test"][0]
    moved = path.rename(path.with_name("renamed.png"))
    assert as_json(capsys, checkpoint) == before
    moved.unlink()
    draw_shape(999)[0].save(path)
    assert "have changed" in fails(evaluate.main, checkpoint)


def read_csv(name):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_is_labelled_and_one_bad_photo_costs_no_other(checkpoint, capsys):
    noise_photos("=new", "=new/below", count=10)
    Path("=new/notes.txt").write_text("taken in May")
    Path("=new/003.jpg").write_bytes(b"")
    arguments = [checkpoint, "=new", "--top", 3, "--micro-batch", 4, "--csv", "answers.csv"]
    assert "1 of 20 files" in fails(evaluate.main, *arguments)
    out, said = capsys.readouterr()
    assert "003.jpg is empty" in said and len(out.splitlines()) == 19

    model, saved = load_checkpoint(checkpoint)
    bad = (rows := read_csv("answers.csv")).pop(3)
    assert (bad["image"], bad["prediction"], len(rows)) == ("'=new/003.jpg", "", 19)
    assert "empty" in bad["error"] and not any(row["error"] for row in rows)
    for row in rows:
        assert row["image"].startswith("'=new")
        image = preprocess(data.read_image(row["image"][1:]), 16, 0.875)
        expected, order = model(image[None])[0].softmax(0).sort(descending=True)
        ranks = ("", "2", "3")
        assert [row[f"prediction{r}"] for r in ranks] == [saved["classes"][i] for i in order]
        found = [float(row[f"probability{r}"]) for r in ranks]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)

    fails(evaluate.main, *arguments, "--json", "--top", 9)
    answers = json.loads(capsys.readouterr().out)
    assert "empty" in answers.pop(3)["error"] and [len(each["top"]) for each in answers] == [3] * 19


def test_labelled_images_get_their_truth_and_the_most_confused_pairs(checkpoint, capsys):
    saved = torch.load(checkpoint)
    saved["model"]["head.bias"][1] = 100  # Everything is a tern.
    torch.save(saved, checkpoint)
    noise_photos("new/gull", count=2)
    noise_photos("new/tern", "new/wren", count=3)
    evaluate.main([str(checkpoint), "--dataset", "new", "--csv", "answers.csv"])
    assert (
        "Most confused: wren taken for tern (3); gull taken for tern (2)\n"
        in capsys.readouterr().out
    )
    rows = [(row["label"], row["prediction"], row["correct"]) for row in read_csv("answers.csv")]
    assert (
        rows
        == [("gull", "tern", "0")] * 2 + [("tern", "tern", "1")] * 3 + [("wren", "tern", "0")] * 3
    )
    assert "would overwrite" in fails(evaluate.main, checkpoint, "--csv", checkpoint)


def test_ctrl_c_shows_no_traceback(checkpoint, monkeypatch, capsys):
    monkeypatch.setattr(evaluate, "predict", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        evaluate.main([str(checkpoint)])
    assert capsys.readouterr().err.endswith("Stopped.\n")


def test_a_new_folder_that_includes_the_held_out_photos_is_scored_whole(checkpoint, photos, capsys):
    noise_photos("new/gull", count=5)
    for name in load_checkpoint(checkpoint)[1]["held_out"]["test"]:
        Path("new", name).parent.mkdir(exist_ok=True)
        shutil.copy(photos / name, Path("new", name))
    assert as_json(capsys, checkpoint, "--dataset", "new")["count"] == 8


def test_a_photo_counts_once_after_its_copy_is_deleted(photos, capsys):
    copies = [shutil.copy(path, path.with_stem(path.stem + "b")) for path in [*photos.glob("*/*")]]
    assert run(photos, "run")["count"] == 6
    for path in copies:
        Path(path).unlink()
    assert as_json(capsys, "run/ckpt.pt")["count"] == 3


def test_an_empty_folder_costs_no_other_its_answers(checkpoint, photos, capsys):
    Path("empty").mkdir()
    assert len(as_json(capsys, checkpoint, "empty", photos / "gull")) == 7
    assert "no photos" in fails(evaluate.main, checkpoint, "empty")


def test_the_worst_classes_come_first():
    labels, classes = [0] * 4 + [1] * 2 + [2], ["gull", "tern", "wren"]
    logits = torch.eye(3)[[0, 0, 0, 1, 0, 0, 2]]
    assert "right / all: tern 0 / 2; gull 3 / 4\n" in mistakes(logits, labels, classes)


@pytest.mark.parametrize("more", [["new"], ["new", "--json"], ["--dataset", "new"]])
@pytest.mark.slow
def test_a_reader_that_leaves_costs_the_csv_no_row(checkpoint, more):
    noise_photos("new/gull", count=350)
    command = script("evaluate.py", checkpoint, *more, "--csv", "a.csv")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0 and len(read_csv("a.csv")) == 350


def test_a_runs_own_predictions_are_never_replaced(checkpoint, photos):
    before = Path("run/predictions.csv").read_bytes()
    assert "own record" in fails(evaluate.main, checkpoint, photos, "--csv", "run/predictions.csv")
    assert Path("run/predictions.csv").read_bytes() == before
    evaluate.main([str(checkpoint), "--csv", "predictions.csv"])
    assert len(read_csv("predictions.csv")) == 3


def test_paths_that_no_shell_has_expanded(checkpoint, tmp_path, monkeypatch, capsys):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    noise_photos("odd[1]", count=2)
    assert as_json(capsys, "~/run/ckpt.pt") == as_json(capsys, "run")
    evaluate.main(["~/run", "~/photos/*/0.png", "odd[1]/*.jpg", "--csv=~/a.csv"])
    assert len(read_csv("a.csv")) == 5 and not Path("~").exists()


def test_version_1_does_not_trust_a_folder_that_has_changed(checkpoint, photos, capsys):
    as_version_1(checkpoint)
    before = as_json(capsys, checkpoint)
    photos.rename("moved")
    birds(photos)
    assert as_json(capsys, checkpoint, "--dataset", "moved") == before


def test_logits_that_are_not_numbers_stop_the_scoring(checkpoint):
    saved = torch.load(checkpoint)
    saved["model"]["head.bias"][0] = torch.nan
    torch.save(saved, checkpoint)
    assert "not finite" in fails(evaluate.main, checkpoint)


@pytest.mark.parametrize("name, marked", [("crème", True), ("cream", False)])
def test_a_csv_file_beyond_ascii_gets_the_mark_that_excel_needs(name, marked):
    run(make_photos(Path("set"), [name, "tern"]), "run")
    evaluate.main(["run", "set", "--csv", "a.csv"])
    for path in map(Path, ("a.csv", "run/predictions.csv")):
        assert path.read_bytes().startswith(b"\xef\xbb\xbf" * marked + b"image,")
        assert name in path.read_text("utf-8-sig")


@pytest.mark.parametrize("true_temperature", [0.3, 1, 4])
def test_calibration_finds_the_temperature_that_drew_the_labels(true_temperature):
    torch.manual_seed(0)
    head, features = torch.nn.Linear(8, 5), 3 * true_temperature * torch.randn(20_000, 8)
    logits = head(features).detach()
    labels = torch.multinomial((logits / true_temperature).softmax(1), 1)[:, 0]
    found = evaluate.calibrate(head, logits, labels.tolist())
    assert found == pytest.approx(true_temperature, rel=0.03)
    torch.testing.assert_close(head(features), logits / found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("labels", [[0, 1], [0, 0], [1, 0]])  # both right, one, and none
def test_two_photos_move_the_temperature_only_a_little(labels):
    assert 0.7 < evaluate.calibrate(torch.nn.Identity(), 4 * torch.eye(2), labels) < 2.5


def test_a_run_is_calibrated_once_and_no_answer_changes(photos):
    smoothed = {"epochs": 5, "label_smoothing": 0.3}
    scores = [run(photos, f"{on}", calibrate=on, **smoothed) | {"out": 0} for on in (False, True)]
    run(photos, "True", calibrate=True, **smoothed, resume=True)
    (plain, _), (calibrated, saved) = load_checkpoint("False"), load_checkpoint("True")
    images = torch.randn(4, 3, 16, 16)
    assert scores[0] == scores[1] and abs(saved["temperature"] - 1) > 0.05
    torch.testing.assert_close(calibrated(images) * saved["temperature"], plain(images))
