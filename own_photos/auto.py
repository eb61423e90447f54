"""`--variant auto`: let the head read the patches only where that clearly beats [CLS] alone.

A readout of the patches helps when classes differ in small parts, as cars do. But most patches show
the background, so it also learns any background that happens to go with a class. Held-out photos
have those same backgrounds, and would not reveal that. So we take the risk only for a clear gain.
"""

import math
from collections import defaultdict
from itertools import chain, zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

import data
import weights_convert
from support.console import say
from support.hardware import Machine
from workflow import defaults, token_cache
from workflow.runs import Start
from workflow.settings import Settings
from workflow.splits import Division

MOST_PHOTOS = 2000  # The work grows with the cube of this.
LEAST_LEAD = 0.03  # A smaller gain in accuracy is not worth the risk.
PENALTIES = (0.1, 1.0)  # Each head gets the better of these.


def choose(start: Start, photos: Division, machine: Machine) -> Settings:
    """The settings of `whitened` if it wins in cross-validation, and otherwise those of `cls`."""
    plain, wide = (
        Settings(**defaults.merge(defaults.as_choice(start.given, variant), start.weights))
        for variant in ("cls", "whitened")
    )
    return wide if wins(wide, start, photos, machine) else plain


def wins(s: Settings, start: Start, photos: Division, machine: Machine) -> bool:
    """Whether the readout beats [CLS] on the training photos, by more than noise."""
    sample = one_version_of_each(photos)
    config = s.model_config(len(sample.classes), len(photos.learn))
    torch.manual_seed(s.seed)
    model = weights_convert.build(config, start.weights).to(machine.device)
    rows = token_cache.features(s, model, data.Photos(sample, s.image_size, s.crop), machine).rows
    labels = torch.tensor(sample.labels)
    plain, wide = (right_when_left_out(x, labels) for x in (rows[:, : s.dim], rows))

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


def one_version_of_each(photos: Division) -> data.Split:
    """The photos to cross-validate on, from each class in turn. A photo's versions must be left out
    with it, or they would give its class away, and so we take only one of them."""
    learn, by_class = photos.learn, defaultdict[int, dict[str, str]](dict)
    for digest, label, name in sorted(zip(learn.hashes, learn.labels, learn.names, strict=True)):
        by_class[label].setdefault(photos.originals.get(digest, digest), name)
    in_turns = chain.from_iterable(zip_longest(*(names.values() for names in by_class.values())))
    return learn.subset(list(filter(None, in_turns))[:MOST_PHOTOS])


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
