"""The cleaned labels: the audit's confident corrections of training clips, overridden by a reviewer's decisions."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from noisy_sed.analysis.annotations import CLASS_PREFIX, DROP, KEEP
from noisy_sed.analysis.audit import Audit
from noisy_sed.data.splits import DUPLICATE_SPLIT
from noisy_sed.errors import InputError

CleanedLabels = list[str | None]  # each clip's label, or None if it is dropped


def apply_decisions(audit: Audit, decisions: Mapping[int, str]) -> CleanedLabels:
    """Returns the labels after the corrections of `audit` and `decisions`, by clip index.

    Only a decision changes a clip that is verified or outside the training split. No class becomes empty.
    """
    clips, classes, issues = audit.trial.clips, audit.trial.classes, audit.issues
    # Rows that list the same range of one file must get one label, or the manifest would be invalid.
    ranges = [(clip.file or index, clip.start_s or 0, clip.end_s) for index, clip in enumerate(clips)]
    fixed_ranges = {key for key, clip in zip(ranges, clips, strict=True) if clip.verified or clip.split != "train"}
    labels_by_range: dict[object, str | None] = {}
    for clip_index, decision in decisions.items():
        label = {KEEP: clips[clip_index].label, DROP: None}.get(decision, decision.removeprefix(CLASS_PREFIX))
        if labels_by_range.setdefault(ranges[clip_index], label) != label:
            raise InputError(f"The rows of {clips[clip_index].path} have different decisions. Enter one for all.")
    fallback_ranges = defaultdict(list)
    for row in np.argsort(audit.error_probabilities):
        clip, key = clips[audit.clip_indices[row]], ranges[audit.clip_indices[row]]
        if key not in fixed_ranges and key not in labels_by_range:
            corrections = {"mislabelled": classes[issues.suggested_classes[row]], "out_of_vocabulary": None}
            labels_by_range[key] = corrections.get(issues.issue_types[row], clip.label)
            fallback_ranges[clip.label].append(key)
    # Duplicates of held-out clips are excluded from training, so they do not count.
    train_indices = [i for i, clip in enumerate(clips) if clip.given_split == "train" and clip.split != DUPLICATE_SPLIT]
    while True:
        labels = [labels_by_range.get(key, clip.label) for key, clip in zip(ranges, clips, strict=True)]
        if not (empty_classes := set(classes) - {labels[clip_index] for clip_index in train_indices}):
            return labels
        for name in sorted(empty_classes):
            if not fallback_ranges[name]:
                raise InputError(f"The decisions leave the class {name!r} without a training clip. Keep at least one.")
            del labels_by_range[fallback_ranges[name].pop(0)]
