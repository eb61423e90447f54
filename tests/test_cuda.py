"""The CPU is the reference for what only a GPU can show."""

import json

import pytest
import torch
from conftest import run, small_model

import evaluate
from rsvd import rsvd
from svdvit import VARIANTS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_cpu(variant):
    model, images = small_model(variant=variant).double(), torch.randn(4, 3, 16, 16).double()
    expected = model(images)
    torch.testing.assert_close(model.cuda()(images.cuda()).cpu(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "x", [torch.zeros(4, 197, 768), torch.ones(4, 197, 768), torch.eye(197, 768)]
)
def test_rsvd_is_finite_under_autocast(x):
    x = x.cuda().requires_grad_()
    with torch.autocast("cuda", torch.float16):
        u = rsvd(x, 8)[0]
    u.backward(torch.randn_like(u))
    assert u.dtype == torch.float32 and u.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "auto"},
        {"precision": "float16"},
        {"freeze": 2, "augment": False},
        {"compile": True},
    ],
)
def test_a_gpu_run_learns_and_opens_on_the_cpu(photos, capsys, changes):
    run(photos, "run", device="cuda", variant="spc+ssva+idrsvd", epochs=20, workers=2, **changes)
    history = torch.load("run/ckpt.pt")["history"]
    assert history[-1]["loss"] < 1.09  # Guessing among three classes costs ln 3 = 1.099.
    evaluate.main(["run/ckpt.pt", "--device", "cpu", "--json"])
    assert json.loads(capsys.readouterr().out)["count"] == 3
