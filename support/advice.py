"""Notes on settings that are allowed, but won't do what a user probably hopes."""

import torch

from settings import Settings
from support.console import note
from svdvit import Config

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
}
OPTIONS = set().union(*USES.values())


def ignored(variant: str) -> set[str]:
    return OPTIONS - USES.get(variant, OPTIONS)


def advise(s: Settings, device: torch.device) -> None:
    unused = {name for name in ignored(s.variant) if getattr(s, name) != getattr(Config, name)}
    if s.layer == s.freeze:  # A recipe puts it there for the variants that need it.
        unused.discard("layer")
    if unused:
        note(f"the variant {s.variant} ignores {', '.join(sorted(unused))}.")
    if s.variant.startswith("spc") and s.weights == "dinov2-small":
        note("SPC can do harm with these weights (docs/results.md). Compare it with --variant cls.")
    if s.variant in ("subspace", "covariance") and (s.head_lr or s.lr) < 4e-3:
        note(f"the head of {s.variant} learns slowly at this rate. Try --head-lr 2e-2.")
    if device.type == "cpu" and s.weights != "none" and not s.freeze:
        note(
            "training every block on a CPU can take days. Press Ctrl-C and add --config "
            "configs/quick.yaml, which takes minutes. If you have an NVIDIA card, this PyTorch "
            "can't use it: the README has the install line."
        )
