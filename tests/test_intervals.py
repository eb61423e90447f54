import numpy as np
import pytest
import scipy.stats

from experiments.intervals import _t, mean_interval


@pytest.mark.parametrize("freedom", [1, 2, 4, 30, 533, 25249])
def test_t_matches_scipy(freedom):
    assert _t(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-3)


def test_one_seed_gives_the_ordinary_interval():
    values = np.random.default_rng(0).normal(size=30)
    mean, half = mean_interval(values)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (mean - half, mean + half) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("by_seed, by_image", [(0, 0), (0.05, 0.5), (0.5, 0), (0, 1.5), (0.15, 1)])
def test_coverage_on_simulated_models(seeds, by_seed, by_image):
    """A model gets an image right when skill + luck beats its difficulty. All of these are
    Gaussian, so the true accuracy is known."""
    rng, images, trials = np.random.default_rng(0), 400, 1000
    spread = np.sqrt(1 + by_seed**2 + by_image**2 + 0.25)
    truth = scipy.stats.norm.cdf(0.7 / spread) - scipy.stats.norm.cdf(0.5 / spread)
    covered = 0
    for _ in range(trials):
        difficulty = rng.normal(size=images)
        a, b = (
            skill
            + by_seed * rng.normal(size=(seeds, 1))
            + by_image * rng.normal(size=images)
            + 0.5 * rng.normal(size=(seeds, images))
            > difficulty
            for skill in (0.7, 0.5)
        )
        mean, half = mean_interval(a.astype(float) - b)
        covered += abs(mean - truth) <= half
    assert 0.93 <= covered / trials <= 0.99
