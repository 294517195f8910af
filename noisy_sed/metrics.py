"""Evaluation metrics: confidence intervals, detection errors and the NIST identification cost."""

import numpy as np
from numpy.typing import ArrayLike

from noisy_sed.errors import InputError

OUT_OF_SET = "out_of_set"
NIST_PRIOR = 0.23


def compute_confidence_interval(values: ArrayLike) -> tuple[float, float | None]:
    """Returns the mean of `values`, and the half-width of its 95% Student interval, or None for a single value."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return float(values.mean()), None
    from scipy import special  # scipy.stats takes five times as long to import

    half_width = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    return float(values.mean()), float(half_width)


def compute_proportion_interval(successes: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Returns Wilson's 95% interval of the mean of `successes`, for a sample of whole groups.

    The sample size is divided by the design effect, and the quantile is Student's for the number of groups.

    Args:
      successes: Values from 0 to 1, shape `[clip_count]`.
      groups: Group indices from 0, without gaps, of the same shape.
    """
    from scipy import special

    if (group_count := groups.max() + 1) < 2:
        return 0.0, 1.0
    mean, clip_count = successes.mean(), len(successes)
    variance = np.square(np.bincount(groups, successes - mean) / clip_count).sum() * group_count / (group_count - 1)
    effective_count = min(clip_count, mean * (1 - mean) / variance) if variance else clip_count
    ratio = special.stdtrit(group_count - 1, 0.975) ** 2 / effective_count
    centre, half_width = mean + ratio / 2, np.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    return max(float((centre - half_width) / (1 + ratio)), 0.0), min(float((centre + half_width) / (1 + ratio)), 1.0)


def det_curve(outlier_scores: ArrayLike, is_out_of_set: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Computes the detection error trade-off curve.

    Args:
      outlier_scores: Shape `[vector_count]`. Higher is more anomalous.
      is_out_of_set: The ground truth, as booleans of the same shape.

    Returns:
      For decreasing thresholds, the fraction of in-set vectors rejected, and of out-of-set vectors missed.
    """
    from sklearn.metrics import roc_curve

    mask = np.asarray(is_out_of_set, bool)
    if mask.all() or not mask.any():
        raise InputError(
            f"is_out_of_set must mark both in-set and out-of-set vectors, got {mask.sum()} out-of-set of {mask.size}."
        )
    false_alarm_rates, hit_rates, _ = roc_curve(mask, outlier_scores)
    return false_alarm_rates, 1 - hit_rates


def equal_error_rate(outlier_scores: ArrayLike, is_out_of_set: ArrayLike) -> float:
    """Returns the rate, in percent, at which both errors of `det_curve` are equal, by linear interpolation."""
    false_alarm_rates, miss_rates = det_curve(outlier_scores, is_out_of_set)
    return 100 * float(np.interp(0, false_alarm_rates - miss_rates, false_alarm_rates))


def nist_cost(predicted: ArrayLike, truth: ArrayLike, prior: float = NIST_PRIOR) -> float:
    """Returns `100 * ((1 - prior) * mean error rate of the target classes + prior * error rate on out_of_set)`.

    Args:
      predicted: Predicted labels, shape `[vector_count]`.
      truth: True labels of the same shape. The mean is over its classes, and a term without vectors is 0.
      prior: The weight of out-of-set errors.
    """
    predicted, truth = np.asarray(predicted).astype(str), np.asarray(truth).astype(str)
    if predicted.shape != truth.shape:
        raise InputError(f"Expected {truth.size} predictions, one per true label, got {predicted.size}.")
    classes, class_indices = np.unique(truth, return_inverse=True)
    error_rates = np.bincount(class_indices, predicted != truth) / np.bincount(class_indices)
    target_mask = classes != OUT_OF_SET
    target_cost = (1 - prior) * error_rates[target_mask].sum() / max(target_mask.sum(), 1)
    return 100 * float(target_cost + prior * error_rates[~target_mask].sum())
