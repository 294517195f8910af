"""Formats that are a sequence of records with sizes: AC-3, AMR, AVI, FLV, MPEG-PS, MPEG-TS and WavPack."""

import functools
import re
from collections.abc import Callable

from noisy_sed.audio.byte_range import ByteRange, Part
from noisy_sed.audio.containers import tags
from noisy_sed.audio.stream import TRUNCATED_MESSAGE, AudioError

_HEADER_BYTES = 32
_AC3_RATES_HZ = (48000, 44100, 32000)
_AC3_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640)
_AMR_FRAME_BYTES = (13, 14, 16, 18, 20, 21, 27, 32, 6, 1, 1, 1, 1, 1, 1, 1)
_AMR_WB_FRAME_BYTES = (18, 24, 33, 37, 41, 47, 51, 59, 61, 6, 1, 1, 1, 1, 1, 1)
_WAVPACK_INITIAL_FLAGS = re.escape(bytes(flags for flags in range(256) if flags & 8))


def parse_records(
    signature: bytes, measure_record: Callable[[bytes], int], has_file_header: bool, data: ByteRange, start: int
) -> Part:
    """Returns the stream at `start`, after checking that its records are consecutive and complete.

    Args:
      signature: A regular expression that matches at the start of a stream.
      measure_record: Returns the size in bytes of the record that starts with the given bytes, or 0 if it is invalid.
      has_file_header: Whether `signature` matches only at the start, and so indicates a concatenation.
      data: The file.
      start: The offset of the stream.
    """
    offset, pattern = start, re.compile(signature, re.DOTALL)
    while header := data.read_at(offset, _HEADER_BYTES):
        is_next_file = has_file_header and offset > start and pattern.match(header)
        if is_next_file or not (size := measure_record(header.ljust(_HEADER_BYTES, b"\xff"))):
            break
        offset += size
    if offset > data.size:
        raise AudioError(TRUNCATED_MESSAGE)
    if not (re.match(tags.TAG_SIGNATURE, header, re.DOTALL) or pattern.match(header) or tags.is_trailer(data, offset)):
        raise AudioError(f"the file is truncated or corrupt: expected a packet at byte {offset:,}.")
    return Part(start, offset, needs_ffmpeg=True)


def _measure_ac3_frame(header: bytes) -> int:
    if not header.startswith(b"\x0b\x77"):
        return 0
    if header[5] >> 3 > 10:  # E-AC-3
        return 2 * (int.from_bytes(header[2:4]) % 2048 + 1)
    rate_index, size_index = divmod(header[4], 64)
    if rate_index >= len(_AC3_RATES_HZ) or size_index >= 2 * len(_AC3_KBPS):
        return 0
    return 2 * (_AC3_KBPS[size_index // 2] * 96000 // _AC3_RATES_HZ[rate_index] + (rate_index & size_index & 1))


def _measure_amr_frame(frame_sizes: tuple[int, ...], header: bytes) -> int:
    if header.startswith(b"#!AMR"):
        return header.find(b"\n") + 1
    is_frame = header[0] & 0x83 == 0 and any(header[:13]) and not header.startswith((b"TAG", b"LYRICS"))
    return frame_sizes[header[0] >> 3] if is_frame else 0


def _measure_avi_chunk(header: bytes) -> int:
    if header.startswith((b"RIFF", b"LIST")):  # its children follow
        return 12
    size = int.from_bytes(header[4:8], "little")
    return 8 + size + size % 2 if re.match(rb"(?!TAG|ID3|APET)[\w ]{4}", header) else 0


def _measure_flv_tag(header: bytes) -> int:
    if header.startswith(b"FLV"):
        return 13
    return 15 + int.from_bytes(header[1:4]) if header[0] in (8, 9, 18) and not any(header[8:11]) else 0


def _measure_program_packet(header: bytes) -> int:
    if not header.startswith(b"\0\0\x01"):  # a video CD pads sectors with 20 zeros
        return 20 if header.startswith(bytes(22) + b"\x01") else 0
    if header[3] == 0xBA:  # the pack header of MPEG-2 or MPEG-1
        return 14 + header[13] % 8 if header[4] & 0x40 else 12
    return 4 if header[3] == 0xB9 else 6 + int.from_bytes(header[4:6])


def _measure_wavpack_block(header: bytes) -> int:
    return 8 + int.from_bytes(header[4:8], "little") if header.startswith(b"wvpk") else 0


_FORMATS: tuple[tuple[bytes, Callable[[bytes], int], bool], ...] = (
    (rb"#!AMR\n", functools.partial(_measure_amr_frame, _AMR_FRAME_BYTES), True),
    (rb"#!AMR-WB\n", functools.partial(_measure_amr_frame, _AMR_WB_FRAME_BYTES), True),
    (rb"RIFF.{4}AVI ", _measure_avi_chunk, True),
    (rb"FLV\x01.\0\0\0\x09", _measure_flv_tag, True),
    (rb"wvpk.{5}\x04.{6}\0{4}(?!\0{4}).{5}[%s]" % _WAVPACK_INITIAL_FLAGS, _measure_wavpack_block, True),
    (rb"\x0b\x77", _measure_ac3_frame, False),
    (rb"\0\0\x01\xba", _measure_program_packet, False),
    (rb"(?:G.{187}){3}G", lambda header: 188 * (header[0] == 0x47), False),
    (rb"(?:.{4}G.{187}){4}", lambda header: 192 * (header[4] == 0x47), False),
)
PARSERS = {fields[0]: functools.partial(parse_records, *fields) for fields in _FORMATS}
