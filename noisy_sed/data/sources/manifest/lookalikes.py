"""Finds unused columns that look like a split or a time. Ignoring one would silently train on the wrong audio."""

import itertools
import re
from collections.abc import Sequence

from noisy_sed import limits
from noisy_sed.data.sources.manifest import cells
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME

_SPLITS_BY_WORD = SPLITS_BY_NAME | {"held": "test", "heldout": "test"}
_SPLIT_COLUMN_WORDS = {"split", "splits", "partition", "subset", "set", *_SPLITS_BY_WORD}
_MAX_SPLIT_VALUES = 12

# These match a name's words, each followed by a space.
_START_PATTERN = re.compile(
    r"\b(t|time)?(start|begin|beg|onset|from|on|in|pos|position)(time|s|ms)? |\bt ?min |min t|^t [01] "
)
_END_PATTERN = re.compile(r"\b(t|time)?(end|stop|offset|to|off|out)(time|s|ms)? |\bt ?max |max t|^t [12] ")
_DURATION_PATTERN = re.compile(r"\bt?(dur|duration|length) ")
_LONE_TIME_PATTERN = re.compile(
    r"((\w+ )?(start|begin|onset)|time|timestamp|position) ((time|in|s|secs?|seconds|ms|samples?|frames?|min(utes)?) )*"
)
_OTHER_QUANTITY_PATTERN = re.compile(r"\b(f|freq\w*|k?hz|lat|latitude|lon|longitude|date|year|day|pitch|utc|bin|db) ")


def find_split_lookalike(table: Table, indices: Sequence[int]) -> int | None:
    """Returns one of the columns `indices` of `table` that has few values, and a split in its name or values."""
    for index in indices:
        if 1 < len(values := set(map(cells.drop_missing_value, table.get_column(index)))) <= _MAX_SPLIT_VALUES:
            splits = {_SPLITS_BY_WORD.get(word) for value in values for word in cells.split_words(value)} - {None}
            name_words = cells.split_words(table.header[index])
            is_named = name_words != ["data", "set"] and not _SPLIT_COLUMN_WORDS.isdisjoint(name_words)
            if is_named or ((len(splits) > 1 or "test" in splits) and not table.is_mostly(index, _is_long_text)):
                return index
    return None


def find_time_lookalike(table: Table, indices: Sequence[int], path_index: int) -> int | None:
    """Returns one of the columns `indices` of `table` that may be the start of a range of the file at `path_index`."""
    names = {index: " ".join([*cells.split_words(table.header[index]), ""]) for index in indices}
    names = {i: name for i, name in names.items() if has_times(table, i) and not _OTHER_QUANTITY_PATTERN.search(name)}
    rows, has_repeated_paths = table.sample_rows(), len(set(table.get_column(path_index))) < len(table.rows)
    for (first, first_name), (second, second_name) in itertools.permutations(names.items(), 2):
        is_start = _START_PATTERN.search(first_name)
        if is_start and _DURATION_PATTERN.search(second_name):
            return first
        # In any language, rows of one file with an increasing pair of numbers are its segments.
        is_pair = (is_start and _END_PATTERN.search(second_name)) or (has_repeated_paths and second == first + 1)
        if is_pair and 2 * sum(_parse_time(row[first]) < _parse_time(row[second]) for row in rows) > len(rows):
            return first
    for index, name in names.items():
        is_time_of_day = name == "time " and table.is_mostly(index, lambda cell: ":" in cell)
        if (_LONE_TIME_PATTERN.fullmatch(name) and not is_time_of_day) or (has_repeated_paths and name == "seconds "):
            return index
    return None


def has_times(table: Table, index: int) -> bool:
    """Returns whether the column `index` of `table` mostly has numbers or clock times."""
    return table.is_mostly(index, lambda cell: _parse_time(cell) >= 0)


def _is_long_text(cell: str) -> bool:
    return len(cells.split_words(cell)) > 3


def _parse_time(cell: str) -> float:
    """Returns the time in `cell`, or -1 if it is missing or beyond the longest file, even in milliseconds."""
    try:
        time = cells.parse_seconds(cell, "")
    except ValueError:
        return -1
    return time if time is not None and time < limits.MAX_FILE_HOURS * 3600 * 1000 else -1
