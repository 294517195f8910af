import numpy as np

from noisy_sed.features.descriptors import compute_descriptors

SCALE = 1 / 2048  # from stored int16 to log10 power


def generate_rising_ripple():
    frame_indices, band_indices = np.mgrid[:200, :96]
    return np.int16(4000 * np.sin((band_indices - frame_indices / 2) / 3))


def test_mean_spectrum_ignores_trailing_silence():
    log_power = np.random.default_rng(0).integers(0, 8000, (200, 96), np.int16)
    padded = np.pad(log_power, [(0, 100), (0, 0)], constant_values=-32000)
    expected = log_power.reshape(200, 24, 4).mean((0, 2)) * SCALE
    np.testing.assert_allclose(compute_descriptors(padded, SCALE)[:24], expected, atol=0.05)


def test_descriptors_are_more_sensitive_to_time_reversal_than_to_time_shift():
    ripple = generate_rising_ripple()
    original, time_reversed, shifted = (
        compute_descriptors(values, SCALE) for values in (ripple, ripple[::-1], ripple[10:])
    )
    assert np.linalg.norm(original - time_reversed) > 2 * np.linalg.norm(original - shifted)


def test_long_clip_is_reduced_to_its_loudest_frames():
    loud_frames = np.tile(generate_rising_ripple(), (6, 1))[:1024]
    long_clip = np.concatenate([np.full((128 * 500, 96), -20000, np.int16), loud_frames])
    np.testing.assert_array_equal(compute_descriptors(long_clip, SCALE), compute_descriptors(loud_frames, SCALE))
