"""Locates the audio in a file and validates its structure.

Decoders stop without an error at a wrong size field, at the start of a second stream and at a truncation, and skip
corrupt packets. So each format has a parser, which takes the file and an offset, and returns the `Part` there.
"""

import re

from noisy_sed.audio.byte_range import ByteRange, Parser, Part
from noisy_sed.audio.containers import chunked, framed, multimedia, records, tags, xiph
from noisy_sed.audio.stream import AudioError

_MAX_PART_COUNT = 100_000
_MAX_LEADING_BYTES = 2**16

# By the regular expression of their signature, since browsers and phones use arbitrary suffixes.
_PARSERS: dict[bytes, Parser] = {
    **chunked.PARSERS,
    **xiph.PARSERS,
    **multimedia.PARSERS,
    **records.PARSERS,
}
_SIGNATURE_PATTERN = re.compile(b"|".join(b"(%s)" % signature for signature in _PARSERS), re.DOTALL)


def find_parts(data: ByteRange) -> list[Part]:
    """Returns the audio streams of the file `data`, in order. Raises an `AudioError` if one is truncated or corrupt."""
    parts, offset, has_unknown_prefix = list[Part](), 0, False
    while offset < data.size:
        if match := _SIGNATURE_PATTERN.match(data.read_at(offset, 1024)):
            assert match.lastindex
            parts.append(list(_PARSERS.values())[match.lastindex - 1](data, offset))
            offset = parts[-1].end
        elif (tag_end := tags.skip_tag(data, offset)) > offset:
            offset = tag_end
        elif framed.is_stream_start(data, offset):
            parts.append(framed.parse_frames(data, offset))
            offset = parts[-1].end
        else:
            has_unknown_prefix |= not parts
            offset = _skip_unknown_bytes(data, offset, data.size if parts else offset + _MAX_LEADING_BYTES)
        if len(parts) > _MAX_PART_COUNT:
            raise AudioError(f"it joins over {_MAX_PART_COUNT:,} streams. Re-encode it.")
    if len(parts) > 1 or (parts and has_unknown_prefix):
        return [part._replace(opens_in_place=False) for part in parts]
    return parts or [Part(0, tags.find_trailing_tags(data, 1, data.size))]  # a format that only a decoder recognises


def _skip_unknown_bytes(data: ByteRange, start: int, end: int) -> int:
    """Returns the offset of the next stream or tag before `end`, or else the size of `data`."""
    signatures = b"|".join([*chunked.PARSERS, *xiph.PARSERS, tags.ID3_SIGNATURE])
    end = min(end, data.size)
    # An unknown container can hold another one, so only raw frames are searched for at the start of a file.
    signature_offset = data.find_pattern(signatures, start + 1) if start else end
    offset = framed.find_stream_start(data, start + 1, min(end, signature_offset))
    return offset if offset < end else data.size
