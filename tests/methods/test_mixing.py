import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from noisy_sed import methods

INPUTS = np.random.default_rng(0).normal(0, 3, (32, 5)).astype(np.float32)
compiled_mixup = jax.jit(methods.mixup)


def test_mix_matches_hand_computed_values():
    batch, partners = (np.array([[4.0], [8.0]]), np.eye(2)), (np.array([[0.0], [4.0]]), np.eye(2)[::-1])
    inputs, targets = methods.mix(batch, partners, np.array([0.25, 1.0]))
    assert_array_equal(inputs, [[1], [8]])
    assert_array_equal(targets, [[0.25, 0.75], [0, 1]])


def test_intra_batch_mixup_applies_same_weights_and_permutation_to_inputs_and_targets():
    inputs, targets = compiled_mixup(jax.random.key(0), (INPUTS, np.eye(32)), 2.0, enabled=True)
    assert_allclose(inputs, np.asarray(targets) @ INPUTS, atol=1e-5)
    example_indices, partner_indices = np.nonzero(np.asarray(targets) * (1 - np.eye(32)))
    assert len(set(example_indices)) == len(set(partner_indices)) == len(example_indices) > 24


@pytest.mark.parametrize(("alpha", "enabled"), [(2.0, False), (0.0, True)])
def test_mixup_is_identity_when_disabled_or_alpha_is_zero(alpha, enabled):
    assert_array_equal(compiled_mixup(jax.random.key(0), (INPUTS, np.eye(32)), alpha, enabled=enabled)[0], INPUTS)


def test_inter_batch_mixup_draws_beta_weight_per_example():
    ones = np.ones((4000, 1))
    weights, targets = compiled_mixup(jax.random.key(1), (ones, ones), 0.4, (0 * ones, 0 * ones))
    assert_array_equal(weights, targets)
    assert stats.kstest(weights[:, 0], stats.beta(0.4, 0.4).cdf).pvalue > 0.01
