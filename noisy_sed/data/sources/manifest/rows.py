"""Converts the rows of a manifest to clips, once the roles of its columns are known."""

from collections.abc import Callable, Mapping
from pathlib import Path

from noisy_sed.clips import SPLITS, Clip, ManifestRow
from noisy_sed.data.sources.manifest import cells, columns
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import map_split_names

TIME_ROLES = ("start_s", "end_s", "duration_s", "file_offset_s")


def parse_clips(
    table: Table, indices: Mapping[str, int], paths: list[Path], labelled: bool
) -> tuple[dict[str, Clip], list[str]]:
    """Returns the clips of the valid rows by line, and a message for each other row.

    Args:
      table: The manifest.
      indices: The column of each role.
      paths: The audio file of each row.
      labelled: Whether to read labels, and keep each row for the cleaned manifest.
    """
    parse_times, parse_split = _create_time_parser(table, indices), _create_split_parser(table, indices)
    # Rows such as 1.wav,dog and 1.wav,cat can name files in two directories, and then need distinct names.
    path_by_name = dict(zip(names := table.get_column(indices["path"]), paths, strict=True))
    has_unique_names = len(path_by_name) == len(names) or list(map(path_by_name.get, names)) == paths
    clips_by_line, errors = {}, []
    for line, row, path in zip(table.lines, table.rows, paths, strict=True):
        values = {role: row[index] for role, index in indices.items()}
        try:
            if not values["path"] or "\0" in values["path"]:
                raise ValueError("the path is empty or invalid.")
            if (verified := cells.parse_boolean(values.get("verified", ""))) is None:
                raise ValueError(
                    f"verified is {values['verified']!r}, expected true, false or an empty cell. "
                    "Rename the column if it does not mark confirmed labels."
                )
            clips_by_line[line] = Clip(
                values["path"] if has_unique_names else path.as_posix(),
                path,
                cells.parse_label(values["label"]) if labelled else "",
                parse_split(values.get("split", "")),
                cells.drop_missing_value(values.get("group", "")),
                *parse_times(values),
                verified=verified,
                manifest_row=ManifestRow(table.header, row, indices) if labelled else None,
            )
        except ValueError as error:
            errors.append(f"line {line}: {error}")
    return clips_by_line, errors


def _create_time_parser(
    table: Table, indices: Mapping[str, int]
) -> Callable[[Mapping[str, str]], tuple[float | None, float | None]]:
    names = {role: table.header[indices[role]] for role in TIME_ROLES if role in indices}
    is_comma_decimal = cells.has_decimal_comma(row[indices[role]] for role in names for row in table.rows)
    units_s = {role: columns.get_seconds_per_unit(name) for role, name in names.items()}

    def parse_times(values: Mapping[str, str]) -> tuple[float | None, float | None]:
        try:
            times_s = {
                role: time if units_s[role] == 1 or ":" in values[role] else round(time * units_s[role], 9)
                for role, name in names.items()
                if (time := cells.parse_seconds(values[role], name, is_comma_decimal)) is not None
            }
        except ValueError as error:
            raise ValueError(f"{error} Empty config.data.columns.start_s and end_s ignore the times.") from None
        start_s, end_s = times_s.get("start_s"), times_s.get("end_s")
        if "duration_s" in times_s:
            end_s = round((start_s or 0) + times_s["duration_s"], 9)
        if (offset_s := times_s.get("file_offset_s")) is not None:
            start_s, end_s = offset_s, end_s and round(offset_s + end_s - (start_s or 0), 9)
        if end_s is not None and start_s is None and values.get("start_s"):
            raise ValueError(f"{names['start_s']} is {values['start_s']!r}, but the end is given. Enter the start.")
        if end_s is not None and end_s <= (start_s or 0):
            raise ValueError(f"end_s is {end_s}, expected more than start_s={start_s or 0}.")
        return start_s, end_s

    return parse_times


def _create_split_parser(table: Table, indices: Mapping[str, int]) -> Callable[[str], str]:
    splits: dict[str, str] = {}
    if "split" in indices:
        names = set(table.get_column(indices["split"]))
        flags = {name: cells.parse_boolean(name) for name in names}
        if (flagged_split := columns.get_flagged_split(table.header[indices["split"]])) and None not in flags.values():
            other_split = "test" if flagged_split == "train" else "train"
            splits = {name: flagged_split if flag else other_split for name, flag in flags.items()}
            splits = {name: split for name, split in splits.items() if cells.drop_missing_value(name)}
        else:
            splits = map_split_names({cells.drop_missing_value(name) or "train" for name in names})

    def parse_split(cell: str) -> str:
        if cell not in splits and cells.drop_missing_value(cell):
            raise ValueError(
                f"the split is {cell!r}, expected one of {', '.join(SPLITS)}. "
                "An empty config.data.columns.split ignores the column."
            )
        return splits.get(cell, "train")

    return parse_split
