"""The models that a study looks at: trained checkpoints, or else pretrained weights."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from settings import Settings, complete
from svdvit import SVDViT, center_crop, load_checkpoint, to_tensor
from weights_convert import load_pretrained


class Subject(NamedTuple):
    model: SVDViT
    name: str
    saved: dict[str, Any]  # the rest of its checkpoint; empty for pretrained weights

    @property
    def crop(self) -> float:
        return self.saved["settings"]["crop"] if self.saved else Settings.crop


def add_weights_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", default="in21k", help="the model if there is no --checkpoint (default: in21k)"
    )


def load(checkpoints: list[str] | None, weights: str, **settings: Any) -> Iterator[Subject]:
    """One at a time, since each may be large. `settings` are for the pretrained model."""
    if not checkpoints:
        config = complete({"weights": weights, "variant": "cls", **settings}).model_config(0)
        yield Subject(load_pretrained(config, weights).eval(), "pretrained", {})
    for path in checkpoints or []:
        model, saved = load_checkpoint(path)
        c = model.config
        name = f"{c.variant} at layer {c.layer}" if c.has_module else c.variant
        yield Subject(model, name, saved)


def whole(image: Image.Image, size: int) -> Tensor:
    """The model's input with nothing cropped away, so that its maps cover the whole photo."""
    return to_tensor(center_crop(image, size, 0))
