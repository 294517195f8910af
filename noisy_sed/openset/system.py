"""An open-set classifier: selects the out-of-set vectors of an unlabelled set, and learns them as an extra class."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from noisy_sed.errors import InputError
from noisy_sed.linalg import arrays
from noisy_sed.metrics import NIST_PRIOR, OUT_OF_SET
from noisy_sed.openset.base import Detector, SemiSupervisedEstimator
from noisy_sed.openset.classifiers import Backend
from noisy_sed.openset.duplicates import find_distinct_rows
from noisy_sed.openset.prevalence import (
    PrevalenceEstimate,
    check_prevalence,
    estimate_class_weights,
    estimate_prevalence,
    select_top_outliers,
)
from noisy_sed.openset.projections import Projection
from noisy_sed.openset.self_training import SelfTraining

_MAX_CLASSES = 1000
_HOLD_OUT_STRIDE = 4


class OpenSetSystem(SemiSupervisedEstimator):
    """Labels vectors with a training class or `out_of_set`. The defaults are the recommended system.

    Args:
      detector: Ranks the unlabelled vectors. None means `SelfTraining()`.
      projection: The projection steps before the detector.
      backend: Learns the classes and the selected vectors. With None, a `SelfTraining` detector classifies.
      backend_projection: The projection steps before the back end.
      share: The fraction of the unlabelled set to select. None estimates it.
      prior: The weight of out-of-set errors in the cost that `SelfTraining` minimises.

    Attributes:
      share_: The fraction that was selected, and `estimate_` its estimate, if any.
      unlabelled_scores_: One score per unlabelled vector. Lower is more anomalous.
      selected_: The mask of the unlabelled vectors that were selected as out-of-set.
      copies_: The number of exact and near duplicates, which were skipped.
      extension_: The back end's parameters of the out-of-set class.
    """

    def __init__(
        self,
        detector: Detector | None = None,
        projection: Sequence[str] = ("neighbour_metric",),
        backend: Backend | None = None,
        backend_projection: Sequence[str] = ("whiten", "length"),
        share: float | None = None,
        prior: float = NIST_PRIOR,
    ) -> None:
        self.detector = detector
        self.projection = projection
        self.backend = backend
        self.backend_projection = backend_projection
        self.share = share
        self.prior = prior

    def fit(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike) -> Self:
        """Fits the system, and returns it.

        Args:
          X: In-set vectors, shape `[vector_count, dimensions]`.
          y: Their labels, shape `[vector_count]`.
          unlabelled: In-set and out-of-set vectors, shape `[unlabelled_count, dimensions]`.
        """
        vectors = self._validate_training(X)
        unlabelled = self._validate_unlabelled(X, unlabelled, vectors.shape[1])
        self.classes_, class_indices = arrays.encode_classes(y, len(vectors))
        self.n_features_in_ = vectors.shape[1]
        self.detector_ = SelfTraining() if self.detector is None else clone(self.detector)
        self._check_parameters(np.bincount(class_indices), len(unlabelled))
        (train_rows, _), (unlabelled_rows, inverse_rows) = find_distinct_rows(vectors, class_indices, unlabelled)
        self.copies_ = len(vectors) - len(train_rows) + len(unlabelled) - len(unlabelled_rows)
        vectors, class_indices, unlabelled = vectors[train_rows], class_indices[train_rows], unlabelled[unlabelled_rows]
        labels = self.classes_[class_indices]
        if isinstance(self.detector_, SelfTraining) and self.share is not None:
            self.detector_.set_params(share=self.share)
        self.projection_ = Projection(self.projection)
        train, dev = self.projection_.fit_transform_both(vectors, labels, unlabelled)
        outlier_scores = self.detector_.fit_and_score_unlabelled(train, labels, dev)[inverse_rows]
        self.unlabelled_scores_ = -outlier_scores
        self.estimate_: PrevalenceEstimate | None = None
        if isinstance(self.detector_, SelfTraining):
            self.estimate_, self.share_ = self.detector_.estimate_, self.detector_.share_
        elif self.share is None:
            self.estimate_ = self._estimate_prevalence(vectors, class_indices, unlabelled)
            self.share_ = self.estimate_.significant_value
        else:
            self.share_ = self.share
        self.selected_ = select_top_outliers(outlier_scores, self.share_)
        if self.backend is not None:
            self.backend_projection_ = Projection(self.backend_projection)
            train, dev = self.backend_projection_.fit_transform_both(vectors, labels, unlabelled)
            self.backend_ = clone(self.backend).fit(train, class_indices)
            self.extension_ = self.backend_.fit_out_of_set(train, class_indices, dev[self.selected_[unlabelled_rows]])
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns one string label per row of `X`, independent of the other rows."""
        vectors = self._get_queries(X)
        if self.backend is None:
            return self.predict_and_score(vectors)[0]
        class_indices = self.backend_.predict_classes(self.backend_projection_.transform(vectors), [self.extension_])
        return self.decode_labels(class_indices[:, 0])

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Returns the detector's score of each row of `X`. Lower is more anomalous."""
        vectors = self._get_queries(X)
        return self.detector_.score_samples(self.projection_.transform(vectors))

    def predict_and_score(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Returns `predict(X)` and `score_samples(X)`, in a single pass if there is no back end."""
        vectors = self._get_queries(X)
        if self.backend is not None:
            return self.predict(vectors), self.score_samples(vectors)
        class_indices, outlier_scores = self.detector_.classify_and_score(
            self.projection_.transform(vectors), self.prior
        )
        return self.decode_labels(class_indices), -outlier_scores

    def decode_labels(self, class_indices: np.ndarray) -> np.ndarray:
        """Returns the string labels of `class_indices`, in which `len(classes_)` means `out_of_set`."""
        return np.append(self.classes_.astype(str), OUT_OF_SET)[class_indices]

    def _get_queries(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "selected_")
        return self._validate_queries(X, "vectors", self.n_features_in_)

    def _check_parameters(self, class_sizes: np.ndarray, unlabelled_count: int) -> None:
        if not 2 <= len(class_sizes) <= _MAX_CLASSES:
            raise InputError(f"Expected training labels of 2 to {_MAX_CLASSES:,} classes, got {len(class_sizes):,}.")
        if OUT_OF_SET in self.classes_.astype(str):
            raise InputError(f"{OUT_OF_SET} cannot be a training class. Move its vectors to the unlabelled set.")
        if unlabelled_count == 0:
            raise InputError("Expected at least 1 unlabelled vector to learn the out-of-set class from, got 0.")
        if not 0 <= (self.share or 0) <= 1 or not 0 <= self.prior < 1:
            raise InputError(f"Expected share in [0, 1] and prior in [0, 1), got {self.share} and {self.prior}.")
        if isinstance(self.detector_, SelfTraining):
            self.detector_.check_size(class_sizes.sum() + unlabelled_count, len(class_sizes))
        elif self.backend is None:
            raise InputError(
                f"backend=None requires a SelfTraining detector, got {type(self.detector_).__name__}. "
                "Pass backend=KernelSVM() or backend=LinearBackend()."
            )
        if self.backend is not None:
            self.backend.check_size(class_sizes, round((self.share or 0) * unlabelled_count))

    def _estimate_prevalence(
        self, vectors: np.ndarray, class_indices: np.ndarray, unlabelled: np.ndarray
    ) -> PrevalenceEstimate:
        # WCCN and LDA fit the labels, so against leave-one-out scores every unlabelled vector would be anomalous.
        held_out_mask = np.zeros(len(vectors), bool)
        for class_index in range(len(self.classes_)):
            held_out_mask[np.flatnonzero(class_indices == class_index)[_HOLD_OUT_STRIDE - 1 :: _HOLD_OUT_STRIDE]] = True
        if not held_out_mask.any():
            raise InputError(
                f"Estimating the out-of-set fraction requires a class of at least {_HOLD_OUT_STRIDE} vectors, "
                f"and the largest has {np.bincount(class_indices).max()}. Set share (selection.share in a config)."
            )
        labels, queries = class_indices[~held_out_mask], np.vstack([vectors[held_out_mask], unlabelled])
        train, dev = Projection(self.projection).fit_transform_both(vectors[~held_out_mask], labels, queries)
        outlier_scores = clone(self.detector_).fit_and_score_unlabelled(train, labels, dev)
        nearest_classes = arrays.find_nearest_neighbours(dev, arrays.compute_class_means(train, labels), 1)[:, 0]
        held_out_classes = class_indices[held_out_mask]
        class_weights = estimate_class_weights(outlier_scores, nearest_classes, held_out_classes)
        check_prevalence(outlier_scores, class_weights[held_out_classes])
        return estimate_prevalence(outlier_scores, class_weights[held_out_classes])
