"""Estimates each label's error probability and issue type. docs/audit.md describes the method."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from noisy_sed.label_quality.comparison import assign_cross_validation_groups
from noisy_sed.label_quality.decisions import classify_issues
from noisy_sed.label_quality.feature_space import FeatureNormaliser, concatenate_features
from noisy_sed.label_quality.noise_model import LabelNoiseModel
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.linalg.kernel_ridge import CrossValidatedKernelRidge, compute_class_weights

_ROUND_COUNT = 4
_TEMPERATURE_CLIPS, _MAX_TEMPERATURE = 20, 1.6
_MAX_CLASS_WEIGHT_RATIO = 1.75
_MAX_OOV_LOGIT_SHIFT = 20

_ANCHOR_FRACTION = 0.25
_AGREEMENT_RANGE = (0.03, 0.15)  # of kappa, over which the reliability rises to 1
_AGREEMENT_STANDARD_ERRORS = 3
_MIN_RELIABILITY = 0.01  # positive, to preserve the order of the error probabilities

_GENERALISATION_GAP_RANGE = (0.1, 0.25)  # an embedding's weight falls from 1 to 0 over this range
_MAX_GAP_SAMPLES = 400  # per split


class LabelIssues(NamedTuple):
    """The result of `find_label_issues`. Every array has shape `[clip_count]`.

    Attributes:
      posterior: The error probability and the alternative class of each label.
      issue_types: Elements of `decisions.ISSUE_TYPES`.
      suggested_classes: The index of a replacement class, or -1 for none.
      reliability: The factor on every error probability. It is below 1 if the features barely predict the labels.
    """

    posterior: LabelPosterior
    issue_types: np.ndarray
    suggested_classes: np.ndarray
    reliability: float


def find_label_issues(
    descriptors: np.ndarray,
    embeddings: Sequence[np.ndarray],
    labels: np.ndarray,
    groups: Sequence[str] | np.ndarray,
    train_mask: np.ndarray,
    train_references_only: bool = False,
    verified_mask: np.ndarray | None = None,
    has_normalised_descriptors: bool = False,
) -> LabelIssues:
    """Estimates the quality of each label from the clips of other groups.

    Args:
      descriptors: Features that do not depend on the labels, shape `[clip_count, descriptor_size]`.
      embeddings: One array of model embeddings per seed, shape `[clip_count, embedding_size]`. May be empty.
      labels: Class indices, shape `[clip_count]`. Every class must occur.
      groups: The group name of each clip, or "" for none.
      train_mask: True for the clips that the models were trained on, shape `[clip_count]`.
      train_references_only: Whether only training clips are reference samples. The other clips are still evaluated,
        but influence no fit, so they can validate a classifier that is trained on the result.
      verified_mask: True for the labels that a person confirmed, shape `[clip_count]`. They are fixed targets, and
        their error probability is 0.
      has_normalised_descriptors: Whether `descriptors` are unit vectors from a `DescriptorModel`.
    """
    verified_mask = np.zeros(len(labels), bool) if verified_mask is None else verified_mask
    group_indices = assign_cross_validation_groups(groups, labels)
    descriptors = FeatureNormaliser.fit_descriptors(descriptors, has_normalised_descriptors).transform(descriptors)
    embeddings = [FeatureNormaliser.fit(vectors).transform(vectors) for vectors in embeddings]
    weights = _compute_embedding_weights(descriptors, embeddings, labels, group_indices, train_mask)
    features = concatenate_features(descriptors, embeddings, weights)

    reference_mask = train_mask if train_references_only else np.ones(len(labels), bool)
    reference_labels, class_count = labels[reference_mask], int(labels.max()) + 1
    regressor = CrossValidatedKernelRidge(features, labels, group_indices, reference_mask)
    noise_model = LabelNoiseModel.from_prior(class_count)
    targets = np.eye(class_count + 1, dtype=np.float32)[labels]  # the last column is "out of vocabulary" (OOV)
    # With few clips per class, a confident mistake would spread to the neighbours.
    temperature = min(1 + _TEMPERATURE_CLIPS * class_count / len(reference_labels), _MAX_TEMPERATURE)
    for round_index in range(_ROUND_COUNT):  # each round regresses on the previous round's posterior
        class_scores = regressor.predict(targets)
        class_scores[:, :-1] *= _compute_balancing_factors(targets[reference_mask, :-1], labels)
        if not round_index:  # later, a label influences its own prediction through its neighbours' posteriors
            reliability = _estimate_reliability(class_scores[reference_mask, :-1].argmax(1), reference_labels)
        noise_model = noise_model.fit(class_scores[reference_mask], reference_labels)
        tempered_posterior = special.softmax(noise_model.compute_log_posterior(class_scores, labels, temperature), 1)
        targets = np.where(verified_mask[:, None], targets, tempered_posterior)
    log_posterior = noise_model.compute_log_posterior(class_scores, labels)
    anchor_noise_rate = 0.0
    if (unverified_mask := reference_mask & ~verified_mask).any():  # a hard verified clip is no evidence of noise
        anchor_noise_rate = _estimate_anchor_noise_rate(class_scores[unverified_mask, :-1], labels[unverified_mask])
        _calibrate_oov_prior(log_posterior, labels, anchor_noise_rate, unverified_mask)
    posterior = _summarise_posterior(log_posterior, labels, reliability).mark_clean(verified_mask)
    disagreement_count = np.sum((class_scores[:, :-1].argmax(1) != labels) & ~verified_mask)
    return LabelIssues(
        posterior, *classify_issues(posterior, labels, disagreement_count, anchor_noise_rate), reliability
    )


def _compute_embedding_weights(
    descriptors: np.ndarray,
    embeddings: Sequence[np.ndarray],
    labels: np.ndarray,
    group_indices: np.ndarray,
    train_mask: np.ndarray,
) -> list[float]:
    """Returns a weight in [0, 1] for each of `embeddings`, which is low if its model memorised the training labels.

    Memorised labels score much higher than validation labels. The two splits may also differ in noise rate, but that
    affects the descriptors equally, so the score ratio is divided by that of the descriptors.
    """
    if train_mask.all() or not embeddings:
        return [1.0] * len(embeddings)
    rng = np.random.default_rng(0)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(mask))[:_MAX_GAP_SAMPLES] for mask in (train_mask, ~train_mask)]
    )
    sample_labels, sample_groups = (np.unique(ids[rows], return_inverse=True)[1] for ids in (labels, group_indices))
    targets = np.eye(sample_labels.max() + 1, dtype=np.float32)[sample_labels]

    def compute_score_ratio(vectors: np.ndarray) -> float:
        class_scores = CrossValidatedKernelRidge(vectors[rows], sample_labels, sample_groups).predict(targets)
        label_scores = (class_scores * targets).sum(1)
        return max(label_scores[~train_mask[rows]].mean(), 1e-3) / max(label_scores[train_mask[rows]].mean(), 1e-3)

    expected_ratio = compute_score_ratio(descriptors)
    gaps = [1 - compute_score_ratio(vectors) / expected_ratio for vectors in embeddings]
    return [float(np.interp(gap, _GENERALISATION_GAP_RANGE, [1, 0])) for gap in gaps]


def _compute_balancing_factors(targets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `[clip_count, class_count]` factors on the class scores.

    A rare class has its full weight on clips with its label, and a capped weight on all others, which it would
    otherwise attract.
    """
    class_weights = compute_class_weights(targets)
    capped_weights = np.minimum(class_weights, _MAX_CLASS_WEIGHT_RATIO * class_weights.min())
    return np.where(labels[:, None] == np.arange(len(class_weights)), class_weights, capped_weights)


