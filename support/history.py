"""A run's history: the loss and the scores of each epoch."""

from typing import Any

from tqdm import tqdm

from support.console import say
from support.errors import UserError

Epoch = dict[str, Any]  # a line of metrics.jsonl: `summarize`'s keys, and any `Scores`


def summarize(epoch: int, losses: list[float | None]) -> Epoch:
    """`losses` has one for each batch. None stands for a batch that was skipped."""
    good = [loss for loss in losses if loss is not None]
    mean = sum(good) / len(good) if good else None
    return {"epoch": epoch, "loss": mean, "skipped": len(losses) - len(good)}


def check_skips(losses: list[float | None], steps: int) -> None:
    """Stop a run that has skipped 20 batches in a row, or all of its `steps` if it has fewer.
    Some skips are normal in float16, whose loss scale may take about ten steps to settle."""
    if losses[-20:].count(None) == (most := min(20, steps)):
        raise UserError(
            f"{most} batches in a row had a loss or gradient that is not finite. Start a new run, "
            "in another --out, with a lower --lr or with --precision float32."
        )


def report(last: Epoch, epochs: int, seconds: float) -> None:
    """Print a line about the last epoch. `seconds` is the mean time of an epoch so far."""
    parts = ["loss none" if last["loss"] is None else f"loss {last['loss']:.4f}"]
    if "top1" in last:
        parts.append(f"{last['split']} top-1 {last['top1']:.2f}%")
    if "worst_group" in last:
        parts.append(f"worst group {last['worst_group']['top1']:.2f}%")
    if last["skipped"]:
        parts.append(f"{last['skipped']} batches skipped as not finite")
    left = tqdm.format_interval(seconds * (epochs - last["epoch"]))
    say(f"epoch {last['epoch']}/{epochs}: {', '.join(parts)} ({left} left)")
