"""The result type of the vector file parsers, and the checks that apply to every file format."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io import tables
from noisy_sed.labels import find_spelling_conflicts, normalise_label

_MISSING_LABELS = ("", "-", "?")
_SUMMARY_PATTERN = re.compile(r"(?i)(.+ |sub-?)?totals?( .+|:)?|(sum|mean|average|avg|median|std|stdev|m(in|ax)imum):?")
_MAX_SUMMARY_ROWS = 8
_SUMMARY_CHANCE, _MAX_SUMMARY_ERROR = 1e-5, 0.05  # the error is in standard deviations, and allows for rounding


@dataclasses.dataclass(frozen=True)
class ParsedVectors:
    """The unvalidated content of a file. `locations` has each vector's file and line or row, for error messages."""

    locations: list[str]
    vectors: np.ndarray
    ids: list[str] | None = None
    labels: list[str] | None = None
    dimension_names: list[str] | None = None


def list_row_locations(path: object, row_count: int) -> list[str]:
    """Returns the location of each of `row_count` rows of the array in `path`."""
    return [f"{path}, row {row_index}" for row_index in range(row_count)]


def check_vector_limits(location: object, vector_count: int, dimensions: int) -> None:
    """Raises an `InputError` for `location` if a `[vector_count, dimensions]` matrix exceeds a size limit."""
    limits.check_limit(location, dimensions, limits.MAX_DIMENSIONS, "dimensions")
    limits.check_limit(location, vector_count, limits.MAX_VECTORS, "vectors")
    limits.check_limit(location, vector_count * dimensions, limits.MAX_VECTOR_VALUES, "values")


def check_file_limits(path: Path, dimensions: int, **row_format: Any) -> None:
    """Applies `check_vector_limits` before `path` is parsed. `row_format` is passed to `tables.check_row_count`."""
    check_vector_limits(path, 0, dimensions)
    max_count = min(limits.MAX_VECTORS, limits.MAX_VECTOR_VALUES // max(dimensions, 1))
    tables.check_row_count(path, max_count, f"vectors of {dimensions:,} dimensions", **row_format)


def stack_entries(path: Path, ids: list[str], vectors: Sequence[np.ndarray], locations: list[str]) -> ParsedVectors:
    """Returns the entries of the archive `path`, which must be `vectors` of one size, with `ids` and `locations`."""
    if not ids:
        raise InputError(f"{path} contains no vectors.")
    for location, vector in zip(locations, vectors, strict=True):
        if vector.ndim != 1:
            raise InputError(f"{location}: expected one vector, got shape {list(vector.shape)}.")
        if len(vector) != len(vectors[0]):
            raise InputError(f"{location}: expected {len(vectors[0])} dimensions, as in entry 1, got {len(vector)}.")
    return ParsedVectors(locations, np.stack(vectors), ids)


@np.errstate(all="ignore")  # non-finite values are reported later
def check_no_summary_row(table: ParsedVectors) -> None:
    """Raises an `InputError` for a row of `table` that is named like a total, or is the sum or mean of the others."""
    for names in (table.ids or [], table.labels or []):
        for name, count in Counter(names).items():
            if count == 1 and _SUMMARY_PATTERN.fullmatch(name):
                raise InputError(
                    f"{table.locations[names.index(name)]}: {name!r} names a summary row. Remove the row, or rename it."
                )
    vectors, row_count = table.vectors, len(table.vectors)
    if row_count < 4:
        return
    sample = vectors[1 : max(3, row_count - _MAX_SUMMARY_ROWS)][:1000]
    tolerance = sample.std(axis=0) * min(_MAX_SUMMARY_ERROR, _SUMMARY_CHANCE ** (1 / vectors.shape[1]))
    total = vectors.sum(axis=0)
    # Each of the last rows against those above it, and the first row against those below it.
    for index in (*range(max(3, row_count - _MAX_SUMMARY_ROWS), row_count), 0):
        row, count = vectors[index], index or row_count - 1
        others = total - (vectors[index:].sum(axis=0) if index else row)
        for statistic, expected, scale in (("sum", others, count**0.5), ("mean", others / count, 1)):
            errors = np.abs(np.vstack([row, sample]) - expected) - 1e-9 * np.abs(expected)
            matches = (errors <= tolerance * (scale if len(row) > 3 else 1)).all(axis=1)
            if matches[0] and matches.sum() == 1:
                raise InputError(f"{table.locations[index]}: this row is the {statistic} of the others. Remove it.")


def check_ids(ids: Sequence[str], locations: Sequence[str], hint: str = "") -> None:
    """Raises an `InputError` with its entry of `locations` for the first empty or duplicate (with `hint`) of `ids`."""
    first_locations: dict[str, str] = {}
    for vector_id, location in zip(ids, locations, strict=True):
        if not vector_id:
            raise InputError(f"{location}: the id is empty.")
        if vector_id in first_locations:
            raise InputError(
                f"{location}: duplicate id {vector_id!r}, first used at {first_locations[vector_id]}.{hint}"
            )
        first_locations[vector_id] = location


def validate_labels(labels: Sequence[str], locations: Sequence[str]) -> np.ndarray:
    """Returns `labels` in normalised Unicode, as a string array.

    Raises:
      InputError: With the entry of `locations`, if a label is missing, is too long, or differs from another only in
        case or spacing.
    """
    labels = list(map(normalise_label, labels))
    for label, location in zip(labels, locations, strict=True):
        if label in _MISSING_LABELS:
            raise InputError(f"{location}: the label is missing.")
        if len(label) > limits.MAX_LABEL_LENGTH or len(label.splitlines()) > 1:
            raise InputError(
                f"{location}: expected a label of one line and at most {limits.MAX_LABEL_LENGTH} characters, "
                f"got {len(label.splitlines())} lines and {len(label):,} characters."
            )
    if conflicts := find_spelling_conflicts(labels):
        first, second = sorted(map(labels.index, conflicts[0]))[:2]
        raise InputError(
            f"{locations[second]}: the label {labels[second]!r} is spelt {labels[first]!r} at {locations[first]}. "
            "Use one spelling."
        )
    return np.array(labels, str)
