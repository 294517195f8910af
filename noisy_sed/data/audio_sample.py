"""A bounded sample of the training audio at its own sample rates, and what it shows about the frequency range."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from noisy_sed.audio import bandwidth
from noisy_sed.audio.clicks import find_clicks
from noisy_sed.audio.decoding import decode_clip
from noisy_sed.audio.excerpt import ExcerptCollector
from noisy_sed.clips import Clip
from noisy_sed.concurrency import map_concurrently
from noisy_sed.label_quality.comparison import sample_clips

PASSBAND_FRACTION = 0.9  # resampling attenuates the top tenth of the bandwidth
MAX_ORDINARY_RATE_HZ = 48000
_SEGMENT_COUNT = 4
_MIN_CONFOUND_DIFFERENCE, _CONFOUND_SIGNIFICANCE = 0.3, 0.02


class Excerpt(NamedTuple):
    """At most 5.12 s of a clip."""

    clip: Clip
    samples: np.ndarray
    rate_hz: int
    duration_s: float  # of the complete clip


def read_excerpts(clips: Sequence[Clip], max_count: int) -> list[Excerpt]:
    """Decodes at most `max_count` of `clips`. It omits unreadable ones, which feature extraction reports."""

    def read_excerpt(clip: Clip) -> Excerpt:
        blocks, rate_hz = decode_clip(clip, None)
        collector = ExcerptCollector(rate_hz, _SEGMENT_COUNT)
        duration_s = sum(map(len, collector.observe_blocks(blocks))) / rate_hz
        return Excerpt(clip, collector.concatenate_segments(), rate_hz, duration_s)

    indices = sample_clips(np.array([clip.label for clip in clips]), max_count)
    return [excerpt for _, excerpt in map_concurrently(read_excerpt, [clips[index] for index in indices], {})]


def find_ultrasonic_classes(excerpts: Sequence[Excerpt], rate_hz: int) -> list[str]:
    """Returns the classes in which most clips have most of their power in ultrasound that `rate_hz` cannot hold."""
    lost_counts: collections.Counter[str] = collections.Counter()
    for clip, samples, source_rate_hz, _ in excerpts:
        is_downsampled = source_rate_hz > max(rate_hz, MAX_ORDINARY_RATE_HZ)
        is_lost = is_downsampled and bandwidth.compute_lost_ultrasound(samples, source_rate_hz, rate_hz) > 0.5
        lost_counts[clip.label] += 1 if is_lost else -1
    return sorted(+lost_counts)


def find_confounding_rate(excerpts: Sequence[Excerpt]) -> int | None:
    """Returns the lowest sample rate that is much more common in one class than in the rest, or None.

    A file that was upsampled counts with its original rate.
    """
    from scipy.stats import hypergeom  # slow to import

    rates_hz = np.array([bandwidth.estimate_original_rate(excerpt.samples, excerpt.rate_hz) for excerpt in excerpts])
    labels = _encode_labels(excerpts)
    class_sizes = np.bincount(labels)
    for rate_hz in np.unique(rates_hz)[:-1]:
        low_counts = np.bincount(labels[rates_hz <= rate_hz], minlength=len(class_sizes))
        other_fractions = (low_counts.sum() - low_counts) / np.maximum(len(labels) - class_sizes, 1)
        distribution = hypergeom(len(labels), low_counts.sum(), class_sizes)
        p_values = np.minimum(distribution.cdf(low_counts), distribution.sf(low_counts - 1))
        different_mask = abs(low_counts / class_sizes - other_fractions) > _MIN_CONFOUND_DIFFERENCE
        if (different_mask & (p_values < _CONFOUND_SIGNIFICANCE / len(class_sizes))).any():
            return int(rate_hz)
    return None


def has_click_class(excerpts: Sequence[Excerpt]) -> bool:
    """Returns whether most clips of some class have a click, which may then be what defines that class."""
    labels, click_mask = (
        _encode_labels(excerpts),
        np.array([find_clicks(excerpt.samples).any() for excerpt in excerpts]),
    )
    return bool((np.bincount(labels, click_mask) > np.maximum(np.bincount(labels) / 2, 1)).any())


def _encode_labels(excerpts: Sequence[Excerpt]) -> np.ndarray:
    return np.unique([excerpt.clip.label for excerpt in excerpts], return_inverse=True)[1]
