"""Gives inferred groups to the clips of a source that has none, and reports them."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from noisy_sed.clips import Clip, Source
from noisy_sed.data.grouping import compute_grouping_vector, infer_groups
from noisy_sed.features.store import FeatureStore

_MIN_CLIPS = 3


def find_ungrouped_clips(source: Source) -> list[int]:
    """Returns the indices of the training and validation clips of `source` whose groups are to be inferred.

    A manifest's default group is the clip's path. It counts as given only if several segments of the file share it.
    """
    group_sizes = collections.Counter(clip.group for clip in source.clips)
    indices = [
        index
        for index, clip in enumerate(source.clips)
        if clip.split != "test" and (not clip.group or (clip.group == clip.path and group_sizes[clip.group] == 1))
    ]
    return [] if source.is_benchmark or len(indices) < _MIN_CLIPS else indices


def attach_inferred_groups(source: Source, store: FeatureStore) -> Source:
    """Returns `source` with an `inferred_group` on each ungrouped clip that depends on another.

    Args:
      source: The clips, which must be readable.
      store: Provides their features.
    """
    if not (indices := find_ungrouped_clips(source)):
        return source
    clips = list(source.clips)
    features = store.fetch_features([clips[index] for index in indices]).features.iterate_clips(range(len(indices)))
    vectors = np.stack([compute_grouping_vector(store.extractor, values) for values in features])
    groups = infer_groups(vectors, np.unique([clips[index].label for index in indices], return_inverse=True)[1])
    group_sizes = np.bincount(groups)
    for index, group in zip(indices, groups, strict=True):
        if group_sizes[group] > 1:
            clips[index] = dataclasses.replace(clips[index], inferred_group=f"inferred {group}")
    return dataclasses.replace(source, clips=clips)


def describe_inferred_groups(clips: Sequence[Clip]) -> str | None:
    """Returns the line that reports the inferred groups of `clips`, or None if there are none."""
    if not (sizes := collections.Counter(clip.inferred_group for clip in clips if clip.inferred_group)):
        return None
    return (
        f"Inferred groups: {len(sizes):,}, with {sizes.total():,} similar clips, at most {max(sizes.values()):,} each. "
        "A manifest's group column is more reliable."
    )
