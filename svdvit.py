"""SVD-ViT: a Vision Transformer that summarizes an image by its singular vectors.

A Vision Transformer (ViT) cuts an image into N square patches and turns each into a token, a
vector of C numbers. One learned token, [CLS], joins them. In each of 12 blocks every token
gathers from the others (attention) and then digests what it got (an MLP). "Layer L" means the
tokens after L blocks. At the end a linear head reads the class from [CLS] alone, so training
teaches [CLS] to gather whatever describes the image.

SVD-ViT (Murata and Hotta, arXiv 2602.02765) stops between two blocks and looks at the tokens as
one matrix X, a row per token. Each leading left singular vector of X is a pattern over the image
that accounts for much of X, and the paper's hope is that these patterns pick out the object. "The
module" pools the tokens under each pattern into n [SPC] tokens, which take the place of [CLS].

Read `Config`, then the plain ViT (`_Attention`, `_Block`), then the paper's three modules (`SPC`,
`SSVA`, `IDRSVD`), then `SVDViT`, which joins them. `python svdvit.py` prints each stage's shape.

In shapes, B is the batch, N the patches, T all tokens, C their width, H the heads and D = C / H.
Equation numbers are the paper's, and PAPER-SILENT marks a choice that it leaves open.
"""

import argparse
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rsvd import SIGN_RULES, rsvd

# `cls` is the plain ViT and `cls8` has eight class tokens: the paper's baselines. `mean` is ours.
VARIANTS = ("cls", "cls8", "mean", "spc", "spc+ssva", "spc+idrsvd", "spc+ssva+idrsvd")
CHECKPOINT_VERSION = 1


@dataclass(kw_only=True)
class Config:
    """The model's shape: ViT-B/16 by default. Each comment is also that flag's `--help`."""

    variant: str = "spc"  # which tokens the head reads, and how they are made
    layer: int = 11  # the module goes after this many blocks; cls and cls8 have no module
    num_classes: int = 1000  # outputs of the head; 0 leaves the head out

    image_size: int = 224  # side of the input, in pixels
    patch_size: int = 16  # side of a patch, in pixels
    dim: int = 768  # C, the width of a token
    depth: int = 12  # number of blocks
    heads: int = 12  # attention heads in a block
    mlp_ratio: int = 4  # the MLP's hidden width, as a multiple of dim
    norm_eps: float = 1e-12  # LayerNorm's epsilon; timm's weights expect 1e-6

    rank: int = 8  # n, the number of singular vectors
    ssva_tokens: int = 4  # n', the number of tokens that SSVA mixes them into
    # PAPER-SILENT: with no spare columns or no iterations, the last vectors are partly wrong.
    sketch_size: int = 16  # k, the columns of the sketch
    iterations: int = 2  # power iterations of the randomized SVD
    idrsvd_dim: int = 32  # d, the width of ID-RSVD's linear map
    signs: str = "sum"  # how each singular vector's sign is chosen; the paper uses solver
    # PAPER-SILENT: gradients pass through the SVD, since ID-RSVD can learn in no other way.
    stop_gradient: bool = False  # treat the singular vectors as constants when training

    # Past the paper; docs/results.md measures both.
    squared: bool = False  # pool with the squares of the weights, which have no sign
    normalize: bool = False  # give the module the patch tokens alone, each after LayerNorm

    def __post_init__(self) -> None:
        for name in (
            "image_size",
            "patch_size",
            "dim",
            "depth",
            "heads",
            "mlp_ratio",
            "norm_eps",
            "rank",
            "ssva_tokens",
            "sketch_size",
            "idrsvd_dim",
        ):
            _require(getattr(self, name) > 0, f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("layer", "num_classes", "iterations"):
            _require(getattr(self, name) >= 0, f"{name} can't be negative")
        _require(self.variant in VARIANTS, f"variant {self.variant!r} is not one of {VARIANTS}")
        _require(self.signs in SIGN_RULES, f"signs {self.signs!r} is not one of {SIGN_RULES}")
        _require(
            self.image_size % self.patch_size == 0,
            f"image_size {self.image_size} is not a multiple of patch_size {self.patch_size}",
        )
        _require(self.dim % self.heads == 0, f"dim {self.dim} can't be split in {self.heads} heads")
        _require(
            self.layer <= self.depth or (not self.has_module and self.layer == Config.layer),
            f"layer {self.layer} is past the last block: choose 0 to {self.depth}",
        )
        if "spc" in self.variant:
            _require(
                self.rank <= min(1 + self.patches, self.dim),
                f"rank {self.rank} is too high for {1 + self.patches} tokens of {self.dim}",
            )
            _require(self.rank <= self.sketch_size, f"sketch_size must be at least {self.rank}")
        if "idrsvd" in self.variant:
            _require(not self.stop_gradient, "stop_gradient would keep ID-RSVD from learning")
            _require(self.sketch_size <= self.idrsvd_dim, "idrsvd_dim is less than sketch_size")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def has_module(self) -> bool:
        return self.variant not in ("cls", "cls8")

    @property
    def pooled(self) -> int:
        """How many tokens the head averages."""
        if "spc" in self.variant:
            return self.ssva_tokens if "ssva" in self.variant else self.rank
        return 8 if self.variant == "cls8" else 1


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem + ".")


