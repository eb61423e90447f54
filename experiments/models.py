"""The models that a study looks at: trained checkpoints, or else pretrained weights."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

from svdvit import SVDViT, load_checkpoint
from train import Settings, decide, model_config
from weights_convert import build


class Subject(NamedTuple):
    model: SVDViT
    name: str
    saved: dict[str, Any]  # the rest of its checkpoint; empty for pretrained weights


def add_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", default="in21k", help="the model if there is no --checkpoint (default: in21k)"
    )


def load(checkpoints: list[str] | None, weights: str, **settings: Any) -> Iterator[Subject]:
    """One at a time, since each may be large. `settings` are for the pretrained model."""
    if not checkpoints:
        values, found = decide({"weights": weights, "variant": "cls", "freeze": 0, **settings})
        yield Subject(build(model_config(Settings(**values), 0), found).eval(), "pretrained", {})
    for path in checkpoints or []:
        model, saved = load_checkpoint(path)
        c = model.config
        name = f"{c.variant} at layer {c.layer}" if model.spc else c.variant
        yield Subject(model, name, saved)
