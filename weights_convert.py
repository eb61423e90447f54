"""Public pretrained weights -> our state dict.

A ViT has none of a convolutional network's built-in sense of locality, and learns it from data
instead: 14 million labelled photos for `in21k` and `augreg`, and 142 million unlabelled ones for
`dinov2-small`. Such weights circulate in several layouts. The numbers mean the same in each, and
only the names and the order of axes differ, so converting is mostly a table of renames.

Some weights come from a model with a step that ours lacks. Where that step is linear, we need not
add it to the model: two linear maps in a row, with no nonlinearity such as GELU between them, are
one linear map. So the step folds into its neighbour.

A tensor that is silently left out gives a model that runs and is merely worse. So every tensor
is either renamed or dropped by name, and anything else is an error.

Read `convert` and the steps below it. Then `build` puts the result into a model, which train.py
does by itself. To keep a converted copy:

    python weights_convert.py [SOURCE] --out FILE
"""

import argparse
import math
import re
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from support import weight_configs, weight_files
from support.console import show
from support.errors import InputError, plain_errors
from support.files import atomic, user_path
from support.weight_configs import BASE, IMAGENET_PIXELS, NAMED, OUR_PIXELS
from svdvit import Checkpoint, Config, SVDViT, restore

SHAPE = tuple(BASE)  # the settings that weights decide, such as the width and the depth
TIMM_EPS = {"norm_eps": 1e-6}


