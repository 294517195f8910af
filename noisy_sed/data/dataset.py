"""A source that is ready for training: classes, splits, features and patches."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from noisy_sed.clips import SPLITS, ClipRecord, Source, list_groups
from noisy_sed.concurrency import raise_read_errors
from noisy_sed.data import duplicates, splits
from noisy_sed.data.descriptor_model import DescriptorModel
from noisy_sed.data.patches import Patches, index_patches
from noisy_sed.errors import format_item_list
from noisy_sed.features.base import FeatureExtractor
from noisy_sed.features.spectrogram import LogMelExtractor
from noisy_sed.features.store import FeatureLookup, Features, FeatureStore
from noisy_sed.label_quality.estimator import LabelQualityEstimator
from noisy_sed.tasks import Task, create_task


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Arrays with one row per clip are in the order of `source.clips`."""

    source: Source
    task: Task
    extractor: FeatureExtractor
    features: Features
    audio_keys: list[str]
    source_rates_hz: np.ndarray
    patches: Patches  # of all clips, including tail patches

    @property
    def name(self) -> str:
        skipped_count = len(self.source.skipped)
        return self.source.name + (f", without {skipped_count:,} unreadable" if skipped_count else "")

    @property
    def clip_count(self) -> int:
        return len(self.source.clips)

    @property
    def class_count(self) -> int:
        return len(self.task.classes)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The encoded labels."""
        return self.task.encode_labels([clip.label for clip in self.source.clips])

    @functools.cached_property
    def splits(self) -> np.ndarray:
        return np.array([clip.split for clip in self.source.clips])

    @functools.cached_property
    def groups(self) -> np.ndarray:
        return np.array(list_groups(self.source.clips))

    @functools.cached_property
    def verified_mask(self) -> np.ndarray:
        """True for the labels that a person confirmed, which no method may correct or reject."""
        return np.array([clip.verified for clip in self.source.clips])

    @functools.cached_property
    def records(self) -> list[ClipRecord]:
        return [ClipRecord.from_clip(*pair) for pair in zip(self.source.clips, self.audio_keys, strict=True)]

    @functools.cached_property
    def descriptor_model(self) -> DescriptorModel | None:
        """Fitted to the training clips, if the extractor has waveform descriptors."""
        if not self.features.waveform_descriptors:
            return None
        train_indices = np.flatnonzero(self.splits == "train")
        return DescriptorModel.fit(self.features, self.extractor.spec, train_indices, self.labels, self.groups)

    @functools.cached_property
    def descriptors(self) -> np.ndarray:
        """Vectors that cannot memorise a label, shape `[clip_count, size]`."""
        if self.descriptor_model:
            return self.descriptor_model.compute_descriptors(self.features, self.extractor.spec)
        clip_features = self.features.iterate_clips(range(self.clip_count))
        return np.stack([self.extractor.compute_descriptors(values) for values in clip_features])

    @functools.cached_property
    def label_quality_estimator(self) -> LabelQualityEstimator:
        # A model's embedding memorises labels, and adds nothing to a precomputed one or to waveform descriptors.
        uses_model_embeddings = self.extractor.spec.is_sequence and not self.descriptor_model
        return LabelQualityEstimator(
            self.descriptors,
            self.labels,
            self.groups,
            self.splits,
            uses_model_embeddings,
            self.verified_mask,
            bool(self.descriptor_model),
        )

    def find_regular_patches(self, split: str) -> np.ndarray:
        """Returns the indices into `patches` of `split`, without tail patches, as in Fonseca et al. (2019)."""
        return np.flatnonzero((self.splits == split)[self.patches.clip_indices] & ~self.patches.tail_mask)

    def __str__(self) -> str:
        counts = ", ".join(f"{np.sum(self.splits == split):,} {split}" for split in SPLITS)
        verified = f"; {self.verified_mask.sum():,} verified" if self.verified_mask.any() else ""
        return f"{self.name}: {self.class_count} classes; {counts} clips{verified}"


def remove_unreadable_clips(source: Source, errors: Mapping[int, str], skip_unreadable: bool) -> Source:
    """Moves the clips that have `errors`, by index, to `source.skipped`. Without `skip_unreadable`, raises instead."""
    if not errors:
        return source
    if not skip_unreadable:
        raise_read_errors(errors, "\nTo continue without them, set config.data.skip_unreadable=true")
    clips = [clip for index, clip in enumerate(source.clips) if index not in errors]
    train_labels = {clip.label for clip in clips if clip.split == "train"}
    if empty_classes := sorted({clip.label for clip in source.clips} - train_labels):
        hint = f"\nWithout them, these classes have no training clip:{format_item_list(empty_classes)}"
        raise_read_errors(errors, hint)
    skipped = tuple((source.clips[index], reason) for index, reason in errors.items())
    return dataclasses.replace(source, clips=clips, skipped=source.skipped + skipped)


def create_dataset(source: Source, store: FeatureStore, hop_frames: int, skip_unreadable: bool = False) -> Dataset:
    """Fetches the features of `source`, excludes leaked clips, and indexes the patches.

    Args:
      source: The clips, with their final splits and labels.
      store: Provides the features.
      hop_frames: From one patch of a clip to the next.
      skip_unreadable: Whether to drop unreadable clips instead of raising an `InputError`.
    """
    task = create_task(splits.list_classes(source))
    lookup = store.fetch_features(source.clips)
    source = remove_unreadable_clips(source, lookup.errors, skip_unreadable)
    has_held_out_clips = any(clip.split != "train" for clip in source.clips)  # `prepare` draws no validation split
    if has_held_out_clips and not (source.is_benchmark or source.is_restored):
        source = _exclude_duplicates(source, store, lookup)
    frame_counts = [len(values) for values in lookup.features.arrays]
    patches = index_patches(frame_counts, store.extractor.patch_frames, hop_frames)
    return Dataset(source, task, store.extractor, lookup.features, lookup.audio_keys, lookup.source_rates_hz, patches)


def _exclude_duplicates(source: Source, store: FeatureStore, lookup: FeatureLookup) -> Source:
    """Marks the clips that re-encode another, and excludes the training clips that duplicate a held-out one."""
    clips, keys = source.clips, lookup.audio_keys
    if store.extractor.reads_audio and not store.extractor.spec.is_log_power:  # other features may hide differences
        store = FeatureStore(store.cache_directory, LogMelExtractor(store.extractor.config))
        lookup = store.fetch_features(clips)
    if store.extractor.reads_audio and not lookup.errors:
        keys = [keys[index] for index in duplicates.find_original_clips(lookup, store.extractor.spec.scale)]
        clips = [
            clip if key == own_key else dataclasses.replace(clip, original_audio=key)
            for clip, key, own_key in zip(clips, keys, lookup.audio_keys, strict=True)
        ]
    return dataclasses.replace(source, clips=splits.exclude_leaked_clips(source.name, clips, keys))
