"""`--variant auto` reads the patches only where they clearly help."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from conftest import birds, flags, interrupted, make_photos, parse, run
from PIL import Image, ImageOps

import train
from own_photos import auto
from svdvit import load_checkpoint
from workflow import token_cache

FROZEN = {"freeze": 3, "augment": False}


def test_the_closed_form_is_leave_one_out_cross_validation(monkeypatch):
    torch.manual_seed(0)
    labels = torch.arange(40) % 4
    features, targets = torch.randn(40, 30) + F.one_hot(labels, 30), F.one_hot(labels).float()
    monkeypatch.setattr(auto, "PENALTIES", [3.0])
    expected = []
    for i in range(40):
        x, y = features[torch.arange(40) != i], targets[torch.arange(40) != i]
        head = torch.linalg.solve(x.T @ x + 3 * torch.eye(30), x.T @ y)
        expected.append(bool((features[i] @ head).argmax() == labels[i]))
    assert auto.right_when_left_out(features, labels).tolist() == expected
    assert 0 < sum(expected) < 40


@pytest.mark.parametrize(
    "telling, expected", [("cls", "cls"), ("patches", "whitened"), ("both", "cls"), ("", "cls")]
)
def test_the_patches_must_tell_the_class_better_than_cls(telling, expected, monkeypatch):
    features = token_cache.features

    def planted(s, model, photos, machine):
        found = features(s, model, photos, machine)
        signal = 9 * F.one_hot(torch.tensor(found.labels), 3)
        found.rows[:] = 0.1 * torch.randn(
            found.rows.shape, generator=torch.Generator().manual_seed(0)
        )
        found.rows[:, :3] += signal * (telling in ("cls", "both"))
        found.rows[:, -3:] += signal * (telling in ("patches", "both"))
        return found

    monkeypatch.setattr(token_cache, "features", planted)
    run(make_photos(Path("set"), count=15), "run", variant="auto", **FROZEN)
    assert load_checkpoint("run")[0].config.variant == expected


@pytest.mark.parametrize("variant", ["cls", "whitened"])
def test_it_is_exactly_the_run_of_the_variant_that_it_chose(photos, variant, monkeypatch):
    monkeypatch.setattr(auto, "wins", lambda *_: variant == "whitened")
    run(photos, "named", variant=variant, whitened_share=1 if variant == "cls" else 0.5, **FROZEN)
    interrupted(flags(photos, None, variant="auto", **FROZEN), 4)
    out = run(photos, None, variant="auto", resume=True, **FROZEN)["out"]
    for name in ("config.yaml", "metrics.jsonl", "predictions.csv"):
        assert Path(out, name).read_text() == Path("named", name).read_text()
    assert out.endswith("auto-run1")


@pytest.mark.parametrize("changes", [FROZEN, FROZEN | {"cache": False}, {}])
def test_a_run_that_stopped_before_choosing_starts_again(photos, monkeypatch, changes):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(auto, "wins", Mock(side_effect=KeyboardInterrupt))
        run(photos, "run", variant="auto", **changes)
    train.run(["--out", "run", "--resume"])
    run(photos, "whole", variant="auto", **changes)
    for name in ("config.yaml", "predictions.csv", "origin.json"):
        assert Path("run", name).read_text() == Path("whole", name).read_text()


def test_the_half_that_it_reads_is_handed_on_to_a_later_run(photos, monkeypatch):
    monkeypatch.setattr(auto, "wins", lambda *_: True)
    run(photos, "run", variant="auto", **FROZEN)
    assert parse(["--weights", "run"]).whitened_share == 0.5


def test_no_version_of_a_photo_vouches_for_it(monkeypatch):
    birds("set/train", "set/test")
    for path in list(Path("set/train").glob("*/*")):
        ImageOps.mirror(Image.open(path)).save(path.with_suffix(".png"))
    monkeypatch.setattr(token_cache, "features", spy := Mock(wraps=token_cache.features))
    run("set", "run", variant="auto", **FROZEN)
    sample = spy.call_args_list[0].args[2].split.names
    assert len(sample) == len({name[:-4] for name in sample}) == 20
