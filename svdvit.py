"""SVD-ViT: a Vision Transformer that summarizes an image by its singular vectors.

A Vision Transformer (ViT) cuts an image into N square patches and turns each into a token, a
vector of C numbers. One learned token, [CLS] for "class", joins them. In each of 12 blocks every
token gathers from the others (attention), and is then transformed alone by a small network (MLP).
"Layer 5" means the tokens after 5 blocks. At the end a linear classifier, "the head", reads the
class from [CLS] alone, so training teaches [CLS] to gather whatever describes the image.

SVD-ViT (Murata and Hotta, arXiv 2602.02765) stops between two blocks and looks at the tokens as
one matrix X, a row per token. A left singular vector of X has one number per token, so it can be
drawn over the image. The leading ones are the patterns that account for most of X, and the paper's
hope is that they pick out the object. SPC, "spatial principal components", takes a weighted sum of
the tokens for each of n patterns. These [SPC] tokens replace [CLS]. Such a step is called pooling.

  1. The ViT's block.
  2. The whole model.
  3. The paper's pooling, SPC, with its two additions: SSVA mixes patterns; ID-RSVD steers the SVD.
  4. Wide readouts, not in the paper: they give the head features of the last patch tokens too.
  5. The variant `foreground`, which isn't in the paper either: an SVD picks the patches to keep.
  6. The model's input.

What follows those can be skipped. `python svdvit.py` prints the tokens' shape at each stage.

In shapes, N counts the patches and T all tokens. C is their width. H counts the attention heads
(which have nothing to do with the classifier), and D = C / H. Equation numbers are the paper's,
and PAPER-SILENT marks a choice that it leaves open.
"""

import argparse
import io
import os
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageCms, ImageOps
from torch import Tensor, nn

from rsvd import SIGN_RULES, rsvd

# ---- 1. The ViT's block. Its names are those of the library timm, so weights move both ways. ----


class Attention(nn.Module):
    """Linear maps give each token a query (what it seeks), a key (what it has) and a value (what
    it hands over). Each token takes an average of all values, weighted by how well their keys match
    its query. H heads do this side by side, each in its own D of the C dimensions.
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)  # the three maps, as one matrix
        self.proj = nn.Linear(dim, dim)  # mixes the heads' results

    def split(self, x: Tensor) -> Tensor:
        """Tokens -> each head's queries, keys and values."""
        batch, tokens, _ = x.shape
        qkv = self.qkv(x)  # (batch, T, 3 C)
        qkv = qkv.view(batch, tokens, 3, self.heads, -1)  # (batch, T, 3, H, D)
        return qkv.permute(2, 0, 3, 1, 4)  # (3, batch, H, T, D)

    def forward(self, x: Tensor, keep: int | None = None) -> Tensor:
        """With `keep`, only the first `keep` tokens are updated. They still attend to all."""
        queries, keys, values = self.split(x)
        if keep is not None:
            # On Apple GPUs, attention misreads non-contiguous tensors here (PyTorch issue 181133).
            queries = queries[:, :, :keep].contiguous()
            keys, values = keys.contiguous(), values.contiguous()
        if queries.is_cpu and queries.dtype == torch.bfloat16 and x.shape[1] <= 2048:
            gathered = self.weights(queries, keys) @ values  # (batch, H, T, D)
        else:  # Elsewhere, PyTorch's kernel for that line is as fast, and needs less memory.
            gathered = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(gathered.transpose(1, 2).flatten(2))  # (batch, T or keep, C)

    def weights(self, queries: Tensor, keys: Tensor) -> Tensor:
        """How much each token takes from each other: softmax(Q Kᵀ / √D), whose rows sum to 1."""
        # What all keys share adds one number to a whole row of scores, which softmax ignores.
        # But it would use up the three digits that a 16-bit score has, so we subtract it first.
        keys = keys - keys.detach().mean(dim=2, keepdim=True)
        # A sum of D products grows as √D. Undivided, it would give one token all of the weight.
        scores = queries / keys.shape[-1] ** 0.5 @ keys.mT  # every query against every key
        return scores.softmax(dim=-1)  # (batch, H, T, T)

    def map(self, x: Tensor, n: int) -> Tensor:
        """The first n tokens' attention weights, for drawing. `forward` never returns them."""
        queries, keys, _ = self.split(x)
        return self.weights(queries[:, :, :n], keys).float()  # (batch, H, n, T)


class Block(nn.Module):
    """Attention moves information between tokens; the MLP works on each token alone.

    The MLP (multilayer perceptron) is two linear layers with a nonlinearity between them. GELU lets
    positive numbers through and turns negative ones to nearly zero, so each hidden unit responds
    only to its own pattern. Without it, the two layers would amount to a single linear map.

    Both parts read a normalized copy of the tokens (LayerNorm gives each a mean of 0 and a variance
    of 1, then a learned gain and bias) and add their result to the original. That sum, a residual
    connection, gives gradients a direct path through a deep model. It also means that the tokens
    themselves are never normalized, and in some pretrained ViTs a few grow to many times the usual
    length. These "artifacts" dominate the first singular vector in deep layers (§3.1).
    """

    def __init__(self, dim: int, heads: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps)
        self.attn = Attention(dim, heads)
        self.norm2 = nn.LayerNorm(dim, eps)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(dim, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, dim))
        )

    def forward(self, x: Tensor, keep: int | None = None) -> Tensor:
        if keep is None:
            x = x + self.attn(self.norm1(x))
        else:  # For the last block: the same, for the first `keep` tokens alone.
            x = x[:, :keep] + self.attn(self.norm1(x), keep=keep)
        return x + self.mlp(self.norm2(x))


