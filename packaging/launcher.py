"""The installed commands.

The scripts import each other by plain names such as `data` and `evaluate`, which an installed
package has no right to claim. So they live in a private folder, which only these commands put on
the import path. Loader workers inherit that path.
"""

import sys
from pathlib import Path


def _use_scripts() -> None:
    sys.path.insert(0, str(Path(__file__).with_name("flat")))


def train_command() -> None:
    _use_scripts()
    import settings
    import train

    for name in ("train", "evaluate"):  # What train.py suggests running next.
        settings._COMMANDS[f"{name}.py"] = str(Path(sys.argv[0]).with_name(f"svdvit-{name}"))
    train.main()


def evaluate_command() -> None:
    _use_scripts()
    import evaluate

    evaluate.main()
