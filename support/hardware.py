"""Where and how precisely to compute, on how many images at once, with how many processes."""

import math
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from support.console import note, say
from support.errors import InputError, first_line

PRECISIONS = ("float32", "bfloat16", "float16")
CPU_MEMORY = 1e9  # the bytes that we allow a pass on a CPU, where a larger one is slower
Forward = Callable[[Tensor], Tensor]


class Machine(NamedTuple):
    device: torch.device
    precision: str


def for_training(device_name: str, precision: str, so_far: str | None) -> Machine:
    """`so_far` is the precision of a resumed run's earlier epochs."""
    device = pick_device(device_name)
    if precision == "float16" and device.type == "mps":  # It would need the loss scaler.
        raise InputError("--precision float16 can't train on Apple's GPU. Use float32 or bfloat16.")
    if precision == "auto":
        precision = pick_precision(so_far, device) if so_far else native_precision(device)
    say(f"Computing on {device} in {precision}")
    return Machine(device, precision)


def pick_device(name: str) -> torch.device:
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"can't use the device {name!r}: {first_line(error)} Give another --device, such as "
            "cpu, or see docs/machines.md."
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
    note(f"the run was trained in {trained_in}, which {device} lacks natively. Using float32.")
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


def guarded_step(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler) -> Tensor:
    """Take the optimizer's step unless a gradient is infinite or NaN. Return whether it was
    skipped, as a tensor on the device, since reading it would make us wait."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    if not scaler.is_enabled():
        norm = torch.nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None])
        if norm.isfinite():
            optimizer.step()
        return ~norm.isfinite()
    # The scaler hands its verdict to a fused optimizer as a tensor, and halves its scale on a skip.
    one = weights[0].new_ones(())  # Scaling this gives the scale, without a wait for the device.
    scale_before = scaler.scale(one)
    scaler.step(optimizer)
    scaler.update()
    return scaler.scale(one) < scale_before


def images_at_once(model: Any, wanted: int, machine: Machine, training: bool) -> int:
    """Cut `wanted` images into as few equal pieces as fit in memory, and return a piece's size."""
    c, number = model.config, 4 if machine.precision == "float32" else 2  # bytes
    # For the backward pass, a block keeps its two LayerNorms' inputs in 32 bits, and in the working
    # precision their outputs, the queries, keys and values, the attention's result and the MLP's
    # hidden layer, before and after GELU. The pass itself needs room for about two more blocks.
    block = (c.patches + c.rank) * c.dim * (8 + (7 + 2 * c.mlp_ratio) * number)
    if machine == (torch.device("cpu"), "bfloat16"):  # There it keeps the attention's weights too.
        block += c.heads * c.patches**2 * number
    learning = [each for each in model.blocks if training and each.norm1.weight.requires_grad]
    each_image = (len(learning) + 2) * block
    # Autocast copies every weight, and one that learns has a gradient and Adam's two averages.
    fixed = sum(p.numel() * (2 + 12 * p.requires_grad) for p in model.parameters())
    fixed += wanted * 3 * c.image_size**2 * 4  # the whole batch's pixels

    free = CPU_MEMORY + fixed
    if machine.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(machine.device)
        sharing = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / torch.cuda.device_count())
        # A grid's runs may share the card, and CUDA's libraries will take some of it later.
        free = min(free, total / sharing - 1e9) - 0.5e9
    most = max(1, int(0.9 * (free - fixed) / each_image))  # Some is lost between allocations.
    return math.ceil(wanted / math.ceil(wanted / most))


def pick_workers(workers: int | None, device: torch.device) -> int:
    """Processes for each loader. On a CPU they would only take cores from the model."""
    if workers is not None:
        return workers
    if device.type == "cpu":
        return 0
    # A cluster's job may use only some of the machine's cores, and a grid's runs share those.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # A forked worker shares our memory. Any other imports its own PyTorch, at about 400 MB.
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    return min(share, 32 if method == "fork" else 4)
