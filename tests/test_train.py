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
from unittest.mock import Mock

import pytest
import torch
from conftest import (
    CPU,
    RECIPE,
    fails,
    first_model,
    flags,
    labelled,
    make_photos,
    noise_photos,
    parse,
    run,
    script,
    small_model,
    stop_at,
)
from torch.optim.optimizer import register_optimizer_step_pre_hook

import evaluate
import train
from support import hardware
from support.shapes import draw_shape
from svdvit import READOUTS, VARIANTS, load_checkpoint
from train import Settings
from workflow import runs

IMAGES, LABELS = torch.randn(7, 3, 16, 16), torch.arange(7) % 5


def weights(out):
    return torch.load(Path(out, "ckpt.pt"), weights_only=True)["model"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), atol=0, rtol=0)
    for name in ("metrics.jsonl", "predictions.csv"):
        assert Path(a, name).read_bytes() == Path(b, name).read_bytes()


def loss_for(forward, sizes=(1, 1, 1, 1, 1), **changes):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    return train.make_loss(forward, Settings(**RECIPE | changes), labelled(labels, sizes), CPU)


def stepper(model, **changes):
    """train.step for this model, at the peak rates."""
    s = Settings(**RECIPE | changes)
    optimizer = train.make_optimizer(model, s)
    for group in optimizer.param_groups:
        group["lr"] = group["peak"]
    loss_of = loss_for(hardware.with_autocast(model, torch.device("cpu"), s.precision), **changes)
    learner = train.Learner(loss_of, optimizer, torch.amp.GradScaler("cpu"), s.micro_batch or 99)
    return lambda x, y: train.step(learner, x, y).item()


def test_the_schedule_matches_pytorchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    lr = torch.optim.lr_scheduler
    schedule = lr.SequentialLR(
        optimizer,
        [lr.LinearLR(optimizer, 0.1, total_iters=9), lr.CosineAnnealingLR(optimizer, 90)],
        [10],
    )
    for step in range(100):
        assert train.schedule(Settings(epochs=10, warmup_epochs=1), step, 10) == pytest.approx(
            schedule.get_last_lr()[0]
        )
        optimizer.step()
        schedule.step()


def test_the_optimizer_gets_those_rates_over_a_broken_and_resumed_run(photos, monkeypatch):
    rates, recipe = [], {"epochs": 4, "warmup_epochs": 1, "lr": 0.01, "head_lr": 0.1}
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: rates.append([group["lr"] for group in optimizer.param_groups])
    ):
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            stop_at(patched, 6, KeyboardInterrupt())
            run(photos, "run", **recipe)
        run(photos, "run", **recipe, resume=True)
    # Three steps an epoch: a third, two thirds and all of the peak, and then cos² from 0 to 80°.
    shares = [1 / 3, 2 / 3, 1, *(math.cos(math.radians(10 * i)) ** 2 for i in range(9))]
    assert rates == [pytest.approx([0.01 * share, 0.1 * share]) for share in shares]


def test_a_run_shorter_than_its_warm_up_still_peaks_and_decays():
    rates = [train.schedule(parse(["--epochs", "2"]), step, 50) for step in range(100)]
    assert max(rates) == 1 and rates[-1] < 0.01


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_accumulated_steps_match_a_plain_loop(optimizer, smoothing):
    ours, plain = (small_model(variant="mean").double() for _ in range(2))
    step = stepper(
        ours,
        micro_batch=3,
        optimizer=optimizer,
        head_lr=0.01,
        warmup_epochs=0,
        label_smoothing=smoothing,
    )
    groups = [
        {"params": [p for n, p in plain.named_parameters() if "head" not in n], "lr": 3e-3},
        {"params": plain.head.parameters(), "lr": 0.01},
    ]
    reference = (
        torch.optim.Adam(groups) if optimizer == "adam" else torch.optim.SGD(groups, momentum=0.9)
    )
    for _ in range(3):
        reference.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            plain(IMAGES.double()), LABELS, label_smoothing=smoothing
        )
        loss.backward()
        reference.step()
        target = torch.tensor([1 - smoothing, 0, 0, 0, 0]) + smoothing / 5
        floor = torch.distributions.Categorical(target).entropy()
        assert step(IMAGES.double(), LABELS) == pytest.approx((loss - floor).item(), rel=1e-5)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_weight_decay_shrinks_each_weight_by_the_rate_times_the_decay(optimizer):
    start, plain, decayed = (small_model(variant="cls") for _ in range(3))
    for model, decay in (plain, 0), (decayed, 0.5):
        recipe = {"optimizer": optimizer, "lr": 0.1, "warmup_epochs": 0, "weight_decay": decay}
        stepper(model, **recipe)(IMAGES, LABELS)
    for name, before in start.named_parameters():
        shrunk = plain.get_parameter(name) - decayed.get_parameter(name)
        torch.testing.assert_close(shrunk, 0.1 * 0.5 * before, atol=1e-5, rtol=0)