# ---- The plain ViT. Parameters carry timm's names, so weights move both ways. ----


class _Attention(nn.Module):
    """Linear maps give each token a query (what it seeks), a key (what it has) and a value (what
    it hands over). Each token takes an average of all values, weighted by how well keys match:

        scores = q @ k.mT / √D              # (T, T): every query against every key
        gathered = scores.softmax(-1) @ v   # (T, D)

    H heads do this side by side, each in its own D of the C dimensions.
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self._split(x)
        gathered = F.scaled_dot_product_attention(q, k, v)  # The two lines above: (B, H, T, D)
        return self.proj(gathered.transpose(1, 2).flatten(2))  # (B, T, C)

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)  # 3 × (B, T, H, D)
        return tuple(part.transpose(1, 2) for part in parts)  # 3 × (B, H, T, D)

    def map(self, x: Tensor, n: int) -> Tensor:
        """Where the first n tokens look: the softmax that `forward` keeps to itself."""
        q, k, _ = self._split(x)
        return (q[:, :, :n] @ k.mT / q.shape[-1] ** 0.5).float().softmax(-1)  # (B, H, n, T)

    def first(self, front: Tensor, x: Tensor) -> Tensor:
        """`forward(x)` for the n tokens in `front` alone. Skip this on a first reading.

        With few queries, keys and values need never be formed. q·(Wₖ x) = (Wₖᵀ q)·x moves Wₖ onto
        the queries, and Σ aₜ (Wᵥ xₜ) = Wᵥ Σ aₜ xₜ applies Wᵥ after the averaging. The keys' bias
        adds the same amount to all of a query's scores, which softmax ignores.
        """
        w_q, w_k, w_v = self.qkv.weight.unflatten(0, (3, self.heads, -1))  # each (H, D, C)
        b_q, _, b_v = self.qkv.bias.unflatten(0, (3, self.heads, -1))  # each (H, D)
        q = torch.einsum("bnc,hdc->bnhd", front, w_q) + b_q
        q = torch.einsum("bnhd,hdc->bnhc", q / q.shape[-1] ** 0.5, w_k)
        x = x.to(q.dtype)
        averaged = (q.flatten(1, 2) @ x.mT).softmax(-1) @ x  # (B, n H, C)
        gathered = torch.einsum("bnhc,hdc->bnhd", averaged.view_as(q), w_v) + b_v
        return self.proj(gathered.flatten(2))  # (B, n, C)


class _Block(nn.Module):
    """Attention moves information between tokens; the MLP works on each token alone.

    Both read a normalized copy of the tokens and add their result to the original. So the tokens
    themselves are never normalized, and a few grow to many times the usual length: the artifacts
    that show up as the first singular vector of deep layers (§3.1).
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim, hidden = config.dim, config.dim * config.mlp_ratio
        self.norm1 = nn.LayerNorm(dim, config.norm_eps)
        self.attn = _Attention(dim, config.heads)
        self.norm2 = nn.LayerNorm(dim, config.norm_eps)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(dim, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, dim))
        )

    def forward(self, x: Tensor, keep: int | None = None) -> Tensor:
        """Update all tokens, or compute only the first `keep`."""
        if keep is None:
            x = x + self.attn(self.norm1(x))
        else:
            front = x[:, :keep]
            x = front + self.attn.first(self.norm1(front), self.norm1(x))
        return x + self.mlp(self.norm2(x))


