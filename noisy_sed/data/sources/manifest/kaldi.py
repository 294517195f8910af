"""Joins the files of a Kaldi data directory into one table."""

import re
from pathlib import Path

from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.errors import InputError
from noisy_sed.io import tables

RECORDINGS_FILE = "wav.scp"
_COMMAND_OR_ARCHIVE_PATTERN = re.compile(r".*\||.*\.ark:\d+|-")


def read_data_directory(directory: Path) -> Table:
    """Returns a row for each utterance, with its `path`, any times, and a column for `text` and each utt2NAME file."""
    recordings = _read_entries(path := directory / RECORDINGS_FILE)
    for line_number, value in recordings.values():
        if _COMMAND_OR_ARCHIVE_PATTERN.fullmatch(value):
            raise InputError(
                f"{path}, line {line_number}: expected the path of an audio file, got {value!r}. Commands are not run."
            )
    records = {str(number): {"utterance": key, "path": value} for key, (number, value) in recordings.items()}
    if (directory / "segments").exists():
        path, records = directory / "segments", {}
        for key, (line_number, value) in _read_entries(path).items():
            recording, *times = value.split() or [""]
            if recording not in recordings or len(times) != 2:
                raise InputError(
                    f"{path}, line {line_number}: expected an utterance, a recording of {RECORDINGS_FILE}, a start "
                    f"and an end, got {key} {value}."
                )
            start_s, end_s = times[0], "" if re.fullmatch(r"-1(\.0*)?", times[1]) else times[1]  # -1 is the file's end
            fields = {"utterance": key, "path": recordings[recording][1], "start_s": start_s, "end_s": end_s}
            records[str(line_number)] = fields
    for map_path in sorted([*directory.glob("utt2*"), *directory.glob("text")]):
        if not map_path.suffix and map_path.name not in ("utt2dur", "utt2num_frames"):
            entries = _read_entries(map_path)
            for record in records.values():
                record[map_path.name] = entries.get(record["utterance"], (0, ""))[1]
    return Table.from_records(path, directory, records)


def _read_entries(path: Path) -> dict[str, tuple[int, str]]:
    """Returns the number and the rest of each line, by its first token."""
    entries: dict[str, tuple[int, str]] = {}
    for line_number, line in enumerate(tables.read_lines(path), 1):
        key, *value = line.strip().split(maxsplit=1) or [""]
        if key in entries:
            raise InputError(f"{path}, lines {entries[key][0]} and {line_number}: the key {key!r} occurs twice.")
        if key:
            entries[key] = line_number, "".join(value)
    return entries
