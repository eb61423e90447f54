"""Seven exercises. Replace each `raise NotImplementedError`, and then run, from the checkout:

python -m docs.exercises.check
"""

import torch  # noqa: F401
import torch.nn.functional as F  # noqa: F401
from torch import Tensor, nn

from svdvit import Config


def patches(image: Tensor, side: int) -> Tensor:
    """1. Cut an image (3, height, width) into squares of `side` pixels: (N, 3 * side * side).

    The squares go row by row, and each is `image[:, its rows, its columns].flatten()`.
    Two loops and `torch.stack` will do. (Tutorial, step 1.)
    """
    raise NotImplementedError


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """2. One attention head. All three are (T, D), and so is the result.

    Use only matrix products and softmax. (Step 2.)
    """
    raise NotImplementedError


def leading_vectors(x: Tensor, rank: int) -> Tensor:
    """3. The first `rank` left singular vectors of x (T, C), as the columns of (T, rank).

    You may take an exact SVD only of a matrix with at most 2 * rank rows, so give the sketch that
    many columns. The singular values fall slowly, so take about ten power iterations. (Step 5.)
    """
    raise NotImplementedError


def spc(x: Tensor, rank: int) -> Tensor:
    """4. SPC: swap [CLS], the first of the tokens x (1 + N, C), for `rank` summaries.

    Return the summaries and then the patches: (rank + N, C). Take the singular vectors from your
    `leading_vectors`, or from an exact SVD. Their signs don't matter. The LayerNorm has no learned
    weights here or in the next exercise. (Step 8.)
    """
    raise NotImplementedError


def ssva(x: Tensor, u: Tensor, query: nn.Linear, w_p: Tensor) -> Tensor:
    """5. SSVA: mix the singular vectors u (T, n) of the tokens x (T, C), and pool with those.

    It makes n′ mixtures of the n vectors. `query` maps C numbers to n, and w_p is (n′, T).
    Return the summaries alone: (n′, C). (Step 9.)
    """
    raise NotImplementedError


def id_rsvd(x: Tensor, phi: nn.Linear, directions: Tensor, rank: int) -> Tensor:
    """6. ID-RSVD: `rank` left singular vectors of x (T, C), from a sketch that is made of x itself.

    `phi` maps C numbers to d, and `directions` is L, (d, k). Use no power iterations and no random
    numbers, so that the sketch decides the result: (T, rank). (Step 10.)
    """
    raise NotImplementedError


class MyPooling(nn.Module):
    """7. Add your own pooling, and compare it over seeds.

    It gets [CLS] and the N patches, (batch, 1 + N, C). It returns any number n of summary tokens,
    followed by the patches as they were: (batch, n + N, C). [CLS] may stay as one of the n.

    You might try each feature's maximum over the patches, the mean of each quarter of the image,
    or learned queries. (Step 8.) `@`, `qr` and `svd` take batches, with `.mT` in place of `.T`.

    When it passes, `python -m docs.exercises.check --compare` trains it beside [CLS]. Guess first:
    will the difference be larger than that between two seeds? To keep it for train.py, move the
    class to svdvit.py, and add the line `"mine": MyPooling,` to `POOLINGS` there.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()  # Any layers go here. C is `config.dim`, and N is `config.patches`.

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError
