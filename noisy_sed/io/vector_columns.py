"""Assigns the id, label and dimension roles to the columns of a table, or raises an error that says what to specify."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from itertools import pairwise
from typing import NamedTuple

from noisy_sed.errors import InputError, format_item_list

# The keyword argument of `read_vectors` for each key of `data.columns`.
COLUMN_KEYWORDS = {
    "id": "id_column",
    "label": "label_column",
    "dimensions": "dimension_columns",
    "ignored": "ignored_columns",
}
# These match the result of `normalise_column_name`.
ID_PATTERN = re.compile(
    r"(i?vector|ivec|utt|utterance|seg|segment|file|clip|sample)?id|utt(erance)?|key|file|(file|f)?name|(file)?path"
)
LABEL_PATTERN = re.compile(r"(label|lang|language|class|dialect|category|target)(id|name)?")
INDEX_PATTERN = re.compile(r"|index|unnamed\d+")
_IGNORED_PATTERN = re.compile(
    r"(duration|dur|start|end)(time)?(m?s|secs?|seconds)?|secs?|seconds|subset|split|fold|notes?|comments?"
)
_METADATA_PATTERN = re.compile(
    r"(t|time|seg|segment|clip)?(start|begin|end|stop|onset|offset|from|to|length|time|timestamp|date|year|age|gender"
    r"|sex|speaker|spk|subject|patient|user|session|recording|site|channel|take|group|cluster|row|lat|latitude|lon|lng"
    r"|longitude|elevation|altitude|snr|confidence|score|probability|weight|salience|rating|quality|sr"
    r"|sampl(e|ing)rate|is(test|train|valid))(time|id|no|num|number|idx|index|years|m?s|secs?|seconds|db|hz)?"
)
# These mark metadata as any word of a name.
_METADATA_WORD_PATTERN = re.compile(
    r"(?i)(?<![a-z])(start|begin|end|timestamp|year|age|speaker|spk|subject|patient|session|recording|clip|file|segment"
    r"|latitude|longitude|id|fold|label)(?![a-z])"
)
_NUMBERED_PATTERN = re.compile(r"(\D*)([0-9]{1,9})")
_ARRAY_PATTERN = re.compile(r"[dewvxz]?|(dim|emb|feat|i?vec|val|pc|col).*")
_NUMBER_PATTERN = re.compile(r"[+\-\N{MINUS SIGN}]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+\-\N{MINUS SIGN}]?[0-9]+)?")
_MISSING_PATTERN = re.compile(r"(?i)|#?n/?a|nan|null|none|[-?.]|[+-]?inf")
_MAX_TIME_COLUMNS = 3
_MIN_ROWS_FOR_CODES, _MIN_ROWS_FOR_ORDER = 4, 10  # fewer values can be integers, or in order, by chance


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """What a caller specifies about a table. `read_vectors` describes the fields, under longer names."""

    id: str = ""
    label: str = ""
    dimensions: Sequence[str] = ()
    ignored: Sequence[str] = ()
    is_labelled: bool = False
    dimension_count: int | None = None
    dimension_names: Sequence[str] | None = None


class Column(NamedTuple):
    """A column's `name`, or else its number from 1; its first `cells`; and its `kind`: text, number or vector."""

    name: str
    cells: Sequence[str]
    kind: str


class Layout(NamedTuple):
    """The column indices of each role."""

    id: int | None
    label: int | None
    dimensions: list[int]


def normalise_column_name(cell: str) -> str:
    """Returns `cell` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def find_columns(header: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    """Returns the indices of the names in `header` that match `pattern`."""
    return [index for index, name in enumerate(header) if pattern.fullmatch(normalise_column_name(name))]


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a decimal number. `float` also accepts `1_2`, `nan` and digits of other scripts."""
    return bool(_NUMBER_PATTERN.fullmatch(cell))


def describe_option(role: str) -> str:
    """Returns the names of the option for `role`, a field of `ColumnOptions`, in a config, `label` and Python."""
    keyword = COLUMN_KEYWORDS[role]
    return f"data.columns.{role} (--{keyword.replace('_', '-')} for label, {keyword} in Python)"


def select_label_column(location: object, names: Mapping[int, str]) -> int:
    """Returns the only key of `names`, the candidates by column index, or else the only one named `label`."""
    indices = [index for index, name in names.items() if name.lower() == "label"] or list(names)
    if len(indices) > 1:
        raise InputError(
            f"{location}: the label can be any of the columns {', '.join(map(repr, names.values()))}. "
            f"Name one in {describe_option('label')}."
        )
    return indices[0]


def select_dimension_names(candidates: Iterable[Sequence[str] | None]) -> list[str] | None:
    """Returns the names that later files must have: the first of `candidates`, preferring any that are not numbers."""
    return min(
        (list(names) for names in candidates if names), key=lambda names: all(map(str.isdecimal, names)), default=None
    )


