"""Assigns issue types. A type that changes a label needs more evidence than the label posterior alone."""

import numpy as np

from noisy_sed.label_quality.posterior import LabelPosterior

ISSUE_TYPES = ("ok", "unsure", "mislabelled", "out_of_vocabulary")

_ISSUE_THRESHOLD = 0.5
_MIN_SUGGESTION_FRACTION = 0.25  # of the error probability
_RISK_PER_CLIP, _MAX_RISK, _MIN_CLASS_SIZE = 1 / 3000, 0.12, 8
_SEPARABLE_RANGE, _SEPARABLE_RISK = (0.85, 1.0), 0.2  # if noise explains all disagreement, the class size is irrelevant
_AMBIGUOUS_RANGE = (0.1, 0.9)  # of the error probability
# Over each range, the allowed risk rises from 0 to its full value.
_EXPLAINED_RANGE, _ANCHOR_RANGE, _CLARITY_RANGE = (0.3, 0.45), (0.3, 0.45), (0.6, 0.7)


def classify_issues(
    posterior: LabelPosterior, labels: np.ndarray, disagreement_count: int, anchor_noise_rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each clip's element of `ISSUE_TYPES`, and its suggested class index or -1.

    The posterior takes some hard clips with correct labels for noise, and is overconfident in a small class.

    Args:
      posterior: Of all clips.
      labels: Class indices, shape `[clip_count]`.
      disagreement_count: The number of labels that differ from their cross-validated prediction.
      anchor_noise_rate: That fraction among the most confident predictions, where hard clips do not contribute.
    """
    error_probabilities, alternative_classes, alternative_probabilities = posterior
    error_count, class_sizes = max(error_probabilities.sum(), 1e-9), np.bincount(labels)[labels]
    ambiguous_count, confident_count = (int(np.sum(error_probabilities > bound)) for bound in _AMBIGUOUS_RANGE)
    # Noise explains much of the disagreement, and it either affects easy clips too, or is clearly separated.
    explained_fraction = error_count / max(disagreement_count, 1)
    explained_factor = np.interp(explained_fraction, _EXPLAINED_RANGE, [0, 1])
    anchor_factor = np.interp(anchor_noise_rate * len(labels) / error_count, _ANCHOR_RANGE, [0, 1])
    clarity_factor = np.interp(confident_count / max(ambiguous_count, 1), _CLARITY_RANGE, [0, 1])
    separable_risk = np.interp(explained_fraction, _SEPARABLE_RANGE, [0, _SEPARABLE_RISK])
    max_risks = np.maximum(np.minimum(_RISK_PER_CLIP * class_sizes, _MAX_RISK), separable_risk)
    max_risks *= explained_factor * (class_sizes >= _MIN_CLASS_SIZE)

    ok_mask = error_probabilities < _ISSUE_THRESHOLD
    suggestion_mask = ~ok_mask & (alternative_probabilities >= _MIN_SUGGESTION_FRACTION * error_probabilities)
    mislabelled_mask = alternative_probabilities > 1 - max(anchor_factor, clarity_factor) * max_risks
    oov_mask = ~suggestion_mask & (error_probabilities > 1 - clarity_factor * max_risks)
    issue_types = np.select([ok_mask, mislabelled_mask, oov_mask], ["ok", "mislabelled", "out_of_vocabulary"], "unsure")
    return issue_types, np.where(suggestion_mask, alternative_classes, -1)
