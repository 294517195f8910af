import jax
import numpy as np
from numpy.testing import assert_allclose

from noisy_sed.methods import grouped_eps, smooth_labels


def test_smoothed_labels_match_hand_computed_values():
    assert_allclose(smooth_labels([0, 1, 0, 0], 0.2), [0.05, 0.85, 0.05, 0.05], atol=1e-7)
    assert_allclose(smooth_labels([1, 0], 0.2, np.array([0.25, 0.75])), [0.85, 0.15], atol=1e-7)


def test_grouped_eps_subtracts_delta_for_low_noise_classes():
    low_noise_mask = np.array([True, False])
    eps = grouped_eps(low_noise_mask, 0.15, 0.05)
    assert_allclose(jax.jit(smooth_labels)(np.eye(2), eps), [[0.95, 0.05], [0.1, 0.9]], atol=1e-7)
    assert_allclose(grouped_eps(low_noise_mask, 0.15, -0.05), [0.2, 0.1], atol=1e-7)


def test_soft_targets_sum_to_one_after_per_class_smoothing():
    targets = np.random.default_rng(0).dirichlet(np.ones(5), 32)
    assert_allclose(smooth_labels(targets, np.linspace(0, 0.4, 5)).sum(1), 1, atol=1e-6)