def match_dimension_names(
    location: object, names: Sequence[str] | None, expected_names: Sequence[str] | None
) -> list[int] | None:
    """Returns the index in `names` of each of `expected_names`, or None if they are matched by position.

    That is so if either is None, or if just one has only numbers, which pandas writes for unnamed columns.
    """
    if names is None:
        return None
    indices = {name.lower(): index for index, name in enumerate(names)}
    if duplicates := [name for index, name in enumerate(names) if indices[name.lower()] != index]:
        raise InputError(f"{location} has more than one column named {duplicates[0]!r}.")
    if expected_names is None or all(map(str.isdecimal, names)) != all(map(str.isdecimal, expected_names)):
        return None
    expected = dict.fromkeys(name.lower() for name in expected_names)
    errors = [f"{name!r} is missing" for name in expected_names if name.lower() not in indices]
    errors += [f"{name!r} is extra" for name in names if name.lower() not in expected]
    if errors:
        raise InputError(
            f"{location}: the columns differ from the training set's dimensions. Name any metadata in "
            f"{describe_option('ignored')}.{format_item_list(errors)}"
        )
    return [indices[name] for name in expected]


def assign_roles(location: object, columns: Sequence[Column], has_header: bool, options: ColumnOptions) -> Layout:
    """Returns the layout of the table at `location`. A role that `options` does not specify must be certain."""
    names = [column.name.lower() for column in columns]

    def match_names(role: str, patterns: Sequence[str], is_required: bool) -> list[int]:
        indices = []
        # The options apply to every file of a run, and a file without a header has only column numbers.
        for pattern in (text.lower() for text in patterns if text and (has_header or not text[0].isalpha())):
            indices += (matches := [i for i, name in enumerate(names) if name == pattern or fnmatch(name, pattern)])
            if is_required and not matches:
                raise InputError(f"{location} has no column {pattern!r}, which {describe_option(role)} names.")
        return indices

    ids, labels = match_names("id", [options.id], True), match_names("label", [options.label], options.is_labelled)
    excluded = {*ids, *match_names("ignored", options.ignored, False)}
    value_count = sum(column.kind == "number" for index, column in enumerate(columns) if index not in excluded)
    if not (has_header or options.is_labelled) and value_count <= (options.dimension_count or 0):
        labels = []  # only the labelled file has that column
    excluded.update(labels)
    listed_names = {name.lower() for name in (*options.dimensions, *(options.dimension_names or ()))}
    listed = {index for index, name in enumerate(names) if has_header and name in listed_names} - excluded
    free = {index: column for index, column in enumerate(columns) if index not in excluded and index not in listed}
    found_ids, found_labels, metadata = _find_named_roles(free) if has_header else _find_positional_roles(free, options)
    ids, labels = ids or found_ids[:1], labels or found_labels
    if options.is_labelled and labels:
        labels = [select_label_column(location, {index: columns[index].name for index in labels})]
    dimensions = [index for index in free if index not in {*found_ids, *found_labels, *metadata}]
    if specified := match_names("dimensions", options.dimensions, True):
        dimensions = list(set(specified) - excluded - {*ids, *labels})
    prefixes = {_split_number(names[index])[0] for index in dimensions if columns[index].kind == "number"} - {None}
    texts = {index for index in dimensions if _is_text(columns[index], prefixes if has_header else set())}
    dimensions = sorted(set(dimensions) - texts | listed)
    if not dimensions:
        raise InputError(f"{location} has no numeric columns.")
    is_known = specified or listed or (not has_header and len(dimensions) == options.dimension_count)
    if not is_known and (ambiguous := _find_ambiguous_columns([columns[index] for index in dimensions], has_header)):
        raise InputError(
            f"{location}: the column {' or '.join(repr(column.name) for column in ambiguous[:10])} is ambiguous: it "
            f"can be metadata or part of the vector. Name metadata in {describe_option('ignored')}, or as the id or "
            f"label likewise; or name the vector's columns in {describe_option('dimensions')}, where * is a wildcard."
        )
    if len(prefixes) == 1 and all(_split_number(names[index])[0] in prefixes for index in dimensions):
        dimensions.sort(key=lambda index: _split_number(names[index])[1])
    return Layout(ids[0] if ids else None, labels[0] if labels else None, dimensions)


