"""A semi-supervised detector and classifier, which learns the out-of-set class from unlabelled vectors."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.linalg import arrays, kernel_ridge
from noisy_sed.metrics import NIST_PRIOR
from noisy_sed.openset.base import MAX_REFERENCE_VECTORS, Detector
from noisy_sed.openset.duplicates import find_distinct_rows
from noisy_sed.openset.gaussians import ClassGaussians
from noisy_sed.openset.prevalence import (
    PrevalenceEstimate,
    check_prevalence,
    estimate_class_weights,
    estimate_prevalence,
)

_MAX_KERNEL_ELEMENTS, _MAX_LOGITS = 900_000_000, 30_000_000
_NEIGHBOUR_COUNT = 20
_NEIGHBOUR_WEIGHT = 3.0
_OUT_OF_SET_WEIGHT = 0.6  # that class has only pseudo-labels
# Multiplies the odds of out-of-set in the pseudo-labels. Nearby labelled vectors outweigh a false out-of-set label,
# but nothing corrects an out-of-set vector that gets a target label.
_OUT_OF_SET_ODDS_FACTOR = 1.45
_ROUNDS_PER_GAUSSIAN_FIT = 3
_MIN_FRACTION = 0.01  # keeps the out-of-set class non-empty, so that it still ranks vectors
_MAX_SPURIOUS_FRACTION = 0.1
_MIN_CLASS_WEIGHT, _MAX_UNVALIDATED_CLASS_WEIGHT = 0.2, 1.5
_FOLD_COUNT, _MAX_HIDDEN_VECTORS = 4, 2000
_MIN_BALANCED_CLASS_SIZE = 20
_MAX_QUERY_MAGNITUDE = 1e15  # far from all training vectors, and its square fits in float32

type _Solver = kernel_ridge.ExactKernelRidge | kernel_ridge.LandmarkKernelRidge


class _Rounds(NamedTuple):
    log_odds: np.ndarray  # of out-of-set, in the last round
    initial_fraction: float  # the estimate of the first round
    class_weights: np.ndarray


class SelfTraining(Detector):
    """Labels every unlabelled vector as out-of-set, and then updates these pseudo-labels in rounds.

    A round scores each vector leave-one-out, so that no pseudo-label confirms itself. The logits are a sum of kernel
    ridge regression, a Gaussian per class, and the neighbours' mean out-of-set label. Their softmax, shifted so that
    slightly more than `share` of the unlabelled vectors are out-of-set, gives the next pseudo-labels. Duplicates
    would confirm each other, so exact and near ones are skipped, and get the scores of their originals.

    Args:
      share: The out-of-set fraction of the unlabelled vectors. None estimates it in every round.
      gamma: The RBF kernel's coefficient, for vectors of unit total variance.
      ridge: Added to the kernel's diagonal.
      rounds: The number of pseudo-label updates.
      landmarks: The number of centres that approximate the kernel of more than 6 times as many vectors.

    Attributes:
      share_: The out-of-set fraction that is used, and `estimate_` its estimate.
      unlabelled_scores_: The leave-one-out `score_samples` of the unlabelled vectors.
      mix_: The weights of the regression and of the Gaussians in the logits.
      votes_: The out-of-set label of each row of `vectors_`, which has the distinct labelled and unlabelled vectors.
    """

    def __init__(
        self,
        share: float | None = None,
        gamma: float = kernel_ridge.DEFAULT_GAMMA,
        ridge: float = kernel_ridge.DEFAULT_RIDGE,
        rounds: int = 7,
        landmarks: int = kernel_ridge.DEFAULT_LANDMARK_COUNT,
    ) -> None:
        self.share = share
        self.gamma = gamma
        self.ridge = ridge
        self.rounds = rounds
        self.landmarks = landmarks

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, unlabelled: ArrayLike | None = None) -> Self:
        """Fits the detector with the arguments of `Detector.fit`, of which `unlabelled` is required."""
        if unlabelled is None or not np.size(unlabelled):
            raise InputError(
                "The self_training detector requires unlabelled vectors, and got none. "
                "Use it in the openset command, or call fit(X, y, unlabelled)."
            )
        if min(self.rounds, self.landmarks) < 1:
            raise InputError(f"rounds and landmarks must be at least 1, got {self.rounds} and {self.landmarks}.")
        self._store_training_data(X, y)
        unlabelled = self._validate_unlabelled(X, unlabelled, self.n_features_in_) - self.centre_
        self.check_size(len(self.vectors_) + len(unlabelled), len(self.classes_))
        train, dev = find_distinct_rows(self.vectors_, self.class_of_, unlabelled)
        labelled_count, self.class_of_ = len(train.rows), self.class_of_[train.rows]
        vectors = np.vstack([self.vectors_[train.rows], unlabelled[dev.rows]])
        self.scale_ = (self.gamma / arrays.compute_total_variance(vectors)) ** 0.5
        self.vectors_ = (vectors * self.scale_).astype(np.float32)
        solver = kernel_ridge.create_solver(self.vectors_, self.ridge, self.landmarks)
        self.kernel_centres_ = solver.centres.astype(np.float64)
        neighbours = arrays.find_nearest_neighbours(self.vectors_, self.vectors_, _NEIGHBOUR_COUNT, skip_first=True)
        log_odds, initial_fraction, class_weights = self._run_rounds(solver, neighbours)
        if self.share is None:
            check_prevalence(log_odds, class_weights[self.class_of_])
            # A pseudo-label returns to its vector through the neighbours, most where unlabelled vectors are dense.
            if class_weights.max() > _MAX_UNVALIDATED_CLASS_WEIGHT:
                self.estimate_ = self._cross_validate_estimate(solver, neighbours, class_weights)
        self.biases_[-1] = shift = -np.quantile(log_odds[labelled_count:], 1 - self._get_clipped_fraction())
        scores = -(log_odds + shift)
        self.left_out_, self.unlabelled_scores_ = scores[train.inverse], scores[labelled_count + dev.inverse]
        # Pseudo-labels bias the estimate upwards after round 0. If round 0 estimated 0, treat a final estimate below
        # _MAX_SPURIOUS_FRACTION as confirmation bias.
        is_spurious = initial_fraction == 0 and self.estimate_.value < _MAX_SPURIOUS_FRACTION
        estimated_fraction = 0.0 if is_spurious else self.estimate_.significant_value
        self.share_ = estimated_fraction if self.share is None else self.share
        return self

    def fit_and_score_unlabelled(self, X: ArrayLike, y: ArrayLike, unlabelled: ArrayLike) -> np.ndarray:
        """Calls `fit`, and returns the leave-one-out outlier scores of `unlabelled`."""
        return -self.fit(X, y, unlabelled).unlabelled_scores_

    def classify_and_score(self, X: ArrayLike, prior: float = NIST_PRIOR) -> tuple[np.ndarray, np.ndarray]:
        """Classifies the rows of `X` to minimise the NIST cost with this `prior`. If `share_` is 0, none is rejected.

        Returns:
          Indices into `classes_`, with `len(classes_)` for out-of-set; and the outlier scores.
        """
        best_classes, margins, log_odds = self._compute_decisions(self._centre_queries(X)).T
        prior_correction = special.logit(prior) - special.logit(self._get_clipped_fraction())
        reject_mask = (margins + prior_correction > 0) & (self.share_ > 0)
        return np.where(reject_mask, len(self.classes_), best_classes.astype(int)), log_odds

    def check_size(self, vector_count: int, class_count: int) -> None:
        """Raises an `InputError` if `vector_count` labelled and unlabelled vectors exceed a limit."""
        name, hint = "Self-training", "Use the mahalanobis detector with the linear back end."
        limits.check_limit(name, vector_count, MAX_REFERENCE_VECTORS, "training and unlabelled vectors", hint)
        limits.check_limit(name, vector_count * class_count, _MAX_LOGITS, "vectors times classes", hint)
        element_count = vector_count * kernel_ridge.count_centres(vector_count, self.landmarks)
        limits.check_limit(name, element_count, _MAX_KERNEL_ELEMENTS, "kernel elements", "Use fewer landmarks.")

    def _run_rounds(
        self,
        solver: _Solver,
        neighbours: np.ndarray,
        hidden_rows: np.ndarray | None = None,
        class_weights: np.ndarray | None = None,
    ) -> _Rounds:
        """Updates the pseudo-labels and the model, and estimates the fraction against the labelled vectors.

        With `hidden_rows`, those labelled vectors are treated as unlabelled, and the estimate is against them alone,
        with the given `class_weights`.
        """
        vectors, class_count, labelled_count = self.vectors_, len(self.classes_), len(self.class_of_)
        labels = np.append(self.class_of_, np.full(len(vectors) - labelled_count, class_count))
        reference_rows = np.arange(labelled_count) if hidden_rows is None else hidden_rows
        compared_rows = np.append(reference_rows, np.arange(labelled_count, len(vectors)))
        if hidden_rows is not None:
            labels[hidden_rows] = class_count
        targets, is_labelled = np.eye(class_count + 1)[labels], labels < class_count
        for round_index in range(self.rounds):
            self.weights_, predictions = solver.solve(targets)
            if round_index % _ROUNDS_PER_GAUSSIAN_FIT == 0:
                self.gaussians_ = ClassGaussians().fit(vectors.astype(np.float64), targets)
                log_ratios = self.gaussians_.compute_log_ratios(vectors, targets)
            self.votes_ = targets[:, -1].copy()
            class_scores = np.stack([predictions, log_ratios], axis=-1)
            self.mix_, self.biases_ = _fit_calibration(class_scores[is_labelled, :-1], labels[is_labelled])
            logits = self._compute_logits(class_scores, neighbours)
            log_odds = _compute_out_of_set_log_odds(logits)
            if hidden_rows is None or class_weights is None:
                class_weights = estimate_class_weights(log_odds, logits[:, :-1].argmax(axis=1), self.class_of_)
            weights = class_weights[self.class_of_[reference_rows]]
            self.estimate_ = estimate_prevalence(log_odds[compared_rows], weights / weights.mean())
            if round_index == 0:
                initial_fraction = self.estimate_.value
            fraction = special.expit(special.logit(self._get_clipped_fraction()) + np.log(_OUT_OF_SET_ODDS_FACTOR))
            if self.share is None:  # without its prior, a frequent class stays out-of-set and inflates the estimate
                logits[:, :-1] += np.log(class_weights + _MIN_CLASS_WEIGHT)
            logits[:, -1] -= np.quantile(_compute_out_of_set_log_odds(logits[labelled_count:]), 1 - fraction)
            targets[~is_labelled] = special.softmax(logits[~is_labelled], axis=1)
        assert class_weights is not None
        return _Rounds(log_odds, initial_fraction, class_weights)

    def _cross_validate_estimate(
        self, solver: _Solver, neighbours: np.ndarray, class_weights: np.ndarray
    ) -> PrevalenceEstimate:
        """Repeats the rounds with a fold's labels hidden, so that its scores have the bias of the unlabelled ones."""
        order, estimates = np.argsort(self.class_of_, kind="stable"), []
        for fold in range(min(_FOLD_COUNT, math.ceil(_FOLD_COUNT * _MAX_HIDDEN_VECTORS / len(order)))):
            (detector := copy.copy(self))._run_rounds(solver, neighbours, order[fold::_FOLD_COUNT], class_weights)
            estimates.append(detector.estimate_.value)
        return self.estimate_._replace(value=float(np.mean(estimates)))

    def _get_clipped_fraction(self) -> float:
        fraction = self.estimate_.value if self.share is None else self.share
        return float(np.clip(fraction, _MIN_FRACTION, 1 - _MIN_FRACTION))

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        return self._compute_decisions(vectors)[:, 2]

    def _compute_decisions(self, vectors: np.ndarray) -> np.ndarray:
        """Returns `[vector_count, 3]`: the best target class, and the out-of-set log odds against it and all."""

        def score_chunk(chunk: np.ndarray) -> np.ndarray:
            predictions = arrays.compute_rbf_kernel(chunk, self.kernel_centres_, 1.0) @ self.weights_
            queries = np.clip(chunk, -_MAX_QUERY_MAGNITUDE, _MAX_QUERY_MAGNITUDE).astype(np.float32)
            neighbours = arrays.find_nearest_neighbours(queries, self.vectors_, _NEIGHBOUR_COUNT)
            class_scores = np.stack([predictions, self.gaussians_.compute_log_ratios(chunk)], -1)
            logits = self._compute_logits(class_scores, neighbours)
            margins = logits[:, -1] - logits[:, :-1].max(1)
            return np.column_stack([logits[:, :-1].argmax(1), margins, _compute_out_of_set_log_odds(logits)])

        return arrays.map_chunks(score_chunk, vectors * self.scale_, len(self.kernel_centres_))

    def _compute_logits(self, class_scores: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        logits = class_scores @ self.mix_ + self.biases_
        neighbour_term = _NEIGHBOUR_WEIGHT * self.votes_[neighbours].mean(axis=1)
        logits[:, -1] = _OUT_OF_SET_WEIGHT * class_scores[:, -1] @ self.mix_ + neighbour_term + self.biases_[-1]
        return logits


def _compute_out_of_set_log_odds(logits: np.ndarray) -> np.ndarray:
    return logits[:, -1] - special.logsumexp(logits[:, :-1], axis=1)


def _fit_calibration(class_scores: np.ndarray, class_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Minimises the class-balanced cross-entropy of `class_scores`, `[vector_count, class_count, model_count]`.

    An L2 penalty keeps the parameters near their defaults where the classes are too separable or too few to
    determine them.

    Returns:
      A weight per model, and a bias per class followed by 0 for out-of-set.
    """
    default_weights = np.array([7.0, 0.15])
    model_count, rows = len(default_weights), np.arange(len(class_indices))
    sample_weights = 1 / np.maximum(np.bincount(class_indices), _MIN_BALANCED_CLASS_SIZE)[class_indices]
    sample_weights /= sample_weights.mean()
    scaled = class_scores * default_weights

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scales, biases = np.exp(parameters[:model_count]), parameters[model_count:]
        log_probabilities = special.log_softmax(scaled @ scales + biases, axis=1)
        errors = np.exp(log_probabilities)
        errors[rows, class_indices] -= 1
        errors *= sample_weights[:, None]
        gradient = np.append(np.tensordot(errors, scaled, 2) * scales, errors.sum(axis=0))
        loss = parameters @ parameters - sample_weights @ log_probabilities[rows, class_indices]
        return loss, gradient + 2 * parameters

    initial = np.zeros(model_count + class_scores.shape[1])
    parameters = optimize.minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * len(initial), tol=1e-6
    ).x
    return default_weights * np.exp(parameters[:model_count]), np.append(parameters[model_count:], 0.0)