# ---- 2. The whole model. ----


@dataclass(frozen=True, kw_only=True)
class Config:
    """The model's shape, by default "ViT-Base/16". Each comment is also that flag's `--help`."""

    # -- The ViT's size --
    image_size: int = 224  # side of the input, in pixels
    patch_size: int = 16  # side of a patch, in pixels
    dim: int = 768  # C, the width of a token
    depth: int = 12  # number of blocks
    heads: int = 12  # attention heads in a block
    mlp_ratio: int = 4  # the MLP's hidden width, as a multiple of dim
    norm_eps: float = 1e-12  # what LayerNorm adds to the variance before dividing by it
    num_classes: int = 1000  # outputs of the head; 0 leaves the head out

    # -- The method, which parts 3 to 5 of svdvit.py explain --
    variant: str = "spc"  # which tokens the head reads, and how they are made
    layer: int = 11  # the variant pools or drops tokens after this many blocks, if it does either
    rank: int = 8  # n, the number of singular vectors
    # PAPER-SILENT: k = n + 8, and 2 iterations. With k = n and none, the last vectors are poor.
    sketch_size: int = 0  # k, the random vectors that the randomized SVD starts from; 0 is rank + 8
    iterations: int = 2  # power iterations of the randomized SVD
    signs: str = "first"  # how the singular vectors' signs are chosen
    # PAPER-SILENT: gradients pass through the SVD, since ID-RSVD can learn in no other way.
    stop_gradient: bool = False  # in training, let no gradient pass through the SVD or whitening
    squared: bool = False  # pool with the squares of the weights, which have no sign
    normalize: bool = False  # pool the patch tokens alone, each after LayerNorm
    ssva_tokens: int = 4  # n', the number of mixtures that SSVA makes of the singular vectors
    idrsvd_dim: int = 0  # d, the width of ID-RSVD's linear map; 0 is 32, or k if that is more
    subspace_rank: int = 32  # the most singular vectors that the subspace variant keeps
    subspace_power: float = 0.0  # p: subspace weights each vector by its singular value ** p
    patch_weight: float = 1.0  # length of a readout's patch features, beside a [CLS] of length 2
    whitened_share: float = 1.0  # share of the patches that whitened reads, most object-like first
    patch_share: float = 0.25  # the share of the patches that foreground and central keep

    def __post_init__(self) -> None:
        vars(self).update(sketch_sizes(vars(self)))  # A frozen dataclass allows no assignment.
        _check_config(self)

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


