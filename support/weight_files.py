"""Finding a file of weights, by its name or path, and reading the tensors in it."""

import json
import os
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.console import say, some
from support.download import download
from support.errors import InputError, first_line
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
    "augreg-small": (
        "timm/vit_small_patch16_224.augreg_in21k",
        "63a99b748a5685b179446b88068c779b1378017d091eaa4cf07c4a58ed32a76d",
    ),
    "dinov2-small": (
        "facebook/dinov2-small",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
}
IN_A_FOLDER = ("ckpt.pt", "model.safetensors", "pytorch_model.bin")
# Every layout's name for the class token. Whatever stands before it is a wrapper's prefix.
CLASS_TOKEN = re.compile(r"(|.*?[./])(embeddings\.cls_token|cls_token|class_token|cls)")
PREFERRED = ("model", "state_dict", "teacher")  # where a file holds several, such as an average
IF_CHANGED = "download it and its config.json into a folder, and give that folder as --weights"


def locate(source: str) -> Path:
    """The file of some weights. Named ones are downloaded the first time."""
    if source not in NAMED:
        if not (path := checked(user_path(source), IN_A_FOLDER)).is_file():
            raise FileNotFoundError(why_absent(source))
        return path
    repository, sha256 = NAMED[source]
    path = Path(torch.hub.get_dir(), "checkpoints", repository.partition("/")[2] + ".safetensors")
    if path.exists() and hash_file(path, "sha256") != sha256:
        say(f"{path} is damaged, so it is downloaded again.")
        path.unlink(missing_ok=True)
    if not path.exists():
        hub = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        url = f"{hub}/{repository}/resolve/main/model.safetensors"
        download(url, path, ("sha256", sha256), IF_CHANGED)
    return path


def checked(path: Path, names: tuple[str, ...] = ("ckpt.pt",)) -> Path:
    """The file that `path` means: itself, or the first of these names in that folder. This also
    explains the three usual ways in which what looks like a model isn't one."""
    path = next((path / name for name in names if (path / name).exists()), path)
    if path.is_file():
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise OSError(f"{path} is only a Git LFS pointer to the file. Run: git lfs pull")
    elif (path / "data.pkl").exists() or any(path.glob("*/data.pkl")):
        raise OSError(f"{path} is a PyTorch file that has been unzipped. Give the file as it was.")
    elif ((path.parent if path.name == "ckpt.pt" else path) / "config.yaml").exists():
        raise FileNotFoundError(
            f"{path} is a run with no checkpoint. Either it stopped before its first, so resume "
            "it, or it is a grid's, which keeps only its first seed's. To have them all, give "
            "the grid --keep-checkpoints, and --redo with this run's variant."
        )
    return path


def why_absent(source: str) -> str:
    if any((path := user_path(source)).glob("*.index.json")):
        return (
            f"{source} holds its weights in shards. Save them as one file, with "
            'save_pretrained(folder, max_shard_size="100GB").'
        )
    problem = f"there is no weights file {source}. The names are {', '.join(NAMED)}."
    if re.fullmatch(r"(hf.hub:)?[\w-]+/[\w.-]+|vit_\w+(\.\w{5,})?", source) and not path.exists():
        problem += " If that is a model on a hub, download its files, and give their folder."
    return problem


def digest(source: str) -> str | None:
    """The hash of a file of weights, if `source` is one and it is there."""
    with suppress(OSError):
        return None if source in ("none", *NAMED) else hash_of(locate(source))
    return None


def check_new(path: Path) -> None:
    """Refuse a name that we should not write converted weights to."""
    if path.exists():
        raise FileExistsError(f"{path} exists. Remove it, or choose another --out.")
    if path.suffix.lower() in (".safetensors", ".npz"):
        raise InputError(f"we write PyTorch's format, not {path.suffix}. End --out in .pt.")


def unwrapped(content: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """The one ViT in a file, without the outer keys and the prefixes that training scripts add."""
    if not (found := dict(vits_in(content, ""))):
        raise InputError(f"{path} holds no state dict of a ViT: none has a class token.")
    if len(found) > 1:
        raise InputError(f"{path} holds several models ({some(list(found))}). Save one by itself.")
    (state,) = found.values()
    # DINOv2 may group its blocks, as in blocks.0.3.
    return {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name): x for name, x in state.items()}


def vits_in(content: dict[Any, Any], place: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each ViT's place and tensors. What lies outside its prefix, such as a head, is left out."""
    tensors = {str(name): x.detach() for name, x in content.items() if isinstance(x, Tensor)}
    for prefix in (match[1] for match in map(CLASS_TOKEN.fullmatch, tensors) if match):
        own = {n.removeprefix(prefix): x for n, x in tensors.items() if n.startswith(prefix)}
        yield place + prefix, own
    inner = {key: value for key, value in content.items() if isinstance(value, dict)}
    preferred = (key for key in PREFERRED if key in inner and any(vits_in(inner[key], "")))
    for key in [*preferred][:1] or inner:
        yield from vits_in(inner[key], f"{place}{key}: ")


class Ignored(list):
    """Stands in for every object in a file that is no tensor or plain value, such as a script's
    saved flags or a NumPy number. So the file loads, and none of the code that it names is run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class PlainDict:
    """Stands in for a defaultdict or another kind of dictionary that PyTorch won't fill."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_file(path: Path) -> dict[Any, Any]:
    """Read any of the three formats, in a way that can't run code from the file."""
    foreign = ["argparse.Namespace"]
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        if zipfile.is_zipfile(path):
            if zipfile.ZipFile(path).testzip():  # torch.load doesn't look at the checksums.
                raise ValueError("it is damaged, since a checksum is wrong")
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if any(name.startswith("torch.nn.modules.linear") for name in foreign):
            raise ValueError("it holds a whole pickled model. Save its state_dict() instead")
        kinds = [PlainDict if re.search("(?i)dict$|CfgNode", name) else Ignored for name in foreign]
        with torch.serialization.safe_globals([*zip(kinds, foreign, strict=True)]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        return content if isinstance(content, dict) else dict(enumerate(content))
    except Exception as error:  # What a broken file raises depends on where it broke.
        cause = error.__context__ if isinstance(error, UnpicklingError) else None
        raise InputError(f"can't read weights from {path}: {first_line(cause or error)}") from error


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
            if len(raw) < end - begin:
                raise ValueError("it is cut short")
            kind = dtypes.get(entry["dtype"])  # Other types stay bytes, and the converter says so.
            tensors[name] = raw.view(kind).view(entry["shape"]) if kind else raw
    return tensors
