import numpy as np
import pytest
from scipy import stats

from noisy_sed.errors import InputError
from noisy_sed.metrics import compute_confidence_interval, compute_proportion_interval, equal_error_rate, nist_cost


def test_equal_error_rate_matches_closed_form():
    assert equal_error_rate([1, 2, 3, 4], [0, 0, 1, 1]) == 0
    assert equal_error_rate([1, 1, 1, 1], [0, 0, 1, 1]) == 50
    assert equal_error_rate([1, 2, 3, 5, 4, 6, 7, 8], [0] * 4 + [1] * 4) == 25
    in_set, out_of_set = (stats.norm.ppf((np.arange(count) + 0.5) / count) for count in (3000, 1000))
    rate = equal_error_rate(np.append(in_set, out_of_set + 2), np.arange(4000) >= 3000)
    assert rate == pytest.approx(100 * stats.norm.sf(1), abs=0.1)


def test_equal_error_rate_requires_both_classes():
    with pytest.raises(InputError, match="both"):
        equal_error_rate([1, 2], [0, 0])


def test_nist_cost_matches_worked_examples():
    labels = ["a"] * 4 + ["b", "out_of_set", "out_of_set"]
    assert nist_cost(["a"] * 4 + ["b"] * 3, labels) == pytest.approx(23)
    assert nist_cost(["a"] * 3 + ["b"] * 3 + ["out_of_set"], labels) == pytest.approx(77 * 0.125 + 23 * 0.5)
    assert nist_cost(["a", "a"], ["a", "b"], prior=0.5) == pytest.approx(25)


def test_confidence_interval_matches_scipy():
    values = [3.0, 5.0, 10.0]
    mean, half_width = compute_confidence_interval(values)
    assert (mean - half_width, mean + half_width) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert compute_confidence_interval([4.0]) == (4, None)


@pytest.mark.parametrize("success_count", [0, 300, 500])
def test_proportion_interval_of_independent_clips_matches_wilson(success_count):
    expected = stats.binomtest(success_count, 500).proportion_ci(method="wilson")
    actual = compute_proportion_interval(np.arange(500) < success_count, np.arange(500))
    assert actual == pytest.approx(expected, abs=3e-4)


def test_proportion_interval_covers_mean_of_dependent_clips():
    rng, groups = np.random.default_rng(0), np.arange(300) // 20
    samples = (rng.random(300) < rng.beta(3, 1, 15)[groups] for _ in range(1000))
    low, high = np.transpose([compute_proportion_interval(successes, groups) for successes in samples])
    assert np.mean((low < 0.75) & (high > 0.75)) == pytest.approx(0.95, abs=0.025)
    assert compute_proportion_interval(np.ones(5), np.zeros(5, int)) == (0, 1)
