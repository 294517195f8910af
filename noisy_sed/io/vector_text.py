"""Parses vectors in a delimited table or a Kaldi text archive."""

import contextlib
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode

import numpy as np

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io import tables
from noisy_sed.io.label_files import MAX_TITLE_ROWS, read_trimmed_rows
from noisy_sed.io.vector_columns import (
    ID_PATTERN,
    LABEL_PATTERN,
    Column,
    ColumnOptions,
    assign_roles,
    describe_option,
    find_columns,
    is_number,
)
from noisy_sed.io.vector_validation import ParsedVectors, check_file_limits, check_no_summary_row, stack_entries

_SAMPLE_ROW_COUNT, _KIND_ROW_COUNT = 200, 25
_MAX_COLUMNS = limits.MAX_DIMENSIONS + 100
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_KALDI_START_PATTERN = re.compile(rb"\s*\S*[^\s,;][ \t]+\[[^,\]]*\][ \t]*(\r|\n|\Z)")
# A list or tuple, or the repr of an array or tensor.
_BRACKETED_PATTERN = re.compile(r"(?:[\w.]+\()?\[(.*)\](?:,[^\]]*\)|\))?|\(([^,]*,.*)\)|\{(.*)\}", re.DOTALL)
_NUMPY_SCALAR_PATTERN = re.compile(r"np\.\w+\(([^()]*)\)")


def read_text(path: Path, options: ColumnOptions) -> ParsedVectors:
    """Parses the text file `path`. `options` apply if it is a table."""
    with path.open("rb") as file:
        start = file.read(tables.MAX_LINE_LENGTH)
    if path.suffix.lower() == ".ark" or _KALDI_START_PATTERN.match(start):
        return _read_kaldi_text(path)
    rows = tables.drop_empty_columns(_read_rows(path, has_brackets=b"[" in start))
    header, sample = _split_header(path, list(itertools.islice(rows, _SAMPLE_ROW_COUNT)), options)
    columns, has_header = _sample_columns(path, header, [cells for _, cells in sample])
    layout = assign_roles(path, columns, has_header, options)
    is_packed = any(columns[index].kind == "vector" for index in layout.dimensions)
    names = [columns[index].name for index in layout.dimensions]
    sampled_cells = [cell for index in layout.dimensions for cell in columns[index].cells]
    if is_packed:
        sizes = {
            name: len(_split_vector(columns[index].cells[0]))
            for name, index in zip(names, layout.dimensions, strict=True)
        }
        limits.check_limit(path, sum(sizes.values()), limits.MAX_DIMENSIONS, "dimensions or more")
        names = [f"{name * (len(sizes) > 1)}{offset}" for name, size in sizes.items() for offset in range(size)]
        sampled_cells = [value for cell in sampled_cells for value in _split_vector(cell)[: len(names)]]
    is_multiline = is_packed and "\n" in columns[layout.dimensions[0]].cells[0]  # NumPy wraps its repr
    check_file_limits(path, len(names), first_line_number=sample[0][0], row_marker=b"[" if is_multiline else None)
    has_decimal_commas, last_index = _has_decimal_commas(path, sampled_cells), max(layout.dimensions)
    select_values = operator.itemgetter(0, *layout.dimensions)  # with one index it would not return a tuple
    locations, ids, labels, vectors = [], [], [], []
    for line_number, cells in itertools.chain(sample, rows):
        locations.append(location := f"{path}, line {line_number}")
        if not last_index < len(cells) <= len(columns):
            raise InputError(f"{location}: expected {len(columns)} columns, got {len(cells)}.")
        cells += [""] * (len(columns) - len(cells))
        if layout.id is not None:
            ids.append(cells[layout.id])
        if layout.label is not None:
            labels.append(cells[layout.label])
        values = select_values(cells)[1:]
        if is_packed and len(values := [value for cell in values for value in _split_vector(cell)]) != len(names):
            raise InputError(f"{location}: expected {len(names)} dimensions, as in the first row, got {len(values)}.")
        vectors.append(_parse_values(location, values, None if is_packed else names, has_decimal_commas))
    parsed = ParsedVectors(locations, np.stack(vectors), ids or None, labels or None, names if has_header else None)
    check_no_summary_row(parsed)
    return parsed


