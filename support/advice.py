"""Checks before a run starts, and notes on what is allowed but won't do what a user hopes."""

from collections import Counter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch

from support import datasets, layouts, run_folder, weight_files
from support.console import note, say, some
from support.survey import note_two_labels, survey
from svdvit import READOUTS, Config

if TYPE_CHECKING:
    from data import Split
    from settings import Settings

# The options that each built-in variant reads. A variant of your own may read any.
MEAN = {"layer", "normalize"}
SVD = {"iterations", "stop_gradient"}
SPC = MEAN | SVD | {"rank", "sketch_size", "signs", "squared"}
USES = {
    "cls": set(),
    "cls8": set(),
    "mean": MEAN,
    "spc": SPC,
    "spc+ssva": SPC | {"ssva_tokens"},
    "spc+idrsvd": SPC | {"idrsvd_dim"},
    "spc+ssva+idrsvd": SPC | {"ssva_tokens", "idrsvd_dim"},
    "subspace": SVD | {"subspace_rank", "subspace_power"},
    "covariance": set(),
    "whitened": {"stop_gradient"},
}
OPTIONS = set().union(*USES.values())


def ignored(variant: str) -> set[str]:
    return OPTIONS - USES.get(variant, OPTIONS)


def check_settings(s: "Settings", device: torch.device, precision: str) -> None:
    say(f"{s.variant} on {device} in {precision}")
    if s.weights not in ("none", *weight_files.NAMED) and not run_folder.begun(vars(s)):
        weight_files.locate(s.weights)  # A missing file should stop us before any download.
    defaults = vars(Config()) | weight_files.inherited(vars(s))
    unused = {name for name in ignored(s.variant) if getattr(s, name) != defaults[name]}
    if s.layer == s.freeze:  # A recipe sets these for the variants that need them.
        unused -= {"layer", "stop_gradient"}
    if unused:
        note(f"the variant {s.variant} ignores {', '.join(sorted(unused))}.")
    if s.variant.startswith("spc") and s.weights == "dinov2-small":
        note("SPC can do harm with these weights (docs/results.md). Compare it with --variant cls.")
    rate = s.head_lr or s.lr
    if s.variant in READOUTS and rate < 4e-3:
        note(f"the head of {s.variant} learns slowly at this rate. Try --head-lr 2e-2.")
    if s.variant not in READOUTS and s.patch_size == 14 and rate > 4e-3:  # DINOv2, from any file
        note(f"that rate is too high for {s.variant}. Try --head-lr 8e-4 --label-smoothing 0.")
    if device.type == "cpu" and s.weights != "none" and not s.freeze:
        note(
            "training every block on a CPU can take days. Press Ctrl-C and add --config "
            "configs/quick.yaml, which takes minutes. If you have an NVIDIA card, this PyTorch "
            "can't use it: the README has the install line."
        )


def check_photos(s: "Settings", train: "Split", test: "Split | None") -> dict[str, str]:
    """Read every photo once, stop at what can't work, and return their hashes by name."""
    if len(train.classes) < 2 or s.num_classes not in (0, len(train.classes)):
        raise ValueError(
            f"expected {s.num_classes or 'at least 2'} classes, but {s.dataset} has "
            f"{len(train.classes)}: {some(train.classes)}. Each class needs a folder directly "
            "in --dataset, or in its train/." + layouts.csv_advice(Path(s.dataset).expanduser())
        )
    splits = [train, test] if test else [train]
    new_folder = s.dataset not in datasets.NAMES and not run_folder.begun(vars(s))
    memo = Path(s.cache_dir, "readable.txt").expanduser() if s.cache else None
    hashes = survey(*splits, decode=new_folder, memo=memo)

    twice, sizes = note_two_labels(splits, hashes), Counter(train.labels).most_common()
    own = {train.labels[i] for i, name in enumerate(train.names) if hashes[name] not in twice}
    if new_folder and (copies := [train.classes[i] for i, _ in sizes if i not in own]):
        raise ValueError(
            f"every photo of the class {copies[0]} is also in another class, as noted above. "
            f"Move whichever is the copy out of {s.dataset}."
        )
    (large, most), (small, fewest) = sizes[0], sizes[-1]
    if most >= 3 * fewest:
        remedy = "Add photos if you can" if s.logit_adjustment else "Try --logit-adjustment 1.5"
        note(
            f"the classes are uneven: {train.classes[small]} has {fewest:,} photos, and "
            f"{train.classes[large]} has {most:,}. {remedy}."
        )
    if new_folder and s.crop:
        sample = range(0, len(train), 1 + len(train) // 25)
        sides = [sorted(train.picture(i, at_least=64).size) for i in sample]
        if median(s.crop**2 * short / long for short, long in sides) < 0.5:
            note("the central crop drops over half of most photos. --crop 0 keeps them whole.")
    return hashes
