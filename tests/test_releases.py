"""Each release's stored runs still open, give the same answers, and resume."""

import json
import shutil
from pathlib import Path

import pytest
import releases as make
import torch

import evaluate
import train
from svdvit import load_checkpoint

FINISHED = [(release, name) for release, runs in make.RUNS.items() for name in runs]


def kept(release, name):
    return make.HERE / f"release{release}" / name


def assert_logits(folder, release, name, tolerance, scale=1):
    expected = torch.tensor(json.loads(kept(release, "logits.json").read_text())[name])
    torch.testing.assert_close(
        scale * load_checkpoint(folder)[0](make.images()), expected, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(
    "release, name", [*FINISHED, *((release, "half") for release in make.RUNS)]
)
def test_its_checkpoints_give_the_same_logits(release, name):
    assert (
        load_checkpoint(kept(release, name))[1]["version"]
        == {1: 1, 2: 2, 3: 2, 4: 3, 5: 4, 6: 5}[release]
    )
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


@pytest.mark.parametrize("by", ["its config", "its first command", "its folder alone"])
@pytest.mark.parametrize("release", make.RUNS)
def test_its_half_finished_run_ends_as_it_would_have(release, by):
    make.write_photos()
    shutil.copytree(kept(release, "half"), "run")
    _, before = load_checkpoint("run/ckpt.pt")
    again = {
        "its config": "--config run/config.yaml",
        "its first command": f"{make.RECIPE} {make.HALF[release]}",
        "its folder alone": "",
    }[by] + " --dataset photos --cache-dir cache --out run --resume"
    train.main(again.split())
    _, after = load_checkpoint("run/ckpt.pt")
    assert (len(before["history"]), len(after["history"])) == (2, 4)
    assert after["history"][:2] == before["history"] and after["held_out"] == before["held_out"]
    assert_logits("run", release, "half, when finished", 1e-3, after["temperature"])
