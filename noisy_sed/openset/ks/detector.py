"""The outlier detector of Behravan et al. (2016): the minimum KSE over the classes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from noisy_sed.concurrency import map_threads
from noisy_sed.linalg import arrays
from noisy_sed.openset.base import Detector

if TYPE_CHECKING:  # these import JAX, which a system without KSE does not need
    from noisy_sed.openset.ks.bounds import LowerBounds
    from noisy_sed.openset.ks.device import Scores
    from noisy_sed.openset.ks.exact import ClassScorer

_TIE_BREAK_SCALE = 1e-9
_MIN_SCORE_STD = 1e-3
_LARGE_CLASS_SIZE = 1024


class KSE(Detector):
    """The exact minimum KSE over the classes. Where it saturates at 1, up to 1e-9 is added to rank by distance.

    Args:
      one_sided: Counts only distances that are too large, so that central vectors are not outliers.
      calibrated: Standardises each class's KSE by its leave-one-out scores, which removes the effect of class size.
      max_members: If given, a larger class is randomly subsampled to this size.
      seed: Seeds the subsampling.

    Attributes:
      members_: The row indices that are used, for each class.
      means_, spreads_: The mean and standard deviation that standardise each class's KSE.
    """

    _centres_inputs = False  # centring would round the distances, and break ties

    def __init__(
        self, one_sided: bool = False, calibrated: bool = False, max_members: int | None = None, seed: int = 0
    ) -> None:
        self.one_sided = one_sided
        self.calibrated = calibrated
        self.max_members = max_members
        self.seed = seed

    def compute_class_scores(self, X: ArrayLike) -> np.ndarray:
        """Returns the KSE of `X` against every class, shape `[len(X), class_count]`, standardised if `calibrated`."""
        vectors = self._centre_queries(X)
        raw_scores = self._compute_device_scores(vectors).values
        for scorer, column in zip(self._scorers, raw_scores.T, strict=True):
            scorer.fill_scores(column, vectors)
        return self._standardise_scores(raw_scores)

    def _fit(self, vectors: np.ndarray, class_indices: np.ndarray) -> None:
        rng = np.random.default_rng(self.seed)
        self.members_ = [
            np.sort(rng.permutation(np.flatnonzero(class_indices == class_index))[: self.max_members])
            for class_index in range(len(self.classes_))
        ]
        self._check_reference_count(sum(map(len, self.members_)))
        scorers = self._scorers  # validates the class sizes
        self.means_, self.spreads_ = np.zeros(len(scorers)), np.ones(len(scorers))
        if self.calibrated:
            self.means_ = np.array([scores.mean() for scores in self._left_out_scores])
            self.spreads_ = np.array([max(scores.std(), _MIN_SCORE_STD) for scores in self._left_out_scores])

    @functools.cached_property
    def _scorers(self) -> list[ClassScorer]:
        from noisy_sed.openset.ks.exact import ClassScorer

        return [
            ClassScorer(self.vectors_[rows], self.one_sided, f"The class {str(label)!r}")
            for label, rows in zip(self.classes_, self.members_, strict=True)
        ]

    @functools.cached_property
    def _lower_bounds(self) -> LowerBounds:
        from noisy_sed.openset.ks.bounds import LowerBounds

        return LowerBounds(self._scorers)

    @functools.cached_property
    def _left_out_scores(self) -> list[np.ndarray]:
        from noisy_sed.openset.ks.exact import compute_left_out_scores

        return compute_left_out_scores(self._scorers)

    def _compute_device_scores(self, vectors: np.ndarray) -> Scores:
        from noisy_sed.openset.ks import device

        return device.compute_scores(self._scorers, vectors, self.one_sided)

    def _compute_outlier_scores(self, vectors: np.ndarray) -> np.ndarray:
        def score_chunk(chunk: np.ndarray) -> np.ndarray:
            return self._find_min_scores(chunk, *self._compute_device_scores(chunk))

        return arrays.map_chunks(score_chunk, vectors, len(self.classes_) + vectors.shape[1])

    def _compute_left_out_outlier_scores(self) -> np.ndarray:
        raw_scores, raw_bounds = self._compute_device_scores(self.vectors_)
        for class_index, (rows, scores) in enumerate(zip(self.members_, self._left_out_scores, strict=True)):
            raw_scores[rows, class_index] = scores
        return self._find_min_scores(self.vectors_, raw_scores, raw_bounds, is_left_out=True)

    def _standardise_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(raw_scores), np.inf, (raw_scores - self.means_) / self.spreads_)

    def _find_min_scores(
        self, vectors: np.ndarray, raw_scores: np.ndarray, raw_bounds: np.ndarray, is_left_out: bool = False
    ) -> np.ndarray:
        """Returns the minimum over classes. Fills the NaN entries of `raw_scores` that the bounds do not prune."""
        if not len(vectors):
            return np.zeros(0)
        class_indices = range(len(self.classes_))
        # The tables of a large class take hundreds of megabytes while it is scored.
        max_workers = 8 if max(scorer.size for scorer in self._scorers) <= _LARGE_CLASS_SIZE else 2
        if np.isnan(raw_scores).sum() >= len(vectors):  # else the device's bounds suffice for its few near ties
            batches = self._lower_bounds.prepare_batches(vectors)
            bound_class = functools.partial(
                self._lower_bounds.compute_bounds, batches=batches, query_count=len(vectors)
            )
            raw_bounds = np.column_stack(map_threads(bound_class, class_indices, max_workers=max_workers))
        bounds = self._standardise_scores(raw_bounds)

        def score_class(class_index: int, row_mask: np.ndarray) -> None:
            raw_scores[row_mask, class_index] = self._scorers[class_index].compute_scores(vectors[row_mask])

        # Scoring the class with the lowest bound first leaves few classes whose bound is below the current minimum.
        for candidate_mask in (bounds.argmin(axis=1)[:, None] == class_indices, True):
            current_minima = self._standardise_scores(raw_scores).min(axis=1, keepdims=True)
            pending_mask = candidate_mask & np.isnan(raw_scores) & (bounds < current_minima)
            map_threads(score_class, class_indices, pending_mask.T, max_workers=max_workers)
        scores = self._standardise_scores(raw_scores)
        minima, saturated_mask = scores.min(axis=1), raw_scores[np.arange(len(scores)), scores.argmin(axis=1)] == 1
        tie_breaks = self._compute_tie_break_distances(vectors[saturated_mask], is_left_out)
        minima[saturated_mask] += _TIE_BREAK_SCALE * tie_breaks
        return minima

    def _compute_tie_break_distances(self, vectors: np.ndarray, is_left_out: bool) -> np.ndarray:
        """Returns values from 0 to 1 that increase with the distance to the nearest training vector."""
        if not len(vectors):
            return np.zeros(0)
        centre = self.vectors_.mean(axis=0)
        rows = arrays.find_nearest_neighbours(vectors - centre, self.vectors_ - centre, 1, skip_first=is_left_out)[:, 0]
        distances = np.linalg.norm(vectors - self.vectors_[rows], axis=1)
        return distances / (distances + arrays.compute_total_variance(self.vectors_) ** 0.5)
