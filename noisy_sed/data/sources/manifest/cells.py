"""Parses the cells of a manifest. An invalid cell raises a `ValueError`, to which the caller adds the line."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable

from noisy_sed.labels import casefold_label, normalise_label

# As R, pandas, SQL and spreadsheets write a missing value.
_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"})
# Spreadsheets save a boolean in their own language, and pandas saves 1.0 in a column with gaps.
_TRUE_SPELLINGS = "true t yes y 1 1.0 x ✓ ✔ ✅ wahr vrai verdadero verdadeiro vero waar"
_FALSE_SPELLINGS = "false f no n 0 0.0 falsch faux falso onwaar"
_BOOLEANS = dict.fromkeys(_TRUE_SPELLINGS.split(), True) | dict.fromkeys(["", *_FALSE_SPELLINGS.split()], False)
_NUMBER_PATTERN = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_CLOCK_PATTERN = re.compile(r"(?:(\d+):(?=[0-5]\d:))?(\d+):([0-5]\d(?:\.\d+)?)", re.ASCII)
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL)!|NAME\?)")
_LIST_PATTERN = re.compile(r"""\[\s*(['"].*['"]|[\d, ]*)\s*\]|c?[({]['"].*['"],?[)}]""")  # of Python, JSON or R


def drop_missing_value(cell: str) -> str:
    """Returns `cell`, or "" if it spells a missing value, such as NA."""
    return "" if cell.lower() in _MISSING_VALUES else cell


def parse_boolean(cell: str) -> bool | None:
    """Returns the value of `cell`, which is false if it is missing. Returns None if it is not a boolean."""
    return _BOOLEANS.get(drop_missing_value(cell).lower().removesuffix("\ufe0f"))  # U+FE0F selects an emoji form


def has_decimal_comma(cells: Iterable[str]) -> bool:
    """Returns whether one of `cells` has a comma that cannot separate thousands."""
    return any(cell.count(",") == 1 and not _THOUSANDS_PATTERN.fullmatch(cell) for cell in cells)


def parse_seconds(cell: str, column: str, is_comma_decimal: bool = True) -> float | None:
    """Returns the number or the clock time, such as 1:05.5 or 0:01:05, in `cell`. Returns None if it is missing.

    Args:
      cell: The text.
      column: Its name, for the error message.
      is_comma_decimal: Whether 1,200 is known to mean 1.2.
    """
    if not drop_missing_value(cell):
        return None
    if not is_comma_decimal and _THOUSANDS_PATTERN.fullmatch(cell):
        raise ValueError(f"{column} is {cell!r}, in which the comma may separate thousands. Use a decimal point.")
    if _NUMBER_PATTERN.fullmatch(text := cell.replace(",", ".")) and math.isfinite(time_s := float(text)):
        return time_s
    if clock := _CLOCK_PATTERN.fullmatch(text):
        return round(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]), 9)
    raise ValueError(f"{column} is {cell!r}, expected a non-negative number of seconds such as 1.5, or 0:01.5.")


def parse_label(cell: str) -> str:
    """Returns the label in `cell`. A list such as ['dog', 'rain'] becomes its items, joined by semicolons."""
    if cell.endswith(("]", ")", "}")) and _LIST_PATTERN.fullmatch(cell):
        cell = ";".join(text or number for _, text, number in re.findall(r"""(['"])(.*?)\1|(\d+)""", cell))
    if not cell:
        raise ValueError("the label is empty.")
    if _SPREADSHEET_ERROR_PATTERN.fullmatch(cell):
        raise ValueError(f"the label is {cell}, which is the error of a spreadsheet formula.")
    return normalise_label(cell)


def find_joined_labels(labels: Collection[str], is_list_column: bool) -> set[str]:
    """Returns those of the distinct `labels` that are lists of labels, unlike "Baby cry, infant cry".

    With `is_list_column`, which says that the column has a name such as `labels`, a comma without a space is enough.
    """
    keys = set(map(casefold_label, labels))

    def split_label(label: str, separator_pattern: str) -> list[str]:
        parts = [part for part in map(casefold_label, re.split(separator_pattern, label.strip("[](){}"))) if part]
        return parts if len(parts) > 1 else []

    unspaced_parts = {label: split_label(label, r",(?![ \d])") for label in labels}
    part_counts = Counter(part for parts in unspaced_parts.values() for part in set(parts))
    spaced_parts = {label: parts for label in labels if (parts := split_label(label, ", "))}
    # Names such as "Warbler, Palm" repeat their first part only.
    has_spaced_lists = all(
        len({parts[index] for parts in spaced_parts.values()}) < len(spaced_parts) for index in (0, -1)
    )

    def is_joined(label: str) -> bool:
        return (
            bool(split_label(label, ";"))
            or any(is_list_column or part_counts[part] > 1 for part in unspaced_parts[label])
            or (label in spaced_parts and has_spaced_lists)
            or not keys.isdisjoint(split_label(label, r"[,|+\uff0c\u3001\n]"))
            # These separators are common in names, so every part must be a label. "Car alarm" is not Car and Alarm.
            or set() < set(split_label(label, r"[&/]| and ")) <= keys
            or (len(words := label.split()) > 1 and all(word in labels for word in words))
        )

    return set(filter(is_joined, labels))


def split_words(text: str) -> list[str]:
    """Returns the words and numbers of `text` in lower case: "isTest_2" has is, test and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
