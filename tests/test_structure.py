"""Who may import whom, and no file uses another's underscore names."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

PATHS = [p for folder in ("", "support", "experiments") for p in (ROOT / folder).glob("*.py")]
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


def test_the_layers():
    graph = {name: imports(tree) & TREES.keys() for name, tree in TREES.items()}
    TopologicalSorter(graph).prepare()  # It raises on a cycle.
    assert (graph["rsvd"], graph["svdvit"]) == (set(), {"rsvd"})
    for name, used in graph.items():
        if not name.startswith("experiments"):
            assert not any(other.startswith("experiments") for other in used), name
            assert name == "train" or not used & {"train", "evaluate"}, name


@pytest.mark.parametrize("name", [name for name in sorted(TREES) if name.startswith("support")])
def test_support_imports_no_script_even_for_an_annotation(name):
    scripts = {other for other in TREES if "." not in other}
    assert imports(TREES[name]) & scripts == set()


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


def test_a_study_that_draws_nothing_needs_no_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; from experiments import "
    code += "benchmark, fidelity, foreground, report; print('fine'); import experiments.curves"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "fine\n" and "pip install matplotlib" in result.stderr
