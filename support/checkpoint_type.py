"""The keys of a checkpoint, and the type of each."""

from typing import Any, TypedDict

from torch import Tensor

from support.history import Epoch


class Checkpoint(TypedDict, total=False):
    """What train.py saves: a plain dictionary. docs/checkpoints.md explains each key."""

    format: str
    version: int
    config: dict[str, Any]  # the fields of `Config`
    model: dict[str, Tensor]  # the weights
    classes: list[str]
    temperature: float
    precision: str
    settings: dict[str, Any]  # the fields of train.py's `Settings`
    chosen: list[str]
    origin: dict[str, Any]
    history: list[Epoch]  # the loss and scores of each epoch
    optimizer: dict[str, Any]
    held_out: dict[str, list[str]]  # This key and the rest describe the run's photos.
    hashes: dict[str, str]
    fingerprint: str
    learned: list[str]
    signatures: dict[str, Any]
