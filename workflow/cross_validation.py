"""`--variant auto`: let the head read the patches only where that clearly beats [CLS] alone.

A readout of the patches helps when classes differ in small parts, as cars do. But most patches show
the background, so it also learns any background that happens to go with a class. Held-out photos
have those same backgrounds, and would not reveal that. So we take the risk only for a clear gain.
"""

import math
from itertools import chain, islice, zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from support.console import say
from support.hardware import Machine
from svdvit import SVDViT
from workflow import token_cache
from workflow.defaults import Values
from workflow.leakage import hashes_by_class

MOST_PHOTOS = 2000  # The work grows with the cube of this.
LEAST_LEAD = 0.03  # A smaller gain in accuracy is not worth the risk.
PENALTIES = (0.1, 1.0)  # Each head gets the better of these.


def wins(s: Values, model: SVDViT, learn: data.Split, machine: Machine) -> bool:
    """Whether `model`'s readout beats [CLS] on the training photos, by more than noise."""
    in_turns = chain.from_iterable(zip_longest(*hashes_by_class(learn).values()))
    names = {digest: name for name, digest in learn.by_name().items()}
    sample = learn.subset([names[digest] for digest in islice(filter(None, in_turns), MOST_PHOTOS)])
    photos = data.Photos(sample, s["image_size"], s["crop"])
    rows = token_cache.features(s, model.to(machine.device), photos, machine).rows
    labels = torch.tensor(sample.labels)
    plain, wide = (right_when_left_out(x, labels) for x in (rows[:, : s["dim"]], rows))

    # McNemar's test: if the heads were equally good, each would win half of the photos on which
    # they differ, and the lead would have a standard deviation of the root of that number.
    won, lost = int((wide & ~plain).sum()), int((plain & ~wide).sum())
    clear = won - lost > max(2 * math.sqrt(won + lost), LEAST_LEAD * len(labels))
    choice = "whitened, which reads the patches" if clear else "cls, since that is no clear gain"
    say(
        f"In cross-validation, [CLS] alone gets {plain.float().mean():.1%}, and "
        f"{wide.float().mean():.1%} with the patches. Using --variant {choice}."
    )
    return clear


def right_when_left_out(features: Tensor, labels: Tensor) -> Tensor:
    """For each photo, whether a linear head that is fitted to all the others gets it right.

    The head is ridge regression, for which leave-one-out cross-validation needs no refitting. With
    A = (F Fᵀ + penalty I)⁻¹ and one-hot targets Y, the prediction for photo i is Yᵢ - (A Y)ᵢ / Aᵢᵢ.
    """
    gram, targets = (features @ features.T).double(), F.one_hot(labels).double()
    results = []
    for penalty in PENALTIES:
        inverse = torch.linalg.inv(gram + penalty * torch.eye(len(gram)))
        predictions = targets - inverse @ targets / inverse.diagonal()[:, None]
        results.append(predictions.argmax(dim=1) == labels)
    return max(results, key=lambda right: int(right.sum()))
