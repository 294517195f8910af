import numpy as np
from numpy.testing import assert_array_equal

from noisy_sed.methods import prune


def test_two_pruning_rounds_match_hand_computed_values():
    patch_losses, clip_indices = np.array([1.0, 9, 4, 2, 2, 8, 0.5]), np.array([0, 0, 1, 2, 2, 3, 4])
    active_mask, clip_losses = prune(patch_losses, clip_indices, np.ones(5, bool), percentile=80)
    assert_array_equal(clip_losses, [5, 4, 2, 8, 0.5])
    assert_array_equal(active_mask, [1, 1, 1, 0, 1])
    assert_array_equal(prune(patch_losses, clip_indices, active_mask, m=0.7)[0], [0, 0, 1, 0, 1])
