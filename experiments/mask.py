"""A foreground mask from the SVD alone, with no labels and no training.

The object lies in the span of the leading singular vectors, but which vector holds it, and with
which sign, changes from photo to photo. So we don't pick one. We start from a guess, "the object
is in the middle", and let U Σ² Uᵀ, the tokens' similarity at low rank, pass each patch's share of
that guess to the patches that resemble it. Signs cancel, since U appears twice. What
comes out is a better guess than what went in, so we cut it, feed it back, and go round again.

The constants were chosen on ECSSD's photos 1 to 250.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rsvd import rsvd
from svdvit import Config

_THRESHOLD = 2 / 3


def mask_layer(config: Config) -> int:
    """A third of the way up, tokens know what they show and still know where they are."""
    return config.depth // 3


def center_prior(side: int) -> Tensor:
    """A bump in the middle of the grid, from 1 down to about 0: (side²,)."""
    axis = torch.linspace(-1, 1, side)
    return torch.exp(-2 * (axis[:, None] ** 2 + axis**2)).flatten()


def foreground_score(patches: Tensor, rank: int = 8, rounds: int = 3) -> Tensor:
    """Patch tokens (batch, N, C) -> how much each belongs to the object, 0 to 1: (batch, N)."""
    x = F.normalize(patches.float().cpu(), dim=-1)  # A long artifact token now counts as one patch.
    x = x - x.mean(dim=1, keepdim=True)  # What all patches share can't tell them apart.
    sketch = torch.randn(x.shape[1], rank + 12, generator=torch.Generator().manual_seed(0))
    u, s, _ = rsvd(x, min(rank, *x.shape[1:]), sketch=sketch)
    guess = center_prior(math.isqrt(x.shape[1])).expand(len(x), -1)
    for _ in range(1 + rounds):
        score = ((guess[:, None] @ u) * s[:, None] ** 2 @ u.mT)[:, 0]  # U Σ² Uᵀ guess
        score = score - score.amin(1, keepdim=True)
        score = score / score.amax(1, keepdim=True).clamp_min(1e-12)
        guess = (score > _THRESHOLD).float()
    return score


def to_mask(score: Tensor, height: int, width: int, threshold: float = _THRESHOLD) -> Tensor:
    """One image's scores (N,) -> booleans (height, width). Cutting after the resize, not before,
    gives an outline finer than the patch grid."""
    side = math.isqrt(len(score))
    smooth = F.interpolate(score.view(1, 1, side, side), (height, width), mode="bilinear")
    return smooth[0, 0] > threshold
