"""Draw a run's loss and accuracy, epoch by epoch.

python -m experiments.curves runs/demo [MORE RUNS] --out curves.png
"""

import argparse
import json
from pathlib import Path

from experiments import records
from experiments.pictures import Figure
from support.console import show
from support.errors import plain_errors
from support.files import user_path


def _name(folder: Path) -> str:
    settings = records.stored_settings(folder)
    return f"{records.label(settings)}, seed {settings['seed']}"


def _figure(folders: list[Path]) -> Figure:
    figure = Figure(figsize=(8, 3.4 + len(folders) / 12), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    for folder in folders:
        path = folder / "metrics.jsonl"
        if not path.is_file():
            raise FileNotFoundError(f"{folder} has no metrics.jsonl. Give a run's folder.")
        history = [json.loads(line) for line in path.read_bytes().splitlines()]
        for axis, key in (loss, "loss"), (accuracy, "top1"):
            known = [epoch for epoch in history if epoch.get(key) is not None]
            axis.plot([e["epoch"] for e in known], [e[key] for e in known], ".-")
    for axis, title in (loss, "Training loss"), (accuracy, "Top-1 on the scored images (%)"):
        axis.set(title=title, xlabel="epoch")
        axis.locator_params(axis="x", integer=True)
    names = [_name(folder) for folder in folders]
    if len(set(names)) < len(names):  # They differ in their recipe, so we go by their folders.
        names = [folder.resolve().name[-30:] for folder in folders]
    for text in figure.legend(loss.lines, names, loc="outside lower center", ncols=3).texts:
        text.set_parse_math(False)
    return figure


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw runs' loss and accuracy curves.")
    parser.add_argument("runs", nargs="+", type=user_path, help="folders that train.py wrote")
    parser.add_argument("--out", type=user_path, required=True, help="the new picture (required)")
    args = parser.parse_args(argv)
    figure = _figure(args.runs)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=100)
    show(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
