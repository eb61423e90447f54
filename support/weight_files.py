"""Where a model's first weights come from: a name, a file, or an earlier run."""

import argparse
import json
import os
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.console import say
from support.download import download
from support.weight_configs import BASE, HALF, IMAGENET, SHAPE, Weights, read_configs
from svdvit import SVDViT, load_checkpoint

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
SHAPES = {
    "in21k": BASE,
    "augreg": BASE | {"norm_eps": 1e-6},
    "dinov2-small": BASE | {"patch_size": 14, "dim": 384, "heads": 6, "norm_eps": 1e-6},
}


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
    for key in ("model", "state_dict", "teacher"):  # Training scripts save other things too.
        if isinstance(content.get(key), dict):
            content = content[key]
    prefixes = r"^((module|_orig_mod|model|vit|dinov2|backbone)\.|opt/target/)+"
    for name, tensor in content.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{path} is not a state dict: its {name} is not a tensor.")
        name = re.sub(r"\bblocks\.\d+\.(?=\d)", "blocks.", name)  # DINOv2 may group its blocks.
        weights.tensors[re.sub(prefixes, "", name)] = tensor.detach()
        if name.endswith(("ls1.gamma", "layer_scale1.lambda1")):  # LayerScale marks DINOv2.
            weights.shape = {"norm_eps": 1e-6} | weights.shape
            weights.pixels = weights.pixels or IMAGENET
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
            kind = dtypes.get(entry["dtype"])  # Any other stays as bytes, to be refused by name.
            tensors[name] = raw.view(kind).view(entry["shape"]) if kind else raw
    return tensors


def state_dict(weights: Weights) -> dict[str, Tensor]:
    """Converted tensors. What else is known rides where PyTorch keeps its own notes on them, so
    that a saved copy is not converted a second time by the config files beside it."""
    content: Any = OrderedDict(weights.tensors)
    content._metadata = {
        "svdvit": {"shape": weights.shape, "pixels": weights.pixels and (HALF, HALF)}
    }
    return content


def earlier_run(source: str) -> dict[str, Any]:
    """The checkpoint that `--weights` names, or nothing if it names anything else."""
    if source in ("none", *NAMED) or not Path(source).expanduser().is_file():
        return {}
    is_run = read_file(locate(source)).get("format") == "svdvit"
    return load_checkpoint(source)[1] if is_run else {}


def inherited(values: dict[str, Any]) -> dict[str, Any]:
    """The earlier run's model is the default. Under another variant, its options don't apply."""
    config = earlier_run(values.get("weights", "none")).get("config", {})
    if config and values.get("variant", config["variant"]) != config["variant"]:
        return {name: config[name] for name in ("image_size", "layer")}
    return {name: value for name, value in config.items() if name != "num_classes"}


def carry_over(model: SVDViT, run: dict[str, Any], classes: list[str] | None) -> None:
    """Keep the pooling or readout if the variant is the same, and the head if the classes are."""
    own, kept = model.state_dict(), ["backbone"]
    wanted = {
        "pooling": (("spc.", "readout."), run["config"]["variant"] == model.config.variant),
        "head": (("head.",), run["classes"] == classes),
    }
    for part, (prefixes, matches) in wanted.items():
        old = {name: value for name, value in run["model"].items() if name.startswith(prefixes)}
        # A sketch is not learned, and its size follows the image's.
        old = {k: v for k, v in old.items() if not k.endswith(".sketch")}
        if matches and old and all(k in own and own[k].shape == v.shape for k, v in old.items()):
            own |= old
            kept.append(part)
    model.load_state_dict(own)
    say(f"Starting from the earlier run's {', '.join(kept)}")