class SVDViT(nn.Module):
    """Images (batch, 3, size, size), as `preprocess` makes them -> logits (batch, classes)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.crop = 0.875  # for `preprocess`; a checkpoint brings its own
        # A convolution whose stride is its size applies one linear map to each patch.
        self.patch_embed = nn.Sequential(
            OrderedDict(proj=nn.Conv2d(3, c.dim, c.patch_size, stride=c.patch_size))
        )
        token = torch.zeros(1, 1, c.dim)
        self.cls_token = nn.Parameter(_eight_of(token) if c.variant == "cls8" else token)
        # Attention is blind to order, so each position adds a learned vector of its own.
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + c.patches, c.dim))
        self.blocks: Any = nn.ModuleList(
            Block(c.dim, c.heads, c.mlp_ratio * c.dim, c.norm_eps) for _ in range(c.depth)
        )
        self.norm = nn.LayerNorm(c.dim, c.norm_eps)
        self.readout = READOUTS[c.variant](c) if c.variant in READOUTS else None  # part 4
        width = self.readout.width if self.readout else c.dim
        self.head = Head(width, c.num_classes) if c.num_classes else nn.Identity()
        # PAPER-SILENT: the head starts at zero, as in the ViT authors' fine-tuning,
        # so that the first steps push no noise into the pretrained blocks.
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.spc = POOLINGS[c.variant](c) if c.variant in POOLINGS else None  # part 3
        self.selection = SELECTIONS[c.variant](c) if c.variant in SELECTIONS else None  # part 5

    def forward(self, images: Tensor) -> Tensor:
        x = self.embed(images)  # [CLS] and the patches: (batch, 1 + N, C)
        features = self.encode(x)  # (batch, C), or wider with a readout
        return self.head(features)  # (batch, classes)

    def embed(self, images: Tensor) -> Tensor:
        """Images -> the tokens of layer 0."""
        size = self.config.image_size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"expected (batch, 3, {size}, {size}), got {tuple(images.shape)}.")
        grid = self.patch_embed(images)  # (batch, C, √N, √N)
        patches = grid.flatten(2).mT + self.pos_embed[:, 1:]  # (batch, N, C)
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(images.shape[0], -1, -1)
        return torch.cat([cls, patches], dim=1)

    def encode(self, x: Tensor, start: int = 0) -> Tensor:
        """The tokens after `start` blocks -> the one vector that the head reads.

        For the paper's model, `forward` comes to these five steps:

            x = blocks[:11](x)      [CLS] and the patches         (batch, 1 + N, C)
            x = spc(x)              n summaries replace [CLS]     (batch, n + N, C)
            x = blocks[11](x)       only the summaries are kept   (batch, n, C)
            x = norm(x).mean(1)     their mean                    (batch, C)
            logits = head(x)                                      (batch, classes)

        Step 13 of docs/tutorial.md has that model on one page. The rest serves other variants.
        """
        depth = self.config.depth
        # If nothing will read the last patch tokens, the last block need not update them.
        reads_patches = self.readout or (self.spc and self.config.layer == depth)
        for layer in range(start, depth):
            x = self.pool_or_drop(x, layer)
            if layer == depth - 1 and not reads_patches:  # The paper's models end here.
                x = self.blocks[layer](x, keep=self.summary_count(x))  # (batch, 1 or n, C)
                # The paper averages the [SPC] tokens. PAPER-SILENT: LayerNorm comes first.
                return self.norm(x).mean(dim=1)
            x = self.blocks[layer](x)

        x = self.norm(self.pool_or_drop(x, depth))  # A pooling may also follow the last block.
        return self.readout(x) if self.readout else x[:, : self.summary_count(x)].mean(dim=1)

    def pool_or_drop(self, x: Tensor, layer: int) -> Tensor:
        """The variant's own step, at its `layer`. Without this, the model is a plain ViT."""
        step = self.spc or self.selection
        if not step or layer != self.config.layer:
            return x
        result = step(x)
        if self.spc and (result.shape[::2] != x.shape[::2] or result.shape[1] < x.shape[1]):
            raise InputError(
                f"a pooling must return one or more summaries followed by all {x.shape[1] - 1} "
                f"patches, as (batch, n + N, C), but this one gave {tuple(result.shape)}."
            )
        return result

    def summary_count(self, x: Tensor) -> int:
        """How many tokens stand before the patches: the [CLS] or [SPC] tokens."""
        return 1 if self.selection else x.shape[1] - self.config.patches

    # That is the whole model: go on to part 3. The methods below serve training and inspection.

    def preprocess(self, image: Image.Image) -> Tensor:
        """A photo -> (3, size, size), prepared just as this model's test photos were."""
        return preprocess(image, self.config.image_size, self.crop)

    def features(self, images: Tensor) -> Tensor:
        """What the head reads: one vector for each image."""
        return self.encode(self.embed(images))

    def tokens_after(self, images: Tensor, blocks: int) -> Tensor:
        """The first part of `forward`, which stops after this many blocks."""
        x = self.embed(images)
        for layer in range(blocks):
            x = self.blocks[layer](self.pool_or_drop(x, layer))
        return x

    def finish(self, x: Tensor, start: int) -> Tensor:
        """The rest of `forward`, from the tokens after `start` blocks."""
        return self.head(self.encode(x, start))

    def inspect(self, images: Tensor, layer: int) -> "Inspection":
        """The tokens, singular vectors and attention after `layer` blocks."""
        _require(0 <= layer <= self.config.depth, f"layer must be 0 to {self.config.depth}")
        return next(islice(self.inspect_all(images), layer, None))

    @torch.no_grad()
    def inspect_all(self, images: Tensor) -> Iterator["Inspection"]:
        """`inspect` for layers 0, 1, ..., depth, in one pass. Every variant gets the same plain
        SVD here, so that models can be compared."""
        c = self.config
        x, attention = self.embed(images), None
        for layer in range(c.depth + 1):
            rank = min(c.rank, *x.shape[1:])
            u, s, _ = rsvd(x, rank, sketch=_fixed_noise(x.shape[1], 3 * rank), iterations=4)
            yield Inspection(x, u, s, attention)
            if layer < c.depth:
                x, block = self.pool_or_drop(x, layer), self.blocks[layer]
                attention = block.attn.map(block.norm1(x), self.summary_count(x)).mean((1, 2))
                x = block(x)

    def load_backbone(self, state: dict[str, Tensor]) -> None:
        """Load a plain ViT's weights, in timm's names. The head and the pooling don't change."""
        own = self.state_dict()
        new = {name: own[name] for name in own if name.startswith(("head.", "spc.", "readout."))}
        token = state["cls_token"]  # A run of `cls8` has eight.
        token = _eight_of(token) if self.config.variant == "cls8" else token.mean(1, keepdim=True)
        state = {**state, "cls_token": token, **new}
        for name in sorted(own.keys() | state.keys()):
            found, wanted = (tuple(s[name].shape) if name in s else "absent" for s in (state, own))
            _require(found == wanted, f"the weights don't fit: {name} is {found}, not {wanted}")
        self.load_state_dict(state)


class Head(nn.Linear):
    """A linear layer that always computes in float32. A 16-bit float holds only about three digits,
    so in mixed precision close classes would tie."""

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.to(self.weight.dtype))


# ---- 3. The paper's pooling. ----


