"""Encodes `cleaned.csv`, which is the user's manifest with the cleaned labels, and its embeddings."""

import functools
import io
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from noisy_sed.analysis.audit import Audit
from noisy_sed.analysis.cleaning import CleanedLabels
from noisy_sed.clips import ClipRecord, ManifestRow
from noisy_sed.data.sources.manifest.cells import parse_label
from noisy_sed.data.sources.manifest.columns import is_alias
from noisy_sed.errors import format_item_list
from noisy_sed.features.precomputed import format_embedding_path
from noisy_sed.io import files, tables
from noisy_sed.runs.stored_trial import StoredTrial


def find_manifest_error(clips: Sequence[ClipRecord]) -> str:
    """Returns why a manifest cannot list `clips`, or an empty string if it can."""
    if not all(clip.file for clip in clips):
        return "these clips are records of a data set, and not files."
    if names := [ascii(clip.file) for clip in clips if re.search("[\ud800-\udfff]", f"{clip.file}{clip.label}")]:
        return f"these names are not UTF-8. Rename them, and run the training command again:{format_item_list(names)}"
    return ""


def encode_cleaned_files(
    audit: Audit, labels: CleanedLabels, decided_indices: Container[int], output_directory: Path
) -> dict[str, bytes]:
    """Returns the content of `cleaned.csv`, and for precomputed embeddings of `cleaned.npz` and `cleaned.npy`.

    Args:
      audit: Of a trial whose clips are files.
      labels: Of each clip.
      decided_indices: The clips that a person decided, which become verified.
      output_directory: Paths are relative to it.
    """
    trial = audit.trial
    paths = {index: path for index, path in enumerate(_format_paths(trial, output_directory)) if labels[index]}
    contents = {"cleaned.csv": _encode_manifest(trial, paths, labels, decided_indices)}
    if trial.record.dimensions:
        indices = {
            format_embedding_path(path, trial.clips[index].start_s, trial.clips[index].end_s): index
            for index, path in paths.items()
        }
        np.savez(archive := io.BytesIO(), embeddings=audit.descriptors[list(indices.values())], paths=list(indices))
        np.save(matrix := io.BytesIO(), audit.descriptors[list(paths)])
        contents |= {"cleaned.npz": archive.getvalue(), "cleaned.npy": matrix.getvalue()}
    return contents


def _format_paths(trial: StoredTrial, output_directory: Path) -> Iterator[str]:
    """Yields each clip's path from `output_directory`, or its absolute path if it would not move with the project."""
    base_directory, run_directory = output_directory.resolve(), Path(str(trial.directory.run_directory)).resolve()
    project_directory = next((path for path in base_directory.parents if path in run_directory.parents), base_directory)
    has_absolute_source = files.expand_local_path(trial.config.data.source).is_absolute()
    resolve_directory = functools.cache(Path.resolve)
    for clip in trial.clips:
        file = resolve_directory((given_file := Path(str(clip.file))).parent) / given_file.name
        is_external = (has_absolute_source or Path(clip.path).is_absolute()) and project_directory not in file.parents
        is_absolute = is_external or file.anchor != base_directory.anchor  # which is another drive on Windows
        yield (file if is_absolute else Path(os.path.relpath(file, base_directory))).as_posix()


def _encode_manifest(
    trial: StoredTrial, paths: Mapping[int, str], labels: CleanedLabels, decided_indices: Container[int]
) -> bytes:
    """Returns the manifest's rows of the clips in `paths`. Only the path, the label and `verified` may differ.

    A clip without a stored manifest row, such as that of a directory, gets the standard columns.
    """
    clips = trial.clips
    stored_rows, given_groups = trial.directory.read_manifest_rows(len(clips)), _find_given_groups(clips)
    first_row = next(filter(None, stored_rows), ManifestRow([], [], {}))
    header, column_indices = list(first_row.header), dict(first_row.column_indices)
    label_codes = _find_label_codes([row for row in stored_rows if row])
    column_indices |= {name: header.index(name) for name in label_codes}
    entries = []  # each kept clip's stored cells, and the cells to overwrite by role or column name
    for clip_index, path in paths.items():
        clip, label, stored_row = clips[clip_index], str(labels[clip_index]), stored_rows[clip_index]
        cells = stored_row.cells if stored_row else []
        changes: dict[str, object] = {"path": path}
        if stored_row is None:
            changes |= {name: getattr(clip, name) for name in trial.time_columns}
            changes |= {"label": label, "split": clip.given_split, "group": clip.group * (clip.group in given_groups)}
        if stored_row is None or label != parse_label(cells[column_indices["label"]]):
            changes["label"] = label
            changes |= {name: codes.get(label, "") for name, codes in label_codes.items()}
        # A stored cell that is already true keeps its spelling.
        if (clip.verified and stored_row is None) or (clip_index in decided_indices and not clip.verified):
            changes["verified"] = "true"
        entries.append((cells, changes))
    for role in dict.fromkeys(role for _, changes in entries for role in changes if role not in column_indices):
        column_indices[role] = len(header)
        header.append(role)
    default_cells: list[object] = ["false" if name == "verified" else "" for name in header]
    rows = []
    for cells, changes in entries:
        rows.append(row := [*cells, *default_cells[len(cells) :]])
        for role, value in changes.items():
            row[column_indices[role]] = value
    return tables.encode_rows(header, rows, escape_numbers=False)


def _find_label_codes(rows: Sequence[ManifestRow]) -> dict[str, dict[str, str]]:
    """Returns each label's cell in the columns that only spell the label differently, such as a class number."""
    header, _, column_indices = rows[0] if rows else ([], [], {})
    codes = {}
    for index, name in enumerate(header):
        if index in column_indices.values() or name == "label" or not is_alias(name, "label"):
            continue
        pairs = {(parse_label(row.cells[column_indices["label"]]), row.cells[index]) for row in rows}
        if len(pairs) == len(dict(pairs)) == len({code for _, code in pairs}):
            codes[name] = dict(pairs)
    return codes


def _find_given_groups(clips: Sequence[ClipRecord]) -> set[str]:
    """Returns the groups of `clips` that a manifest must name: all but the default group of one file's segments."""
    members_by_group = defaultdict(list)
    for clip in clips:
        members_by_group[clip.group].append(clip)
    return {
        group
        for group, members in members_by_group.items()
        if len({clip.given_split for clip in members}) == 1  # a named group cannot span splits
        and (len({clip.file for clip in members}) > 1 or all(clip.path != group for clip in members))
    }
