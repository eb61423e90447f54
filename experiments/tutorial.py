"""Run the tutorial's code, and write its figures and printed output back into the docs.

python -m experiments.tutorial [--out FOLDER]
"""

import argparse
import io
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from experiments import pictures
from support.console import show
from support.errors import plain_errors
from support.files import atomic, user_path

DOCS = Path(__file__).parent.parent / "docs"
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.DOTALL)


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Redraw the tutorial from its own code.")
    parser.add_argument("--out", type=user_path, default=DOCS, help="(default: docs)")
    out = parser.parse_args(argv).out
    pictures.folder = out / "tutorial"
    names: dict[str, Any] = {}

    def run(block: re.Match[str]) -> str:
        with redirect_stdout(io.StringIO()) as printed:
            exec(block[1], names)
        code = f"```python\n{block[1]}```\n"
        return f"{code}\n```text\n{printed.getvalue()}```\n" if printed.getvalue() else code

    for name in ("tutorial.md", "tutorial-beyond.md"):
        names.clear()  # Each page must run by itself.
        page = BLOCK.sub(run, (DOCS / name).read_text("utf-8"))
        with atomic(out / name) as file:
            file.write(page.encode())
        show(f"Wrote {out / name} and its figures")


if __name__ == "__main__":
    main()
