"""Flags and YAML -> the settings of one run.

Each field of `Settings`, and of the model's `Config` that it extends, is both a flag
(`--batch-size 32`) and a YAML key (`batch_size: 32`). A flag beats the file, which beats the
default, and the defaults are the paper's recipe (§4.1). Both arrive as text and go through
`_convert`, so they accept the same spellings. All checks run before any work starts.
"""

import argparse
import difflib
import inspect
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn, get_args

import yaml

from rsvd import SIGN_RULES
from svdvit import VARIANTS, Config

_MAX_YAML_BYTES = 1_000_000
_COMMANDS: dict[str, str] = {}  # scripts that go by another name here
_CHOICES = {
    "variant": VARIANTS,
    "signs": SIGN_RULES,
    "optimizer": ("adam", "sgd"),
    "precision": ("auto", "float32", "bfloat16", "float16"),
}


@dataclass(kw_only=True)
class Settings(Config):
    """Everything about a run. Each comment is also that flag's `--help`."""

    num_classes: int = 0  # the number of classes to expect; 0 accepts what the data has

    dataset: str = "cub"  # cub, aircraft, cars, food101, cifar100, shapes, or a folder of your own
    data_dir: str = "data"  # where the named data sets live or are downloaded
    test_fraction: float = 0.2  # share held out for testing, in a folder with no test split
    val_fraction: float = 0.0  # share of the training set to hold out and score in place of test
    split_seed: int = 0  # chooses the held-out images, so that runs of any seed share them
    augment: bool = True  # random crops and flips
    crop: float = 0.875  # the central crop's share of the shorter side, when not augmenting

    weights: str = "in21k"  # in21k, none, or a file that weights_convert.py can read
    freeze: int = 0  # leave the embedding and this many blocks untrained; 0 trains everything
    cache: bool = True  # with freeze and no augmentation, keep the frozen blocks' output on disk
    cache_dir: str = "cache"  # where that output is kept

    epochs: int = 50  # passes over the training set
    warmup_epochs: float = 5.0  # epochs in which the learning rate rises to its peak
    batch_size: int = 128  # images per optimizer step
    micro_batch: int = 32  # images per forward pass; gradients add up to a whole batch
    optimizer: str = "adam"  # the update rule
    lr: float = 1e-4  # peak learning rate
    head_lr: float | None = None  # the head's peak learning rate; unset, it is lr
    momentum: float = 0.9  # SGD's momentum, or Adam's first beta
    weight_decay: float = 0.0  # decoupled for Adam, as in AdamW
    seed: int = 0  # decides initial weights, order, augmentation and sketches

    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    precision: str = "auto"  # auto is bfloat16 if native, else float16 on CUDA, else float32
    workers: int | None = None  # loader processes; unset, none on a CPU and up to 8 beside a GPU
    compile: bool = False  # run the model through torch.compile
    out: str | None = None  # the run's folder; unset, a new one under runs/
    save_every: int = 1  # epochs between checkpoints; the last epoch is always saved
    resume: bool = False  # go on from the run's last whole epoch, if it has one

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = {
            "above 0": (lambda x: x > 0, "epochs batch_size micro_batch lr head_lr save_every"),
            "0 or more": (lambda x: x >= 0, "warmup_epochs weight_decay workers"),
            "from 0 to 2^32": (lambda x: 0 <= x <= 2**32, "seed split_seed"),
            "at least 0 and below 1": (lambda x: 0 <= x < 1, "val_fraction momentum"),
            "above 0 and below 1": (lambda x: 0 < x < 1, "test_fraction"),
            "above 0 and at most 1": (lambda x: 0 < x <= 1, "crop"),
            f"from 0 to {self.depth}": (lambda x: 0 <= x <= self.depth, "freeze"),
            **{f"one of {', '.join(c)}": (c.__contains__, name) for name, c in _CHOICES.items()},
        }
        for rule, (holds, names) in rules.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not holds(value):
                    raise ValueError(f"{name} must be {rule}, not {value!r}.")
        if self.has_module and self.layer < self.freeze:
            raise ValueError(
                f"layer {self.layer} puts the module inside the {self.freeze} frozen "
                f"blocks. Use --freeze {self.layer}, or --layer {self.freeze}."
            )

    def model_config(self, num_classes: int) -> Config:
        values = {field.name: getattr(self, field.name) for field in fields(Config)}
        return Config(**{**values, "num_classes": num_classes})


