"""The most salient part of a clip, which bounds the work on a long recording."""

from collections.abc import Iterable, Iterator

import numpy as np

_SEGMENT_S = 1.28
_FRAMES_PER_SEGMENT = 64
_UNSCALED_RATES_HZ = (4000, 48000)


def compute_time_scale(sample_rate_hz: int) -> float:
    """Returns the factor on every duration: 1 for ordinary audio, less for ultrasound and more for infrasound."""
    return float(np.clip(sample_rate_hz, *_UNSCALED_RATES_HZ)) / sample_rate_hz


class ExcerptCollector:
    """Keeps the `segment_count` segments of 1.28 s with the highest peak power, of audio at `sample_rate_hz`."""

    def __init__(self, sample_rate_hz: int, segment_count: int) -> None:
        self._frame_samples = (
            round(_SEGMENT_S * sample_rate_hz * compute_time_scale(sample_rate_hz)) // _FRAMES_PER_SEGMENT
        )
        self._segment_count = segment_count
        self._segments: list[tuple[float, int, np.ndarray]] = []  # peak power, offset and samples
        self.sample_count = 0

    def observe_blocks(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields the consecutive mono `blocks`, after copying the segments to keep."""
        size = self._frame_samples * _FRAMES_PER_SEGMENT
        for block in blocks:
            differences = np.diff(block, prepend=block[0]).astype(float)  # attenuates wind and traffic
            powers = np.add.reduceat(differences**2, np.arange(0, len(block), self._frame_samples))
            peaks = np.maximum.reduceat(powers, np.arange(0, len(powers), _FRAMES_PER_SEGMENT))
            for index in np.argsort(-peaks, kind="stable")[: self._segment_count]:
                self._segments.append(
                    (peaks[index], self.sample_count + index * size, block[index * size :][:size].copy())
                )
            self._segments = sorted(self._segments, key=lambda segment: -segment[0])[: self._segment_count]
            self.sample_count += len(block)
            yield block

    def concatenate_segments(self) -> np.ndarray:
        """Returns the kept segments in order, without their mean. A short clip is returned complete."""
        _, offsets, parts = zip(*sorted(self._segments, key=lambda segment: segment[1]), strict=True)
        samples, ends = np.concatenate(parts), np.cumsum([len(part) for part in parts])
        samples -= samples.mean()
        for cut in ends[:-1][np.diff(np.array(offsets) - np.r_[0, ends[:-1]]) > 0]:  # a discontinuity would be a click
            indices = np.arange(max(cut - self._frame_samples, 0), min(cut + self._frame_samples, len(samples)))
            samples[indices] *= np.sin(np.pi / 2 * (indices - cut) / self._frame_samples) ** 2
        return samples
