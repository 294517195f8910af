"""Splits a recording into windows, each of which is a clip."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from noisy_sed import limits
from noisy_sed.audio import decoding
from noisy_sed.clips import Clip, InMemoryAudio

_MAX_BUFFERED_WINDOW_S = 60


def split_into_windows(clip: Clip, window_s: float, hop_s: float) -> list[Clip]:
    """Returns copies of `clip`, whose audio is a file, with time ranges of `window_s` that start every `hop_s`.

    The last window is aligned to the end, so all have the full length unless `clip` is shorter than `window_s`.

    Raises:
      InputError: `clip` could not be read as one clip, other than for its duration, or has too many windows. It is
        decoded to check this, so that a file gives either all its windows or none.
    """
    assert isinstance(clip.audio, Path)
    start_s, end_s = clip.start_s or 0.0, clip.end_s or math.inf
    with decoding.open_stream(clip.audio) as stream:
        window_count = (min(end_s, stream.duration_s) - start_s - window_s) // hop_s + 1
    limits.check_limit(clip.audio, window_count, limits.MAX_ROWS, "windows", "Increase hop_s, or split the file.")
    rate_hz = stream.sample_rate_hz
    end_frame = round(start_s * rate_hz) + decoding.validate_recording(clip)
    if end_s * rate_hz > end_frame + 0.5:
        end_s = end_frame / rate_hz
    last_start_s = max(end_s - window_s, start_s)
    hop_count = math.ceil((last_start_s - start_s) / hop_s - 1e-6)
    start_times_s = [start_s + index * hop_s for index in range(hop_count)] + [last_start_s]
    return [
        dataclasses.replace(clip, start_s=round(time_s, 6), end_s=round(min(time_s + window_s, end_s), 6))
        for time_s in start_times_s
    ]


def load_window_audio(windows: Sequence[Clip]) -> Iterator[Clip]:
    """Decodes the file of `windows` in one pass, because the cost of a seek in an MP3 file grows with the offset.

    Args:
      windows: The result of one call of `split_into_windows`.

    Yields:
      Each window, with its samples as `InMemoryAudio`. Windows of over a minute are unchanged, to bound the memory.
    """
    first_window = windows[0]
    assert isinstance(first_window.audio, Path) and first_window.start_s is not None and first_window.end_s is not None
    if first_window.end_s - first_window.start_s > _MAX_BUFFERED_WINDOW_S:
        yield from windows
        return
    window_index, discarded_frames, buffered_blocks = 0, 0, list[np.ndarray]()
    for block, rate_hz in decoding.read_blocks(first_window.audio, first_window.start_s, windows[-1].end_s):
        samples = np.concatenate([*buffered_blocks, block])
        buffer_offset = round(first_window.start_s * rate_hz) + discarded_frames
        consumed_frames = len(samples)
        while window_index < len(windows):
            window = windows[window_index]
            start, end = (round((time_s or 0) * rate_hz) - buffer_offset for time_s in (window.start_s, window.end_s))
            if end > len(samples):
                consumed_frames = min(start, consumed_frames)
                break
            yield dataclasses.replace(window, audio=_wrap_samples(samples[start:end], rate_hz))
            window_index += 1
        buffered_blocks, discarded_frames = [samples[consumed_frames:]], discarded_frames + consumed_frames
    yield from windows[window_index:]  # if the file has become shorter, decoding these reports it


def _wrap_samples(samples: np.ndarray, rate_hz: int) -> InMemoryAudio:
    return InMemoryAudio("", lambda: (samples, rate_hz))
