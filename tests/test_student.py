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
        ran = [line.split(",")[0] for line in result.stderr.splitlines() if ": top-1" in line]
        return ran, [line.split(" | ")[1] for line in result.stdout.splitlines()[4:] if "|" in line]

    assert len(compare({"variant": ["cls", "spc"]})[0]) == 2
    pooling = python_blocks("docs/python.md")
    edit(
        "# To add a variant,",
        pooling[pooling.index("class Centred") :].partition("\nbatch =")[0]
        + "\n\n# To add a variant,",
    )
    edit('    "mean": Mean,\n', '    "mean": Mean,\n    "centred": Centred,\n')
    edit(
        "    patch_share: float",
        "    centring: float = 1.0  # the share of the mean to subtract\n    patch_share: float",
    )
    grid = {"variant": ["cls", "spc", "centred"], "centring": [1, 0.5]}
    with pytest.raises(AssertionError, match="--redo VARIANT"):
        compare(grid)
    both = [f"centred {c}iterations=1 rank=4 sketch_size=6" for c in ("", "centring=0.5 ")]
    ran, rows = compare(grid, more=["--redo", "centred"])
    assert ran == both
    assert [row.split()[0].rstrip("‡") for row in rows] == ["cls", "spc", "centred", "centred"]
    assert [row.endswith("‡") for row in rows] == [True, True, False, False]
    assert ["centring" in row for row in rows] == [False, False, False, True]

    edit("x - self.config.centring", "x + self.config.centring")
    assert compare(grid, more=["--redo", "centred"])[0] == both
    checkpoints = map(str, Path("runs/grids").glob("*centred*/ckpt.pt"))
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
    assert "centred centring=0.5" in said.stdout


@pytest.mark.slow
def test_the_exercises_checker_runs_as_a_file():
    assert python(ROOT / "docs/exercises/check.py", "--solutions").stdout.count("right") == 7
