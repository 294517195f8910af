"""The interface between `decoding` and the decoders."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from noisy_sed import limits

TRUNCATED_MESSAGE = "the file is truncated: it contains less audio than its headers declare."
PRE_ROLL_S = 2  # after a seek, a lossy decoder needs preceding frames before its output is correct
# A seek cannot restore all the state of an Opus, AAC or AC-3 decoder, so an earlier range is decoded from the start.
MIN_SEEK_S = 60


class AudioError(Exception):
    """The reason why a file cannot be read. `decoding` converts it to an `InputError` that names the file."""


class AudioStream(NamedTuple):
    """Open audio. A frame is one sample of every channel."""

    sample_rate_hz: int
    channel_count: int
    duration_s: float  # from headers or timestamps, so it can be approximate
    count_frames: Callable[[], int]  # exact, so it can decode the stream
    # Takes a start frame, an exclusive end frame that can exceed the length, and a suggested number of frames per
    # chunk. Yields float32 arrays of shape [frame_count, channel_count].
    read_chunks: Callable[[int, int, int], Iterator[np.ndarray]]


def check_duration(duration_s: float) -> None:
    """Raises an `AudioError` if `duration_s` exceeds the limit for a file."""
    if duration_s > limits.MAX_FILE_HOURS * 3600:
        raise AudioError(f"its duration is over the limit of {limits.MAX_FILE_HOURS} hours. Split the file.")


def slice_chunks(chunks: Iterator[np.ndarray], start_frame: int, end_frame: int) -> Iterator[np.ndarray]:
    """Yields the frames from `start_frame` to `end_frame` of consecutive `chunks`, and consumes no more of them."""
    position = 0
    for chunk in chunks:
        if len(selection := chunk[max(start_frame - position, 0) : end_frame - position]):
            yield selection
        if (position := position + len(chunk)) >= end_frame:
            return
