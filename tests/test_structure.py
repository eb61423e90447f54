"""Who may import whom, and no file uses another's underscore names."""

import ast
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

PATHS = [p for folder in ("", "support", "experiments") for p in (ROOT / folder).glob("*.py")]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PATHS
}


def running(node):
    """Every node but those that only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running(child)


def imports(tree):
    names = set()
    for node in running(tree):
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
def test_support_imports_no_script_but_svdvit(name):
    scripts = {other for other in TREES if "." not in other}
    assert imports(TREES[name]) & scripts <= {"svdvit"}


def test_only_annotations_are_excused():
    source = "if TYPE_CHECKING:\n import data\ndef f():\n if x:\n  import train"
    assert imports(ast.parse(source)) == {"train"}
