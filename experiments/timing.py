"""Timing on a machine whose speed drifts: contenders take turns, and each round gives a ratio."""

import time
from collections.abc import Callable, Mapping

import numpy as np
import torch

from support.console import progress

Jobs = Mapping[str, Callable[[], object]]


def race(
    jobs: Jobs, rounds: int, device: torch.device, clock: Callable[[], float] = time.perf_counter
) -> dict[str, np.ndarray]:
    """Each job's seconds in each round, in a rotating order, after a round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for turn in progress(range(rounds + 1), "timing"):
        for name in np.roll(list(jobs), turn):
            began = clock()
            jobs[name]()
            torch.get_device_module(device).synchronize()
            times[name].append(clock() - began)
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def ratio(times: np.ndarray, reference: np.ndarray) -> str:
    """The median over rounds, with its quartiles."""
    low, middle, high = np.percentile(times / reference, [25, 50, 75])
    return f"{middle:.3f} ({low:.2f} to {high:.2f})"
