"""Who may import whom."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, birds, run

import evaluate

ROWS = ["rsvd", "svdvit", "support", "weights_convert", "data", "workflow", "own_photos"]
ROWS += ["evaluate", "train", "experiments"]


def test_a_file_imports_only_from_its_own_row_and_those_above_it():
    assert {path.stem for path in ROOT.glob("*.py")} < set(ROWS)
    for number, row in enumerate(ROWS):
        for path in [*ROOT.glob(f"{row}.py"), *ROOT.glob(f"{row}/*.py")]:
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            used = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
            used += [
                each.name for node in nodes if isinstance(node, ast.Import) for each in node.names
            ]
            assert not {name.partition(".")[0] for name in used} & {*ROWS[number + 1 :]}, path


def test_a_named_data_set_never_enters_own_photos():
    birds("data/car_data/train", "data/car_data/test")
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename).parent))
    try:
        run("cars", "run", val_fraction=0.2, freeze=2, augment=False)
        run("cars", "second", weights="run")
        evaluate.main(["run", "--split", "val"])
    finally:
        sys.setprofile(None)
    assert ROOT / "workflow" in entered and ROOT / "own_photos" not in entered


@pytest.mark.slow
def test_a_study_that_draws_nothing_needs_no_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; from experiments import "
    code += "benchmark, fidelity, foreground, report; print('fine'); import experiments.curves"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "fine\n" and "pip install matplotlib" in result.stderr
