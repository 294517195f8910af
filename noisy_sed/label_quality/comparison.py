"""Compares representations of the clips by how well they predict noisy labels in other groups."""

from collections.abc import Sequence

import numpy as np

from noisy_sed.labels import count_class_groups, encode_groups
from noisy_sed.linalg.kernel_ridge import KernelRidgeClassifier

_MIN_GROUPS_PER_CLASS = 4
_MIN_CLIPS_PER_CLASS = 20
_SLOPES = (0, 2, 3, 4.5, 7, 10, 15, 22)
_NOISE_RATES = (0.05, 0.2, 0.4, 0.6)
_MIN_TOTAL_DIFFERENCE = (
    3.0  # in nats; on a few clips, or if all are correct, a smaller one is consistent but irrelevant
)


def assign_cross_validation_groups(groups: Sequence[str] | np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns group indices. In a class with too few groups to hold one out, each clip becomes a separate group."""
    group_indices = encode_groups(groups)
    ungrouped_mask = count_class_groups(labels, group_indices)[labels] < _MIN_GROUPS_PER_CLASS
    return np.unique(np.where(ungrouped_mask, -1 - np.arange(len(labels)), group_indices), return_inverse=True)[1]


def sample_clips(labels: np.ndarray, max_count: int) -> np.ndarray:
    """Returns the sorted indices of at most `max_count` of `labels`, with large classes reduced first.

    If that would leave fewer than 20 clips per class, it samples only the largest classes.
    """
    _, labels, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    ranks_in_class = np.arange(len(labels)) - (np.cumsum(class_sizes) - class_sizes)[labels[order]]
    class_ranks = np.argsort(np.argsort(-class_sizes, kind="stable"))[labels[order]]
    excluded_mask = class_ranks >= max_count // _MIN_CLIPS_PER_CLASS
    return np.sort(order[np.lexsort([ranks_in_class, excluded_mask])[:max_count]])


class RepresentationScorer:
    """Scores vectors against the `labels` of clips in `groups`, which are names, or "" for none."""

    def __init__(self, labels: np.ndarray, groups: Sequence[str] | np.ndarray) -> None:
        self._labels = np.unique(labels, return_inverse=True)[1]
        self._groups = assign_cross_validation_groups(groups, self._labels)
        self._targets = np.eye(self._labels.max() + 1, dtype=np.float32)[self._labels]

    def compute_clip_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Returns each label's log-likelihood above chance, under a kernel classifier fitted without its group.

        The likelihood mixes in uniform noise, so a wrong label has a bounded cost. It varies less than accuracy.

        Args:
          vectors: Unit vectors, shape `[clip_count, size]`.
        """
        class_scores = KernelRidgeClassifier.compute_left_out_class_scores(vectors, self._targets, self._groups)
        margins = class_scores - class_scores[np.arange(len(vectors)), self._labels, None]
        ratios = (self._targets.shape[1] / np.exp(slope * margins.astype(float)).sum(1) for slope in _SLOPES)
        return max((np.log((1 - rate) * ratio + rate) for ratio in ratios for rate in _NOISE_RATES), key=np.sum)


def is_better(scores: np.ndarray, reference_scores: np.ndarray, standard_errors: float) -> bool:
    """Returns whether the sum of `scores` exceeds that of `reference_scores` by `standard_errors`, paired by clip."""
    differences = scores - reference_scores
    return bool(differences.sum() > _MIN_TOTAL_DIFFERENCE + standard_errors * differences.std() * np.sqrt(len(scores)))
