"""The patches and the batch order of an epoch. They depend on the seed and the epoch, and not on the device."""

from typing import NamedTuple

import numpy as np

from noisy_sed.data.dataset import Dataset
from noisy_sed.data.patches import Patches
from noisy_sed.features.base import FeatureSpec, compute_loudness_weights

_CROP_HOP_FRAMES = 3  # odd, so that crops cover both phases of a stride of 2
_MIN_CROPS_PER_EPOCH = 1024  # so that a small data set gets enough steps


class BatchPlan(NamedTuple):
    """The batches of an epoch. Both arrays have shape `[step_count, 1 or 2, batch]`.

    On the second axis, 0 is the example and 1 is its partner, if a method mixes examples.
    """

    patch_indices: np.ndarray
    weights: np.ndarray  # of the example and of its partner, which sum to 1

    def select_steps(self, steps: slice) -> BatchPlan:
        """Returns the batches in the range `steps`."""
        return BatchPlan(self.patch_indices[steps], self.weights[steps])

    def add_partners(self, partner_indices: np.ndarray, example_weights: np.ndarray) -> BatchPlan:
        """Returns a plan with these partners and weights of the examples, each of shape `[step_count, batch]`."""
        weights = example_weights.astype(np.float32)
        return BatchPlan(np.stack([self.patch_indices[:, 0], partner_indices], 1), np.stack([weights, 1 - weights], 1))


def shuffle_into_batches(patch_indices: np.ndarray, batch_size: int, rng: np.random.Generator) -> BatchPlan:
    """Shuffles `patch_indices` into batches of `batch_size`, and drops the last partial batch."""
    # Pruning may leave less than one batch. Repeating patches preserves the compiled shape.
    shape = max(len(patch_indices) // batch_size, 1), 1, batch_size
    return BatchPlan(np.resize(rng.permutation(patch_indices), shape), np.ones(shape, np.float32))


class PatchSampler:
    """Draws each regular training patch of `dataset` once per epoch.

    Attributes:
      patches: The patches that `draw_patches` indexes.
      max_patch_count: The length of an epoch in which every clip is active.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.patches, self._patch_indices = dataset.patches, dataset.find_regular_patches("train")
        self.max_patch_count = len(self._patch_indices)

    def draw_patches(self, active_mask: np.ndarray, *_: object) -> np.ndarray:
        """Returns the indices into `patches` of the clips in `active_mask`, which has shape `[clip_count]`."""
        return self._patch_indices[active_mask[self.patches.clip_indices[self._patch_indices]]]


class RandomCropSampler:
    """Draws `crops_per_clip` crops of each training clip per epoch, whatever its length, weighted by loudness.

    Its attributes are those of `PatchSampler`.
    """

    def __init__(self, dataset: Dataset, crops_per_clip: int) -> None:
        self._clip_indices, self._labels = np.flatnonzero(dataset.splits == "train"), dataset.labels
        self.max_patch_count = max(crops_per_clip * len(self._clip_indices), _MIN_CROPS_PER_EPOCH)
        probabilities = [
            _compute_crop_probabilities(values, dataset.extractor.spec, dataset.extractor.patch_frames)
            for values in dataset.features.iterate_clips(self._clip_indices)
        ]
        crop_counts = np.array([len(values) for values in probabilities])
        self._last_crops = np.cumsum(crop_counts) - 1
        ordinals = np.arange(crop_counts.sum()) - np.repeat(self._last_crops + 1 - crop_counts, crop_counts)
        clip_indices = np.repeat(self._clip_indices, crop_counts)
        self.patches = Patches(clip_indices, ordinals * _CROP_HOP_FRAMES, np.zeros(len(ordinals), bool))
        # The crops of the n-th clip partition the interval from n to n + 1.
        self._crop_bounds = np.concatenate([n + np.cumsum(values) for n, values in enumerate(probabilities)])

    def draw_patches(self, active_mask: np.ndarray, balance: float, rng: np.random.Generator) -> np.ndarray:
        """Returns `max_patch_count` indices into `patches`.

        Args:
          active_mask: The clips to draw from, shape `[clip_count]`.
          balance: From 0, which draws every clip equally often, to 1, which draws every class equally often.
          rng: The source of randomness.
        """
        rows, count = np.flatnonzero(active_mask[self._clip_indices]), self.max_patch_count
        labels = self._labels[self._clip_indices[rows]]
        clip_bounds = np.cumsum(np.bincount(labels)[labels] ** -float(balance))
        # Systematic sampling gives each clip its expected count, to within one crop.
        drawn_rows = rows[np.searchsorted(clip_bounds, (np.arange(count) + rng.random()) / count * clip_bounds[-1])]
        crops = np.searchsorted(self._crop_bounds, drawn_rows + rng.uniform(1e-6, 1, count))
        return np.minimum(crops, self._last_crops[drawn_rows])


def _compute_crop_probabilities(values: np.ndarray, spec: FeatureSpec, patch_frames: int) -> np.ndarray:
    if spec.is_log_power:
        windows = np.lib.stride_tricks.sliding_window_view(values.max(1), patch_frames)[::_CROP_HOP_FRAMES]
        weights = compute_loudness_weights(windows.max(1).astype(float) * spec.scale, spec.loudness_exponent)
    else:
        weights = np.ones((len(values) - patch_frames) // _CROP_HOP_FRAMES + 1)
    return weights / weights.sum()
