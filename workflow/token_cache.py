"""Computing the frozen part of a model only once for each photo.

Frozen blocks always turn the same photo into the same tokens, so we keep those on disk, in a file
named by the photo's hash. A stale cache would give wrong numbers that look plausible. So the files'
folder is named by a hash of everything else that the tokens depend on.
"""

import hashlib
import inspect
import shutil
import tempfile
import zlib
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

import data
import rsvd
import svdvit
from support import hardware, photo_files, shapes
from support.console import progress, say
from support.errors import InputError
from support.files import atomic, hash_of, user_path
from support.hardware import Forward, Machine
from svdvit import SVDViT
from workflow.settings import Settings

WAY_OUT = "Make room for the cache, or use --cache-dir or --no-cache."
source_of = cache(inspect.getsource)  # Finding a class's source takes a parse of its whole file.


class Tokens(Dataset):
    """Takes the place of `data.Photos`, and gives each photo's cached tokens with its label."""

    def __init__(self, folder: Path, shape: torch.Size, split: data.Split) -> None:
        self.folder, self.shape = folder, shape
        self.hashes, self.labels = split.hashes, split.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        tokens = np.fromfile(self.folder / self.hashes[key[0]], np.float32, self.shape.numel())
        return torch.from_numpy(tokens).view(self.shape), self.labels[key[0]]


class Features(Dataset):
    """Takes the place of `data.Photos`, and gives what the head reads of each photo."""

    def __init__(self, rows: Tensor, labels: list[int]) -> None:
        self.rows, self.labels = rows, labels

    def __getitem__(self, key: tuple[int, int | None]) -> tuple[Tensor, int]:
        return self.rows[key[0]], self.labels[key[0]]


def skip_frozen(
    s: Settings, model: SVDViT, sets: list[data.Photos], machine: Machine
) -> tuple[Forward, list[Any]]:
    """The part of the model that learns, and for each set of photos, a dataset of its inputs."""
    readout_learns = model.readout is not None and any(True for _ in model.readout.parameters())
    if s.freeze == s.depth and s.freeze_norm and not (model.spc or readout_learns):
        return model.head, [features(s, model, photos, machine) for photos in sets]
    tokens = [cached_tokens(s, model, photos, machine) for photos in sets]
    return partial(model.finish, start=s.freeze), tokens


@torch.no_grad()
def features(s: Settings, model: SVDViT, photos: data.Photos, machine: Machine) -> Features:
    """What the head reads of each photo. This is quick to compute from cached tokens, so we don't
    keep it after the run. A temporary file holds it, since it may not fit in memory."""
    dataset: Any = photos
    encode: Forward = model.eval().features
    if s.cache and s.freeze:
        dataset = cached_tokens(s, model, photos, machine)
        encode = partial(model.encode, start=s.freeze)
    encode = hardware.with_autocast(encode, *machine)
    shape = len(photos), model.readout.width if model.readout else s.dim
    folder = Path(dataset.folder if dataset is not photos else tempfile.gettempdir())
    require_room(folder, 4 * shape[0] * shape[1], f"{len(photos):,} photos' features")
    with tempfile.TemporaryFile(dir=folder) as file:
        rows = torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
    size = batch_size(s, machine)
    loader = data.Loader(dataset, range(len(photos)), size)
    for number, (x, _) in enumerate(progress(loader.epoch(), "features", len(loader))):
        rows[number * size : (number + 1) * size] = encode(x).cpu()
    return Features(rows, photos.split.labels)


