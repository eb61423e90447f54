"""Finding and reading pretrained weights, and what their config files say of them."""

import argparse
import json
import os
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.console import note
from support.download import download
from svdvit import Config, load_checkpoint

HALF = (0.5, 0.5, 0.5)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each channel's mean, and its std
SHAPE = ("patch_size", "dim", "depth", "heads", "mlp_ratio", "norm_eps")


@dataclass
class Weights:
    """What is known of some weights. Tensors don't show the heads, the epsilon or the input."""

    shape: dict[str, Any] = field(default_factory=dict)  # fields of Config
    pixels: tuple[Any, Any] | None = None  # the mean and std that they expect to be taken off
    tensors: dict[str, Tensor] = field(default_factory=dict)
    run: dict[str, Any] | None = None  # the whole checkpoint, if train.py wrote the file


# PAPER-SILENT: which ImageNet-21k weights. `in21k` is the ViT authors' own. The paper used timm,
# whose default is the later `augreg`.
NAMED = {  # the repository on huggingface.co, and its file's SHA-256
    "in21k": (
        "google/vit-base-patch16-224-in21k",
        "fd4e1169c7aa6c2dbfa8a6448be13b35abc0ee256190857c90009d12c094619b",
    ),
    "augreg": (
        "timm/vit_base_patch16_224.augreg_in21k",
        "2d31bb5597c720912f8ea5e4f1de73909a6911798d78ae5d1b9d63a955fed049",
    ),
    "dinov2-small": (
        "facebook/dinov2-small",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
}
BASE = {name: getattr(Config, name) for name in SHAPE}
SHAPES = {
    "in21k": BASE,
    "augreg": BASE | {"norm_eps": 1e-6},
    "dinov2-small": BASE | {"patch_size": 14, "dim": 384, "heads": 6, "norm_eps": 1e-6},
}
TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}


def locate(source: str | Path) -> Path:
    """The file of some weights. Named ones are downloaded the first time."""
    if source not in NAMED:
        if not (path := Path(source).expanduser()).is_file():
            names = ", ".join(NAMED)
            raise FileNotFoundError(f"there is no weights file {source}. The names are {names}.")
        return path
    repository, sha256 = NAMED[str(source)]
    path = Path(torch.hub.get_dir(), "checkpoints", repository.partition("/")[2] + ".safetensors")
    if not path.exists():
        hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        download(f"{hub}/{repository}/resolve/main/model.safetensors", path, "sha256", sha256)
    return path


def read(source: str | Path) -> Weights:
    """The tensors under their own names, less any wrapper's prefix."""
    path = locate(source)
    content = read_file(path)
    if content.get("format") == "svdvit":
        model, run = load_checkpoint(path)
        state = model.state_dict()
        backbone = {k: v for k, v in state.items() if not k.startswith(("spc.", "readout."))}
        shape = {name: getattr(model.config, name) for name in SHAPE}
        return Weights(shape, (HALF, HALF), backbone, run)

    if source in NAMED:
        weights = Weights(SHAPES[str(source)], IMAGENET if "dino" in str(source) else (HALF, HALF))
    elif notes := getattr(content, "_metadata", {}).get("svdvit"):  # We converted it.
        weights = Weights(**notes)
    else:
        weights = read_configs(path.parent)
    for key in ("model", "state_dict"):  # Training scripts save the weights among other things.
        if isinstance(content.get(key), dict):
            content = content[key]
    prefixes = r"^((module|_orig_mod|model|vit|dinov2)\.|opt/target/)+"
    for name, tensor in content.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{path} is not a state dict: its {name} is not a tensor.")
        weights.tensors[re.sub(prefixes, "", name)] = tensor.detach()
    if len(weights.tensors) != len(content):
        raise ValueError(f"{path} holds more than one model. Save the one you want by itself.")
    return weights


def read_file(path: Path) -> dict[str, Any]:
    """None of the three readers can run code from the file."""
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's saved flags
            content = torch.load(path, map_location="cpu", weights_only=True)
        return content if isinstance(content, dict) else dict(content)
    except Exception as error:  # What a broken file raises depends on where it broke.
        raise ValueError(
            f"{path} is damaged, or is not a .safetensors, .npz, .pt or .bin file that holds only "
            "tensors and plain values."
        ) from error


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Eight bytes give the length of a JSON header, which says where each tensor's bytes lie."""
    dtypes = {"F64": torch.double, "F32": torch.float, "F16": torch.half, "BF16": torch.bfloat16}
    tensors = {}
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 10**8)))
        header.pop("__metadata__", None)
        start = file.tell()
        for name, entry in header.items():
            begin, end = entry["data_offsets"]
            file.seek(start + begin)
            raw = torch.from_numpy(np.fromfile(file, np.uint8, end - begin))
            tensors[name] = raw.view(dtypes[entry["dtype"]]).view(entry["shape"])
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend or remove it.") from error


def read_configs(folder: Path) -> Weights:
    """What Hugging Face's or timm's config files say of the weights beside them."""
    config = {k: v for k, v in read_json(folder / "config.json").items() if v is not None}
    processor = read_json(folder / "preprocessor_config.json")
    theirs = {"hidden_size": "dim", "num_hidden_layers": "depth", "patch_size": "patch_size"}
    theirs |= {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}
    weights = Weights({ours: config[key] for key, ours in theirs.items() if key in config})

    architecture = str(config.get("architecture", ""))  # timm's, as in vit_small_patch16_224
    if architecture:
        weights.shape["norm_eps"] = 1e-5 if "clip" in architecture else 1e-6
        size = architecture.partition("_")[2].partition("_")[0]
        if heads := config.get("model_args", {}).get("num_heads", TIMM_HEADS.get(size)):
            weights.shape["heads"] = heads
    if config.get("hidden_act", "gelu") != "gelu" or "gelu" in architecture:
        raise ValueError(f"{folder / 'config.json'} names an activation other than plain GELU.")

    timm = config.get("pretrained_cfg", config)
    if "mean" in timm and "std" in timm:
        weights.pixels = timm["mean"], timm["std"]
    if processor.get("do_normalize") is False:
        weights.pixels = 0.0, 1.0
    elif "image_mean" in processor and "image_std" in processor:
        weights.pixels = processor["image_mean"], processor["image_std"]
    return weights


def measure(state: dict[str, Tensor], stated: dict[str, Any], source: object) -> dict[str, Any]:
    """The shape that converted tensors show, with what else is stated of them."""
    dim, _, patch_size, _ = state["patch_embed.proj.weight"].shape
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


def state_dict(weights: Weights) -> dict[str, Tensor]:
    """Converted tensors. What else is known rides where PyTorch keeps its own notes on them, so
    that a saved copy is not converted a second time by the config files beside it."""
    content: Any = OrderedDict(weights.tensors)
    content._metadata = {
        "svdvit": {"shape": weights.shape, "pixels": weights.pixels and (HALF, HALF)}
    }
    return content
