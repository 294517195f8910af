"""The posterior over a clip's true class, reduced to three outcomes: its label, one alternative class, or neither."""

from typing import NamedTuple, Self

import numpy as np

_MIN_EXEMPT_COUNT = 4
_EXEMPT_FRACTION = 0.25


class LabelPosterior(NamedTuple):
    """The label quality of each clip. Every field has shape `[clip_count]`.

    Attributes:
      error_probabilities: The probability that the label is wrong.
      alternative_classes: The index of the most probable class other than the label.
      alternative_probabilities: The probability of that class, which is included in the error probability.
    """

    error_probabilities: np.ndarray
    alternative_classes: np.ndarray
    alternative_probabilities: np.ndarray

    @classmethod
    def from_clean_labels(cls, clip_count: int) -> Self:
        """Returns the posterior of `clip_count` labels that are known to be correct."""
        return cls(np.zeros(clip_count, np.float32), np.zeros(clip_count, np.int32), np.zeros(clip_count, np.float32))

    def select_rows(self, rows: np.ndarray) -> LabelPosterior:
        """Returns the posterior of the clips in `rows`, an index array or a boolean mask."""
        return LabelPosterior(*(values[rows] for values in self))

    def exempt_most_confident(self, labels: np.ndarray) -> LabelPosterior:
        """Returns a copy with an error probability of 0 for the lowest-probability clips of each class.

        Exempts 25% of each class and at least 4 clips, so that label correction cannot remove a rare or hard class.

        Args:
          labels: Class indices, shape `[clip_count]`.
        """
        order, class_sizes = np.lexsort([self.error_probabilities, labels]), np.bincount(labels)
        ranks_in_class = np.argsort(order) - (np.cumsum(class_sizes) - class_sizes)[labels]
        return self.mark_clean(ranks_in_class < np.maximum(_MIN_EXEMPT_COUNT, _EXEMPT_FRACTION * class_sizes)[labels])

    def mark_clean(self, mask: np.ndarray) -> LabelPosterior:
        """Returns a copy with both probabilities set to 0 where `mask`, shape `[clip_count]`, is true."""
        return LabelPosterior(
            self.error_probabilities * ~mask, self.alternative_classes, self.alternative_probabilities * ~mask
        )

    def compute_targets(self, labels: np.ndarray, class_count: int) -> np.ndarray:
        """Converts the posterior to soft targets.

        Args:
          labels: Class indices, shape `[clip_count]`.
          class_count: The number of classes.

        Returns:
          float32, shape `[clip_count, class_count]`. One minus a row's sum is treated as out of vocabulary.
        """
        targets, rows = np.zeros((len(labels), class_count), np.float32), np.arange(len(labels))
        targets[rows, self.alternative_classes] = self.alternative_probabilities
        targets[rows, labels] += 1 - self.error_probabilities
        return targets
