"""What keeps a GPU busy, counted without one: passes, waits, copies, bytes and compiled graphs."""

import re
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from conftest import CPU, RECIPE, flags, interrupted, labelled, run, small_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import data
import svdvit
import train
from experiments import benchmark
from support import hardware
from svdvit import Config, SVDViT, load_checkpoint, preprocess
from train import Settings

# Each of these makes the host wait for a GPU: for a value, a result's size or an error code.
WAITS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"}
WAITS |= {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "cholesky_solve"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.on_the_cpu = Counter(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names[operation.overloadpacket.__name__] += 1
        if isinstance(result, torch.Tensor) and result.device.type == "cpu" and result.ndim:
            self.on_the_cpu.append(operation)
        return result


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("variant, waits", [("cls", {}), ("spc", {"_linalg_eigh": 1})])
def test_a_step_reads_nothing_back_but_what_eigh_does(
    photos, monkeypatch, variant, waits, optimizer
):
    step, steps = train.step, []

    def watched(*arguments):
        with Operations() as seen:
            steps.append(seen.names)
            return step(*arguments)

    monkeypatch.setattr(train, "step", watched)
    run(photos, "run", variant=variant, optimizer=optimizer, label_smoothing=0.3)
    assert len(steps) == 6
    for names in steps:
        assert {name: names[name] for name in WAITS & names.keys()} == waits
        assert names["convolution"] == 1  # one pass


def test_an_epoch_reads_its_losses_back_seldom(monkeypatch):
    monkeypatch.setattr(train, "step", lambda *_: torch.ones(()))
    loader, journal = data.Loader([], range(120), 1), Mock()
    monkeypatch.setattr(loader, "epoch", lambda _: [(None, None)] * 120)
    learner = Mock(optimizer=Mock(param_groups=[]))
    assert len(train.train_epoch(Settings(), 1, loader, learner, journal)) == 120
    assert [len(call.args[0]) for call in journal.stop_if_diverging.call_args_list] == [
        50,
        100,
        120,
    ]


@pytest.mark.parametrize("variant", svdvit.VARIANTS)
def test_no_pass_makes_a_tensor_on_the_cpu(variant):
    model, meta = small_model(variant=variant, whitened_share=0.5).train(), torch.device("meta")
    model.to(meta)
    loss_of = train.make_loss(
        model, Settings(**RECIPE), labelled(range(5), "abcde"), CPU._replace(device=meta)
    )
    images, labels = torch.empty(2, 3, 16, 16, device=meta), torch.zeros(2, device=meta).long()
    with pytest.MonkeyPatch.context() as patch, Operations() as seen:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # "meta" has none.
        loss_of(images, labels).backward()
    assert seen.on_the_cpu == []


@pytest.mark.parametrize("augment", [False, True])
def test_a_batch_travels_as_bytes(photos, monkeypatch, augment):
    split = data.load(str(photos))[0]
    monkeypatch.setattr(hardware, "move", move := Mock(wraps=hardware.move))
    images, _ = next(
        data.Loader(data.Photos(split, 16, 0.9, augment), range(8), 8).epoch(0 if augment else None)
    )
    assert 4 * move.call_args_list[0].args[0].nbytes == images.nbytes
    assert augment or images.equal(
        torch.stack([preprocess(split.picture(i), 16, 0.9) for i in range(8)])
    )


def on_a_card(monkeypatch, gigabytes, precision, training=True):
    with torch.device("meta"):
        model = SVDViT(Config(num_classes=200))
    free = gigabytes * 2**30 - 1e9  # PyTorch's start and the weights have taken that much.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, gigabytes * 2**30))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return hardware.images_at_once(
        model, 128, hardware.Machine(torch.device("cuda"), precision), training
    )


@pytest.mark.parametrize("gigabytes, expected", [(80, 128), (16, 128), (12, 64), (6, 32), (1, 1)])
def test_a_card_takes_as_much_of_a_batch_as_it_holds(monkeypatch, gigabytes, expected):
    assert on_a_card(monkeypatch, gigabytes, "float16") == expected
    assert gigabytes < 6 or on_a_card(monkeypatch, gigabytes, "float16", training=False) == 128


def test_two_runs_of_a_grid_share_a_cards_memory(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert on_a_card(monkeypatch, 24, "bfloat16") == 64


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", ["cls", "spc+ssva+idrsvd"])
def test_the_memory_that_we_plan_for_is_what_a_pass_takes(monkeypatch, variant, precision):
    model, machine = (
        SVDViT(Config(variant=variant, dim=128, heads=2)),
        CPU._replace(precision=precision),
    )
    monkeypatch.setattr(hardware, "CPU_MEMORY", budget := 150e6)
    count = hardware.images_at_once(model, 1000, machine, training=True)
    images, forward = torch.randn(count, 3, 224, 224), hardware.with_autocast(model, *machine)
    assert (
        0.6 * budget
        < benchmark._peak_bytes(lambda: forward(images).sum().backward(), CPU.device)
        < budget
    )


@pytest.mark.slow
def test_compiling_takes_the_blocks_alone_and_once_for_all(photos, monkeypatch):
    """`aot_eager` traces both passes as the default backend does, and generates no code."""
    recipe = {"depth": 6, "layer": 5, "batch_size": 3, "epochs": 1, "optimizer": "sgd"}
    counter, compile_ = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=counter))
    for compiled in (False, True):
        run(photos, f"{compiled}", compile=compiled, **recipe)
    assert counter.frame_count == 4  # a whole block and the last one, in training and in scoring
    assert not any("linalg" in graph.code for graph in counter.graphs)
    eager, compiled = (load_checkpoint(out)[0].state_dict() for out in ("False", "True"))
    torch.testing.assert_close(compiled, eager)


def test_each_epoch_says_its_pace(photos, capsys):
    run(photos, "run")
    assert len(re.findall(r"\([1-9][\d,.]* images/s", capsys.readouterr().err)) == 2


@pytest.mark.parametrize(
    "first, second, expected",
    [
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32"),
    ],
)
def test_a_resumed_run_keeps_its_precision_or_says_why_not(
    photos, monkeypatch, capsys, first, second, expected
):
    monkeypatch.setattr(hardware, "native_precision", lambda _: first)
    interrupted(flags(photos, "run", precision="auto"), 4)
    monkeypatch.setattr(hardware, "native_precision", lambda _: second)
    train.run(["--out", "run", "--resume"])
    assert load_checkpoint("run")[1]["precision"] == expected
    assert (f"trained in {first}" in capsys.readouterr().err) == (first != expected)