class SPC(nn.Module):
    """Spatial principal components (§3.2): swap [CLS] for one token per singular vector.

    Give it a `Config`. Or, to put it in another transformer, give the number of tokens, their
    width, and any of Config's other options: `SPC(tokens=197, dim=384, rank=4)`.
    """

    options = {"rank", "sketch_size", "iterations", "signs", "stop_gradient"}
    options |= {"squared", "normalize"}
    sketch: Tensor

    def __init__(
        self, config: Config | None = None, *, tokens: int | None = None, **options: Any
    ) -> None:
        super().__init__()
        config = config or Config(heads=1)  # One head fits any width.
        if options.get("rank", config.rank) != config.rank:  # The sketch follows the rank.
            options = {"sketch_size": 0, "idrsvd_dim": 0} | options
        self.config = c = replace(config, **options)
        _require(c.variant != "mean", "the variant mean has a class of its own, Mean")
        tokens = tokens or 1 + c.patches
        check_rank(c, tokens)
        self.norm = nn.LayerNorm(c.dim, c.norm_eps)
        self.ssva = SSVA(c, tokens) if "ssva" in c.variant else None
        self.idrsvd = IDRSVD(c) if "idrsvd" in c.variant else None
        # A buffer is saved with the model, like a parameter, but doesn't learn.
        self.register_buffer("sketch", _fixed_noise(tokens, c.sketch_size))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.sketch) and (self.ssva or not self.idrsvd):
            raise InputError(
                f"this SPC takes {len(self.sketch)} tokens. Give it tokens={x.shape[1]}."
            )
        patches = x[:, 1:]  # (batch, N, C)
        with torch.autocast(x.device.type, enabled=False):  # See change 2 in rsvd.py.
            x = x.to(self.norm.weight.dtype)  # Another transformer may hand it over in 16 bits.
            x = _normalized(x) if self.config.normalize else x  # Not in the paper.
            # Eq. 2, SPC = LN(Uᵀ X). A row of Uᵀ holds one weight per token, so a row of Uᵀ X is
            # a weighted sum of the tokens: one summary of the image per singular vector.
            summaries = self.norm(self.pooling(x) @ x)  # (batch, n, C)
        # PAPER-SILENT: the summaries get no position, since each comes from the whole image.
        return torch.cat([summaries.to(patches), patches], dim=1)  # (batch, n + N, C)

    def pooling(self, x: Tensor) -> Tensor:
        """How much each token counts in each summary: (batch, n, 1 + N). Eq. 2 has Uᵀ here."""
        weights = self.singular_vectors(x).mT
        if self.ssva is not None:
            weights = self.ssva(x, weights)
        if self.config.squared:  # Not in the paper: u and -u then give the same weights.
            weights = weights**2
        return weights

    def singular_vectors(self, x: Tensor) -> Tensor:
        """Eq. 1, X ≈ U Σ Vᵀ, of which the paper uses U alone: (batch, 1 + N, n)."""
        c = self.config
        # PAPER-SILENT: a random sketch is fresh at each pass in training, but fixed in evaluation,
        # so that an image gets the same answer every time, whatever else is in its batch.
        if self.idrsvd is not None:
            sketch = self.idrsvd(x)
        elif self.training:
            sketch = torch.randn_like(self.sketch)
        else:
            sketch = self.sketch
        x = x.detach() if c.stop_gradient and self.training else x
        u, _, _ = rsvd(x, c.rank, sketch=sketch, iterations=c.iterations, signs=c.signs)
        return u.to(x.dtype)


