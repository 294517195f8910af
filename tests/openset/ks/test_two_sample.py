import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from noisy_sed.openset import ecdf, ks_statistic, ks_test

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:scipy")  # p-values of tiny samples


@given(st.lists(st.integers(0, 6), min_size=9, max_size=9), st.lists(st.integers(0, 6), min_size=5, max_size=5))
def test_statistic_and_ecdf_match_scipy(first, second):
    first, second, points = np.array(first), np.array(second), np.arange(-1, 8)
    assert ks_statistic(first, second) == pytest.approx(stats.ks_2samp(first, second).statistic, abs=1e-6)
    np.testing.assert_allclose(ecdf(first, points), stats.ecdf(first).cdf.evaluate(points), atol=1e-6)


def test_decision_and_critical_value_match_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 200))
    for shift in (0, 0.8):
        result = ks_test(first, second + shift)
        assert bool(result.differ) == (stats.ks_2samp(first, second + shift).pvalue < 0.05) == (shift > 0)
    assert result.critical_value == pytest.approx(stats.kstwobign.isf(0.05) * (2 / 200) ** 0.5, rel=1e-4)


def test_statistic_propagates_nan_under_vmap():
    samples = np.array([[1.0, 2.0], [5.0, 6.0], [1.0, np.nan]])
    np.testing.assert_array_equal(jax.vmap(ks_statistic, (0, None))(samples, samples[0]), [0, 1, np.nan])
