"""Everything that a run can be told, with its default and its limits.

workflow/starting.py makes a run's `Settings`, which can't be changed afterwards. Only
`--variant auto` swaps them for others, once it has chosen its variant.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from rsvd import SIGN_RULES
from support.errors import InputError
from support.hardware import PRECISIONS
from svdvit import POOLINGS, READOUTS, SELECTIONS, VARIANTS, Config, check_rank, sketch_sizes


@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    """The paper's recipe (§4.1). Each field, here and in `Config`, is a flag (`--batch-size 32`)
    and a YAML key (`batch_size: 32`), and its comment is its `--help`. workflow/defaults.py
    changes a few for a user's own photos, for frozen blocks and for variants that the paper lacks.
    """

    CHOICES: ClassVar = {"variant": (*VARIANTS, "auto"), "signs": SIGN_RULES}  # for --help

    # -- The photos --
    dataset: str = "cub"  # cub, aircraft, cars, food101, cifar100, shapes, decoys, or a folder
    data_dir: str = "data"  # where the named data sets live or are downloaded
    first_classes: int = 0  # use only a named data set's first so many classes; 0 uses all
    num_classes: int = 0  # the number of classes to expect; 0 accepts what the data has
    test_fraction: float = 0.2  # share held out for testing, in a folder with no test split
    val_fraction: float = 0.0  # share of the training set to hold out and score in place of test
    split_seed: int = 0  # chooses the held-out images, so that runs of any seed share them
    find_versions: bool = True  # in a folder, count edited copies of a photo as that same photo
    augment: bool = True  # random crops and flips
    min_crop: float = 0.08  # the smallest random crop's share of the photo's area
    crop: float = 0.875  # the central crop's share of the shorter side, or 0 for the whole photo

    # -- The starting point --
    weights: str = "in21k"  # in21k, augreg, augreg-small, dinov2-small, none, a file or a run
    freeze: int = 0  # keep the embedding and this many blocks fixed; 0 trains everything
    freeze_norm: bool = False  # with every block frozen, keep the last LayerNorm fixed too
    cache: bool = True  # with freeze and no augmentation, keep the frozen blocks' output on disk
    cache_dir: str = "cache"  # where that output is kept

    # -- Training --
    epochs: int = 50  # passes over the training set
    warmup_epochs: float = 5.0  # epochs in which the learning rate rises; at most half of the run
    min_steps: int = 0  # each epoch repeats its photos until the run has about this many steps
    enough_photos: int = 0  # below this many photos per class, a readout relies more on [CLS]
    batch_size: int = 128  # images per optimizer step
    optimizer: str = "adam"  # the update rule: adam or sgd
    lr: float = 1e-4  # peak learning rate
    head_lr: float | None = None  # peak rate of the head and any readout; unset, it is lr
    momentum: float = 0.9  # SGD's momentum, or Adam's first beta
    weight_decay: float = 0.0  # decoupled for Adam, as in AdamW
    label_smoothing: float = 0.0  # share of each label that is spread over all classes
    logit_adjustment: float = 0.0  # how far the loss makes up for classes of uneven size (tau)
    calibrate: bool = False  # at the end, scale the logits so that probabilities can be trusted
    seed: int = 0  # decides the initial weights, the order, the crops and the SVD's sketches

    # -- The machine --
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    precision: str = "auto"  # float32, bfloat16, float16, or auto for the fastest that is native
    micro_batch: int | None = None  # images per forward pass; unset, as many of a batch as fit
    workers: int | None = None  # loader processes; unset, none on a CPU and one a core with a GPU
    compile: bool = False  # run the blocks through torch.compile

    # -- The run's folder --
    out: str | None = None  # the run's folder; unset, a new one under runs/
    eval_every: int | None = None  # epochs between scorings; unset, about ten scorings in all
    save_every: int | None = None  # epochs between saves; unset, as few as keeps saving cheap
    resume: bool = False  # go on from the run's last saved epoch, if it has one

    def __post_init__(self) -> None:
        vars(self).update(sketch_sizes(vars(self)))
        known = {*self.CHOICES["variant"], *POOLINGS, *READOUTS, *SELECTIONS}
        if self.variant not in known:
            raise InputError(f"variant {self.variant!r} is not one of {', '.join(sorted(known))}.")
        config = self.model_config(classes=0, photos=0)  # `Config` checks its own fields.
        if self.variant.startswith("spc"):
            check_rank(config, 1 + config.patches)
        for rule, (holds, names) in LIMITS.items():
            for name in names.split():
                if (value := getattr(self, name)) is not None and not holds(value):
                    raise InputError(f"{name} must be {rule}, not {value!r}.")
        if self.freeze > self.depth:
            raise InputError(f"freeze must be at most {self.depth}, the number of blocks.")

    def model_config(self, classes: int, photos: int) -> Config:
        """The `Config` of a model for this many classes and training photos. `auto` is checked and
        tried as `whitened`."""
        values = {field.name: getattr(self, field.name) for field in fields(Config)}
        values["num_classes"] = classes
        values["variant"] = "whitened" if self.variant == "auto" else self.variant
        if photos < classes * self.enough_photos:  # A wide head would overfit so few photos.
            values["patch_weight"] *= photos / classes / self.enough_photos
        refuse_huge(config := Config(**values))
        return config


# These say where and how fast a run goes, not what it learns, so a resumed run may change them.
PORTABLE = {"data_dir", "cache", "cache_dir", "micro_batch", "device", "workers", "compile"}
PORTABLE |= {"out", "save_every", "eval_every", "resume"}

# Any other value is a typing error, or would fill the memory.
MAX_PARAMETERS = 5_000_000_000
LIMITS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "above 0": (lambda x: x > 0, "epochs batch_size micro_batch save_every eval_every lr head_lr"),
    "0 or more": (lambda x: x >= 0, "warmup_epochs weight_decay freeze first_classes"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "crop"),
    "from 0 to below 1": (lambda x: 0 <= x < 1, "val_fraction momentum label_smoothing"),
    "above 0 and below 1": (lambda x: 0 < x < 1, "test_fraction"),
    "above 0 and at most 1": (lambda x: 0 < x <= 1, "min_crop"),
    "from 0 to 100": (lambda x: 0 <= x <= 100, "logit_adjustment"),
    "from 0 to 256": (lambda x: 0 <= x <= 256, "depth workers"),
    "at most 1,000": (lambda x: x <= 1000, "iterations"),
    "at most 4,096": (lambda x: x <= 4096, "image_size sketch_size ssva_tokens"),
    "at most 16,384": (lambda x: x <= 16_384, "patches idrsvd_dim"),
    "from 0 to 100,000": (lambda x: 0 <= x <= 100_000, "min_steps enough_photos"),
    "from 0 to 2^32": (lambda x: 0 <= x <= 2**32, "seed split_seed"),
    "adam or sgd": (lambda x: x in ("adam", "sgd"), "optimizer"),
    f"one of auto, {', '.join(PRECISIONS)}": (lambda x: x in ("auto", *PRECISIONS), "precision"),
}


def refuse_huge(c: Config) -> None:
    """Count a model's parameters before building it."""
    body = c.depth * (4 + 2 * c.mlp_ratio) * c.dim**2 + 3 * c.patch_size**2 * c.dim
    wide = c.num_classes and c.variant in READOUTS
    head = c.num_classes * (READOUTS[c.variant](c).width if wide else c.dim)
    if body + head > MAX_PARAMETERS:
        advice = "Lower dim, depth, mlp_ratio or patch_size."
        if head > body:
            advice = "Most are in the head, so use fewer classes, or --variant cls."
        raise InputError(
            f"this model would have {body + head:,} parameters, and the limit is "
            f"{MAX_PARAMETERS:,}. {advice}"
        )
