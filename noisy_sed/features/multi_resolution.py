"""Log-mel features for the network, with descriptors of the waveform at several resolutions."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import soxr
from ml_collections import ConfigDict

from noisy_sed.audio.excerpt import ExcerptCollector, compute_time_scale
from noisy_sed.clips import Clip
from noisy_sed.features import descriptors
from noisy_sed.features.base import ClipFeatures
from noisy_sed.features.spectrogram import Frontend, LogMelExtractor, log_mel

_SEGMENT_COUNT = 8
_MIN_FFT_SAMPLES = 256
_POWER_FLOOR_PER_SAMPLE = 5e-10
_PITCH_RATE_HZ, _PITCH_FFT_SAMPLES, _PITCH_WINDOW_SAMPLES = 8000, 4096, 1024
_PITCH_CLASS_COUNT, _MIN_PITCH_HZ = 24, 50  # quarter tones, so that the tuning is irrelevant


class Resolution(NamedTuple):
    """A trade-off between time and frequency. The durations apply from 4 to 48 kHz, and are scaled beyond."""

    window_s: float
    hop_s: float
    bands: int

    def create_frontend(self, rate_hz: int, low_hz: float = 0.0, high_hz: float | None = None) -> Frontend:
        """Returns the settings for audio at `rate_hz`, from `low_hz` to `high_hz`."""
        window, hop = (
            round(seconds * rate_hz * compute_time_scale(rate_hz)) for seconds in (self.window_s, self.hop_s)
        )
        floor = _POWER_FLOOR_PER_SAMPLE * window
        return Frontend(rate_hz, window, hop, compute_fft_size(window), self.bands, low_hz, high_hz, floor, "hann")


FINE_TIME, MEDIUM, FINE_FREQUENCY = (
    Resolution(0.008, 0.005, 32),
    Resolution(0.032, 0.01, 64),
    Resolution(0.128, 0.032, 192),
)
# Each resolution, and the fraction of the frequency range that it covers.
_VIEWS = {
    "transients": (FINE_TIME, 1.0),
    "harmonics": (FINE_FREQUENCY, 1.0),
    "lower half": (MEDIUM, 0.5),
    "lowest quarter": (FINE_FREQUENCY, 0.25),
}
GENERAL_BLOCKS = tuple(_VIEWS)


def compute_fft_size(window_samples: int) -> int:
    """Returns the power of two that holds `window_samples`, and at least 256, so that narrow bands contain a bin."""
    return max(1 << (window_samples - 1).bit_length(), _MIN_FFT_SAMPLES)


def compute_spectrogram(samples: np.ndarray, rate_hz: int, frontend: Frontend) -> np.ndarray:
    """Returns the `log_mel` of `samples` at `rate_hz`, after resampling and peak normalisation."""
    return np.asarray(log_mel(_resample_and_normalise(samples, rate_hz, frontend.sample_rate_hz), frontend))


def compute_levels(samples: np.ndarray) -> np.ndarray:
    """Returns log10 of the peak and of the root mean square of `samples`."""
    return np.log10(np.array([abs(samples).max(), samples.std(dtype=float)]) + 1e-8).astype(np.float32)


def compute_pitch_classes(samples: np.ndarray, rate_hz: int) -> np.ndarray:
    """Returns the magnitude and the power of `samples` in each quarter tone, summed over the octaves."""
    target_hz, size = min(rate_hz, _PITCH_RATE_HZ), _PITCH_WINDOW_SAMPLES
    padded = np.pad(_resample_and_normalise(samples, rate_hz, target_hz), size // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:: size // 2] * np.hanning(size).astype(np.float32)
    frequencies_hz = np.fft.rfftfreq(_PITCH_FFT_SAMPLES, 1 / target_hz)
    bins = slice(int(np.searchsorted(frequencies_hz, _MIN_PITCH_HZ)), None)
    magnitudes, frequencies_hz = abs(np.fft.rfft(frames, _PITCH_FFT_SAMPLES))[:, bins], frequencies_hz[bins]
    spectrum = np.sqrt(magnitudes.max(1)) @ magnitudes + 1e-12
    pitch_classes = np.rint(_PITCH_CLASS_COUNT * np.log2(frequencies_hz / 440)).astype(int) % _PITCH_CLASS_COUNT
    sums = [
        np.bincount(pitch_classes, spectrum**power / np.sqrt(frequencies_hz), _PITCH_CLASS_COUNT) for power in (1, 2)
    ]
    return np.concatenate([sums[0] / sums[0].sum(), np.sqrt(sums[1] / sums[1].sum())], dtype=np.float32)


def _resample_and_normalise(samples: np.ndarray, rate_hz: int, target_hz: int) -> np.ndarray:
    if rate_hz != target_hz and len(resampled := soxr.resample(samples, rate_hz, target_hz)):
        samples = resampled
    return samples / (abs(samples).max() + np.float32(1e-9))


class MultiResolutionExtractor(LogMelExtractor):
    """Log-mel features, and `waveform_descriptors` of each clip's most salient 10 s.

    The descriptors are named blocks. `data.descriptor_model` selects and weights them.
    """

    cache_key = "multi_resolution 1"

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        self.cache_key += f" {self.spec.loudness_exponent}"
        low_hz, high_hz = self.frontend.low_hz, self.frontend.high_hz or self.sample_rate_hz / 2
        self._frontends = {}
        for name, (resolution, fraction) in _VIEWS.items():
            view_high_hz = low_hz + fraction * (high_hz - low_hz)
            self._frontends[name] = resolution.create_frontend(math.ceil(2 * view_high_hz), low_hz)

    def extract_features(self, clip: Clip) -> ClipFeatures:
        """Decodes `clip` once for both kinds of features."""
        collector, (blocks, source_rate_hz) = (
            ExcerptCollector(self.sample_rate_hz, _SEGMENT_COUNT),
            self.decode_audio(clip),
        )
        values = self.transform_blocks(clip, collector.observe_blocks(blocks))
        return ClipFeatures(values, source_rate_hz, dict(self._generate_blocks(collector.concatenate_segments())))

    def extract_all(
        self, clips: Iterable[Clip], errors: dict[Clip, str], **options: Any
    ) -> Iterator[tuple[Clip, ClipFeatures]]:
        return super().extract_all(clips, errors, is_cpu_bound=True, **options)

    def _generate_blocks(self, samples: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        exponent = self.spec.loudness_exponent
        for name, frontend in self._frontends.items():
            spectrogram = compute_spectrogram(samples, self.sample_rate_hz, frontend)
            yield name, descriptors.compute_descriptors(spectrogram, loudness_exponent=exponent)
            if name == "harmonics":
                yield "spectrum", descriptors.compute_mean_spectrum(spectrogram, exponent)
        yield "pitch classes", compute_pitch_classes(samples, self.sample_rate_hz)
        if not self.config.features.normalise_level:
            yield "level", compute_levels(samples)
