"""Parsers for `.npy`, `.npz` and binary Kaldi archives. None of them unpickles."""

import contextlib
import io
import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io.vector_validation import (
    ParsedVectors,
    check_file_limits,
    check_vector_limits,
    list_row_locations,
    stack_entries,
)

_VECTOR_KEYS = ("vectors", "x", "embeddings", "ivectors")
_ID_KEYS = ("ids", "id", "paths", "path")
_LABEL_KEYS = ("labels", "label", "y")
_KALDI_BINARY_MARKER, _KALDI_HEADER_BYTES = b"\0B", 10
_MAX_ID_BYTES = 4096
_MAX_ENTRY_BYTES = _MAX_ID_BYTES + 8 * limits.MAX_DIMENSIONS  # one id and one float64 vector
_BLOCK_BYTES = 2**18
_MAX_UNCOMPRESSED_BYTES = 10 * limits.MAX_VECTOR_VALUES


@contextlib.contextmanager
def _convert_parser_errors(location: object, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the libraries' parsers raise many undocumented exception types
        reason = str(error) or type(error).__name__
        raise InputError(
            f"{location}: truncated, corrupt, or not {format_name} of plain numbers and strings ({reason})."
        ) from error


def _check_npy_header(location: object, file: IO[bytes], file_size: int) -> None:
    """Validates the header of a `.npy` file of `file_size` bytes, before any memory is allocated."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    expected_bytes, actual_bytes = math.prod(shape) * dtype.itemsize, file_size - file.tell()
    if not dtype.hasobject and expected_bytes > actual_bytes:
        raise InputError(f"{location} is truncated: expected {expected_bytes:,} bytes of data, got {actual_bytes:,}.")
    check_vector_limits(location, math.prod(shape[:1]), math.prod(shape[1:]))


def read_npy_array(path: Path) -> np.ndarray:
    """Returns the array in the `.npy` file `path`, memory-mapped."""
    with path.open("rb") as file, _convert_parser_errors(path, "a .npy file"):
        _check_npy_header(path, file, path.stat().st_size)
        return np.lib.format.open_memmap(path, mode="r")


def read_npy(path: Path) -> ParsedVectors:
    """Parses the `.npy` file `path`, which has one matrix."""
    return _parse_matrix(path, read_npy_array(path))


def read_npz(path: Path) -> ParsedVectors:
    """Parses the `.npz` file `path`, which has one matrix with optional ids and labels, or one vector per id."""
    with path.open("rb") as file, _convert_parser_errors(path, "a .npz file"), zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        limits.check_limit(path, len(members), limits.MAX_VECTORS, "arrays")
        total_bytes = sum(member.file_size for member in members)
        limits.check_limit(path, total_bytes, _MAX_UNCOMPRESSED_BYTES, "uncompressed bytes")
        members_by_name = {member.filename.removesuffix(".npy"): member for member in members}
        if any(name.lower() in _VECTOR_KEYS for name in members_by_name):
            known_keys = _VECTOR_KEYS + _ID_KEYS + _LABEL_KEYS
            members_by_name = {name: member for name, member in members_by_name.items() if name.lower() in known_keys}
        arrays = {name: _read_member(f"{path}, {name}", archive, member) for name, member in members_by_name.items()}
    arrays_by_key = {name.lower(): array for name, array in arrays.items()}
    matrices = [arrays_by_key[key] for key in _VECTOR_KEYS if key in arrays_by_key]
    matrices = matrices or [array for array in arrays.values() if array.ndim == 2]
    if not matrices:
        return _stack_entries(path, list(arrays), list(arrays.values()))
    if len(matrices) > 1:
        raise InputError(
            f"{path}: expected 1 matrix, got {len(matrices)}. Name the arrays 'vectors', 'ids' and 'labels'."
        )
    parsed = _parse_matrix(path, matrices[0])

    def read_strings(keys: Sequence[str]) -> list[str] | None:
        key = next(filter(arrays_by_key.__contains__, keys), None)
        return None if key is None else decode_strings(f"{path}, {key}", arrays_by_key[key], len(parsed.locations))

    return ParsedVectors(parsed.locations, parsed.vectors, read_strings(_ID_KEYS), read_strings(_LABEL_KEYS))


def _read_member(location: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        if member.file_size > _MAX_ENTRY_BYTES:  # there can be thousands of small members, and they fail cheaply
            _check_npy_header(location, file, member.file_size)
            file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def decode_strings(location: str, array: np.ndarray, vector_count: int) -> list[str]:
    """Returns the ids or labels in `array`, strings or integers of shape `[vector_count]`. Errors name `location`."""
    if array.shape != (vector_count,):
        raise InputError(f"{location}: expected shape [{vector_count}], one per vector, got {list(array.shape)}.")
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise InputError(f"{location}, row {np.isnan(array).argmax()}: expected an id or a label, got NaN.")
    with _convert_parser_errors(location, "an array"):
        strings = np.char.decode(array) if array.dtype.kind == "S" else array.astype(str)
        # NumPy does not check that the code points are valid.
        strings.astype(strings.dtype.newbyteorder("<")).tobytes().decode("utf-32-le", "surrogatepass")
        return [string.strip() for string in strings.tolist()]


def is_kaldi_binary(path: Path) -> bool:
    """Returns whether `path` starts with an id and Kaldi's binary marker."""
    with path.open("rb") as file:
        return file.read(_MAX_ID_BYTES).partition(b" ")[2].startswith(_KALDI_BINARY_MARKER)


def read_kaldi(path: Path) -> ParsedVectors:
    """Parses the binary Kaldi archive `path`, which has one vector per id."""
    ids: list[str] = []
    vectors: list[np.ndarray] = []
    # kaldiio reads as many bytes as a header declares, so it gets only one block of the file at a time.
    block, buffer = b"", io.BytesIO()
    with path.open("rb") as file:
        while True:
            if len(block) - buffer.tell() < _MAX_ENTRY_BYTES:
                buffer = io.BytesIO(block := buffer.read() + file.read(_BLOCK_BYTES))
            if not block:
                return _stack_entries(path, ids, vectors)
            location = f"{path}, entry {len(ids) + 1}"
            with _convert_parser_errors(location, "a Kaldi archive"):
                entry = _read_kaldi_entry(buffer)
            if entry is None:
                too_long = f"longer than one vector at the limit of {limits.MAX_DIMENSIONS:,} dimensions"
                raise InputError(f"{location}: {too_long if file.read(1) else 'the file is truncated'}.")
            vector_id, vector = entry
            ids.append(vector_id)
            vectors.append(vector)
            if len(ids) == 1:
                # Valid entries repeat the first one's type and size header, so counting it estimates their number.
                header = block[block.index(_KALDI_BINARY_MARKER) :][:_KALDI_HEADER_BYTES]
                check_file_limits(path, vector.shape[-1], row_marker=header)
            check_vector_limits(location, len(ids), vector.shape[-1])


def _read_kaldi_entry(buffer: io.BytesIO) -> tuple[str, np.ndarray] | None:
    """Returns the next id and vector, or None if `buffer` ends first."""
    # kaldiio.load_ark unpickles entries that request it, so only its numeric reader is called.
    from kaldiio import matio

    try:
        vector_id, start = matio.read_token(buffer) or "", buffer.tell()
        vector, size = matio.read_matrix_or_vector(buffer, return_size=True)
    except ValueError, AssertionError, struct.error:
        if buffer.read(1):
            raise
        return None
    if vector.ndim == 1 and buffer.tell() - start != size:
        return None
    return vector_id, vector[0] if vector.shape[:-1] == (1,) else vector


def _stack_entries(path: Path, ids: list[str], vectors: Sequence[np.ndarray]) -> ParsedVectors:
    locations = [f"{path}, entry {entry_number} ({vector_id})" for entry_number, vector_id in enumerate(ids, 1)]
    parsed = stack_entries(path, ids, vectors, locations)
    return ParsedVectors(locations, _parse_matrix(path, parsed.vectors).vectors, ids)


def _parse_matrix(path: Path, matrix: np.ndarray) -> ParsedVectors:
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{path}: expected numbers of shape [vectors, dimensions], "
            f"got {matrix.dtype} of shape {list(matrix.shape)}."
        )
    check_vector_limits(path, *matrix.shape)
    return ParsedVectors(list_row_locations(path, len(matrix)), np.array(matrix, np.float64))
