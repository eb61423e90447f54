import csv
import json
import math
import multiprocessing
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import RECIPE, fails, flags, make_photos, run, script, small_model

import data
import evaluate
import train
from settings import Settings
from svdvit import VARIANTS, load_checkpoint

IMAGES, LABELS = torch.randn(7, 3, 16, 16), torch.arange(7) % 5


def weights(out):
    return torch.load(Path(out, "ckpt.pt"), weights_only=True)["model"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)
    for name in ("metrics.jsonl", "predictions.csv"):
        assert Path(a, name).read_bytes() == Path(b, name).read_bytes()


def learner(model, **changes):
    s = Settings(**{**RECIPE, **changes})
    return train._Learner(s, model, model, s.precision, steps_per_epoch=50)


def stop_at(monkeypatch, when, error):
    step = train._Learner.step

    def failing(self, x, y, number):
        if number >= when:
            raise error
        return step(self, x, y, number)

    monkeypatch.setattr(train._Learner, "step", failing)


def test_the_schedule_matches_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    lr = torch.optim.lr_scheduler
    schedule = lr.SequentialLR(
        optimizer,
        [lr.LinearLR(optimizer, 0.1, total_iters=9), lr.CosineAnnealingLR(optimizer, 90)],
        [10],
    )
    for step in range(100):
        assert train.learning_rate(step, 10, 100) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_a_run_shorter_than_its_warm_up_still_peaks_and_decays():
    short = learner(small_model(), epochs=2, warmup_epochs=5)
    rates = [train.learning_rate(step, short.warmup, short.total) for step in range(100)]
    assert max(rates) == 1 and rates[-1] < 0.01


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_accumulated_steps_match_a_plain_loop(optimizer):
    ours, plain = (small_model(variant="mean").double() for _ in range(2))
    learning = learner(ours, micro_batch=3, optimizer=optimizer, head_lr=0.01, warmup_epochs=0)
    groups = [
        {"params": [p for n, p in plain.named_parameters() if "head" not in n], "lr": 3e-3},
        {"params": plain.head.parameters(), "lr": 0.01},
    ]
    reference = (
        torch.optim.Adam(groups) if optimizer == "adam" else torch.optim.SGD(groups, momentum=0.9)
    )
    for _ in range(3):
        reference.zero_grad()
        loss = torch.nn.functional.cross_entropy(plain(IMAGES.double()), LABELS)
        loss.backward()
        reference.step()
        assert learning.step(IMAGES.double(), LABELS, 0) == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_bad_batch_never_reaches_the_weights(fault, precision):
    model = small_model()
    learning = learner(model, precision=precision)
    hook = model.norm.bias.register_hook(
        lambda grad: grad * math.inf if fault == "gradient" else grad
    )
    assert learning.step(IMAGES * (math.nan if fault == "loss" else 1), LABELS, 0) is None
    torch.testing.assert_close(model.state_dict(), small_model().state_dict(), atol=0, rtol=0)
    hook.remove()
    assert any(learning.step(IMAGES, LABELS, 0) for _ in range(10))
    assert all(p.isfinite().all() for p in model.parameters())


def test_skips_are_counted_and_many_stop_the_run(photos, monkeypatch):
    step = train._Learner.step
    monkeypatch.setattr(
        train._Learner,
        "step",
        lambda self, x, y, n: step(self, x * math.nan if n == 2 or n >= 36 else x, y, n),
    )
    message = fails(train.main, *flags(photos, "run", batch_size=1, epochs=5))
    assert "20 batches in a row" in message and "last good epoch" in message
    model, saved = load_checkpoint("run/ckpt.pt")
    assert [epoch["skipped"] for epoch in saved["history"]] == [1, 0, 18]
    assert model(IMAGES).isfinite().all()


def test_it_learns_and_writes_its_folder(capsys):
    train.main(
        [
            "--config",
            "configs/demo.yaml",
            "--depth",
            "1",
            "--layer",
            "0",
            "--epochs",
            "2",
            "--batch-size",
            "32",
            "--out",
            "my run's",
        ]
    )
    history = [json.loads(line) for line in Path("my run's/metrics.jsonl").read_text().splitlines()]
    rows = list(csv.DictReader(Path("my run's/predictions.csv").read_text().splitlines()))
    assert [epoch["epoch"] for epoch in history] == [1, 2] and len(rows) == 1000
    right = sum(row["label"] == row["prediction"] for row in rows)
    assert history[-1]["top1"] == pytest.approx(right / 10) and right > 500

    result, _, command = capsys.readouterr().out.splitlines()
    evaluate.main(shlex.split(command)[2:])
    assert capsys.readouterr().out.strip() == result


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_reloads_to_the_same_logits(photos, monkeypatch, variant):
    models, new_model = [], train._new_model
    monkeypatch.setattr(train, "_new_model", lambda *a: models.append(new_model(*a)) or models[0])
    run(photos, "run", variant=variant)
    logits = load_checkpoint("run/ckpt.pt")[0](IMAGES)
    assert logits.equal(models[0](IMAGES)) and logits.abs().max() > 0