@torch.no_grad()
def cached_tokens(s: Settings, model: SVDViT, photos: data.Photos, machine: Machine) -> Tokens:
    """A dataset of the photos' tokens after the frozen blocks. We compute those that it lacks."""
    split = photos.split
    frozen = hardware.with_autocast(partial(model.eval().tokens_after, blocks=s.freeze), *machine)
    probe = frozen(svdvit.preprocess(shapes.draw_shape(0)[0], photos.size, photos.crop)[None])[0]
    folder = folder_for(s.cache_dir, key(s.freeze, model, photos, machine), probe)

    places = {digest: index for index, digest in enumerate(split.hashes)}  # Copies count once.
    checked = progress(places.items(), "checking the cache")
    missing = [i for digest, i in checked if read_array(folder / digest, np.float32) is None]
    if missing:
        what = f"{len(missing):,} photos' tokens"
        require_room(folder, len(missing) * probe.nbytes, what)
        say(f"Caching {what}, {len(missing) * probe.nbytes / 1e9:.2f} GB, in {folder}")
        workers = hardware.pick_workers(s.workers, machine.device)
        loader = data.Loader(photos, missing, batch_size(s, machine), workers, machine.device)
        computed = (tokens for images, _ in loader.epoch() for tokens in frozen(images).cpu())
        for index, tokens in zip(progress(missing, "frozen blocks"), computed, strict=True):
            refuse_if_edited(split, index)
            write_array(folder / split.hashes[index], tokens.numpy())
    return Tokens(folder, probe.shape, split)


def key(blocks: int, model: SVDViT, photos: data.Photos, machine: Machine) -> str:
    """A hash of the code, the settings and the weights that the tokens depend on."""
    code: list[Any] = [photo_files, shapes, data.Split.picture, data.read_image, data.pixels_needed]
    code += [data.Photos, svdvit.as_seen, svdvit.center_crop, svdvit.scale_pixels, SVDViT.embed]
    code += [svdvit.Block, svdvit.Attention]
    recipe = [photos.size, photos.crop, photos.split.banner, machine.precision, machine.device.type]
    c = model.config
    if model.selection and c.layer < blocks:  # These tokens are what is left after the selection.
        code += [rsvd, svdvit.center_prior, svdvit.foreground_score, type(model.selection)]
        recipe += [c.variant, c.layer, c.patch_share]
    digest = hashlib.sha256(repr([hash_code(*code), recipe]).encode())
    weights = [model.cls_token, model.pos_embed, *model.patch_embed.parameters()]
    for tensor in [*weights, *model.blocks[:blocks].parameters()]:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:24]


def folder_for(root: str, key: str, probe: Tensor) -> Path:
    """The key can't cover every possible edit to the model. So each folder also holds the tokens
    of one fixed picture, the probe, and we use a folder only if its probe matches ours."""
    numbers, ours = count(1), probe.cpu().numpy().ravel()
    while True:
        path = user_path(root) / f"{key}-{next(numbers)}" / "probe"
        if not path.exists():
            write_array(path, ours)
        theirs = read_array(path, np.float32)
        same_size = theirs is not None and theirs.size == ours.size
        if same_size and np.allclose(np.asarray(theirs), ours, 1e-4, 1e-4, equal_nan=True):
            return path.parent


def batch_size(s: Settings, machine: Machine) -> int:
    """Without gradients, a CPU is fastest with a few images at a time."""
    return min(4 if machine.device.type == "cpu" else 32, s.micro_batch or 32)


def require_room(folder: Path, size: int, what: str) -> None:
    if shutil.disk_usage(folder).free < size:
        raise OSError(f"{what}, {size / 1e9:.2f} GB, don't fit in {folder}. {WAY_OUT}")


# ---- The cache's files, each with a checksum at its end ----


def write_array(path: Path, array: np.ndarray) -> None:
    content = array.tobytes()
    with atomic(path, WAY_OUT, flush=False) as file:
        file.write(content + zlib.crc32(content).to_bytes(4, "little"))


def read_array(path: Path, dtype: type) -> np.ndarray | None:
    """The file's numbers in one row, or None if it is missing or damaged."""
    raw = np.fromfile(path, np.uint8) if path.is_file() else np.empty(0, np.uint8)
    if len(raw) <= 4 or zlib.crc32(raw[:-4].data) != int.from_bytes(raw[-4:].data, "little"):
        return None
    return raw[:-4].view(dtype)


def refuse_if_edited(split: data.Split, index: int) -> None:
    """Call this before caching anything under a photo's hash, which must still be its hash."""
    if hash_of(split.sources[index]) != split.hashes[index]:
        raise InputError(f"{split.sources[index]} changed while we read it. Run the command again.")


def hash_code(*parts: Any) -> str:
    """The hash of the source of some modules, classes or functions."""
    return hash_of([source_of(part) for part in parts])
