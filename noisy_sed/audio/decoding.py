"""Decodes a clip to mono samples at a requested sample rate, in bounded memory."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr

from noisy_sed import limits
from noisy_sed.audio import joining
from noisy_sed.audio.clicks import remove_clicks
from noisy_sed.audio.stream import AudioError, AudioStream
from noisy_sed.clips import Clip, InMemoryAudio
from noisy_sed.errors import InputError
from noisy_sed.io import files

SUFFIXES = frozenset({
    ".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd", ".sph", ".nist", ".voc",
    ".flac", ".wv", ".ape", ".tta", ".tak", ".shn", ".dsf",
    ".ogg", ".oga", ".opus", ".spx", ".mp3", ".mp2", ".mpga", ".aac", ".adts", ".ac3", ".eac3", ".dts", ".mpc",
    ".m4a", ".m4b", ".m4r", ".wma", ".mka", ".weba", ".amr", ".awb", ".3ga", ".gsm", ".ra",
    ".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".wmv", ".asf", ".webm", ".mkv", ".ogv", ".avi", ".flv",
    ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".rm",
})  # fmt: skip
_END_TOLERANCE_S = 1.0  # manifests often round the end of a file up
_MAX_BLOCK_S, _MAX_BLOCK_VALUES = 60, 2**23
_CANCELLATION_POWER_RATIO = 0.01
_MAX_AMPLITUDE = 1e20  # a float file can have any scale, but sums must stay finite


class DecodedAudio(NamedTuple):
    """The result of `decode_clip`."""

    blocks: Iterator[np.ndarray]  # mono float32, each of shape [sample_count] and about a minute at most
    source_rate_hz: int  # before resampling


def decode_clip(clip: Clip, sample_rate_hz: int | None, removes_clicks: bool = False) -> DecodedAudio:
    """Returns the audio of `clip`, downmixed to mono and resampled to `sample_rate_hz`, unless that is None.

    With `removes_clicks`, each block passes through `remove_clicks` first, since resampling would spread a click.

    Raises:
      InputError: The audio is missing, invalid or over a limit. Iterating over the blocks can raise it too.
    """
    return _decode_clip(clip, sample_rate_hz, removes_clicks, limits.MAX_CLIP_HOURS)


def validate_recording(clip: Clip) -> int:
    """Makes the checks of `decode_clip`, but with the duration limit of a file. Returns the frames of `clip`."""
    return sum(map(len, _decode_clip(clip, None, False, limits.MAX_FILE_HOURS).blocks))


def _decode_clip(clip: Clip, sample_rate_hz: int | None, removes_clicks: bool, max_hours: int) -> DecodedAudio:
    if isinstance(clip.audio, InMemoryAudio):
        samples, rate_hz = clip.audio.read()
        samples = np.array(samples, np.float32)  # a copy, since extractors modify blocks in place
        blocks_with_rate = iter([(samples[:, None] if samples.ndim == 1 else samples, rate_hz)])
    else:
        blocks_with_rate = read_blocks(clip.audio, clip.start_s, clip.end_s, max_hours)
    first_block, source_rate_hz = next(blocks_with_rate, (np.empty(0), 0))
    if not len(first_block):
        raise InputError(f"{clip.path}: the clip contains no samples.")
    blocks = itertools.chain([first_block], (block for block, _ in blocks_with_rate))
    converted = _convert_blocks(clip, blocks, source_rate_hz, sample_rate_hz or source_rate_hz, removes_clicks)
    return DecodedAudio(converted, source_rate_hz)


def read_duration_s(path: Path) -> float:
    """Returns the duration of the audio file `path`. Only formats that need FFmpeg are decoded to measure it."""
    with open_stream(path) as stream:
        return stream.count_frames() / stream.sample_rate_hz


def read_blocks(
    path: Path, start_s: float | None, end_s: float | None, max_hours: int = limits.MAX_FILE_HOURS
) -> Iterator[tuple[np.ndarray, int]]:
    """Decodes a time range of a file, without downmixing or resampling.

    Args:
      path: An audio file.
      start_s: The start of the range, or None for the start of the file.
      end_s: The end of the range, or None for the end of the file.
      max_hours: The maximum duration of the range.

    Yields:
      A float32 block of shape `[frame_count, channel_count]`, and the sample rate.
    """
    with open_stream(path, is_read_once=start_s is end_s is None) as stream:
        rate_hz, min_duration_s = stream.sample_rate_hz, (end_s or 0) - _END_TOLERANCE_S

        def check_range(duration_s: float) -> None:
            if (start_s and start_s >= duration_s) or min_duration_s > duration_s:
                raise AudioError(
                    f"the range start_s={start_s}, end_s={end_s} exceeds its duration of {duration_s:.3f} seconds."
                )

        if max(start_s or 0, min_duration_s) >= stream.duration_s:
            check_range(stream.count_frames() / rate_hz)
        range_s = min(math.inf if end_s is None else end_s, stream.duration_s) - (start_s or 0)
        hint = "List segments of it in a manifest with start_s and end_s, or predict on windows of it."
        limits.check_limit(path, math.ceil(round(range_s, 6) / 3600), max_hours, "hours in one clip", hint)
        position = start_frame = round((start_s or 0) * rate_hz)
        end_frame = sys.maxsize if end_s is None else round(end_s * rate_hz)
        block_frames = min(_MAX_BLOCK_S * rate_hz, _MAX_BLOCK_VALUES // stream.channel_count)
        for block in _merge_chunks(stream.read_chunks(start_frame, end_frame, block_frames), block_frames):
            position += len(block)
            yield block, rate_hz
        if position < end_frame:  # the duration in the headers can be too long
            check_range((position if position > start_frame else stream.count_frames()) / rate_hz)


@contextlib.contextmanager
def open_stream(path: Path, is_read_once: bool = False) -> Iterator[AudioStream]:
    """Yields the audio of the file `path`. A failure to open or read it raises an `InputError` that names `path`."""
    try:
        files.check_regular_file(path)
        with contextlib.ExitStack() as stack:
            yield joining.open_file(path, stack, is_read_once)
    except AudioError as error:
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _merge_chunks(chunks: Iterator[np.ndarray], min_frames: int) -> Iterator[np.ndarray]:
    """Concatenates consecutive `chunks` into blocks. All but the last have at least `min_frames`."""
    buffered_chunks, buffered_frames = [], 0
    for chunk in chunks:
        buffered_chunks.append(chunk)
        if (buffered_frames := buffered_frames + len(chunk)) >= min_frames:
            yield _concatenate_chunks(buffered_chunks)
            buffered_chunks, buffered_frames = [], 0
    if buffered_chunks:
        yield _concatenate_chunks(buffered_chunks)


def _concatenate_chunks(chunks: list[np.ndarray]) -> np.ndarray:
    return chunks[0] if len(chunks) == 1 and chunks[0].flags.writeable else np.concatenate(chunks)


def _convert_blocks(
    clip: Clip, blocks: Iterator[np.ndarray], source_rate_hz: int, target_rate_hz: int, removes_clicks: bool
) -> Iterator[np.ndarray]:
    """Downmixes, validates and resamples each of `blocks`."""
    resampler = None if source_rate_hz == target_rate_hz else soxr.ResampleStream(source_rate_hz, target_rate_hz, 1)
    for block, next_block in itertools.pairwise(itertools.chain(blocks, [None])):
        assert block is not None
        samples = _downmix_channels(block)
        if not -_MAX_AMPLITUDE < samples.min() <= samples.max() < _MAX_AMPLITUDE:
            raise InputError(f"{clip.path}: some samples are NaN or infinite, or exceed {_MAX_AMPLITUDE:g}.")
        if removes_clicks:
            samples = remove_clicks(samples)
        if resampler:
            resampled = resampler.resample_chunk(np.ascontiguousarray(samples, np.float32), last=next_block is None)
            samples = resampled if len(resampled) else samples[:1]
        yield samples


def _downmix_channels(block: np.ndarray) -> np.ndarray:
    """Returns the mean of the channels, or the first channel if inverted polarity makes them cancel."""
    first_channel, *other_channels = block.T
    if not other_channels:
        return first_channel
    with np.errstate(all="ignore"):
        channel_sum = sum(other_channels, first_channel)  # mean(axis=1) is ten times slower on such a short axis
        sum_power = np.einsum("i,i", channel_sum, channel_sum)
        is_cancelled = sum_power < _CANCELLATION_POWER_RATIO * np.einsum("i,i", first_channel, first_channel)
        return first_channel.copy() if is_cancelled else channel_sum / block.shape[1]
