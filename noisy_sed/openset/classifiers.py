"""Back ends, which classify target classes plus a selected out-of-set class, and NIST's baseline."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import sklearn
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.svm import SVC

from noisy_sed import limits
from noisy_sed.concurrency import map_threads
from noisy_sed.linalg import arrays
from noisy_sed.openset.base import SemiSupervisedEstimator
from noisy_sed.openset.projections import Projection

_MAX_SVM_VECTORS = 50_000
_MAX_SVM_PAIR_VECTORS = 25_000
_MAX_SVM_CLASSES = 200
_MAX_CONCURRENT_KERNEL_ELEMENTS = 2**27

# The parameters that a back end fits to one selection of out-of-set vectors. Each back end defines the layout.
type OutOfSetParameters = list[np.ndarray]


class Backend(BaseEstimator):
    """A classifier that fits the target classes once, and then any number of alternative out-of-set classes."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        """Fits the target classes: `vectors` is `[vector_count, dimensions]`, and `class_indices` counts from 0."""
        raise NotImplementedError

    def fit_out_of_set(
        self, vectors: np.ndarray, class_indices: np.ndarray, outliers: np.ndarray
    ) -> OutOfSetParameters:
        """Fits the vectors `outliers`, which may be empty, against the `vectors` and `class_indices` of `fit`."""
        raise NotImplementedError

    def predict_classes(self, vectors: np.ndarray, parameter_sets: Sequence[OutOfSetParameters]) -> np.ndarray:
        """Returns class indices, shape `[len(vectors), len(parameter_sets)]`. The out-of-set class is the last."""
        raise NotImplementedError

    def check_size(self, class_sizes: np.ndarray, outlier_count: int) -> None:
        """Raises an `InputError`, before any fitting, if `class_sizes` and `outlier_count` exceed a limit."""


class KernelSVM(Backend):
    """A one-against-one RBF SVM with balanced classes, solved by libsvm.

    Each pair of classes is fitted separately, so that the pairs of target classes serve every out-of-set selection.

    Args:
      c: The margin penalty. For each class it is multiplied by the mean target class size over the class's size.
    """

    def __init__(self, c: float = 3.0) -> None:
        self.c = c

    def check_size(self, class_sizes: np.ndarray, outlier_count: int) -> None:
        largest_pair_size = np.sort(np.append(class_sizes, outlier_count))[-2:].sum()
        for count, limit, unit in (
            (len(class_sizes), _MAX_SVM_CLASSES, "classes"),
            (class_sizes.sum(), _MAX_SVM_VECTORS, "training vectors"),
            (largest_pair_size, _MAX_SVM_PAIR_VECTORS, "vectors in two classes"),
        ):
            limits.check_limit("The SVM", count, limit, unit, "Use the linear back end.")

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        class_count = class_indices.max() + 1
        self.check_size(np.bincount(class_indices), 0)
        self.centre_, self.gamma_ = vectors.mean(axis=0), 1 / arrays.compute_total_variance(vectors)
        self.members_ = [vectors[class_indices == index] - self.centre_ for index in range(class_count)]
        # weights_[a][:, b] weights class a's vectors in the SVM of a and b, which is positive for the higher index.
        self.weights_ = [np.zeros((len(members), class_count)) for members in self.members_]
        self.offsets_ = np.zeros((class_count, class_count))
        for index in range(1, class_count):
            positive_weights, negative_weights, offsets = self._fit_pairs(self.members_[index], index)
            self.weights_[index][:, :index], self.offsets_[:index, index] = positive_weights, offsets
            for negative_index, weights in enumerate(negative_weights):
                self.weights_[negative_index][:, index] = weights
        return self

    def fit_out_of_set(
        self, vectors: np.ndarray, class_indices: np.ndarray, outliers: np.ndarray
    ) -> OutOfSetParameters:
        if not len(outliers):
            return []
        self.check_size(np.bincount(class_indices), len(outliers))
        outliers = outliers - self.centre_
        outlier_weights, target_weights, offsets = self._fit_pairs(outliers, len(self.members_))
        return [outliers, outlier_weights, offsets, *target_weights]

    def predict_classes(self, vectors: np.ndarray, parameter_sets: Sequence[OutOfSetParameters]) -> np.ndarray:
        outlier_counts = [len(parameters[0]) for parameters in parameter_sets if parameters]
        width = max(sum(map(len, self.members_)), len(self.members_) ** 2, *outlier_counts)
        return arrays.map_chunks(
            lambda chunk: self._classify_chunk(chunk - self.centre_, parameter_sets), vectors, width
        )

    def _fit_pairs(self, positives: np.ndarray, class_count: int) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Fits `positives` against each of the first `class_count` classes.

        Returns:
          The weights of `positives`, `[len(positives), class_count]`, the weights of each class, and the offsets.
        """
        positive_kernel = arrays.compute_rbf_kernel(positives, positives.copy(), self.gamma_)
        mean_class_size = np.mean([len(members) for members in self.members_])

        def fit_pair(negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            cross_kernel = arrays.compute_rbf_kernel(positives, negatives, self.gamma_)
            kernel = np.block(
                [
                    [positive_kernel, cross_kernel],
                    [cross_kernel.T, arrays.compute_rbf_kernel(negatives, negatives, self.gamma_)],
                ]
            )
            class_weights = {1: mean_class_size / len(positives), 0: mean_class_size / len(negatives)}
            with sklearn.config_context(assume_finite=True):
                model = SVC(C=self.c, kernel="precomputed", class_weight=class_weights, random_state=0)
                model.fit(kernel, np.repeat([1, 0], [len(positives), len(negatives)]))
            weights = np.zeros(len(kernel))
            weights[model.support_] = model.dual_coef_[0]
            return weights[: len(positives)], weights[len(positives) :], model.intercept_[0]

        max_pair_size = len(positives) + max(map(len, self.members_))
        max_workers = _MAX_CONCURRENT_KERNEL_ELEMENTS // max_pair_size**2
        solutions = map_threads(fit_pair, self.members_[:class_count], max_workers=max_workers)
        positive_weights, negative_weights, offsets = zip(*solutions, strict=True)
        return np.column_stack(positive_weights), list(negative_weights), np.array(offsets)

    def _classify_chunk(self, vectors: np.ndarray, parameter_sets: Sequence[OutOfSetParameters]) -> np.ndarray:
        kernels = [arrays.compute_rbf_kernel(vectors, members, self.gamma_) for members in self.members_]
        partial_sums = np.stack([kernel @ weights for kernel, weights in zip(kernels, self.weights_, strict=True)], 1)
        is_positive = partial_sums + partial_sums.transpose(0, 2, 1) + self.offsets_ > 0
        win_counts = np.triu(is_positive, 1).sum(axis=1) + np.triu(~is_positive, 1).sum(axis=2)
        predictions = []
        for parameters in parameter_sets:
            if not parameters:
                predictions.append(win_counts.argmax(axis=1))
                continue
            outliers, outlier_weights, offsets, *target_weights = parameters
            target_sums = [kernel @ weights for kernel, weights in zip(kernels, target_weights, strict=True)]
            outlier_sums = arrays.compute_rbf_kernel(vectors, outliers, self.gamma_) @ outlier_weights
            reject_mask = outlier_sums + np.column_stack(target_sums) + offsets > 0
            predictions.append(np.column_stack([win_counts + ~reject_mask, reject_mask.sum(axis=1)]).argmax(axis=1))
        return np.column_stack(predictions)


class LinearBackend(Backend):
    """Ridge regression on class indicators, with balanced classes. Time and memory are linear in the vector count."""

    def fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> Self:
        self.ridge_ = arrays.compute_total_variance(vectors)
        return self

    def fit_out_of_set(
        self, vectors: np.ndarray, class_indices: np.ndarray, outliers: np.ndarray
    ) -> OutOfSetParameters:
        labels = np.append(class_indices, np.full(len(outliers), class_indices.max() + 1))
        model = RidgeClassifier(self.ridge_, class_weight="balanced").fit(np.vstack([vectors, outliers]), labels)
        weights, offsets = np.atleast_2d(model.coef_).T, model.intercept_
        if len(offsets) == 1:  # scikit-learn fits one discriminant for two classes
            return [np.column_stack([-weights, weights]), np.append(-offsets, offsets)]
        return [weights, offsets]

    def predict_classes(self, vectors: np.ndarray, parameter_sets: Sequence[OutOfSetParameters]) -> np.ndarray:
        def classify_chunk(chunk: np.ndarray) -> np.ndarray:
            return np.column_stack([(chunk @ weights + offsets).argmax(axis=1) for weights, offsets in parameter_sets])

        return arrays.map_chunks(classify_chunk, vectors, len(parameter_sets[0][1]))


class CosineBaseline(SemiSupervisedEstimator):
    """NIST's baseline: whitens on the unlabelled set, length-normalises, and predicts the nearest class mean."""

    def fit(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike) -> Self:
        """Fits the whitening to the vectors `unlabelled`, and the class means to the vectors `X` with labels `y`."""
        vectors = self._validate_training(X)
        unlabelled = self._validate_unlabelled(X, unlabelled, vectors.shape[1])
        self.projection_ = Projection(("whiten", "length")).fit(unlabelled)
        self.classes_, class_indices = arrays.encode_classes(y, len(vectors))
        class_means = arrays.compute_class_means(self.projection_.transform(vectors), class_indices)
        self.means_ = arrays.normalise_lengths(class_means)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns one training label per row of `X`, and never `out_of_set`."""
        vectors = self.projection_.transform(self._validate_queries(X, "vectors", self.projection_.n_features_in_))
        return self.classes_[arrays.find_nearest_neighbours(vectors, self.means_, 1)[:, 0]]
