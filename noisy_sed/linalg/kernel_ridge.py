"""Kernel ridge regression with an RBF kernel, factorised once for many sets of targets.

SciPy and scikit-learn are imported only to fit, so that `predict` scores with NumPy alone and starts quickly.
"""

import warnings
from typing import NamedTuple, Self

import numpy as np

from noisy_sed.errors import InputError
from noisy_sed.linalg import arrays

DEFAULT_GAMMA = 0.75  # for vectors of unit total variance
DEFAULT_RIDGE = 0.03
DEFAULT_LANDMARK_COUNT = 4096
# The exact solver is more accurate, so by default it is used up to a kernel of 2.4 GB, which exceeds NIST's size.
EXACT_VECTORS_PER_LANDMARK = 6
_KMEANS_ITERATIONS = 3

_FOLD_COUNT = 20
_CROSS_VALIDATION_GAMMA, _CROSS_VALIDATION_RIDGE = 0.55, 0.45
_MIN_LANDMARKS, _MAX_LANDMARKS, _LANDMARKS_PER_CLASS = 1024, 2048, 8
_MIN_EIGENVALUE = 1e-4

_CLASSIFIER_GAMMA, _CLASSIFIER_RIDGE = 0.75, 0.2
_MAX_CLASS_WEIGHT = 3.0


class ExactKernelRidge:
    """The exact solver, in cubic time and float32. It stores one square matrix, the inverse Cholesky factor.

    Args:
      vectors: Shape `[vector_count, dimensions]`. They are also the kernel's `centres`.
      gamma: The RBF kernel's coefficient.
      ridge: Added to the kernel's diagonal.
    """

    def __init__(self, vectors: np.ndarray, gamma: float, ridge: float) -> None:
        self.centres = vectors
        self._inverse_factor = _invert_cholesky_factor(_compute_kernel_triangle(vectors, gamma), ridge)
        self._inverse_diagonal = np.einsum("ij,ij->j", self._inverse_factor, self._inverse_factor)

    def solve(self, targets: np.ndarray, groups: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights `[centre_count, output_count]`, and leave-one-out predictions shaped as `targets`.

        With `groups`, indices of shape `[vector_count]`, each prediction leaves out its whole group.
        """
        from scipy.linalg import blas

        whitened = blas.strmm(1.0, self._inverse_factor, targets.astype(np.float32), lower=1)
        weights = blas.strmm(1.0, self._inverse_factor, whitened, lower=1, trans_a=1).astype(np.float64)
        residuals = weights / self._inverse_diagonal[:, None]
        for group in () if groups is None else np.flatnonzero(np.bincount(groups) > 1):
            columns = self._inverse_factor[:, rows := np.flatnonzero(groups == group)]
            residuals[rows] = np.linalg.solve(columns.T @ columns, weights[rows])
        return weights, targets - residuals


class LandmarkKernelRidge:
    """The FITC approximation of a Gaussian process, inverted by Woodbury's identity in linear time and float32.

    The kernel is projected on `landmarks`, `[centre_count, dimensions]`, and the residual of its diagonal is added
    to the ridge. The other arguments are those of `ExactKernelRidge`.
    """

    def __init__(self, vectors: np.ndarray, landmarks: np.ndarray, gamma: float, ridge: float) -> None:
        from scipy.linalg import blas

        self.centres = landmarks
        self._whitener = _invert_cholesky_factor(_compute_kernel_triangle(landmarks, gamma), ridge)
        kernel = arrays.compute_rbf_kernel(vectors.astype(np.float32), landmarks.astype(np.float32), gamma)
        features = blas.strmm(1.0, self._whitener, kernel.T, lower=1, overwrite_b=1)  # [centre_count, vector_count]
        self._scales = (np.maximum(1 - np.einsum("ij,ij->j", features, features), 0) + ridge)[:, None] ** -0.5
        features *= self._scales.T
        self._inverse_factor = _invert_cholesky_factor(blas.ssyrk(1.0, features, lower=1), 1.0)
        self._basis = blas.strmm(1.0, self._inverse_factor, features, lower=1, overwrite_b=1)
        self._leverages = np.einsum("ij,ij->j", self._basis, self._basis)[:, None]

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights `[centre_count, output_count]`, and leave-one-out predictions shaped as `targets`."""
        coordinates = self._basis @ (targets * self._scales).astype(np.float32)
        residuals = targets - self._basis.T @ coordinates / self._scales
        weights = self._whitener.T @ (self._inverse_factor.T @ coordinates)
        return weights.astype(np.float64), targets - residuals / (1 - self._leverages)


def count_centres(vector_count: int, landmark_count: int) -> int:
    """Returns the number of kernel centres of `create_solver`: `vector_count` if it is exact, else `landmark_count`."""
    return vector_count if vector_count <= EXACT_VECTORS_PER_LANDMARK * landmark_count else landmark_count


def create_solver(vectors: np.ndarray, ridge: float, landmark_count: int) -> ExactKernelRidge | LandmarkKernelRidge:
    """Factorises the kernel of `vectors` for gamma 1: exactly, or on `landmark_count` k-means centres."""
    if count_centres(len(vectors), landmark_count) == len(vectors):
        return ExactKernelRidge(vectors, 1.0, ridge)
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):  # duplicate vectors are harmless
        kmeans = KMeans(landmark_count, init="random", n_init=1, max_iter=_KMEANS_ITERATIONS, random_state=0)
        return LandmarkKernelRidge(vectors, kmeans.fit(vectors.astype(np.float32)).cluster_centers_, 1.0, ridge)


