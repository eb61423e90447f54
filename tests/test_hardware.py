import multiprocessing
import os
import subprocess
from unittest.mock import Mock

import pytest
import torch
from conftest import fails, flags, script, small_model
from torch._subclasses.fake_tensor import FakeTensorMode

import data
import evaluate
import train
from support import hardware
from svdvit import VARIANTS


def test_a_precision_that_the_device_lacks_becomes_float32(capsys):
    assert hardware.pick_precision("float16", torch.device("cpu")) == "float32"
    assert "float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}, "bfloat16"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, "bfloat16"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, "float32"),
        ({"cpu_name": "AMD Ryzen", "avx512_bf16": False, "amx_bf16": False}, "float32"),
        ({"cpu_name": "Apple M1"}, "float32"),
    ],
)
def test_a_cpu_uses_bfloat16_only_where_it_is_faster(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert hardware.native_precision(torch.device("cpu")) == expected


def test_an_older_pytorch_uses_float32_on_a_cpu(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert hardware.native_precision(torch.device("cpu")) == "float32"


@pytest.mark.parametrize(
    "cores, method, expected",
    [(2, "fork", 2), (4, "fork", 4), (24, "fork", 24), (96, "fork", 32), (32, "spawn", 4)],
)
def test_workers_follow_the_cores_that_we_may_use(monkeypatch, cores, method, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda _: method)
    assert hardware.pick_workers(None, torch.device("cuda")) == expected
    assert hardware.pick_workers(None, torch.device("cpu")) == 0


@pytest.mark.parametrize(
    "cause", ["CUDA error: no kernel image is available for execution", "CUDA error: out of memory"]
)
def test_a_card_that_fails_gives_its_own_reason(monkeypatch, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", Mock(side_effect=RuntimeError(f"{cause}\nFor debugging")))
    message = fails(train.main)
    assert cause in message and "auto" not in message


@pytest.mark.parametrize(
    "text",
    [
        "DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that "
        "dataloader's workers are out of shared memory.",
        "unable to write to file </torch_7_1_0>: No space left on device (28)",
    ],
)
def test_too_little_shared_memory_names_both_ways_out(checkpoint, photos, monkeypatch, text):
    evaluate.main([str(checkpoint), "--workers", "0"])
    error = RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly")
    error.__cause__ = RuntimeError(text)
    monkeypatch.setattr(data.Loader, "epoch", Mock(side_effect=error))
    for message in fails(train.main, *flags(photos, "new")), fails(evaluate.main, checkpoint):
        assert "--shm-size" in message and "--workers 0" in message


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA error"),
        RuntimeError("MPS backend out of memory (MPS allocated: 5.10 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_every_device_runs_out_of_memory_in_the_same_words(photos, monkeypatch, error):
    monkeypatch.setattr(train, "step", Mock(side_effect=error))
    assert "Lower --micro-batch" in fails(train.main, *flags(photos, "run"))


def test_the_device_and_a_cpus_prospects_come_before_any_download(monkeypatch, capsys):
    monkeypatch.setattr("support.download.download", Mock(side_effect=OSError("downloading")))
    assert "downloading" in fails(train.main, "--device", "cpu")
    first, second = capsys.readouterr().err.splitlines()
    assert "cpu" in first and second.startswith("note")


def test_float16_on_apples_gpu_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("mps"))
    assert "float16" in fails(train.main, "--precision", "float16")


@pytest.mark.slow
def test_compiling_without_a_compiler_gives_one_line(photos):
    command = script("train.py", *flags(photos, "run", variant="cls", compile=True))
    bare = os.environ | {"CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("inductor")}
    said = subprocess.run(command, env=bare, capture_output=True, text=True).stderr
    assert "--compile" in said.splitlines()[-1] and "Traceback" not in said


def trace_on_cuda(model):
    """Fake tensors have a device and a shape but no numbers, so they need no GPU."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        try:
            torch.empty(2, device="cuda")[1:]
        except RuntimeError:
            pytest.skip("this PyTorch needs a driver even to slice a fake CUDA tensor")
        tensors = [*model.named_parameters(), *model.named_buffers()]
        state = {name: torch.empty(tensor.shape, device="cuda") for name, tensor in tensors}
        return torch.func.functional_call(model, state, torch.empty(2, 3, 16, 16, device="cuda"))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_stays_on_a_cuda_device(variant, training):
    logits = trace_on_cuda(small_model(variant=variant).train(training))
    assert (logits.device.type, logits.shape) == ("cuda", (2, 5))
