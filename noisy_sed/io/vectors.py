"""Reads and validates vectors from any supported file format."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from noisy_sed import limits
from noisy_sed.errors import InputError
from noisy_sed.io import files, vector_binary, vector_text
from noisy_sed.io.label_files import read_labels
from noisy_sed.io.vector_columns import ColumnOptions, describe_option, match_dimension_names, select_dimension_names
from noisy_sed.io.vector_validation import ParsedVectors, check_ids, check_vector_limits, validate_labels
from noisy_sed.linalg.arrays import check_vectors

_CLASS_FILE_SUFFIXES = (".ivec", ".vec", ".ark", ".npy", ".npz", ".csv", ".tsv", ".txt")
_IGNORED_STEMS = ("readme", "license", "licence")


@dataclasses.dataclass(frozen=True)
class VectorSet:
    """Vectors with unique ids, and optional labels."""

    ids: list[str]
    vectors: np.ndarray  # float64, [len(ids), dimensions]
    labels: np.ndarray | None = None  # strings, [len(ids)]
    dimension_names: list[str] | None = None  # from a header

    def compute_fingerprint(self) -> str:
        """Returns the shape and a digest of the content, whatever the file format. Run directories store it."""
        digest = hashlib.sha256(np.ascontiguousarray(self.vectors).data)
        digest.update(json.dumps([self.ids, None if self.labels is None else self.labels.tolist()]).encode())
        return f"{len(self.ids)} vectors of {self.vectors.shape[1]}, {digest.hexdigest()[:16]}"


def read_vectors(
    path: str | os.PathLike[str],
    labelled: bool = False,
    dimensions: int | None = None,
    label_file: str | os.PathLike[str] | None = None,
    *,
    id_column: str = "",
    label_column: str = "",
    dimension_columns: Sequence[str] = (),
    ignored_columns: Sequence[str] = (),
    dimension_names: Sequence[str] | None = None,
) -> VectorSet:
    """Reads NIST's layout, CSV or TSV, `.npy`, `.npz`, a Kaldi archive, or a directory of one file per class.

    Args:
      path: The file or directory. Vectors without ids get their row index, from 0.
      labelled: Requires a label for every vector. Otherwise labels are not read.
      dimensions: The required vector size.
      label_file: A file of ids and labels, such as Kaldi's `utt2lang`, to read the labels from.
      id_column: A table's column of ids: its name, or its number from 1 if there is no header.
      label_column: The column of labels, in `label_file` if that is given.
      dimension_columns: The columns of the vector. `*` matches any text. All other columns are ignored.
      ignored_columns: Columns that have no role, with the same wildcard.
      dimension_names: Those of the training set. Named columns must be the same, and are put in this order.

    Returns:
      The ids, the float64 vectors and the labels, in file order.
    """
    path = files.expand_local_path(path)
    patterns = ([names] if isinstance(names, str) else names for names in (dimension_columns, ignored_columns))
    has_label_column = labelled and label_file is None and not path.is_dir()
    options = ColumnOptions(
        id_column, label_column, next(patterns), next(patterns), has_label_column, dimensions, dimension_names
    )
    parsed = _read_directory(path, options) if path.is_dir() else _read_file(path, options)
    ids = parsed.ids or [str(row_index) for row_index in range(len(parsed.locations))]
    hint = f" If a table's column is not the id, name the right one in {describe_option('id')}, or ignore it likewise."
    check_ids(ids, parsed.locations, hint)
    labels = None
    if label_file is not None:
        labels = read_labels(files.expand_local_path(label_file), ids, label_column=label_column)
    elif labelled and parsed.labels is None:
        raise InputError(
            f"{path} has no labels. Call their column 'label', name it in {describe_option('label')}, "
            "or pass a file of ids and labels (data.train_labels, or label_file in Python)."
        )
    elif labelled:
        labels = validate_labels(parsed.labels or [], parsed.locations)
    return VectorSet(ids, parsed.vectors, labels, parsed.dimension_names)


def _read_file(path: Path, options: ColumnOptions) -> ParsedVectors:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    limits.check_limit(path, path.stat().st_size, limits.MAX_TABLE_BYTES, "bytes")
    suffix = path.suffix.lower()
    if suffix == ".scp":
        raise InputError(f"{path} is a Kaldi script file, which can contain shell commands. Pass the .ark file.")
    if suffix == ".npy":
        parsed = vector_binary.read_npy(path)
    elif suffix == ".npz":
        parsed = vector_binary.read_npz(path)
    elif vector_binary.is_kaldi_binary(path):
        parsed = vector_binary.read_kaldi(path)
    else:
        parsed = vector_text.read_text(path, options)
    if (order := match_dimension_names(path, parsed.dimension_names, options.dimension_names)) is not None:
        parsed = dataclasses.replace(
            parsed, vectors=parsed.vectors.take(order, axis=1), dimension_names=list(options.dimension_names or ())
        )
    check_vectors(parsed.vectors, parsed.locations[0], parsed.locations.__getitem__, options.dimension_count)
    return parsed


def _read_directory(directory: Path, options: ColumnOptions) -> ParsedVectors:
    locations: list[str] = []
    ids, labels, matrices = [], [], []
    for path in filter(_is_class_file, sorted(directory.iterdir())):
        parsed = _read_file(path, options)
        if len(set(parsed.labels or ()) - {path.stem}) > 1:
            raise InputError(
                f"{directory}: expected one file per class, but {path.name} has several labels. "
                "Pass a file instead of the directory."
            )
        vector_count, dimensions = parsed.vectors.shape
        names = select_dimension_names([options.dimension_names, parsed.dimension_names])
        options = dataclasses.replace(options, dimension_count=dimensions, dimension_names=names)
        check_vector_limits(path, len(locations) + vector_count, dimensions)
        locations += parsed.locations
        ids += parsed.ids or [f"{path.stem}_{row_index}" for row_index in range(vector_count)]
        labels += [path.stem] * vector_count
        matrices.append(parsed.vectors)
    if not matrices:
        raise InputError(f"{directory} contains no file with one of the suffixes {', '.join(_CLASS_FILE_SUFFIXES)}.")
    return ParsedVectors(locations, np.concatenate(matrices), ids, labels, names)


def _is_class_file(path: Path) -> bool:
    return (
        path.suffix.lower() in _CLASS_FILE_SUFFIXES
        and not path.name.startswith(".")
        and path.stem.lower() not in _IGNORED_STEMS
    )