# ---- The paper's three modules. ----


class SPC(nn.Module):
    """Spatial principal components (§3.2): swap [CLS] for one token per singular vector."""

    sketch: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.norm = nn.LayerNorm(config.dim, config.norm_eps)
        self.ssva = SSVA(config) if "ssva" in config.variant else None
        self.idrsvd = IDRSVD(config) if "idrsvd" in config.variant else None
        self.register_buffer("sketch", _fixed_noise(1 + config.patches, config.sketch_size))

    def singular_vectors(self, x: Tensor) -> Tensor:
        """Eq. 1, X ≈ U Σ Vᵀ, of which the paper uses U alone: (B, 1 + N, C) -> (B, 1 + N, n)."""
        c = self.config
        if self.idrsvd is not None:
            sketch = self.idrsvd(x)
        else:
            # PAPER-SILENT: fresh at each pass in training, but fixed in evaluation, so that an
            # image gets the same answer every time, whatever else is in its batch.
            sketch = torch.randn_like(self.sketch) if self.training else self.sketch
        x = x.detach() if c.stop_gradient else x
        u, _, _ = rsvd(x, c.rank, sketch=sketch, iterations=c.iterations, signs=c.signs)
        return u.to(x.dtype)

    def pooling(self, x: Tensor) -> Tensor:
        """How much each token counts in each summary: (B, n, 1 + N). In plain SPC this is Uᵀ."""
        if self.config.variant == "mean":
            # PAPER-SILENT: equal weights, a control that tells "SVD helps" from "pooling helps".
            return torch.full_like(x[:, None, :, 0], 1 / x.shape[1])
        pooling = self.singular_vectors(x).mT
        if self.ssva is not None:
            pooling = self.ssva(x, pooling)
        return pooling**2 if self.config.squared else pooling

    def forward(self, x: Tensor) -> Tensor:
        patches = x[:, 1:]  # (B, N, C)
        with torch.autocast(x.device.type, enabled=False):  # The SVD needs float32; see rsvd.py.
            if self.config.normalize:  # A row of zeros stands in for [CLS].
                x = F.pad(F.layer_norm(patches, x.shape[-1:]), (0, 0, 1, 0))
            # Eq. 2, SPC = LN(Uᵀ X). A row of Uᵀ holds one weight per token, so a row of Uᵀ X is
            # a weighted sum of the tokens: one summary of the image per singular vector.
            # With SSVA this is eq. 6, Z = U′ X. PAPER-SILENT: Z gets the same LayerNorm, since
            # its scale is otherwise arbitrary.
            summaries = self.norm(self.pooling(x) @ x)  # (B, n, C)
        return torch.cat([summaries, patches], dim=1)  # (B, n + N, C)


