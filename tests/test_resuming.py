"""What a run may change when it resumes, and files that another program holds open."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
import torch
from conftest import RECIPE, as_json, birds, fails, flags, interrupted, make_photos, run

import evaluate
import train


@pytest.mark.parametrize("change", [{"patch_size": 16}, {"depth": 12}, {"heads": 12}])
def test_a_change_to_the_default_value_is_a_change(checkpoint, photos, change):
    (name,) = change
    message = fails(train.main, *flags(photos, "run", resume=True, variant="cls", **change))
    assert f"{name} was {RECIPE[name]} and is now {change[name]}" in message


def test_a_file_that_is_held_open_for_a_while_is_waited_for(photos, monkeypatch):
    replace, refusals = os.replace, {"ckpt.pt": 3, "metrics.jsonl": 2}

    def as_on_windows(old, new):
        if refusals.get(new.name):
            refusals[new.name] -= 1
            raise PermissionError(13, "Access is denied")
        replace(old, new)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr("time.sleep", sleep := Mock())
    assert run(photos, "run")["count"] == 3 and sleep.call_count == 5
    refusals["ckpt.pt"] = 99
    assert "Access is denied" in fails(train.main, *flags(photos, "never"))


@pytest.mark.parametrize("recorded", [True, False])
def test_other_weights_are_refused_and_moved_ones_are_not(checkpoint, photos, recorded):
    run(photos, "other", seed=1)
    scores = run(photos, "second", weights=checkpoint)
    if not recorded:  # as the first two releases wrote it
        saved = torch.load("second/ckpt.pt")
        del saved["origin"]
        torch.save(saved, "second/ckpt.pt")
    again = flags(photos, "second", resume=True, weights="other/ckpt.pt")
    assert "other/ckpt.pt" in fails(train.main, *again)
    assert run(photos, "second", resume=True, weights="gone.pt") == scores
    (shutil.move if recorded else shutil.copy)(checkpoint, "moved.pt")
    assert run(photos, "second", resume=True, weights="moved.pt") == scores


def test_a_replaced_weights_file_is_refused_with_a_way_out(checkpoint, photos):
    run(photos, "other", seed=1)
    scores = run(photos, "second", weights=checkpoint)
    shutil.copy("other/ckpt.pt", checkpoint)
    message = fails(train.main, *flags(photos, "second", resume=True, weights=checkpoint))
    assert "--out second --resume" in message
    assert train.run(["--out", "second", "--resume"]) == scores


def test_a_run_reads_a_checkpoint_once(checkpoint, photos, monkeypatch):
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    run(photos, "second", weights=checkpoint)
    assert load.call_count == 1
    run(photos, "second", weights=checkpoint, resume=True)
    assert load.call_count == 2


def test_each_command_resumes_its_own_run(photos):
    first, second = (run(photos, None, lr=lr)["out"] for lr in (0.01, 0.02))
    Path("runs/photos-spc-2-run3").mkdir()  # an aborted start
    assert run(photos, None, lr=0.01, resume=True)["out"] == first
    assert run(photos, None, lr=0.02, resume=True)["out"] == second
    assert run(photos, None, lr=0.03)["out"].endswith("run4")
    elsewhere = make_photos(Path("other/photos"), count=5)
    assert first in fails(train.main, *flags(elsewhere, None, lr=0.01, resume=True))


def test_a_run_whose_freeze_stopped_at_the_pooling_resumes_with_its_command(photos):
    scores = run(photos, None, freeze=3, min_steps=0)
    assert run(photos, None, freeze=3, min_steps=0, resume=True) == scores


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "origin.json", "predictions.csv"])
def test_a_file_that_is_not_ours_is_never_overwritten(photos, name, resume):
    Path("exp").mkdir()
    Path("exp", name).write_text("epochs: 1  # mine")
    assert f"{name} would be overwritten" in fails(train.main, *flags(photos, "exp", resume=resume))
    assert Path("exp", name).read_text() == "epochs: 1  # mine"


def test_resume_tells_runs_apart_by_their_weights_files(checkpoint, photos):
    run(photos, "other", seed=1)
    first, _ = (run(photos, None, weights=name)["out"] for name in ("run", "other"))
    assert run(photos, None, weights="run", resume=True)["out"] == first
    assert first in fails(train.main, *flags(photos, None, weights="typo", resume=True))


def test_a_file_system_without_locks_still_takes_a_run(photos, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(37, "No locks")))
    assert run(photos, "run")["count"] == 3


def test_nor_is_a_killed_runs_lock_mistaken_for_another_run_there(photos, monkeypatch, capsys):
    Path("run").mkdir()
    Path("run/.lock").touch()
    monkeypatch.setattr("filelock.FileLock.acquire", Mock(side_effect=filelock.Timeout("")))
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(38, "Not implemented")))
    assert run(photos, "run")["count"] == 3 and "no locks" in capsys.readouterr().err


def test_out_may_name_the_checkpoint_itself(photos):
    interrupted(flags(photos, "run"), 4)
    assert train.run(["--out", "run/ckpt.pt", "--resume"]) == run(photos, "whole") | {"out": "run"}


@pytest.mark.parametrize("more", [[], ["--out", "typo"], ["--epochs", "3"]])
def test_with_nothing_to_resume_and_no_data_set_it_lists_the_runs(photos, more):
    out = run(photos, None)["out"]
    assert out in fails(train.main, "--resume", *more)
    assert not Path("data").exists() and not Path("typo").exists()


def test_with_a_data_set_it_says_that_it_starts_afresh(photos, capsys):
    assert run(photos, "new", resume=True)["count"] == 3 and "afresh" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [[], ["photos.json", "origin.json"]])
@pytest.mark.parametrize("by", ["its folder", "its command"])
def test_a_run_that_stopped_before_its_first_checkpoint_starts_again(photos, lost, by):
    interrupted(flags(photos, "run"), 1)
    for name in lost:
        Path("run", name).unlink()
    again = ["--out", "run"] if by == "its folder" else flags(photos, "run")
    assert train.run([*again, "--resume"]) == run(photos, "whole") | {"out": "run"}
    assert Path("run/config.yaml").read_text() == Path("whole/config.yaml").read_text()


@pytest.mark.parametrize("other", [{"val_fraction": 0.3}, {"seed": 1}])
def test_resume_takes_the_run_that_this_very_command_began(photos, other):
    interrupted(flags(photos, None), 4)
    interrupted(flags(photos, None, **other), 3)
    assert run(photos, None, resume=True, workers=0)["out"].endswith("run1")


def test_it_stops_at_an_unfinished_run_that_another_command_began(photos):
    interrupted(flags(photos, None, seed=1), 4)
    assert "run1" in fails(train.main, *flags(photos, None, resume=True))
    assert run(photos, None, seed=1, resume=True)["out"].endswith("run1")


def test_an_older_releases_run_is_listed_and_resumes_by_its_name(photos):
    out = Path(run(photos, None)["out"])
    (out / "origin.json").write_text("{}")
    torch.save(torch.load(out / "ckpt.pt") | {"origin": {}}, out / "ckpt.pt")
    assert str(out) in fails(train.main, "--dataset", "photos", "--resume")
    assert train.run(["--out", str(out), "--resume"])["count"] == 3


def test_more_epochs_get_the_advice_that_works(checkpoint, photos):
    assert "--weights run" in fails(train.main, *flags(photos, "run", resume=True, epochs=4))
    assert run(photos, "longer", weights="run", epochs=4)["count"] == 3


def test_a_run_that_was_just_stopped_beats_an_older_finished_one(photos):
    run(photos, None)
    interrupted(flags(photos, None), 1)
    assert run(photos, None, resume=True)["out"].endswith("run2")


def test_starting_again_uses_the_weights_that_are_named(checkpoint, photos):
    run(photos, "other", seed=1)
    interrupted(flags(photos, "second", weights="run"), 1)
    run(photos, "second", weights="other", resume=True)
    assert torch.load("second/ckpt.pt")["settings"]["weights"].endswith("other")


def test_naming_a_recipe_makes_another_command(checkpoint):
    Path("mine.yaml").write_text("epochs: 1")
    line = ["--dataset", "photos", "--weights", "run"]
    first = train.run([*line, "--config", "mine.yaml"])["out"]
    assert first in fails(train.main, *line, "--epochs", "1", "--resume")


def test_a_users_copy_of_a_runs_settings_is_not_overwritten(checkpoint):
    Path("exp").mkdir()
    Path("exp/config.yaml").write_text(text := "# mine\n" + Path("run/config.yaml").read_text())
    fails(train.main, "--config", "exp/config.yaml", "--out", "exp")
    assert Path("exp/config.yaml").read_text() == text


@pytest.mark.parametrize("steps", [1, 4])
def test_a_moved_project_uses_the_data_that_moved_with_it(monkeypatch, capsys, steps):
    birds("old/data/car_data/train", "old/data/car_data/test")
    monkeypatch.chdir("old")
    interrupted(flags("cars", "run", freeze=2, augment=False), steps)
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("old").rename("new"))
    assert steps == 1 or as_json(capsys, "run")["count"] == 20
    assert train.run(["--out", "run", "--resume"])["count"] == 20 and not Path("../old").exists()


def test_evaluate_names_the_epoch_of_an_unfinished_run(photos, capsys):
    interrupted(flags(photos, "run", epochs=5), 7)
    evaluate.main(["run"])
    assert "2 of its 5 epochs" in capsys.readouterr().err
    train.main(["--out", "run", "--resume"])
    evaluate.main(["run"])
    assert "of its 5" not in capsys.readouterr().err


def test_a_broken_test_photo_of_a_named_data_set_costs_no_training(monkeypatch):
    birds("data/car_data/train", "data/car_data/test")
    path = Path("data/car_data/test/tern/009.jpg")
    path.write_bytes((whole := path.read_bytes())[:-400])
    monkeypatch.setattr(train, "step", step := Mock(wraps=train.step))
    assert str(path) in fails(train.main, *flags("cars", "run")) and not step.called
    path.write_bytes(whole)
    assert run("cars", "run", resume=True)["count"] == 20


def test_a_pooling_that_cannot_be_kept_is_named(photos, capsys):
    run(photos, "first", variant="spc+ssva")
    run(photos, "same", variant="spc+ssva", weights="first")
    assert "starts afresh" not in capsys.readouterr().err
    run(photos, "larger", variant="spc+ssva", weights="first", image_size=24)
    assert "pooling has another shape" in capsys.readouterr().err
