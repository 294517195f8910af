"""Formats with one range of samples, whose size a header declares: WAV, RF64, Wave64, AIFF, CAF, AU and SPHERE."""

import functools
import re
from typing import Literal, NamedTuple

from noisy_sed.audio.byte_range import ByteRange, Parser, Part
from noisy_sed.audio.containers import framed, tags
from noisy_sed.audio.stream import TRUNCATED_MESSAGE, AudioError

# Written by recorders and to pipes, which cannot seek to the header.
_PLACEHOLDER_SIZES = (
    range(0x7EFFFF00, 0x7F000100),
    range(0x7FFF0000, 0x80000100),
    range(0xFFFF0000, 2**32),
    range(2**62, 2**64),
)
_CHUNK_NAME = rb"[A-Za-z_][\w ]{3}"
_METADATA_NAMES = rb"LIST|list|id3 |ID3 |iXML|bext|guan|cue |smpl|_PMX|JUNK|wamd|axml|ANNO|NAME|COMT|MARK|APPL|info"
_MAX_STRAY_BYTES = 64
_MAX_SEARCHED_BYTES = 2**30  # so that a file over the duration limit is reported quickly
_MAX_CHUNK_COUNT = 100_000
_MPEG_FORMAT_TAGS = (b"\x50\0", b"\x55\0")


class _Layout(NamedTuple):
    """The syntax of a format's chunks."""

    first_chunk_offset: int = 12
    byte_order: Literal["little", "big"] = "little"
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counted_header_bytes: int = 0  # included in a chunk's size
    data_name: bytes = b"data"
    data_prefix_bytes: int = 0  # in the data chunk, before the samples

    def read_chunk(self, data: ByteRange, offset: int) -> tuple[bytes, int, int]:
        """Returns the name of the chunk at `offset`, and the offset and size of its content."""
        header = data.read_at(offset, header_bytes := self.name_bytes + self.size_bytes)
        size = int.from_bytes(header[self.name_bytes :], self.byte_order) - self.counted_header_bytes
        return header[:4], offset + header_bytes, max(size, 0)


_WAV = _Layout()
_WAVE64 = _Layout(40, name_bytes=16, size_bytes=8, alignment=8, counted_header_bytes=24)
_AIFF = _Layout(byte_order="big", data_name=b"SSND", data_prefix_bytes=8)
_CAF = _Layout(8, "big", size_bytes=8, alignment=1, data_prefix_bytes=4)


def parse_chunks(layout: _Layout, data: ByteRange, start: int) -> Part:
    """Returns the stream at `start`, whose chunks have `layout`, with a patch if its data size is wrong."""
    chunks, offset = dict[bytes, int](), start + layout.first_chunk_offset
    for _ in range(_MAX_CHUNK_COUNT):
        name, content_start, size = layout.read_chunk(data, offset)
        if content_start > data.size:
            raise AudioError("the file is truncated or corrupt: it has no data chunk.")
        if name == layout.data_name:
            break
        chunks[name], offset = content_start, content_start + size
        if not (size % 2 and re.match(_CHUNK_NAME, data.read_at(offset, 4))) or layout is _WAVE64:  # some do not pad
            offset += -size % layout.alignment
    else:
        raise AudioError(f"the file is corrupt: its first {_MAX_CHUNK_COUNT:,} chunks include no data chunk.")
    size_offset, size_bytes = content_start - layout.size_bytes, layout.size_bytes
    if b"ds64" in chunks:
        size_offset, size_bytes = chunks[b"ds64"] + 8, 8
        size = int.from_bytes(data.read_at(size_offset, 8), "little")
    declared_size, file_bytes = size, data.size - start
    # Some encoders include the header in the data size.
    has_right_total = int.from_bytes(data.read_at(start + 4, 4), layout.byte_order) == file_bytes - 8
    if 0 < content_start + size - data.size <= _MAX_STRAY_BYTES and (
        has_right_total or (layout is _WAV and size in (file_bytes, file_bytes - 8))
    ):
        size = data.size - content_start
    prefix_bytes = layout.data_prefix_bytes
    data_end = _find_data_end(data, start, content_start + prefix_bytes, max(size - prefix_bytes, 0), layout)
    if data.read_at(chunks.get(b"fmt ", -1), 2) in _MPEG_FORMAT_TAGS:
        first_frame = framed.find_stream_start(data, content_start, data_end)
        if first_frame < data_end:
            return framed.parse_frames(ByteRange(data, Part(0, data_end)), first_frame)._replace(opens_in_place=False)
    # libsndfile reads Wave64 to the end of the file. Other formats can have a necessary chunk after the data.
    end = data_end if layout is _WAVE64 else _skip_metadata(data, data_end, layout)
    size, max_size = data_end - content_start, 256**size_bytes - 1
    patch = size_offset, min(size + layout.counted_header_bytes, max_size).to_bytes(size_bytes, layout.byte_order)
    patches = () if size == declared_size else (patch,)
    needs_ffmpeg = size > max_size or data.read_at(chunks.get(b"desc", -9) + 8, 4) == b"alac"
    return Part(start, end, patches, 0, needs_ffmpeg, opens_in_place=(start, end, patches) == (0, data.size, ()))


def parse_au(data: ByteRange, start: int) -> Part:
    """Returns the Sun AU stream at `start`."""
    header = data.read_at(start, 12)
    byte_order: Literal["little", "big"] = "big" if header.startswith(b".snd") else "little"
    header_bytes, size = int.from_bytes(header[4:8], byte_order), int.from_bytes(header[8:], byte_order)
    end = _find_data_end(data, start, start + header_bytes, size, None)
    patches = () if end == start + header_bytes + size else ((start + 8, b"\xff" * 4),)
    return Part(start, end, patches, opens_in_place=(start, end, patches) == (0, data.size, ()))


