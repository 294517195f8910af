import numpy as np
import pytest
from scipy import stats

from noisy_sed.openset.prevalence import estimate_class_weights, estimate_prevalence


def compute_normal_quantiles(count):
    return stats.norm.ppf((np.arange(count) + 0.5) / count)


@pytest.mark.parametrize("fraction", [0, 0.05, 0.23, 0.5])
def test_estimate_matches_known_mixture(fraction):
    outlier_count = round(2000 * fraction)
    scores = np.append(compute_normal_quantiles(2000 - outlier_count), compute_normal_quantiles(outlier_count) + 4)
    estimate = estimate_prevalence(np.append(compute_normal_quantiles(3000), scores), np.ones(3000))
    assert estimate.significant_value == pytest.approx(fraction, abs=0.005)


def test_standard_error_bounds_false_positive_rate():
    rng = np.random.default_rng(0)
    estimates = [estimate_prevalence(rng.normal(size=800), np.ones(500)) for _ in range(200)]
    assert np.mean([estimate.significant_value > 0 for estimate in estimates]) < 0.07


def test_class_weights_match_ratio_of_proportions_despite_confusion():
    rng = np.random.default_rng(0)
    classes = np.append(np.arange(6000) % 3, rng.choice(3, 6000, p=[0.6, 0.3, 0.1]))
    predictions = np.where(rng.random(12_000) < 0.2, (classes + 1) % 3, classes)
    weights = estimate_class_weights(rng.normal(size=12_000) + predictions, predictions, classes[:6000])
    np.testing.assert_allclose(weights, [1.8, 0.9, 0.3], atol=0.08)
