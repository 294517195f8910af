from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.data.sampling import RandomCropSampler, shuffle_into_batches
from noisy_sed.features.store import Features
from tests.training.helpers import EXTRACTOR


def create_crop_sampler(clip_features, labels, splits):
    dataset = SimpleNamespace(
        features=Features(clip_features), labels=np.array(labels), splits=np.array(splits), extractor=EXTRACTOR
    )
    return RandomCropSampler(dataset, crops_per_clip=1)


def test_shuffle_depends_on_generator_and_drops_partial_batch():
    patch_indices = np.arange(100, 150)
    first, repeated, second = (
        shuffle_into_batches(patch_indices, 16, np.random.default_rng([0, epoch])).patch_indices for epoch in (0, 0, 1)
    )
    assert first.shape == (3, 1, 16)
    assert len(set(first.flat) & set(patch_indices)) == 48
    assert_array_equal(first, repeated)
    assert (first != second).any()


def test_fewer_patches_than_batch_size_are_repeated():
    plan = shuffle_into_batches(np.arange(100, 105), 16, np.random.default_rng(0))
    assert plan.patch_indices.shape == (1, 1, 16)
    assert set(plan.patch_indices.flat) == set(range(100, 105))


@pytest.mark.parametrize(("balance", "expected_fractions"), [(0, [0.25] * 4), (1, [1 / 6] * 3 + [0.5])])
def test_crop_counts_of_active_training_clips_depend_on_balance_and_not_on_length(balance, expected_fractions):
    frame_counts = np.array([16, 17, 900, 40, 30, 30])
    clip_features = [np.zeros((frame_count, 8), np.int16) for frame_count in frame_counts]
    sampler = create_crop_sampler(clip_features, [0, 0, 0, 1, 1, 1], ["train"] * 5 + ["test"])
    indices = sampler.draw_patches(np.arange(6) != 4, balance, np.random.default_rng(0))
    clip_indices, start_frames = sampler.patches.clip_indices[indices], sampler.patches.start_frames[indices]
    assert_allclose(np.bincount(clip_indices), 1024 * np.array(expected_fractions), atol=1)
    assert (start_frames + 16 <= frame_counts[clip_indices]).all()
    assert len(set(start_frames[clip_indices == 2])) > 100


def test_crops_are_weighted_by_loudness():
    features = np.full((1000, 8), -12 * 2048, np.int16)
    features[500:505] = 4 * 2048
    sampler = create_crop_sampler([features], [0], ["train"])
    start_frames = sampler.patches.start_frames[sampler.draw_patches(np.ones(1, bool), 0, np.random.default_rng(0))]
    assert np.mean((start_frames > 484) & (start_frames < 505)) > 0.98
