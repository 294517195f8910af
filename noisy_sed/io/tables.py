"""Reads and writes tables: manifests, vector files, label files and outputs."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io import files, workbooks

Row = tuple[int, list[str]]  # the line number, and the cells

MAX_LINE_LENGTH = 1_000_000
_DELIMITERS = "\t;,|"  # in order of priority in a tie, so that semicolons take precedence over decimal commas
_SAMPLE_LINE_COUNT = 50
_BLOCK_BYTES = 2**24
_UNDECODED_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
_ALPHANUMERIC_PATTERN = re.compile(r"[0-9A-Za-z]")
_TWO_DECIMALS_PATTERN = re.compile(r"( +[+-]?\d*\.\d[\d.eE+-]*){2}(\s|$)")
_DELIMITER_DECLARATION_PATTERN = re.compile(r'"?sep=(.)"?\s*')  # Excel's
_QUOTED_HEADER_PATTERN = re.compile(r'("[^"]*"[,;\t ])+"[^"]*"\s*')
_UNQUOTED_NA_PATTERN = re.compile(r'("[^"]*")|(?<![^,;\t ])NA(?![^,;\t \n])')
_QUOTED_CELL_PATTERN = re.compile(r' *"([^"]|"")*"')
# Copying from a web page or a file dialogue adds zero-width spaces and direction marks.
_INVISIBLE_CHARACTERS = " \u00a0\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"
# A leading apostrophe makes a spreadsheet show a cell as text. Text that already starts with
# apostrophes gets one more, so that reading is the exact inverse of writing.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]([\d.,]+([eE][+-]?\d+)?)?")  # or a lone sign, a common placeholder


def read_rows(path: Path) -> Iterator[Row]:
    """Yields the non-empty rows of `path`: a workbook of one sheet, or UTF-8 text.

    Text is split at tabs, semicolons, commas, bars or else spaces.
    """
    sheets = read_sheets(path)
    if len(sheets) > 1:
        raise InputError(f"{path} has several sheets: {', '.join(sheets)}. Hide or delete all but one.")
    yield from next(iter(sheets.values()), ())


def read_sheets(path: Path) -> dict[str, Iterator[Row]]:
    """Returns the non-empty rows of each sheet of `path`, by name. A text file is one sheet, named ""."""
    if path.suffix.lower() not in workbooks.SUFFIXES:
        return {"": _clean_rows(_split_lines(path))}
    return {name: _clean_rows(enumerate(rows, 1)) for name, rows in workbooks.read_sheets(path).items()}


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of the UTF-8 file `path`, and raises an `InputError` if it exceeds a limit."""
    try:
        limits.check_limit(path, path.stat().st_size, limits.MAX_TABLE_BYTES, "bytes")
        check_row_count(path, limits.MAX_ROWS, "rows")
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
                if "\0" in line or (not line.isascii() and _UNDECODED_BYTE_PATTERN.search(line)):
                    raise InputError(f"{path}, line {line_number}: this is not UTF-8 text. Save it as CSV UTF-8.")
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(
                        f"{path}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters."
                    )
                yield line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def drop_empty_columns(rows: Iterator[Row]) -> Iterator[Row]:
    """Yields `rows` without the leading empty columns of a table that does not start in a sheet's first column."""
    sample = list(itertools.islice(rows, _SAMPLE_LINE_COUNT))
    first_column = min((next(index for index, cell in enumerate(cells) if cell) for _, cells in sample), default=0)
    for line_number, cells in itertools.chain(sample, rows):
        yield line_number, cells if any(cells[:first_column]) else cells[first_column:]


