import numpy as np
from numpy.testing import assert_allclose

from noisy_sed.data.patches import average_by_clip, index_patches
from noisy_sed.tasks import create_task


def test_patch_indices_match_hand_computed_values():
    patches = index_patches([100, 101, 150, 251], 100, 50)
    assert patches.clip_indices.tolist() == [0, 1, 1, 2, 2, 3, 3, 3, 3, 3]
    assert patches.start_frames.tolist() == [0, 0, 1, 0, 50, 0, 50, 100, 150, 151]
    assert patches.tail_mask.tolist() == [0, 0, 1, 0, 1, 0, 0, 0, 0, 1]


def test_clip_probabilities_are_weighted_geometric_mean_of_patch_probabilities():
    logits = np.log([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]]) + np.array([[3], [-1], [0]])
    clip_indices, weights, task = np.array([4, 4, 7]), np.array([2, 0, 5]), create_task(["a", "b"])
    unweighted, weighted = average_by_clip(logits, clip_indices), average_by_clip(logits, clip_indices, weights)
    assert_allclose(task.compute_probabilities(unweighted), [[0.75, 0.25], [0.2, 0.8]])
    assert_allclose(task.compute_probabilities(weighted), [[0.9, 0.1], [0.2, 0.8]])
