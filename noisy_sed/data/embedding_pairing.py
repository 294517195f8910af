"""Pairs the clips of a source with the vectors of `data.embeddings`: by path or, with checks, by row."""

import dataclasses
import hashlib
import json
import logging
import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from noisy_sed.clips import Clip, Source
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.features.precomputed import format_embedding_path, hash_vector, read_embeddings
from noisy_sed.io import files
from noisy_sed.labels import normalise_label
from noisy_sed.linalg.arrays import normalise_lengths

logger = logging.getLogger(__name__)

_HINT = "An .npz file is matched by path: np.savez(FILE, embeddings=vectors, paths=paths), with one path per vector."
_MAX_TESTED_ROWS, _MIN_TESTED_ROWS = 2000, 24
_MAX_EXCLUDED_NEIGHBOURS, _RIDGE = 8, 1.0
_MIN_Z_SCORE, _MIN_CORRELATION = 3.5, 0.05


def attach_embeddings(source: Source, file_name: str, cache_directory: Path) -> Source:
    """Returns `source` with a vector for each clip.

    Args:
      source: The clips.
      file_name: A .npy or .npz file. Without paths it is matched by row, which needs a manifest.
      cache_directory: Records the order of the clips that such a file was first used with.
    """
    paths, vectors = _read_with_paths(files.expand_local_path(file_name))
    names = [_normalise_path(format_embedding_path(clip.path, clip.start_s, clip.end_s)) for clip in source.clips]
    if paths:
        row_indices = {_normalise_path(path): index for index, path in enumerate(paths)}
        if missing_names := [name for name in names if name not in row_indices]:
            raise InputError(
                f"{file_name} has paths such as {paths[0]!r}, but none for:{format_item_list(missing_names)}"
            )
        vectors = vectors[[row_indices[name] for name in names]]
    elif not source.clips[0].manifest_row:
        raise InputError(f"{source.name} has no row order to match {file_name} by. Use a manifest. {_HINT}")
    elif len(vectors) != len(names):
        raise InputError(
            f"{file_name} has {len(vectors):,} vectors, but {source.name} has {len(names):,} rows. {_HINT}"
        )
    else:
        _check_row_order(source, names, file_name, vectors, cache_directory)
    clips = [dataclasses.replace(clip, vector=vector) for clip, vector in zip(source.clips, vectors, strict=True)]
    return dataclasses.replace(source, name=f"{source.name} as {file_name}", clips=clips, has_reference_results=False)


def agrees_beyond_chance(vectors: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether kernel ridge regression predicts the class indices `labels` from the other rows of `vectors`.

    Adjacent rows are left out together. They are often takes of one recording, which any sorted labels would match.
    """
    target_matrix = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    targets, centred = target_matrix - target_matrix.mean(0), vectors - vectors.mean(0)
    centred = normalise_lengths(centred / (centred.std(0) + 1e-30))
    kernel = np.exp(2 * (centred @ centred.T).astype(float) - 2)
    kernel += kernel.mean() - kernel.mean(0) - kernel.mean(1, keepdims=True)
    weights = -np.linalg.inv(kernel + _RIDGE * np.eye(len(labels)))  # row i weights the labels that predict label i
    rows, radius = np.arange(len(labels)), min(np.median(np.bincount(labels)) // 4, _MAX_EXCLUDED_NEIGHBOURS)
    mask = abs(rows[:, None] - rows) > radius
    weights, same_class = (weights - weights[mask].mean()) * mask, targets @ targets.T * mask
    # Under the null hypothesis, the pairs of rows contribute independently, and each is counted twice.
    z_score = (weights * same_class).sum() / (np.sqrt(2 * np.square(weights * same_class).sum()) + 1e-30)
    correlation = np.corrcoef((weights @ targets).ravel(), targets.ravel())[0, 1]
    return bool(z_score > _MIN_Z_SCORE and correlation > _MIN_CORRELATION)


def _read_with_paths(path: Path) -> tuple[list[str], np.ndarray]:
    """Reads `path`, or the .npz file beside it if that has the same vectors with paths, as the audit writes it."""
    paths, vectors = read_embeddings(path)
    if not paths and path.name == "cleaned.npy" and (archive_path := path.with_suffix(".npz")).is_file():
        archive_paths, archive_vectors = read_embeddings(archive_path)
        if set(map(bytes, archive_vectors)) == set(map(bytes, vectors)):
            return archive_paths, archive_vectors
    return paths, vectors


def _normalise_path(path: str) -> str:
    return posixpath.normpath(normalise_label(path).replace("\\", "/"))


def _check_row_order(source: Source, names: Sequence[str], file_name: str, vectors: np.ndarray, cache: Path) -> None:
    """Raises an `InputError` if the rows of `source`, with `names`, are evidently not in the order of `vectors`."""

    def hash_value(value: object) -> str:
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

    record_path = cache / "row_orders" / hash_value([hash_vector(vectors), sorted(names)])
    is_recorded, order_hash = record_path.exists(), hash_value(names)
    if is_recorded and record_path.read_bytes().decode() != order_hash:
        raise InputError(
            f"{file_name} has no paths, so it is matched by row, but it was used before with the rows of {source.name} "
            f"in another order. Restore that order or, if it was the wrong one, delete {record_path}. {_HINT}"
        )
    indices = _sample_rows(source.clips)
    labels = np.unique([source.clips[index].label for index in indices], return_inverse=True)[1]
    if len(indices) >= _MIN_TESTED_ROWS and labels.any() and not agrees_beyond_chance(vectors[indices], labels):
        raise InputError(
            f"{file_name} has no paths, so it is matched by row, but the labels of {source.name} agree with its "
            f"vectors only at chance. The rows have probably been sorted or shuffled. {_HINT}"
        )
    if is_recorded:
        return
    if np.count_nonzero(np.diff(labels)) == labels.max(initial=0):
        logger.warning(
            f"{source.name} is sorted by label, so only you can tell that {file_name} has its classes in that order. "
            + _HINT
        )
    files.write_text(record_path, order_hash)


def _sample_rows(clips: Sequence[Clip]) -> np.ndarray:
    """Returns the sorted indices of clips outside the test split. Of many classes, it takes enough clips of fewer."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.flatnonzero([clip.split != "test" for clip in clips]))
    _, labels, sizes = np.unique([clips[index].label for index in indices], return_inverse=True, return_counts=True)
    if len(indices) > _MAX_TESTED_ROWS:
        indices = indices[np.isin(labels, np.argsort(-sizes, kind="stable")[: _MAX_TESTED_ROWS // 20])]
    return np.sort(indices[:_MAX_TESTED_ROWS])
