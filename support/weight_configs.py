"""The model's shape and pixel range that some weights need, and whether the user's agree."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from support.console import note
from support.errors import InputError

TIMM = {  # the width and the heads of timm's sizes
    "tiny": (192, 3),
    "small": (384, 6),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
}
Pixels = tuple[Any, Any] | None  # each channel's mean and std, to be taken off pixels in [0, 1]
OUR_PIXELS: Any = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)  # These turn [0, 1] into our [-1, 1].
IMAGENET_PIXELS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BASE = {"patch_size": 16, "dim": 768, "depth": 12, "heads": 12, "mlp_ratio": 4, "norm_eps": 1e-12}
DINOV2_SMALL = BASE | {"patch_size": 14, "dim": 384, "heads": 6, "norm_eps": 1e-6}
NAMED: dict[str, tuple[dict[str, Any], Pixels]] = {  # We download these without their config files.
    "in21k": (BASE, OUR_PIXELS),
    "augreg": (BASE | {"norm_eps": 1e-6}, OUR_PIXELS),
    "augreg-small": (BASE | {"dim": 384, "heads": 6, "norm_eps": 1e-6}, OUR_PIXELS),
    "dinov2-small": (DINOV2_SMALL, IMAGENET_PIXELS),
}


def read_json(path: Path) -> dict[str, Any]:
    """A config file's keys, without those whose value is null. A missing file has none."""
    try:
        content = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Mend or remove it.") from error
    return {key: value for key, value in content.items() if value is not None}


def read_configs(folder: Path) -> tuple[dict[str, Any], Pixels]:
    """What Hugging Face's or timm's config files say of the weights beside them."""
    config = read_json(folder / "config.json")
    timm = config.get("pretrained_cfg", config) | config.get("model_args", {})
    theirs = {"hidden_size": "dim", "num_hidden_layers": "depth", "patch_size": "patch_size"}
    theirs |= {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}
    shape = {ours: config[key] for key, ours in theirs.items() if key in config}

    architecture = str(config.get("architecture", ""))  # timm's, as in vit_small_patch16_224
    if architecture:
        shape["norm_eps"] = 1e-5 if "clip" in architecture else 1e-6
        dim, heads = TIMM.get(architecture.partition("_")[2].partition("_")[0], (None, None))
        shape["dim"] = timm.get("embed_dim", config.get("num_features", dim))
        shape["heads"] = timm.get("num_heads", heads)
    for key, value in (config | timm).items():  # The tensors' names would not reveal these.
        swapped = key in ("hidden_act", "act_layer", "norm_layer", "mlp_layer", "block_fn")
        swapped = swapped and value not in (None, "gelu", "layernorm")
        sides = set(re.findall(r"\d+", str(value))[-2:])
        oblong = key in ("image_size", "img_size", "input_size") and len(sides) > 1
        if swapped or oblong or (key == "architecture" and "gelu" in architecture):
            raise InputError(
                f"{folder / 'config.json'} has {key} {value}, and only a plain ViT with GELU and "
                "square images fits. Use other weights."
            )
    return {name: value for name, value in shape.items() if value}, pixel_range(folder, timm)


def pixel_range(folder: Path, timm: dict[str, Any]) -> Pixels:
    processor = read_json(folder / "preprocessor_config.json")
    stated = [processor.get(f"image_{name}", timm.get(name)) for name in ("mean", "std")]
    if processor.get("do_normalize") is False:
        stated = [0, 1]
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    if stated == [None, None] and factor == 1 / 255:
        return None
    with suppress(ValueError, TypeError), np.errstate(all="ignore"):
        mean, std = (np.broadcast_to(np.array(each, float), 3) / (255 * factor) for each in stated)
        if np.isfinite([mean, std]).all() and (std > 0).all():
            return mean.tolist(), std.tolist()
    raise InputError(
        f"the config files in {folder} give image_mean {stated[0]}, image_std {stated[1]} and "
        f"rescale_factor {factor}. Give numbers for all three, for red, green and blue."
    )


def check_stated(source: str, measured: dict[str, Any], stated: dict[str, Any]) -> None:
    """A config file that contradicts the tensors must belong to other weights."""
    for name, value in measured.items():
        if stated.get(name, value) not in (value, [value, value]):  # A patch has two sides.
            raise InputError(
                f"{source} has {name} {value}, but the config.json beside it says {stated[name]}. "
                "Put the weights in a folder of their own, with their own config files."
            )


def note_guesses(
    source: str, known: dict[str, Any], pixels_known: bool, used: dict[str, Any]
) -> None:
    """Tell the user what we had to guess about some weights."""
    guesses = [f"{name} {used[name]}" for name in BASE if name not in known]
    guesses += [] if pixels_known else ["pixels scaled to [-1, 1]"]
    if guesses:
        note(f"{source} has no config file that tells us, so we assume {', '.join(guesses)}.")


def complete_shape(source: str, known: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The shape that is `known` of some weights, completed by what the user has `asked` for, and
    then by ViT-B/16's. Asking for something that contradicts the weights is an error."""
    for name, value in known.items():
        # Any norm_eps fits, so the user may choose another. The usual one is not such a choice.
        chosen = name == "norm_eps" and asked.get(name) != BASE[name]
        if asked.get(name, value) != value and not chosen:
            raise InputError(
                f"the {source} weights have {name} {value}, not {asked[name]}, so they "
                "don't fit. Leave that setting out, or use other --weights."
            )
    shape = known | {name: asked[name] for name in BASE if name in asked}
    if "heads" not in shape:
        if shape["dim"] % 64:
            raise InputError(f"nothing says how many heads {source} has. Give --heads.")
        # Nearly every published ViT has 64 numbers a head, but not the huge one.
        shape["heads"] = dict(TIMM.values()).get(shape["dim"], shape["dim"] // 64)
    return BASE | shape
