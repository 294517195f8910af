"""MP4, Matroska, ASF, and formats whose length FFmpeg checks or of which only the start can be recognised."""

import functools
import re

from noisy_sed.audio.byte_range import ByteRange, Parser, Part
from noisy_sed.audio.containers import tags
from noisy_sed.audio.stream import TRUNCATED_MESSAGE, AudioError

_EBML_ID, _SEGMENT_ID, _CLUSTER_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# The identifiers of the top level, of the children of a segment, and of the children of a cluster.
_ELEMENT_ID_PATTERN = re.compile(rb"[\x10-\x1f]...|\x58\x54|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]", re.DOTALL)
_ASF_SIGNATURE = rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
_VOC_SIGNATURE = rb"Creative Voice File"
_FREE_FORMAT_MP3_SIGNATURE = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\0-\x0b].{10,35}(?:Xing|Info)"
_OTHER_SIGNATURES = (
    rb"TTA1[\x01\x02]\0[\x01-\x10]\0",
    rb"MAC .\x0f..\x34\0\0\0",  # Monkey's Audio
    rb"tBaK\x01.\0\0",  # TAK
    rb"MPCKSH",  # Musepack
    rb"DSD \x1c\0\0\0",
    rb"\.RMF\0\0\0",  # RealMedia
)


def parse_mp4(data: ByteRange, start: int) -> Part:
    """Returns the MP4, MOV or 3GP file at `start`, after checking its top-level boxes."""
    offset, name = start, b""
    while re.match(rb".{4}[\w ]{4}", header := data.read_at(offset, 16), re.DOTALL):
        if header[4:8] == b"ftyp" and offset > start:
            break
        name, size = header[4:8], int.from_bytes(header[:4]) or data.size - offset
        size = max(int.from_bytes(header[8:]) if size == 1 else size, 8)
        if offset + size > data.size:
            if name in (b"mdat", b"moof", b"moov"):
                raise AudioError(TRUNCATED_MESSAGE)
            break
        offset += size
    if name == b"moof":  # without its samples
        raise AudioError(TRUNCATED_MESSAGE)
    end = data.find_pattern(rb"\0\0\0.ftyp", max(offset, start + 1))
    if data.find_pattern(rb"moof\0\0\0\x10mfhd", offset, end) < end:
        raise AudioError(f"the file is corrupt: expected an MP4 box at byte {offset:,}.")
    return Part(start, end, needs_ffmpeg=True)


def parse_matroska(data: ByteRange, start: int) -> Part:
    """Returns the Matroska or WebM file at `start`, after checking the elements that contain its packets."""
    offset, segment_end, patch = start, start, (start, b"")
    while match := _ELEMENT_ID_PATTERN.match(header := data.read_at(offset, 12)):
        if match[0] == _EBML_ID and offset > start:
            break
        # The leading zeros of a size give its length. A live stream sets all the other bits, for an unknown size.
        length = 9 - int.from_bytes(header[match.end() :][:1]).bit_length()
        size = int.from_bytes(header[match.end() :][:length]) % 2 ** (7 * length)
        is_unknown, offset = size == 2 ** (7 * length) - 1, offset + match.end() + length
        if offset + (0 if is_unknown else size) > data.size:
            raise AudioError(TRUNCATED_MESSAGE)
        if match[0] == _SEGMENT_ID and not is_unknown:
            segment_end, patch = offset + size, (offset - length, (2 ** (7 * length + 1) - 1).to_bytes(length))
        offset += 0 if match[0] in (_SEGMENT_ID, _CLUSTER_ID) else size
    end = data.find_pattern(re.escape(_EBML_ID), offset)
    if offset < segment_end or data.find_pattern(re.escape(_CLUSTER_ID), offset, end) < end:
        raise AudioError(f"the file is corrupt: expected a Matroska element at byte {offset:,}.")
    return Part(start, offset, (patch,) if offset > segment_end else (), needs_ffmpeg=True)


def parse_asf(data: ByteRange, start: int) -> Part:
    """Returns the WMA or WMV file at `start`, after checking the sizes of its header and data objects."""
    offset = start
    for _ in range(2):
        size = int.from_bytes(data.read_at(offset + 16, 8), "little")  # 0 in a broadcast
        if offset + max(size, 24) > data.size:
            raise AudioError(TRUNCATED_MESSAGE)
        offset += size
    return _end_at_signature(_ASF_SIGNATURE, data, start)


def parse_voc(data: ByteRange, start: int) -> Part:
    """Returns the Creative Voice file at `start`, after checking the size of each block."""
    part, offset, block_count = _end_at_signature(_VOC_SIGNATURE, data, start), start + 26, 0
    while offset < part.end - 16 and (header := data.read_at(offset, 4))[0]:  # SoX declares 8 bytes too few
        offset, block_count = offset + 4 + int.from_bytes(header[1:], "little"), block_count + 1
        if offset > part.end or header[0] > 9:
            raise AudioError(TRUNCATED_MESSAGE)
    return part._replace(needs_ffmpeg=block_count > 1)  # libsndfile would read later block headers as samples


def _end_at_signature(signature: bytes, data: ByteRange, start: int, needs_ffmpeg: bool = True) -> Part:
    end = tags.find_trailing_tags(data, start + 1, data.find_pattern(signature, start + 1))
    return Part(start, end, needs_ffmpeg=needs_ffmpeg)


PARSERS: dict[bytes, Parser] = {
    rb".{4}(?:ftyp|moov|mdat|wide)": parse_mp4,
    re.escape(_EBML_ID): parse_matroska,
    _ASF_SIGNATURE: parse_asf,
    _VOC_SIGNATURE: parse_voc,
    _FREE_FORMAT_MP3_SIGNATURE: functools.partial(_end_at_signature, _FREE_FORMAT_MP3_SIGNATURE, needs_ffmpeg=False),
    **{signature: functools.partial(_end_at_signature, signature) for signature in _OTHER_SIGNATURES},
}