class SSVA(nn.Module):
    """Spatial singular value aggregator (§3.3). The directions of largest variance need not be
    the useful ones, so the image itself decides how to mix its n vectors into n′."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.query = nn.Linear(config.dim, config.rank)
        # One column per token position, which ties the model to one image size.
        self.w_p = nn.Parameter(0.02 * torch.randn(config.ssva_tokens, 1 + config.patches))

    def forward(self, x: Tensor, u_t: Tensor) -> Tensor:
        query = self.query(x)  # Eq. 3, X′ = Linear(X): (B, 1 + N, n)
        w_s = self.w_p @ query  # Eq. 4, Wₛ = Wₚ X′: (B, n′, n)
        return w_s @ u_t  # Eq. 5, U′ = Wₛ Uᵀ: (B, n′, 1 + N)


class IDRSVD(nn.Module):
    """Input-dependent RSVD (§3.4): learn the sketch, in the hope of steering the SVD.

    Power iterations are designed to forget where they started, so the more accurate the SVD,
    the less this can change. It has most say with few columns and few iterations.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        # PAPER-SILENT: the shapes. φ maps each token from C to d and L is d × k, so Ω has a row
        # per token and sketches Xᵀ. That is eq. 7 as written, and fits any image size.
        d, k = config.idrsvd_dim, config.sketch_size
        self.phi = nn.Linear(config.dim, d)
        self.directions = nn.Parameter(torch.randn(d, k) / d**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.phi(x) @ self.directions  # Eq. 7, Ω = φ(X) L: (B, 1 + N, k)


def _fixed_noise(*shape: int) -> Tensor:
    """The same Gaussian noise on every call, leaving the global random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


# ---- The whole model. ----


class Inspection(NamedTuple):
    """What one layer holds. Along T, the last N entries are the patches, row by row."""

    tokens: Tensor  # (B, T, C), after that many blocks and before a module placed there
    u: Tensor  # (B, T, n), their leading left singular vectors
    s: Tensor  # (B, n), and singular values
    attention: Tensor | None  # (B, T), where [CLS] or [SPC] looked in that block; None at layer 0


class SVDViT(nn.Module):
    """Images (B, 3, S, S), scaled to [-1, 1] -> logits (B, classes)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        # A convolution whose stride is its size applies one linear map to each patch.
        self.patch_embed = nn.Sequential(
            OrderedDict(proj=nn.Conv2d(3, c.dim, c.patch_size, stride=c.patch_size))
        )
        self.cls_token = nn.Parameter(_class_tokens(torch.zeros(1, 1, c.dim), c))
        # Attention is blind to order, so each position adds a learned vector of its own.
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + c.patches, c.dim))
        self.blocks: Any = nn.ModuleList(_Block(c) for _ in range(c.depth))
        self.norm = nn.LayerNorm(c.dim, c.norm_eps)
        self.head = nn.Linear(c.dim, c.num_classes) if c.num_classes else nn.Identity()
        # PAPER-SILENT: the head starts at zero, as in the ViT authors' fine-tuning,
        # so that the first steps push no noise into the pretrained blocks.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.spc = SPC(c) if c.has_module else None

    def forward(self, images: Tensor) -> Tensor:
        """Embed, `blocks[:layer]`, the module, `blocks[layer:]`, average, head. It comes in two
        halves so that training can start from cached tokens."""
        return self.finish(self.embed(images), start=0)

    def embed(self, images: Tensor) -> Tensor:
        """Images -> the tokens of layer 0."""
        size = self.config.image_size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"expected images (B, 3, {size}, {size}), got {tuple(images.shape)}.")
        patches = self.patch_embed(images).flatten(2).mT + self.pos_embed[:, 1:]  # (B, N, C)
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(len(images), -1, -1)
        return torch.cat([cls, patches], dim=1)  # (B, 1 + N, C)

    def finish(self, x: Tensor, start: int) -> Tensor:
        """The tokens after `start` blocks -> logits."""
        c = self.config
        for layer in range(start, c.depth):
            x = self._module_at(layer, x)
            # The head reads only the tokens in front of the patches, so the last block need not
            # update the patches at all, unless the module is still to come.
            last = layer == c.depth - 1 and not (c.has_module and c.layer == c.depth)
            x = self.blocks[layer](x, keep=c.pooled if last else None)
        x = self._module_at(c.depth, x)[:, : c.pooled]  # (B, n, C)
        # PAPER-SILENT: the ViT's final LayerNorm comes before the average, as in timm.
        return self.head(self.norm(x).mean(dim=1))  # (B, classes)

    def _module_at(self, layer: int, x: Tensor) -> Tensor:
        return self.spc(x) if self.spc is not None and layer == self.config.layer else x

    def load_backbone(self, state: dict[str, Tensor]) -> None:
        """Load a plain ViT's weights, in timm's names. The head and the module stay as they are."""
        own = self.state_dict()
        new = {name: own[name] for name in own if name.startswith(("head.", "spc."))}
        state = {**state, "cls_token": _class_tokens(state["cls_token"], self.config), **new}
        for name in sorted(own.keys() | state.keys()):
            found, wanted = (tuple(d[name].shape) if name in d else "absent" for d in (state, own))
            _require(
                found == wanted,
                f"the weights don't fit this model: {name} is {found} "
                f"in them and {wanted} here. Check dim, depth, patch_size and mlp_ratio",
            )
        self.load_state_dict(state)

    def inspect(self, images: Tensor, layer: int) -> Inspection:
        """The tokens, singular vectors and attention after `layer` blocks."""
        _require(0 <= layer <= self.config.depth, f"layer must be 0 to {self.config.depth}")
        return next(islice(self.inspect_all(images), layer, None))

    @torch.no_grad()
    def inspect_all(self, images: Tensor) -> Iterator[Inspection]:
        """`inspect` for layers 0, 1, ..., depth, in one pass. Every variant gets the same plain
        SVD here, so that models can be compared; `spc.pooling` gives what a module pools with."""
        c = self.config
        x, attention = self.embed(images), None
        for layer in range(c.depth + 1):
            rank = min(c.rank, *x.shape[1:])
            u, s, _ = rsvd(x, rank, sketch=_fixed_noise(x.shape[1], 3 * rank), iterations=4)
            yield Inspection(x, u, s, attention)
            if layer < c.depth:
                x, block = self._module_at(layer, x), self.blocks[layer]
                attention = block.attn.map(block.norm1(x), x.shape[1] - c.patches).mean((1, 2))
                x = block(x)


