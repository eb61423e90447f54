from types import SimpleNamespace

import pytest
import torch
from conftest import flags

import svdvit
from docs.exercises import blanks, check, solutions
from rsvd import halko


class Pooling(torch.nn.Module):
    def __init__(self, summarize):
        super().__init__()
        self.summarize = summarize

    def forward(self, x):
        return torch.cat([self.summarize(x), x[:, 1:]], dim=1)


def test_the_tutorials_spc_passes_although_its_sketch_is_fresh_each_time():
    answers = SimpleNamespace(MyPooling=lambda _: Pooling(lambda x: halko(x, 8)[0].mT @ x))
    assert check.verdict(check.check_my_pooling, answers) == "right"


def test_the_blanks_are_blank_and_the_solutions_right():
    assert [check.verdict(each, blanks) for each in check.CHECKS] == ["not done yet"] * 7
    assert [check.verdict(each, solutions) for each in check.CHECKS] == ["right"] * 7


@pytest.mark.parametrize(
    "number, name, mistake, hint",
    [
        (0, "patches", lambda image, side: image.reshape(6, -1), "order"),
        (1, "attention", lambda q, k, v: (q @ k.T).softmax(1) @ v, "√D"),
        (2, "leading_vectors", lambda x, n: torch.linalg.svd(x).U[:, :n], "too large"),
        (2, "leading_vectors", lambda x, n: torch.linalg.qr(x[:, :n]).Q, "cosines"),
        (3, "spc", lambda x, n: torch.cat([x[:n], x]), "no [CLS]"),
        (3, "spc", lambda x, n: torch.cat([halko(x, n)[0].T @ x, x[1:]]), "LayerNorm"),
        (4, "ssva", lambda x, u, query, w_p: w_p @ query(x) @ u.T @ x, "LayerNorm"),
        (5, "id_rsvd", lambda x, phi, directions, n: halko(x, n)[0], "vectors differ"),
        (5, "id_rsvd", lambda *inputs: solutions.id_rsvd(*inputs).detach(), "gradient"),
        (6, "MyPooling", lambda config: torch.nn.Identity(), "depend on the patches"),
        (6, "MyPooling", lambda config: Pooling(lambda x: x.mean(0).expand_as(x)), "its batch"),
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
