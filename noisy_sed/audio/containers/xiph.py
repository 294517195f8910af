"""Ogg and FLAC."""

import re
import struct
import zlib
from collections.abc import Iterator

from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.containers import tags
from noisy_sed.audio.stream import TRUNCATED_MESSAGE, AudioError, check_duration

_OGG_HEADER = struct.Struct("<5xBqIIIB")  # flags, granule position, serial number, page number, CRC, segment count
_FIRST_PAGE_FLAG = 2
_VORBIS_POSITION_STEP = 16  # a quarter of the smallest block. Other steps come from rounded timestamps.
_OPUS_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4  # by configuration
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FLAC_SIGNATURE = rb"fLaC[\0\x80]\0\0\x22"
_FLAC_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))
_FLAC_SEARCH_BYTES = 2**14


def parse_ogg(data: ByteRange, start: int) -> Part:
    """Returns the link of an Ogg chain at `start`, after checking the CRC and the number of each page."""
    offset, has_data, is_packet_open = start, False, False
    next_numbers: dict[int, int | None] = {}
    positions = list[int]()
    while (header := data.read_at(offset, _OGG_HEADER.size + 255)) and b"OggS\0".startswith(header[:5]):
        if len(header) < _OGG_HEADER.size:
            raise AudioError(TRUNCATED_MESSAGE)
        flags, position, serial_number, page_number, crc, segment_count = _OGG_HEADER.unpack_from(header)
        if flags & _FIRST_PAGE_FLAG and has_data:
            break
        segment_sizes = header[_OGG_HEADER.size :][:segment_count]
        page = data.read_at(offset, size := _OGG_HEADER.size + segment_count + sum(segment_sizes))
        if len(page) < size:
            raise AudioError(TRUNCATED_MESSAGE)
        if _compute_ogg_crc(page) != crc or next_numbers.get(serial_number) not in (None, page_number):
            raise AudioError(f"the file is corrupt: the Ogg page at byte {offset:,} has a wrong CRC or number.")
        if position > 0:
            positions.append(position)
        # A recording of a broadcast skips from the header pages, whose position is 0, to a later page.
        next_numbers[serial_number] = page_number + 1 if positions else None
        offset, has_data = offset + size, not flags & _FIRST_PAGE_FLAG
        is_packet_open = segment_sizes.endswith(b"\xff")
    if is_packet_open:  # many complete files lack the end-of-stream flag, so that is no evidence
        raise AudioError(TRUNCATED_MESSAGE)
    if (next_page := data.read_at(data.find_pattern(b"OggS\0", offset) + 5, 1)) and not next_page[0] & _FIRST_PAGE_FLAG:
        raise AudioError(f"the file is corrupt: expected an Ogg page at byte {offset:,}.")
    part = Part(start, offset, needs_ffmpeg=len(next_numbers) > 1)
    if data.read_at(start + _OGG_HEADER.size + 1, 8) == b"OpusHead" and not part.needs_ffmpeg:
        part = part._replace(patches=tuple(_correct_opus_positions(data, start, offset)))
    elif any((position - positions[0]) % _VORBIS_POSITION_STEP for position in positions[:-1]):
        part = part._replace(has_exact_positions=False)
    return part._replace(opens_in_place=(start, offset, part.patches) == (0, data.size, ()))


