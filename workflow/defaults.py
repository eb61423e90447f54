"""A new run's settings, as one merge of six sources. docs/settings.md has the same table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import weights_convert
from rsvd import SIGN_RULES
from support import datasets, flags, limits
from support.console import say
from svdvit import POOLINGS, READOUTS, SELECTIONS, VARIANTS, Config
from weights_convert import SHAPE, Weights

Values = dict[str, Any]  # some or all of train.py's `Settings`, by name

# The values that --help lists for some settings.
CHOICES = limits.CHOICES | {"signs": SIGN_RULES, "variant": (*VARIANTS, "auto")}
QUICK = "configs/quick.yaml"
# We can't know that a crop or a mirror keeps a user's labels right, or that the classes are even.
FOR_A_FOLDER = {"crop": 0.0, "augment": False, "logit_adjustment": 1.5}
# These say where and how fast a run goes, not what it learns.
PORTABLE = {"data_dir", "cache", "cache_dir", "micro_batch", "device", "workers", "compile"}
PORTABLE |= {"out", "save_every", "eval_every", "resume"}
NEVER_INHERITED = {"dataset", "num_classes", "test_fraction", "val_fraction", "split_seed", "seed"}
NEVER_INHERITED |= {"weights", "precision", "calibrate", *SHAPE, *PORTABLE}


@dataclass
class Plan:
    """A run that has not begun."""

    values: Values  # every setting
    given: Values  # the settings that the user named
    chosen: list[str]  # the names of those that the `variant` source chose
    weights: Weights
    fallback: "Plan | None" = None  # For `--variant auto`: the same run with `cls`.


def decide(
    schema: type, given: Values, look_up: Callable[[str], Weights] = weights_convert.look_up
) -> Plan:
    """`schema` is `Settings`, whose own defaults are the paper's recipe."""
    paper = vars(schema())
    is_folder = given.get("dataset", paper["dataset"]) not in datasets.NAMES
    quick = flags.recipe(schema, QUICK) if is_folder and "config" not in given else {}
    weights = look_up((paper | quick | given)["weights"])
    shape = weights.shape_for(given)
    folder = dict(FOR_A_FOLDER) if is_folder else {}
    if quick and weights.source != "none" and not weights.checkpoint:
        folder |= quick | {"freeze": shape["depth"]}  # It freezes every block, however many.

    def merge(name: str, given: Values) -> Plan:
        earlier = inherited(paper, weights, name, recipe_named="config" in given)

        # The rates depend on `variant`, `layer` and `freeze`, so we settle those three first.
        named = paper | folder | shape | earlier | given
        layer = (earlier | given).get("layer", usual_layer(name, shape["depth"]))
        freeze = frozen_blocks(name, layer, named["freeze"], shape["depth"])
        variant = for_variant(name, layer, freeze, shape["depth"])

        values = paper | folder | shape | variant | earlier | given

        values = settled(values | {"variant": name})
        values["calibrate"] = given.get("calibrate", is_folder or values["label_smoothing"] > 0)
        values.pop("config", None)
        return Plan(values, given, sorted(variant.keys() - earlier.keys() - given.keys()), weights)

    before = {"variant": weights.checkpoint["config"]["variant"]} if weights.checkpoint else {}
    name = (paper | folder | before | given)["variant"]
    if name != "auto":
        return merge(name, given)
    # Reading only the object's half of the patches costs little, and avoids much of the background.
    readout = merge("whitened", {"whitened_share": 0.5} | given)
    return replace(readout, given=given, fallback=merge("cls", given))


def usual_layer(variant: str, depth: int) -> int:
    if variant in SELECTIONS:  # Earlier tokens give a worse mask, and later ones hold background.
        return 2 * depth // 3
    if variant in POOLINGS:  # After the last block, SPC collapses (§4.4).
        return min(Config.layer, depth - 1)
    return Config.layer


def frozen_blocks(variant: str, layer: int, freeze: int, depth: int) -> int:
    """The blocks after a pooling must learn to read its tokens, so freezing stops there."""
    return layer if variant in POOLINGS and layer < freeze <= depth else freeze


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


def inherited(paper: Values, weights: Weights, variant: str, recipe_named: bool) -> Values:
    """The `earlier` source: what a run takes over from the run that `--weights` names."""
    if not weights.checkpoint:
        return {}
    before = paper | weights.checkpoint["settings"]
    chosen = weights.checkpoint.get("chosen")
    if chosen is None:  # Before format version 4, we go by which values are the variant's usual.
        layer = usual_layer(before["variant"], before["depth"])
        usual = for_variant(before["variant"], layer, before["freeze"], before["depth"])
        chosen = [name for name in usual if before[name] in (usual[name], paper[name])]

    names = before.keys() - NEVER_INHERITED - set(chosen)
    model = vars(Config()).keys()
    if recipe_named:  # The new recipe replaces the old one, and only the model stays.
        names &= model
    if variant != before["variant"]:  # The options of one variant don't suit another.
        between_blocks = before["variant"] in POOLINGS and before["layer"] < before["depth"]
        kept = {"image_size", "layer"} if between_blocks and variant in POOLINGS else {"image_size"}
        names -= model - kept
    # A value that the earlier run left at the paper's must not hide the one that suits this run.
    open_to_variant = {"head_lr", "min_steps", "label_smoothing", "enough_photos"}
    open_to_variant |= {"stop_gradient", "freeze_norm"}
    named = weights.checkpoint["origin"].get("command", {})
    names -= {n for n in open_to_variant if before[n] == paper[n] and n not in named}
    return {name: before[name] for name in names}


def settled(values: Values) -> Values:
    """Two settings that others put a limit on, wherever their values came from."""
    freeze = frozen_blocks(values["variant"], values["layer"], values["freeze"], values["depth"])
    # At least half of a run is left for the learning rate to fall.
    warmup_epochs = min(values["warmup_epochs"], values["epochs"] / 2)
    return values | {"freeze": freeze, "warmup_epochs": warmup_epochs}


def announce(plan: Plan, paper: Values) -> None:
    """Say which values are neither the paper's nor the user's."""
    expected = paper | plan.given
    values = {n: v for n, v in without_choice(plan).items() if v != expected[n] and n not in SHAPE}
    if values:
        say(f"Defaults that suit this run: {', '.join(f'{n} {v}' for n, v in values.items())}")


def without_choice(plan: Plan) -> Values:
    """A plan's settings. For `--variant auto`, only those that hold whichever variant wins."""
    if not plan.fallback:
        return plan.values
    other = plan.fallback.values
    return {"variant": "auto"} | {n: value for n, value in plan.values.items() if value == other[n]}
