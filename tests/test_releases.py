"""The two promises: each release's files still open, and its names and flags still work."""

import importlib
import json
import operator
import shutil
from pathlib import Path

import pytest
import releases as make
import torch

import data
import evaluate
import train
from svdvit import load_checkpoint

FINISHED = [(release, name) for release, runs in make.RUNS.items() for name in runs]


def kept(release, name):
    return make.HERE / f"release{release}" / name


def assert_logits(folder, release, name, tolerance):
    expected = torch.tensor(json.loads(kept(release, "logits.json").read_text())[name])
    torch.testing.assert_close(
        load_checkpoint(folder)[0](make.images()), expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("release, name", [*FINISHED, (1, "half"), (2, "half")])
def test_its_checkpoints_give_the_same_logits(release, name):
    assert load_checkpoint(kept(release, name))[1]["version"] == release
    assert_logits(kept(release, name), release, name, 1e-5)


@pytest.mark.parametrize("release, name", FINISHED)
def test_its_runs_give_the_same_scores_on_the_same_photos(release, name, capsys):
    make.write_photos()
    folder = kept(release, name)
    evaluate.main([str(folder / "ckpt.pt"), "--dataset", "photos", "--json"])
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert json.loads(capsys.readouterr().out).items() <= last.items()

    shutil.copytree(folder, "run")
    train.main(f"{make.RECIPE} {make.RUNS[release][name]} --out run --resume".split())
    for file in ("metrics.jsonl", "predictions.csv"):
        assert Path("run", file).read_text() == (folder / file).read_text()


@pytest.mark.parametrize("release", make.RUNS)
def test_its_half_finished_run_ends_as_it_would_have(release):
    make.write_photos()
    shutil.copytree(kept(release, "half"), "run")
    _, before = load_checkpoint("run/ckpt.pt")
    again = "--config run/config.yaml --dataset photos --cache-dir cache --out run --resume"
    train.main(again.split())
    _, after = load_checkpoint("run/ckpt.pt")
    assert (len(before["history"]), len(after["history"])) == (2, 4)
    assert after["history"][:2] == before["history"] and after["held_out"] == before["held_out"]
    assert_logits("run", release, "half, when finished", 1e-3)


@pytest.mark.parametrize("release", make.RUNS)
def test_its_names_and_arguments_remain(release):
    names = json.loads(kept(release, "interface.json").read_text())["names"]
    assert len(names) > 50
    for key, before in names.items():
        module, _, attribute = key.partition(":")
        value = operator.attrgetter(attribute)(importlib.import_module(module))
        if before is None:
            continue
        now = make.arguments(value)
        by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
        for place, (name, kind, default) in enumerate(before):
            new_place, new_kind, new_default = by_name.pop(name)
            assert kind == "KEYWORD_ONLY" or (new_place, new_kind) == (place, kind), (key, name)
            assert default in (None, new_default), (key, name)
        for name, (_, kind, default) in by_name.items():
            assert default is not None or kind.startswith("VAR_"), f"{key} now needs {name}"


@pytest.mark.parametrize("release", make.RUNS)
def test_its_flags_remain(release):
    commands = json.loads(kept(release, "interface.json").read_text())["flags"]
    assert len(commands["train"]) > 40
    for module, flags in commands.items():
        now = make.flags(importlib.import_module(module).main)
        for flag, (default, choices) in flags.items():
            # The one default that names the checkout is wherever that is.
            assert now[flag][0] == default or default.endswith("/docs"), (module, flag)
            assert not now[flag][1] or set(choices) <= set(now[flag][1]), (module, flag)


def test_hold_out_still_gives_the_releases_split():
    assert data.hold_out([0] * 10 + [1] * 10, 0.2, 0)[1] == [6, 9, 10, 14]
