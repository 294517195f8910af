"""Tags and padding, which can precede or follow any format."""

import re

from noisy_sed.audio.byte_range import ByteRange

ID3_SIGNATURE = rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}"
TAG_SIGNATURE = ID3_SIGNATURE + rb"|TAG|APETAGEX|LYRICSBEGIN"
_APE_HEADER_BYTES, _ID3V1_BYTES, _ID3V1_EXTENSION_BYTES = 32, 128, 227
MAX_METADATA_BYTES = 2**24
_ZERO_BLOCK = bytes(2**16)


def skip_tag(data: ByteRange, offset: int) -> int:
    """Returns the end of the ID3, APE or Lyrics3 tag or of the zeros at `offset`, or else `offset`."""
    header = data.read_at(offset, _APE_HEADER_BYTES)
    if re.match(ID3_SIGNATURE, header, re.DOTALL):  # the size has 7 bits per byte, and a flag announces a footer
        size = sum(byte << 7 * index for index, byte in enumerate(header[9:5:-1]))
        return offset + size + (20 if header[5] & 0x10 else 10)
    if header.startswith(b"APETAGEX"):  # a header, whose size includes the footer, or a footer
        is_header = int.from_bytes(header[23:24]) & 0x20
        return offset + _APE_HEADER_BYTES + (int.from_bytes(header[12:16], "little") if is_header else 0)
    if header.startswith(b"TAG"):
        return offset + (_ID3V1_EXTENSION_BYTES if header.startswith(b"TAG+") else _ID3V1_BYTES)
    if header.startswith(b"LYRICSBEGIN"):
        return data.find_pattern(b"LYRICS(?:200|END)", offset) + 9
    if not header.startswith(b"\0") or header[4:8] == b"ftyp":
        return offset
    while (block := data.read_at(offset, len(_ZERO_BLOCK))) == _ZERO_BLOCK:
        offset += len(block)
    offset += len(block) - len(block.lstrip(b"\0"))
    return offset - 3 if data.read_at(offset + 1, 4) == b"ftyp" else offset  # an MP4 file starts with three zeros


def find_trailing_tags(data: ByteRange, start: int, end: int) -> int:
    """Returns the offset of the ID3 and APE tags that end the range from `start` to `end`, or else `end`."""
    offset = max(start, end - MAX_METADATA_BYTES)
    while (offset := data.find_pattern(ID3_SIGNATURE, offset, end)) < end:
        if skip_tag(data, offset) in (end, end - _ID3V1_BYTES):
            end = offset
        offset += 1
    if end - start >= _ID3V1_BYTES and data.read_at(end - _ID3V1_BYTES, 3) == b"TAG":
        end -= _ID3V1_BYTES
    if (footer := data.read_at(end - _APE_HEADER_BYTES, _APE_HEADER_BYTES)).startswith(b"APETAGEX"):
        end -= int.from_bytes(footer[12:16], "little") + (_APE_HEADER_BYTES if footer[23:24] >= b"\x80" else 0)
    return max(end, start)


def is_trailer(data: ByteRange, offset: int) -> bool:
    """Returns whether only padding and tags follow `offset`."""
    return skip_tag(data, offset) >= find_trailing_tags(data, offset, data.size)
