"""The FFmpeg decoder (PyAV), for M4A and everything else that libsndfile cannot decode."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.stream import (
    MIN_SEEK_S,
    PRE_ROLL_S,
    TRUNCATED_MESSAGE,
    AudioError,
    AudioStream,
    check_duration,
    slice_chunks,
)

_CONTAINER_OPTIONS = {
    # Excludes playlist formats, which would open other files or URLs.
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dtshd,dv,eac3,flac,flv,gsm,iff,ilbc,ircam,"
    "live_flv,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nsp,nut,ogg,oma,qcp,qoa,rm,shn,sox,"
    "tak,truehd,tta,voc,w64,wav,wtv,wv,xwma",
    "protocol_whitelist": "none",
}
_EXACT_DURATION_FORMATS = ("ape", "nistsphere", "tak", "tta", "wv")
_DECLARED_DURATION_FORMATS = ("asf", "caf", "flv", "matroska", "mov", "mpc", "mpc8", "mxf", "rm")
_CONTINUOUS_FORMATS = ("asf", "mpegts")  # their demuxers skip corrupt packets without an error
_SEEK_POINT_INTERVAL_S = 2
_MAX_GAP_S, _MAX_GAP_FRAMES = 0.1, 1024  # a timestamp can be that of a neighbouring packet
_DURATION_TOLERANCE_S = 0.5


def open_stream(path: Path, part: Part) -> AudioStream:
    """Returns the first audio track in `part` of the file `path`."""
    with _open_container(path, part) as container:
        stream = container.streams.audio[0]
        duration_s = _measure_duration_s(container)
        rate_hz, layout = stream.codec_context.rate, stream.codec_context.layout
        # In MP4, timestamps count frames unless the packets differ in duration.
        packet_frames, is_mp4 = stream.codec_context.frame_size, _get_format_name(container) == "mov"
        has_exact_timestamps = is_mp4 and abs(stream.frames * packet_frames - duration_s * rate_hz) < 4 * packet_frames
        start_ticks, ticks_per_frame = stream.start_time or 0, 1 / (stream.time_base * rate_hz)

    @functools.cache
    def index_stream() -> tuple[int, list[tuple[int, int]]]:
        """Returns the frame count, and pairs of a frame offset and its timestamp, which can be rounded."""
        position, max_ticks, seek_points, is_monotonic = 0, None, list[tuple[int, int]](), True
        with _open_container(path, part) as container:
            for ticks, chunk in _decode_chunks(container, rate_hz, layout):
                if ticks is not None:
                    is_monotonic, max_ticks = is_monotonic and (max_ticks is None or ticks > max_ticks), ticks
                    if position >= (len(seek_points) + 1) * _SEEK_POINT_INTERVAL_S * rate_hz:
                        seek_points.append((position, ticks))
                position += len(chunk)
        return position, seek_points if is_monotonic else []

    def decode_after_seek(container: Any, start_frame: int) -> tuple[int, Iterator[np.ndarray]] | None:
        """Returns a frame offset up to `start_frame` and the chunks from it, or None if the seek fails."""
        position, ticks = start_frame, start_ticks + int(start_frame * ticks_per_frame)
        if not has_exact_timestamps:
            seek_points = index_stream()[1]
            if not (index := bisect.bisect(seek_points, (start_frame,))):
                return None
            position, ticks = seek_points[index - 1]
        with contextlib.suppress(_import_av().FFmpegError):  # the first packets can depend on earlier ones
            stream = container.streams.audio[0]
            container.seek(ticks - int(PRE_ROLL_S / stream.time_base), stream=stream)
            chunks = _decode_chunks(container, rate_hz, layout, is_from_start=False)
            for chunk_index, (chunk_ticks, chunk) in enumerate(chunks):
                if chunk_ticks is None:
                    continue
                if chunk_ticks > ticks:
                    break
                offset = round((chunk_ticks - ticks) / ticks_per_frame)
                if chunk_index and (-offset < len(chunk) if has_exact_timestamps else chunk_ticks == ticks):
                    return position + offset, itertools.chain([chunk], (chunk for _, chunk in chunks))
        return None

    def read_chunks(start_frame: int, end_frame: int, _chunk_frames: int) -> Iterator[np.ndarray]:
        if start_frame > MIN_SEEK_S * rate_hz:
            with _open_container(path, part) as container:
                if result := decode_after_seek(container, start_frame):
                    position, chunks = result
                    yield from slice_chunks(chunks, start_frame - position, end_frame - position)
                    return
        with _open_container(path, part) as container:
            chunks = (chunk for _, chunk in _decode_chunks(container, rate_hz, layout))
            yield from slice_chunks(chunks, start_frame, end_frame)

    return AudioStream(rate_hz, layout.nb_channels, duration_s, lambda: index_stream()[0], read_chunks)


def _import_av() -> Any:
    import av  # slow to import, and most data sets do not need it

    return av


@contextlib.contextmanager
def _open_container(path: Path, part: Part) -> Iterator[Any]:
    av = _import_av()
    try:
        with (
            path.open("rb") as file,
            av.open(ByteRange(file, part), "r", container_options=_CONTAINER_OPTIONS) as container,
        ):
            codec = container.streams.audio[0].codec_context if container.streams.audio else None
            if not (codec and codec.rate and codec.channels):
                raise AudioError("the file has no audio track that can be decoded.")
            codec.options = {"err_detect": "crccheck+explode"}  # by default, a decoder conceals corrupt packets
            if (container.format.name, codec.name) == ("caf", "alac"):
                codec.options |= {"flags2": "+skip_manual"}  # otherwise FFmpeg trims non-existent padding
            yield container
    except av.FFmpegError as error:
        raise AudioError(f"cannot be decoded as audio. {error.strerror}.") from error


def _get_format_name(container: Any) -> str:
    return container.format.name.partition(",")[0]


def _measure_duration_s(container: Any) -> float:
    """Returns the declared duration, if the format has a reliable one, or else that of the packets."""
    stream, format_name = container.streams.audio[0], _get_format_name(container)
    if stream.duration and format_name in ("mov", "wav", *_EXACT_DURATION_FORMATS):
        return float(stream.duration * stream.time_base)
    ticks, tick_s = 0, float(stream.time_base)
    for packet in container.demux(stream):
        check_duration((ticks := ticks + (packet.duration or 0)) * tick_s)
    return ticks * tick_s or (container.duration or 0) / 1e6


def _decode_chunks(
    container: Any, rate_hz: int, layout: Any, is_from_start: bool = True
) -> Iterator[tuple[int | None, np.ndarray]]:
    """Yields timestamps, where known, and float32 arrays `[frame_count, channel_count]` at `rate_hz` in `layout`."""
    av, stream, format_name = _import_av(), container.streams.audio[0], _get_format_name(container)
    frame_count, tick_s = 0, float(stream.time_base)
    end_s = (stream.start_time or 0) * tick_s if is_from_start else math.inf  # WMA Pro frames have no timestamps
    max_gap_s = max(_MAX_GAP_S, _MAX_GAP_FRAMES / rate_hz) if format_name in _CONTINUOUS_FORMATS else math.inf
    for _, frames in itertools.groupby(
        _decode_frames(container), lambda frame: (frame.rate, frame.format.name, frame.layout.name)
    ):
        converter = av.AudioResampler("flt", layout, rate_hz)
        for frame, next_frame in itertools.pairwise(itertools.chain(frames, [None, None])):
            if (ticks := frame.pts if frame else None) is not None:
                if frame_count and ticks * tick_s > end_s + max_gap_s:
                    raise AudioError(
                        f"the file is corrupt: audio is missing after {frame_count / rate_hz:.3f} seconds."
                    )
                end_s = ticks * tick_s
            if frame:
                end_s += frame.samples / frame.rate
            for converted in converter.resample(frame):
                chunk = converted.to_ndarray().reshape(converted.samples, -1)
                if format_name == "mov" and ticks and stream.duration and not next_frame:  # remove the padding
                    remaining_frames = round(((stream.start_time or 0) + stream.duration - ticks) * tick_s * rate_hz)
                    chunk = chunk[:remaining_frames] if remaining_frames > 0 else chunk
                yield ticks, chunk
                ticks, frame_count = None, frame_count + len(chunk)
    if format_name in _EXACT_DURATION_FORMATS:
        is_truncated = is_from_start and frame_count < round((stream.duration or 0) * tick_s * rate_hz)
    else:
        declared_s = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
        is_declared = format_name in _DECLARED_DURATION_FORMATS and container.duration_estimation_method == "stream"
        is_truncated = is_declared and end_s < declared_s - _DURATION_TOLERANCE_S
    if is_truncated:
        raise AudioError(TRUNCATED_MESSAGE)


def _decode_frames(container: Any) -> Iterator[Any]:
    format_name = _get_format_name(container)
    for index, packet in enumerate(container.demux(audio=0)):
        # In other formats, the flag also marks a join, or a last packet that is shorter than the others.
        if packet.is_corrupt and format_name == "mov":
            raise AudioError(TRUNCATED_MESSAGE)
        try:
            yield from packet.decode()
        except _import_av().FFmpegError:
            if index or format_name not in ("mpeg", "mpegts"):  # a recording of a broadcast starts inside a frame
                raise
