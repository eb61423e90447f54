"""How close is the randomized SVD to the exact one, on real tokens?

    python -m experiments.fidelity --dataset cub [--checkpoint C ...]

Each model's own SPC decomposes the tokens of some training images, and a full SVD in float64
is the reference. It also counts how often each sign rule flips when the crop grows by one pixel.
"""

import argparse
from statistics import median

import torch
from torch import Tensor

import data
from experiments import subjects
from rsvd import SIGN_RULES, rsvd
from support.console import show
from support.errors import InputError, plain_errors
from support.tables import table
from svdvit import SPC, SVDViT


def _accuracy(u: Tensor, x: Tensor) -> list[str]:
    u, x = u.double(), x.double()
    exact, s, _ = torch.linalg.svd(x, full_matrices=False)
    rank = u.shape[-1]
    energy = ((u.mT @ x) ** 2).sum((1, 2)) / (s[:, :rank] ** 2).sum(1)
    cosines = (u * exact[..., :rank]).sum(1).abs()  # (images, rank)
    return [
        f"{100 * energy.min():.3f}%",
        " ".join(f"{median(c.tolist()):.3f}" for c in cosines.T),
        f"{(u.mT @ u - torch.eye(rank)).abs().max():.0e}",
    ]


def _flips(x: Tensor, nudged: Tensor, sketch: Tensor, rule: str) -> float:
    """Among vectors that stay recognizable, the share that come back with the other sign."""
    before, after = (rsvd(tokens, 8, sketch=sketch, signs=rule)[0] for tokens in (x, nudged))
    cosines = (before * after).sum(1)
    return float((cosines[cosines.abs() > 0.9] < 0).float().mean())


@plain_errors()
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare the randomized SVD with the exact one.")
    add = parser.add_argument
    add("--dataset", default="cub", help="as in train.py (default: cub)")
    add("--data-dir", default="data", help="as in train.py (default: data)")
    add("--count", type=int, default=128, help="how many images (default: 128)")
    add("--checkpoint", action="extend", nargs="+", help="models (default: pretrained, layer 11)")
    subjects.add_weights_flag(parser)
    args = parser.parse_args(argv)
    if args.count < 1:
        raise InputError("--count must be above 0.")
    split = data.load(args.dataset, args.data_dir)[0]
    chosen = range(0, len(split), max(1, len(split) // args.count))[: args.count]

    def tokens(model: SVDViT, crop: float) -> Tensor:
        batches = data.Loader(data.Photos(split, model.config.image_size, crop), chosen, 4).epoch()
        blocks = torch.nn.Sequential(*model.blocks[: model.config.layer])
        return torch.cat([blocks(model.embed(images)) for images, _ in batches])

    rows = []
    for subject in subjects.load(args.checkpoint, args.weights, variant="spc"):
        spc, c = subject.model.spc, subject.model.config
        if not isinstance(spc, SPC) or c.normalize:
            raise InputError(f"{subject.name} takes no SVD of its raw tokens between two blocks.")
        x = tokens(subject.model, subject.model.crop)
        modules = {
            str(subject.checkpoint["settings"]["seed"]) if subject.checkpoint else "untrained": spc
        }
        if spc.idrsvd is not None:  # Its sketch holds a product with X before it learns anything.
            torch.manual_seed(0)
            modules["untrained"] = SPC(c).eval()
        for seed, module in modules.items():
            figures = _accuracy(module.singular_vectors(x), x)
            rows.append([c.variant, seed, str(c.sketch_size), str(c.iterations), *figures])
    header = ["Model", "Seed", "Columns", "Iterations", "Energy, worst image"]
    header += ["Median cosine of each vector", "Largest error in U^T U"]
    show(f"{len(chosen)} training images.\n\n{table(header, rows)}")

    if not args.checkpoint:
        nudged = tokens(subject.model, 225 / 256)
        flips = [[rule, f"{_flips(x, nudged, module.sketch, rule):.1%}"] for rule in SIGN_RULES]
        print(table(["Sign rule", "Vectors that flip"], flips))


if __name__ == "__main__":
    main()
