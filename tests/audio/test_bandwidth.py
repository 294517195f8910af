import numpy as np
import pytest
import soxr
from scipy import signal

from noisy_sed.audio.bandwidth import compute_lost_ultrasound, estimate_original_rate

NOISE = np.random.default_rng(0).normal(0, 0.1, 44100)


@pytest.mark.parametrize("original_hz", [8000, 16000, 22050, 44100])
def test_original_rate_of_upsampled_16_bit_noise_is_found(original_hz):
    samples = np.rint(soxr.resample(NOISE, original_hz, 44100) * 2**15) / 2**15
    assert estimate_original_rate(samples, 44100) == original_hz


def test_muffled_sound_and_tone_are_not_upsampled():
    muffled = signal.sosfilt(signal.butter(4, 3000, fs=44100, output="sos"), NOISE)
    tone = np.sin(2 * np.pi * 3400 * np.arange(44100) / 44100) + NOISE / 1000
    assert [estimate_original_rate(samples, 44100) for samples in (muffled, tone)] == [44100, 44100]


@pytest.mark.parametrize(("target_hz", "expected"), [(8000, 0.8), (44100, 0.8), (96000, 0.0)])
def test_lost_ultrasound_is_fraction_of_power(target_hz, expected):
    phases = 2 * np.pi * np.arange(19200) / 192000
    samples = np.sin(10000 * phases) + 2 * np.sin(40000 * phases)
    assert compute_lost_ultrasound(samples, 192000, target_hz) == pytest.approx(expected, abs=1e-6)