def _find_named_roles(columns: Mapping[int, Column]) -> tuple[list[int], list[int], list[int]]:
    """Returns the candidates for the id, best first, those for the label, and the columns to ignore."""
    names = {index: normalise_column_name(column.name) for index, column in columns.items()}
    ids, labels, row_indices, metadata = (
        [index for index, name in names.items() if pattern.fullmatch(name)]
        for pattern in (ID_PATTERN, LABEL_PATTERN, INDEX_PATTERN, _IGNORED_PATTERN)
    )
    ids = sorted(ids, key=lambda index: names[index] != "id") + [index for index in row_indices if index == 0]
    if 0 in columns and 0 not in labels + metadata and columns[0].kind == "text" and not _has_repeats(columns[0]):
        ids.append(0)
    return ids, labels, metadata + [index for index in row_indices if names[index] or columns[index].kind == "text"]


def _find_positional_roles(columns: Mapping[int, Column], options: ColumnOptions) -> tuple[list[int], ...]:
    """Like `_find_named_roles`, for a table without a header."""
    texts = [index for index, column in columns.items() if column.kind == "text"]
    if 0 not in columns:
        return [], texts, []
    first, *others = columns.values()
    is_index = (
        first.kind == "number"
        and all(cell.isdecimal() for cell in first.cells)
        and (
            len(others) == options.dimension_count
            or any(column.kind == "vector" for column in others)
            or (len(first.cells) > 2 and _is_increasing(first) and not all(map(_is_integral, others)))
        )
    )
    if not is_index and (0 not in texts or (texts == [0] and _has_repeats(first))):
        return [], texts, []
    if len(columns) > 3 and {1, 2} <= set(columns) and columns[1].kind == "number":
        has_placeholder = len(columns) - 3 == options.dimension_count and len(set(columns[2].cells)) == 1
        if 2 in texts or has_placeholder:
            return [0], [2], [1]  # NIST: id, duration, language
    return [0], [index for index in texts if index], []


def _find_ambiguous_columns(columns: list[Column], has_header: bool) -> list[Column]:
    """Returns those of the candidate dimensions `columns` that can be metadata."""
    if packed := [column for column in columns if column.kind == "vector"]:
        return packed + [column for column in columns if column.kind != "vector"] if len(columns) > 1 else []
    suspects = columns
    if has_header:
        sizes = Counter(_split_number(column.name)[0] for column in columns)
        del sizes[None]
        arrays = {prefix: size for prefix, size in sizes.items() if size > 2 or size == max(sizes.values()) == 2}
        suspects = [column for column in columns if _split_number(column.name)[0] not in arrays]
        if any(size >= 0.7 * len(columns) or _ARRAY_PATTERN.fullmatch(str(prefix)) for prefix, size in arrays.items()):
            return suspects
    elif separated := [first for first, second in pairwise(columns) if int(second.name) - int(first.name) > 1]:
        return separated
    elif len(columns[0].cells) >= _MIN_ROWS_FOR_ORDER:
        unsigned = [column for column in columns if all(value >= 0 for value in _parse_numbers(column))]
        if 0 < len(unsigned) <= min(_MAX_TIME_COLUMNS, len(columns) // 3) and unsigned == columns[: len(unsigned)]:
            return unsigned  # times or a duration before signed values
    # Codes and counts among measurements, and times. A column of zeros is a unit that is never active.
    row_count = len(columns[0].cells)
    has_measurements = row_count >= _MIN_ROWS_FOR_CODES and not all(map(_is_integral, columns))
    is_unordered = row_count >= _MIN_ROWS_FOR_ORDER and not all(map(_is_increasing, columns))
    return [
        column
        for column in suspects
        if _METADATA_PATTERN.fullmatch(normalise_column_name(column.name))
        or _METADATA_WORD_PATTERN.search(column.name)
        or (has_measurements and _is_integral(column) and any(_parse_numbers(column)))
        or (is_unordered and _is_increasing(column))
    ]


def _split_number(name: str) -> tuple[str | None, int]:
    """Returns the prefix and the number of a name such as `v12`, or None and 0."""
    match = _NUMBERED_PATTERN.fullmatch(normalise_column_name(name))
    return (match[1], int(match[2])) if match else (None, 0)


def _is_text(column: Column, prefixes: Collection[str | None]) -> bool:
    """Returns False also for corrupt data: text in a column that is numbered with one of `prefixes`, or mostly NaN."""
    if column.kind != "text" or _split_number(column.name)[0] in prefixes:
        return False
    present_cells = [cell for cell in column.cells if not _MISSING_PATTERN.fullmatch(cell)]
    return not all(map(is_number, present_cells)) if present_cells else "nan" not in map(str.lower, column.cells)


def _has_repeats(column: Column) -> bool:
    return 2 * len(set(column.cells)) <= len(column.cells)


def _parse_numbers(column: Column) -> Iterator[float]:
    return (float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for cell in column.cells if is_number(cell))


def _is_integral(column: Column) -> bool:
    return all(value.is_integer() for value in _parse_numbers(column))


def _is_increasing(column: Column) -> bool:
    return all(first < second for first, second in pairwise(_parse_numbers(column)))
