"""Out-of-fold predictions for a data set whose validation split is too small to measure an accuracy."""

import numpy as np

from noisy_sed.label_quality.feature_space import FeatureNormaliser
from noisy_sed.labels import encode_groups
from noisy_sed.linalg.kernel_ridge import KernelRidgeClassifier

_MAX_CLIPS = 4096  # the time is cubic, and more clips have a large enough validation split


def predict_out_of_fold(
    descriptors: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    splits: np.ndarray,
    has_normalised_descriptors: bool = False,
) -> np.ndarray:
    """Classifies each training and validation clip with a kernel classifier that is fitted on all other groups.

    It uses neither the network's embeddings nor corrected labels, since both depend on the held-out labels.
    Fitted settings and descriptor weights depend on them too, but are only a few choices.

    Args:
      descriptors: Shape `[clip_count, size]`.
      labels: Class indices, shape `[clip_count]`.
      groups: Group names, or "" for none, shape `[clip_count]`.
      splits: Split names, shape `[clip_count]`.
      has_normalised_descriptors: Whether `descriptors` are unit vectors from a `DescriptorModel`.

    Returns:
      Class indices, shape `[clip_count]`: -1 for the other splits, and for all clips if over 4,096 would be classified.
    """
    mask, classes = np.isin(splits, ("train", "validation")), np.full(len(labels), -1)
    if mask.sum() <= _MAX_CLIPS:
        vectors = FeatureNormaliser.fit_descriptors(descriptors[mask], has_normalised_descriptors).transform(
            descriptors[mask]
        )
        targets = np.eye(labels.max() + 1, dtype=np.float32)[labels[mask]]
        scores = KernelRidgeClassifier.compute_left_out_class_scores(vectors, targets, encode_groups(groups[mask]))
        classes[mask] = scores.argmax(1)
    return classes
