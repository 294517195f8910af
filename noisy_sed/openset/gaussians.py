"""One full-covariance Gaussian per class, fitted to soft labels, with leave-one-out in closed form."""

import math
from typing import Self

import numpy as np
import scipy.linalg

from noisy_sed.linalg.arrays import iterate_chunks

# The prior of each class: this many pseudo-observations per dimension, with the covariance of all the data.
_PRIOR_COUNT_PER_DIMENSION = 2
_MIN_WEIGHT = 1e-3
_MAX_COMPONENTS = 512
_MAX_PARAMETERS = 2**25


class ClassGaussians:
    """Class-conditional Gaussians on the leading principal components, whitened by the covariance of all the data."""

    def fit(self, vectors: np.ndarray, weights: np.ndarray) -> Self:
        """Fits `vectors`, `[vector_count, dimensions]`, to soft labels `weights`, `[vector_count, class_count]`."""
        self.centre_ = vectors.mean(axis=0)
        centred = vectors - self.centre_
        variances, axes = np.linalg.eigh(centred.T @ centred / len(vectors))
        max_rank = min(_MAX_COMPONENTS, math.isqrt(_MAX_PARAMETERS // weights.shape[1]))
        rank = max(1, min(max_rank, int(np.sum(variances > 1e-10 * variances[-1]))))
        self.basis_ = axes[:, -rank:] / np.sqrt(np.maximum(variances[-rank:], 1e-200))
        whitened = centred @ self.basis_
        weights = _zero_small_weights(weights)
        # One pseudo-observation at the centre defines the leave-one-out mean of a class with a single vector.
        self.mean_counts_ = weights.sum(axis=0) + 1
        self.scatter_counts_ = weights.sum(axis=0) + _PRIOR_COUNT_PER_DIMENSION * rank
        self.means_ = weights.T @ whitened / self.mean_counts_[:, None]
        self.factors_ = np.empty((weights.shape[1], rank, rank))
        for class_index, (weight, mean) in enumerate(zip(weights.T, self.means_, strict=True)):
            weighted = whitened[weight > 0] * np.sqrt(weight[weight > 0, None])
            scatter = weighted.T @ weighted - self.mean_counts_[class_index] * np.outer(mean, mean)
            scatter[np.diag_indices(rank)] += _PRIOR_COUNT_PER_DIMENSION * rank
            upper = scipy.linalg.cholesky(scatter / self.scatter_counts_[class_index], check_finite=False)
            self.factors_[class_index] = scipy.linalg.lapack.dtrtri(upper, overwrite_c=1)[0]
        return self

    def compute_distances(self, vectors: np.ndarray, fitted_weights: np.ndarray | None = None) -> np.ndarray:
        """Computes the squared Mahalanobis distances to each class, minus that to all the data.

        Args:
          vectors: Shape `[vector_count, dimensions]`.
          fitted_weights: If `vectors` were fitted, their `weights`. The distances are then leave-one-out.

        Returns:
          Shape `[vector_count, class_count]`.
        """
        return self._compute_terms(vectors, fitted_weights)[0]

    def compute_log_ratios(self, vectors: np.ndarray, fitted_weights: np.ndarray | None = None) -> np.ndarray:
        """Returns each class's log-likelihood minus that of all the data. Shapes are as in `compute_distances`."""
        distances, log_determinants = self._compute_terms(vectors, fitted_weights)
        return -(distances + log_determinants) / 2

    def _compute_terms(self, vectors: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the relative distances and the log-determinants. Products use the precision of `vectors`."""
        whitened = ((vectors - self.centre_) @ self.basis_).astype(vectors.dtype, copy=False)
        means, factors = (array.astype(whitened.dtype, copy=False) for array in (self.means_, self.factors_))
        distances, multiply = np.empty((len(whitened), len(means))), scipy.linalg.get_blas_funcs("trmm", [whitened])
        for rows in iterate_chunks(len(whitened), 8 * whitened.shape[1]):
            for class_index, (mean, factor) in enumerate(zip(means, factors, strict=True)):
                scaled = multiply(1.0, factor.T, (whitened[rows] - mean).T, lower=1, overwrite_b=1)
                distances[rows, class_index] = np.einsum("ij,ij->j", scaled, scaled)
        log_determinants = -2 * np.log(np.diagonal(self.factors_, axis1=1, axis2=2)).sum(axis=1)
        if weights is not None:
            # Removing a vector is a rank-one update of the scatter matrix: the Sherman-Morrison formula.
            weights = _zero_small_weights(weights)
            deviation_scale = self.mean_counts_ / (self.mean_counts_ - weights)
            count_ratio = 1 - weights / self.scatter_counts_
            determinant_ratio = 1 - weights * deviation_scale * distances / self.scatter_counts_
            distances = deviation_scale**2 * distances / determinant_ratio * count_ratio
            log_determinants = log_determinants + np.log(determinant_ratio) - whitened.shape[1] * np.log(count_ratio)
        return distances - np.square(whitened).sum(axis=1, keepdims=True), log_determinants


def _zero_small_weights(weights: np.ndarray) -> np.ndarray:
    return np.where(weights > _MIN_WEIGHT, weights, 0.0)
