"""Centring, whitening, WCCN, LDA, length normalisation, and a metric learnt from nearest neighbours."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from noisy_sed.errors import InputError
from noisy_sed.linalg import arrays
from noisy_sed.linalg.kernel_ridge import DEFAULT_GAMMA, DEFAULT_RIDGE, ExactKernelRidge
from noisy_sed.openset.base import SemiSupervisedEstimator
from noisy_sed.openset.registry import PROJECTION_STEPS

_MIN_RELATIVE_VARIANCE = 1e-6  # relative to the mean over directions
_NEIGHBOUR_COUNT = 3
_MAX_ANCHORS = 8000
_MAX_VALIDATION_VECTORS = 3000
_LENGTH_WEIGHTS = (0.25, 0.2)
_MIN_LENGTH_STD = 0.025
_MAX_LENGTH_Z_SCORE = 4


def _compute_covariance_weight(vectors_per_dimension: float) -> float:
    """Returns the weight of the sample covariance, which is 1 (no shrinkage) from 2 vectors per dimension."""
    return min(1, vectors_per_dimension / 2)


def _compute_conservative_covariance_weight(vectors_per_dimension: float) -> float:
    """Returns a weight that nears 1 only when new vectors will be whitened like the fitted ones."""
    return vectors_per_dimension**2 / (vectors_per_dimension**2 + 8**2)


def _fit_whitener(
    deviations: np.ndarray,
    degrees_of_freedom: int,
    scales: np.ndarray,
    compute_weight: Callable[[float], float] = _compute_covariance_weight,
) -> np.ndarray:
    """Returns a square matrix that gives `deviations` unit covariance.

    The covariance has the weight `compute_weight(vectors per dimension)`, and is otherwise shrunk to a diagonal that
    is proportional to the squared column `scales`. A column whose scale is 0 is ignored.
    """
    inverse_scales = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
    scaled = deviations * inverse_scales
    variances, axes = np.linalg.eigh(scaled.T @ scaled / max(degrees_of_freedom, 1))
    mean_variance = variances.mean() if variances.mean() > 1e-20 else 1.0
    weight = compute_weight(degrees_of_freedom / max(int(np.count_nonzero(scales)), 1))
    variances = np.maximum(weight * variances + (1 - weight) * mean_variance, _MIN_RELATIVE_VARIANCE * mean_variance)
    return inverse_scales[:, None] * (axes / np.sqrt(variances)) @ axes.T


def _compute_column_scales(vectors: np.ndarray) -> np.ndarray:
    scales = vectors.std(axis=0)
    return np.where(scales > 1e-12 * np.abs(vectors).max(), scales, 0.0)


class ProjectionStep:
    """One step of a `Projection`."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        """Fits `vectors`, of which the first `len(class_indices)` rows are labelled and the rest are unlabelled."""
        return self

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        """Projects new `vectors`, shape `[vector_count, dimensions]`."""
        raise NotImplementedError

    def transform_fitted(self, vectors: np.ndarray) -> np.ndarray:
        """Projects the `vectors` that `fit` received."""
        return self.transform(vectors)


class Centre(ProjectionStep):
    """Subtracts the mean."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        self.mean_ = vectors.mean(axis=0)
        return self

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        return vectors - self.mean_


class Length(ProjectionStep):
    """Scales each vector to unit length."""

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        # In one dimension, as after LDA on two classes, only the sign would remain.
        return arrays.normalise_lengths(vectors) if vectors.shape[1] > 1 else vectors


class Whiten(ProjectionStep):
    """Centres, and whitens the total covariance."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        self.mean_ = vectors.mean(axis=0)
        self.matrix_ = _fit_whitener(vectors - self.mean_, len(vectors) - 1, _compute_column_scales(vectors))
        return self

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.mean_) @ self.matrix_


class WCCN(Whiten):
    """Centres on the labelled vectors, and whitens their pooled within-class covariance."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        vectors = vectors[: len(class_indices)]
        means = arrays.compute_class_means(vectors, class_indices)
        self.mean_ = vectors.mean(axis=0)
        deviations = vectors - means[class_indices]
        self.matrix_ = _fit_whitener(deviations, len(vectors) - len(means), _compute_column_scales(vectors))
        return self


class LDA(WCCN):
    """WCCN, and then the projection on the span of the class means, which has `class_count - 1` dimensions."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        super().fit(vectors, class_indices)
        means = self.transform(arrays.compute_class_means(vectors[: len(class_indices)], class_indices))
        axes = np.linalg.svd(means * np.sqrt(np.bincount(class_indices))[:, None], full_matrices=False)[2]
        self.matrix_ = self.matrix_ @ axes[: max(1, len(means) - 1)].T
        return self


def _find_correctly_classified(vectors: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Returns the mask of the vectors that leave-one-out kernel ridge regression classifies correctly."""
    gamma = DEFAULT_GAMMA / arrays.compute_total_variance(vectors)
    solver = ExactKernelRidge(vectors - vectors.mean(axis=0), gamma, DEFAULT_RIDGE)
    return solver.solve(np.eye(class_indices.max() + 1)[class_indices])[1].argmax(axis=1) == class_indices


