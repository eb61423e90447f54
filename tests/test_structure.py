"""Who may import whom, and no file uses another's underscore names."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

PATHS = [
    p for folder in ("", "support", "workflow", "experiments") for p in (ROOT / folder).glob("*.py")
]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PATHS
}


def imports(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def borrowed(tree):
    """Underscore names that a file imports, or reads from anything but `self`."""
    found = {name.rpartition(".")[2] for name in imports(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            found.add(node.attr)
    # `_metadata` is where PyTorch keeps notes on a state dict.
    return {n for n in found - {"_metadata"} if n.startswith("_") and not n.startswith("__")}


@pytest.mark.parametrize("name", sorted(TREES))
def test_no_file_uses_anothers_underscore_names(name):
    assert borrowed(TREES[name]) == set()


def test_that_check_sees_both_kinds():
    assert borrowed(ast.parse("from a import _b\nc._d(self._e)")) == {"_b", "_d"}


ROWS = ["rsvd", "svdvit", "support", "weights_convert", "data", "workflow", "evaluate", "train"]
ROWS += ["experiments"]


def row(name):
    return ROWS.index(name.partition(".")[0])


@pytest.mark.parametrize("name", sorted(TREES))
def test_a_file_imports_only_from_its_own_folder_and_the_rows_above_it(name):
    used = imports(TREES[name]) & TREES.keys()
    assert all(row(other) <= row(name) for other in used)
    if name.startswith("support"):  # It takes only plain values, so it needs no model either.
        assert all(other.startswith("support") for other in used)


def test_no_imports_go_in_a_circle():
    graph = {name: imports(tree) & TREES.keys() for name, tree in TREES.items()}
    order = list(TopologicalSorter(graph).static_order())  # It raises on a cycle.
    assert order.index("rsvd") < order.index("svdvit") < order.index("train")


@pytest.mark.parametrize("name", ["train", "data", "evaluate"])
def test_no_function_in_a_command_is_over_50_lines(name):
    functions = [node for node in ast.walk(TREES[name]) if isinstance(node, ast.FunctionDef)]
    assert [f.name for f in functions if f.end_lineno - f.lineno >= 50] == []


def test_that_check_sees_into_blocks():
    source = "if TYPE_CHECKING:\n import data\ndef f():\n import train"
    assert imports(ast.parse(source)) == {"data", "train"}


def test_six_scripts_stand_at_the_top():
    scripts = {"rsvd", "svdvit", "weights_convert", "data", "evaluate", "train"}
    assert {name for name in TREES if "." not in name} == scripts


def test_no_file_beneath_train_sees_its_settings():
    for name, tree in TREES.items():
        if name != "train" and not name.startswith("experiments"):
            assert not any(getattr(node, "id", "") == "Settings" for node in ast.walk(tree)), name


@pytest.mark.slow
def test_a_study_that_draws_nothing_needs_no_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; from experiments import "
    code += "benchmark, fidelity, foreground, report; print('fine'); import experiments.curves"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "fine\n" and "pip install matplotlib" in result.stderr
