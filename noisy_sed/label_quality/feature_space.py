"""The feature space in which clips are compared: normalised descriptors, concatenated with model embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MIN_ANGULAR_DIMENSIONS = 8  # in fewer dimensions, a vector's direction alone is not informative enough
_MAX_DIMENSIONS = 2048
_SCALE_OFFSET_FRACTION = 0.01  # of the mean standard deviation, so that a rarely active unit cannot dominate
_MAX_DAMPED_AXES = 16
_MIN_DAMPING_GAIN = 0.3
_MAX_DAMPING_SAMPLES = 1024
_EMBEDDING_FRACTION = 0.3


class FeatureNormaliser(NamedTuple):
    """Standardises vectors, optionally attenuates their principal axes, and scales them to unit length.

    Attributes:
      mean: Shape `[size]`.
      scale: The regularised standard deviation, shape `[size]`.
      damping: The principal axes, each multiplied by `sqrt(1 - gain)`, shape `[axis_count, min(size, 2048)]`.
    """

    mean: np.ndarray
    scale: np.ndarray
    damping: np.ndarray

    @classmethod
    def fit(cls, vectors: np.ndarray, damped: bool = False) -> FeatureNormaliser:
        """Returns a normaliser fitted to `vectors`.

        Args:
          vectors: Shape `[vector_count, size]`.
          damped: Whether to attenuate the largest principal axes. Use it for features that were not trained on the
            labels, in which nuisance factors such as signal level dominate.
        """
        deviation = vectors.std(0, float).astype(np.float32)
        mean = vectors.mean(0, float).astype(np.float32)
        scale = deviation + _SCALE_OFFSET_FRACTION * deviation.mean() + 1e-12
        undamped = cls(mean, scale, np.zeros((0, min(len(mean), _MAX_DIMENSIONS)), np.float32))
        if not damped or len(mean) < _MIN_ANGULAR_DIMENSIONS:
            return undamped
        stride = -(-len(vectors) // _MAX_DAMPING_SAMPLES)
        return undamped._replace(damping=_compute_damping(undamped.transform(vectors[::stride])))

    @classmethod
    def fit_descriptors(cls, descriptors: np.ndarray, is_normalised: bool) -> FeatureNormaliser:
        """Returns the damped normaliser of `descriptors`. With `is_normalised`, the identity keeps their weights."""
        size = descriptors.shape[1]
        if is_normalised:
            return cls(np.zeros(size, np.float32), np.ones(size, np.float32), np.zeros((0, size), np.float32))
        return cls.fit(descriptors, damped=True)

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        """Normalises `vectors`, shape `[vector_count, size]`.

        Returns:
          Unit vectors. After `fit`, a `size` above 2,048 is reduced to 2,048. A `size` below 8 gains one dimension.
        """
        standardised = (vectors - self.mean) / self.scale
        size = standardised.shape[1]
        if size > self.damping.shape[1]:  # feature hashing, since a custom model may return an entire feature map
            signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), size)
            padded = np.pad(standardised * signs, [(0, 0), (0, -size % _MAX_DIMENSIONS)])
            standardised = padded.reshape(len(vectors), -1, _MAX_DIMENSIONS).sum(1)
        standardised -= standardised @ self.damping.T @ self.damping
        if size < _MIN_ANGULAR_DIMENSIONS:  # a constant coordinate encodes the length as an angle
            standardised = np.pad(standardised, [(0, 0), (0, 1)], constant_values=1)
        return standardised / np.maximum(np.linalg.norm(standardised, axis=1, keepdims=True), 1e-12)


def _compute_damping(samples: np.ndarray) -> np.ndarray:
    """Shrinks each leading singular value to its geometric mean with the largest undamped one."""
    from scipy.linalg import eigh  # slow to import, and `transform` does not need it

    axis_count, last_index = min(_MAX_DAMPED_AXES, min(samples.shape) // 8), len(samples) - 1
    gram = np.float64(samples @ samples.T)
    eigenvalues, eigenvectors = eigh(gram, subset_by_index=(last_index - axis_count, last_index))
    singular_values = np.sqrt(np.maximum(eigenvalues, 1e-6))
    gains = np.maximum(np.sqrt(singular_values[0] / singular_values), _MIN_DAMPING_GAIN)
    return ((eigenvectors / singular_values * np.sqrt(1 - gains)).T[1:] @ samples).astype(np.float32)


def concatenate_features(
    descriptors: np.ndarray, embeddings: Sequence[np.ndarray], weights: Sequence[float]
) -> np.ndarray:
    """Concatenates outputs of `FeatureNormaliser.transform` into unit vectors.

    Args:
      descriptors: Shape `[clip_count, descriptor_size]`.
      embeddings: One array per seed, shape `[clip_count, embedding_size]`.
      weights: One value in [0, 1] per seed. If all are 1, the embeddings contribute 30% of the squared norm. A seed
        with weight 0 is omitted.

    Returns:
      Shape `[clip_count, total_size]`.
    """
    fractions = [_EMBEDDING_FRACTION * weight / len(weights) for weight in weights]
    blocks = zip([descriptors, *embeddings], [1 - sum(fractions), *fractions], strict=True)
    return np.hstack([vectors * fraction**0.5 for vectors, fraction in blocks if fraction])
