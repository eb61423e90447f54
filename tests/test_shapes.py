from collections import Counter

import numpy as np
import torch

import data
import evaluate
from support.shapes import TINTS, draw_shape


def test_a_shapes_mask_covers_exactly_its_stripes():
    train, test = data.load("shapes")
    assert not set(train.sources) & set(test.sources)
    assert Counter(test.labels) == dict.fromkeys(range(4), 250)
    for seed in range(20):
        image, mask = map(np.asarray, draw_shape(seed))
        assert np.array_equal(image, train.picture(seed))
        assert (
            len(np.unique(image[mask > 0], axis=0)) == 2 < len(np.unique(image[mask == 0], axis=0))
        )


def test_a_decoys_tint_gives_the_class_away_in_training_alone():
    def share_by_tint(split):
        """How often the background's mean colour is nearest to the class's usual tint."""
        right = []
        for i in range(400):
            plain, mask = map(np.asarray, draw_shape(split.sources[i][0]))
            added, outside = np.asarray(split.picture(i)) - plain / 2, mask == 0
            tint = np.abs(2 * added[outside].mean(0) - TINTS).sum(1).argmin()
            right.append(tint == split.labels[i])
            assert ("usual" in split.names[i]) == right[-1]
        return np.mean(right)

    train, test = data.load("decoys")
    assert share_by_tint(train) > 0.88 and share_by_tint(test) == 0.25
    assert not {seed for seed, _ in train.sources} & {seed for seed, _ in test.sources}
    groups = evaluate.score(torch.zeros(len(test), 4), test)["groups"]
    assert (len(groups), groups["*/usual"]["count"], groups["*/other"]["count"]) == (10, 500, 1500)
