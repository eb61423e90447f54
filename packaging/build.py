"""Builds the wheel's copy of the scripts.

In a checkout they import each other by plain names such as `data`, `evaluate` and `support`, which
an installed package has no right to claim. So in the wheel those live in one private package, and
the import lines are rewritten to say so. Nothing else changes.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PUBLIC = ("rsvd", "svdvit", "weights_convert")
PRIVATE = "(data|evaluate|own_photos|support|train|workflow)"
PACKAGE = "svdvit_scripts"


def rewrite(source: str) -> str:
    source = re.sub(rf"(?m)^from {PRIVATE}\b", rf"from {PACKAGE}.\1", source)
    return re.sub(rf"(?m)^import {PRIVATE}$", rf"from {PACKAGE} import \1", source)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        files = {f"{PACKAGE}/__init__.py": '"""Internal: the svdvit-* commands."""\n'}
        patterns = ("*.py", "support/*.py", "workflow/*.py", "own_photos/*.py")
        for path in (path for pattern in patterns for path in root.glob(pattern)):
            name, source = path.relative_to(root).as_posix(), rewrite(path.read_text("utf-8"))
            if path.parent != root or path.stem not in PUBLIC:
                files[f"{PACKAGE}/{name}"] = source
            elif version != "editable":  # An editable install finds these in the checkout.
                files[name] = source
        for number, (name, source) in enumerate(files.items()):
            (copy := Path(self.scratch.name, str(number))).write_text(source, "utf-8")
            build_data["force_include"][str(copy)] = name
        build_data["force_include"][str(root / "configs")] = f"{PACKAGE}/configs"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
