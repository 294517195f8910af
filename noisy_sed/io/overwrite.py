"""The overwrite policy of all commands: never an input or an unrelated file, and an edited output after a backup."""

import codecs
import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from noisy_sed import process
from noisy_sed.errors import InputError
from noisy_sed.io import files, tables

logger = logging.getLogger(__name__)

_SIGNATURE_BYTES = 100_000


def check_output_is_not_input(output_path: Path, input_paths: Iterable[str | os.PathLike[str]]) -> None:
    """Raises an `InputError` if `output_path` is one of `input_paths`, directly or through a link."""
    if output_path.exists() and any(Path(path).exists() and output_path.samefile(path) for path in input_paths):
        raise InputError(f"{output_path} is one of the inputs, and would be overwritten. Use another output path.")


def check_output_is_replaceable(output_path: Path, signature: re.Pattern[bytes]) -> None:
    """Raises an `InputError` unless `output_path` is absent, empty, or an earlier output of the same command.

    Args:
      output_path: The local file that is about to be written.
      signature: Matches at the start of the first 100,000 bytes of every output of the command.
    """
    if not output_path.exists():
        return
    if not output_path.is_file():
        file_type = "a directory" if output_path.is_dir() else "not a regular file"
        raise InputError(f"{output_path} is {file_type}. Expected the path of an output file.")
    with output_path.open("rb") as file:
        prefix = file.read(_SIGNATURE_BYTES).removeprefix(codecs.BOM_UTF8)
    if prefix and not signature.match(prefix):
        raise InputError(
            f"{output_path} is not an earlier output of this command, and would be overwritten. "
            "Use another output path."
        )


def write_rows(output_path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes `header` and `rows` to the CSV file `output_path`, after a backup if it was modified externally.

    The user's cache records the hash of every output. An existing file with another hash counts as modified.
    """
    content = tables.encode_rows(header, rows)
    existing_content = output_path.read_bytes() if output_path.exists() else b""
    if existing_content not in (b"", content) and not _get_marker_path(existing_content).exists():
        backup_path = output_path.with_stem(f"{output_path.stem}_edited_{hash_content(existing_content)[:8]}")
        files.write_bytes(backup_path, existing_content)
        logger.warning(f"{output_path} may have been edited, so it is backed up as {backup_path}.")
    with contextlib.suppress(OSError):  # without a writable cache, every earlier output is backed up
        files.write_bytes(_get_marker_path(content), b"")
    files.write_bytes(output_path, content)


def hash_content(content: bytes) -> str:
    """Returns the SHA-256 of `content` in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def _get_marker_path(content: bytes) -> Path:
    return process.get_cache_directory() / "written" / hash_content(content)
