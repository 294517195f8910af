"""Decides whether a clip is unknown, from the mean outlier score of a model's seeds."""

import logging
from collections.abc import Sequence

import numpy as np

from noisy_sed.inference import rejection
from noisy_sed.inference.trained_model import EnsembleOutputs
from noisy_sed.label_quality.posterior import LabelPosterior
from noisy_sed.runs.directory import SeedDirectory
from noisy_sed.runs.stored_trial import StoredTrial

logger = logging.getLogger(__name__)

_THRESHOLD_MARGIN = 1e-4  # otherwise rounding would decide for the clip that set the threshold


class UnknownDecider:
    """A threshold on the mean score of `rejectors` that rejects the fraction `false_rejection` of known sounds."""

    def __init__(self, rejectors: Sequence[rejection.UnknownClassRejector], false_rejection: float) -> None:
        self._rejectors = rejectors
        self._threshold: float | None = None
        if not rejectors:
            return
        scores, error_probabilities, weight_exponent = (
            np.mean(values, 0) for values in zip(*(rejector.calibration for rejector in rejectors), strict=True)
        )
        if not len(scores):
            logger.warning("only silence can be unknown, since no group can be held out to set the threshold.")
            return
        weights = (1 - error_probabilities) ** weight_exponent
        threshold = rejection.compute_conformal_threshold(scores, weights, false_rejection)
        self._threshold, self._max_score = threshold + _THRESHOLD_MARGIN * abs(threshold), scores.max()
        if (min_rate := 1 / (weights.sum() + 1)) > false_rejection:
            logger.warning(
                f"with {weights.sum():.0f} reliable calibration clips, expect to reject about {min_rate:.0%} of known "
                "sounds."
            )

    def decide_clips(
        self, outputs: EnsembleOutputs, unusable_mask: np.ndarray
    ) -> list[tuple[bool | None, float | None]]:
        """Returns `unknown` and `unknown_score` for each clip of `outputs`. Those in `unusable_mask` are unknown."""
        if self._threshold is None:
            return [(True if is_unusable else None, None) for is_unusable in unusable_mask]
        # A detector that was not stored ignores the class scores, of which there may be fewer than seeds.
        class_scores = [*outputs.class_scores, *[None] * len(self._rejectors)]
        seeds = zip(self._rejectors, outputs.clip_outputs, class_scores, strict=False)
        scores = np.mean([rejector.compute_outlier_scores(clips, known) for rejector, clips, known in seeds], 0)
        scores = np.where(unusable_mask, np.maximum(scores, self._max_score) + 1, scores)
        return [(bool(score > self._threshold), round(float(score), 5)) for score in scores]


def refit_rejector(name: str, trial: StoredTrial, directory: SeedDirectory) -> rejection.UnknownClassRejector:
    """Fits the detector `name` on the stored outputs of the finished seed of `trial` in `directory`."""
    outputs = rejection.ClipOutputs(*directory.read_outputs(*rejection.ClipOutputs._fields))
    posterior = LabelPosterior(*directory.read_outputs(*LabelPosterior._fields))
    flags = map(bool, directory.read_outputs("uses_model_embeddings", "has_normalised_descriptors"))
    return rejection.fit_rejector(name, outputs, trial.labels, trial.splits, trial.groups, posterior, *flags)
