"""How well maps (images, N) agree with a region. Each measure gives one number per image."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from experiments import mask


def share(maps: Tensor, region: Tensor) -> Tensor:
    return (maps * region).sum(-1) / maps.sum(-1)


def auc(maps: Tensor, region: Tensor) -> Tensor:
    """The chance that a foreground patch outranks a background one; NaN if either is absent."""
    inside = region > 0.5
    ordered, maps = maps.sort(-1).values.contiguous(), maps.contiguous()
    ranks = (torch.searchsorted(ordered, maps) + torch.searchsorted(ordered, maps, right=True)) / 2
    n = inside.sum(-1)
    pairs = n * (inside.shape[-1] - n)
    return torch.where(pairs > 0, ((ranks * inside).sum(-1) - n**2 / 2) / pairs, math.nan)


def best_auc(u: Tensor, region: Tensor) -> Tensor:
    """An oracle: the true mask picks the best of the vectors (images, N, n), and its sign."""
    each = torch.stack([auc(vector, region) for vector in u.unbind(-1)])
    return torch.maximum(each, 1 - each).amax(0)


def iou(found: Tensor, truth: Tensor) -> float:
    union = int((found | truth).sum())
    return int((found & truth).sum()) / union if union else 1.0


def controlled(
    measure: Callable[[Tensor, Tensor], Tensor], maps: Tensor, region: Tensor
) -> dict[str, Tensor]:
    bump = mask.center_prior(math.isqrt(maps.shape[1])).expand(region.shape)
    bump = bump[..., None] if maps.ndim == 3 else bump
    versions = {
        "value": maps,
        "chance": torch.ones_like(bump),
        "centre": bump,
        "other": maps.roll(len(maps) // 2, 0),
    }
    return {column: measure(version, region) for column, version in versions.items()}