def test_the_loss_of_a_perfect_answer_is_zero_with_smoothing_too():
    perfect = (0.7 * torch.eye(5) + 0.3 / 5).log()
    assert abs(loss_for(torch.clone, label_smoothing=0.3)(perfect, torch.arange(5))) < 1e-5


def test_logit_adjustment_is_menons_loss():
    """His equation 10: log(1 + the sum of (size / true size)^τ e^(logit - true logit))."""
    sizes, logits = [70, 5, 20, 1, 9], torch.randn(7, 5)
    expected = sum(
        math.log(sum((sizes[c] / sizes[y]) ** 1.5 * math.exp(row[c] - row[y]) for c in range(5)))
        for row, y in zip(logits, LABELS, strict=True)
    )
    found = loss_for(torch.clone, sizes, logit_adjustment=1.5)(logits, LABELS)
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_with_nothing_to_go_by_adjustment_and_smoothing_favour_no_class():
    labels, logits = torch.tensor([0] * 70 + [1] * 5), torch.zeros(2, requires_grad=True)
    adjusted = loss_for(torch.clone, (70, 5), logit_adjustment=1, label_smoothing=0.3)
    adjusted(logits.expand(75, 2), labels).backward()
    assert logits.grad.abs().max() < 1e-4


def test_logit_adjustment_changes_nothing_on_even_classes(photos):
    for tau in (0, 2):
        run(photos, f"tau{tau}", logit_adjustment=tau, label_smoothing=0.3)
    assert_same_run("tau0", "tau2")


def test_logit_adjustment_counts_only_the_photos_that_are_learned_from(photos, monkeypatch):
    noise_photos(photos / "gull", count=13)
    monkeypatch.setattr(train, "make_loss", spy := Mock(wraps=train.make_loss))
    run(photos, "run", logit_adjustment=1, epochs=1)
    assert torch.tensor(spy.call_args.args[2].labels).bincount().tolist() == [16, 6, 6]


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_bad_batch_never_reaches_the_weights(fault, precision, optimizer):
    model = small_model()
    step = stepper(model, precision=precision, optimizer=optimizer)
    hook = model.norm.bias.register_hook(
        lambda grad: grad * math.inf if fault == "gradient" else grad
    )
    assert math.isnan(step(IMAGES * (math.nan if fault == "loss" else 1), LABELS))
    torch.testing.assert_close(model.state_dict(), small_model().state_dict(), atol=0, rtol=0)
    hook.remove()
    assert math.isfinite([step(IMAGES, LABELS) for _ in range(10)][-1])
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("scaled", [True, False])  # Apple's GPU has no scaler.
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_skipping_is_exactly_a_plain_loop_that_leaves_the_batch_out(optimizer, scaled):
    ours, plain, s = small_model(), small_model(), Settings(**RECIPE, optimizer=optimizer)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    learner = train.Learner(loss_for(ours), train.make_optimizer(ours, s), scaler, 99)
    reference = torch.optim.Adam(plain.parameters(), s.lr, fused=True)
    if optimizer == "sgd":
        reference = torch.optim.SGD(plain.parameters(), s.lr, 0.9, fused=True)
    for factor in math.nan, 1, 2, math.inf, 3:
        skipped = train.step(learner, factor * IMAGES, LABELS).isnan()
        assert skipped != math.isfinite(factor)
        if not skipped:
            (loss_for(plain)(factor * IMAGES, LABELS) / 7).backward()
            reference.step()
            reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "is_bad, skipped",
    [(lambda n: n == 2 or n >= 36, [1, 0, 18]), (lambda n: n % 20 > 0, [17])],
)
def test_skips_are_counted_and_many_stop_the_run(photos, monkeypatch, is_bad, skipped):
    step, numbers = train.step, iter(range(999))

    def spoiled(learner, x, y):
        return step(learner, x * math.nan if is_bad(next(numbers)) else x, y)

    monkeypatch.setattr(train, "step", spoiled)
    assert "--lr" in fails(train.main, *flags(photos, "run", batch_size=1, epochs=5))
    model, saved = load_checkpoint("run/ckpt.pt")
    assert [epoch["skipped"] for epoch in saved["history"]] == skipped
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
    assert capsys.readouterr().out.splitlines()[0] == result


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_reloads_to_the_same_logits(photos, monkeypatch, variant):
    models, new_model = [], train.new_model
    monkeypatch.setattr(train, "new_model", lambda *a: models.append(new_model(*a)) or models[0])
    run(photos, "run", variant=variant)
    logits = load_checkpoint("run/ckpt.pt")[0](IMAGES)
    assert logits.equal(models[0](IMAGES)) and logits.abs().max() > 0


