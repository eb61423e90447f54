"""What a model is called in every report: its variant, and the options of it that were changed."""

import ast
from functools import cache
from typing import Any

import svdvit
from svdvit import Config
from weights_convert import SHAPE
from workflow import origin


def options() -> set[str]:
    """The fields of `Config` that belong to the method, with any that a user has added."""
    return vars(Config()).keys() - {"variant", "image_size", "num_classes", *SHAPE}


def has_layer(variant: str) -> bool:
    return variant in svdvit.POOLINGS or variant in svdvit.SELECTIONS


@cache
def ignored(variant: str) -> frozenset[str]:
    """The options that this variant's code never reads. If we lack its code, it may read any."""
    if variant not in ("cls", "cls8", "auto", *svdvit.READOUTS) and not has_layer(variant):
        return frozenset()
    shared, own = origin.model_code("whitened" if variant == "auto" else variant)
    # The shared code reads `rank` only to draw pictures, and `layer` only for some variants.
    used = attributes(own) | attributes(shared) - {"rank", "layer"}
    if variant.startswith("spc"):  # These share one class, which holds both additions.
        used -= {
            name for name in ("ssva_tokens", "idrsvd_dim") if name.split("_")[0] not in variant
        }
    return frozenset(options() - used - ({"layer"} if has_layer(variant) else set()))


def attributes(code: list[ast.AST]) -> set[str]:
    """Each name that follows a dot, as `rank` does in `config.rank`, unless it follows `self`."""
    found = (node for tree in code for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if ast.unparse(node.value) != "self"}


def label(settings: dict[str, Any]) -> str:
    """Such as "spc" or "spc rank=4". The layer is left out, since reports show it by itself."""
    names = settings.keys() & options() - ignored(settings["variant"]) - {"layer"}
    if settings.get("freeze", 0) >= settings.get("depth", Config.depth):
        names -= {"stop_gradient"}  # With every block frozen, that is the default.
    changed = [name for name in sorted(names) if settings[name] != getattr(Config, name, None)]
    return " ".join([settings["variant"], *(word(name, settings[name]) for name in changed)])


def word(name: str, value: Any) -> str:
    return name if value is True else f"{name}={value}"
