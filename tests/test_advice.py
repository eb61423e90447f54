"""An error names its own cause, and the advice that it gives works when it is followed."""

import os
import re
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from conftest import birds, fails, flags, interrupted, make_photos, run, small_model, stop_at
from torch._inductor import exc

import data
import evaluate
import svdvit
import train
from svdvit import SPC, load_checkpoint


def suggested(message, pattern):
    """The flags that a message gives, as a shell would read them."""
    return shlex.split(re.search(pattern, message)[1])


@pytest.mark.parametrize("changes", [{}, {"val_fraction": 0.3, "split_seed": 4}])
def test_a_change_to_a_stored_run_has_two_ways_out(photos, changes):
    scores = run(photos, "my run's", **changes)
    message = fails(train.main, "--out", "my run's", "--resume", "--epochs", 3)
    assert train.run(suggested(message, r"give only (.*?--resume)")) == scores
    longer = train.run([*suggested(message, r"with (--weights .*)\.$"), "--epochs", "1"])
    first, second = (load_checkpoint(each["out"])[1] for each in (scores, longer))
    assert second["held_out"] == first["held_out"] and not Path("data").exists()


def test_a_run_with_no_checkpoint_is_not_offered_as_weights(photos):
    interrupted(flags(photos, "run"), 1)
    message = fails(train.main, "--out", "run", "--resume", "--epochs", 3)
    assert "--weights" not in message
    assert train.run(suggested(message, r"give only (.*?--resume)"))["count"] == 3


def test_a_split_that_may_be_a_class():
    birds("my set/train", "my set/holdout")
    message = fails(train.main, *flags("my set", "run"))
    more = suggested(message, r"give (--dataset .*?)\. If")
    assert train.run([*flags("my set", "run"), *more])["count"] == 4


def test_a_named_data_set_that_is_given_as_a_folder():
    birds("my data/CUB_200_2011/images", count=2)
    names = [f"{bird}/00{i}.jpg" for bird in ("gull", "tern") for i in range(2)]
    lists = {"images": names, "classes": ["gull", "tern"], "image_class_labels": "1122"}
    for name, values in (lists | {"train_test_split": "1010"}).items():
        text = "\n".join(f"{i} {value}" for i, value in enumerate(values, 1))
        Path(f"my data/CUB_200_2011/{name}.txt").write_text(text)
    more = suggested(fails(train.main, *flags("my data", "run")), r"Give (.*)")
    assert train.run([*flags("my data", "run"), *more])["count"] == 2


def test_cls8_beneath_frozen_blocks(photos):
    line = flags(photos, "run", variant="cls8", freeze=2)
    train.run([*line, *suggested(fails(train.main, *line), r"Give (.*)\.")])
    assert load_checkpoint("run")[1]["settings"]["freeze"] == 0


def test_a_cache_that_does_not_fit(photos, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    line = flags(photos, "run", freeze=2, augment=False)
    assert "--no-cache" in fails(train.main, *line)
    assert train.run([*line, "--no-cache"])["count"] == 3


def test_a_device_that_runs_out_of_memory(photos, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 0, torch.OutOfMemoryError())
        assert "--micro-batch" in fails(train.main, *flags(photos, "run"))
    assert run(photos, "run", micro_batch=2)["count"] == 3


def test_a_loaders_worker_that_is_killed(photos, monkeypatch):
    read, ours = data.Photos.__getitem__, os.getpid()

    def killed_in_a_worker(self, key):
        return read(self, key) if os.getpid() == ours else os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(data.Photos, "__getitem__", killed_in_a_worker)
    message = fails(train.main, *flags(photos, "run", workers=1))
    assert "memory" in message and "--workers" in message and "--resume" in message
    assert run(photos, "run", workers=0, resume=True)["count"] == 3


@pytest.mark.parametrize(
    "error, cause",
    [
        (
            exc.GPUTooOldForTriton(SimpleNamespace(name="GTX 1080", major=6, minor=1), None),
            "too old",
        ),
        (exc.InductorError(OSError("No space left on device"), None), "No space left"),
    ],
)
def test_a_compiler_that_fails(photos, monkeypatch, error, cause):
    monkeypatch.setattr(torch, "compile", lambda _: Mock(side_effect=error))
    line = flags(photos, "run", compile=True)
    message = fails(train.main, *line)
    assert cause in message and "nstall" not in message
    assert train.run([*line, *suggested(message, r"give (--no-compile)")])["count"] == 3


@pytest.mark.parametrize("lr, learns", [(0.3, False), (3e-3, True)])
def test_a_model_that_has_learned_nothing_says_so(capsys, lr, learns):
    make_photos(Path("set"), count=100)
    run(
        "set",
        "run",
        lr=lr,
        variant="cls",
        image_size=64,
        patch_size=8,
        depth=1,
        layer=0,
        epochs=4,
        augment=False,
        crop=0,
    )
    assert bool(re.search("learned nothing.*--lr", capsys.readouterr().err)) != learns


def test_torchrun_is_sent_to_the_grids(photos, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "experiments.tables" in fails(train.main, *flags(photos, "run"))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "pool", [lambda x: x.mean(1), lambda x: x[:, :1], lambda x: x[:, :9], lambda x: x[:, 1:]]
)
def test_a_pooling_that_loses_patches(photos, monkeypatch, pool):
    monkeypatch.setitem(svdvit.POOLINGS, "mine", lambda _: pool)
    assert "all 16 patches" in fails(train.main, *flags(photos, "run", variant="mine"))


@pytest.mark.parametrize("maker", [type("Mine", (SPC,), {}), partial(SPC)])
def test_a_variant_that_is_made_from_spc_checks_its_rank(photos, monkeypatch, maker):
    monkeypatch.setitem(svdvit.POOLINGS, "mine", maker)
    mine, spc = (fails(train.main, *flags(photos, v, variant=v, rank=9)) for v in ("mine", "spc"))
    assert mine == spc and "sketch_size must be at least 9" in mine
    assert run(photos, "mine", variant="mine", rank=9, sketch_size=9)["count"] == 3


@pytest.mark.parametrize("variant", ["spc", "spc+ssva", "spc+ssva+idrsvd"])
def test_spc_with_another_number_of_tokens(variant):
    with pytest.raises(ValueError, match="tokens=261"):
        SPC(tokens=197, dim=32, variant=variant)(x := torch.randn(1, 261, 32))
    assert SPC(tokens=261, dim=32, variant=variant)(x).isfinite().all()


def test_outputs_that_overflow_in_float16(checkpoint):
    saved = torch.load(checkpoint)
    saved["model"]["blocks.2.mlp.fc1.weight"] = 1e5 * small_model().blocks[2].mlp.fc1.weight.data
    torch.save(saved, checkpoint)
    message = fails(evaluate.main, checkpoint, "--precision", "float16")
    evaluate.main([str(checkpoint), "--csv", "a.csv", *suggested(message, r"(--precision \w+)")])
    assert len(Path("a.csv").read_text().splitlines()) == 4
