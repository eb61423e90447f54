from argparse import Namespace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import fails

from experiments import benchmark

CPU = torch.device("cpu")


def test_contenders_take_turns_in_a_rotating_order():
    order = []
    times = benchmark.race({name: partial(order.append, name) for name in "abc"}, 2, CPU)
    assert "".join(order) == "abccabbca" and all(len(t) == 2 for t in times.values())


def test_ratios_are_taken_round_by_round():
    assert benchmark.ratio(np.array([2, 20, 200]), np.array([1, 10, 100])) == "2.000 (2.00 to 2.00)"


def test_peak_memory_counts_what_is_held_at_once():
    def job():
        for _ in range(3):
            held = [torch.empty(1000), torch.empty(500)]
            del held

    assert benchmark._peak_bytes(job, CPU) == 6000


@pytest.mark.slow
def test_rsvd_is_as_accurate_as_pytorchs():
    torch.manual_seed(0)
    table = benchmark._solvers(Namespace(image_size=224, matrices=128, rounds=1), CPU)
    theirs, ours = (float(line.split("|")[-2]) for line in table.splitlines()[2:])
    # Each solver draws its own sketches, so either may come out ahead. With one power iteration
    # fewer, ours misses about 20 times more.
    assert 0 < ours <= 3 * theirs


def test_both_loaders_are_timed_on_the_same_crops(monkeypatch):
    batches = []
    monkeypatch.setattr(benchmark, "CASES", [((80, 60), 4, 3)])
    monkeypatch.setattr(benchmark, "_load", lambda *a, f=benchmark._load: batches.append(f(*a)))
    assert len(benchmark._loaders(rounds=1, image_size=32).splitlines()) == 4
    theirs, ours = batches[4:6]  # the first round with random crops
    assert (theirs - ours).abs().max() < 0.02 < (theirs - batches[6]).abs().max()


def test_out_of_memory_names_a_flag_that_the_benchmark_has(monkeypatch):
    monkeypatch.setattr(benchmark, "_models", Mock(side_effect=torch.OutOfMemoryError()))
    assert "Lower --batch-size" in fails(benchmark.main)


def test_foreground_is_timed_beside_cls(capsys):
    benchmark.main(
        ["--only", "foreground", "--rounds", "1", "--batch-size", "1", "--device", "cpu"]
    )
    plain, dropping = (
        line.split(" | ") for line in capsys.readouterr().out.strip().splitlines()[-2:]
    )
    assert plain[2].startswith("1.000") and dropping[0] == "| foreground" and float(dropping[1]) > 0


def test_the_first_command_on_a_gpu_takes_minutes_and_fits_12_gb(monkeypatch, capsys):
    calls, cuda = Mock(), torch.device("cuda")
    monkeypatch.setattr(benchmark.hardware, "pick_device", lambda _: cuda)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(benchmark, "_write_birds", calls.birds)
    monkeypatch.setattr(benchmark, "_models", calls.models)
    monkeypatch.setattr(benchmark.subprocess, "run", calls.run)
    calls.run.return_value = Mock(returncode=0, stdout="", stderr="")
    benchmark.main(["--only", "models", "run", "--precision", "float16"])
    assert "in about 7 minutes" in capsys.readouterr().err
    assert [call[0] for call in calls.mock_calls] == ["birds", *["run"] * 4, "models"]

    with torch.device("meta"):
        model = benchmark.SVDViT(benchmark.Config())
    weights = sum(p.nbytes for p in model.parameters())
    free = 12e9 - 1e9 - 4 * weights - 3 * 2 * weights  # less CUDA, four models and three Adams
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 12e9))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    batch, card = (
        calls.models.call_args.args[0].batch_size,
        benchmark.hardware.Machine(cuda, "float16"),
    )
    assert benchmark.hardware.images_at_once(model, batch, card, training=True) == batch
