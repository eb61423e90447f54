"""Halko's randomized SVD of a batch of matrices, fit for use inside a network.

The SVD writes a matrix as X = U Σ Vᵀ: a sum of rank-1 pieces σᵢ uᵢ vᵢᵀ, largest first. Our X will
describe one image, in 197 rows (about one per patch) of 768 numbers. SVD-ViT wants only its first
8 pieces (eq. 1), and a full SVD would spend most of its time on the other 189.

The idea (Halko, Martinsson and Tropp, 2011) is that multiplying a vector by X Xᵀ stretches
its component along uᵢ by σᵢ², so almost any vector comes out pointing along the leading uᵢ.

  1. Sketch.   Take k random vectors Ω, a few more than are wanted, and multiply them by X Xᵀ.
  2. Iterate.  Multiply again a few times, making them orthonormal after each product.
               They become a basis Q whose span nearly holds the leading uᵢ.
  3. Solve.    Within that span the problem is k × k, and cheap to solve exactly.

Read `rsvd` first, then its helpers in order. `python rsvd.py` shows the algorithm at work.
Equation numbers are those of the SVD-ViT paper, and PAPER-SILENT marks a choice it leaves open.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SIGN_RULES = ("sum", "skew", "peak", "solver")


def rsvd(
    x: Tensor,
    rank: int,
    *,
    sketch: Tensor | None = None,
    oversample: int = 8,
    iterations: int = 2,
    signs: str = "sum",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return u (..., M, rank), s (..., rank) and v (..., N, rank) of x (..., M, N).

    `sketch` is Ω, (M, k) or (..., M, k). Without one, k = rank + oversample Gaussian columns
    are drawn. Gradients reach both x and the sketch. The result is float32, or float64 if x is.
    Working with X Xᵀ has a price: a piece with σᵢ below about σ₁ / 1000 is lost in rounding.
    If the rows of x are centred, every u sums to zero, so use the `skew` or `peak` sign rule.
    """
    _check(x, rank, sketch, oversample, iterations, signs)
    if sketch is None:
        sketch = torch.randn(x.shape[-2], rank + oversample, device=x.device)
    if x.device.type == "mps":  # Apple's GPU has no float64, so it borrows the CPU.
        u, s, v = rsvd(x.cpu(), rank, sketch=sketch.cpu(), iterations=iterations, signs=signs)
        return u.to(x.device), s.to(x.device), v.to(x.device)

    # In a ViT σ₁² can be 1,000 times σ₈², and half precision has three digits at best.
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        stretch = _stretcher(x)  # q ↦ X Xᵀ q

        # 1. Sketch. Xᵀ Ω mixes the rows of X at random, and X carries the mixtures back.
        # A matrix has only min(M, N) directions, so further columns would add nothing.
        q = _orthonormalize(stretch(sketch[..., : min(x.shape[-2:])].to(x)))  # (..., M, k)

        # 2. Iterate. Each round shrinks what is left of an unwanted uⱼ by (σⱼ / σᵢ)².
        # Left alone, every column would turn toward u₁; orthonormalizing keeps them apart.
        for _ in range(iterations):
            q = _orthonormalize(stretch(q))
        q = _orthonormalize(q)  # A second pass removes the first one's rounding error.

        # 3. Solve. Q nearly spans the leading uᵢ, so X ≈ Q B, where B = Qᵀ X has just k rows.
        # If B = W Σ Vᵀ, then X ≈ (Q W) Σ Vᵀ, and so U = Q W. To find W, note that B Bᵀ = W Σ² Wᵀ:
        # its columns are the eigenvectors of the small matrix B Bᵀ = Qᵀ X Xᵀ Q.
        w = _Eigenvectors.apply((q.mT @ stretch(q)).double())  # (..., k, k)
        u = _fix_signs(q @ w[..., :rank].to(q.dtype), signs)  # (..., M, rank)

        # Xᵀ uᵢ = σᵢ vᵢ: the length is the singular value, the direction is the right vector.
        scaled_v = (u.mT @ x).mT  # (..., N, rank)
        s = torch.linalg.vector_norm(scaled_v, dim=-2)
        return u, s, scaled_v / _nonzero(s).unsqueeze(-2)


