"""Does decoding a large JPEG at a reduced size change a trained model's answers?

    python -m experiments.decoding ckpt.pt

Some of the run's test photos are enlarged to 12 megapixels, and classified twice in float32: as
evaluate.py reads them, and from all of their pixels. We take the largest change in a probability.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median_low

import torch

import data
from evaluate import photos_to_score
from experiments.loader import enlarged
from support.console import plain_errors, progress
from svdvit import load_checkpoint, preprocess


@plain_errors()
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Measure what reduced JPEG decoding changes.")
    parser.add_argument("checkpoint", help="a ckpt.pt that train.py wrote")
    parser.add_argument("--count", type=int, default=40, help="how many photos (default: 40)")
    args = parser.parse_args(argv)
    if (count := args.count) < 1:
        raise ValueError("--count must be above 0.")
    model, saved = load_checkpoint(args.checkpoint)
    size, crop = model.config.image_size, saved["settings"]["crop"]
    split, shifts = photos_to_score(saved, "test"), []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "large.jpg")
        reduced = data.Photos(data.Split([path], [0], [], [path.name]), size, crop)
        for i in progress(range(0, len(split), max(1, len(split) // count))[:count], "photos"):
            photo = split.picture(i)
            factor = (12e6 / photo.width / photo.height) ** 0.5
            large = enlarged(photo, (round(factor * photo.width), round(factor * photo.height)))
            large.save(path, quality=90)
            both = [reduced[0, None][0], preprocess(data.read_image(path), size, crop)]
            shifts.append(model(torch.stack(both)).softmax(1).diff(dim=0).abs().max())
    print(
        f"On {len(shifts)} photos, a probability moves by {median_low(shifts):.4f} for the median "
        f"photo, and by at most {max(shifts):.4f}."
    )


if __name__ == "__main__":
    main()