@dataclass
class Weights:
    """Some weights, with what their tensors can't show, such as the number of attention heads."""

    source: str
    shape: dict[str, Any]  # as much of SHAPE as we know
    pixels_known: bool = True  # whether we know which range of pixels they expect
    state: dict[str, Tensor] = field(default_factory=dict)  # the backbone, under our names
    earlier_run: Checkpoint | None = None  # the whole file, if train.py wrote it
    digest: str | None = None  # the hash of a file that has no name of ours
    guesses: dict[str, Any] = field(default_factory=dict)  # for what neither it nor the user says

    def shape_for(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The weights' shape, completed by what was asked for. A contradiction is an error."""
        if self.source == "none":
            return BASE | {name: asked[name] for name in SHAPE if name in asked}
        return weight_configs.complete_shape(self.source, self.shape, self.guesses | asked)


def convert(source: str) -> Weights:
    """The backbone in `source`, under our names, expecting pixels in [-1, 1]."""
    path, checkpoint = weight_files.locate(source), None
    content = weight_files.read_file(path)
    notes = getattr(content, "_metadata", {}).get("svdvit")
    if content.get("format") == "svdvit":
        model, checkpoint = restore(content, path)
        content = {
            k: v for k, v in content["model"].items() if not k.startswith(("spc.", "readout."))
        }
        stated, pixels = {name: getattr(model.config, name) for name in SHAPE}, OUR_PIXELS
    elif notes:  # This script wrote it.
        stated, pixels = notes["shape"], notes["pixels"]
    else:
        stated, pixels = NAMED.get(source) or weight_configs.read_configs(path.parent)

    tensors = weight_files.unwrapped(content, path)
    state = _rename(tensors, source)
    # torchvision's ViT, and DINOv2 with its LayerScale, expect ImageNet's mean and deviation.
    if "class_token" in tensors or "blocks.0.ls1.gamma" in state:
        stated, pixels = TIMM_EPS | stated, pixels or IMAGENET_PIXELS
    # Of the libraries that save ViTs, only Hugging Face's has a norm_eps other than 1e-6.
    guesses = {} if "norm_eps" in stated or "embeddings.cls_token" in tensors else TIMM_EPS
    guesses = notes.get("guesses", {}) if notes else guesses
    _join_qkv(state)
    _add_missing_biases(state)
    _fold_layer_scale(state)
    shape = _measure(state, stated, source)
    if pixels:
        _fold_pixel_range(state, *pixels)
    return Weights(
        source, shape, bool(pixels), state, checkpoint, weight_files.digest(source), guesses
    )


# Our name for each part, which is timm's, and then the others that it goes by: in Hugging Face's
# files, in transformers 5, and in Google's. "#" is a block's number.
_JAX_ATTENTION = "#/MultiHeadDotProductAttention_1/"
_NAMES = [
    ("cls_token", "embeddings.cls_token", "cls"),
    ("pos_embed", "embeddings.position_embeddings", "Transformer/posembed_input/pos_embedding"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection", "embedding"),
    ("#.norm1", "#.layernorm_before", "#/LayerNorm_0"),
    ("#.attn.q", "#.attention.attention.query", "#.attention.q_proj", _JAX_ATTENTION + "query"),
    ("#.attn.k", "#.attention.attention.key", "#.attention.k_proj", _JAX_ATTENTION + "key"),
    ("#.attn.v", "#.attention.attention.value", "#.attention.v_proj", _JAX_ATTENTION + "value"),
    ("#.attn.qkv",),
    ("#.attn.proj", "#.attention.output.dense", "#.attention.o_proj", _JAX_ATTENTION + "out"),
    ("#.ls1.gamma", "#.layer_scale1.lambda1"),
    ("#.norm2", "#.layernorm_after", "#/LayerNorm_2"),
    ("#.mlp.fc1", "#.intermediate.dense", "#/MlpBlock_3/Dense_0"),
    ("#.mlp.fc2", "#.output.dense", "#/MlpBlock_3/Dense_1"),
    ("#.ls2.gamma", "#.layer_scale2.lambda1"),
    ("norm", "layernorm", "Transformer/encoder_norm"),
]
_RENAMES = {theirs: row[0] for row in _NAMES for theirs in row}
_RENAMES |= {  # torchvision's names -> ours
    "class_token": "cls_token",
    "encoder.pos_embedding": "pos_embed",
    "conv_proj": "patch_embed.proj",
    "#.ln_1": "#.norm1",
    "#.self_attention.in_proj": "#.attn.qkv",
    "#.self_attention.out_proj": "#.attn.proj",
    "#.ln_2": "#.norm2",
    "#.mlp.0": "#.mlp.fc1",
    "#.mlp.3": "#.mlp.fc2",
    "#.mlp.linear_1": "#.mlp.fc1",  # The files that torchvision downloads have these two.
    "#.mlp.linear_2": "#.mlp.fc2",
    "encoder.ln": "norm",
}
_ENDINGS = {"weight": ".weight", "kernel": ".weight", "scale": ".weight", "bias": ".bias", None: ""}
# We have no use for a head of any design, the layer that feeds it, or pretraining's mask token.
_DROPPED = re.compile(r"((dino_|ibot_)?heads?|classifier|fc|pooler|pre_logits)[./].*|.*mask_token")
_NAME = re.compile(
    r"(?:(?:blocks\.|encoder\.layer\.|layers\.|encoder\.layers\.encoder_layer_"
    r"|Transformer/encoderblock_)(\d+))?"  # a block,
    r"(.*?)"  # a part,
    r"(?:[./_](weight|kernel|scale|bias))?"  # and an ending
)


def _rename(tensors: dict[str, Tensor], source: object) -> dict[str, Tensor]:
    state = {}
    for name, tensor in tensors.items():
        # "encoder.layer.3.output.dense.bias" -> 3, "#.output.dense", "bias"
        match = _NAME.fullmatch(name)
        block, part, ending = match.groups() if match else (None, name, None)
        if block:
            part = "#" + part
        if _DROPPED.fullmatch(name):
            continue
        ours = _RENAMES.get(part, "").replace("#", f"blocks.{block}") + _ENDINGS[ending]
        if part not in _RENAMES or ours in state or not tensor.is_floating_point():
            raise InputError(f"{source} holds {name}, which has no place in a plain ViT.")
        if "/" in name:
            tensor = _from_flax(ours, tensor)
        state[ours] = tensor.float().contiguous()
    return state


def _from_flax(name: str, tensor: Tensor) -> Tensor:
    """Google's Flax stores a layer as (in, out) and keeps the heads apart; we want (out, in)."""
    if name == "patch_embed.proj.weight":
        return tensor.permute(3, 2, 0, 1)  # (side, side, 3, C) -> (C, 3, side, side)
    if name.endswith("attn.proj.weight"):
        return tensor.flatten(0, 1).T  # (H, D, C) -> (C, C)
    if name.endswith("weight") and tensor.ndim > 1:
        return tensor.flatten(1).T  # (C, H, D) -> (C, C), or (in, out) -> (out, in)
    return tensor.flatten() if name.endswith("bias") else tensor


def _join_qkv(state: dict[str, Tensor]) -> None:
    """Three maps of the same input are one map, with their rows stacked."""
    for name in [name for name in state if ".attn.q." in name]:
        parts = [name.replace(".q.", f".{letter}.") for letter in "qkv"]
        if all(part in state for part in parts):
            state[name.replace(".q.", ".qkv.")] = torch.cat([state.pop(part) for part in parts])


def _add_missing_biases(state: dict[str, Tensor]) -> None:
    """Some ViTs have no bias for the queries, keys and values, which is the same as a bias of zero.
    If only some blocks lack it, the file is damaged, and `_measure` says so."""
    if not any(name.endswith("qkv.bias") for name in state):
        for name in [name for name in state if name.endswith("qkv.weight")]:
            state[name.replace("weight", "bias")] = torch.zeros(len(state[name]))


def _fold_layer_scale(state: dict[str, Tensor]) -> None:
    """DINOv2 multiplies the output of each attention and MLP by a learned vector γ, "LayerScale".

    Both end in a linear layer, and γ (W x + bias) = (γ W) x + γ bias. So we scale W's rows.
    """
    for name in [name for name in state if name.endswith(".gamma")]:
        layer = name.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        if f"{layer}.weight" in state and f"{layer}.bias" in state:
            gamma = state.pop(name)  # (C,)
            state[f"{layer}.weight"] = gamma[:, None] * state[f"{layer}.weight"]
            state[f"{layer}.bias"] = gamma * state[f"{layer}.bias"]


def _fold_pixel_range(state: dict[str, Tensor], mean: Any, std: Any) -> None:
    """For a pixel in [0, 1], these weights expect (pixel - mean) / std. We give x = 2 pixel - 1.

    So what they expect is x · 0.5 / std + (0.5 - mean) / std: a gain and a shift for each colour.
    The patch embedding is linear, so its weights can take the gain and its bias the shift. This is
    exact because patches tile the image. With padding, the zeros at the edge would get no shift.
    """
    mean, std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
    weight = state["patch_embed.proj.weight"]  # (C, 3, side, side)
    shift = (weight * (0.5 - mean) / std).sum(dim=(1, 2, 3))
    state["patch_embed.proj.weight"] = weight * (0.5 / std)
    state["patch_embed.proj.bias"] = state["patch_embed.proj.bias"] + shift


def _resize_positions(positions: Tensor, config: Config) -> Tensor:
    """Another image size has another grid of patches. Neighbouring positions learn similar
    vectors, so the old grid can be resized like a picture with C channels."""
    old, new = math.isqrt(positions.shape[1] - 1), math.isqrt(config.patches)
    if old == new or old**2 != positions.shape[1] - 1:  # `load_backbone` reports a misfit.
        return positions
    grid = positions[:, 1:].mT.unflatten(2, (old, old))  # (1, C, old, old)
    grid = F.interpolate(grid, (new, new), mode="bicubic", antialias=True)
    return torch.cat([positions[:, :1], grid.flatten(2).mT], dim=1)  # (1, 1 + new², C)


def _measure(state: dict[str, Tensor], stated: dict[str, Any], source: str) -> dict[str, Any]:
    """Read the model's shape from the tensors, and check it against what config files state."""
    depth = len({name.split(".")[1] for name in state if name.startswith("blocks.")})
    with torch.device("meta"):  # Names and shapes only, with no numbers.
        model = SVDViT(Config(variant="cls", depth=max(1, depth), num_classes=0))
    if odd := model.state_dict().keys() ^ state.keys():
        raise InputError(f"{source} is not a whole, plain ViT: {min(odd)} is missing or misplaced.")
    dim, channels, patch_size, _ = state["patch_embed.proj.weight"].shape
    if channels != 3:
        raise InputError(f"{source} has num_channels {channels}, and only RGB weights fit.")
    ratio = len(state["blocks.0.mlp.fc1.weight"]) // dim
    shape = {"patch_size": patch_size, "dim": dim, "depth": depth, "mlp_ratio": ratio}
    weight_configs.check_stated(source, shape, stated)
    return stated | shape


# ---- From weights to a model ----


def load_pretrained(config: Config, source: str | Path = "in21k") -> SVDViT:
    """A model whose backbone is pretrained. `source` is a file, or a name such as in21k.
    The weights set the model's shape, wherever `config` has left that at its default."""
    weights = convert(str(source))
    asked = {name: getattr(config, name) for name in SHAPE if getattr(config, name) != BASE[name]}
    return build(replace(config, **weights.shape_for(asked)), weights)


def build(config: Config, weights: Weights) -> SVDViT:
    """A model with these weights. Its head is new, and so is any pooling or readout."""
    model = SVDViT(config)
    if weights.source == "none":
        return model
    state = weights.state or convert(weights.source).state  # Named weights are downloaded here.
    model.load_backbone(state | {"pos_embed": _resize_positions(state["pos_embed"], config)})
    weight_configs.note_guesses(weights.source, weights.shape, weights.pixels_known, vars(config))
    return model


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Convert ViT weights to a plain state dict.")
    sources = f"{', '.join(NAMED)} or a file (default: in21k)"
    parser.add_argument("source", nargs="?", default="in21k", help=sources)
    parser.add_argument("--out", type=user_path, required=True, help="a new .pt file (required)")
    args = parser.parse_args(argv)
    weight_files.check_new(args.out)
    weights = convert(args.source)
    # We store the shape and the pixel range in the state dict's `_metadata`. Otherwise, config
    # files that lie beside the copy would make us fold the pixel range into it a second time.
    state: Any = OrderedDict(weights.state)
    pixels = OUR_PIXELS if weights.pixels_known else None
    notes = {"shape": weights.shape, "pixels": pixels, "guesses": weights.guesses}
    state._metadata = {"svdvit": notes}
    with atomic(args.out) as file:
        torch.save(state, file)
    show(f"Wrote {len(state)} tensors to {args.out}")


if __name__ == "__main__":
    main()
