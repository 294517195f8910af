"""Reads a manifest: a table with one clip per row."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from noisy_sed.clips import Clip
from noisy_sed.data.sources.manifest import cells, columns, conflicts, formats, times
from noisy_sed.data.sources.manifest.audio_paths import locate_audio_files
from noisy_sed.data.sources.manifest.rows import TIME_ROLES, parse_clips
from noisy_sed.data.sources.manifest.table import Table
from noisy_sed.data.sources.split_names import SPLITS_BY_NAME
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.settings import AUTO

logger = logging.getLogger(__name__)


class ManifestOptions(NamedTuple):
    """How to read a manifest."""

    columns: Mapping[str, str] = MappingProxyType({})  # `data.columns`: a name by role, "" for none, or "auto"
    audio_directory: str | os.PathLike[str] = ""  # `data.audio_directory`
    needs_audio: bool = True  # false with precomputed embeddings
    default_columns: Mapping[str, str] = MappingProxyType({})  # for "auto" roles, where the manifest has these names


def read_manifest(path: Path, labelled: bool = True, options: ManifestOptions | None = None) -> list[Clip]:
    """Reads the clips of a manifest, in row order. One `InputError` lists the invalid rows.

    Args:
      path: The manifest, or a directory with Hugging Face or Kaldi metadata.
      labelled: If false, labels, splits and `verified` are ignored, and rows are not checked against each other.
      options: By default, columns are recognised by their names.
    """
    options = options or ManifestOptions()
    requested = {role: name for role, name in options.columns.items() if name != AUTO}
    table = formats.read_table(path, {**options.default_columns, **requested})
    if not table.rows:
        raise InputError(f"{path} has no rows.")
    defaults = {role: name for role, name in options.default_columns.items() if name and name in table.header}
    requested = defaults | requested
    indices = columns.select_columns(table, requested, labelled)
    if labelled and "split" not in indices | requested and (splits := _find_directory_splits(table, indices["path"])):
        table, indices["split"] = table.append_column("split", splits), len(table.header)
    time_indices = {role: indices[role] for role in TIME_ROLES if role in indices}
    if not requested.keys() & set(TIME_ROLES):
        times.check_workbook_times(table, (row[index] for index in time_indices.values() for row in table.rows))
    paths = locate_audio_files(table, table.get_column(indices["path"]), options.audio_directory, options.needs_audio)
    clips_by_line, errors = parse_clips(table, indices, paths, labelled)
    # A "slice" is a file that was cut from a recording, as in UrbanSound8K.
    is_sliced = table.header[indices["path"]].lower().startswith("slice")
    has_recognised_times = columns.is_recognised(table.header, indices, "start_s", requested)
    if has_recognised_times and (is_sliced or times.has_source_times(table, list(clips_by_line.values()))):
        indices = {role: index for role, index in indices.items() if role not in time_indices}
        clips_by_line, errors = parse_clips(table, indices, paths, labelled)
        logger.info(f"The times in {path} are not read: they refer to the recordings that the files were cut from.")
    _log_columns(table, indices)
    if not labelled:
        _raise_row_errors(path, errors)
        return list(clips_by_line.values())
    _check_single_labels(path, clips_by_line, table.header[indices["label"]])
    group_conflicts = list(conflicts.find_group_conflicts(clips_by_line))
    if group_conflicts and columns.is_recognised(table.header, indices, "group", requested):
        logger.warning(
            f"{path} has the same {table.header[indices['group']]} in several splits, as in {group_conflicts[0]}"
        )
    else:
        errors += group_conflicts
    real_paths = [os.path.realpath(str(clip.audio)) for clip in clips_by_line.values()]
    _raise_row_errors(path, [*errors, *conflicts.find_audio_conflicts(clips_by_line, real_paths)])
    return _assign_default_groups(list(clips_by_line.values()), real_paths)


def _find_directory_splits(table: Table, path_index: int) -> list[str] | None:
    """Returns each row's split if a Hugging Face metadata file lists files in directories such as train/ and test/."""
    if table.path.name not in formats.HUGGING_FACE_FILES:
        return None
    directories = (re.split(r"[/\\]", name)[:-1] for name in table.get_column(path_index))
    splits = [next((name for name in names if name.lower() in SPLITS_BY_NAME), "") for names in directories]
    return splits if all(splits) and len(set(splits)) > 1 else None


def _log_columns(table: Table, indices: Mapping[str, int]) -> None:
    """Logs the role of each column, unless every column is named after its role."""
    roles = {index: role for role, index in indices.items()}
    if any(roles.get(index) != name for index, name in enumerate(table.header)):
        used = ", ".join(f"{role}={table.header[index]}" for role, index in indices.items())
        ignored = ", ".join(name for index, name in enumerate(table.header) if name and index not in roles)
        logger.info(f"Columns of {table.path}: {used}.{ignored and ' Ignored: '}{ignored[:300]}")


def _check_single_labels(path: Path, clips_by_line: dict[str, Clip], column_name: str) -> None:
    first_lines = {clip.label: line for line, clip in reversed(clips_by_line.items())}
    is_list_column = column_name.lower().endswith(("labels", "classes", "tags"))
    joined_labels = cells.find_joined_labels(first_lines, is_list_column)
    if lines := [f"line {line}: {label!r}" for label, line in reversed(first_lines.items()) if label in joined_labels]:
        raise InputError(
            f"{path} has cells that join several labels, but a clip can have only one. Keep one label per row, or "
            f"give the combination a name without a separator:{format_item_list(lines, 5)}"
        )


def _raise_row_errors(path: Path, errors: list[str]) -> None:
    if errors:
        raise InputError(f"{path} has invalid rows:{format_item_list(errors)}")


def _assign_default_groups(clips: list[Clip], real_paths: list[str]) -> list[Clip]:
    """Gives each clip without a group the group of another segment of its file, or else the file's path."""
    group_by_file = {real_path: clip.group for real_path, clip in zip(real_paths, clips, strict=True) if clip.group}
    return [
        clip if clip.group else dataclasses.replace(clip, group=group_by_file.setdefault(real_path, clip.path))
        for real_path, clip in zip(real_paths, clips, strict=True)
    ]
