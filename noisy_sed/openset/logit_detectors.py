"""Detectors that score a classifier's logits.

They have no state and do not subclass `Detector`, so that they keep the logits' precision and need only NumPy.
"""

from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike


class _LogitDetector:
    input_name: ClassVar[str] = "logits"

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, unlabelled: ArrayLike | None = None) -> Self:
        """Returns the detector, which has nothing to fit."""
        return self


class MaxProbability(_LogitDetector):
    """One minus the maximum softmax probability."""

    def compute_outlier_scores(self, X: ArrayLike) -> np.ndarray:
        """Returns one score per row of the logits `X`, `[clip_count, class_count]`. Higher is more anomalous."""
        logits = np.asarray(X)
        return 1 - np.exp(logits.max(1) - np.logaddexp.reduce(logits, 1))


class Energy(_LogitDetector):
    """The negative log-sum-exp of the logits."""

    def compute_outlier_scores(self, X: ArrayLike) -> np.ndarray:
        """Returns one score per row of the logits `X`, `[clip_count, class_count]`. Higher is more anomalous."""
        return -np.logaddexp.reduce(X, 1)
