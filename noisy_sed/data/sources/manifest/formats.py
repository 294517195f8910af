"""Reads a manifest's table: from delimited text, a workbook, JSON Lines, or a Hugging Face or Kaldi directory."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from noisy_sed.data.sources.manifest import columns, kaldi
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import map_split_names
from noisy_sed.errors import InputError
from noisy_sed.io import files, tables, workbooks

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", ".scp", *_JSON_SUFFIXES, *workbooks.SUFFIXES)
HUGGING_FACE_FILES = ("metadata.csv", "metadata.jsonl")
_MAX_TITLE_ROWS = 200


def read_table(path: Path, requested_columns: Mapping[str, str]) -> Table:
    """Returns the table of the file `path`, or of a directory that `find_metadata_files` accepts.

    `requested_columns` are names by role, which help to find the header.
    """
    if path.is_dir():
        paths = find_metadata_files(path, requested_columns)
        parts = {file.parent.name: read_table(file, requested_columns) for file in paths}
        return parts.popitem()[1] if len(parts) == 1 else _join_splits(path, paths[0].parent.parent, parts)
    if path.name == kaldi.RECORDINGS_FILE:
        return kaldi.read_data_directory(path.parent)
    if path.suffix.lower() in _JSON_SUFFIXES:
        return Table.from_records(path, path.parent, dict(_read_json_records(path)))
    sheets = {name: _parse_rows(path, rows, requested_columns) for name, rows in tables.read_sheets(path).items()}
    # Other sheets may hold notes or a legend.
    scores = {name: _score_sheet(table, requested_columns) for name, table in sheets.items()}
    parts = {name: table for name, table in sheets.items() if scores[name] == max(scores.values())}
    if len(parts) > 1 and max(scores.values()):
        return _join_splits(path, path.parent, parts)
    return next(iter(parts.values()), Table(path, path.parent, [], [], []))


def find_metadata_files(directory: Path, requested_columns: Mapping[str, str]) -> list[Path]:
    """Returns the Kaldi or Hugging Face metadata file in `directory`, or else that of each subdirectory.

    A Hugging Face file counts only if it has a label column, since the classes can be subdirectories instead.
    """

    def find_file(parent: Path) -> Path | None:
        paths = (parent / name for name in (kaldi.RECORDINGS_FILE, *HUGGING_FACE_FILES))
        return next((path for path in paths if os.path.isfile(path) and is_manifest(path)), None)  # noqa: PTH113

    def is_manifest(path: Path) -> bool:
        if path.name == kaldi.RECORDINGS_FILE:
            return True
        header = read_header(path)
        return "file_name" in header and columns.score_header(header, requested_columns)[1] > 0

    if path := find_file(directory):
        return [path]
    subdirectories = [directory / name for name in files.list_directory(directory)]
    paths = [path for parent in subdirectories if (path := find_file(parent))]
    if not map_split_names(path.parent.name for path in paths):
        is_repository = [parent.name for parent in subdirectories if parent.is_dir()] == ["data"]
        return find_metadata_files(directory / "data", requested_columns) if is_repository else []
    if others := map_split_names(parent.name for parent in set(subdirectories) - {path.parent for path in paths}):
        raise InputError(
            f"{directory} has {paths[0].relative_to(directory)}, but no such file with labels in {min(others)}. "
            f"To use only that file, set config.data.source={paths[0]}."
        )
    return paths


def read_header(path: Path) -> list[str]:
    """Returns the cells of the first row of `path`, or the keys of its first record. [] if it is unreadable."""
    try:
        records = _read_json_records(path) if path.suffix.lower() in _JSON_SUFFIXES else tables.read_rows(path)
        return next((list(cells) for _, cells in records), [])
    except InputError:
        return []


def _parse_rows(path: Path, rows: Iterator[tables.Row], requested_columns: Mapping[str, str]) -> Table:
    rows = tables.drop_empty_columns(rows)
    sample = list(itertools.islice(rows, _MAX_TITLE_ROWS))
    if not sample:
        return Table(path, path.parent, [], [], [])
    header = _pop_header(sample, requested_columns)
    # Files that were concatenated repeat their header.
    padded_rows = [row for row in tables.pad_rows(path, header, itertools.chain(sample, rows)) if row[1] != header]
    return Table(path, path.parent, header, [row[1] for row in padded_rows], [str(row[0]) for row in padded_rows])


def _pop_header(rows: list[tables.Row], requested_columns: Mapping[str, str]) -> list[str]:
    """Removes the header and any titles from `rows`, and returns it. Without one, the columns are numbered from 1."""
    numbers = [str(number) for number in range(1, max(len(cells) for _, cells in rows) + 1)]
    is_data = [any(map(columns.is_audio_name, cells)) for _, cells in rows]
    scores = [(0, 0) if is_data[i] else columns.score_header(rows[i][1], requested_columns) for i in range(len(rows))]
    has_numbered_path = requested_columns.get("path") in numbers and rows[0][1][:2] != numbers[:2]
    if has_numbered_path or (is_data[0] and not any(map(any, scores))):
        return numbers
    # If no name is known, the header is the row before the first clip.
    index = scores.index(max(scores)) if any(map(any, scores)) or not any(is_data) else is_data.index(True) - 1
    header, rows[:] = rows[index][1], rows[index + 1 :]
    row_names = [cells[0] for _, cells in rows if len(cells) == len(header) + 1]
    has_row_names = rows and row_names == [str(number) for number in range(1, len(rows) + 1)]  # R's write.table
    return ["", *header] if has_row_names else header


def _score_sheet(table: Table, requested_columns: Mapping[str, str]) -> int:
    """Returns 2 if `table` certainly lists audio files, 1 if it may, and otherwise 0."""
    path_score, label_score = columns.score_header(table.header, requested_columns)
    has_audio_names = any(columns.is_audio_name(cell) for row in table.sample_rows() for cell in row)
    return 2 if has_audio_names or (path_score > 1 and label_score) else int(bool(path_score and label_score))


def _read_json_records(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each line's number and record. A nested key is joined to its parent's, as in `audio.path`."""

    def flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in record.items():
            if isinstance(value, dict):
                yield from flatten_record(value, f"{prefix}{key}.")
            elif isinstance(value, list):
                yield prefix + key, str(list(map(str, value)))
            else:
                yield prefix + key, "" if value is None else str(value).strip()

    for line_number, line in enumerate(tables.read_lines(path), 1):
        if line.strip():
            try:
                yield str(line_number), dict(flatten_record(json.loads(line)))
            except (ValueError, AttributeError, RecursionError) as error:
                raise InputError(f"{path}, line {line_number}: expected one JSON object per line.") from error


def _join_splits(path: Path, directory: Path, tables_by_split: Mapping[str, Table]) -> Table:
    """Concatenates the tables of sheets or subdirectories, whose names become the column `split`."""
    if other_names := tables_by_split.keys() - map_split_names(tables_by_split):
        raise InputError(
            f"{path} has several tables of clips, but {min(other_names)!r} is not named train, validation or test. "
            "Rename it, or give only one table."
        )
    records, spellings = {}, {"split": "split"}
    for split, table in tables_by_split.items():
        names = [spellings.setdefault(name.lower(), name) for name in table.header]
        origin = split if table.path == path else table.path.relative_to(path).as_posix()
        for line, row in zip(table.lines, table.rows, strict=True):
            record = records[f"{line} of {origin}"] = dict(zip(names, row, strict=True))
            record["split"] = record.get("split") or split
            if table.path.name in HUGGING_FACE_FILES and record["file_name"]:
                record["file_name"] = Path(split, record["file_name"]).as_posix()
    return Table.from_records(path, directory, records)
