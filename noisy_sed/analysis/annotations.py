"""Reads a reviewer's decisions and added columns from `audit.csv`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from noisy_sed.clips import ClipRecord
from noisy_sed.data.sources.manifest.cells import parse_seconds
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.io import tables
from noisy_sed.labels import casefold_label, normalise_label

KEEP, DROP = "action:keep", "action:drop"
CLASS_PREFIX = "class:"
_GENERATED_COLUMNS = {"path", "start_s", "end_s", "label", "suggested_label", "kind", "score", "split", "duplicate_of"}


class ReviewerAnnotations(NamedTuple):
    """The dicts are by clip index."""

    columns: list[str]  # `decision`, and any that the reviewer added
    cells: dict[int, dict[str, str]]  # the non-empty cells of those columns
    line_numbers: dict[int, int]  # of `cells`
    listed_rows: dict[int, tuple[int, str]]  # the line number and label of each clip that still has a row


def read_annotations(path: Path, clips: Sequence[ClipRecord]) -> ReviewerAnnotations:
    """Reads `path`, if it exists. Rows may be sorted or deleted, but an annotated row must match one of `clips`."""
    indices_by_key = defaultdict(list)
    for clip_index, clip in enumerate(clips):
        if clip.split != "test":
            indices_by_key[_create_row_key(clip.path, clip.start_s, clip.end_s)].append(clip_index)
    records = tables.read_records(path, ("path", "decision")) if path.exists() else []
    columns = [name for name in (records[0][1] if records else ["decision"]) if name and name not in _GENERATED_COLUMNS]
    annotations, errors = ReviewerAnnotations(columns, {}, {}, {}), []
    for line_number, row in records:
        try:
            key = _create_row_key(
                row["path"], *(parse_seconds(row.get(name, ""), name) for name in ("start_s", "end_s"))
            )
        except ValueError as error:
            errors.append(f"line {line_number}: {error}")
            continue
        annotations.listed_rows.update(dict.fromkeys(indices_by_key[key], (line_number, row.get("label", ""))))
        if not (cells := {name: row[name] for name in columns if row[name]}):
            continue
        if not indices_by_key[key]:
            errors.append(f"line {line_number}: {row['path']} is not a training or validation clip of this run.")
        for clip_index in indices_by_key[key]:
            previous_cells = annotations.cells.get(clip_index, {})
            if any(previous_cells.get(name, cell) != cell for name, cell in cells.items()):
                previous_line = annotations.line_numbers[clip_index]
                errors.append(f"lines {previous_line} and {line_number} disagree about {row['path']}.")
            annotations.cells[clip_index], annotations.line_numbers[clip_index] = previous_cells | cells, line_number
    if errors:
        details = format_item_list(dict.fromkeys(errors))
        raise InputError(f"{path} is unchanged, since rewriting it would lose annotations:{details}")
    return annotations


def check_labels_unedited(path: Path, clips: Sequence[ClipRecord], annotations: ReviewerAnnotations) -> None:
    """Raises an `InputError` if `annotations` from `path` change the `label` of one of `clips` without a decision.

    Only another class counts as an edit, since a spreadsheet may itself rewrite a label such as 007.
    """
    classes = {casefold_label(clip.label) for clip in clips}
    if edits := [
        f"line {line_number}: {clips[index].label!r} became {label!r}"
        for index, (line_number, label) in annotations.listed_rows.items()
        if casefold_label(clips[index].label) != casefold_label(label) in classes
        and "decision" not in annotations.cells.get(index, {})
    ]:
        raise InputError(f"In {path}, only the column `decision` is read. Enter these there:{format_item_list(edits)}")


def parse_decisions(path: Path, annotations: ReviewerAnnotations, classes: Sequence[str]) -> dict[int, str]:
    """Returns `KEEP`, `DROP`, or `CLASS_PREFIX` and one of `classes`, by clip index. `path` is for error messages."""
    decisions_by_text = defaultdict(set)
    for decision in (KEEP, DROP, *(CLASS_PREFIX + name for name in classes)):
        for spelling in (decision, decision.partition(":")[2]):
            decisions_by_text[casefold_label(spelling)].add(decision)
    decisions, errors = {}, []
    for clip_index, cells in annotations.cells.items():
        if text := cells.get("decision"):
            location = f"line {annotations.line_numbers[clip_index]}: {text!r}"
            match sorted(decisions_by_text[casefold_label(text)]):
                case [decision]:
                    decisions[clip_index] = decision
                case []:
                    errors.append(f"{location} is not keep, drop or a class.")
                case candidates:
                    errors.append(f"{location} could be {' or '.join(candidates)}. Enter one of those.")
    if errors:
        raise InputError(f"Cannot apply {path}:{format_item_list(errors)}\nThe classes are:{format_item_list(classes)}")
    return decisions


def _create_row_key(path: str, start_s: float | None, end_s: float | None) -> tuple[str, float, float]:
    """Identifies a clip by what a spreadsheet preserves."""
    path = path.strip().encode(errors="backslashreplace").decode()
    return normalise_label(path).replace("\\", "/"), round(start_s or 0, 3), round(end_s or -1, 3)
