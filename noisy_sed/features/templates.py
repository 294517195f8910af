"""A dictionary of spectrogram windows, learnt without labels. A clip's best match to each detects words and calls."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from noisy_sed.features import descriptors
from noisy_sed.features.base import FeatureSpec

_CONTEXT_FRAMES = 28
_TIME_COEFFICIENTS, _BAND_COEFFICIENTS = 10, 12
_TEMPLATE_COUNT, _SAMPLE_COUNT, _KMEANS_ITERATIONS = 1024, 24000, 4
_WHITENING_EXPONENT = 0.85
_SQUARED_NORM_OFFSET = 5.0  # so that a featureless window matches nothing


class TemplateDictionary(NamedTuple):
    """Templates of 28 frames, in whitened two-dimensional cosine coefficients.

    Attributes:
      mean: Shape `[size]`.
      scale: Shape `[size]`.
      templates: Unit vectors, shape `[template_count, size]`.
    """

    mean: np.ndarray
    scale: np.ndarray
    templates: np.ndarray

    @classmethod
    def fit(cls, clip_features: Iterable[np.ndarray], clip_count: int, spec: FeatureSpec) -> Self:
        """Runs spherical k-means on loud windows of the stored `clip_features` of `clip_count` clips."""
        rng, parts = np.random.default_rng(0), []
        for values in clip_features:
            windows, weights = _extract_windows(values, spec)
            parts.append(
                windows[rng.choice(len(windows), min(_SAMPLE_COUNT // clip_count, 64), p=weights / weights.sum())]
            )
        samples = np.concatenate(parts)
        deviation = samples.std(0)
        dictionary = cls(
            samples.mean(0), (deviation + 0.1 * deviation.mean() + 1e-6) ** _WHITENING_EXPONENT, samples[:0]
        )
        samples = dictionary._whiten_windows(samples)
        templates = samples[rng.permutation(len(samples))[:_TEMPLATE_COUNT]]
        for iteration in range(_KMEANS_ITERATIONS + 1):
            if iteration:
                np.add.at(templates, (samples @ templates.T).argmax(1), samples)
            templates /= np.linalg.norm(templates, axis=1, keepdims=True) + 1e-9
        return dictionary._replace(templates=templates)

    def compute_matches(self, values: np.ndarray, spec: FeatureSpec) -> np.ndarray:
        """Returns each template's highest similarity to a window of one clip's stored `values`."""
        windows, weights = _extract_windows(values, spec)
        return (
            self._whiten_windows(windows)
            * (weights / weights.max()).astype(np.float32)[:, None] ** 0.25
            @ self.templates.T
        ).max(0)

    def _whiten_windows(self, windows: np.ndarray) -> np.ndarray:
        vectors = (windows - self.mean) / self.scale
        return vectors / np.sqrt(np.square(vectors).sum(1, keepdims=True) + _SQUARED_NORM_OFFSET)


def _extract_windows(values: np.ndarray, spec: FeatureSpec) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coefficients and the loudness weight of the window around every second frame."""
    levels, weights = descriptors.select_weighted_frames(values, spec.scale, spec.loudness_exponent)
    cepstra = levels @ _get_cosine_basis(spec.size, _BAND_COEFFICIENTS)
    cepstra -= weights @ cepstra  # removes the microphone's response
    padded = np.pad(cepstra, [(_CONTEXT_FRAMES // 2, _CONTEXT_FRAMES // 2 - 1), (0, 0)], "edge")
    basis = (
        _get_cosine_basis(_CONTEXT_FRAMES, _TIME_COEFFICIENTS)
        * np.hamming(_CONTEXT_FRAMES).astype(np.float32)[:, None] ** 0.5
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT_FRAMES, 0)[::2] @ basis
    return windows.reshape(len(windows), -1), weights[::2].astype(float)


@functools.cache
def _get_cosine_basis(size: int, coefficient_count: int) -> np.ndarray:
    """Returns the first columns of the orthonormal DCT-II. SciPy's is slow to import."""
    basis = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(min(coefficient_count, size))))
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)