def _stretcher(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the map q ↦ x @ (x.mT @ q). All else here is for safety and speed.

    It is scaled so that the σᵢ² sum to 1, which turns no vector, and lets the small constants
    below suit an X of any size.
    """
    energy = _nonzero(torch.linalg.matrix_norm(x.detach(), keepdim=True) ** 2)
    if x.shape[-2] > 256 or not x.requires_grad:
        return lambda q: x @ ((q.mT @ x).mT / energy)
    # The backward pass would build a gradient of X's size for every product with X.
    # With few rows it is faster to form X Xᵀ once, and pay for a single one.
    gram = _Gram.apply(x) / energy  # (..., M, M)
    return lambda q: gram @ q


def _orthonormalize(y: Tensor) -> Tensor:
    """Do the job of `torch.linalg.qr(y).Q`: orthonormal columns with the span of y (..., M, k).

    Cholesky's method finds a triangular R with Rᵀ R = Yᵀ Y, and then Q = Y R⁻¹ has Qᵀ Q = I.
    A GPU does that for the whole batch at once, where `qr` takes one matrix at a time. It needs
    float64, since sizes that differ a thousandfold in Y differ a millionfold in Yᵀ Y.
    """
    wide = y.double()
    overlaps = wide.mT @ wide  # (..., k, k)
    # Dependent columns would make R singular. With a tiny shift, the spare ones fade to zero.
    shift = 1e-14 * _nonzero(overlaps.diagonal(dim1=-2, dim2=-1).sum(-1))[..., None, None]
    identity = torch.eye(y.shape[-1], dtype=wide.dtype, device=y.device)
    r, _ = torch.linalg.cholesky_ex(overlaps + shift * identity, upper=True)
    return torch.linalg.solve_triangular(r, wide, upper=True, left=False).to(y.dtype)


class _Eigenvectors(torch.autograd.Function):
    """A symmetric matrix's eigenvectors, largest eigenvalue first, with a finite gradient.

    Nudge the matrix by dA, and wᵢ turns toward wⱼ by wⱼᵀ dA wᵢ / (λᵢ - λⱼ). When two eigenvalues
    meet, any rotation of their vectors is as good as another, and that quotient is infinite.
    So 1 / gap becomes gap / (gap² + width²): the same for a clear gap, and zero for none.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        # `eigh` raises on NaN. Q carries the NaN onward anyway, so the caller can skip the batch.
        values, vectors = torch.linalg.eigh(a.nan_to_num(0.0, 0.0, 0.0))
        values, vectors = values.flip(-1), vectors.flip(-1)
        ctx.save_for_backward(values, vectors)
        return vectors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        values, w = ctx.saved_tensors
        gap = values[..., None, :] - values[..., :, None]  # (..., k, k)
        width = 1e-5 * (values[..., None, :].abs() + values[..., :, None].abs()) + 1e-10
        grad_a = w @ (gap / (gap**2 + width**2) * (w.mT @ grad)) @ w.mT
        return (grad_a + grad_a.mT) / 2


def _fix_signs(u: Tensor, rule: str) -> Tensor:
    """Eq. 8: (-uᵢ, -vᵢ) is as valid as (uᵢ, vᵢ), so a solver returns either. Pick one.

    PAPER-SILENT: the paper takes the solver's signs, and suggests a rule as future work (§4.4).
    Without one, a network sees the same feature as v in one image and as -v in the next.
    """
    if rule == "solver":
        return u
    # Each rule is a number that changes sign with u. We keep the u that makes it positive.
    if rule == "sum":  # v points toward the mean row of X. This did best on validation images.
        score = u.sum(-2, keepdim=True)
    elif rule == "skew":  # The longer tail points up.
        score = (u**3).sum(-2, keepdim=True)
    else:  # The largest entry points up.
        score = u.amax(-2, keepdim=True) + u.amin(-2, keepdim=True)
    return torch.where(score < 0, -u, u)


class _Gram(torch.autograd.Function):
    """`x @ x.mT`, with a backward pass of one large product where autograd's has two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x @ x.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        with torch.autocast(grad.device.type, enabled=False):
            return (grad + grad.mT) @ ctx.saved_tensors[0]


def _nonzero(divisor: Tensor) -> Tensor:
    """Replace zeros with ones, so that 0 / 0 gives 0, with a finite gradient."""
    return torch.where(divisor == 0, 1.0, divisor)


def _check(
    x: Tensor, rank: int, sketch: Tensor | None, oversample: int, iterations: int, signs: str
) -> None:
    if x.ndim < 2 or not 1 <= rank <= min(x.shape[-2:]):
        raise ValueError(
            f"can't take {rank} singular vectors from shape {tuple(x.shape)}: "
            "the rank must lie between 1 and the matrix's shorter side."
        )
    if signs not in SIGN_RULES:
        raise ValueError(f"signs must be one of {', '.join(SIGN_RULES)}, not {signs!r}.")
    if iterations < 0 or oversample < 0:
        raise ValueError("iterations and oversample can't be negative.")
    if sketch is not None and (sketch.shape[-2:-1] != x.shape[-2:-1] or sketch.shape[-1] < rank):
        raise ValueError(
            f"the sketch needs {x.shape[-2]} rows and at least {rank} columns, "
            f"but its shape is {tuple(sketch.shape)}."
        )


def _lesson() -> None:
    torch.manual_seed(0)
    # Fifty matrices the size of a ViT's tokens, built from a known SVD with σᵢ = 1 / i.
    left = torch.linalg.qr(torch.randn(50, 197, 197)).Q
    right = torch.linalg.qr(torch.randn(768, 197)).Q
    x = left / torch.arange(1, 198) @ right.mT

    def error(u: Tensor) -> str:
        missed = torch.linalg.matrix_norm(x - u @ (u.mT @ x)) / torch.linalg.matrix_norm(x)
        return f"{missed.mean():8.4f}"

    print("The share of X that 8 vectors miss, |X - U U^T X| / |X|. Lower is better.\n")
    print("power iterations  " + "".join(f"{i:8}" for i in range(4)))
    for extra in (0, 2, 8, 24):
        errors = (error(rsvd(x, 8, oversample=extra, iterations=i)[0]) for i in range(4))
        print(f"oversampling {extra:2}   " + "".join(errors))
    print("the exact SVD     " + error(torch.linalg.svd(x, full_matrices=False).U[..., :8]))

    print("\nOne matrix, two sketches: the cosine between each pair of vectors.\n")
    for rule in ("solver", "sum"):
        first, second = (rsvd(x[0], 8, signs=rule)[0] for _ in range(2))
        print(f"signs={rule:7}" + "".join(f"{c:+7.2f}" for c in (first * second).sum(0)))
    print("\nA cosine of -1 is the same vector with the other sign (eq. 8).")


if __name__ == "__main__":
    _lesson()