def _class_tokens(token: Tensor, config: Config) -> Tensor:
    # PAPER-SILENT: `cls8` starts from eight copies of the one class token, each nudged a little,
    # since identical copies would get identical gradients and never part.
    if config.variant != "cls8":
        return token
    return token + 0.02 * _fixed_noise(1, 8, token.shape[-1]).to(token)


def load_checkpoint(path: str | Path) -> tuple[SVDViT, dict[str, Any]]:
    """Return the model that train.py saved, ready to evaluate on the CPU, and all else in the file:
    its classes, settings and history (docs/checkpoints.md)."""
    with open(path, "rb") as file:
        try:
            # A checkpoint is a zip file, whose checksums torch.load doesn't look at.
            _require(zipfile.ZipFile(file).testzip() is None, "a checksum is wrong")
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)  # never runs code
        except Exception as error:  # What a broken file raises depends on where it broke.
            raise ValueError(f"{path} is damaged, or is not an SVD-ViT checkpoint.") from error
    _require(
        isinstance(saved, dict) and saved.get("format") == "svdvit",
        f"{path} is not an SVD-ViT checkpoint. Pretrained weights go to train.py --weights",
    )
    _require(
        saved.get("version") == CHECKPOINT_VERSION,
        f"{path} has format version {saved.get('version')}, and this code reads up to "
        f"{CHECKPOINT_VERSION}. Update to a newer SVD-ViT",
    )
    try:
        with torch.device("meta"):  # Shapes only: the numbers come from the file.
            model = SVDViT(Config(**saved["config"]))
        model.load_state_dict(saved["model"], assign=True)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its weights don't match its settings.") from error
    return model.eval(), saved


def _lesson() -> None:
    parser = argparse.ArgumentParser(description="Print the tokens' shape at each stage.")
    parser.add_argument(
        "--variant", default="spc", choices=VARIANTS, help="the model to trace (default: spc)"
    )
    parser.add_argument(
        "--layer",
        default=11,
        type=int,
        choices=range(13),
        help="the module goes after this many blocks (default: 11)",
    )
    model = SVDViT(Config(**vars(parser.parse_args()))).eval()

    stages = {"patch_embed", "spc.idrsvd", "spc.ssva", "spc.norm", "spc", "norm", "head"}
    for name, module in model.named_modules():
        if name in stages or isinstance(module, _Block):
            module.register_forward_hook(
                lambda _, x, y, name=name: print(
                    f"{name:12} {tuple(x[0].shape)!s:17} -> {tuple(y.shape)}"
                )
            )
    with torch.no_grad():
        model(torch.randn(1, 3, 224, 224))
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")


if __name__ == "__main__":
    _lesson()
