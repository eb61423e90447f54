"""Halko's randomized SVD: first as published, then made fit for use inside a network.

The SVD writes a matrix as X = U Σ Vᵀ: a sum of rank-1 pieces σᵢ uᵢ vᵢᵀ, largest first. The "left"
singular vectors uᵢ (the columns of U) are orthonormal, and so are the "right" ones, vᵢ.

Our X will describe one image, in T = 197 rows of C = 768 numbers. A row is called a token: there
is one for each of 14 × 14 patches of the image, and one more. SVD-ViT wants only the first n = 8
pieces, and a full SVD would spend most of its time on the other 189.

The idea (Halko, Martinsson and Tropp, 2011) is that X stretches vᵢ into σᵢ uᵢ. A random vector
holds a little of every vᵢ, so X times that vector points mostly along the uᵢ of large σᵢ. A few
such products, k of them, span nearly the same space as the leading uᵢ. Inside that space the
problem is small, and cheap to solve exactly.

Read `halko`, which is the whole algorithm. `rsvd` is the same with six changes, numbered in the
order that its code meets them. `python rsvd.py` shows both at work.

Equation numbers are those of the SVD-ViT paper, and PAPER-SILENT marks a choice it leaves open.
In shapes, "..." is any number of batch axes, and `x.mT` transposes each matrix of a batch.
"""

from typing import Any

import torch
from torch import Tensor

SIGN_RULES = ("first", "sum", "skew", "peak", "solver")