def _read_kaldi_text(path: Path) -> ParsedVectors:
    # Not read as a table, since a key can contain any delimiter or quote.
    ids: list[str] = []
    locations, vectors = [], []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(tables.MAX_LINE_LENGTH + 1), ""), 1):
            if line.isspace():
                continue
            locations.append(location := f"{path}, line {line_number}")
            limits.check_limit(location, len(line), tables.MAX_LINE_LENGTH, "characters or more")
            key, text = [*line.split(maxsplit=1), ""][:2]
            values = text.strip().removeprefix("[").removesuffix("]").split()
            if not values or ("[" in text) != ("]" in text) or "\ufffd" in key:
                raise InputError(f"{location}: expected a Kaldi entry of one line, `key [ 0.1 0.2 ]`, in UTF-8.")
            if not ids:
                check_file_limits(path, len(values), first_line_number=line_number)
            limits.check_limit(location, len(values), limits.MAX_DIMENSIONS, "dimensions")
            ids.append(key)
            vectors.append(_parse_values(location, values, None, False))
            if len(values) != len(vectors[0]):
                break  # stack_entries reports it
    return stack_entries(path, ids, vectors, locations)


def _read_rows(path: Path, has_brackets: bool) -> Iterator[tables.Row]:
    """Yields the rows of `path`, with a vector in brackets as one cell even if it has no quotes."""
    for line_number, cells in read_trimmed_rows(path):
        # Checked before sampling, since a sample of very wide rows would exhaust the memory.
        if len(cells) > _MAX_COLUMNS:
            limits.check_limit(f"{path}, line {line_number}", len(cells), limits.MAX_DIMENSIONS, "values")
        if has_brackets:
            start = next((index for index, cell in enumerate(cells) if cell.startswith("[")), len(cells))
            stop = next((index + 1 for index in range(start, len(cells)) if cells[index].endswith("]")), None)
            if stop:
                cells[start:stop] = [" ".join(cells[start:stop])]
        yield line_number, cells


def _split_vector(cell: str, max_count: int = _MAX_COLUMNS) -> list[str]:
    """Returns the values in `cell`, of which there is one unless it is a vector. Any beyond `max_count` stay joined."""
    if match := _BRACKETED_PATTERN.fullmatch(cell):
        cell = _NUMPY_SCALAR_PATTERN.sub(r"\1", match[match.lastindex or 0]).strip().removesuffix(",")
    # A comma is a decimal comma if anything else separates the values.
    values = re.split(r"\s*[,;|]\s+|[;|]|\s+", cell, maxsplit=max_count)
    return values if len(values) > 1 else cell.split(",", max_count)


def _get_kind(cell: str) -> str:
    if is_number(cell):
        return "text" if re.fullmatch(r"0\d+", cell) else "number"  # an id such as 007
    values = _split_vector(cell, 8)[:8]
    return "vector" if values != [cell] and 2 * sum(map(is_number, values)) > len(values) else "text"


