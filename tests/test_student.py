"""A student adds a pooling by docs/python.md, compares it, edits it, and compares it again."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import RECIPE, ROOT, python_blocks


def python(*arguments):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment
    )
    assert result.returncode == 0, result.stderr
    return result


def edit(old, new):
    source = Path("svdvit.py").read_text("utf-8")
    assert source.count(old) == 1
    Path("svdvit.py").write_text(source.replace(old, new), "utf-8")


@pytest.mark.slow
def test_only_the_new_or_edited_variant_is_run(photos):
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    for name in ("support", "workflow", "own_photos", "experiments", "configs"):
        shutil.copytree(ROOT / name, name)

    def compare(*runs, more=()):
        Path("grid.yaml").write_text(
            yaml.safe_dump({**RECIPE, "dataset": "photos", "runs": list(runs)})
        )
        result = python("-m", "experiments.tables", "grid.yaml", "--keep-checkpoints", *more)
        assert "grid.md" in result.stderr
        ran = [line.split(",")[0] for line in result.stderr.splitlines() if "top-1" in line]
        return ran, [line.split(" | ")[1] for line in result.stdout.splitlines()[2:] if "|" in line]

    assert len(compare({"variant": ["cls", "spc"]})[0]) == 2
    pooling = python_blocks("docs/python.md")
    edit(
        "# To add a variant,",
        pooling[pooling.index("class TopK") :].partition("\nbatch =")[0]
        + "\n\n# To add a variant,",
    )
    edit('    "mean": Mean,\n', '    "mean": Mean,\n    "topk": TopK,\n')
    edit(
        "    patch_share: float",
        "    top_k: int = 4  # the patches that topk averages\n    patch_share: float",
    )
    grid = {"variant": ["cls", "spc", "topk"], "top_k": [4, 8]}
    with pytest.raises(AssertionError, match="--redo VARIANT"):
        compare(grid)
    ran, rows = compare(grid, more=["--redo", "topk"])
    assert ran == ["topk", "topk top_k=8"]
    assert [row.split()[0] for row in rows] == ["cls", "spc", "topk", "topk"]
    assert ["top\\_k" in row for row in rows] == [False, False, False, True]

    edit("patches.norm(dim=-1)", "-patches.norm(dim=-1)")
    assert compare(grid, more=["--redo", "topk"])[0] == ["topk", "topk top_k=8"]
    checkpoints = map(str, Path("runs/grids").glob("*topk*/ckpt.pt"))
    said = python(
        "-m",
        "experiments.foreground",
        "--dataset",
        "shapes",
        "--last",
        "4",
        "--checkpoint",
        *checkpoints,
    )
    assert "topk top\\_k=8 at layer 2" in said.stdout


@pytest.mark.slow
def test_the_exercises_checker_runs_as_a_file():
    assert python(ROOT / "docs/exercises/check.py", "--solutions").stdout.count("right") == 5
