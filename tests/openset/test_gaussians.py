import numpy as np
import pytest
from scipy import stats

from noisy_sed.openset.gaussians import ClassGaussians


def test_log_ratios_match_scipy_with_and_without_leave_one_out():
    rng = np.random.default_rng(0)
    vectors, weights = rng.normal(size=(30, 3)) * [1, 2, 5], rng.uniform(0.1, 1, (30, 2))
    model, centred = ClassGaussians().fit(vectors, weights), vectors - vectors.mean(axis=0)
    total_covariance = np.cov(vectors.T, bias=True)

    def compute_log_ratio(point, weight):
        mean = weight @ centred / (weight.sum() + 1)
        scatter = (weight * (centred - mean).T) @ (centred - mean) + np.outer(mean, mean) + 6 * total_covariance
        logpdf = stats.multivariate_normal.logpdf
        return logpdf(point, mean, scatter / (weight.sum() + 6)) - logpdf(point, cov=total_covariance)

    assert model.compute_log_ratios(vectors)[4, 1] == pytest.approx(compute_log_ratio(centred[4], weights[:, 1]))
    expected = compute_log_ratio(centred[4], weights[:, 1] * (np.arange(30) != 4))
    assert model.compute_log_ratios(vectors, weights)[4, 1] == pytest.approx(expected)
