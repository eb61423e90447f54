from collections import Counter

import numpy as np

import data
from support.shapes import draw_shape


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
