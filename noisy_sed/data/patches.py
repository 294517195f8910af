"""Patches: the fixed-length windows of a clip's features that a model takes as input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Patches(NamedTuple):
    """Arrays of shape `[patch_count]`, ordered by clip."""

    clip_indices: np.ndarray
    start_frames: np.ndarray  # within the clip
    tail_mask: np.ndarray  # True for a patch aligned to the clip's end, which Fonseca et al. (2019) do not use


class PatchOutputs(NamedTuple):
    """A model's outputs in inference mode."""

    logits: Any  # [patch_count, class_count]
    loudness_weights: Any  # [patch_count]
    embeddings: Any  # [clip_count, size], the loudness-weighted mean of each clip's patches; None unless requested


def index_patches(frame_counts: Sequence[int], patch_frames: int, hop_frames: int) -> Patches:
    """Returns the patches at every `hop_frames` of clips with `frame_counts`, and a tail patch where frames remain."""
    remainder_frames = np.asarray(frame_counts, np.int64) - patch_frames
    regular_counts = np.maximum(1, -(-remainder_frames // hop_frames))
    patch_counts = regular_counts + (remainder_frames > 0)
    clip_indices = np.repeat(np.arange(len(patch_counts)), patch_counts)
    ordinals = np.arange(len(clip_indices)) - (np.cumsum(patch_counts) - patch_counts)[clip_indices]
    start_frames = np.minimum(ordinals * hop_frames, remainder_frames[clip_indices])
    return Patches(clip_indices, start_frames, ordinals == regular_counts[clip_indices])


def average_by_clip(values: np.ndarray, clip_indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Averages patches over each clip, in float64. For logits, that is the geometric mean of the probabilities.

    Args:
      values: Shape `[patch_count, size]`.
      clip_indices: Sorted, shape `[patch_count]`.
      weights: Shape `[patch_count]`; uniform by default.

    Returns:
      One row for each distinct clip index.
    """
    first_indices = np.unique(clip_indices, return_index=True)[1]
    column = np.ones((len(clip_indices), 1)) if weights is None else weights.astype(float)[:, None]
    return np.add.reduceat(values * column, first_indices) / np.add.reduceat(column, first_indices)