def _correct_opus_positions(data: ByteRange, offset: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yields a patch for each page whose granule position is not the sum of the packets' durations.

    A copy from WebM has positions that are rounded to milliseconds, and a recorder can skip some during a pause.
    """
    sample_count, packet_count, packet_start, start_position = 0, 0, b"", None
    while offset < end:
        header = data.read_at(offset, _OGG_HEADER.size + 255)
        _, position, *_, segment_count = _OGG_HEADER.unpack_from(header)
        segment_sizes, index = header[_OGG_HEADER.size :][:segment_count], _OGG_HEADER.size + segment_count
        page, previous_count = data.read_at(offset, index + sum(segment_sizes)), sample_count
        for size in segment_sizes:
            packet_start, index = packet_start or page[index : index + min(size, 2)], index + size
            if size < 255:  # the end of a packet. The first two are headers.
                if packet_count >= 2 and packet_start:
                    repeat_count = (1, 2, 2, packet_start[-1] & 63)[packet_start[0] & 3]
                    sample_count += repeat_count * _OPUS_FRAME_SAMPLES[packet_start[0] >> 3]
                packet_count, packet_start = packet_count + 1, b""
        if sample_count > previous_count:
            start_position = max(position - sample_count, 0) if start_position is None else start_position
            is_trimmed = offset + len(page) == end and previous_count < position - start_position < sample_count
            if position != (correct_position := position - start_position if is_trimmed else sample_count):
                page = page[:6] + correct_position.to_bytes(8, "little") + page[14:]
                yield offset, page[:22] + _compute_ogg_crc(page).to_bytes(4, "little")
        offset += len(page)


def parse_flac(data: ByteRange, start: int) -> Part:
    """Returns the FLAC stream at `start`. If its header declares too few frames, the last block gives their number."""
    offset, is_last = start + 4, False
    while not is_last:
        if len(header := data.read_at(offset, 4)) < 4:
            raise AudioError(TRUNCATED_MESSAGE)
        offset, is_last = offset + 4 + int.from_bytes(header[1:]), header[0] >= 0x80
    fields = int.from_bytes(data.read_at(start + 18, 8))
    rate_hz, declared_count = fields >> 44, fields % 2**36
    check_duration(declared_count / max(rate_hz, 1))
    end = data.find_pattern(_FLAC_SIGNATURE, offset)
    frame_count = _count_flac_frames(data, offset, end, int.from_bytes(data.read_at(start + 10, 2)))
    if frame_count < declared_count:
        raise AudioError(TRUNCATED_MESSAGE)
    if not frame_count:
        raise AudioError("the file contains no samples.")
    if frame_count > declared_count:
        patch = start + 18, (fields - declared_count + frame_count % 2**36).to_bytes(8)
        return Part(start, tags.find_trailing_tags(data, offset, end), (patch,))
    return Part(start, end, opens_in_place=not start)


def _count_flac_frames(data: ByteRange, start: int, end: int, block_frames: int) -> int:
    """Returns the frames from the first block, at `start`, to the end of the last block before `end`."""
    first_header = data.read_at(start, 16)
    if not (first_range := _parse_flac_header(first_header, block_frames)):
        return 0
    # Every block has the same blocking strategy, sample rate and bit depth.
    rate_codes = bytes(size_code << 4 | first_header[2] & 15 for size_code in range(1, 16))
    depth_codes = bytes(channel_code << 4 | first_header[3] & 15 for channel_code in range(11))
    pattern = b"%s[%s][%s]" % (first_header[:2], re.escape(rate_codes), re.escape(depth_codes))
    last_ranges: list[range] = []
    for search_end in range(end, start, -_FLAC_SEARCH_BYTES):
        search_start = max(search_end - _FLAC_SEARCH_BYTES, start)
        content = data.read_at(search_start, min(search_end + 16, end) - search_start)
        for match in reversed(list(re.finditer(pattern, content))):
            if frames := _parse_flac_header(content[match.start() :][:16], block_frames):
                # Other bytes can resemble a header, but not one that continues the preceding block.
                for later_frames in last_ranges[-8:]:
                    if later_frames.start == frames.stop:
                        return later_frames.stop - first_range.start
                last_ranges.append(frames)
    return len(first_range)


def _parse_flac_header(header: bytes, block_frames: int) -> range | None:
    """Returns the frames of the block that starts with `header`, or None if that is invalid."""
    if len(header) < 6 or header[:2] not in (b"\xff\xf8", b"\xff\xf9"):
        return None
    length = max(8 - (header[4] ^ 0xFF).bit_length(), 1)  # the number is encoded like UTF-8
    number = header[4] & (0x7F >> length if length > 1 else 0x7F)
    for byte in header[5 : 4 + length]:
        number = number << 6 | byte & 0x3F
    size_bytes, rate_bytes = {6: 1, 7: 2}.get(header[2] >> 4, 0), {12: 1, 13: 2, 14: 2}.get(header[2] & 15, 0)
    size = _FLAC_BLOCK_SIZES[header[2] >> 4] or int.from_bytes(header[4 + length :][:size_bytes]) + 1
    crc = 0
    for byte in header[: 5 + length + size_bytes + rate_bytes]:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    first_frame = number if header[1] & 1 else number * block_frames
    return None if crc else range(first_frame, first_frame + size)


def _compute_ogg_crc(page: bytes) -> int:
    """Ogg uses zlib's polynomial with the opposite bit order, and no inversion."""
    crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_REVERSED_BITS))


PARSERS = {rb"OggS\0": parse_ogg, _FLAC_SIGNATURE: parse_flac}
