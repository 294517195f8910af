"""Class lists, the validation split, and the removal of leaked clips."""

import math
from collections.abc import Sequence

import numpy as np

from noisy_sed import limits
from noisy_sed.clips import Clip, Source, list_groups
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.labels import encode_groups, find_spelling_conflicts

DUPLICATE_SPLIT = "copy"  # of a training clip that duplicates a held-out clip
_SPLIT_SEED = 42  # as in the code of Fonseca et al. (2019)
_MAX_VALIDATION_FRACTION = 0.4  # of any class, when a group is added for a missing class


def list_classes(source: Source) -> list[str]:
    """Returns the sorted classes of the training clips of `source`, after checking its size and labels."""
    labels = sorted({clip.label for clip in source.clips})
    limits.check_limit(source.name, len(source.clips), limits.MAX_ROWS, "clips")
    limits.check_limit(source.name, len(labels), limits.MAX_CLASSES, "classes", "Check the label column.")
    cell_count = len(labels) * len(source.clips)
    limits.check_limit(source.name, cell_count, limits.MAX_CLIPS_TIMES_CLASSES, "clips times classes")
    if conflicts := [" and ".join(map(repr, spellings)) for spellings in find_spelling_conflicts(labels)]:
        raise InputError(
            f"{source.name} has labels that differ only in case, spaces, encoding or a final period:"
            f"{format_item_list(conflicts)}"
        )
    classes = {clip.label for clip in source.clips if clip.split == "train"}
    if len(classes) < 2:
        actual = f"only {classes.pop()!r}" if classes else "none"
        raise InputError(f"Training needs at least two classes, but {source.name} has {actual}.")
    if examples := {clip.label: clip for clip in reversed(source.clips) if clip.label not in classes}:
        lines = (f"{label!r}, in {clip.split}: {clip.path}" for label, clip in sorted(examples.items()))
        raise InputError(f"{source.name} has labels that no training clip has:{format_item_list(lines)}")
    return sorted(classes)


def assign_validation_split(source_name: str, clips: Sequence[Clip], fraction: float) -> list[Clip]:
    """Moves `fraction` of each class from train to validation, unless `clips` already have a validation split.

    The split is the same for every seed, and keeps each group together. `source_name` is for error messages.
    """
    clips = list(clips)
    if any(clip.split == "validation" for clip in clips):
        return clips
    train_indices = np.flatnonzero([clip.split == "train" for clip in clips])
    labels = np.unique([clips[index].label for index in train_indices], return_inverse=True)[1]
    groups = np.unique(encode_groups(list_groups(clips))[train_indices], return_inverse=True)[1]
    group_count = groups.max() + 1
    selected = _draw_stratified_clips(labels, fraction) if group_count == len(train_indices) else None
    if selected is None:
        # If most clips have an inferred group, the others may be takes that were missed, and would leak.
        defers_singletons = np.mean([bool(clips[index].inferred_group) for index in train_indices]) > 0.5
        selected = _draw_groups(labels, groups, fraction, bool(defers_singletons))
    if not len(selected):
        raise InputError(
            f"Cannot create a validation split of {source_name} with fraction={fraction}: holding out any of its "
            f"{group_count} groups leaves a class with 0 training clips. Add clips, or add a 'split' column to the "
            "manifest."
        )
    for index in train_indices[selected]:
        clips[index] = clips[index].reassign_split("validation")
    return clips


def exclude_leaked_clips(source_name: str, clips: Sequence[Clip], audio_keys: Sequence[str]) -> list[Clip]:
    """Moves each training clip that has the audio key of a validation or test clip to `DUPLICATE_SPLIT`.

    The same applies to a drawn validation clip that has the key of a test clip, unless no validation clip would remain.
    """
    pairs = list(zip(clips, audio_keys, strict=True))
    test_keys, validation_keys = ({key for clip, key in pairs if clip.split == name} for name in ("test", "validation"))
    leaked_keys = {"train": test_keys | validation_keys, "validation": test_keys if validation_keys - test_keys else ()}
    clips = [
        clip.reassign_split(DUPLICATE_SPLIT)
        if (clip.given_split or clip.split) == "train" and key in leaked_keys.get(clip.split, ())
        else clip
        for clip, key in pairs
    ]
    train_labels = {clip.label for clip in clips if clip.split == "train"}
    if paths := [clip.path for clip in clips if clip.split == DUPLICATE_SPLIT and clip.label not in train_labels]:
        raise InputError(
            f"In {source_name}, every training clip of a class has the same audio or embedding as a validation or "
            f"test clip:{format_item_list(paths)}"
        )
    return clips


def _draw_stratified_clips(labels: np.ndarray, fraction: float) -> np.ndarray | None:
    """Returns the indices of scikit-learn's stratified split, or None if the classes are too small for it."""
    from sklearn.model_selection import train_test_split

    class_sizes = np.bincount(labels)
    if class_sizes.min() * (1 - fraction) < 1 or math.ceil(fraction * len(labels)) < len(class_sizes):
        return None
    return train_test_split(np.arange(len(labels)), test_size=fraction, stratify=labels, random_state=_SPLIT_SEED)[1]


def _draw_groups(labels: np.ndarray, groups: np.ndarray, fraction: float, defers_singletons: bool) -> np.ndarray:
    """Selects groups in random order, each if it brings the class counts nearer `fraction` and empties no class.

    A class that is still missing, although `fraction` of it is at least one clip, then gets its smallest group.
    With `defers_singletons`, groups of one clip come last.
    """
    class_sizes = np.bincount(labels)
    target_counts = fraction * class_sizes
    group_members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    counts, selected, fallback_groups = np.zeros_like(class_sizes), [], []
    order = np.random.RandomState(_SPLIT_SEED).permutation(len(group_members))
    for group_index in sorted(order, key=lambda index: defers_singletons and len(group_members[index]) == 1):
        members = group_members[group_index]
        new_counts = counts + np.bincount(labels[members], minlength=len(class_sizes))
        if (new_counts < class_sizes).all():
            if np.square(new_counts - target_counts).sum() < np.square(counts - target_counts).sum():
                counts = new_counts
                selected.extend(members)
            else:
                fallback_groups.append(members)
    for members in sorted(fallback_groups, key=len):
        added_counts = np.bincount(labels[members], minlength=len(class_sizes))
        adds_class = (added_counts * (counts == 0) * (target_counts >= 1)).any()
        if adds_class and (counts + added_counts <= _MAX_VALIDATION_FRACTION * class_sizes)[added_counts > 0].all():
            counts = counts + added_counts
            selected.extend(members)
    return np.array(selected or min(fallback_groups, key=len, default=[]), int)
