"""The models that a study looks at: trained checkpoints, or else pretrained weights."""

import argparse
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from experiments import labels
from support.checkpoint_type import Checkpoint
from support.errors import UserError
from svdvit import Config, SVDViT, load_checkpoint
from train import Settings
from weights_convert import build
from workflow.defaults import decide


class Subject(NamedTuple):
    model: SVDViT
    name: str
    checkpoint: Checkpoint  # It is empty for pretrained weights.


def add_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", default="in21k", help="the model if there is no --checkpoint (default: in21k)"
    )


def load(checkpoints: list[str] | None, weights: str, **settings: Any) -> Iterator[Subject]:
    """One at a time, since each may be large. `settings` are for the pretrained model."""
    if not checkpoints:
        plan = decide(Settings, {"weights": weights, "variant": "cls", "freeze": 0, **settings})
        values: dict[str, Any] = vars(Settings(**plan.values)) | {"num_classes": 0}
        config = Config(**{field.name: values[field.name] for field in fields(Config)})
        yield Subject(build(config, plan.weights).eval(), "pretrained", {})
    for path in checkpoints or []:
        model, checkpoint = load_checkpoint(path)
        if model.selection:
            raise UserError(
                f"{path} drops patches, so its last layers have no whole map. To see which patches "
                "it keeps, use evaluate.py --picture."
            )
        layer = f" at layer {model.config.layer}" if model.spc else ""
        yield Subject(model, labels.label(checkpoint["settings"]) + layer, checkpoint)
