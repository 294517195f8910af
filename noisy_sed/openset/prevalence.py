"""Estimates the out-of-set fraction of an unlabelled set, and selects that fraction."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from noisy_sed.errors import InputError

_IN_SET_QUANTILES = np.linspace(0.7, 0.9, 9)
_CRITICAL_Z = 1.645  # one-sided, at 5%
_LOW_QUANTILES = np.linspace(0.2, 0.5, 9)
_HIGH_FRACTION, _MAX_FRACTION = 0.8, 0.96
_PRIOR_COUNT = 5  # pseudo-observations with the class proportions of the labelled vectors
_SHIFT_P_VALUE = 0.001
_EM_ITERATIONS = 20
_EPSILON = 1e-9


class PrevalenceEstimate(NamedTuple):
    """An estimated out-of-set fraction."""

    value: float
    standard_error: float

    @property
    def significant_value(self) -> float:
        """`value`, or 0 if it is not significantly above 0."""
        return self.value if self.value > _CRITICAL_Z * self.standard_error else 0.0


def estimate_class_weights(scores: np.ndarray, predictions: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Estimates each class's proportion among the in-set unlabelled vectors, divided by that among the labelled ones.

    Expectation maximisation inverts the confusion matrix of the vectors whose score is typical of their prediction.
    The weights are 1 unless a chi-squared test shows that the proportions differ, since they add variance.

    Args:
      scores: Outlier scores of held-out in-set vectors, followed by those of the unlabelled vectors.
      predictions: The predicted class index of each of `scores`.
      class_indices: The true class index of each held-out vector.

    Returns:
      One weight per class, with a mean of 1 over the held-out vectors.
    """
    labelled_count, class_count = len(class_indices), max(predictions.max(), class_indices.max()) + 1
    typical = np.zeros(len(scores))
    for class_index in np.unique(predictions[:labelled_count]):
        mask = predictions == class_index
        thresholds = np.quantile(scores[:labelled_count][mask[:labelled_count]], _IN_SET_QUANTILES)
        typical[mask] = (scores[mask, None] <= thresholds).mean(axis=1)
    confusion = np.zeros((class_count, class_count))
    np.add.at(confusion, (class_indices, predictions[:labelled_count]), typical[:labelled_count])
    counts = np.bincount(predictions[labelled_count:], typical[labelled_count:], class_count)
    table, weights = np.stack([confusion.sum(axis=0), counts]), np.ones(class_count)
    table = table[:, table[0] > 0]
    if not counts.any() or stats.chi2_contingency(table).pvalue > _SHIFT_P_VALUE:
        return weights
    counts = counts + _PRIOR_COUNT * confusion.sum(axis=0) / confusion.sum()
    for _ in range(_EM_ITERATIONS):
        weights *= confusion @ (counts / (weights @ confusion + _EPSILON)) / (confusion.sum(axis=1) + _EPSILON)
    return weights / weights[class_indices].mean()


def estimate_prevalence(
    scores: np.ndarray, weights: np.ndarray, quantiles: np.ndarray = _IN_SET_QUANTILES
) -> PrevalenceEstimate:
    """Estimates the out-of-set fraction of an unlabelled set.

    Few out-of-set vectors score below a high quantile of the in-set scores, so the deficit of unlabelled vectors
    below it is the fraction. Any that do score so low make it an underestimate.

    Args:
      scores: Outlier scores of held-out in-set vectors, followed by those of the unlabelled vectors.
      weights: The `estimate_class_weights` of each held-out vector's class.
      quantiles: The quantiles to average over.
    """
    # np.quantile does not interpolate with weights.
    order = np.argsort(scores[: len(weights)])
    ranks = np.cumsum(weights[order]) - weights[order]
    thresholds = np.interp(quantiles * ranks[-1], ranks, scores[order])
    expected, actual = np.split((scores[:, None] <= thresholds).mean(axis=1), [len(weights)])
    expected_mean = float(np.mean(weights * expected))
    ratio = float(actual.mean() / expected_mean)
    variance = actual.var() / len(actual) + ratio**2 * np.var(weights * (expected - expected_mean)) / len(expected)
    return PrevalenceEstimate(max(0.0, 1 - ratio), math.sqrt(variance) / expected_mean)


def check_prevalence(scores: np.ndarray, weights: np.ndarray) -> None:
    """Raises an `InputError` if the `estimate_prevalence` of the arguments is near 1, as for mismatched sets."""
    fraction = estimate_prevalence(scores, weights).value
    if fraction > _HIGH_FRACTION:
        # Unrelated vectors can overlap the upper in-set scores, but only a real in-set remainder has the lower ones.
        fraction = max(fraction, estimate_prevalence(scores, weights, _LOW_QUANTILES).value)
    if fraction > _MAX_FRACTION:
        raise InputError(
            "The unlabelled set (dev) does not resemble train: expected an out-of-set fraction of at most "
            f"{_MAX_FRACTION:.0%}, and estimated {fraction:.0%}. Check that both have the same extractor, "
            "normalisation and column order. If the fraction is correct, set share (selection.share in a config)."
        )


def select_top_outliers(outlier_scores: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a mask of the `fraction` of `outlier_scores` that is highest. Earlier entries win ties."""
    mask = np.zeros(len(outlier_scores), bool)
    mask[np.argsort(-outlier_scores, kind="stable")[: round(fraction * len(outlier_scores))]] = True
    return mask