def _split_header(path: Path, sample: list[tables.Row], options: ColumnOptions) -> tuple[list[str], list[tables.Row]]:
    """Returns the header, if any, and the data rows. A malformed first row counts as data, so that it is reported."""
    numeric_rows = [
        [cell for cell in cells if is_number(cell) or _get_kind(cell) == "vector"]
        for _, cells in sample[: 3 * MAX_TITLE_ROWS]
    ]
    value_count = np.median([len(values) for values in numeric_rows if values] or [0])
    width = np.median([len(cells) for _, cells in sample] or [0])
    header: list[str] = []
    start = 0
    for index, ((line_number, cells), values) in enumerate(zip(sample[:MAX_TITLE_ROWS], numeric_rows, strict=False)):
        has_names = bool(
            find_columns(cells, ID_PATTERN) + find_columns(cells, LABEL_PATTERN)
            or {options.id.lower(), options.label.lower()}
            & {cell.lower() for cell in cells if cell and not is_number(cell)}
        )
        # Columns can be named by number: 0, 1, 2 ... by pandas, or by frequency.
        numbers = {int(value) for value in values if value.isdecimal() and len(value) < 10}
        is_numbered = len(numbers) == len(values) > 1
        is_range = is_numbered and numbers in (set(range(len(values))), set(range(1, len(values) + 1)))
        has_fractions = not all(value.lstrip("-").isdecimal() for row in numeric_rows[index + 1 :] for value in row)
        if (
            (not values and len(set(cells)) > len(cells) / 2)
            or (is_numbered and has_names and (is_range or has_fractions))
            or (is_range and (not cells[0] or (has_fractions and cells == values)))
        ):
            header, start = cells, index + 1
            if has_names and len(cells) >= width:
                break
        elif is_range and not header and (len(values) > 3 or 0 in numbers) and (has_fractions or cells == values):
            raise InputError(
                f"{path}, line {line_number}: this can be a header or a vector. Add a header such as v0,v1,v2."
            )
        elif 2 * len(values) >= value_count:
            break
    if not value_count or not sample[start:]:
        raise InputError(f"{path} contains no numeric rows.")
    return header[1:] if header[:1] == ["#"] and len(header) > width else header, sample[start:]  # as in np.savetxt


def _sample_columns(path: Path, header: list[str], rows: list[list[str]]) -> tuple[list[Column], bool]:
    """Returns the columns of the first `rows`, and whether `header` names them."""
    width = mode(map(len, rows))
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    kinds = [mode(map(_get_kind, cells[:: -(-len(cells) // _KIND_ROW_COUNT)])) for cells in columns]
    header = [name.removeprefix("#").strip() or name for name in header]
    if len(header) == width - 1 and kinds[0] == "text" and not find_columns(header, ID_PATTERN):
        header = ["", *header]  # R does not name the id column
    # A header can be wider than the typical row, for a comment column that few rows fill. A narrower one is a title,
    # or has at most one name for all the values.
    is_partial = (
        0 < len(header) < width
        and bool(find_columns(header, ID_PATTERN) + find_columns(header[1:], LABEL_PATTERN))
        and len(header) > 1
    )
    if (len(header) > width or is_partial) and re.fullmatch(r"\D*\d+", header[-1]):
        raise InputError(f"{path}: expected {len(header)} columns, as in the header, got {width}.")
    if is_partial:
        is_metadata = kinds[len(header) - 1] == "text" or find_columns(header[-1:], LABEL_PATTERN)
        header = header if is_metadata else header[:-1]
        header = [*header, *map(str, range(width - len(header)))]
    has_header = len(header) >= width
    names = header if has_header else [str(number) for number in range(1, width + 1)]
    padding = len(names) - width
    return list(map(Column, names, columns + [("",)] * padding, kinds + ["text"] * padding, strict=True)), has_header


def _has_decimal_commas(path: Path, cells: list[str]) -> bool:
    comma_cells = [cell for cell in cells if "," in cell]
    if not comma_cells or any("." in cell for cell in cells):
        return False
    if all(map(_THOUSANDS_PATTERN.fullmatch, comma_cells)):
        raise InputError(
            f"{path}: the comma in {comma_cells[0]!r} can be a decimal or a thousands separator. Write plain numbers."
        )
    return True


def _parse_values(
    location: str, values: Sequence[str], names: Sequence[str] | None, has_decimal_commas: bool
) -> np.ndarray:
    if has_decimal_commas:
        values = [value.replace(",", ".") for value in values]
    if (text := "".join(values)).isascii() and "_" not in text:  # otherwise float accepts more than `is_number`
        with contextlib.suppress(ValueError):
            return np.fromiter(map(float, values), np.float64, len(values))
    for index, value in enumerate(values):
        if "," in value or not is_number(value):
            if names is None:
                raise InputError(f"{location}, value {index + 1}: expected a number, got {value[:40]!r}.")
            raise InputError(
                f"{location}, column {names[index]}: expected a number, got {value[:40]!r}. If the column is not a "
                f"dimension, name it in {describe_option('ignored')}, or as the id or label likewise."
            )
    return np.array([value.replace("\N{MINUS SIGN}", "-") for value in values], np.float64)