class NeighbourMetric(ProjectionStep):
    """Unsupervised WCCN: amplifies the directions in which nearest neighbours differ least.

    Neighbours mostly have the same class, even an unlabelled one, so this also separates the out-of-set classes. The
    output is the unit-length direction, and two columns for what normalisation discards: the vector's length, and its
    gain under whitening, which measures how much of it lies in low-variance directions.

    If noise determines the neighbours, the metric is harmful. It is disabled (`matrix_` is None) if it significantly
    lowers the accuracy on the labelled vectors.
    """

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        vector_count, dimensions = vectors.shape
        self.mean_, self.typical_length_ = vectors.mean(axis=0), arrays.compute_total_variance(vectors) ** 0.5
        centred = vectors - self.mean_
        self.whitener_ = _fit_whitener(
            centred, vector_count - 1, _compute_column_scales(vectors), _compute_conservative_covariance_weight
        )
        whitened = self._whiten_fitted(centred)
        log_lengths = self._compute_log_lengths(centred, whitened)
        self.length_means_ = log_lengths.mean(axis=0)
        self.length_spreads_ = np.maximum(log_lengths.std(axis=0), _MIN_LENGTH_STD)
        directions = Length().transform(whitened)
        points = np.column_stack([directions, self._compute_length_features(centred, whitened)]).astype(np.float32)
        anchors = slice(None, None, -(-vector_count // _MAX_ANCHORS))
        neighbours = arrays.find_nearest_neighbours(points[anchors], points, _NEIGHBOUR_COUNT, skip_first=True)
        differences = (directions[anchors, None] - directions[neighbours]).reshape(-1, dimensions)
        root = _fit_whitener(
            differences,
            min(vector_count, len(differences)),
            _compute_column_scales(directions),
            _compute_conservative_covariance_weight,
        )
        self.matrix_: np.ndarray | None = root @ root.T
        rows = np.random.default_rng(0).permutation(len(class_indices))[:_MAX_VALIDATION_VECTORS]
        metric_mask, baseline_mask = (
            _find_correctly_classified(Length().transform(sample), class_indices[rows])
            for sample in (whitened[rows] @ self.matrix_, centred[rows])
        )
        # McNemar's test, at two standard errors.
        if baseline_mask.sum() - metric_mask.sum() > 2 * np.sqrt(np.sum(baseline_mask != metric_mask)):
            self.matrix_ = None
        return self

    def transform(self, vectors: np.ndarray) -> np.ndarray:
        centred = vectors - self.mean_
        return self._project_vectors(centred, centred @ self.whitener_)

    def transform_fitted(self, vectors: np.ndarray) -> np.ndarray:
        centred = vectors - self.mean_
        return self._project_vectors(centred, self._whiten_fitted(centred))

    def _whiten_fitted(self, centred: np.ndarray) -> np.ndarray:
        # A fitted vector's leverage on the covariance shortens it. Uncorrected, every new vector would be anomalous.
        vector_count, dimensions = centred.shape
        whitened = centred @ self.whitener_
        weight = _compute_conservative_covariance_weight(vector_count / dimensions)
        leverages = weight * np.square(whitened).sum(axis=1, keepdims=True) / vector_count
        return whitened / np.sqrt(np.maximum(1 - leverages, 0.1))

    def _project_vectors(self, centred: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        directions = Length().transform(centred if self.matrix_ is None else whitened @ self.matrix_)
        return np.column_stack([directions, self._compute_length_features(centred, whitened)])

    def _compute_log_lengths(self, centred: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        log_lengths = np.log(np.linalg.norm(centred, axis=1) / self.typical_length_ + 1e-3)
        return np.column_stack([log_lengths, np.log(np.linalg.norm(whitened, axis=1) + 1e-3) - log_lengths])

    def _compute_length_features(self, centred: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        z_scores = (self._compute_log_lengths(centred, whitened) - self.length_means_) / self.length_spreads_
        return np.clip(z_scores, -_MAX_LENGTH_Z_SCORE, _MAX_LENGTH_Z_SCORE) * _LENGTH_WEIGHTS


class Projection(TransformerMixin, SemiSupervisedEstimator):
    """A sequence of projection steps. WCCN and LDA are fitted to the labelled vectors, and the others to all.

    Args:
      steps: Names among "centre", "whiten", "wccn", "lda", "length" and "neighbour_metric", in order of application.
    """

    def __init__(self, steps: Sequence[str] = ()) -> None:
        self.steps = steps

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, unlabelled: ArrayLike | None = None) -> Self:
        """Fits the steps to the vectors `X` with labels `y`, and to the vectors `unlabelled`."""
        self.fit_transform_both(X, y, unlabelled)
        return self

    def fit_transform_both(self, X: ArrayLike, y: ArrayLike | None, unlabelled: ArrayLike | None) -> list[np.ndarray]:
        """Fits, and returns the projections of `X` and `unlabelled`, corrected for their influence on the fit."""
        if unknown_names := [name for name in self.steps if name not in PROJECTION_STEPS]:
            raise InputError(
                f"Unknown projection step {unknown_names[0]!r}: expected one of {', '.join(PROJECTION_STEPS)}."
            )
        vectors = self._validate_training(X)
        _, class_indices = arrays.encode_classes(y, len(vectors))
        self.n_features_in_ = vectors.shape[1]
        if unlabelled is not None:
            vectors = np.vstack([vectors, self._validate_unlabelled(X, unlabelled, vectors.shape[1])])
        self.steps_ = []
        for name in self.steps:
            self.steps_.append(PROJECTION_STEPS[name]().fit(vectors, class_indices))
            vectors = self.steps_[-1].transform_fitted(vectors)
        return np.split(vectors, [len(class_indices)])

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Returns the projection of each row of `X`, in float64."""
        check_is_fitted(self)
        vectors = self._validate_queries(X, "vectors", self.n_features_in_)
        for step in self.steps_:
            vectors = step.transform(vectors)
        return vectors
