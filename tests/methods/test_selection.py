import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from noisy_sed.methods import keep_mask, loss_threshold, masked_mean


def compute_kept_mean(losses, m):
    return masked_mean(losses, keep_mask(losses, m=m))


@pytest.mark.parametrize(("percentile", "rejected_count"), [(100, 0), (99, 1), (96, 3), (93, 5)])
def test_percentile_threshold_rejects_published_counts(percentile, rejected_count):
    losses = np.random.default_rng(0).permutation(64)
    assert_array_equal(keep_mask(losses, percentile=percentile), losses < 64 - rejected_count)


@given(st.integers(0, 2**31), st.integers(1, 200), st.integers(1, 200))
def test_thresholds_match_numpy_on_masked_losses_with_ties(seed, subset_size, half_percents):
    rng, compute_threshold = np.random.default_rng(seed), jax.jit(loss_threshold)
    losses, subset_mask = rng.integers(50, size=200).astype(np.float32), rng.permutation(200) < subset_size
    expected = np.sort(losses[subset_mask])[half_percents * (subset_size - 1) // 200]
    assert compute_threshold(losses, percentile=half_percents / 2, where=subset_mask) == expected
    assert compute_threshold(losses, m=0.5, where=subset_mask) == losses[subset_mask].max() / 2


def test_masked_mean_averages_kept_losses_without_gradient_through_mask():
    value, gradient = jax.value_and_grad(compute_kept_mean)(jnp.array([1.0, 10.0, 3.0, 9.5]), 0.93)
    assert value == 2
    assert_array_equal(gradient, [0.5, 0, 0.5, 0])


def test_masked_mean_and_gradient_are_zero_when_all_losses_are_rejected():
    value, gradient = jax.value_and_grad(compute_kept_mean)(jnp.ones(4), 0.5)
    assert value == 0
    assert_array_equal(gradient, 0)


def test_nan_loss_is_not_rejected():
    assert np.isnan(compute_kept_mean(jnp.array([1.0, np.nan]), 0.9))
