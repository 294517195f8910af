"""Validation, distances and neighbour search for matrices with one vector per row, in bounded memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from noisy_sed import limits
from noisy_sed.concurrency import map_threads
from noisy_sed.errors import InputError

_MAX_MAGNITUDE = 1e30  # squares and their sums stay far from float64 overflow
_ELEMENTS_PER_CHUNK = 2**23


def validate_vectors(values: ArrayLike, name: str, dimensions: int | None = None) -> np.ndarray:
    """Converts `values` to a finite float64 matrix `[vector_count, dimensions]`.

    Args:
      values: The vectors, one per row.
      name: What the `InputError` calls `values` if they are invalid.
      dimensions: The required column count, if any.
    """
    try:
        vectors = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: expected a numeric matrix ({error}).") from error
    if vectors.ndim != 2 or vectors.shape[1] == 0:
        raise InputError(f"{name}: expected shape [vectors, dimensions], got {list(vectors.shape)}.")
    check_vectors(vectors, name, lambda row_index: f"{name}, row {row_index}", dimensions)
    return vectors


def check_vectors(vectors: np.ndarray, name: str, locate_row: Callable[[int], str], dimensions: int | None) -> None:
    """Raises an `InputError` if the matrix `vectors` has the wrong width, or a value that cannot be squared.

    Args:
      vectors: Shape `[vector_count, dimensions]`.
      name: The location that an error about the width reports.
      locate_row: Maps a row index to the location that an error about a value reports.
      dimensions: The required column count, if any.
    """
    limits.check_limit(name, vectors.shape[1], limits.MAX_DIMENSIONS, "dimensions")
    if dimensions not in (None, vectors.shape[1]):
        raise InputError(f"{name}: expected {dimensions} dimensions, as in training, got {vectors.shape[1]}.")
    valid_mask = (vectors.max(axis=1) <= _MAX_MAGNITUDE) & (vectors.min(axis=1) >= -_MAX_MAGNITUDE)
    if not valid_mask.all():
        raise InputError(
            f"{locate_row(int(valid_mask.argmin()))}: expected finite values, "
            "got NaN, infinity or a magnitude above 1e30."
        )


def encode_classes(labels: ArrayLike | None, vector_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted classes of `labels`, and the class indices `[vector_count]`. None means a single class."""
    labels = np.zeros(vector_count, int) if labels is None else np.asarray(labels)
    if vector_count == 0 or labels.shape != (vector_count,):
        raise InputError(
            f"Expected at least 1 training vector and one label each, got {vector_count} vectors "
            f"and labels of shape {labels.shape}."
        )
    # Object arrays, as pandas gives, could not be saved without pickle.
    return np.unique(np.array(labels.tolist()) if labels.dtype == object else labels, return_inverse=True)


def find_unique_rows(vectors: np.ndarray, labels: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Deduplicates `vectors`; with `labels`, only within each class.

    Leave-one-out would keep a vector's duplicate, so training vectors would score as far more normal than new ones.

    Returns:
      The row index of each first occurrence, in order, and for every row its index among those.
    """
    indices: dict[tuple[int, object], int] = {}
    pairs = zip(vectors, [None] * len(vectors) if labels is None else labels.tolist(), strict=True)
    inverse = np.array([indices.setdefault((hash(row.tobytes()), label), len(indices)) for row, label in pairs], int)
    return np.unique(inverse, return_index=True)[1], inverse


def iterate_slices(row_count: int, step: int) -> Iterator[slice]:
    """Yields consecutive slices of at most `step` rows that cover `row_count` rows."""
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def iterate_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yields slices that cover `row_count` rows, each short enough that a `[rows, width]` temporary stays small."""
    return iterate_slices(row_count, max(1, _ELEMENTS_PER_CHUNK // max(width, 1)))


def map_chunks(function: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray, width: int) -> np.ndarray:
    """Applies the row-wise `function`, which allocates `width` elements per row, to `vectors` in bounded memory."""
    outputs = [function(vectors[rows]) for rows in iterate_chunks(len(vectors), width)]
    return np.concatenate(outputs) if outputs else function(vectors)


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the squared Euclidean distances `[len(first), len(second)]`, by one matrix product.

    Centre the vectors first, to avoid catastrophic cancellation.
    """
    distances = first @ (-2 * second).T
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    distances += np.einsum("ij,ij->i", second, second)
    return np.maximum(distances, 0, out=distances)


def compute_rbf_kernel(first: np.ndarray, second: np.ndarray, gamma: float) -> np.ndarray:
    """Returns `exp(-gamma * squared distance)`, shape `[len(first), len(second)]`."""
    kernel = compute_squared_distances(first, second)
    kernel *= -gamma
    return np.exp(kernel, out=kernel)


def compute_total_variance(vectors: np.ndarray) -> float:
    """Returns the mean squared distance of `vectors` to their mean, or 1 if all are equal."""
    return float(vectors.var(axis=0).sum()) or 1.0


def compute_class_means(vectors: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Returns the mean of `vectors` for each value of `class_indices`, shape `[class_count, dimensions]`."""
    return np.stack([vectors[class_indices == index].mean(axis=0) for index in range(class_indices.max() + 1)])


def find_nearest_neighbours(
    queries: np.ndarray, references: np.ndarray, neighbour_count: int, skip_first: bool = False
) -> np.ndarray:
    """Finds the nearest references of each query, exactly.

    Args:
      queries: Shape `[query_count, dimensions]`.
      references: Shape `[reference_count, dimensions]`.
      neighbour_count: The number of neighbours, if there are enough references.
      skip_first: Omits the nearest reference, for queries that are among the references.

    Returns:
      Indices into `references`, nearest first, shape `[query_count, neighbour_count]`.
    """
    count = min(neighbour_count + skip_first, len(references))
    # Each group's minimum is cheap, and only the `count` groups with the lowest minima can contain a neighbour.
    group_size = max(1, math.isqrt(len(references) // count))
    group_count = -(-len(references) // group_size)
    # With this extra column, one product gives half the squared distance, minus a constant per query.
    augmented = np.zeros((group_size * group_count, references.shape[1] + 1), np.result_type(queries, references))
    augmented[:, -1] = np.finfo(augmented.dtype).max
    augmented[: len(references), :-1] = -references
    augmented[: len(references), -1] = np.einsum("ij,ij->i", references, references) / 2

    def search_chunk(rows: slice) -> np.ndarray:
        distances = np.pad(queries[rows], [(0, 0), (0, 1)], constant_values=1) @ augmented.T
        group_minima = distances.reshape(len(distances), group_size, group_count).min(axis=1)
        groups = np.argpartition(group_minima, count - 1, axis=1)[:, :count, None]
        candidates = (groups + group_count * np.arange(group_size)).reshape(len(distances), count * group_size)
        order = np.take_along_axis(distances, candidates, 1).argsort(axis=1)
        return np.take_along_axis(candidates, order[:, :count], 1)

    neighbours = map_threads(search_chunk, iterate_chunks(len(queries) or 1, len(augmented)))
    return np.concatenate(neighbours)[:, int(skip_first) :]


def normalise_lengths(vectors: np.ndarray) -> np.ndarray:
    """Scales each row of `vectors` to unit L2 norm. A row of zeros is unchanged."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
