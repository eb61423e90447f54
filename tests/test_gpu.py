"""The CPU is the reference for what only a GPU can show."""

import json
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pytest
import torch
from conftest import run, small_model
from PIL import Image

import evaluate
import train
from rsvd import rsvd
from support import hardware
from support.shapes import draw_shape
from svdvit import VARIANTS, load_checkpoint

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="there is no Apple GPU")
# On the CPU, these tests show that their bars can be met.
devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)]
)


@cuda
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_cpu(variant):
    model, images = small_model(variant=variant).double(), torch.randn(4, 3, 16, 16).double()
    expected = model(images)
    torch.testing.assert_close(model.cuda()(images.cuda()).cpu(), expected, atol=1e-6, rtol=0)


@cuda
@pytest.mark.parametrize(
    "x", [torch.zeros(4, 197, 768), torch.ones(4, 197, 768), torch.eye(197, 768)]
)
def test_rsvd_is_finite_under_autocast(x):
    x = x.cuda().requires_grad_()
    with torch.autocast("cuda", torch.float16):
        u = rsvd(x, 8)[0]
    u.backward(torch.randn_like(u))
    assert u.dtype == torch.float32 and u.isfinite().all() and x.grad.isfinite().all()


triton = pytest.mark.skipif(not find_spec("triton"), reason="--compile on CUDA needs Triton")


@pytest.mark.parametrize(
    "changes",
    [
        {"device": "cpu", "workers": 0},  # It shows that the bar below can be met.
        pytest.param({"precision": "auto"}, marks=cuda),
        pytest.param({"precision": "float16"}, marks=cuda),
        pytest.param({"freeze": 2}, marks=cuda),
        pytest.param({"compile": True}, marks=[cuda, triton]),
    ],
)
def test_a_run_learns_and_opens_on_the_cpu(capsys, changes):
    for colour in ("red", "green", "blue"):
        Path("set", colour).mkdir(parents=True)
        for i in range(10):
            tinted = Image.blend(draw_shape(i)[0], Image.new("RGB", (64, 64), colour), 0.8)
            tinted.save(f"set/{colour}/{i}.png")
    recipe = {"device": "cuda", "workers": 2, "augment": False, "epochs": 20, "head_lr": 3e-2}
    run("set", "run", variant="spc+ssva+idrsvd", **recipe | changes)
    assert torch.load("run/ckpt.pt")["history"][-1]["loss"] < 0.3  # Guessing costs ln 3 = 1.1.
    evaluate.main(["run/ckpt.pt", "--device", "cpu", "--json"])
    assert json.loads(capsys.readouterr().out)["top1"] > 80


@devices
@pytest.mark.parametrize("variant", ["cls", "spc", "whitened"])
def test_real_sized_attention_matches_float64(device, variant):
    """64-wide heads and 197 tokens reach other kernels than the small models do."""
    sizes = {"image_size": 224, "patch_size": 16, "dim": 128, "variant": variant, "squared": True}
    model, exact = small_model(**sizes).to(device), small_model(**sizes).double()
    images, found = torch.randn(3, 3, 224, 224), torch.device(device)
    expected = exact(images.double())
    expected.sum().backward()
    for precision, tolerance in {hardware.native_precision(found): 0.1, "float32": 0.01}.items():
        logits = hardware.with_autocast(model, found, precision)(images)
        (gradient,) = torch.autograd.grad(logits.sum(), model.blocks[-1].attn.qkv.weight)
        for ours, theirs in (logits, expected), (gradient, exact.blocks[-1].attn.qkv.weight.grad):
            assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()


@devices
def test_a_resumed_run_ends_near_an_unbroken_one(photos, monkeypatch, device):
    recipe = {"device": device, "workers": 0, "epochs": 3, "variant": "cls", "calibrate": False}
    run(photos, "whole", **recipe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            train, "step", Mock(wraps=train.step, side_effect=[DEFAULT] * 4 + [KeyboardInterrupt])
        )
        run(photos, "broken", **recipe)
    run(photos, "broken", **recipe, resume=True)
    whole, broken = (load_checkpoint(out)[0].head.weight for out in ("whole", "broken"))
    assert (whole - broken).norm() < 0.02 * whole.norm()
