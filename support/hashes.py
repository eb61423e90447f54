"""Hashes of files and of code, by which we notice that either has changed."""

import ast
import hashlib
import inspect
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np


def hash_file(path: Path, algorithm: str) -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def hash_of(source: Any) -> str:
    """The hash of a file's contents, of an array of pixels, or of a drawn shape's seed."""
    if isinstance(source, Path):
        return hash_file(source, "sha256")[:32]
    return hashlib.sha256(np.array(source).tobytes()).hexdigest()[:32]


def hash_code(*parts: Any) -> str:
    """The hash of some modules, classes, functions or syntax trees. Comments, docstrings, layout
    and the version of Python make no difference to it."""
    text = f"[{', '.join(map(outline_text, parts))}]"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache  # The code of a running program doesn't change, so we read each part only once.
def outline_text(part: Any) -> str:
    return ascii(outline(part if isinstance(part, ast.AST) else syntax_tree(part)))


@cache
def syntax_tree(code: Any) -> ast.Module:
    return ast.parse(textwrap.dedent(inspect.getsource(code)))


def outline(node: Any) -> Any:
    """A syntax tree as nested lists. `ast.dump` and `ast.unparse` differ between versions of
    Python, which add fields that are empty in older code. So we leave out every empty field."""
    if isinstance(node, list):
        return [outline(item) for item in node if not is_filler(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, outline(value)) for name, value in ast.iter_fields(node)]
    return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]


def is_filler(node: Any) -> bool:
    """Whether this is a docstring, or the empty text that Python 3.12.1 adds inside f-strings."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Constant) and node.value == ""
