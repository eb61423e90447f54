"""One way to fill each of the blanks. `python -m docs.exercises.check --solutions` checks them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from svdvit import Config


def patches(image: Tensor, side: int) -> Tensor:
    squares = []
    for top in range(0, image.shape[1], side):
        for left in range(0, image.shape[2], side):
            squares.append(image[:, top : top + side, left : left + side].flatten())
    return torch.stack(squares)


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores = queries @ keys.T / keys.shape[1] ** 0.5
    return scores.softmax(dim=1) @ values


def leading_vectors(x: Tensor, rank: int) -> Tensor:
    q = torch.linalg.qr(x @ torch.randn(x.shape[1], 2 * rank)).Q
    for _ in range(10):
        q = torch.linalg.qr(x.T @ q).Q
        q = torch.linalg.qr(x @ q).Q
    w = torch.linalg.svd(q.T @ x, full_matrices=False).U
    return (q @ w)[:, :rank]


def spc(x: Tensor, rank: int) -> Tensor:
    summaries = leading_vectors(x, rank).T @ x
    return torch.cat([F.layer_norm(summaries, x.shape[1:]), x[1:]])


def ssva(x: Tensor, u: Tensor, query: nn.Linear, w_p: Tensor) -> Tensor:
    mixtures = w_p @ query(x) @ u.T  # (n′, T)
    return F.layer_norm(mixtures @ x, x.shape[1:])


def id_rsvd(x: Tensor, phi: nn.Linear, directions: Tensor, rank: int) -> Tensor:
    sketch = phi(x) @ directions  # (T, k)
    q = torch.linalg.qr(x @ (x.T @ sketch)).Q
    w = torch.linalg.svd(q.T @ x, full_matrices=False).U
    return (q @ w)[:, :rank]


class MyPooling(nn.Module):
    """Two summaries: each feature's mean over the patches, and its maximum."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.dim)

    def forward(self, x: Tensor) -> Tensor:
        rest = x[:, 1:]
        summaries = torch.stack([rest.mean(dim=1), rest.amax(dim=1)], dim=1)
        return torch.cat([self.norm(summaries), rest], dim=1)
