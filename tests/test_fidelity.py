import torch
from conftest import run

from experiments import fidelity


def test_a_wrong_vector_shows():
    x, u = torch.diag(torch.tensor([4.0, 3, 0]))[None], torch.eye(3)[None, :, [0, 2]]
    assert fidelity._accuracy(u, x) == ["64.000%", "1.000 0.000", "0e+00"]


def test_a_full_sketch_is_exact(photos, capsys):
    run(photos, "run", sketch_size=17)
    fidelity.main(["--dataset", str(photos), "--checkpoint", "run/ckpt.pt"])
    assert "| 100.000% | 1.000 1.000 1.000 1.000 |" in capsys.readouterr().out


def test_a_learned_sketch_stands_beside_an_untrained_one(photos, capsys):
    run(photos, "run", variant="spc+idrsvd")
    fidelity.main(["--dataset", str(photos), "--checkpoint", "run/ckpt.pt"])
    out = capsys.readouterr().out
    assert "| spc+idrsvd | 0 |" in out and "| spc+idrsvd | untrained |" in out
