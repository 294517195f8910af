"""The libsndfile decoder, for WAV, FLAC, Ogg, MP3 and others. It is faster than FFmpeg on short files."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.stream import MIN_SEEK_S, PRE_ROLL_S, AudioError, AudioStream

# On Windows, libsndfile can have another C runtime than Python, and so other file descriptors.
_SHARES_DESCRIPTORS = sys.platform != "win32"
_LOSSY_SUBTYPES = ("MPEG_LAYER_I", "MPEG_LAYER_II", "MPEG_LAYER_III", "VORBIS", "OPUS")


class _SequentialFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Stops `read` from seeking after each block, which would discard the state of a lossy decoder."""
        return False


def open_stream(path: Path, part: Part, stack: contextlib.ExitStack) -> AudioStream | None:
    """Returns `part` of the file `path`, or None if libsndfile cannot decode all of it.

    The file stays open for the first read until `stack` is closed. Any other read opens it again.
    """

    def read_from(sound_file: soundfile.SoundFile, position: int, end_frame: int, size: int) -> Iterator[np.ndarray]:
        while requested_frames := min(end_frame - position, size):
            if subtype == "PCM_16":  # NumPy converts it three times as fast as libsndfile
                chunk = sound_file.read(requested_frames, "int16", always_2d=True) * np.float32(2**-15)
            else:
                chunk = sound_file.read(requested_frames, "float32", always_2d=True)
            position += len(chunk)
            if len(chunk):
                yield chunk
            if len(chunk) < requested_frames:
                if not part.has_exact_positions:
                    return
                raise AudioError(
                    f"the file is truncated or corrupt: expected {frame_count:,} frames, got {position:,}."
                )

    def read_chunks(start_frame: int, end_frame: int, chunk_frames: int) -> Iterator[np.ndarray]:
        if start_frame >= (end_frame := min(end_frame, frame_count)):
            return
        try:
            with contextlib.nullcontext(unread_files.pop()) if unread_files else _open_file(path, part) as sound_file:
                pre_roll_frames = PRE_ROLL_S * rate_hz if subtype in _LOSSY_SUBTYPES else 0
                is_seekable = part.has_exact_positions and soundfile.SoundFile.seekable(sound_file)
                should_seek = is_seekable and (subtype != "OPUS" or start_frame > MIN_SEEK_S * rate_hz)
                if position := max(start_frame - pre_roll_frames, 0) if should_seek else 0:
                    sound_file.seek(position)
                for _ in read_from(sound_file, position, start_frame, chunk_frames):
                    pass
                yield from read_from(sound_file, start_frame, end_frame, chunk_frames)
        except soundfile.LibsndfileError as error:
            raise AudioError(f"cannot be decoded as audio. {error.error_string}") from error

    def count_frames() -> int:
        return frame_count if part.has_exact_positions else sum(map(len, read_chunks(0, frame_count, rate_hz)))

    try:
        sound_file = stack.enter_context(_open_file(path, part))
    except soundfile.LibsndfileError:
        return open_stream(path, part._replace(opens_in_place=False), stack) if part.opens_in_place else None
    unread_files = [sound_file]
    stack.callback(unread_files.clear)
    rate_hz, channel_count, subtype = sound_file.samplerate, sound_file.channels, sound_file.subtype
    frame_count = part.frame_count or sound_file.frames
    if not frame_count <= sound_file.frames < sys.maxsize:  # it never reads beyond its own estimate
        return None
    return AudioStream(rate_hz, channel_count, frame_count / rate_hz, count_frames, read_chunks)


@contextlib.contextmanager
def _open_file(path: Path, part: Part) -> Iterator[soundfile.SoundFile]:
    uses_descriptor = part.opens_in_place and _SHARES_DESCRIPTORS  # this avoids a Python call for each read
    with path.open("rb", buffering=0 if uses_descriptor else -1) as file:
        source = os.dup(file.fileno()) if uses_descriptor else ByteRange(file, part)  # libsndfile closes the duplicate
        with _SequentialFile(source) as sound_file:
            yield sound_file
