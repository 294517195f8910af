"""Measures which frequencies a recording contains."""

import numpy as np

_FFT_SAMPLES, _MAX_FRAMES = 2048, 32
_COMMON_RATES_HZ = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)
_MIN_CUTOFF_RATIO = 1000  # 30 dB within a third of an octave, which is steeper than natural sounds
_MAX_AUDIBLE_HZ = 20000


def estimate_original_rate(samples: np.ndarray, rate_hz: int) -> int:
    """Returns the common sample rate that `samples` were upsampled from, or else their `rate_hz`."""
    frequencies_hz, powers = _compute_spectrum(samples, rate_hz)
    for original_hz in _COMMON_RATES_HZ:
        if 1.15 * original_hz > rate_hz:
            break
        ratios = frequencies_hz / (original_hz / 2)
        # Medians ignore tones, and the lowest range distinguishes a band of noise.
        low, passband, stopband = (
            np.median(powers[(start < ratios) & (ratios < end)])
            for start, end in ((0.1, 0.4), (0.8, 0.92), (1.03, 1.15))
        )
        if min(low, passband) > _MIN_CUTOFF_RATIO * stopband:
            return original_hz
    return rate_hz


def compute_lost_ultrasound(samples: np.ndarray, rate_hz: int, target_rate_hz: int) -> float:
    """Returns the fraction of the power of `samples` that is above both 20 kHz and half of `target_rate_hz`."""
    powers, frequencies_hz = abs(np.fft.rfft(samples.astype(float))) ** 2, np.fft.rfftfreq(len(samples), 1 / rate_hz)
    return float(powers[frequencies_hz > max(_MAX_AUDIBLE_HZ, target_rate_hz / 2)].sum() / (powers.sum() or 1))


def _compute_spectrum(samples: np.ndarray, rate_hz: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frequencies and the mean power of the loudest frames."""
    frames = np.pad(samples, (0, -len(samples) % _FFT_SAMPLES)).reshape(-1, _FFT_SAMPLES)
    frames = frames[np.argsort(abs(frames).max(1))[-_MAX_FRAMES:]]
    powers = np.mean(abs(np.fft.rfft(frames * np.hanning(_FFT_SAMPLES))) ** 2, 0)
    return np.fft.rfftfreq(_FFT_SAMPLES, 1 / rate_hz), powers
