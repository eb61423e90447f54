"""A new run's settings, as one merge of six sources, of which a later one beats an earlier one:

    the paper, a user's folder, the weights' shape, the variant, an earlier run, and what is given

The paper's own command gets the paper's recipe, the weights' shape, and the flags that it gives.
docs/settings.md says what each source sets.
"""

from dataclasses import asdict, fields
from pathlib import Path

from support import datasets, flags
from support.flags import Values
from svdvit import POOLINGS, READOUTS, SELECTIONS, Checkpoint, Config, sketch_sizes
from weights_convert import SHAPE, Weights
from workflow.settings import PORTABLE, Settings

PAPER: Values = asdict(Settings())
QUICK = "configs/quick.yaml"
# We can't know that a crop or a mirror keeps a user's labels right, or that the classes are even.
FOR_A_FOLDER = {"crop": 0.0, "augment": False, "logit_adjustment": 1.5}
# `for_variant` may set these. A later run takes them over only if the user had named them.
SUITED = {"layer", "head_lr", "min_steps", "label_smoothing", "enough_photos", "stop_gradient"}
SUITED |= {"freeze_norm", "signs"}
LEFT_TO_AUTO = {*SUITED, "whitened_share", "calibrate"}  # These follow from what `auto` chooses.
PHOTOS = {"dataset", "data_dir", "first_classes", "num_classes"}
PHOTOS |= {"test_fraction", "val_fraction", "split_seed"}
NEVER_INHERITED = {"seed", "weights", "precision", "calibrate", *PHOTOS, *SHAPE, *PORTABLE}


def read_recipe(path: str | Path) -> Values:
    """The settings in a YAML file. The key "config" says that a file was named."""
    return flags.convert(fields(Settings), flags.read_yaml(path), f"{path}: ") | {"config": path}


def weights_name(given: Values) -> str:
    """The weights come before the merge, since they decide the model's shape."""
    is_folder = (PAPER | given)["dataset"] not in datasets.NAMES
    quick = read_recipe(QUICK) if is_folder and "config" not in given else {}
    return (PAPER | quick | given)["weights"]


def merge(given: Values, weights: Weights) -> Values:
    """Every setting of a new run, from those that the user has `given`."""
    before = weights.earlier_run["settings"] if weights.earlier_run else {}
    if before and "dataset" not in given:  # It goes on with the earlier run's photos.
        given = {name: before[name] for name in PHOTOS} | given
    shape, is_folder = weights.shape_for(given), (PAPER | given)["dataset"] not in datasets.NAMES
    folder = for_folder(given, weights, shape["depth"]) if is_folder else {}
    name = (PAPER | folder | before | given)["variant"]
    if name == "auto":  # Until it has chosen, it has only the values that both choices share.
        plain, wide = (merge(as_choice(given, choice), weights) for choice in ("cls", "whitened"))
        return PAPER | {n: plain[n] for n in plain if plain[n] == wide[n]} | {"variant": "auto"}
    earlier = inherited(given, weights.earlier_run, name) if weights.earlier_run else {}

    # The rates depend on `variant`, `layer` and `freeze`, so we settle those three first.
    variant = {"variant": name, "layer": usual_layer(name, shape["depth"])}
    variant |= {"sketch_size": 0, "idrsvd_dim": 0}  # These follow the rank.
    so_far = settled(PAPER | folder | shape | variant | earlier | given)
    if name in POOLINGS and name != "mean" and so_far["layer"] == shape["depth"]:
        variant["signs"] = "sum"  # No block is left to cope with signs that flip (§4.4).
    if so_far["freeze"] or name in READOUTS:  # The paper has neither, so its rates don't suit them.
        variant |= for_variant(name, so_far["layer"], so_far["freeze"], shape["depth"])

    values = settled(PAPER | folder | shape | variant | earlier | given)
    values["calibrate"] = given.get("calibrate", is_folder or values["label_smoothing"] > 0)
    values.pop("config", None)
    return values


def for_folder(given: Values, weights: Weights, depth: int) -> Values:
    """The `folder` source. quick.yaml suits neither random weights nor a run that has a recipe."""
    if "config" in given or weights.earlier_run or weights.source == "none":
        return FOR_A_FOLDER
    return FOR_A_FOLDER | read_recipe(QUICK) | {"freeze": depth}  # every block, however many


def as_choice(given: Values, variant: str) -> Values:
    """What `--variant auto` stands for, if it chooses this variant."""
    # Reading only the object's half of the patches costs little, and avoids much of the background.
    half = {"whitened_share": 0.5} if variant == "whitened" else {}
    return half | given | {"variant": variant}


def usual_layer(variant: str, depth: int) -> int:
    if variant in SELECTIONS:  # Earlier tokens give a worse mask, and later ones hold background.
        return 2 * depth // 3
    if variant in POOLINGS:  # After the last block, SPC collapses (§4.4).
        return min(Config.layer, depth - 1)
    return Config.layer


def for_variant(variant: str, layer: int, freeze: int, depth: int) -> Values:
    """The `variant` source. docs/settings.md says how each value was chosen."""
    values: Values = {"layer": layer}
    if freeze and freeze >= (layer if variant in POOLINGS else depth - 1):  # Only the top learns.
        values |= {"head_lr": 2e-3, "min_steps": 200}
    if freeze >= depth and variant not in POOLINGS:  # Only the head learns.
        values |= {"head_lr": 2e-3, "min_steps": 1000, "freeze_norm": True}
    if variant in READOUTS:
        values |= {"head_lr": 2e-2, "label_smoothing": 0.3}
    if variant in READOUTS and freeze >= depth:
        values |= {"min_steps": 500, "stop_gradient": True, "enough_photos": 20}
    return values


def inherited(given: Values, earlier: Checkpoint, variant: str) -> Values:
    """The `earlier` source: what a run takes over from the run that `--weights` names."""
    before, model = earlier["settings"], {field.name for field in fields(Config)}
    names = before.keys() - NEVER_INHERITED - set(earlier["chosen"])
    if "config" in given:  # The new recipe replaces the old one, and only the model stays.
        names &= model
    if variant != before["variant"]:  # The options of one variant don't suit another.
        between_blocks = before["variant"] in POOLINGS and before["layer"] < before["depth"]
        kept = {"image_size", "layer"} if between_blocks and variant in POOLINGS else {"image_size"}
        names -= model - kept
    if given.get("rank", before["rank"]) != before["rank"]:
        names -= {"sketch_size", "idrsvd_dim"}
    return {name: before[name] for name in names}


def settled(values: Values) -> Values:
    """The settings that others fill in or put a limit on, wherever their values came from."""
    # At least half of a run is left for the learning rate to fall.
    limited = {"warmup_epochs": min(values["warmup_epochs"], values["epochs"] / 2)}
    # The blocks after a pooling must learn to read its tokens, so freezing stops there.
    if values["variant"] in POOLINGS and values["layer"] < values["freeze"] <= values["depth"]:
        limited["freeze"] = values["layer"]
    return values | limited | sketch_sizes(values)
