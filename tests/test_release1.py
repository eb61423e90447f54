"""The two promises: the first release's files still open, and its names and flags still work."""

import importlib
import json
import operator
import shutil
from pathlib import Path

import pytest
import torch
from release1 import make

import evaluate
import train
from svdvit import load_checkpoint

LOGITS = json.loads((make.HERE / "logits.json").read_text())
INTERFACE = json.loads((make.HERE / "interface.json").read_text())


def assert_logits(folder, name, tolerance):
    model, _ = load_checkpoint(Path(folder, "ckpt.pt"))
    expected = torch.tensor(LOGITS[name])
    torch.testing.assert_close(model(make.images()), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", [*make.RUNS, "half"])
def test_its_checkpoints_give_the_same_logits(name):
    assert_logits(make.HERE / name, name, 1e-5)


@pytest.mark.parametrize("name", make.RUNS)
def test_its_runs_give_the_same_scores_on_the_same_photos(name, capsys):
    make.write_photos()
    evaluate.main([str(make.HERE / name / "ckpt.pt"), "--dataset", "photos", "--json"])
    last = json.loads((make.HERE / name / "metrics.jsonl").read_text().splitlines()[-1])
    assert json.loads(capsys.readouterr().out).items() <= last.items()

    shutil.copytree(make.HERE / name, "run")
    train.main(f"{make.RECIPE} {make.RUNS[name]} --out run --resume".split())
    for file in ("metrics.jsonl", "predictions.csv"):
        assert Path("run", file).read_text() == (make.HERE / name / file).read_text()


def test_its_half_finished_run_ends_as_it_would_have():
    make.write_photos()
    shutil.copytree(make.HERE / "half", "run")
    _, before = load_checkpoint("run/ckpt.pt")
    train.main(["--config", "run/config.yaml", "--dataset", "photos", "--out", "run", "--resume"])
    _, after = load_checkpoint("run/ckpt.pt")
    assert (len(before["history"]), len(after["history"])) == (2, 4)
    assert after["history"][:2] == before["history"] and after["held_out"] == before["held_out"]
    assert_logits("run", "half, when finished", 1e-3)


@pytest.mark.parametrize("module", make.MODULES)
def test_its_names_and_arguments_remain(module):
    names = {k: v for k, v in INTERFACE["names"].items() if k.startswith(module + ":")}
    assert names
    for key, before in names.items():
        value = operator.attrgetter(key.partition(":")[2])(importlib.import_module(module))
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


@pytest.mark.parametrize("module", INTERFACE["flags"])
def test_its_flags_remain(module):
    now = make.flags(importlib.import_module(module).main)
    assert len(INTERFACE["flags"][module]) > 2
    for flag, (default, choices) in INTERFACE["flags"][module].items():
        assert now[flag][0] == default, flag
        assert not now[flag][1] or set(choices) <= set(now[flag][1]), flag
