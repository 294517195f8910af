"""Opens a file as one stream, also if it is a concatenation of files."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import soxr

from noisy_sed import limits
from noisy_sed.audio import containers, ffmpeg, sndfile
from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.stream import AudioError, AudioStream, check_duration, slice_chunks

_BUFFER_BYTES = 2**14  # most headers are much shorter than the default buffer
_MIN_CACHED_BYTES = 2**18  # short clips would evict the recordings that are slow to parse


def open_file(path: Path, stack: contextlib.ExitStack, is_read_once: bool) -> AudioStream:
    """Returns all the audio in the file `path`, which can stay open until `stack` is closed.

    The structure of a large file is cached for later calls, unless it `is_read_once`.
    """
    stat = path.stat()
    if not stat.st_size:
        raise AudioError("the file is empty.")
    if is_read_once or stat.st_size < _MIN_CACHED_BYTES:
        return _open_parts(path, stat.st_size, stack)
    return _open_cached(path, stat.st_size, (stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(1024)  # a manifest can list thousands of segments of one file
def _open_cached(path: Path, size_bytes: int, _version: tuple[int, ...]) -> AudioStream:
    with contextlib.ExitStack() as stack:
        return _open_parts(path, size_bytes, stack)


def _open_parts(path: Path, size_bytes: int, stack: contextlib.ExitStack) -> AudioStream:
    with path.open("rb", buffering=_BUFFER_BYTES) as file:
        parts = containers.find_parts(ByteRange(file, Part(0, size_bytes)))
    streams = []
    for part in parts:
        stack.close()  # the parts can outnumber the descriptors
        streams.append(_open_part(path, part, stack))
    check_duration(sum(stream.duration_s for stream in streams))
    return streams[0] if len(streams) == 1 else _join_streams(streams)


def _open_part(path: Path, part: Part, stack: contextlib.ExitStack) -> AudioStream:
    stream = (None if part.needs_ffmpeg else sndfile.open_stream(path, part, stack)) or ffmpeg.open_stream(path, part)
    if not limits.MIN_SAMPLE_RATE_HZ <= stream.sample_rate_hz <= limits.MAX_SAMPLE_RATE_HZ:
        raise AudioError(
            f"expected a sample rate from {limits.MIN_SAMPLE_RATE_HZ:,} to {limits.MAX_SAMPLE_RATE_HZ:,} Hz, "
            f"got {stream.sample_rate_hz:,} Hz."
        )
    return stream


def _join_streams(streams: Sequence[AudioStream]) -> AudioStream:
    """Returns the concatenation of `streams`, at the highest of their sample rates and channel counts."""
    rate_hz = max(stream.sample_rate_hz for stream in streams)
    channel_count = max(stream.channel_count for stream in streams)
    streams = [_resample_stream(stream, rate_hz) for stream in streams]

    def read_chunks(start_frame: int, end_frame: int, chunk_frames: int) -> Iterator[np.ndarray]:
        for stream in streams:
            if start_frame and start_frame >= (frame_count := stream.count_frames()):
                start_frame, end_frame = start_frame - frame_count, end_frame - frame_count
                continue
            for chunk in stream.read_chunks(start_frame, end_frame, chunk_frames):
                start_frame += len(chunk)
                is_narrower = stream.channel_count < channel_count
                yield np.tile(chunk.mean(1, keepdims=True), channel_count) if is_narrower else chunk
            if start_frame >= end_frame:
                return
            start_frame, end_frame = 0, end_frame - start_frame

    def count_frames() -> int:
        return sum(stream.count_frames() for stream in streams)

    return AudioStream(rate_hz, channel_count, sum(stream.duration_s for stream in streams), count_frames, read_chunks)


def _resample_stream(stream: AudioStream, rate_hz: int) -> AudioStream:
    if stream.sample_rate_hz == rate_hz:
        return stream

    def read_chunks(start_frame: int, end_frame: int, _chunk_frames: int) -> Iterator[np.ndarray]:
        # From the start, so that a range has the same samples as the complete stream.
        resampler = soxr.ResampleStream(stream.sample_rate_hz, rate_hz, stream.channel_count)
        chunks = stream.read_chunks(0, sys.maxsize, stream.sample_rate_hz)
        resampled = (
            resampler.resample_chunk(np.ascontiguousarray(chunk), last=not len(chunk))
            for chunk in itertools.chain(chunks, [np.empty((0, stream.channel_count), np.float32)])
        )
        return slice_chunks(resampled, start_frame, end_frame)

    count_frames = functools.cache(lambda: sum(map(len, read_chunks(0, sys.maxsize, 0))))
    return AudioStream(rate_hz, stream.channel_count, stream.duration_s, count_frames, read_chunks)
