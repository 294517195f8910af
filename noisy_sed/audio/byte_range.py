"""A range of a file that behaves as a file."""

import bisect
import io
import os
import re
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

_SEARCH_BYTES, _MAX_MATCH_BYTES = 2**18, 1024


class Part(NamedTuple):
    """The location of one audio stream in a file. A concatenation of files has several."""

    start: int
    end: int
    patches: tuple[tuple[int, bytes], ...] = ()  # sorted offsets of wrong header fields, with the correct bytes
    frame_count: int = 0  # if the headers do not declare it, but the packets determine it
    needs_ffmpeg: bool = False
    has_exact_positions: bool = True  # otherwise, libsndfile would seek to a wrong frame and miscount the frames
    opens_in_place: bool = False  # libsndfile reads exactly this part when it is given the complete file


class ByteRange(io.RawIOBase):
    """Reads `part` of `file`, with its patches applied. Offsets are relative to the start of the part."""

    def __init__(self, file: BinaryIO | ByteRange, part: Part) -> None:
        self._file, self._part, self._position = file, part, 0
        self.size = part.end - part.start

    def read_at(self, offset: int, byte_count: int) -> bytes:
        """Returns `byte_count` bytes from `offset`, or fewer at the end."""
        if not 0 <= offset < self.size:
            return b""
        self._file.seek(file_offset := self._part.start + offset)
        content = self._file.read(min(byte_count, self.size - offset))
        if patches := self._part.patches:
            first, last = (bisect.bisect(patches, (file_offset + index,)) for index in (0, len(content)))
            for patch_offset, patch in patches[max(first - 1, 0) : last]:
                index = patch_offset - file_offset
                if patch := patch[max(-index, 0) : len(content) - index]:
                    content = content[: max(index, 0)] + patch + content[max(index, 0) + len(patch) :]
        return content

    def find_pattern(self, pattern: bytes, start: int, end: int | None = None) -> int:
        """Returns the first offset from `start` at which the regular expression `pattern` matches, or else `end`."""
        end = self.size if end is None else min(end, self.size)
        for offset in range(start, end, _SEARCH_BYTES):
            content = self.read_at(offset, min(_SEARCH_BYTES, end - offset) + _MAX_MATCH_BYTES)
            if (match := re.search(pattern, content, re.DOTALL)) and match.start() < _SEARCH_BYTES:
                return min(offset + match.start(), end)
        return end

    def read(self, size: int = -1) -> bytes:
        """Returns the next `size` bytes, or all if it is negative."""
        content = self.read_at(self._position, size if size >= 0 else self.size)
        self._position += len(content)
        return content

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        """Fills `buffer` with the next bytes, and returns their number."""
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


type Parser = Callable[[ByteRange, int], Part]  # returns the part at an offset
