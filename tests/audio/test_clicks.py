import numpy as np

from noisy_sed.audio.clicks import remove_clicks


def generate_noise():
    return np.random.default_rng(0).normal(0, 0.01, 8000).astype(np.float32)


def test_click_is_interpolated_and_other_samples_are_unchanged():
    expected = generate_noise()
    samples = expected.copy()
    samples[100:103] = 0.99
    expected[100:103] = np.linspace(expected[99], expected[103], 5)[1:-1]
    np.testing.assert_allclose(remove_clicks(samples), expected, atol=1e-7)


def test_ringing_tick_is_kept():
    samples = generate_noise()
    samples[100:200] += np.exp(-np.arange(100) / 30) * np.sin(np.arange(100))
    np.testing.assert_array_equal(remove_clicks(samples.copy()), samples)


def test_impulse_in_digital_silence_is_kept():
    samples = np.eye(1, 1000, 500, dtype=np.float32)[0]
    np.testing.assert_array_equal(remove_clicks(samples.copy()), samples)
