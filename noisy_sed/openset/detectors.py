"""Outlier detectors that are based on distances and kernels, and their fusion."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import svm
from sklearn.base import clone

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.linalg import arrays
from noisy_sed.linalg.kernel_ridge import DEFAULT_LANDMARK_COUNT, EXACT_VECTORS_PER_LANDMARK, KernelRidgeClassifier
from noisy_sed.openset.base import Detector
from noisy_sed.openset.gaussians import ClassGaussians

_MAX_ONE_CLASS_SIZE = 10_000


class NearestNeighbours(Detector):
    """The sum of the distances to the `neighbours` nearest training vectors."""

    def __init__(self, neighbours: int = 5) -> None:
        self.neighbours = neighbours

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        self._check_reference_count(len(vectors))
        if not 1 <= self.neighbours < len(vectors):
            raise InputError(
                f"neighbours must be at least 1 and below the training vector count {len(vectors)}, "
                f"got {self.neighbours}."
            )

    def _compute_outlier_scores(self, vectors: np.ndarray, skip_first: bool = False) -> np.ndarray:
        distance_sums = np.zeros(len(vectors))
        for indices in arrays.find_nearest_neighbours(vectors, self.vectors_, self.neighbours, skip_first).T:
            distance_sums += np.linalg.norm(vectors - self.vectors_[indices], axis=1)
        return distance_sums

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        return self._compute_outlier_scores(self.vectors_, skip_first=True)


class ClassMean(Detector):
    """The distance to the nearest class mean."""

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        self.means_ = arrays.compute_class_means(vectors, class_indices)

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        nearest_classes = arrays.find_nearest_neighbours(vectors, self.means_, 1)[:, 0]
        return np.linalg.norm(vectors - self.means_[nearest_classes], axis=1)

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        distances = np.sqrt(arrays.compute_squared_distances(self.vectors_, self.means_))
        label_entries = np.arange(len(distances)), self.class_of_
        class_sizes = np.bincount(self.class_of_)[self.class_of_]
        left_out_distances = distances[label_entries] * class_sizes / np.maximum(class_sizes - 1, 1)
        distances[label_entries] = np.where(class_sizes > 1, left_out_distances, np.inf)
        return distances.min(axis=1)


class RelativeMahalanobis(Detector):
    """The minimum squared Mahalanobis distance to a class, minus that to the whole training set."""

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        self.gaussians_ = ClassGaussians().fit(vectors, self._encode_one_hot_labels())

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        return arrays.map_chunks(
            lambda chunk: self.gaussians_.compute_distances(chunk).min(axis=1), vectors, len(self.classes_)
        )

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        return self.gaussians_.compute_distances(self.vectors_, self._encode_one_hot_labels()).min(axis=1)


class KernelRidgeDetector(Detector):
    """One minus the highest class score of a `KernelRidgeClassifier` on length-normalised vectors.

    The score is about 0 for a typical in-set vector, and about 1 far from all classes.
    """

    _centres_inputs = False

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        self._check_reference_count(len(vectors), EXACT_VECTORS_PER_LANDMARK * DEFAULT_LANDMARK_COUNT)
        classifier = KernelRidgeClassifier.fit(arrays.normalise_lengths(vectors), self._encode_one_hot_labels())
        self.vectors_, self.weights_ = classifier.vectors, classifier.weights

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        classifier = KernelRidgeClassifier(self.vectors_, self.weights_)
        return 1 - classifier.compute_class_scores(arrays.normalise_lengths(vectors)).max(axis=1)

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        targets = self._encode_one_hot_labels()
        return 1 - KernelRidgeClassifier.compute_left_out_class_scores(self.vectors_, targets).max(axis=1)


class OneClassSVM(Detector):
    """The negated maximum decision value of one one-class SVM per class.

    The kernel is `(1 + x.y / variance) ** degree`, normalised to a unit diagonal: otherwise the longest vectors would
    score as the most normal. A leave-one-out score omits the vector's kernel term, without refitting.

    Args:
      degree: The degree of the polynomial kernel.
      nu: The upper bound on the fraction of training errors in each class.
    """

    def __init__(self, degree: int = 3, nu: float = 0.5) -> None:
        self.degree = degree
        self.nu = nu

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        self._check_reference_count(len(vectors))
        max_class_size = int(np.bincount(class_indices).max())
        limits.check_limit("OneClassSVM", max_class_size, _MAX_ONE_CLASS_SIZE, "vectors in a class")
        self.scale_ = arrays.compute_total_variance(vectors) ** 0.5
        self.weights_, self.offsets_ = np.zeros(len(vectors)), np.zeros(len(self.classes_))
        features = self._augment_vectors(vectors)
        for class_index in range(len(self.classes_)):
            rows = np.flatnonzero(class_indices == class_index)
            model = svm.OneClassSVM(kernel="precomputed", nu=self.nu)
            model.fit(self._compute_kernel(features[rows], features[rows]))
            # The weights sum to nu times the class size. Normalising them makes the classes comparable.
            weight_sum = model.dual_coef_.sum()
            self.weights_[rows[model.support_]] = model.dual_coef_[0] / weight_sum
            self.offsets_[class_index] = model.offset_[0] / weight_sum

    def _augment_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Appends a constant column and normalises, so that dot products give the kernel of degree 1."""
        return arrays.normalise_lengths(np.column_stack([vectors / self.scale_, np.ones(len(vectors))]))

    def _compute_kernel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        cosines = first @ second.T
        kernel = cosines.copy()
        for _ in range(self.degree - 1):  # ** calls pow, which is 20 times slower
            kernel *= cosines
        return kernel

    def _compute_similarities(self, vectors: np.ndarray) -> np.ndarray:
        features, similarities = self._augment_vectors(vectors), np.empty((len(vectors), len(self.classes_)))
        for class_index in range(len(self.classes_)):
            support_mask = (self.class_of_ == class_index) & (self.weights_ > 0)
            support_features, weights = self._augment_vectors(self.vectors_[support_mask]), self.weights_[support_mask]
            for rows in arrays.iterate_chunks(len(vectors), len(support_features)):
                similarities[rows, class_index] = self._compute_kernel(features[rows], support_features) @ weights
        return similarities

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        return arrays.map_chunks(
            lambda chunk: (self.offsets_ - self._compute_similarities(chunk)).min(axis=1), vectors, len(self.classes_)
        )

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        similarities = self._compute_similarities(self.vectors_)
        label_entries = np.arange(len(similarities)), self.class_of_
        remaining_weights = np.maximum(1 - self.weights_, 1e-6)
        similarities[label_entries] = (similarities[label_entries] - self.weights_) / remaining_weights
        return (self.offsets_ - similarities).min(axis=1)


