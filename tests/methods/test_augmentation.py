import jax
import jax.numpy as jnp
import numpy as np
import pytest

from noisy_sed.methods import random_band_shift, random_gain


@pytest.fixture
def patches():
    return jnp.broadcast_to(jnp.arange(20.0), (400, 10, 20)) + 1


def test_random_gain_is_constant_per_patch_and_spans_its_range(patches):
    gains = random_gain(jax.random.key(0), patches, 6) - patches
    assert np.ptp(gains, (1, 2)).max() < 1e-5
    assert (gains.min(), gains.max()) == pytest.approx((-0.6, 0.6), abs=0.02)


def test_random_band_shift_produces_every_shift_in_its_range(patches):
    shifted = random_band_shift(jax.random.key(0), patches, 2)
    expected_frames = {tuple(np.clip(np.arange(20) + shift, 0, 19) + 1) for shift in range(-2, 3)}
    assert {tuple(frame) for frame in np.reshape(shifted, (-1, 20)).tolist()} == expected_frames


@pytest.mark.parametrize("augment_patches", [random_gain, random_band_shift])
def test_augmentation_with_zero_range_is_identity(patches, augment_patches):
    np.testing.assert_array_equal(jax.jit(augment_patches)(jax.random.key(0), patches, 0.0), patches)
