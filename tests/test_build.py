"""Install the project outside the checkout, and use it there."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from conftest import ROOT, python_blocks, small_model

pytestmark = pytest.mark.slow


def call(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(source):
    """A new environment that borrows this one's PyTorch: its folders of commands and packages."""
    home = Path("env").resolve()
    venv.create(home)
    commands, packages = (
        Path(sysconfig.get_path(name, "venv", {"base": home, "platbase": home}))
        for name in ("scripts", "purelib")
    )
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(
        commands / "python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        source,
    )
    return commands, packages


def test_from_a_wheel_beside_another_evaluate():
    call(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        ROOT,
    )
    commands, packages = install(next(Path().glob("*.whl")))
    claimed = {p.stem for p in packages.iterdir() if p.suffix in ("", ".py")} - {"__pycache__"}
    assert claimed == {"rsvd", "svdvit", "weights_convert", "svdvit_scripts"}
    for name in ("evaluate", "data", "train", "support", "workflow", "own_photos"):
        (packages / name).mkdir()
        (packages / name / "__init__.py").write_text("raise SystemExit('the wrong package')")

    printed = call(
        commands / "svdvit-train",
        "--config",
        "configs/demo.yaml",
        "--epochs",
        1,
        "--depth",
        1,
        "--layer",
        0,
    ).splitlines()
    again = shlex.split(printed[-1])
    assert Path(again[0]).name == "svdvit-evaluate"
    assert f"top-1 {json.loads(call(*again, '--json'))['top1']:.2f}%" in printed[0]

    # The manual's page on Python, word for word, with the run that has just finished.
    shutil.copytree(Path(again[1]).parent, "runs/demo")
    shutil.copy(ROOT / "docs" / "cat.jpg", "photo.jpg")
    Path("page.py").write_text(python_blocks("docs/python.md"), "utf-8")
    answer = json.loads(call(commands / "svdvit-evaluate", again[1], "photo.jpg", "--json"))[0]
    printed = call(commands / "python", "page.py")
    label, percent = printed.split()[:2]
    assert label == answer["label"]
    assert float(percent[:-1]) / 100 == pytest.approx(answer["probability"], abs=0.01)

    torch.save(small_model(variant="cls").state_dict(), "in.pt")
    call(commands / "svdvit-convert", "in.pt", "--out", "out.pt")
    assert torch.load("out.pt")["pos_embed"].equal(torch.load("in.pt")["pos_embed"])


def test_from_a_git_url():
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("this is not a git checkout")
    commands, packages = install(f"git+{ROOT.as_uri()}")
    where = call(commands / "python", "-c", "import svdvit, rsvd; print(svdvit.__file__)")
    assert Path(where.strip()).parent == packages
    assert "--variant" in call(commands / "svdvit-train", "--help")
