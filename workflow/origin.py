"""Hashes of the code and the weights that made a run, by which a grid notices older runs.

The variant's own code has a hash apart from the code that all variants share. So someone who adds
a variant, or edits one, makes no other variant's runs out of date.
"""

import ast
import inspect
from types import ModuleType
from typing import Any

import data
import rsvd
import svdvit
import weights_convert
from support import near_duplicates, photo_files, shapes, weight_files
from support.hashes import hash_code, syntax_tree
from workflow import cross_validation, leakage, splits, token_cache

REGISTRIES = ("POOLINGS", "READOUTS", "SELECTIONS")
MODULES = (rsvd, weights_convert, data, photo_files, shapes, near_duplicates)
MODULES += (cross_validation, leakage, splits, token_cache)  # type: ignore[assignment]


def of(variant: str, weights: str, script: ModuleType) -> dict[str, Any]:
    """`script` is train.py, which we can't import from here."""
    shared, own = model_code(variant)
    return {
        "code": hash_code(*shared, *MODULES, script),
        "variant": hash_code(*own),
        "weights": weight_files.digest(weights),
    }


def model_code(variant: str) -> tuple[list[ast.AST], list[ast.AST]]:
    """The definitions in svdvit.py that every variant uses, and those that only this one adds."""
    definitions: dict[str, Any] = {}
    for node in syntax_tree(svdvit).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            definitions[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            definitions[ast.unparse(target)] = node
    # `Config` is left out because a run records its values, and the lists because they only name.
    for name in ("Config", "VARIANTS", *REGISTRIES):
        del definitions[name]

    def reachable(nodes: list[ast.AST]) -> set[str]:
        found: set[str] = set()
        while nodes:
            used = {each.id for each in ast.walk(nodes.pop()) if isinstance(each, ast.Name)}
            nodes += [definitions[name] for name in used & definitions.keys() - found]
            found |= used & definitions.keys()
        return found

    shared = reachable([ast.Name("SVDViT")])
    makers = [getattr(svdvit, registry).get(variant) for registry in REGISTRIES]
    own = [source_of(maker, definitions) for maker in makers if maker]
    added = sorted(reachable(list(own)) - shared)
    return [definitions[name] for name in sorted(shared)], own + [definitions[n] for n in added]


def source_of(maker: Any, definitions: dict[str, Any]) -> ast.AST:
    """The code of a variant's class, which a program may also have defined outside svdvit.py."""
    maker = getattr(maker, "func", maker)  # It may be wrapped in `functools.partial`.
    if inspect.getmodule(maker) is svdvit and maker.__name__ in definitions:
        return definitions[maker.__name__]
    try:
        return syntax_tree(maker)
    except (OSError, TypeError, SyntaxError):  # A class typed at the prompt has no source file.
        return ast.Constant(maker.__name__)
