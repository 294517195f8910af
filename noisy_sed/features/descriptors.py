"""Spectral and modulation statistics of a clip. They are independent of labels, so they cannot memorise one."""

import functools
from collections.abc import Iterator

import numpy as np

from noisy_sed.features.base import DEFAULT_LOUDNESS_EXPONENT, compute_loudness_weights

_SEGMENT_FRAMES, _MAX_SEGMENTS = 128, 8
_DYNAMIC_RANGE_LOG10 = 8  # 80 dB below the peak, so that digital silence is not an outlier
_SPECTRUM_RANGE_LOG10 = 6
_TIME_SCALES, _BAND_SCALES = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8)
_LOG_EPSILON = 0.01


def compute_descriptors(
    spectrogram: np.ndarray, scale: float = 1.0, loudness_exponent: float = DEFAULT_LOUDNESS_EXPONENT
) -> np.ndarray:
    """Summarises a spectrogram, weighting its frames by loudness.

    Args:
      spectrogram: Shape `[frame_count, band_count]`.
      scale: The factor from `spectrogram` to log10 power.
      loudness_exponent: As in `compute_loudness_weights`.

    Returns:
      A float32 vector, of size 400 for 96 bands.
    """
    levels, weights = select_weighted_frames(spectrogram, scale, loudness_exponent)
    parts = (
        *_compute_spectral_statistics(levels, weights),
        *_compute_temporal_modulation(levels, weights),
        *_compute_spectral_modulation(levels, weights),
    )
    return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


def compute_mean_spectrum(spectrogram: np.ndarray, loudness_exponent: float) -> np.ndarray:
    """Returns the loudness-weighted mean of each band of a log10 power `spectrogram`. It resolves single harmonics."""
    levels, weights = select_weighted_frames(spectrogram, 1.0, loudness_exponent)
    return weights @ np.maximum(levels, levels.max() - _SPECTRUM_RANGE_LOG10)


def select_weighted_frames(
    spectrogram: np.ndarray, scale: float, loudness_exponent: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns at most 1,024 loud frames in log10 power, and weights that sum to 1. See `compute_descriptors`."""
    levels = np.float32(_select_loudest_segments(spectrogram)) * np.float32(scale)
    levels = np.maximum(levels, levels.max() - _DYNAMIC_RANGE_LOG10)
    weights = compute_loudness_weights(levels.max(1), loudness_exponent)
    return levels, weights / weights.sum()


def _select_loudest_segments(spectrogram: np.ndarray) -> np.ndarray:
    """Bounds the work on a long clip."""
    if len(spectrogram) <= _SEGMENT_FRAMES * _MAX_SEGMENTS:
        return spectrogram
    starts = np.arange(0, len(spectrogram), _SEGMENT_FRAMES)
    loudest = np.argsort(np.maximum.reduceat(spectrogram.max(1), starts), kind="stable")[-_MAX_SEGMENTS:]
    return np.concatenate([spectrogram[start : start + _SEGMENT_FRAMES] for start in np.sort(starts[loudest])])


def _compute_spectral_statistics(levels: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields per-band moments, deltas, contrast and quantiles, and the log-covariance of the bands."""
    mean = weights @ levels
    centred = levels - mean
    deltas = [weights[lag:] @ abs(levels[lag:] - levels[:-lag]) for lag in (1, 5)]
    contrast = weights @ abs(np.diff(levels, axis=1, append=levels[:, -1:]))
    yield _pool_bands(np.stack([mean, np.sqrt(weights @ centred**2), *deltas, contrast, levels.max(0)]), 24)
    yield np.sort(_pool_bands(levels, 12), axis=0)[[len(levels) // 10, len(levels) // 2, len(levels) * 9 // 10]]
    pooled = _pool_bands(centred, 8)
    variances, axes = np.linalg.eigh(np.float64(pooled.T * weights) @ pooled)
    yield ((axes * np.log(variances + 1e-3)) @ axes.T)[np.triu_indices(len(axes))]


def _compute_temporal_modulation(levels: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the magnitude and the sparsity of the changes over time, at each scale."""
    coefficients = _apply_haar_wavelet(_pool_bands(levels, 24), _TIME_SCALES)
    magnitude, power = weights @ abs(coefficients), weights @ coefficients**2
    yield np.log(_pool_bands(magnitude, 8) + _LOG_EPSILON)
    yield _pool_bands(np.log((power + _LOG_EPSILON**2) / (magnitude + _LOG_EPSILON) ** 2), 4)


def _compute_spectral_modulation(levels: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the magnitude, stationarity and sweep direction of the peaks along frequency, at each scale."""
    time_coefficients = _apply_haar_wavelet(levels, (1, 4))
    for scale in _BAND_SCALES:
        coefficients = levels @ _get_band_wavelet_matrix(levels.shape[1], scale)
        magnitude = weights @ abs(coefficients)
        yield np.log(_pool_bands(magnitude, 12) + _LOG_EPSILON)
        variation = weights @ abs(_apply_haar_wavelet(coefficients, (1, 4, 16)))
        yield np.log((_pool_bands(variation, 4) + _LOG_EPSILON) / (_pool_bands(magnitude, 4) + _LOG_EPSILON))
        if scale in (1, 4):
            deltas = time_coefficients[..., ::scale]
            covariance, band_power, time_power = (
                _pool_bands(weights @ product, 4) for product in (coefficients * deltas, coefficients**2, deltas**2)
            )
            yield covariance / np.sqrt(band_power * time_power + 1e-5)


def _apply_haar_wavelet(values: np.ndarray, scales: tuple[int, ...]) -> np.ndarray:
    """Returns, for each scale and row, the mean of the following `scale` rows minus that of the preceding ones."""
    margin, row_count = max(scales), len(values)
    sums = np.cumsum(values[np.clip(np.arange(-margin - 1, row_count + margin), 0, row_count - 1)] - values[0], 0)
    centre = 2 * sums[margin:][:row_count]
    return np.stack(
        [(sums[margin + scale :][:row_count] + sums[margin - scale :][:row_count] - centre) / scale for scale in scales]
    )


@functools.cache
def _get_band_wavelet_matrix(band_count: int, scale: int) -> np.ndarray:
    return np.ascontiguousarray(_apply_haar_wavelet(np.eye(band_count, dtype=np.float32), (scale,))[0, ::scale].T)


@functools.cache
def _get_pooling_matrix(band_count: int, group_count: int) -> np.ndarray:
    group_count = min(group_count, band_count)
    membership = np.eye(group_count, dtype=np.float32)[np.arange(band_count) * group_count // band_count]
    return membership / membership.sum(0)


def _pool_bands(values: np.ndarray, group_count: int) -> np.ndarray:
    """Averages the last axis over `group_count` groups of adjacent bands."""
    return values @ _get_pooling_matrix(values.shape[-1], group_count)
