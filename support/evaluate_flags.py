"""The flags of evaluate.py."""

import argparse

from support import evidence_picture, hardware, predictions
from support.errors import UserError
from support.files import user_path


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Score a checkpoint, or classify photos with it.")
    add = parser.add_argument
    add("checkpoint", help="a ckpt.pt that train.py wrote, or its folder")
    add("images", nargs="*", help="photos or folders to classify (default: score the test images)")
    add("--dataset", help="a data set or folder to score (default: the run's)")
    add("--data-dir", help="where the named data sets live (default: the run's)")
    add("--split", choices=("test", "val"), default="test", help="what to score (default: test)")
    add("--top", type=int, default=1, help="guesses to give for each photo (default: 1)")
    add("--csv", type=user_path, help="also write a row per photo to this file (default: none)")
    add("--picture", type=user_path, help="draw the evidence in this .png file (default: none)")
    add("--json", action="store_true", help="print JSON (default: text)")
    add("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps (default: auto)")
    add("--precision", choices=hardware.PRECISIONS, help="(default: the run's, if it is native)")
    add("--micro-batch", type=int, default=16, help="images per forward pass (default: 16)")
    add("--workers", type=int, help="loader processes (default: as train.py)")
    args = parser.parse_intermixed_args(argv)
    if min(args.micro_batch, args.top) < 1 or (args.workers or 0) < 0:
        raise UserError("--micro-batch and --top must be above 0, and --workers 0 or more.")
    if args.csv:
        predictions.check_csv(args.csv)
    if args.picture:
        evidence_picture.check(args.picture)
    return args