def test_freeze_trains_only_what_follows(photos):
    run(photos, "run", freeze=2)
    start = first_model(flags(photos, None))
    for name, parameter in start.named_parameters():
        frozen = name.startswith(("cls", "pos", "patch", "blocks.0", "blocks.1"))
        assert weights("run")[name].equal(parameter) == frozen, name
    assert not any(Path("cache").glob("*/probe"))  # Augmented images can't be cached.


@pytest.mark.parametrize("batch_size", [128, 17])  # fewer images than a batch; a last batch of one
def test_odd_batches(photos, batch_size):
    scores = run(photos, "run", batch_size=batch_size, epochs=1)
    assert (scores["count"], scores["top5"]) == (3, None)
    assert weights("run")["head.weight"].abs().max() > 0


def test_names_stay_text_in_the_csv(tmp_path):
    run(make_photos(tmp_path / "set", ["=1+1", 'a, "b"']), "run")
    with open("run/predictions.csv", encoding="utf-8", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["'=1+1", 'a, "b"']


def test_runs_that_start_together_get_folders_of_their_own():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(runs.new_folder, ["a[1]"] * 4, ["cls"] * 4))) == 4


def test_a_run_is_never_overwritten(photos):
    assert [run(photos, None)["out"] for _ in range(2)] == [
        str(Path(f"runs/photos-spc-2-run{n}")) for n in (1, 2)
    ]
    out = run(photos, None, resume=True)["out"]
    assert out.endswith("run2")
    assert "--resume" in fails(train.main, *flags(photos, out))
    assert "lr was 0.003" in fails(train.main, *flags(photos, out, resume=True, lr=1))
    draw_shape(0)[0].save(photos / "gull" / "new.png")
    assert "not those" in fails(train.main, *flags(photos, out, resume=True))
    assert_same_run(out, "runs/photos-spc-2-run1")


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": "sgd"},
        {"precision": "float16"},
        {"freeze": 2, "augment": False},
        {"freeze": 3, "augment": False, "variant": "foreground"},
    ],
)
def test_ctrl_c_prints_a_command_that_resumes_exactly(photos, monkeypatch, capsys, changes):
    run(photos, "whole", epochs=3, **changes)
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        stop_at(patched, 4, KeyboardInterrupt())
        train.main(flags(photos, "broken", epochs=3, **changes))
    assert len(load_checkpoint("broken/ckpt.pt")[1]["history"]) == 1
    train.main(shlex.split(capsys.readouterr().err.splitlines()[-1])[2:])
    assert_same_run("whole", "broken")


@pytest.mark.slow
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
    with monkeypatch.context() as patched:
        stop_at(patched, 3, torch.OutOfMemoryError())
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
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        stop_at(patched, 3, KeyboardInterrupt())
        run(photos, "broken")
    run(photos.rename(tmp_path / "moved"), Path("broken").rename("there"), resume=True)
    assert_same_run("whole", "there")


