"""The shape and the range of pixels that some weights need, by their config files and tensors."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from support.console import note
from svdvit import Config

HALF = (0.5, 0.5, 0.5)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each channel's mean, and its std
SHAPE = ("patch_size", "dim", "depth", "heads", "mlp_ratio", "norm_eps")
BASE = {name: getattr(Config, name) for name in SHAPE}
TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}


@dataclass
class Weights:
    """What is known of some weights. Tensors don't show the heads, the epsilon or the input."""

    shape: dict[str, Any] = field(default_factory=dict)  # fields of Config
    pixels: tuple[Any, Any] | None = None  # the mean and std that they expect to be taken off
    tensors: dict[str, Tensor] = field(default_factory=dict)
    run: dict[str, Any] | None = None  # the whole checkpoint, if train.py wrote the file


def read_json(path: Path) -> dict[str, Any]:
    """A null counts as absent."""
    try:
        content = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend or remove it.") from error
    return {key: value for key, value in content.items() if value is not None}


def read_configs(folder: Path) -> Weights:
    """What Hugging Face's or timm's config files say of the weights beside them."""
    config = read_json(folder / "config.json")
    timm = config.get("pretrained_cfg", config) | config.get("model_args", {})
    theirs = {"hidden_size": "dim", "num_hidden_layers": "depth", "patch_size": "patch_size"}
    theirs |= {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}
    shape = {ours: config[key] for key, ours in theirs.items() if key in config}

    architecture = str(config.get("architecture", ""))  # timm's, as in vit_small_patch16_224
    if architecture:
        shape["norm_eps"] = 1e-5 if "clip" in architecture else 1e-6
        size = architecture.partition("_")[2].partition("_")[0]
        if heads := timm.get("num_heads", TIMM_HEADS.get(size)):
            shape["heads"] = heads
    for key, value in (config | timm).items():  # These change the model, but none of its names.
        swapped = key in ("hidden_act", "act_layer", "norm_layer", "mlp_layer", "block_fn")
        swapped = swapped and value not in (None, "gelu", "layernorm")
        sides = set(re.findall(r"\d+", str(value))[-2:])
        oblong = key in ("image_size", "img_size", "input_size") and len(sides) > 1
        if swapped or oblong or (key == "architecture" and "gelu" in architecture):
            raise ValueError(
                f"{folder / 'config.json'} has {key} {value}, and only a plain ViT with GELU and "
                "square images fits. Use other weights."
            )
    return Weights(shape, pixel_range(folder, timm))


def pixel_range(folder: Path, timm: dict[str, Any]) -> tuple[Any, Any] | None:
    """The mean and std to take off pixels in [0, 1], if the config files give them."""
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
    raise ValueError(
        f"the config files in {folder} give image_mean {stated[0]}, image_std {stated[1]} and "
        f"rescale_factor {factor}. Give numbers for all three, for red, green and blue."
    )


def measure(state: dict[str, Tensor], stated: dict[str, Any], source: object) -> dict[str, Any]:
    """The shape that converted tensors show, with what else is stated of them."""
    dim, channels, patch_size, _ = state["patch_embed.proj.weight"].shape
    if channels != 3:
        raise ValueError(f"{source} has num_channels {channels}, and only RGB weights fit.")
    shape = {
        "patch_size": patch_size,
        "dim": dim,
        "depth": sum(name.endswith("attn.qkv.weight") for name in state),
        "mlp_ratio": len(state["blocks.0.mlp.fc1.weight"]) // dim,
    }
    for name, value in shape.items():
        if stated.get(name, value) not in (value, [value, value]):  # A patch has two sides.
            raise ValueError(
                f"{source} has {name} {value}, but the config.json beside it says {stated[name]}. "
                "Put the weights in a folder of their own, with their own config files."
            )
    return stated | shape


def agree(shape: dict[str, Any], asked: dict[str, Any], source: object) -> dict[str, Any]:
    """The weights' shape, completed by what was asked for. A contradiction is an error."""
    for name, value in shape.items():
        # Another epsilon is a choice, not a misfit. The default one would only be an oversight.
        chosen = name == "norm_eps" and asked.get(name) != Config.norm_eps
        if asked.get(name, value) != value and not chosen:
            raise ValueError(
                f"the {source} weights have {name} {value}, not {asked[name]}, so they don't fit. "
                "Leave that setting out, or use other --weights."
            )
    shape = shape | asked
    if "heads" not in shape and "dim" in asked:  # Whoever gave the width has described the model.
        shape["heads"] = Config.heads
    if "heads" not in shape:
        if shape["dim"] % 64:
            raise ValueError(f"nothing says how many heads {source} has. Give --heads.")
        shape["heads"] = shape["dim"] // 64  # as in nearly every published ViT
    return shape


def fit(weights: Weights, config: Config, source: object) -> dict[str, Any]:
    """`agree` for a `Config`, where a default counts as not asked for. Says what it assumes."""
    asked = {name: getattr(config, name) for name in SHAPE if getattr(config, name) != BASE[name]}
    shape = agree(weights.shape, asked, source)
    unknown = [name for name in ("heads", "norm_eps") if name not in weights.shape]
    assumed = [f"{name} {(BASE | shape)[name]}" for name in unknown]
    if not weights.pixels:
        assumed.append("pixels scaled to [-1, 1]")
    if assumed:
        note(f"no config file beside {source} says, so we assume {', '.join(assumed)}.")
    return shape