class Fusion(Detector):
    """A weighted sum of detectors' scores, each standardised by its leave-one-out training scores.

    Args:
      detectors: The components. Each is cloned, and receives all the arguments of `fit`.
      weights: One per component. None gives the mean.
    """

    _centres_inputs = False

    def __init__(self, detectors: Sequence[Detector], weights: Sequence[float] | None = None) -> None:
        self.detectors = detectors
        self.weights = weights

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, unlabelled: ArrayLike | None = None) -> Self:
        """Fits a clone of each component, with the arguments of `Detector.fit`."""
        for detector in self._clone_components(X, y):
            # The leave-one-out scores are cached, and so are saved with the component.
            detector.fit(X, y, unlabelled).left_out_scores()
        return self

    def fit_and_score_unlabelled(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike) -> np.ndarray:
        """Fuses the components' scores of `unlabelled`, so that a semi-supervised one scores leave-one-out."""
        detectors = self._clone_components(X, y)
        return self.fuse_scores(detectors, [part.fit_and_score_unlabelled(X, y, unlabelled) for part in detectors])

    def fuse_scores(self, fitted_detectors: Sequence[Detector], outlier_scores: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the fused outlier scores, given the `fitted_detectors` and the `outlier_scores` of each."""
        count = len(fitted_detectors)
        references = [-detector.left_out_scores() for detector in fitted_detectors]
        standardised = [
            (scores - reference.mean()) / (reference.std() or 1)
            for scores, reference in zip(outlier_scores, references, strict=True)
        ]
        return np.dot(np.full(count, 1 / count) if self.weights is None else self.weights, standardised)

    def _clone_components(self, X: ArrayLike, y: ArrayLike | None) -> list[Detector]:
        self._store_training_data(X, y)
        if not self.detectors or (self.weights is not None and len(self.weights) != len(self.detectors)):
            raise InputError(
                f"Fusion requires at least 1 detector and one weight each, got {len(self.detectors)} detectors "
                f"and weights={self.weights}."
            )
        self.detectors_ = [clone(detector) for detector in self.detectors]
        return self.detectors_

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        return self.fuse_scores(self.detectors_, [part.compute_outlier_scores(vectors) for part in self.detectors_])

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        return self.fuse_scores(self.detectors_, [-part.left_out_scores() for part in self.detectors_])
