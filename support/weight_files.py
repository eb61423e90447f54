"""Finding a file of weights, by its name or path, and reading the tensors in it."""

import argparse
import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.console import say
from support.download import download
from support.errors import InputError
from support.files import hash_file, hash_of, user_path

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
IN_A_FOLDER = ("ckpt.pt", "model.safetensors", "pytorch_model.bin")
PREFIXES = r"^((module|_orig_mod|model|vit|dinov2|backbone)\.|opt/target/)+"


def locate(source: str) -> Path:
    """The file of some weights. Named ones are downloaded the first time."""
    if source not in NAMED:
        for path in (user_path(source), *(user_path(source) / name for name in IN_A_FOLDER)):
            if path.is_file():
                return path
        names = ", ".join(NAMED)
        raise FileNotFoundError(f"there is no weights file {source}. The names are {names}.")
    repository, sha256 = NAMED[source]
    path = Path(torch.hub.get_dir(), "checkpoints", repository.partition("/")[2] + ".safetensors")
    if path.exists() and hash_file(path, "sha256") != sha256:
        say(f"{path} is damaged, so it is downloaded again.")
        path.unlink(missing_ok=True)
    if not path.exists():
        hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        download(f"{hub}/{repository}/resolve/main/model.safetensors", path, ("sha256", sha256))
    return path


def digest(source: str) -> str | None:
    """The hash of a file of weights, if `source` is one and it is there."""
    with suppress(FileNotFoundError):
        return None if source in ("none", *NAMED) else hash_of(locate(source))
    return None


def check_new(path: Path) -> None:
    """Refuse a name that we should not write converted weights to."""
    if path.exists():
        raise FileExistsError(f"{path} exists. Remove it, or choose another --out.")
    if path.suffix.lower() in (".safetensors", ".npz"):
        raise InputError(f"we write PyTorch's format, not {path.suffix}. End --out in .pt.")


def unwrapped(content: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """The state dict, without the outer keys and the name prefixes that training scripts add."""
    for key in ("model", "state_dict", "teacher"):
        if isinstance(content.get(key), dict):
            content = content[key]
    tensors = {}
    for name, tensor in content.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"{path} is not a state dict: its {name} is not a tensor.")
        name = re.sub(r"\bblocks\.\d+\.(?=\d)", "blocks.", name)  # DINOv2 may group its blocks.
        tensors[re.sub(PREFIXES, "", name)] = tensor.detach()
    if len(tensors) != len(content):
        raise InputError(f"{path} holds more than one model. Save the one you want by itself.")
    return tensors


def read_file(path: Path) -> dict[str, Any]:
    """Read any of the three formats, in a way that can't run code from the file."""
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if zipfile.is_zipfile(path) and zipfile.ZipFile(path).testzip():
            raise zipfile.BadZipFile  # torch.load doesn't look at the checksums.
        with torch.serialization.safe_globals([argparse.Namespace]):  # a script's saved flags
            content = torch.load(path, map_location="cpu", weights_only=True)
        return content if isinstance(content, dict) else dict(content)
    except Exception as error:  # What a broken file raises depends on where it broke.
        raise InputError(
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
            kind = dtypes.get(entry["dtype"])  # Other types stay bytes, and the converter says so.
            tensors[name] = raw.view(kind).view(entry["shape"]) if kind else raw
    return tensors
