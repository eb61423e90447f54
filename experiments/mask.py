"""`svdvit.foreground_score` as an outline in pixels, to draw or to compare with a true mask."""

import math

import torch.nn.functional as F
from torch import Tensor

from svdvit import Config


def mask_layer(config: Config) -> int:
    """A third of the way up, tokens know what they show and still know where they are."""
    return config.depth // 3


def to_mask(score: Tensor, height: int, width: int, threshold: float = 2 / 3) -> Tensor:
    """One image's scores (N,) -> booleans (height, width). Cutting after the resize, not before,
    gives an outline finer than the patch grid."""
    side = math.isqrt(len(score))
    smooth = F.interpolate(score.view(1, 1, side, side), (height, width), mode="bilinear")
    return smooth[0, 0] > threshold
