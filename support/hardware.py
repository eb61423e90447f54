"""Where, how precisely and with how many loader processes to compute."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from support.console import note, say
from support.errors import UserError

PRECISIONS = ("float32", "bfloat16", "float16")
Forward = Callable[[Tensor], Tensor]


class Machine(NamedTuple):
    device: torch.device
    precision: str


def for_training(settings: dict[str, Any]) -> Machine:
    """The device and the precision that a run's settings ask for."""
    device, precision = pick_device(settings["device"]), settings["precision"]
    if precision == "float16" and device.type == "mps":  # PyTorch 2.7's loss scaler needs float64.
        raise UserError("--precision float16 can't train on Apple's GPU. Use float32 or bfloat16.")
    precision = native_precision(device) if precision == "auto" else precision
    say(f"Computing on {device} in {precision}")
    if device.type == "cpu" and settings["weights"] != "none" and not settings["freeze"]:
        note("on a CPU, training every block can take days. The recipes in configs/ take minutes.")
    return Machine(device, precision)


def pick_device(name: str) -> torch.device:
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"can't use the device {name!r} ({cause}). Give another --device, such as cpu, or see "
            "docs/machines.md."
        ) from error
    device = torch.device(name)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def native_precision(device: torch.device) -> str:
    """The fastest precision that the hardware has. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # new in PyTorch 2.11
        return "float32"
    # Intel's CPUs have AVX-512's bfloat16 too, but are slower in it than in float32 without AMX.
    cpu = torch.cpu.get_capabilities()
    needed = "amx_bf16" if "Intel" in cpu.get("cpu_name", "") else "avx512_bf16"
    return "bfloat16" if cpu.get(needed) else "float32"


def pick_precision(trained_in: str, device: torch.device) -> str:
    """The precision that a checkpoint was trained in, unless this device lacks it."""
    available = ["float32", native_precision(device)]
    if device.type == "cuda":
        available.append("float16")
    if trained_in in available:
        return trained_in
    note(f"{device} has no native {trained_in}; using float32.")
    return "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Mixed precision: matrix products run in 16 bits, while weights and tokens keep 32."""
    half = torch.bfloat16 if precision == "bfloat16" else torch.float16
    return torch.autocast(device.type, half, enabled=precision != "float32")


def with_autocast(forward: Forward, device: torch.device, precision: str) -> Forward:
    """Wrap `forward` to move its input to the device, use `autocast`, and return float32."""

    def run(x: Tensor) -> Tensor:
        with autocast(device, precision):
            return forward(move(x, device)).float()

    return run


def move(x: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting, but only on CUDA: on Apple's GPU, that can read freed memory."""
    return x.to(device, non_blocking=device.type == "cuda")


def pick_workers(workers: int | None, device: torch.device) -> int:
    """Processes for each loader. On a CPU they would only take cores from the model."""
    if workers is not None:
        return workers
    if device.type == "cpu":
        return 0
    # A cluster's job may use only some of the machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # A forked worker shares our memory. Any other imports its own PyTorch, at about 400 MB.
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    return min(cores or 1, 8 if method == "fork" else 2)
