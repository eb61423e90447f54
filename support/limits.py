"""The values that each setting may have. Any other is a typing error or would fill the memory."""

from collections.abc import Callable
from typing import Any

from support.errors import UserError
from support.hardware import PRECISIONS

MAX_PARAMETERS = 5_000_000_000
CHOICES = {"optimizer": ("adam", "sgd"), "precision": ("auto", *PRECISIONS)}
RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "above 0": (lambda x: x > 0, "epochs batch_size micro_batch save_every eval_every lr head_lr"),
    "0 or more": (lambda x: x >= 0, "warmup_epochs weight_decay freeze"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "crop"),
    "from 0 to below 1": (lambda x: 0 <= x < 1, "val_fraction momentum label_smoothing"),
    "above 0 and below 1": (lambda x: 0 < x < 1, "test_fraction"),
    "from 0 to 100": (lambda x: 0 <= x <= 100, "logit_adjustment"),
    "from 0 to 256": (lambda x: 0 <= x <= 256, "depth workers"),
    "at most 1,000": (lambda x: x <= 1000, "iterations"),
    "at most 4,096": (lambda x: x <= 4096, "image_size sketch_size ssva_tokens"),
    "at most 16,384": (lambda x: x <= 16_384, "patches idrsvd_dim"),
    "from 0 to 100,000": (lambda x: 0 <= x <= 100_000, "min_steps enough_photos"),
    "from 0 to 2^32": (lambda x: 0 <= x <= 2**32, "seed split_seed"),
}


def check(values: dict[str, Any]) -> None:
    listed = {f"one of {', '.join(words)}": (words.__contains__, n) for n, words in CHOICES.items()}
    for rule, (holds, names) in (RULES | listed).items():
        for name in names.split():
            if values[name] is not None and not holds(values[name]):
                raise UserError(f"{name} must be {rule}, not {values[name]!r}.")
    if values["freeze"] > values["depth"]:
        raise UserError(f"freeze must be at most {values['depth']}, the number of blocks.")
    check_size(values, head=0)


def check_size(c: dict[str, Any], head: int) -> None:
    """Refuse a huge model before building it. `c` has its shape, and `head` its head's size."""
    blocks = c["depth"] * (4 + 2 * c["mlp_ratio"]) * c["dim"] ** 2
    body = blocks + 3 * c["patch_size"] ** 2 * c["dim"]
    if body + head > MAX_PARAMETERS:
        advice = "Lower dim, depth, mlp_ratio or patch_size."
        if head > body:
            advice = "Most are in the head, so use fewer classes, or --variant cls."
        raise UserError(
            f"this model would have {body + head:,} parameters, and the limit is "
            f"{MAX_PARAMETERS:,}. {advice}"
        )
