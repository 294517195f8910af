"""Estimates the label posterior of a data set, during and after training."""

import functools

import numpy as np

from noisy_sed.label_quality.posterior import LabelPosterior


class LabelQualityEstimator:
    """Estimates the posterior of training and validation labels, with only training clips as reference samples.

    A posterior has one row per clip. Test clips, and the most confident training clips of each class, are marked clean.

    Args:
      descriptors: Features that do not depend on the labels, shape `[clip_count, descriptor_size]`.
      labels: Class indices, shape `[clip_count]`.
      groups: Group names, or "" for none, shape `[clip_count]`.
      splits: Split names, shape `[clip_count]`.
      uses_model_embeddings: Whether the model's embeddings are used. Those of a classification head add no
        information to its input.
      verified_mask: As in `find_label_issues`, shape `[clip_count]`.
      has_normalised_descriptors: As in `find_label_issues`.
    """

    def __init__(
        self,
        descriptors: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        splits: np.ndarray,
        uses_model_embeddings: bool,
        verified_mask: np.ndarray,
        has_normalised_descriptors: bool = False,
    ) -> None:
        self._descriptors, self._labels, self._groups = descriptors, labels, groups
        self._evaluated_mask, self._train_mask = splits != "test", splits == "train"
        self.uses_model_embeddings, self._verified_mask = uses_model_embeddings, verified_mask
        self.has_normalised_descriptors = has_normalised_descriptors

    @functools.cached_property
    def initial_posterior(self) -> LabelPosterior:
        """The posterior from the descriptors alone, which is available before training."""
        return self._compute_posterior([])

    def estimate_posterior(self, embeddings: np.ndarray) -> LabelPosterior:
        """Returns the posterior given the model's `embeddings`, which have one row per clip outside the test split."""
        return self._compute_posterior([embeddings]) if self.uses_model_embeddings else self.initial_posterior

    def _compute_posterior(self, embeddings: list[np.ndarray]) -> LabelPosterior:
        from noisy_sed.label_quality.estimation import find_label_issues  # importing SciPy would delay the first step

        rows = self._evaluated_mask
        labels, train_mask = self._labels[rows], self._train_mask[rows]
        evaluated_posterior = find_label_issues(
            self._descriptors[rows],
            embeddings,
            labels,
            self._groups[rows],
            train_mask,
            train_references_only=True,
            verified_mask=self._verified_mask[rows],
            has_normalised_descriptors=self.has_normalised_descriptors,
        ).posterior
        train_posterior = evaluated_posterior.select_rows(train_mask).exempt_most_confident(labels[train_mask])
        posterior = LabelPosterior.from_clean_labels(len(rows))
        for values, evaluated_values, train_values in zip(posterior, evaluated_posterior, train_posterior, strict=True):
            values[rows] = evaluated_values
            values[self._train_mask] = train_values
        return posterior