_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}


def parse(argv: list[str] | None = None) -> Settings:
    """The settings that a command line asks for."""
    return Settings(**_given(argv))


def _given(argv: list[str] | None) -> dict[str, Any]:
    """Only the values that a command line and its YAML file name."""
    flags = vars(_parser().parse_args(argv))
    path = flags.pop("config", None)
    return (_convert(_read_yaml(path), f"{path}: ") if path else {}) | _convert(flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See --help.")  # One line, in place of a page of usage.


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        description="Train an SVD-ViT. Every flag is also a YAML key.",
        usage="%(prog)s [--config FILE] [flags]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings (default: none)")
    source = inspect.getsource(Config) + inspect.getsource(Settings)
    comments = dict(re.findall(r"^ +(\w+): .*  # (.*)$", source, re.MULTILINE))
    for name, kind in _TYPES.items():
        default = getattr(Settings, name)
        choices = f": {', '.join(_CHOICES[name])}" if name in _CHOICES else ""
        text = f"{comments[name]}{choices} (default: {'unset' if default is None else default})"
        how: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"metavar": "X"}
        parser.add_argument("--" + name.replace("_", "-"), help=text, **how)
    return parser


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that YAML can't make `1e-4` a string or a folder named `no`
    a boolean. The field's type decides. A key given twice is ambiguous, and so an error."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = {}
        for key_node, value_node in node.value:
            key = str(self.construct_object(key_node, True)).replace("-", "_")
            if key in mapping:
                raise yaml.YAMLError(f"{key} is set again on line {key_node.start_mark.line + 1}")
            mapping[key] = self.construct_object(value_node, True)
        return mapping


def _read_yaml(name: str | Path) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.exists():  # `configs/demo.yaml` works from any folder.
        path = Path(__file__).parent / name
    if not path.is_file():
        raise FileNotFoundError(f"there is no settings file {name}.")
    if path.stat().st_size > _MAX_YAML_BYTES:
        raise ValueError(f"{name} is over {_MAX_YAML_BYTES:,} bytes, too large for settings.")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise ValueError(f"{name} is not valid YAML: {reason}") from error
    if not isinstance(content, dict):  # An empty file too: it would start the 50-epoch default.
        raise ValueError(f"{name} must hold lines like `epochs: 10`.")
    return content


def _convert(texts: dict[str, Any], where: str = "") -> dict[str, Any]:
    """Give each value its field's type."""
    booleans = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    values: dict[str, Any] = {}
    for name, raw in texts.items():
        if name not in _TYPES:
            near = difflib.get_close_matches(name.lower(), _TYPES, 1)
            hint = f"Did you mean {near[0]}?" if near else "See --help."
            raise ValueError(f"{where}there is no setting {name!r}. {hint}")
        kind, *optional = get_args(_TYPES[name]) or [_TYPES[name]]
        text = str(raw)
        try:
            if optional and text.lower() in ("", "null", "~"):
                values[name] = None
                continue
            values[name] = booleans[text.lower()] if kind is bool else kind(text)
            if (
                not text
                or isinstance(raw, list | dict)
                or (kind is float and not math.isfinite(values[name]))
            ):
                raise ValueError
        except (ValueError, KeyError):
            wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
            raise ValueError(f"{where}{name} must be {wanted[kind]}, not {raw!r}.") from None
    return values


def _flags(values: dict[str, Any]) -> list[str]:
    """The flags that set these values."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            text = str(value)
            words += [f"--{flag}={text}"] if text.startswith("-") else [f"--{flag}", text]
    return words


def _command(script: str, *arguments: str) -> str:
    """A line to paste into a shell, which runs one of our scripts."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    path = Path(__file__).resolve().with_name(script)
    start = [python, script if path.parent == Path.cwd() else str(path)]
    words = [*([_COMMANDS[script]] if script in _COMMANDS else start), *arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