def test_freeze_trains_only_what_follows(photos):
    run(photos, "run", freeze=2)
    start = train._new_model(Settings(**RECIPE), 3)
    for name, parameter in start.named_parameters():
        frozen = name.startswith(("cls", "pos", "patch", "blocks.0", "blocks.1"))
        assert weights("run")[name].equal(parameter) == frozen, name
    assert not Path("cache").exists()  # Augmented images can't be cached.


@pytest.mark.parametrize("batch_size", [128, 17])  # fewer images than a batch; a last batch of one
def test_odd_batches(photos, batch_size):
    scores = run(photos, "run", batch_size=batch_size, epochs=1)
    assert (scores["count"], scores["top5"]) == (3, None)
    assert weights("run")["head.weight"].abs().max() > 0


def test_tuning_never_touches_the_test_images(tmp_path):
    make_photos(tmp_path / "set" / "train")
    for path in make_photos(tmp_path / "set" / "test").rglob("*.png"):
        path.write_text("unreadable")
    assert run("set", "run", val_fraction=0.3)["count"] == 6
    s = Settings(dataset="set/train", val_fraction=0.3)
    task = train._load_task(s)
    assert sorted(task.learn + task.held_out["val"] + task.held_out["test"]) == list(range(21))


def test_names_stay_text_in_the_csv(tmp_path):
    run(make_photos(tmp_path / "set", ["=1+1", 'a, "b"']), "run")
    with open("run/predictions.csv", encoding="utf-8", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["'=1+1", 'a, "b"']


def test_runs_that_start_together_get_folders_of_their_own():
    s = Settings(dataset="a[1]")
    with ThreadPoolExecutor(4) as pool:
        folders = sorted(pool.map(train._claim_folder, [s] * 4))
    assert len(set(folders)) == 4
    folders[0].rmdir()
    assert train._claim_folder(Settings(dataset="a[1]", resume=True)) == folders[-1]


def test_a_run_is_never_overwritten(photos):
    assert [run(photos, None)["out"] for _ in range(2)] == [
        str(Path(f"runs/photos-spc-2-run{n}")) for n in (1, 2)
    ]
    out = run(photos, None, resume=True)["out"]
    assert out.endswith("run2")
    assert "--resume" in fails(train.main, *flags(photos, out))
    assert "lr was 0.003" in fails(train.main, *flags(photos, out, resume=True, lr=1))
    data.draw_shape(0)[0].save(photos / "gull" / "new.png")
    assert "not those" in fails(train.main, *flags(photos, out, resume=True))
    assert_same_run(out, "runs/photos-spc-2-run1")


@pytest.mark.parametrize(
    "changes", [{"optimizer": "sgd"}, {"precision": "float16"}, {"freeze": 2, "augment": False}]
)
def test_ctrl_c_prints_a_command_that_resumes_exactly(photos, monkeypatch, capsys, changes):
    run(photos, "whole", epochs=3, **changes)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 4, KeyboardInterrupt())
        train.main(flags(photos, "broken", epochs=3, **changes))
    assert len(load_checkpoint("broken/ckpt.pt")[1]["history"]) == 1
    train.main(shlex.split(capsys.readouterr().err.splitlines()[-1])[2:])
    assert_same_run("whole", "broken")


def test_a_killed_run_resumes_exactly_with_spawned_workers(photos):
    run(photos, "whole", epochs=12)
    arguments = flags(photos, "broken", epochs=12, workers=1, resume=True)
    with subprocess.Popen(script("train.py", *arguments), stderr=subprocess.DEVNULL) as process:
        while not Path("broken/ckpt.pt").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert len(load_checkpoint("broken/ckpt.pt")[1]["history"]) < 12
    method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        train.main(arguments)
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert_same_run("whole", "broken")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on file size to set")
def test_a_full_disk_leaves_the_last_checkpoint(photos, monkeypatch):
    import resource

    run(photos, "whole", epochs=3)
    with monkeypatch.context() as patch:
        stop_at(patch, 3, torch.OutOfMemoryError())
        assert "--micro-batch" in fails(train.main, *flags(photos, "broken", epochs=3))
    before, limits = Path("broken/ckpt.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = fails(train.main, *flags(photos, "broken", epochs=3, resume=True))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "can't write" in message and Path("broken/ckpt.pt").read_bytes() == before
    assert not list(Path("broken").glob("*.part"))
    run(photos, "broken", epochs=3, resume=True)
    assert_same_run("whole", "broken")


def test_a_run_moves_with_its_photos(photos, tmp_path, monkeypatch):
    run(photos, "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 3, KeyboardInterrupt())
        run(photos, "broken")
    run(photos.rename(tmp_path / "moved"), Path("broken").rename("there"), resume=True)
    assert_same_run("whole", "there")
