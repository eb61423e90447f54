"""Public pretrained weights -> our state dict.

A ViT has none of a convolutional network's built-in sense of locality, and learns it from data
instead: here the 14 million photos of ImageNet-21k. Those weights circulate in three layouts,
Google's, Hugging Face's and timm's. The numbers mean the same in each and only the names and the
order of axes differ, so converting is a table of renames. Our names are timm's.

A tensor that is silently left out gives a model that runs and is merely worse. So every tensor
is either renamed or dropped by name, and anything else is an error.

Read `load_pretrained`, the table, then `convert`. train.py calls this by itself; to keep a copy:

    python weights_convert.py [SOURCE] --out FILE
"""

import argparse
import json
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from svdvit import Config, SVDViT

# PAPER-SILENT: which ImageNet-21k weights. These are the ViT authors' own. The paper used timm,
# whose default is the later AugReg weights: pass such a file as the source to use them.
_URL = "https://huggingface.co/google/vit-base-patch16-224-in21k/resolve/main/model.safetensors"
_SHA256 = "fd4e1169c7aa6c2dbfa8a6448be13b35abc0ee256190857c90009d12c094619b"


def load_pretrained(config: Config, source: str | Path = "in21k") -> SVDViT:
    """A model whose backbone is pretrained, from `in21k` or a file. Its head and module are new."""
    _check_source(config, source)
    state = convert(source)
    state["pos_embed"] = _resize_positions(state["pos_embed"], config)
    model = SVDViT(config)
    model.load_backbone(state)
    return model


def _check_source(config: Config, source: str | Path) -> None:
    """What can be known before anything is downloaded."""
    if source != "in21k" and not Path(source).expanduser().is_file():
        raise FileNotFoundError(f"there is no weights file {source}.")
    for name in ("patch_size", "dim", "depth", "heads", "mlp_ratio"):
        if source == "in21k" and getattr(config, name) != getattr(Config, name):
            raise ValueError(
                f"the in21k weights have {name} {getattr(Config, name)}, not "
                f"{getattr(config, name)}. Use --weights none, or a file that fits."
            )


