"""The base class of outlier detectors, and the handling of `unlabelled` in a scikit-learn `Pipeline`."""

import functools
import inspect
import traceback
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io.vector_columns import match_dimension_names
from noisy_sed.linalg import arrays

MAX_REFERENCE_VECTORS = 200_000  # for detectors whose time is quadratic


class SemiSupervisedEstimator(BaseEstimator):
    """An estimator whose `fit` takes `unlabelled`, which it requests from scikit-learn's metadata routing.

    Attributes:
      dimension_names_: The column names of the training vectors, if any. A DataFrame's columns are matched to them.
    """

    __metadata_request__fit: ClassVar = {"unlabelled": True}
    dimension_names_: list[str] | None = None

    def _validate_training(self, X: ArrayLike) -> np.ndarray:
        """Returns `X` as float64, and stores its column names."""
        self.dimension_names_ = _get_column_names(X)
        return arrays.validate_vectors(X, "training vectors")

    def _validate_queries(self, X: ArrayLike, name: str, dimensions: int) -> np.ndarray:
        """Returns `X`, which errors call `name`, as float64, with named columns in the order of training."""
        order = (
            match_dimension_names(name, _get_column_names(X), self.dimension_names_) if self.dimension_names_ else None
        )
        return arrays.validate_vectors(X if order is None else np.asarray(X)[:, order], name, dimensions)

    def _validate_unlabelled(self, X: ArrayLike, unlabelled: ArrayLike, dimensions: int) -> np.ndarray:
        """Returns `unlabelled` as float64. `X` and `unlabelled` must be the objects that `fit` received."""
        if _has_bypassed_pipeline_steps(X, unlabelled, is_transformer=hasattr(self, "transform")):
            raise InputError(
                f"{type(self).__name__}: the Pipeline transforms X but not `unlabelled`, so the two are not "
                "comparable. Call sklearn.set_config(enable_metadata_routing=True), create the Pipeline with "
                'transform_input=["unlabelled"], and call pipeline.fit(X, y, unlabelled=unlabelled).'
            )
        return self._validate_queries(unlabelled, "unlabelled vectors", dimensions)


def _get_column_names(X: ArrayLike) -> list[str] | None:
    return [str(name) for name in X.columns] if hasattr(X, "columns") else None


def _has_bypassed_pipeline_steps(X: ArrayLike, unlabelled: ArrayLike, is_transformer: bool) -> bool:
    """Returns whether a calling `Pipeline.fit` passed `X` through a step, and `unlabelled` through none.

    scikit-learn does not tell a step that it is in a Pipeline, and the values cannot show it: a shifted distribution
    is what out-of-set data looks like. So this compares the arguments, by identity, with those on the call stack.
    Transforming `unlabelled` here instead would be wrong for a caller who has already done so.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_qualname.startswith("Pipeline.fit"):
            continue
        arguments = frame.f_locals
        pipeline = arguments.get("self")
        is_passed_through = any(value is unlabelled for value in arguments.get("params", {}).values())
        if pipeline is None or not is_passed_through or "unlabelled" in (pipeline.transform_input or ()):
            continue
        # A step can transform X in place, but anything other than a transformer is known to be the last step.
        has_transformers = any(step not in (None, "passthrough") for _, step in pipeline.steps[:-1])
        if has_transformers and (not is_transformer or X is not arguments.get("X")):
            return True
    return False


class Detector(SemiSupervisedEstimator):
    """An outlier detector with scikit-learn's conventions.

    A subclass implements `_compute_outlier_scores`, and optionally `_fit` and `_compute_left_out_outlier_scores`.
    These receive validated float64 vectors, minus the training mean unless `input_name` is "logits".

    Attributes:
      input_name: What the rows of `X` are: "vectors", or a classifier's "logits".
      classes_: The sorted training labels.
      class_of_: The index into `classes_` of each training vector.
      vectors_: The training vectors minus `centre_`, shape `[vector_count, n_features_in_]`.
    """

    input_name: ClassVar[str] = "vectors"
    _centres_inputs: ClassVar[bool] = True
    left_out_: np.ndarray | None

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, unlabelled: ArrayLike | None = None) -> Self:
        """Fits the detector to in-set vectors, and returns it.

        Args:
          X: Shape `[vector_count, dimensions]`.
          y: Labels, shape `[vector_count]`. None means a single class.
          unlabelled: In-set and out-of-set vectors. Only a semi-supervised detector uses them.
        """
        self._store_training_data(X, y)
        self._fit(self.vectors_, self.class_of_)
        return self

    def compute_outlier_scores(self, X: ArrayLike) -> np.ndarray:
        """Returns one score per row of `X`, independent of the other rows. Higher is more anomalous."""
        vectors = self._centre_queries(X)
        scores = np.asarray(self._compute_outlier_scores(vectors), float)
        if scores.shape != (len(vectors),) or np.isnan(scores).any():
            raise InputError(
                f"{type(self).__name__}: expected outlier scores of shape [{len(vectors)}] without NaN, "
                f"got shape {list(scores.shape)} with {np.isnan(scores).sum()} NaN."
            )
        return scores

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Returns the negated outlier score of each row of `X`: lower is more anomalous, as in scikit-learn."""
        return -self.compute_outlier_scores(X)

    def left_out_scores(self) -> np.ndarray:
        """Returns the leave-one-out `score_samples` of the training vectors, shape `[vector_count]`."""
        check_is_fitted(self)
        if self.left_out_ is None:
            self.left_out_ = -self._compute_left_out_outlier_scores()
        return self.left_out_

    def fit_and_score_unlabelled(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike) -> np.ndarray:
        """Calls `fit`, and returns the outlier scores of `unlabelled`: leave-one-out, if the fit uses them."""
        return self.fit(X, y, unlabelled).compute_outlier_scores(unlabelled)

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        """Computes any state that scoring needs besides `vectors_` and `class_of_`, which are the arguments."""

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Returns one score per row of `vectors`. Higher is more anomalous."""
        raise InputError(f"The detector {type(self).__name__} must implement _compute_outlier_scores(vectors).")

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        """Returns the leave-one-out outlier score of each row of `vectors_`."""
        raise InputError(
            f"The detector {type(self).__name__} has no leave-one-out scores, which left_out_scores() and Fusion "
            "require. Implement _compute_left_out_outlier_scores()."
        )

    def _store_training_data(self, X: ArrayLike, y: ArrayLike | None) -> None:
        vectors = self._validate_training(X)
        self.classes_, self.class_of_ = arrays.encode_classes(y, len(vectors))
        self.n_features_in_ = vectors.shape[1]
        is_centred = self._centres_inputs and self.input_name == "vectors"
        self.centre_ = vectors.mean(axis=0) if is_centred else np.zeros(vectors.shape[1])
        self.vectors_ = vectors - self.centre_
        self.left_out_ = None
        for name in list(vars(self)):  # values cached from an earlier fit are stale
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(self, name)

    def _centre_queries(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self._validate_queries(X, "vectors to score", self.n_features_in_) - self.centre_

    def _check_reference_count(self, reference_count: int, limit: int = MAX_REFERENCE_VECTORS) -> None:
        """Limits the training size of a detector that compares each vector with all `reference_count` others."""
        hint = "Use the mahalanobis detector."
        limits.check_limit(type(self).__name__, reference_count, limit, "training vectors", hint)

    def _encode_one_hot_labels(self) -> np.ndarray:
        return np.eye(len(self.classes_))[self.class_of_]