def parse_sphere(data: ByteRange, start: int) -> Part:
    """Returns the NIST SPHERE stream at `start`."""
    header = data.read_at(start, header_bytes := int(data.read_at(start + 8, 7)))
    if b"embedded-" in header:  # compressed, so the decoder has to check the sample count
        return Part(start, data.find_pattern(_SPHERE_SIGNATURE, start + 1), needs_ffmpeg=True)
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -(?:i|s\d) (\d{1,18})\b", header)}
    size = fields.get(b"sample_count", 0) * fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    end = _find_data_end(data, start, start + max(header_bytes, 16), size, None)
    return Part(start, end, opens_in_place=(start, end) == (0, data.size))


def _find_data_end(data: ByteRange, header_start: int, start: int, declared_size: int, layout: _Layout | None) -> int:
    """Returns the end of the samples at `start`. It is later than declared if what follows can only be samples."""
    end = start + declared_size
    if end > data.size:
        if start > data.size or not any(declared_size in sizes for sizes in _PLACEHOLDER_SIZES):
            raise AudioError(TRUNCATED_MESSAGE)
        end = start
    elif declared_size and not _has_samples(data, end, layout):
        return end
    next_file = data.size
    if data.size - end < _MAX_SEARCHED_BYTES:
        own_signature = re.escape(data.read_at(header_start, 4))  # a literal is found much faster than alternatives
        next_file = data.find_pattern(b"%s(?<=(?=%s).{4})" % (own_signature, _ANY_SIGNATURE), end)
    # Metadata can have been appended without correcting the size.
    next_file = tags.find_trailing_tags(data, end, next_file)
    offset = max(end, next_file - tags.MAX_METADATA_BYTES)
    while (offset := data.find_pattern(_METADATA_NAMES, offset, next_file)) < next_file:
        if _skip_metadata(data, offset, layout) >= next_file:
            break
        offset += 1
    return offset


def _has_samples(data: ByteRange, offset: int, layout: _Layout | None) -> bool:
    """Returns whether the bytes at `offset` are something other than metadata, padding, text or another file."""
    if data.size - offset <= _MAX_STRAY_BYTES:
        return False
    if data.size - offset >= 2**32 and not _is_file_start(data, offset):  # a 32-bit size has overflowed
        return True
    content = data.read_at(offset, 1024)
    if re.fullmatch(rb"[\s!-~]*", content) and re.search(rb"[a-z]{3}[ =:>]", content):
        return False
    if content.startswith(b"\0"):
        offset = tags.skip_tag(data, offset)
    elif offset % 2 and re.match(_METADATA_NAMES, content[1:]):  # after a padding byte that is not zero
        return False
    if (name := data.read_at(offset, 4)).startswith(b"TAG"):  # three bytes can occur by chance
        return _has_samples(data, tags.skip_tag(data, offset), layout)
    return not (
        re.match(_METADATA_NAMES, name)
        or offset < _skip_chunk(data, offset, layout) <= data.size + 1
        or _is_file_start(data, offset)
        or tags.is_trailer(data, offset)
    )


def _is_file_start(data: ByteRange, offset: int) -> bool:
    return bool(re.match(_ANY_SIGNATURE + b"|" + _FOREIGN_SIGNATURE, data.read_at(offset, 64), re.DOTALL))


def _skip_chunk(data: ByteRange, offset: int, layout: _Layout | None) -> int:
    """Returns the end of the chunk, tag or padding at `offset`, or else `offset`."""
    if (end := tags.skip_tag(data, offset)) > offset or not layout:
        return end
    name, content_start, size = layout.read_chunk(data, offset)
    return content_start + size if re.fullmatch(_CHUNK_NAME, name) else offset


def _skip_metadata(data: ByteRange, offset: int, layout: _Layout | None) -> int:
    """Returns the end of the consecutive chunks, tags and padding at `offset`."""
    while offset < data.size and not _is_file_start(data, offset):
        if not offset < (end := _skip_chunk(data, offset, layout)) <= data.size + 1:
            break
        offset = end
    return min(offset, data.size)


_SPHERE_SIGNATURE = rb"NIST_1A\n {3}\d{4}\n"
_FOREIGN_SIGNATURE = rb"OggS\0|fLaC|#!AMR|.{4}ftyp|\x1a\x45\xdf\xa3|\xff[\xe2-\xfb].{11,36}(?:Xing|Info)"
PARSERS: dict[bytes, Parser] = {
    rb"(?:RIFF|RF64|BW64).{4}WAVE": functools.partial(parse_chunks, _WAV),
    rb"RIFX.{4}WAVE": functools.partial(parse_chunks, _Layout(byte_order="big")),
    rb"riff\x2e\x91\xcf\x11": functools.partial(parse_chunks, _WAVE64),
    rb"FORM.{4}AIF[FC]": functools.partial(parse_chunks, _AIFF),
    rb"caff\0\x01\0\0": functools.partial(parse_chunks, _CAF),
    rb"\.snd\0\0.{6}\0\0\0[\x01-\x1b]|dns\...\0\0.{4}[\x01-\x1b]\0\0\0": parse_au,
    _SPHERE_SIGNATURE: parse_sphere,
}
_ANY_SIGNATURE = b"|".join(PARSERS)
