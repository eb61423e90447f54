"""Flags and YAML -> the settings of one run.

Each field of `Settings`, and of the model's `Config` that it extends, is both a flag
(`--batch-size 32`) and a YAML key (`batch_size: 32`). A flag beats the file, which beats the
default, and the defaults are the paper's recipe (§4.1). All checks run before any work starts.
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rsvd import SIGN_RULES
from support import options, run_folder, weight_configs, weight_files
from svdvit import VARIANTS, Config
from weights_convert import shape_of

CHOICES = {
    "signs": SIGN_RULES,
    "optimizer": ("adam", "sgd"),
    "precision": ("auto", "float32", "bfloat16", "float16"),
}
# Past these a setting is surely a slip, and would fill the memory before it failed.
_LIMITS = {
    "image_size": 4096,
    "patches": 16_384,
    "depth": 256,
    "iterations": 1000,
    "sketch_size": 4096,
    "ssva_tokens": 4096,
    "idrsvd_dim": 16_384,
    "workers": 256,
    "logit_adjustment": 100,
}
_MAX_PARAMETERS = 5e9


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
    crop: float = 0.875  # the central crop's share of the shorter side, or 0 for the whole photo

    weights: str = "in21k"  # in21k, augreg, dinov2-small, none, a file of weights or a ckpt.pt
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
    label_smoothing: float = 0.0  # share of each label that is spread over all classes
    logit_adjustment: float = 0.0  # tau: how far the loss makes up for classes of uneven size
    eval_every: int = 1  # epochs between scorings; the last epoch is always scored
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
        _check(self)

    def model_config(self, num_classes: int) -> Config:
        values = {field.name: getattr(self, field.name) for field in fields(Config)}
        return Config(**{**values, "num_classes": num_classes})


def parse(argv: list[str] | None = None) -> Settings:
    """The settings that a command line asks for."""
    return complete(options.given(Settings, argv, {"variant": VARIANTS, **CHOICES}))


def complete(values: dict[str, Any]) -> Settings:
    """Settings with these values, where the weights decide the rest of the model's shape."""
    earlier = weight_files.inherited(values)  # The model of a run, if `weights` is its ckpt.pt.
    source = values.get("weights", Settings.weights)
    is_file = source not in run_folder.NOT_PATHS["weights"]
    if begun := run_folder.begun(vars(Settings()) | earlier | values):
        # A resumed run keeps what its weights decided, even if their file has gone.
        saved = options.convert(Settings, options.read_yaml(begun / "config.yaml"))
        decided = vars(Config()) if is_file else weight_configs.SHAPE
        kept = {name: saved[name] for name in decided if name in saved}
        run_folder.refuse_changes(begun, kept, values)
        return Settings(**kept | values)
    values = earlier | values
    if source in weight_files.NAMED or (is_file and Path(source).expanduser().is_file()):
        asked = {name: values[name] for name in weight_configs.SHAPE if name in values}
        values = weight_configs.agree(shape_of(source), asked, source) | values
    return Settings(**values)


def _check(s: Settings) -> None:
    def require(names: str, holds: Any, rule: str) -> None:
        for name in names.split():
            if (value := getattr(s, name)) is not None and not holds(value):
                raise ValueError(f"{name} must be {rule}, not {value!r}.")

    require("epochs batch_size micro_batch save_every eval_every", lambda x: x > 0, "above 0")
    require("lr head_lr", lambda x: x > 0, "above 0")
    require("warmup_epochs weight_decay workers logit_adjustment", lambda x: x >= 0, "0 or more")
    require("seed split_seed", lambda x: 0 <= x <= 2**32, "from 0 to 2^32")
    require("val_fraction momentum label_smoothing", lambda x: 0 <= x < 1, "from 0 to below 1")
    require("test_fraction", lambda x: 0 < x < 1, "above 0 and below 1")
    require("crop", lambda x: 0 <= x <= 1, "from 0 to 1")
    require("freeze", lambda x: 0 <= x <= s.depth, f"from 0 to {s.depth}")
    for name, choices in CHOICES.items():
        require(name, choices.__contains__, f"one of {', '.join(choices)}")
    for name, limit in _LIMITS.items():
        require(name, lambda x, limit=limit: x <= limit, f"at most {limit:,}")

    parameters = s.depth * (4 + 2 * s.mlp_ratio) * s.dim**2 + 3 * s.patch_size**2 * s.dim
    if parameters > _MAX_PARAMETERS:
        raise ValueError(
            f"this model would have {parameters:,} parameters, and the limit is "
            f"{_MAX_PARAMETERS:,.0f}. Lower dim, depth, mlp_ratio or patch_size."
        )
    if s.has_module and s.layer < s.freeze:
        raise ValueError(
            f"layer {s.layer} puts the pooling inside the {s.freeze} frozen blocks. "
            f"Use --freeze {s.layer}, or --layer {s.freeze}."
        )
