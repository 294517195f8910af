"""Synthetic feature vectors with known classes."""

import numpy as np


def generate_clusters(true_labels, seed=0, deviation=0.8):
    """Returns float32 `[len(true_labels), 30]`. Each class is a Gaussian cluster; a negative label is an outlier."""
    rng = np.random.default_rng(seed)
    outlier_centres = rng.normal(size=(len(true_labels), 30))
    class_centres = np.random.default_rng(9).normal(size=(9, 30))
    centres = np.where(true_labels[:, None] < 0, outlier_centres, class_centres[true_labels])
    return np.float32(centres + deviation * rng.normal(size=centres.shape))