def halko(
    x: Tensor, rank: int, oversample: int = 8, iterations: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Return u (..., T, n), s (..., n) and v (..., C, n) of x (..., T, C), where n is `rank`."""
    _check(x, rank, oversample, iterations)
    x = x.to(torch.promote_types(x.dtype, torch.float32))  # QR takes no integers or 16-bit floats.

    # Algorithm 4.4, randomized subspace iteration: find a basis Q that nearly holds the leading uᵢ.
    # The "sketch" Ω has k = n + oversample columns. With spare ones, bad luck rarely misses a uᵢ.
    omega = torch.randn(x.shape[-1], rank + oversample, dtype=x.dtype, device=x.device)  # (C, k)
    y = x @ omega  # (..., T, k)
    q = torch.linalg.qr(y).Q  # orthonormal columns with the same span
    # Each "power iteration" stretches uᵢ by a further σᵢ², so that the weak directions fade.
    # Without the QR steps, every column would turn toward u₁, and rounding would erase the rest.
    for _ in range(iterations):
        q = torch.linalg.qr(x.mT @ q).Q  # (..., C, k)
        q = torch.linalg.qr(x @ q).Q  # (..., T, k)

    # Algorithm 5.1, direct SVD. X ≈ Q B, where B = Qᵀ X has only k rows.
    # If B = W Σ Vᵀ, then X ≈ (Q W) Σ Vᵀ, and so U = Q W.
    b = q.mT @ x  # (..., k, C)
    w, s, v_t = torch.linalg.svd(b, full_matrices=False)
    u = q @ w
    return u[..., :rank], s[..., :rank], v_t.mT[..., :rank]


def rsvd(
    x: Tensor,
    rank: int,
    *,
    sketch: Tensor | None = None,
    oversample: int = 8,
    iterations: int = 2,
    signs: str = "sum",
) -> tuple[Tensor, Tensor, Tensor]:
    """`halko` for a network, which needs speed, finite gradients and signs that stay put.

    `sketch` is Ω, (T, k) or (..., T, k); gradients reach both it and x. The result is float32, or
    float64 if x is. A piece with σᵢ below about σ₁ / 1000 can be lost, even in float64. For such
    pieces, use `halko`.
    """
    _check(x, rank, oversample, iterations, sketch, signs)

    # Change 1: Ω has a row per token, so Y = X (Xᵀ Ω). The paper's learned sketch (eq. 7) has that
    # shape, and would not fit `halko`. The extra product is worth half a power iteration.
    if sketch is None:
        sketch = torch.randn(x.shape[-2], rank + oversample, device=x.device)  # (T, k)
    if x.device.type == "mps":  # Apple's GPU lacks the float64 of change 4, so it borrows the CPU.
        u, s, v = rsvd(x.cpu(), rank, sketch=sketch.cpu(), iterations=iterations, signs=signs)
        return u.to(x.device), s.to(x.device), v.to(x.device)

    # Change 2: avoid rounding and overflow. "Autocast" runs products in 16-bit floats, which
    # hold three digits at best, and σ₁² can be 1,000 times σ₈², so we switch it off. And X Xᵀ can
    # overflow, so we divide it by X's largest entry, which changes no vector's direction.
    with torch.autocast(x.device.type, enabled=False):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        scale = _largest_entry(x.detach())  # (..., 1, 1)

        # Change 3: multiply by X Xᵀ in one go, with one QR where `halko` has two. In training,
        # the backward pass of each product with X computes a T × C gradient. With few rows, it is
        # faster to form the "Gram matrix" X Xᵀ once, which needs only one.
        use_gram = x.requires_grad and x.shape[-2] <= 256
        gram = _Gram.apply(x, scale) if use_gram else None  # (..., T, T)

        q = sketch[..., : min(x.shape[-2:])].to(x)  # X has no more directions than that.
        for _ in range(1 + iterations):
            y = _times_x_xt(q, x, scale, gram)
            q = _cholesky_qr(y)  # Change 4: (..., T, k)
        q = _cholesky_qr(q)  # Repeating the last QR removes its rounding error.

        # Change 5: no SVD of B. If B = W Σ Vᵀ, then B Bᵀ = W Σ² Wᵀ, so W holds the eigenvectors
        # of a k × k matrix, whose gradient `_Eigen` can keep finite.
        b_bt = q.mT @ _times_x_xt(q, x, scale, gram)  # Qᵀ X Xᵀ Q / scale: (..., k, k)
        _, w = _Eigen.apply(b_bt.double())
        u = q @ w[..., :rank].to(q.dtype)  # (..., T, n)
        u = _fix_signs(u, signs)  # Change 6

        # Xᵀ uᵢ = σᵢ vᵢ: its length is σᵢ, and its direction vᵢ. `scale` goes out and back in.
        sigma_v = (u.mT @ x).mT / scale  # (..., C, n)
        s = torch.linalg.vector_norm(sigma_v, dim=-2, keepdim=True)  # (..., 1, n)
        return u, (s * scale).squeeze(-2), sigma_v / _nonzero(s)


def _times_x_xt(q: Tensor, x: Tensor, scale: Tensor, gram: Tensor | None) -> Tensor:
    """Change 3: X Xᵀ Q / scale, by either of two routes to the same result."""
    if gram is not None:
        return gram @ q
    return x @ ((q.mT @ x).mT / scale)


def _cholesky_qr(y: Tensor) -> Tensor:
    """Change 4: do the job of `torch.linalg.qr(y).Q` in another way.

    On a GPU, `qr` takes a batch one matrix at a time. And if the columns of Y are dependent, as
    for a blank image, its gradient is not finite. Cholesky's method avoids both. It finds a
    triangular R with Rᵀ R = Yᵀ Y + a tiny multiple of I (the shift), and returns Q = Y R⁻¹.
    """
    y64 = y.double()  # Sizes that differ a thousandfold in Y differ a millionfold in Yᵀ Y.
    overlaps = y64.mT @ y64  # (..., k, k)
    # Dependent columns would leave R with no inverse. With the shift, they fade to zero instead.
    # So do those with σ below about σ₁ / 1000: Yᵀ Y scales as σ⁴, which is then near the shift.
    total = overlaps.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    shift = 1e-14 * _nonzero(total) * torch.eye(y.shape[-1], device=y.device)
    r, _ = torch.linalg.cholesky_ex(overlaps + shift, upper=True)
    return torch.linalg.solve_triangular(r, y64, upper=True, left=False).to(y.dtype)


class _Eigen(torch.autograd.Function):
    """Change 5: a symmetric matrix's eigenvalues λ and eigenvectors W, with a finite gradient.

    Nudge the matrix by dA, and wᵢ turns toward wⱼ by wⱼᵀ dA wᵢ / (λᵢ - λⱼ). When two eigenvalues
    meet, any rotation of their vectors is as good as another, and that quotient is infinite: this
    is why the gradient of `halko` can be NaN. A `Function` lets us write the backward pass
    ourselves, and replace 1 / gap with gap / (gap² + soft²): the same for a clear gap, and zero
    for none.
    """

    generate_vmap_rule = True  # With `setup_context`, this lets torch.vmap and torch.func through.

    @staticmethod
    def forward(a: Tensor) -> tuple[Tensor, Tensor]:
        # `eigh` raises on NaN, so we zero it. U = Q W is still NaN, so training skips the batch.
        values, w = torch.linalg.eigh(a.nan_to_num(0.0, 0.0, 0.0))
        return values.flip(-1), w.flip(-1)  # largest first

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad_values: Tensor, grad_w: Tensor) -> Tensor:
        values, w = ctx.saved_tensors
        row, column = values[..., None, :], values[..., :, None]
        gap = row - column  # every λ minus every other: (..., k, k)
        # A gap counts as none if it is tiny beside its two eigenvalues, or beside the sum of all.
        soft = 1e-5 * (row.abs() + column.abs()) + 1e-10 * _nonzero(row.sum(-1, keepdim=True))
        # An entry of Wᵀ grad_w is how much the loss changes as one vector turns toward another.
        turns = gap / (gap**2 + soft**2) * (w.mT @ grad_w)
        grad_a = w @ (turns + grad_values.diag_embed()) @ w.mT
        return (grad_a + grad_a.mT) / 2  # A is symmetric, so its gradient is too.


def _fix_signs(u: Tensor, rule: str) -> Tensor:
    """Change 6. Eq. 8: (-uᵢ, -vᵢ) is as valid as (uᵢ, vᵢ), so a solver returns either. Pick one.

    Left to chance, a network sees the same feature as v in one image and as -v in the next. The
    paper has no rule (§4.4). But `halko` doesn't leave every sign to chance: its QR happens to hold
    u₁'s nearly still, while our Cholesky QR lets that flip too, as the rule "solver" shows.

    PAPER-SILENT: so the paper's method is "first", which fixes u₁'s sign and leaves the others.
    The remaining rules fix every sign, and are not the paper's.
    """
    if rule == "solver":
        return u
    # Each rule is a number that changes sign with u. We keep the u that makes it positive.
    if rule in ("first", "sum"):
        # The sum of u is T (mean row of X)·v / σ, so v will point toward the mean row.
        # For a centred X that is always zero: pass another rule.
        score = u.sum(-2, keepdim=True)
    elif rule == "skew":  # Make the skewness of u's entries positive.
        score = (u**3).sum(-2, keepdim=True)
    else:  # Make the entry of largest magnitude positive.
        score = u.amax(-2, keepdim=True) + u.amin(-2, keepdim=True)
    flip = score < 0  # (..., 1, n)
    if rule == "first":
        flip[..., 1:] = False
    return torch.where(flip, -u, u)


# ---- Shortcuts and checks. Nothing below changes the algorithm. ----


class _Gram(torch.autograd.Function):
    """X Xᵀ / scale, with a backward pass of one large product where autograd's has two."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, scale: Tensor) -> Tensor:
        return (x / scale) @ x.mT

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, scale = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            return ((grad + grad.mT) @ x).div_(scale), None


def _largest_entry(x: Tensor) -> Tensor:
    """`x.abs().max()` for each matrix, without the copy that `abs` makes."""
    return _nonzero(torch.maximum(x.amax((-2, -1), True), -x.amin((-2, -1), True)))


def _nonzero(divisor: Tensor) -> Tensor:
    """Replace zeros with ones, so that 0 / 0 gives 0, with a finite gradient."""
    return torch.where(divisor == 0, 1.0, divisor)


def _check(
    x: Tensor,
    rank: int,
    oversample: int,
    iterations: int,
    sketch: Tensor | None = None,
    signs: str = "solver",
) -> None:
    if x.is_complex() or (sketch is not None and sketch.is_complex()):
        raise ValueError("complex matrices are not supported. Use torch.svd_lowrank.")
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
    print("power iterations      " + "".join(f"{i:8}" for i in range(4)))
    for solver in (halko, rsvd):
        for spare in (0, 8):
            errors = [error(solver(x, 8, oversample=spare, iterations=i)[0]) for i in range(4)]
            print(f"{solver.__name__:5} {spare} spare columns " + "".join(errors))
    print("the exact SVD         " + error(left[..., :8]))

    print("\nOne matrix, two sketches: the cosine between each pair of vectors.\n")
    for rule in ("solver", "first", "sum"):
        first, second = (rsvd(x[0], 8, signs=rule)[0] for _ in range(2))
        print(f"signs={rule:7}" + "".join(f"{c:+7.2f}" for c in (first * second).sum(0)))
    print("\nA cosine of -1 is the same vector with the other sign (eq. 8).")


if __name__ == "__main__":
    _lesson()
