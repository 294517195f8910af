"""Files that map ids to labels, and the column names that they have in common with text files of vectors."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import mode

import numpy as np

from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import tables, vector_binary
from noisy_sed.io.vector_columns import (
    ID_PATTERN,
    INDEX_PATTERN,
    LABEL_PATTERN,
    describe_option,
    find_columns,
    normalise_column_name,
    select_label_column,
)
from noisy_sed.io.vector_validation import check_ids, list_row_locations, validate_labels
from noisy_sed.labels import casefold_label, normalise_label
from noisy_sed.metrics import OUT_OF_SET

MAX_TITLE_ROWS = 10


def read_trimmed_rows(path: Path) -> Iterator[tables.Row]:
    """Yields the rows of `path` without the trailing empty cells that a spreadsheet adds."""
    for line_number, cells in tables.read_rows(path):
        while not cells[-1]:
            cells.pop()
        yield line_number, cells


def read_labels(
    path: Path, ids: Sequence[str], classes: Collection[str] | None = None, label_column: str = ""
) -> np.ndarray:
    """Reads ground-truth labels, or training labels that are stored apart from their vectors.

    Args:
      path: A table with an id and a label per row, in any order; or one label per line, or a `.npy` file, in the
        order of `ids`.
      ids: The ids of the vectors.
      classes: If given, every label must be one of these or `out_of_set`.
      label_column: The name of the label's column, or its number from 1, if the file has that column.

    Returns:
      A string array with the label of each of `ids`.
    """
    if path.suffix.lower() == ".npy":
        labels = vector_binary.decode_strings(str(path), vector_binary.read_npy_array(path), len(ids))
        locations = list_row_locations(path, len(ids))
    else:
        entries = _read_text(path, ids, label_column.lower(), classes)
        labels = [label for _, label in entries]
        locations = [f"{path}, line {line_number}" for line_number, _ in entries]
    if classes is not None:
        labels = [
            _match_class(normalise_label(label), location, classes)
            for label, location in zip(labels, locations, strict=True)
        ]
    return validate_labels(labels, locations)


def _match_class(label: str, location: str, classes: Collection[str]) -> str:
    if label in classes or not label:  # validate_labels reports a missing label
        return label
    if normalise_column_name(label) == normalise_column_name(OUT_OF_SET):
        return OUT_OF_SET
    spelling = next((str(name) for name in classes if casefold_label(name) == casefold_label(label)), None)
    hint = f"The training set spells it {spelling!r}." if spelling else f"Label out-of-set vectors {OUT_OF_SET}."
    raise InputError(f"{location}: the label {label!r} is not a training class. {hint}")


def _read_text(
    path: Path, ids: Sequence[str], label_name: str, classes: Collection[str] | None
) -> list[tuple[int, str]]:
    """Returns the line number and the label of each id."""
    # One row more than a valid file can have is enough to detect a mismatch.
    rows = list(itertools.islice(tables.drop_empty_columns(read_trimmed_rows(path)), len(ids) + MAX_TITLE_ROWS + 2))
    if not rows:
        raise InputError(f"{path} is empty.")
    if len(rows[-1][1]) > 1 or 2 * sum(len(cells) == 1 for _, cells in rows) <= len(rows):
        return _match_by_id(path, rows, ids, label_name, classes)
    split_rows = [(line_number, " ".join(cells).split()) for line_number, cells in rows]
    # Only the ids distinguish "utt1 en" from a label such as "pt br".
    if {word for _, words in split_rows if len(words) > 1 for word in words}.issuperset(ids):
        return _match_by_id(path, split_rows, ids, label_name, classes)
    return _match_by_position(path, rows, len(ids), label_name)


def _match_by_position(path: Path, rows: list[tables.Row], vector_count: int, label_name: str) -> list[tuple[int, str]]:
    """Parses one label per line. A title is indistinguishable from a label, so a header must follow any title."""
    first_cells = [cells[0] for _, cells in rows]
    for index, (_, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        # A label such as "target" matches the header pattern, but recurs.
        is_unique_or_surplus = first_cells.count(cells[0]) == 1 or len(rows) - index - 1 == vector_count
        if (
            len(cells) == 1
            and (find_columns(cells, LABEL_PATTERN) or cells[0].lower() == label_name)
            and is_unique_or_surplus
        ):
            rows = rows[index + 1 :]
            break
    if len(rows) < vector_count:
        raise InputError(f"{path}: expected {vector_count} labels, one per line and vector, got {len(rows)}.")
    if len(rows) > vector_count:
        raise InputError(
            f"{path}: expected {vector_count} labels, one per line and vector, got more. "
            "If the file starts with a title, add the header 'label' below it."
        )
    for line_number, cells in rows:
        if len(cells) > 1:
            raise InputError(f"{path}, line {line_number}: expected 1 label, got {len(cells)} cells. Quote the label.")
    return [(line_number, cells[0]) for line_number, cells in rows]


def _match_by_id(
    path: Path, rows: list[tables.Row], ids: Sequence[str], label_name: str, classes: Collection[str] | None
) -> list[tuple[int, str]]:
    expected_ids = set(ids)
    start, id_column, label_column = _find_layout(path, [cells for _, cells in rows], expected_ids, label_name, classes)
    padding = [""] * max(id_column, label_column)
    rows = [(line_number, cells + padding) for line_number, cells in rows[start:]]
    row_ids = [cells[id_column] for _, cells in rows]
    locations = [f"{path}, line {line_number}" for line_number, _ in rows]
    for row_id, location in zip(row_ids, locations, strict=True):
        if row_id and row_id not in expected_ids:
            is_label_list = expected_ids.isdisjoint(row_ids) and len(set(row_ids)) < len(row_ids)
            hint = " If it is a list of labels, quote them." if is_label_list else ""
            raise InputError(
                f"{location}: no vector has the id {row_id!r}. Check that the file belongs to these vectors.{hint}"
            )
    check_ids(row_ids, locations)
    entries = {cells[id_column]: (line_number, cells[label_column]) for line_number, cells in rows}
    if missing_ids := [vector_id for vector_id in ids if vector_id not in entries]:
        raise InputError(f"{path} has no label for {len(missing_ids)} of the vectors:{format_item_list(missing_ids)}")
    return [entries[vector_id] for vector_id in ids]


def _find_layout(
    path: Path, rows: list[list[str]], ids: set[str], label_name: str, classes: Collection[str] | None
) -> tuple[int, int, int]:
    """Returns the indices of the first data row, the id column, which has the most of `ids`, and the label column."""
    width = max(2, mode(map(len, rows)))
    columns = [[row[index] if index < len(row) else "" for row in rows] for index in range(width)]
    overlaps = [len(ids.intersection(column)) for column in columns]
    id_column = overlaps.index(max(overlaps))
    start = next((index for index, cell in enumerate(columns[id_column][: MAX_TITLE_ROWS + 1]) if cell in ids), 0)
    # A row with an unknown id is data, and is reported, if a header precedes it.
    start = next(
        (index + 1 for index, row in enumerate(rows[:start]) if len(row) >= width and find_columns(row, LABEL_PATTERN)),
        start,
    )
    has_header = start > 0 and len(rows[start - 1]) >= width
    names = rows[start - 1][:width] if has_header else [str(index + 1) for index in range(width)]
    # Row indices, as pandas writes, can equal numeric ids by coincidence.
    if (named := find_columns(names, ID_PATTERN)) and find_columns([names[id_column]], INDEX_PATTERN):
        id_column = max(named, key=overlaps.__getitem__)
    if label_name and classes is None and has_header and label_name not in map(str.lower, names):
        raise InputError(f"{path} has no column {label_name!r}, which {describe_option('label')} names.")
    others = {index: name for index, name in enumerate(names) if index != id_column}
    candidates = (
        [index for index, name in others.items() if label_name and name.lower() == label_name]
        or [index for index in find_columns(names, LABEL_PATTERN) if index in others]
        or [
            index
            for index in others
            if len(set(columns[index][start:])) > 1 and (classes is None or not set(columns[index]).isdisjoint(classes))
        ]
        or list(others)[:1]
    )
    return start, id_column, select_label_column(path, {index: names[index] for index in candidates})
