"""The models that a study looks at: trained checkpoints, or else pretrained weights."""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

from experiments import records
from support.errors import InputError
from svdvit import Checkpoint, SVDViT
from weights_convert import build
from workflow import defaults, runs, starting
from workflow.settings import Settings


class Subject(NamedTuple):
    model: SVDViT
    name: str
    checkpoint: Checkpoint  # It is empty for pretrained weights.


def add_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", default="in21k", help="the model if there is no --checkpoint (default: in21k)"
    )


def load(checkpoints: list[str] | None, weights: str, **settings: int | str) -> Iterator[Subject]:
    """One at a time, since each may be large. `settings` are for the pretrained model."""
    if not checkpoints:
        given = {"weights": weights, "variant": "cls", "freeze": 0, **settings}
        found = starting.open_weights(weights, given)
        config = Settings(**defaults.merge(given, found)).model_config(classes=0, photos=0)
        yield Subject(build(config, found).eval(), "pretrained", {})
    for path in checkpoints or []:
        model, checkpoint = runs.load_model(path)
        if model.selection:
            raise InputError(
                f"{path} drops patches, so its last layers have no whole map. To see which patches "
                "it keeps, use evaluate.py --picture."
            )
        layer = f" at layer {model.config.layer}" if model.spc else ""
        yield Subject(model, records.label(checkpoint["settings"]) + layer, checkpoint)
