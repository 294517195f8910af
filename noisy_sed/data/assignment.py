"""Assigns each clip its split and label: by a new draw, or as a run directory stored them."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

from noisy_sed.clips import Clip, ClipRecord, Source
from noisy_sed.data import splits
from noisy_sed.data.noise import Noise, inject_noise
from noisy_sed.features.store import FeatureStore


def draw_assignment(source: Source, noise: Noise, validation_fraction: float) -> Source:
    """Returns `source` with a validation split of `validation_fraction`, unless it has one, and with `noise`."""
    if noise.is_enabled:
        return inject_noise(source, noise, validation_fraction)
    clips = splits.assign_validation_split(source.name, source.clips, validation_fraction)
    return dataclasses.replace(source, clips=clips)


def restore_assignment(
    source: Source, noise: Noise, records: Sequence[ClipRecord], store: FeatureStore, has_optional_groups: bool = False
) -> Source | None:
    """Gives `source` the splits, noisy labels and inferred groups of a stored run, whatever this version would draw.

    Args:
      source: The clips as the user provides them now.
      noise: The run's noise settings.
      records: The run's clips.
      store: Identifies the clips' content.
      has_optional_groups: Whether the groups of `source` give way to those of `records` that had no group column.

    Returns:
      The restored source, or None if `records` were not drawn from the same audio, labels, splits and groups.
    """
    classes = sorted({record.label for record in records})
    left_out_classes = set(noise.left_out_classes)
    if noise.selects_left_out_classes:
        left_out_classes = {clip.label for clip in source.clips} - set(classes)
    candidates = [clip for clip in source.clips if clip.label not in left_out_classes]
    original_records = [record for record in records if record.true_label != ""]
    originals = _match_records(original_records, candidates, store.compute_audio_keys(candidates)[0])
    # A stored run may have drawn an unreadable replacement, and then have lost that clip.
    max_lost_count = sum(clip.label not in classes for clip, _ in source.skipped) if noise.out_of_vocabulary else 0
    if originals is None or len(candidates) > len(records) + max_lost_count:
        return None
    field_names = ["label", "split", "given_split", "true_label", "inferred_group", "original_audio"]
    if has_optional_groups and {record.group for record in records} <= {"", *(record.path for record in records)}:
        field_names.append("group")
    elif _canonicalise_groups(originals) != _canonicalise_groups(original_records):
        return None
    replacements: dict[str, Clip] = {}
    if len(original_records) < len(records):
        pool = noise.list_replacement_clips(source, classes)
        replacements = {key: pool[index] for index, key in store.compute_audio_keys(pool)[0].items()}
    clips, remaining_originals = [], iter(originals)
    for record in records:
        if (clip := next(remaining_originals) if record.true_label != "" else replacements.get(record.audio)) is None:
            return None
        if clip.verified and clip.label != record.label:  # the stored noise corrupts a label that is now verified
            return None
        clips.append(dataclasses.replace(clip, **{name: getattr(record, name) for name in field_names}))
    source = noise.create_source(source, clips) if noise.is_enabled else source
    return dataclasses.replace(source, clips=clips, is_restored=True)


def _match_records(
    records: Sequence[ClipRecord], clips: Sequence[Clip], audio_keys: Mapping[int, str]
) -> list[Clip] | None:
    """Returns each record's clip, if `records` are a subsequence of `clips`."""
    remaining = (((audio_keys.get(index), clip.label, clip.split), clip) for index, clip in enumerate(clips))
    matches = []
    for record in records:
        expected = record.audio, record.true_label or record.label, record.given_split
        if (match := next((clip for identity, clip in remaining if identity == expected), None)) is None:
            return None
        matches.append(match)
    return matches


def _canonicalise_groups(clips: Iterable[Clip | ClipRecord]) -> list[int]:
    """Numbers the groups by first occurrence, since names that derive from paths change when the data moves."""
    indices: dict[Hashable, int] = {}
    return [indices.setdefault(clip.group or index, index) for index, clip in enumerate(clips)]