class CrossValidatedKernelRidge:
    """Out-of-fold predictions for any targets, from one factorisation in linear time.

    Args:
      vectors: Unit vectors, shape `[vector_count, dimensions]`.
      labels: Class indices `[vector_count]`, which stratify the folds.
      groups: Group indices from 0, shape `[vector_count]`. A group is never split across folds.
      reference_mask: The rows to fit, by default all. The other rows are only predicted.

    Attributes:
      folds: The fold index of each row.
    """

    def __init__(
        self, vectors: np.ndarray, labels: np.ndarray, groups: np.ndarray, reference_mask: np.ndarray | None = None
    ) -> None:
        from scipy.linalg import cho_factor

        self._reference_mask = mask = np.ones(len(labels), bool) if reference_mask is None else reference_mask
        # Groups are assigned round-robin in class order, so that every fold leaves most of each class for fitting.
        first_rows = np.unique(groups, return_index=True)[1]
        order = np.argsort(np.where(mask, labels, labels.max() + 1)[first_rows], kind="stable")
        self.folds = (np.argsort(order) % _FOLD_COUNT)[groups]
        self._fold_rows = [np.flatnonzero(self.folds == fold) for fold in np.unique(self.folds)]
        landmark_count = np.clip(_LANDMARKS_PER_CLASS * (labels.max() + 1), _MIN_LANDMARKS, _MAX_LANDMARKS)
        landmarks = vectors[np.random.default_rng(0).permutation(len(vectors))[:landmark_count]]
        # Nystrom features, which are exact while every vector is a landmark.
        gamma, landmarks_float64 = _CROSS_VALIDATION_GAMMA, landmarks.astype(float)
        eigenvalues, axes = np.linalg.eigh(arrays.compute_rbf_kernel(landmarks_float64, landmarks_float64, gamma))
        keep_mask = eigenvalues > _MIN_EIGENVALUE
        whitening = (axes[:, keep_mask] / np.sqrt(eigenvalues[keep_mask])).astype(np.float32)
        self._fold_features = [
            arrays.compute_rbf_kernel(vectors[rows], landmarks, gamma) @ whitening for rows in self._fold_rows
        ]
        grams = [
            (features.T * mask[rows]) @ features
            for features, rows in zip(self._fold_features, self._fold_rows, strict=True)
        ]
        total_gram = sum(grams, _CROSS_VALIDATION_RIDGE * np.eye(whitening.shape[1]))
        self._factors = [cho_factor(total_gram - grams.pop(0)) for _ in self._fold_rows]

    def predict(self, targets: np.ndarray) -> np.ndarray:
        """Predicts each row of float32 `targets`, `[vector_count, output_count]`, from a fit without its fold."""
        from scipy.linalg import cho_solve

        targets = targets * self._reference_mask[:, None]
        folds = list(zip(self._fold_rows, self._fold_features, strict=True))
        moments = [features.T @ targets[rows] for rows, features in folds]
        total_moment, predictions = np.sum(moments, 0), np.empty_like(targets)
        for (rows, features), factor, moment in zip(folds, self._factors, moments, strict=True):
            predictions[rows] = features @ np.float32(cho_solve(factor, total_moment - moment, check_finite=False))
        return predictions