def test_eval_every_skips_scoring_and_changes_nothing_else(photos):
    run(photos, "always", epochs=5)
    run(photos, "seldom", epochs=5, eval_every=2)
    always, seldom = (
        load_checkpoint(f"{out}/ckpt.pt")[1]["history"] for out in ("always", "seldom")
    )
    assert [epoch["epoch"] for epoch in seldom if "top1" in epoch] == [2, 4, 5]
    assert all(a.items() >= b.items() for a, b in zip(always, seldom, strict=True))


@pytest.mark.parametrize("seconds, saved", [(0.01, [*range(1, 31)]), (0.6, [1, 13, 25, 30])])
def test_by_default_it_scores_ten_times_and_saves_in_a_twentieth_of_the_time(
    photos, monkeypatch, seconds, saved
):
    """An epoch takes one second here, and saving takes `seconds`."""
    run(photos, "always", epochs=30, eval_every=1, batch_size=18)
    spent, epochs, step, save = [], [], train.step, torch.save
    monkeypatch.setattr(runs, "time", Mock(monotonic=lambda: 1e9 + sum(spent)))
    monkeypatch.setattr(train, "step", lambda *a: spent.append(1.001) or step(*a))

    def slow_save(content, file):
        spent.append(seconds)
        epochs.append(len(content["history"]))
        save(content, file)

    monkeypatch.setattr(torch, "save", slow_save)
    run(photos, "run", epochs=30, save_every=None, batch_size=18)
    history = load_checkpoint("run")[1]["history"]
    assert epochs == saved and [e["epoch"] for e in history if "top1" in e] == [*range(3, 31, 3)]
    torch.testing.assert_close(weights("run"), weights("always"), atol=0, rtol=0)


def test_close_classes_do_not_tie_in_bfloat16():
    model = small_model(variant="cls", num_classes=2)
    model.head.weight.data[1], model.head.bias.data[:] = (
        model.head.weight[0],
        torch.tensor([5, 5.001]),
    )
    assert hardware.with_autocast(model, CPU.device, "bfloat16")(IMAGES).argmax(1).all()


@pytest.mark.slow
def test_a_second_run_in_the_same_folder_is_refused(photos):
    arguments = flags(photos, "run", epochs=100_000, resume=True)
    with subprocess.Popen(script("train.py", *arguments), stderr=subprocess.DEVNULL) as process:
        try:
            while not Path("run/config.yaml").exists() and process.poll() is None:
                time.sleep(0.01)
            before = Path("run/config.yaml").read_bytes()
            assert "another run" in fails(train.main, *flags(photos, "run", lr=1))
            assert Path("run/config.yaml").read_bytes() == before
        finally:
            process.kill()


def test_ctrl_c_during_the_first_save_promises_no_epoch(photos, monkeypatch, capsys):
    save = torch.save

    def interrupted(content, file):
        save(content, Mock(write=Mock(side_effect=[64, 64, 64, KeyboardInterrupt] + [1] * 9999)))

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(SystemExit, match="130"):
        train.main(flags(photos, "run"))
    assert "--resume" not in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path("run").glob("ckpt*"))
    monkeypatch.setattr(torch, "save", save)
    assert run(photos, "run")["count"] == 3  # The advice works.


@pytest.mark.parametrize("freeze", [0, 3])
@pytest.mark.parametrize("variant", READOUTS)
def test_a_readout_learns_with_frozen_blocks_and_without(photos, variant, freeze):
    run(
        photos,
        "run",
        variant=variant,
        freeze=freeze,
        augment=False,
        epochs=10,
        head_lr=0.1,
        label_smoothing=0,
        min_steps=0,
    )
    model, saved = load_checkpoint("run/ckpt.pt")
    start = first_model(flags(photos, None, variant=variant))
    assert saved["history"][-1]["loss"] < 0.9  # Guessing costs ln 3 = 1.1.
    assert model.blocks[2].mlp.fc1.weight.equal(start.blocks[2].mlp.fc1.weight) == bool(freeze)