class Mean(nn.Module):
    """A control: one token, the mean of all. If it does as well as SPC, the SVD adds nothing."""

    options = {"normalize"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.norm = config, nn.LayerNorm(config.dim, config.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        tokens = _normalized(x) if self.config.normalize else x
        summary = self.norm(tokens.to(self.norm.weight.dtype).mean(dim=1, keepdim=True))
        return torch.cat([summary.to(x), x[:, 1:]], dim=1)  # (batch, 1 + N, C)


class SSVA(nn.Module):
    """Spatial singular value aggregator (§3.3). The strongest patterns need not be the useful
    ones, so the image itself decides how to mix its n vectors into n′. (A ′ is not a transpose.)

    SPC then pools with the mixtures, which is eq. 6. PAPER-SILENT: the sums get LayerNorm as in
    eq. 2, since their scale is otherwise arbitrary.
    """

    options = {"ssva_tokens"}

    def __init__(self, config: Config, tokens: int | None = None) -> None:
        super().__init__()
        self.query = nn.Linear(config.dim, config.rank)
        # One column per token position, which ties the model to one image size.
        columns = tokens or 1 + config.patches
        self.w_p = nn.Parameter(0.02 * torch.randn(config.ssva_tokens, columns))

    def forward(self, x: Tensor, u_t: Tensor) -> Tensor:
        # Each token gives each singular vector a score: its vote.
        votes = self.query(x)  # Eq. 3, X′ = Linear(X): (batch, 1 + N, n)
        w_s = self.w_p @ votes  # Eq. 4, Wₛ = Wₚ X′, the votes summed: (batch, n′, n)
        return w_s @ u_t  # Eq. 5, U′ = Wₛ Uᵀ, the mixtures: (batch, n′, 1 + N)


class IDRSVD(nn.Module):
    """Input-dependent RSVD (§3.4): learn the sketch, in the hope of steering the SVD.

    Power iterations are designed to forget where they started, so the more accurate the SVD,
    the less this can change. It has most say with few columns and few iterations.
    """

    options = {"idrsvd_dim"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        # PAPER-SILENT: the shapes. φ maps each token from C to d and L is d × k, so Ω has a row
        # per token (change 1 in rsvd.py). That is eq. 7 as written, and fits any image size.
        d, k = config.idrsvd_dim, config.sketch_size
        self.phi = nn.Linear(config.dim, d)
        self.directions = nn.Parameter(torch.randn(d, k) / d**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.phi(x) @ self.directions  # Eq. 7, Ω = φ(X) L: (batch, 1 + N, k)


# ---- 4. Past the paper: wide readouts. ----
#
# Uᵀ X = Σ Vᵀ, and LayerNorm removes the σᵢ, so SPC's tokens are really the right singular vectors
# vᵢ. An SVD may return vᵢ or -vᵢ, which a linear head scores oppositely, and no rule picks the same
# sign in all photos. But vᵢ vᵢᵀ is the same for both. So from the last block's patch tokens X,
# three of our readouts give the head
#
#     V f(Σ) Vᵀ = f(σ₁) v₁ v₁ᵀ + f(σ₂) v₂ v₂ᵀ + ...
#
# and differ only in the weight f(σ). A nearly constant f works best: a small detail, such as a
# headlamp, then counts as much as the whole sky. Only `Subspace` needs an SVD to compute the sum.
#
# This is called second-order pooling. On convolutional networks, Wei et al. pooled a subspace
# ("Grassmann Pooling", ECCV 2018), and Li et al. a power of the covariance ("Is Second-order
# Information Helpful for Large-scale Visual Recognition?", ICCV 2017).


def beside_cls(cls: Tensor, wide: Tensor, config: Config) -> Tensor:
    """What the head reads. Each part gets a fixed length, so that one learning rate suits both."""
    return torch.cat([2 * F.normalize(cls), config.patch_weight * F.normalize(wide)], dim=1)


class SecondOrder(nn.Module):
    """The base of the next three classes. Their `describe` maps X (batch, N, C) to V f(Σ) Vᵀ P.

    A C × C matrix would need a huge head, so we multiply it by P, a fixed, random C × 64 matrix
    with orthonormal columns.
    """

    projection: Tensor
    describe: Callable[..., Tensor]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("projection", torch.linalg.qr(_fixed_noise(config.dim, 64)).Q)
        self.width = config.dim + self.projection.numel()

    def forward(self, x: Tensor) -> Tensor:
        cls, patches = x[:, 0], x[:, 1:]
        with torch.autocast(x.device.type, enabled=False):
            described = self.describe(patches).flatten(1)  # (batch, 64 C)
        return beside_cls(cls, described, self.config)


class Covariance(SecondOrder):
    """f(σ) = σ², which is Xᵀ X. The strongest few directions drown out the others."""

    options = {"patch_weight"}

    def describe(self, x: Tensor) -> Tensor:
        return x.mT @ (x @ self.projection)  # The bracket keeps us from forming C × C.


class Subspace(SecondOrder):
    """f(σ) = (σ / σ₁)ᵖ for the leading vectors, and 0 for the rest. By default p = 0, so each
    leading direction counts once, and V Vᵀ is the projection onto the subspace that they span."""

    options = {"patch_weight", "subspace_rank", "subspace_power", "iterations", "stop_gradient"}
    sketch: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.rank = min(config.subspace_rank, config.patches, config.dim)
        self.register_buffer("sketch", _fixed_noise(config.patches, self.rank + 8))

    def describe(self, x: Tensor) -> Tensor:
        c = self.config
        x = x.detach() if c.stop_gradient and self.training else x
        _, s, v = rsvd(x, self.rank, sketch=self.sketch, iterations=c.iterations)
        s, v = s.clamp_min(1e-6), v.to(x.dtype)  # A blank image would give 0 / 0.
        weights = (s / s.amax(1, keepdim=True)) ** c.subspace_power  # (batch, n)
        return (v * weights[:, None].to(v)) @ (v.mT @ self.projection)


class Whitened(SecondOrder):
    """f(σ) = σ² / (σ² + λ): near 1 for every strong direction, and fading for the weak ones.

    Put X = U Σ Vᵀ into Xᵀ (X Xᵀ + λI)⁻¹ X, and U cancels to leave V f(Σ) Vᵀ. So it takes only a
    linear solve. λ is the mean of X Xᵀ's diagonal: the mean squared length of a token.
    """

    options = {"patch_weight", "whitened_share", "stop_gradient"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.selection = Selection(replace(config, patch_share=config.whitened_share))

    def describe(self, x: Tensor) -> Tensor:
        x = x.detach() if self.config.stop_gradient and self.training else x
        if self.config.whitened_share < 1:  # Keep the most object-like patches (see part 5).
            x = x.take_along_dim(self.selection.kept(x)[..., None], dim=1)
        x = x.cpu() if x.device.type == "mps" else x  # Apple's GPU may lack this solver.
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # It takes no 16-bit numbers.
        gram = x @ x.mT  # (batch, N, N)
        lam = gram.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-12)[:, None, None]
        # Cholesky's method is the quick way to solve with a symmetric, positive definite matrix.
        factor, _ = torch.linalg.cholesky_ex(gram + lam * torch.eye(x.shape[1], device=x.device))
        solved = torch.cholesky_solve(x @ self.projection.to(x), factor)  # (batch, N, 64)
        return (x.mT @ solved).to(self.projection)


class Attentive(nn.Module):
    """Attention pooling, our strongest control. SPC takes its weights from the SVD, and this learns
    them. Each of 16 queries learns what to look for, and sums the patches that match."""

    options = {"patch_weight"}

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(16, config.dim))
        self.config, self.width = config, 17 * config.dim

    def forward(self, x: Tensor) -> Tensor:
        cls, patches = x[:, 0], x[:, 1:]
        weights = (self.queries @ patches.mT / x.shape[-1] ** 0.5).softmax(-1)  # (batch, 16, N)
        sums = weights @ patches  # eq. 2, with these weights for Uᵀ: (batch, 16, C)
        return beside_cls(cls, sums.flatten(1), self.config)


# ---- 5. Past the paper: dropping the background. ----
#
# By the last layer, attention has mixed the background into every token, so a weighted sum of the
# tokens can leave out only part of it. But if the background's patches are dropped earlier, later
# blocks never see them. Others have hidden the background from a ViT too: see docs/foreground.md.


def center_prior(patches: int, device: torch.device | None = None) -> Tensor:
    """A number for each patch, from 1 in the middle of the image to about 0 at its corners."""
    axis = torch.linspace(-1, 1, round(patches**0.5), device=device)
    return torch.exp(-2 * (axis[:, None] ** 2 + axis**2)).flatten()  # (N,)


def foreground_score(
    patches: Tensor, rank: int = 8, rounds: int = 3, sketch: Tensor | None = None
) -> Tensor:
    """Patch tokens (batch, N, C) -> how much each belongs to the object, from 0 to 1: (batch, N).

    The object lies in the span of the leading singular vectors, but which vector holds it changes
    from photo to photo. So we start from a guess, that the object is in the middle, and score each
    patch by its similarity to the guessed ones. The best-scoring patches are the next guess. The
    similarity is X Xᵀ at low rank, U Σ² Uᵀ, in which the vectors' signs cancel.
    """
    sketch = _fixed_noise(patches.shape[1], rank + 12) if sketch is None else sketch
    with torch.autocast(patches.device.type, enabled=False):
        x = F.normalize(patches.float(), dim=-1)  # A long artifact now counts like any other token.
        x = x - x.mean(dim=1, keepdim=True)  # What all patches share can't tell them apart.
        u, s, _ = rsvd(x, min(rank, *x.shape[1:]), sketch=sketch)
        guess = center_prior(x.shape[1], x.device).expand(x.shape[0], -1)  # (batch, N)
        for _ in range(1 + rounds):
            score = ((guess[:, None] @ u) * s[:, None] ** 2 @ u.mT)[:, 0]  # U Σ² Uᵀ guess
            score = score - score.amin(dim=1, keepdim=True)
            score = score / score.amax(dim=1, keepdim=True).clamp_min(1e-12)
            guess = (score > 2 / 3).float()  # We chose this on photos with known object masks.
    return score


class Selection(nn.Module):
    """Keep [CLS] and the best `patch_share` of the patches. Nothing here learns. `foreground`
    ranks the patches by the SVD, and its control, `central`, by their nearness to the middle."""

    options = {"patch_share"}
    sketch: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        # As a buffer, the sketch moves to the GPU with the model, and not again in every pass.
        self.register_buffer("sketch", _fixed_noise(config.patches, 20), persistent=False)

    def kept(self, patches: Tensor) -> Tensor:
        """Patch tokens (batch, N, C) -> the numbers of the best ones: (batch, patch_share × N)."""
        c = self.config
        if c.variant == "central":
            score = center_prior(c.patches, patches.device).expand(patches.shape[0], -1)
        else:
            score = foreground_score(patches.detach(), sketch=self.sketch)
        count = max(1, round(c.patch_share * c.patches))
        return score.argsort(dim=1, descending=True, stable=True)[:, :count]

    def forward(self, x: Tensor) -> Tensor:
        # Each token got its position in `embed`, so their order no longer matters.
        patches = x[:, 1:].take_along_dim(self.kept(x[:, 1:])[..., None], dim=1)
        return torch.cat([x[:, :1], patches], dim=1)  # (batch, 1 + patch_share × N, C)


# To add a variant, write an `nn.Module` that takes a `Config`, and name it in one of these.
# A pooling goes after `layer` blocks, and turns [CLS] and the patches into any number of tokens
# followed by the patches. A readout turns the last tokens into `width` numbers for the head.
# A class may list the fields of `Config` that it reads as its `options`, so that a grid of runs
# doesn't repeat it for each value of another variant's option.
POOLINGS: dict[str, Callable[[Config], Any]] = {
    "mean": Mean,
    "spc": SPC,
    "spc+ssva": SPC,
    "spc+idrsvd": SPC,
    "spc+ssva+idrsvd": SPC,
}
READOUTS: dict[str, Callable[[Config], Any]] = {
    "subspace": Subspace,
    "covariance": Covariance,
    "whitened": Whitened,
    "attentive": Attentive,
}
SELECTIONS: dict[str, Callable[[Config], Any]] = {"foreground": Selection, "central": Selection}
# `cls` is the plain ViT and `cls8` has eight class tokens: the paper's baselines.
VARIANTS = ("cls", "cls8", *POOLINGS, *READOUTS, *SELECTIONS)


# ---- 6. The model's input. ----


def preprocess(image: Image.Image, size: int = 224, crop: float = 0.875) -> Tensor:
    """A photo -> (3, size, size). A model answers well only to photos prepared as in its training,
    so a trained one knows its own `size` and `crop`: call `model.preprocess(photo)`.

    PAPER-SILENT: the common recipe, the central 224 pixels of a photo resized to 256.
    """
    _require(
        isinstance(image, Image.Image),
        "preprocess takes a Pillow image. Make one with PIL.Image.open(path), "
        "PIL.Image.fromarray(array) or torchvision.transforms.functional.to_pil_image(tensor)",
    )
    return to_tensor(center_crop(as_seen(image), size, crop))


def center_crop(image: Image.Image, size: int, crop: float) -> Image.Image:
    """The central square, `crop` times the shorter side, resized to `size`. A `crop` of 0 means
    no crop: the whole photo is squeezed into the square, so nothing at its ends is lost."""
    if crop == 0:
        return image.resize((size, size), Image.Resampling.BILINEAR)
    side = max(1, round(crop * min(image.size)))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = (left, top, left + side, top + side)
    return image.resize((size, size), Image.Resampling.BILINEAR, square)


def to_tensor(image: Image.Image) -> Tensor:
    """A picture -> (3, height, width)."""
    return scale_pixels(torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1))


def scale_pixels(pixels: Tensor) -> Tensor:
    """Bytes from 0 to 255 -> floats in [-1, 1], the range that the pretrained weights expect."""
    return pixels.float().div_(127.5).sub_(1)


# ---- Helpers, loading and checks. ----


class InputError(ValueError):
    """A fault in a setting or a file. The commands print it as one line, with no traceback."""


def sketch_sizes(options: dict[str, Any]) -> dict[str, int]:
    """The two sizes that follow from the rank, wherever `options` has left them at 0."""
    k = options["sketch_size"] or options["rank"] + 8
    return {"sketch_size": k, "idrsvd_dim": options["idrsvd_dim"] or max(32, k)}


def _normalized(x: Tensor) -> Tensor:
    """The patch tokens alone, each after LayerNorm. A row of zeros stands in for [CLS]."""
    return F.pad(F.layer_norm(x[:, 1:], x.shape[-1:]), (0, 0, 1, 0))


def _fixed_noise(*shape: int) -> Tensor:
    """The same Gaussian noise on every call, leaving the global random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _eight_of(token: Tensor) -> Tensor:
    """PAPER-SILENT: `cls8` starts from eight copies of the one class token, in its one position.
    Each is nudged a little, since identical copies would get identical gradients and never part."""
    if token.shape[1] == 8:
        return token
    return token + 0.02 * _fixed_noise(1, 8, token.shape[-1]).to(token)


def as_seen(image: Image.Image) -> Image.Image:
    """The upright, 8-bit sRGB picture that a viewer shows, whatever the file holds."""
    image = image.copy()
    # Phones store pixels sideways, with an EXIF tag that says how to turn them.
    with suppress(Exception):  # Pillow raises on an odd tag, but only after it has turned them.
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # These modes have more than 8 bits a pixel.
        # We take 65,535 for white. If the sensor used only a small part of that range, few shades
        # of grey would be left, and so we refuse the image.
        deep = np.asarray(image)
        grey = (deep / 257).round()
        flattened = len(np.unique(grey)) < min(66, len(np.unique(deep)))
        _require(
            image.mode != "F" and not flattened and 0 <= deep.min() <= deep.max() <= 65_535,
            f"its pixels run from {deep.min()} to {deep.max()}, and nothing says which values are "
            "black and white. Convert your photos to 8 bits, all by the same rule",
        )
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:  # What is transparent shows the white page behind it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile:  # An ICC profile says which colours the numbers mean. We ignore a broken one.
        with suppress(ImageCms.PyCMSError):
            image = _to_srgb(profile, image.mode).apply(image)
    image.info = {}  # Without the EXIF tag and the profile, a second call changes nothing.
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)  # Building one takes longer than decoding a photo, and photos share them.
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")


class Inspection(NamedTuple):
    """What one layer holds. Along T, the last N entries are the patches, row by row."""

    tokens: Tensor  # (batch, T, C), after that many blocks and before any pooling there
    u: Tensor  # (batch, T, n), their leading left singular vectors
    s: Tensor  # (batch, n), and singular values
    attention: Tensor | None  # (batch, T), where [CLS] or [SPC] looked in that block, if any


CHECKPOINT_VERSION = 5


class Checkpoint(TypedDict, total=False):
    """What train.py saves: a plain dictionary. docs/checkpoints.md explains each key."""

    format: str
    version: int
    config: dict[str, Any]  # the fields of `Config`
    model: dict[str, Tensor]  # the weights
    classes: list[str]
    temperature: float
    precision: str
    settings: dict[str, Any]
    chosen: list[str]
    origin: dict[str, Any]
    history: list[dict[str, Any]]  # the loss and the scores of each epoch
    optimizer: dict[str, Any]
    held_out: dict[str, list[str]]  # This key and the rest describe the run's photos.
    hashes: dict[str, str]
    fingerprint: str
    learned: list[str]
    signatures: dict[str, Any]


def load_checkpoint(path: str | Path) -> tuple[SVDViT, Checkpoint]:
    """Return the model that train.py saved, ready to evaluate on the CPU, and the checkpoint
    itself. `path` may be the run's folder."""
    path = Path(os.path.expanduser(path))
    path = path / "ckpt.pt" if path.is_dir() else path
    with open(path, "rb") as file:
        try:
            # A checkpoint is a zip file, whose checksums torch.load doesn't look at.
            _require(zipfile.ZipFile(file).testzip() is None, "a checksum is wrong")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)  # never runs code
        except Exception as error:  # What a broken file raises depends on where it broke.
            raise InputError(f"{path} is damaged, or is not an SVD-ViT checkpoint.") from error
    return restore(checkpoint, path)


def restore(checkpoint: Any, path: Path) -> tuple[SVDViT, Checkpoint]:
    """`load_checkpoint`, for what has been read from `path` already."""
    _require(
        isinstance(checkpoint, dict) and checkpoint.get("format") == "svdvit",
        f"{path} is not an SVD-ViT checkpoint. Pretrained weights go to train.py --weights",
    )
    _require(
        checkpoint.get("version") in range(1, CHECKPOINT_VERSION + 1),
        f"{path} has format version {checkpoint.get('version')}, and this code reads up to "
        f"{CHECKPOINT_VERSION}. Update to a newer SVD-ViT",
    )
    try:
        with torch.device("meta"):  # Shapes only: the numbers come from the file.
            model = SVDViT(Config(**checkpoint["config"]))
        # Versions 1 and 2 hold a sketch even for a variant that has no SVD.
        for unused in {"spc.sketch", "readout.sketch"} - model.state_dict().keys():
            checkpoint["model"].pop(unused, None)
        model.load_state_dict(checkpoint["model"], assign=True)
        model.crop = checkpoint["settings"]["crop"]
    except (KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: its weights don't match its settings.") from error
    return model.eval(), checkpoint


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise InputError(problem + ".")


def _check_config(c: Config) -> None:
    sizes = ("image_size", "patch_size", "dim", "depth", "heads", "mlp_ratio", "norm_eps")
    for name in (*sizes, "rank", "ssva_tokens", "sketch_size", "idrsvd_dim", "subspace_rank"):
        _require(getattr(c, name) > 0, f"{name} must be above 0, not {getattr(c, name)}")
    for name in ("layer", "num_classes", "iterations", "subspace_power", "patch_weight"):
        _require(getattr(c, name) >= 0, f"{name} can't be negative")
    variants = ("cls", "cls8", *POOLINGS, *READOUTS, *SELECTIONS)  # Programs may add to these.
    _require(c.variant in variants, f"variant {c.variant!r} is not one of {variants}")
    _require(c.signs in SIGN_RULES, f"signs {c.signs!r} is not one of {SIGN_RULES}")
    size, patch = c.image_size, c.patch_size
    _require(size % patch == 0, f"image_size {size} is not a multiple of patch_size {patch}")
    _require(c.dim % c.heads == 0, f"dim {c.dim} can't be split in {c.heads} heads")
    if c.variant in POOLINGS or c.layer != Config.layer:
        _require(c.layer <= c.depth, f"layer {c.layer} is past the last block, {c.depth}")
    for name in ("patch_share", "whitened_share"):
        _require(0 < getattr(c, name) <= 1, f"{name} must be above 0, and at most 1")
    _require(c.layer < c.depth or c.variant not in SELECTIONS, f"layer must be below {c.depth}")
    if "idrsvd" in c.variant:
        _require(not c.stop_gradient, "stop_gradient would keep ID-RSVD from learning")
        _require(c.sketch_size <= c.idrsvd_dim, "idrsvd_dim is less than sketch_size")


def check_rank(c: Config, tokens: int) -> None:
    """Refuse more singular vectors than SPC can find in this many tokens."""
    most = min(tokens, c.dim)
    _require(c.rank <= most, f"rank {c.rank} is too high: these tokens allow {most}")
    _require(c.rank <= c.sketch_size, f"sketch_size must be at least {c.rank}")


def _lesson() -> None:
    parser = argparse.ArgumentParser(description="Print the tokens' shape at each stage.")
    parser.add_argument("--variant", default="spc", choices=VARIANTS, help="default: spc")
    parser.add_argument("--layer", default=11, type=int, choices=range(13), help="default: 11")
    model = SVDViT(Config(**vars(parser.parse_args()))).eval()

    def show(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        print(f"{name:12} {tuple(inputs[0].shape)!s:17} -> {tuple(output.shape)}")

    for name, module in model.named_modules():
        if name and (name.removeprefix("spc.").count(".") == 0 or isinstance(module, Block)):
            module.register_forward_hook(partial(show, name))
    with torch.no_grad():
        model(torch.randn(1, 3, 224, 224))
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")


if __name__ == "__main__":
    _lesson()