class KernelRidgeClassifier(NamedTuple):
    """Kernel ridge regression on soft labels, with class balancing."""

    vectors: np.ndarray  # unit vectors, [vector_count, dimensions]
    weights: np.ndarray  # [vector_count, class_count]

    @classmethod
    def fit(cls, vectors: np.ndarray, targets: np.ndarray, saturation_size: float = np.inf) -> Self:
        """Fits unit `vectors` to `targets`, `[vector_count, class_count]`. A row of zeros means out-of-distribution.

        `saturation_size` is passed to `compute_class_weights`.
        """
        return cls(vectors, _solve_balanced(vectors, targets, None, saturation_size)[0])

    @staticmethod
    def compute_left_out_class_scores(
        vectors: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None, saturation_size: float = np.inf
    ) -> np.ndarray:
        """Returns the class scores of `fit` without each row, or without its group of `groups`."""
        return _solve_balanced(vectors, targets, groups, saturation_size)[1]

    def compute_class_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Returns the scores of unit `vectors`, from about 0 to about 1, shape `[len(vectors), class_count]`."""

        def score_chunk(chunk: np.ndarray) -> np.ndarray:
            return arrays.compute_rbf_kernel(chunk, self.vectors, _CLASSIFIER_GAMMA) @ self.weights

        return arrays.map_chunks(score_chunk, vectors.astype(float), len(self.vectors))


def compute_class_weights(targets: np.ndarray, saturation_size: float = np.inf) -> np.ndarray:
    """Returns a score multiplier for each column of `targets`, since a ridge penalty shrinks small classes more.

    Classes far above `saturation_size` get equal weights, which keeps their prior probabilities.
    """
    class_sizes = np.maximum(targets.sum(0), 1)
    class_sizes = class_sizes / (1 + class_sizes / saturation_size)
    return np.minimum(np.sqrt(class_sizes.mean() / class_sizes), _MAX_CLASS_WEIGHT)


def _solve_balanced(
    vectors: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, saturation_size: float
) -> tuple[np.ndarray, np.ndarray]:
    solver = ExactKernelRidge(vectors, _CLASSIFIER_GAMMA, _CLASSIFIER_RIDGE)
    weights, left_out_predictions = solver.solve(targets, groups)
    class_weights = compute_class_weights(targets, saturation_size)
    return weights * class_weights, left_out_predictions * class_weights


def _compute_kernel_triangle(vectors: np.ndarray, gamma: float) -> np.ndarray:
    """Returns the kernel's lower triangle in Fortran order, which LAPACK factorises in place."""
    vector_count, vectors = len(vectors), vectors.astype(np.float32)
    kernel = np.zeros((vector_count, vector_count), np.float32)
    for rows in arrays.iterate_chunks(vector_count, vector_count):
        kernel[rows, rows.start :] = arrays.compute_rbf_kernel(vectors[rows], vectors[rows.start :], gamma)
    np.fill_diagonal(kernel, 1)
    return kernel.T


def _invert_cholesky_factor(lower: np.ndarray, ridge: float) -> np.ndarray:
    """Returns the inverse Cholesky factor of `lower + ridge * I`, overwriting `lower`."""
    from scipy.linalg import lapack

    lower[np.diag_indices(len(lower))] += ridge
    factor, status = lapack.spotrf(lower, lower=1, overwrite_a=1)
    if status:
        raise InputError(f"The kernel matrix is not positive definite with ridge={ridge}. Increase ridge.")
    return lapack.strtri(factor, lower=1, overwrite_c=1)[0]