def _estimate_anchor_noise_rate(class_scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the fraction of the most confident predictions that differ from the label, minus its standard error."""
    second_scores, top_scores = np.partition(class_scores, -2)[:, -2:].T
    anchors = np.argsort(second_scores - top_scores)[: math.ceil(_ANCHOR_FRACTION * len(labels))]
    rate = np.mean(class_scores[anchors].argmax(1) != labels[anchors])
    return float(rate - np.sqrt(rate * (1 - rate) / len(anchors)))


def _estimate_reliability(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Returns a factor in (0, 1]. Predictions that match the labels barely above chance are no evidence of errors.

    It depends on the lower confidence bound of Cohen's kappa, which allows for uneven classes and for few clips.
    """
    class_count, clip_count = max(predictions.max(), labels.max()) + 1, len(labels)
    chance = (
        np.bincount(predictions, minlength=class_count) @ np.bincount(labels, minlength=class_count) / clip_count**2
    )
    margin = _AGREEMENT_STANDARD_ERRORS * np.sqrt(chance * (1 - chance) / clip_count)
    kappa = (np.mean(predictions == labels) - margin - chance) / max(1 - chance, 1e-9)
    return float(np.interp(kappa, _AGREEMENT_RANGE, [_MIN_RELIABILITY, 1]))


def _calibrate_oov_prior(
    log_posterior: np.ndarray, labels: np.ndarray, min_noise_rate: float, reference_mask: np.ndarray
) -> None:
    """Raises the OOV column of `log_posterior` in place, until the mean error probability is `min_noise_rate`.

    The likelihood barely separates OOV clips from weak examples of a class, so EM can underestimate their number.
    """
    probabilities = special.softmax(log_posterior[reference_mask], 1)
    label_probabilities = probabilities[np.arange(len(probabilities)), labels[reference_mask]].astype(float)
    oov_probabilities = probabilities[:, -1].astype(float)

    def compute_noise_deficit(shift: float) -> float:
        return min_noise_rate - 1 + np.mean(label_probabilities / (1 + oov_probabilities * np.expm1(shift)))

    if compute_noise_deficit(0) > 0 > compute_noise_deficit(_MAX_OOV_LOGIT_SHIFT):
        log_posterior[:, -1] += optimize.brentq(compute_noise_deficit, 0, _MAX_OOV_LOGIT_SHIFT)


def _summarise_posterior(log_posterior: np.ndarray, labels: np.ndarray, reliability: float) -> LabelPosterior:
    """Reduces the unnormalised `log_posterior`, which it overwrites, to a `LabelPosterior`."""
    rows = np.arange(len(labels))
    label_logits = log_posterior[rows, labels]
    log_posterior[rows, labels] = -np.inf
    error_logits, alternative_classes = special.logsumexp(log_posterior, 1), log_posterior[:, :-1].argmax(1)
    error_probabilities = reliability * special.expit((error_logits - label_logits).astype(float))
    alternative_fractions = np.exp(log_posterior[rows, alternative_classes] - error_logits)
    return LabelPosterior(error_probabilities, alternative_classes, error_probabilities * alternative_fractions)