def read_records(path: Path, required_columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Reads a table with a header.

    Args:
      path: A file that `read_rows` accepts.
      required_columns: Lower-case names. The header is the first row that has them all, and rows above it are skipped.

    Returns:
      The line number of each row below the header, and its cells keyed by lower-case column name.
    """
    rows, hint = read_rows(path), ""
    for _, header in rows:
        hint = hint or f" The first row is: {', '.join(header)[:200]}"
        names = [cell.lower() for cell in header]
        if set(required_columns) <= set(names):
            return [(number, dict(zip(names, cells, strict=True))) for number, cells in pad_rows(path, header, rows)]
    raise InputError(f"{path} has no header row with the columns: {', '.join(required_columns)}.{hint}")


def pad_rows(path: Path, header: Sequence[str], rows: Iterable[Row]) -> Iterator[Row]:
    """Yields `rows` of `path` with one cell per column of `header`, whose names must be distinct."""
    if duplicates := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {duplicates[0]!r}.")
    width = len(header)
    for line_number, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {line_number}: expected at most {width} cells, as in the header, "
                f"got {len(cells)}. Put quotes around a cell that contains the delimiter."
            )
        yield line_number, cells if len(cells) == width else (cells + [""] * width)[:width]


def check_row_count(
    path: Path, limit: int, unit: str, *, first_line_number: int | None = None, row_marker: bytes | None = None
) -> None:
    """Raises an `InputError` if a file has too many rows. Counting takes about 1% of the time of parsing.

    Args:
      path: The file. By default, every terminated line after a one-line header is a row.
      limit: The maximum row count.
      unit: The plural noun for a row, for the message.
      first_line_number: If given, the rows are the lines from this one (from 1) that contain a letter or a digit.
      row_marker: If given, the file is binary and each row contains these bytes once. The count can be slightly low.
    """
    if path.stat().st_size <= limit:
        return
    if row_marker is not None:
        row_count = _count_most_frequent(path, [row_marker])
    elif first_line_number is None:
        row_count = _count_most_frequent(path, [b"\n", b"\r"]) - 1
    else:
        with path.open(encoding="latin-1") as file:
            lines = iter(lambda: file.readline(4 * MAX_LINE_LENGTH), "")  # UTF-8 has up to 4 bytes per character
            data_lines = itertools.islice(lines, first_line_number - 1, None)
            row_count = sum(1 for _ in filter(_ALPHANUMERIC_PATTERN.search, data_lines))
    limits.check_limit(path, row_count, limit, unit)


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes `header` and `rows` to the CSV file `path`, atomically."""
    files.write_bytes(path, encode_rows(header, rows))


def encode_rows(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    errors: str = "surrogateescape",
    escape_numbers: bool = True,
) -> bytes:
    """Returns `header` and `rows` as UTF-8 CSV, with formula-like text escaped.

    A byte order mark is added only where Excel needs one, since some other readers take it for part of the header.

    Args:
      header: The column names.
      rows: The cells.
      errors: As in `str.encode`.
      escape_numbers: False leaves a string such as "-33.9" unescaped, for cells whose type is unknown.
    """

    def escape_cell(cell: object) -> object:
        if not (isinstance(cell, str) and _FORMULA_PATTERN.match(cell)):
            return cell
        return f"'{cell}" if escape_numbers or not _SIGNED_NUMBER_PATTERN.fullmatch(cell) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(map(escape_cell, row))
    content = text.getvalue().encode(errors=errors)
    # Without the mark, Excel decodes with the system's code page, and opens a file that starts with ID as SYLK.
    return content if content.isascii() and not content.startswith(b"ID") else codecs.BOM_UTF8 + content


def format_table(rows: Sequence[Mapping[str, str]], table_format: str = "simple") -> str:
    """Returns `rows` as text in tabulate's `table_format`. The first column is left-aligned, the rest right-aligned."""
    from tabulate import tabulate

    alignments = ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate(rows, "keys", table_format, disable_numparse=True, colalign=alignments)


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def _clean_rows(rows: Iterable[Row]) -> Iterator[Row]:
    for line_number, raw_cells in rows:
        cells = list(map(str.strip, raw_cells))
        if not (text := "".join(cells)).isascii():
            cells = [cell.strip(_INVISIBLE_CHARACTERS) for cell in cells]
        if any(cells):
            yield line_number, list(map(_unescape_formula, cells)) if "'" in text else cells


def _split_lines(path: Path) -> Iterator[Row]:
    lines = read_lines(path)
    sample = list(itertools.islice(lines, _SAMPLE_LINE_COUNT))
    if declaration := _DELIMITER_DECLARATION_PATTERN.fullmatch(first_line := sample[0] if sample else ""):
        sample[0] = ""
    delimiter = declaration[1] if declaration and declaration[1] in _DELIMITERS else _detect_delimiter(sample)
    lines = itertools.chain(sample, lines)
    if _QUOTED_HEADER_PATTERN.fullmatch(first_line):  # R quotes all text, and writes a missing value as a bare NA
        lines = (_UNQUOTED_NA_PATTERN.sub(r"\1", line) if "NA" in line else line for line in lines)
    if delimiter == "\t":
        lines = _escape_stray_quotes(lines, max(line.count("\t") for line in sample))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check the quotes.") from error


def _escape_stray_quotes(lines: Iterator[str], tab_count: int) -> Iterator[str]:
    """Tab-separated files often do not quote, so a sentence that starts with a quote would swallow the next rows.

    A line with `tab_count` tabs is a complete row, unless its last cell may continue on a line that is not one.
    """
    for line, next_line in itertools.pairwise(itertools.chain(lines, [None])):
        assert line is not None
        if '"' in line and line.count("\t") == tab_count:
            cells = line.removesuffix("\n").split("\t")
            may_continue = next_line is not None and next_line.count("\t") < tab_count and next_line.strip()
            for index, cell in enumerate(cells[:-1] if may_continue else cells):
                if cell.lstrip().startswith('"') and not _QUOTED_CELL_PATTERN.fullmatch(cell):
                    cells[index] = '"' + cell.replace('"', '""') + '"'
            line = "\t".join(cells) + "\n"
        yield line


def _count_most_frequent(path: Path, markers: Sequence[bytes]) -> int:
    """Returns the number of occurrences in `path` of the most frequent of `markers`."""
    counts: Counter[bytes] = Counter()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            counts.update({marker: block.count(marker) for marker in markers})
    return max(counts.values(), default=0)


def _detect_delimiter(sample: Sequence[str]) -> str:
    # csv.Sniffer fails on a title row, and selects a letter in a one-column file.
    lines = [re.sub(r'"[^"]*"', "x", line) for line in sample if line.strip()]
    line_counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in _DELIMITERS}
    delimiter = max(line_counts, key=line_counts.__getitem__)
    # Names in a single column can contain spaces too, so a line without a space is a title only above numeric rows.
    is_numeric = 2 * sum(bool(_TWO_DECIMALS_PATTERN.search(line[:1000])) for line in lines) > len(lines)
    if 2 * line_counts[delimiter] < len(lines) and (is_numeric or all(" " in line.strip() for line in lines)):
        return " "
    return delimiter if line_counts[delimiter] else ","
