"""Raw sequences of codec frames: MP2, MP3 and ADTS AAC."""

import functools
import re
from typing import NamedTuple

from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.containers import tags
from noisy_sed.audio.stream import TRUNCATED_MESSAGE, AudioError, check_duration

_SYNC_PATTERN = rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]"
_HEADER_BYTES = 42  # includes the name of an Xing or VBRI header
_MIN_CHAIN_LENGTH = 4  # so many consecutive headers do not occur by chance
_MAX_STRAY_BYTES = 8192  # an unknown kind of tag
_MPEG_RATES_HZ = (44100, 48000, 32000)
_AAC_RATES_HZ = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350)
_MPEG1_KBPS_BY_LAYER = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


class _Encoding(NamedTuple):
    layer: int  # 0 for AAC
    rate_hz: int
    channel_count: int
    samples_per_frame: int


def is_stream_start(data: ByteRange, offset: int) -> bool:
    """Returns whether an Xing header or consecutive MP2, MP3 or ADTS frames start at `offset`."""
    size, encoding = _parse_header(first_frame := data.read_at(offset, 64))
    if size and _read_declared_count(first_frame):
        return True
    for _ in range(_MIN_CHAIN_LENGTH - 1):
        if not size:
            return False
        header = data.read_at(offset := offset + size, _HEADER_BYTES)
        if len(header) < 6 or header.startswith((b"TAG", b"APETAGEX")):
            return True
        size, next_encoding = _parse_header(header)
        if next_encoding[:2] != encoding[:2]:
            return False
    return True


def find_stream_start(data: ByteRange, start: int, end: int) -> int:
    """Returns the first offset from `start` for which `is_stream_start` is true, or else `end`."""
    for block_start in range(start, end, 2**16):
        for match in re.finditer(_SYNC_PATTERN, data.read_at(block_start, min(2**16, end - block_start) + 1)):
            offset = block_start + match.start()
            size, _ = _parse_header(data.read_at(offset, _HEADER_BYTES))
            if offset + size < data.size - _HEADER_BYTES and is_stream_start(data, offset):  # not one random header
                return offset
    return end


def parse_frames(data: ByteRange, start: int) -> Part:
    """Returns the MP2, MP3 or ADTS stream at `start`. It ends at a tag, an Xing header or a change of encoding."""
    first_size, encoding = _parse_header(first_frame := data.read_at(start, 64))
    frame_s = encoding.samples_per_frame / encoding.rate_hz
    declared_count = _read_declared_count(first_frame)
    check_duration(declared_count * frame_s)
    offset, count = start + first_size, 0  # excludes the first frame
    while True:
        size, next_encoding = _parse_header(header := data.read_at(offset, _HEADER_BYTES))
        if not encoding.layer and header.startswith(b"ID3") and (tag_end := tags.skip_tag(data, offset)) > offset:
            # HTTP Live Streaming puts tags between the frames of one AAC stream, and FFmpeg skips them.
            size, next_encoding = _parse_header(data.read_at(tag_end, _HEADER_BYTES))
            size = size + tag_end - offset if next_encoding == encoding else 0
        if next_encoding != encoding or b"Xing" in header or b"Info" in header or offset + size > data.size:
            break
        offset, count = offset + size, count + 1
        if not count % 2**16:
            check_duration(count * frame_s)
    # Some encoders count the first frame too.
    if not declared_count or not declared_count - 1 <= count <= declared_count + 1:
        _check_stream_end(data, offset, header)
    if count < declared_count - 1 or (count < declared_count and header.startswith(b"\xff")):
        raise AudioError(TRUNCATED_MESSAGE)
    if declared_count and count > declared_count + 1:  # the header is stale, and would make a decoder stop early
        return Part(start + first_size, offset, needs_ffmpeg=True)
    has_xing_header = b"Xing" in first_frame or b"Info" in first_frame
    needs_ffmpeg = not encoding.layer or (has_xing_header and count != declared_count)
    frame_count = 0 if has_xing_header else (count + 1) * encoding.samples_per_frame
    return Part(start, offset, frame_count=frame_count, needs_ffmpeg=needs_ffmpeg, opens_in_place=True)


def _check_stream_end(data: ByteRange, offset: int, header: bytes) -> None:
    """Raises an `AudioError` if the frames, which stop at `offset` with the bytes `header`, are incomplete."""
    size, _ = _parse_header(header)
    is_partial_header = len(header) < 6 and header.startswith(b"\xff")
    if offset + size > data.size or is_partial_header:
        raise AudioError(TRUNCATED_MESSAGE)
    if re.match(tags.TAG_SIGNATURE, header, re.DOTALL) or is_stream_start(data, offset):
        return
    # Unknown bytes are harmless before a new file, but otherwise they have replaced frames.
    next_file = data.find_pattern(tags.ID3_SIGNATURE + b"|APETAGEX", offset)
    next_frame = find_stream_start(data, offset, next_file)
    if next_frame < next_file:
        is_corrupt = not _read_declared_count(data.read_at(next_frame, 64))
    else:
        is_corrupt = tags.find_trailing_tags(data, offset, data.size) - tags.skip_tag(data, offset) > _MAX_STRAY_BYTES
    if is_corrupt:
        raise AudioError(f"the file is corrupt: expected a frame at byte {offset:,}.")


def _read_declared_count(frame: bytes) -> int:
    """Returns the number of following frames that an Xing or VBRI header in `frame` declares, or else 0."""
    match = re.search(rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(.{4})", frame, re.DOTALL)
    return int.from_bytes(match[1]) if match else 0


def _parse_header(header: bytes) -> tuple[int, _Encoding]:
    """Returns the size in bytes and the encoding of the frame that starts with `header`. An invalid one has size 0."""
    size, encoding = _parse_fixed_fields(header[:4])
    if encoding.rate_hz and not encoding.layer:
        size = int.from_bytes(header[3:6]) >> 5 & 0x1FFF
        if size < 7 or len(header) < 6:
            return _parse_fixed_fields(b"")
    return size, encoding


@functools.lru_cache(4096)
def _parse_fixed_fields(header: bytes) -> tuple[int, _Encoding]:
    if len(header) == 4 and re.match(_SYNC_PATTERN, header):
        version, layer = header[1] >> 3 & 3, -(header[1] >> 1) & 3
        if not layer and (rate_index := header[2] >> 2 & 15) < len(_AAC_RATES_HZ):
            return 0, _Encoding(0, _AAC_RATES_HZ[rate_index], int.from_bytes(header[2:]) >> 6 & 7, 1024)
        if layer and 0 < (kbps_index := header[2] >> 4) < 15 and (rate_index := header[2] >> 2 & 3) < 3:
            rate_hz = _MPEG_RATES_HZ[rate_index] // {3: 1, 2: 2, 0: 4}[version]
            kbps = (_MPEG1_KBPS_BY_LAYER[layer] if version == 3 else _MPEG2_KBPS)[kbps_index - 1]
            sample_count = 576 if layer == 3 and version != 3 else 1152
            size = sample_count * kbps * 125 // rate_hz + (header[2] >> 1 & 1)
            return size, _Encoding(layer, rate_hz, 1 if header[3] >> 6 == 3 else 2, sample_count)
    return 0, _Encoding(0, 0, 0, 0)
