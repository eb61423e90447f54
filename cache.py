"""The frozen blocks' output, computed once and kept on disk.

With the first N blocks frozen and no augmentation, an image's tokens after block N never change.
So we store them, and each epoch pays only for the blocks that learn. The tokens don't depend on
the variant, the head or the seed either, so other runs reuse them.

A stale cache is the worst kind of bug, since it gives plausible numbers. So a file is named by a
hash of everything that went into it: change any of that, and the old file is simply not found.
"""

import hashlib
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data import Loader, Photos
from support.console import progress, say
from support.files import atomic
from support.hardware import autocast
from support.survey import survey
from svdvit import SVDViT

_FORMAT = 2  # Raise this when a change to the code changes the tokens.
_WAY_OUT = "Make room for the cache, or use --cache-dir or --no-cache."


class _Tokens(Dataset):
    """Stands in for `Photos`. The file is raw float32, as the tokens are even under autocast."""

    def __init__(self, path: Path, shape: tuple[int, int], labels: list[int]) -> None:
        self.path, self.shape, self.labels = path, shape, labels
        self.item_bytes = 4 * math.prod(shape)
        self.bytes = self.item_bytes * len(labels)

    def is_whole(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size == self.bytes

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        # Mapping one image at a time keeps memory flat, however large the file.
        tokens = np.memmap(self.path, np.float32, "r", key[0] * self.item_bytes, self.shape)
        return torch.from_numpy(np.array(tokens)), self.labels[key[0]]


def frozen_tokens(
    model: SVDViT,
    photos: Photos,
    freeze: int,
    precision: str,
    folder: Path,
    batch_size: int = 4,
    workers: int = 0,
    hashes: dict[str, str] | None = None,
) -> Dataset:
    """A dataset like `photos` that holds their tokens after `freeze` blocks. `hashes` has each
    photo's content hash by name, if that is known already."""
    c, device = model.config, model.pos_embed.device
    shape = (model.cls_token.shape[1] + c.patches, c.dim)
    keys = _keys(model, photos, freeze, precision, hashes)
    layers = [_Tokens(folder / f"{key}.tokens", shape, photos.split.labels) for key in keys]
    wanted = layers[freeze]
    if wanted.is_whole():
        return wanted

    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < wanted.bytes:
        raise OSError(
            f"the cached tokens need {wanted.bytes / 1e9:.1f} GB, more than is free in "
            f"{folder}. {_WAY_OUT}"
        )
    say(f"Caching {wanted.bytes / 1e9:.2f} GB of tokens in {wanted.path}")
    # A run that froze fewer blocks has done part of the work.
    start = max((i for i in range(1, freeze) if layers[i].is_whole()), default=0)
    loader = Loader(layers[start] if start else photos, range(len(photos)), batch_size, workers)

    with atomic(wanted.path, _WAY_OUT) as file, torch.no_grad(), autocast(device, precision):
        for x, _ in progress(loader.epoch(), "frozen blocks", len(loader)):
            x = x.to(device) if start else model.embed(x.to(device))
            for block in model.blocks[start:freeze]:
                x = block(x)
            file.write(x.float().cpu().numpy().tobytes())
    return wanted


def _keys(
    model: SVDViT, photos: Photos, freeze: int, precision: str, hashes: dict[str, str] | None
) -> list[str]:
    """The hashes for 0, 1, ..., `freeze` frozen blocks. Each builds on the one before."""
    c, split = model.config, photos.split
    pixels = (_FORMAT, photos.size, photos.crop, split.banner)
    arithmetic = (precision, c.heads, c.norm_eps, model.pos_embed.device.type)
    recipe = (*pixels, *arithmetic, tuple(model.cls_token.shape))
    digest = hashlib.sha256(repr(recipe).encode())
    # The contents count, not the name or the date. A caller's own names may even repeat.
    if hashes is None:
        split = replace(split, names=[str(i) for i in range(len(split))])
        hashes = survey(split)
    digest.update("".join(hashes[name] for name in split.names).encode())

    keys = []
    embedding = [model.cls_token, model.pos_embed, *model.patch_embed.parameters()]
    for parameters in [embedding, *(block.parameters() for block in model.blocks[:freeze])]:
        for parameter in parameters:
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
        keys.append(digest.hexdigest()[:32])
    return keys
