"""Says which blanks are right. Each is compared with PyTorch's own version, or a known answer."""

import argparse
import csv
import io
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

if not __package__:  # Run as a file, Python looks for modules only in this file's own folder.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import svdvit
import train
from docs.exercises import blanks, solutions
from experiments.intervals import between, mean_interval
from rsvd import rsvd


class Wrong(Exception):
    pass


def expect(holds: Any, hint: str) -> None:
    if not holds:
        raise Wrong(hint)


def same(found: Any, wanted: Tensor, hint: str) -> None:
    expect(isinstance(found, Tensor), "it should return a tensor.")
    expect(found.shape == wanted.shape, f"the shape is {[*found.shape]}, not {[*wanted.shape]}.")
    expect(torch.allclose(found, wanted, atol=1e-3, rtol=1e-3), hint)


def check_patches(answers: Any) -> None:
    image = torch.randn(3, 8, 12)
    hint = "the order is wrong. Is each row one square, and do they go row by row?"
    same(answers.patches(image, 4), F.unfold(image, 4, stride=4).T, hint)


def check_attention(answers: Any) -> None:
    queries, keys, values = torch.randn(3, 5, 16)
    hint = "the numbers differ. Did you divide by √D, and take softmax along each query's row?"
    wanted = F.scaled_dot_product_attention(queries, keys, values)
    same(answers.attention(queries, keys, values), wanted, hint)


def check_leading_vectors(answers: Any) -> None:
    left, right = (torch.linalg.qr(torch.randn(rows, 60)).Q for rows in (60, 90))
    spectrum = torch.cat([torch.tensor([30.0]), 0.9 ** torch.arange(59)])  # with an artifact
    x, svd = left * spectrum @ right.T, torch.linalg.svd

    def small_svd(matrix: Tensor, *arguments: Any, **options: Any) -> Any:
        expect(min(matrix.shape) <= 8, "that SVD is too large. Take it of B = Qᵀ X.")
        return svd(matrix, *arguments, **options)

    with patch("torch.linalg.svd", small_svd):
        u = answers.leading_vectors(x, 4)
    expect(getattr(u, "shape", None) == (60, 4), "it should return a tensor of shape (T, rank).")
    cosines = (u * left[:, :4]).sum(0).abs()
    hint = "Is there a QR after every product, and an SVD of B to unmix Q at the end?"
    same(cosines, torch.ones(4), f"the cosines with the exact vectors are {cosines}. {hint}")


def signed_like(wanted: Tensor, found: Any) -> Tensor:
    """`wanted`, with each row turned to agree with `found`'s, since either sign is right."""
    if getattr(found, "shape", None) != wanted.shape:
        return wanted
    return wanted * (wanted * found).sum(dim=1, keepdim=True).sign()


def check_spc(answers: Any) -> None:
    left, right = (torch.linalg.qr(torch.randn(rows, 17)).Q for rows in (17, 24))
    x = left * 100 * 0.5 ** torch.arange(17) @ right.T
    found, summaries = answers.spc(x, 3), F.layer_norm(100 * right.T[:3], (24,))
    expect(getattr(found, "shape", None) == (19, 24), "it should return (rank + N, C): no [CLS].")
    same(found[3:], x[1:], "the last N tokens should be the patches, as they were.")
    hint = "the summaries differ. Are they Uᵀ X, over all the tokens, and then LayerNorm?"
    same(found[:3], signed_like(summaries, found[:3]), hint)


def check_ssva(answers: Any) -> None:
    module = svdvit.SSVA(svdvit.Config(dim=24, rank=5, ssva_tokens=3), tokens=17)
    x, u = 10 * torch.randn(17, 24), torch.linalg.qr(torch.randn(17, 5)).Q
    wanted = F.layer_norm(module(x, u.T) @ x, (24,))
    hint = "the numbers differ. Do the summed votes mix Uᵀ, and do the sums get LayerNorm?"
    same(answers.ssva(x, u, module.query, module.w_p), wanted, hint)


