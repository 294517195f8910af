"""Warnings about a data set. Most concern sample rates, since a model can detect a recording's bandwidth."""

from collections.abc import Iterator, Mapping

import numpy as np

from noisy_sed import limits
from noisy_sed.clips import ClipRecord
from noisy_sed.data.audio_sample import (
    MAX_ORDINARY_RATE_HZ,
    PASSBAND_FRACTION,
    find_confounding_rate,
    find_ultrasonic_classes,
    read_excerpts,
)
from noisy_sed.data.dataset import Dataset
from noisy_sed.data.splits import DUPLICATE_SPLIT
from noisy_sed.errors import InputError, format_item_list

_MIN_RATE_RATIO = 0.75
_ULTRASOUND_SAMPLE_CLIPS, _BANDWIDTH_SAMPLE_CLIPS = 200, 120
_MAX_RATE_FRACTION_DIFFERENCE = 0.5  # between two classes' fractions of clips at one rate


def find_dataset_warnings(dataset: Dataset) -> Iterator[str]:
    """Yields a message for skipped clips, sample rate mismatches, duplicates and classes without validation."""
    clips, skipped = dataset.source.clips, dataset.source.skipped
    if skipped:
        yield f"these clips are unreadable, and are skipped:{format_item_list(reason for _, reason in skipped)}"
    yield from _find_sample_rate_confounds(dataset)
    held_out_indices = np.flatnonzero(dataset.splits != "train")
    held_out_rates_hz = {clips[index].path: int(dataset.source_rates_hz[index]) for index in held_out_indices}
    yield from find_low_sample_rates(held_out_rates_hz, compute_typical_rate(dataset))
    if paths := [clip.path for clip in clips if clip.split == DUPLICATE_SPLIT]:
        yield f"these duplicate validation or test clips, and are excluded from training:{format_item_list(paths)}"
    first_clips: dict[str, ClipRecord] = {}
    pairs = ((first_clips.setdefault(clip.duplicate_key, clip), clip) for clip in dataset.records)
    if lines := [
        f"{first.path} ({first.label}) and {clip.path} ({clip.label})"
        for first, clip in pairs
        if first.label != clip.label and clip.true_label is None
    ]:
        yield f"these clips have the same audio, but different labels:{format_item_list(lines)}"
    validation_labels = {clip.label for clip in clips if clip.split == "validation"}
    if validation_labels and (missing_classes := set(dataset.task.classes) - validation_labels):
        yield f"the validation split has no clips of:{format_item_list(sorted(missing_classes))}"


def check_ultrasound_is_kept(dataset: Dataset) -> None:
    """Raises an `InputError` if resampling discards most of a class's power, unless `frontend.high_hz` asks for it."""
    rate_hz, (_, max_rate_hz) = dataset.extractor.sample_rate_hz, limits.FEATURE_RATE_RANGE_HZ
    mask = (dataset.splits == "train") & (dataset.source_rates_hz > max(rate_hz, MAX_ORDINARY_RATE_HZ))
    if dataset.extractor.config.frontend.high_hz or not mask.any():
        return
    excerpts = read_excerpts([dataset.source.clips[index] for index in np.flatnonzero(mask)], _ULTRASOUND_SAMPLE_CLIPS)
    if classes := find_ultrasonic_classes(excerpts, rate_hz):
        raise InputError(
            f"config.frontend.sample_rate_hz={rate_hz} discards the ultrasound that has most of the power of these "
            f"classes:{format_item_list(classes)}\nSet it to {min(dataset.source_rates_hz.max(), max_rate_hz)}, or "
            "discard the ultrasound by setting config.frontend.high_hz."
        )


def find_upsampling_confounds(dataset: Dataset) -> Iterator[str]:
    """Yields a message if files of one sample rate were upsampled in some classes only. It decodes a sample of them."""
    if not dataset.extractor.reads_audio or dataset.source.is_benchmark or any(_find_sample_rate_confounds(dataset)):
        return
    clips = [clip for clip in dataset.source.clips if clip.split == "train"]
    excerpts = read_excerpts(clips, _BANDWIDTH_SAMPLE_CLIPS)
    rate_hz = find_confounding_rate(excerpts) if excerpts else None  # a custom extractor may read other files
    if rate_hz and (safe_rate_hz := int(PASSBAND_FRACTION * rate_hz)) < dataset.extractor.sample_rate_hz:
        yield (
            f"some classes were upsampled from {rate_hz:,} Hz, and a model may learn their bandwidth instead of the "
            f"sound. A config.frontend.sample_rate_hz of at most {safe_rate_hz:,} hides it."
        )


def compute_typical_rate(dataset: Dataset) -> int:
    """Returns the sample rate in Hz that 90% of the training clips reach, at most the extractor's. 0 without audio."""
    train_rates_hz = dataset.source_rates_hz[dataset.splits == "train"]
    return min(int(np.quantile(train_rates_hz, 0.1, method="lower")), dataset.extractor.sample_rate_hz)


def find_low_sample_rates(rates_hz: Mapping[str, int], typical_rate_hz: int) -> Iterator[str]:
    """Yields a message if any of `rates_hz`, by path, is below three quarters of `typical_rate_hz`."""
    if lines := [f"{path} ({hz:,} Hz)" for path, hz in rates_hz.items() if hz < _MIN_RATE_RATIO * typical_rate_hz]:
        yield (
            f"the sample rate of these clips is far below the training data's {typical_rate_hz:,} Hz. They lack its "
            f"high frequencies, so their predictions may be wrong:{format_item_list(lines)}"
        )


def _find_sample_rate_confounds(dataset: Dataset) -> Iterator[str]:
    train_mask, classes = dataset.splits == "train", dataset.task.classes
    rates_hz, labels = dataset.source_rates_hz[train_mask], dataset.labels[train_mask]
    max_detectable_hz = int(dataset.extractor.sample_rate_hz / PASSBAND_FRACTION)
    distinct_rates_hz, rate_indices = np.unique(np.minimum(rates_hz, max_detectable_hz), return_inverse=True)
    counts = np.zeros((len(classes), len(distinct_rates_hz)))
    np.add.at(counts, (labels, rate_indices), 1)
    if np.ptp(counts / counts.sum(1, keepdims=True), axis=0).max() > _MAX_RATE_FRACTION_DIFFERENCE:
        modes_hz = [np.bincount(rates_hz[labels == label]).argmax() for label in range(len(classes))]
        lines = (f"{classes[label]}: mostly {modes_hz[label]:,} Hz" for label in np.argsort(modes_hz, kind="stable"))
        safe_rate_hz = int(PASSBAND_FRACTION * distinct_rates_hz[0])
        yield (
            "the classes differ in sample rate, and a model will learn the rate instead of the sound. "
            f"A config.frontend.sample_rate_hz of at most {safe_rate_hz:,} hides it.{format_item_list(lines)}"
        )
