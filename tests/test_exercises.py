from types import SimpleNamespace

import pytest
import torch
from conftest import flags

import svdvit
from docs.exercises import blanks, check, solutions


def test_the_blanks_are_blank_and_the_solutions_right():
    assert [check.verdict(each, blanks) for each in check.CHECKS] == ["not done yet"] * 5
    assert [check.verdict(each, solutions) for each in check.CHECKS] == ["right"] * 5


@pytest.mark.parametrize(
    "number, name, mistake, hint",
    [
        (0, "patches", lambda image, side: image.reshape(6, -1), "order"),
        (1, "attention", lambda q, k, v: (q @ k.T).softmax(1) @ v, "√D"),
        (2, "leading_vectors", lambda x, n: torch.linalg.svd(x).U[:, :n], "too large"),
        (2, "leading_vectors", lambda x, n: torch.linalg.qr(x[:, :n]).Q, "cosines"),
        (3, "without_signs", lambda v, p: v.abs() @ (v.abs().T @ p), "not V"),
        (4, "MyPooling", lambda config: torch.nn.Identity(), "depend on the patches"),
    ],
)
def test_a_likely_mistake_gets_its_hint(number, name, mistake, hint):
    verdict = check.verdict(check.CHECKS[number], SimpleNamespace(**{name: mistake}))
    assert verdict.startswith("wrong") and hint in verdict


def test_the_comparison_trains_both_over_three_seeds(photos, monkeypatch, capsys):
    monkeypatch.setitem(svdvit.POOLINGS, "mine", None)  # so that it is taken out again
    check.main(["--solutions", "--compare", *flags(photos, None)])
    out, said = capsys.readouterr()
    assert (said.count("Training mine"), said.count("Training cls")) == (3, 3)
    assert "mine minus cls" in out