def check_id_rsvd(answers: Any) -> None:
    module, x = svdvit.IDRSVD(svdvit.Config(dim=24, rank=3, sketch_size=5)), torch.randn(17, 24)
    wanted = rsvd(x, 3, sketch=module(x), iterations=0)[0]
    found = answers.id_rsvd(x, module.phi, module.directions, 3)
    expect(
        getattr(found, "shape", None) == (17, 3), "it should return a tensor of shape (T, rank)."
    )
    hint = "the vectors differ. Is Q a basis of X Xᵀ Ω, with no iterations, and is it then unmixed?"
    same(found.T, signed_like(wanted.T, found.T), hint)
    expect(found.requires_grad, "the gradient must reach φ and L, or they can't learn.")


def check_my_pooling(answers: Any) -> None:
    config = svdvit.Config(image_size=64, patch_size=8, dim=48, heads=2)
    pooling, x = answers.MyPooling(config).eval(), torch.randn(3, 65, 48, requires_grad=True)
    torch.manual_seed(1)
    out = pooling(x)
    fits = isinstance(out, Tensor) and out.ndim == 3 and out.shape[::2] == (3, 48)
    expect(fits and out.shape[1] > 64, "it should return (batch, n + N, C), with n at least 1.")
    same(out[:, -64:], x[:, 1:], "the last N tokens should be the patches, as they were.")
    among_others = torch.cat([x[:1], torch.randn(2, 65, 48)])
    torch.manual_seed(1)  # A pooling may draw a random sketch, and this makes it draw the same.
    hint = "an image's tokens must not depend on the others in its batch."
    same(pooling(among_others)[:1], out[:1], hint)
    (gradient,) = torch.autograd.grad(out[:, :-64, 0].sum(), x)
    expect(gradient[:, 1:].any(), "the summaries should depend on the patches.")


CHECKS = (
    check_patches,
    check_attention,
    check_leading_vectors,
    check_spc,
    check_ssva,
    check_id_rsvd,
    check_my_pooling,
)


def verdict(check: Any, answers: Any) -> str:
    torch.manual_seed(0)
    try:
        check(answers)
    except NotImplementedError:
        return "not done yet"
    except Wrong as wrong:
        return f"wrong: {wrong}"
    except Exception as error:
        return f"wrong: it raised {type(error).__name__}: {error}"
    return "right"


def compare(answers: Any, flags: list[str]) -> None:
    """A short run of the demo for each of three seeds, with [CLS] and with the new pooling."""
    svdvit.POOLINGS["mine"] = answers.MyPooling  # the one line that adds a variant
    recipe = ["--config", "configs/demo.yaml", "--epochs", "2", "--eval-every", "2", *flags]
    correct: dict[str, list[list[int]]] = {"cls": [], "mine": []}
    for variant, seeds in correct.items():
        for seed in range(3):
            with tempfile.TemporaryDirectory() as out:
                print(f"Training {variant}, seed {seed}", file=sys.stderr)
                run = ["--variant", variant, "--seed", str(seed), "--out", out]
                with redirect_stderr(io.StringIO()):
                    train.run(recipe + run)
                with open(Path(out, "predictions.csv"), encoding="utf-8-sig") as file:
                    seeds.append([100 * int(row["correct"]) for row in csv.DictReader(file)])
    for variant, seeds in correct.items():
        accuracies = ", ".join(f"{np.mean(each):.1f}" for each in seeds)
        print(f"{variant}, % of test images right, by seed: {accuracies}")
    mean, half = mean_interval(np.subtract(correct["mine"], correct["cls"]))
    low, high = between(mean, half, -100, 100)
    print(f"mine minus cls: {mean:+.1f} points, 95% interval {low:+.1f} to {high:+.1f}")
    print("That is more than noise." if abs(mean) > half else "That could be noise: it spans zero.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.")
    parser.add_argument("--solutions", action="store_true", help="check the solutions instead")
    parser.add_argument("--compare", action="store_true", help="train MyPooling beside [CLS]")
    args, flags = parser.parse_known_args(argv)
    answers = solutions if args.solutions else blanks
    verdicts = [verdict(check, answers) for check in CHECKS]
    for number, (check, text) in enumerate(zip(CHECKS, verdicts, strict=True), 1):
        print(f"{number}. {check.__name__.removeprefix('check_')}: {text}")
    if args.compare and verdicts[-1] == "right":
        compare(answers, flags)
    if set(verdicts) != {"right"}:
        sys.exit(1)


if __name__ == "__main__":
    main()