# Ours, Hugging Face's and Google's name for each part. "#" is a block's number.
_HF, _JAX = "encoder.layer.#.", "Transformer/encoderblock_#/"
_JAX_ATTENTION = _JAX + "MultiHeadDotProductAttention_1/"
_NAMES = [
    ("cls_token", "embeddings.cls_token", "cls"),
    ("pos_embed", "embeddings.position_embeddings", "Transformer/posembed_input/pos_embedding"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection", "embedding"),
    ("blocks.#.norm1", _HF + "layernorm_before", _JAX + "LayerNorm_0"),
    ("blocks.#.attn.q", _HF + "attention.attention.query", _JAX_ATTENTION + "query"),
    ("blocks.#.attn.k", _HF + "attention.attention.key", _JAX_ATTENTION + "key"),
    ("blocks.#.attn.v", _HF + "attention.attention.value", _JAX_ATTENTION + "value"),
    ("blocks.#.attn.qkv",),  # We keep the three above as one matrix.
    ("blocks.#.attn.proj", _HF + "attention.output.dense", _JAX_ATTENTION + "out"),
    ("blocks.#.norm2", _HF + "layernorm_after", _JAX + "LayerNorm_2"),
    ("blocks.#.mlp.fc1", _HF + "intermediate.dense", _JAX + "MlpBlock_3/Dense_0"),
    ("blocks.#.mlp.fc2", _HF + "output.dense", _JAX + "MlpBlock_3/Dense_1"),
    ("norm", "layernorm", "Transformer/encoder_norm"),
]
_RENAMES = {theirs: row[0] for row in _NAMES for theirs in row}
_ENDINGS = {"weight": ".weight", "kernel": ".weight", "scale": ".weight", "bias": ".bias", None: ""}
# The pretraining classifier, and the layer that feeds it: a new task gets a new head.
_DROPPED = {"head", "classifier", "pooler.dense", "pre_logits", "pre_logits.fc"}


def convert(source: str | Path = "in21k") -> dict[str, Tensor]:
    """Return the backbone in `source`, which is `in21k` or a file, under our names."""
    path = _download() if source == "in21k" else Path(source).expanduser()
    state: dict[str, Tensor] = {}
    for name, tensor in _read(path).items():
        # "vit.encoder.layer.3.output.dense.bias" -> "encoder.layer.#.output.dense", 3, "bias"
        match = re.match(r"(?:vit\.|opt/target/)?(.*?)(?:[./](weight|kernel|scale|bias))?$", name)
        part, ending = match.groups() if match else (name, None)
        block = re.search(r"(?<=blocks\.)\d+|(?<=layer\.)\d+|(?<=encoderblock_)\d+", part)
        number = block[0] if block else "#"
        part = part.replace(number, "#", 1)
        if part in _DROPPED:
            continue
        ours = _RENAMES.get(part, "").replace("#", number) + _ENDINGS[ending]
        if part not in _RENAMES or ours in state:
            raise ValueError(f"{path} holds {name}, which has no place in a plain ViT.")
        state[ours] = (_from_flax(ours, tensor) if "/" in name else tensor).float().contiguous()

    # A block that the file mentions must be whole, and so must all before it.
    depth = 1 + max((int(n.split(".")[1]) for n in state if n.startswith("blocks.")), default=0)
    with torch.device("meta"):
        names = SVDViT(Config(variant="cls", depth=depth, num_classes=0)).state_dict().keys()
    for name in names:
        parts = [name.replace("qkv", letter) for letter in "qkv"]
        if name not in state and all(part in state for part in parts):
            state[name] = torch.cat([state.pop(part) for part in parts])
    for name in sorted(names ^ state.keys()):
        raise ValueError(f"{path} is not a whole, plain ViT: {name} is missing or out of place.")
    return state


def _from_flax(name: str, tensor: Tensor) -> Tensor:
    """Flax stores a layer as (in, out) and keeps the heads apart; PyTorch wants (out, in)."""
    if name == "patch_embed.proj.weight":
        return tensor.permute(3, 2, 0, 1)  # (P, P, 3, C) -> (C, 3, P, P)
    if name.endswith("attn.proj.weight"):
        return tensor.flatten(0, 1).T  # (H, D, C) -> (C, C)
    if name.endswith("weight") and tensor.ndim > 1:
        return tensor.flatten(1).T  # (C, H, D) -> (C, C), or (in, out) -> (out, in)
    return tensor.flatten() if name.endswith("bias") else tensor


def _resize_positions(positions: Tensor, config: Config) -> Tensor:
    """Another image size has another grid of patches. Neighbouring positions learn similar
    vectors, so the old grid can be resized like a picture with C channels."""
    old, new = math.isqrt(positions.shape[1] - 1), math.isqrt(config.patches)
    if old == new or old**2 != positions.shape[1] - 1:  # `load_backbone` reports a misfit.
        return positions
    grid = positions[:, 1:].mT.unflatten(2, (old, old))  # (1, C, old, old)
    grid = F.interpolate(grid, (new, new), mode="bicubic", antialias=True)
    return torch.cat([positions[:, :1], grid.flatten(2).mT], dim=1)  # (1, 1 + new², C)


def _download() -> Path:
    path = Path(torch.hub.get_dir()) / "checkpoints" / "vit-base-patch16-224-in21k.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Downloading the ImageNet-21k weights to {path}", file=sys.stderr)
        try:  # The file gets its name only once it is whole and its checksum is right.
            torch.hub.download_url_to_file(_URL, str(path), hash_prefix=_SHA256)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"can't download {_URL} ({error}). Try again, or fetch it another "
                f"way and save it as {path}."
            ) from error
    return path


def _read(path: Path) -> dict[str, Tensor]:
    """The tensors in a file, by name. None of the three readers can run code from it."""
    path.stat()  # A missing file is not a damaged one.
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach() for name, tensor in loaded.items()}
    except Exception as error:  # What a broken file raises depends on where it broke.
        raise ValueError(
            f"{path} is damaged, or is not a plain state dict in a .safetensors, "
            ".npz, .pt or .bin file. A run's ckpt.pt is not one."
        ) from error


def _read_safetensors(path: Path) -> dict[str, Tensor]:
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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Convert ViT weights to a plain state dict.")
    parser.add_argument(
        "source",
        nargs="?",
        default="in21k",
        help="in21k, or a .safetensors, "
        ".pt, .bin or .npz file from Hugging Face, timm or Google (default: in21k)",
    )
    parser.add_argument("--out", type=Path, required=True, help="a new file to write (required)")
    args = parser.parse_args(argv)
    try:
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists. Remove it, or choose another --out.")
        state = convert(args.source)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, f"{args.out}.part")
        os.replace(f"{args.out}.part", args.out)
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {len(state)} tensors to {args.out}")


if __name__ == "__main__":
    main()
