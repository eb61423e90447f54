"""What a run may change when it resumes, and files that another program holds open."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from conftest import RECIPE, fails, flags, run

import train
from settings import Settings


@pytest.mark.parametrize("change", [{"patch_size": 16}, {"depth": 12}, {"heads": 12}])
def test_a_change_to_the_default_value_is_a_change(checkpoint, photos, change):
    (name,) = change
    message = fails(train.main, *flags(photos, "run", resume=True, variant="cls", **change))
    assert f"{name} was {RECIPE[name]} and is now {change[name]}" in message


def test_from_python_too(checkpoint, photos):
    s = Settings(**RECIPE | {"depth": 12}, dataset=str(photos), out="run", resume=True)
    with pytest.raises(ValueError, match="depth was 3"):
        train.train(s)


@pytest.mark.parametrize("recorded", [True, False])
def test_other_weights_are_refused_and_moved_ones_are_not(checkpoint, photos, recorded):
    def named():
        return Path(yaml.safe_load(Path("second/config.yaml").read_text())["weights"]).name

    run(photos, "other", seed=1)
    scores = run(photos, "second", weights=checkpoint)
    if not recorded:  # as a release wrote it
        saved = torch.load("second/ckpt.pt")
        del saved["origin"]
        torch.save(saved, "second/ckpt.pt")
    again = flags(photos, "second", resume=True, weights="other/ckpt.pt")
    assert "weights was" in fails(train.main, *again)
    assert run(photos, "second", resume=True, weights="gone.pt") == scores
    assert named() == "ckpt.pt"

    (shutil.move if recorded else shutil.copy)(checkpoint, "moved.pt")
    assert run(photos, "second", resume=True, weights="moved.pt") == scores
    assert named() == "moved.pt"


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
