"""Exact KSE on an accelerator: batches classes and queries into a few compiled shapes, and checks each shape.

The device's distances are more precise than float64. Where two are so close that `cdist`'s rounding decides their order
or ties them, the score is NaN here, and the caller computes it on the CPU. So every platform gives the same bits.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from noisy_sed.concurrency import map_threads
from noisy_sed.linalg.arrays import iterate_slices
from noisy_sed.openset.ks import device_kernels, fixed_point, kernels, self_check
from noisy_sed.ops.backend import get_platform

# Each compiled shape: the maximum class size, the block size, and the classes and queries per call.
_SHAPES = (
    (64, 64, 32, 1024),
    (160, 160, 16, 1024),
    (320, 320, 10, 1024),
    (1024, 256, 4, 1024),
    (4096, 256, 1, 1024),
    (10_240, 256, 1, 256),
)
_DIMENSION_MULTIPLE = 32
_QUERY_ELEMENTS_PER_CHUNK = 2**24
_MIN_RANGE = 1e-100  # far below this, `cdist` underflows, which the margin does not cover
_CHECK_CLASS_SIZE = 300  # enough for two blocks, and for sums above `SUM_SHIFT` bits


class Members(Protocol):
    """A class: its float64 vectors, and their maximum distance from one point."""

    members: np.ndarray
    radius: float


class Shape(NamedTuple):
    """The sizes that determine a compiled program."""

    padded_size: int
    block_size: int
    class_count: int
    query_count: int
    dimensions: int


class Scores(NamedTuple):
    """KSE, as two arrays of shape `[query_count, class_count]`."""

    values: np.ndarray  # NaN where the CPU must compute the score
    lower_bounds: np.ndarray


@dataclasses.dataclass
class _CheckClass:
    members: np.ndarray
    radius: float


unpack_digits = jax.jit(fixed_point.unpack_digits)
build_tables = jax.jit(device_kernels.build_tables, static_argnames="block_size")


@functools.partial(jax.jit, static_argnames="one_sided")
def sum_statistics(
    queries: jax.Array,
    members: jax.Array,
    sizes: jax.Array,
    tables: device_kernels.Table,
    margins: jax.Array,
    one_sided: bool,
) -> jax.Array:
    """Maps `sum_without_ties` over classes, or `sum_left_out` if `queries` is the index of a block's first member."""
    kernel = device_kernels.sum_without_ties if np.ndim(queries) else device_kernels.sum_left_out

    def sum_class(class_index: jax.Array, digits: jax.Array, size: jax.Array, margin: jax.Array) -> jax.Array:
        return kernel(queries, digits, size, tables._replace(class_index=class_index), margin, one_sided)

    return jax.vmap(sum_class)(jnp.arange(len(sizes), dtype=jnp.int32), members, sizes, margins)


def select_shapes(class_sizes: Sequence[int], dimensions: int) -> dict[Shape, list[int]]:
    """Returns the compiled shapes for `class_sizes`, each with the indices of its classes."""
    groups: dict[tuple[int, int, int, int], list[int]] = {}
    for class_index, size in enumerate(class_sizes):
        groups.setdefault(next(shape for shape in _SHAPES if size <= shape[0]), []).append(class_index)
    dimensions += -dimensions % _DIMENSION_MULTIPLE
    return {
        Shape(padded_size, block_size, class_count if len(class_sizes) > 1 else 1, query_count, dimensions): indices
        for (padded_size, block_size, class_count, query_count), indices in groups.items()
    }


def compute_scores(classes: Sequence[Members], queries: np.ndarray, one_sided: bool) -> Scores:
    """Scores `queries` against `classes`. All values are NaN without an accelerator that passes its self-check."""
    values, lower_bounds = np.full((len(queries), len(classes)), np.nan), np.zeros((len(queries), len(classes)))
    for shape, indices in _select_verified_shapes(classes, one_sided, is_left_out=False).items():
        group = [classes[index] for index in indices]
        sizes = np.array([[len(entry.members)] for entry in group])
        for rows in iterate_slices(len(queries), max(shape.query_count, _QUERY_ELEMENTS_PER_CHUNK // shape.dimensions)):
            scores, near_tie_counts = _run_programs(shape, group, queries[rows], one_sided)
            values[rows, indices] = np.where(near_tie_counts, np.nan, scores).T
            # Moving one distance changes F_A by at most 1 / size. The factor 2 covers the rounding of this bound.
            lower_bounds[rows, indices] = (scores - 2 * near_tie_counts / sizes).T
    return Scores(values, lower_bounds)


def compute_left_out_scores(classes: Sequence[Members], one_sided: bool) -> list[np.ndarray | None]:
    """Returns the leave-one-out KSE of each class's members, or None for a class that the CPU must compute."""
    results: list[np.ndarray | None] = [None] * len(classes)
    for shape, indices in _select_verified_shapes(classes, one_sided, is_left_out=True).items():
        outputs = _run_programs(shape, [classes[index] for index in indices], None, one_sided)
        for index, scores, near_tie_counts in zip(indices, *outputs, strict=True):
            size = len(classes[index].members)
            results[index] = None if near_tie_counts[:size].any() else scores[:size]
    return results


def _select_verified_shapes(classes: Sequence[Members], one_sided: bool, is_left_out: bool) -> dict[Shape, list[int]]:
    dimensions = classes[0].members.shape[1]
    if get_platform() == "cpu" or dimensions > fixed_point.MAX_DIMENSIONS:
        return {}
    kernels.put_on_cpu(())  # so that a missing CPU back end is reported for all data, and not only for near ties
    shapes = select_shapes([len(entry.members) for entry in classes], dimensions)
    programs = [(shape, one_sided, is_left_out) for shape in shapes]
    is_verified = all(self_check.verify_program(key, functools.partial(_check_programs, *key)) for key in programs)
    return shapes if is_verified else {}


def _check_programs(shape: Shape, one_sided: bool, is_left_out: bool) -> bool:
    """Returns whether the programs of `shape` reproduce NumPy's scores on a small class, and detect its ties."""
    rng, size = np.random.default_rng(0), min(_CHECK_CLASS_SIZE, shape.padded_size - 1)
    members = rng.normal(size=(size, shape.dimensions)) * rng.uniform(0.5, 1.5, (size, 1))
    if is_left_out:
        queries, tied_members, columns = None, members[[0, 0, 1, 2]], np.linspace(0, size - 1, 8).astype(int)
        expected = np.concatenate(
            [self_check.compute_reference_scores(members[[i]], np.delete(members, i, 0), one_sided) for i in columns]
        )
    else:
        # From the centre, whose gaps have the opposite sign, to far outside. float32 could not rank the last four.
        queries = rng.normal(size=(8, shape.dimensions)) * np.array([0, 0.3, 0.6, 0.8, 1, 1.2, 2, 1e6])[:, None]
        queries, tied_members = np.vstack([queries, members[:4] * (1 + 1e-9)]), queries[:4]
        columns = np.arange(shape.query_count)
        expected = self_check.compute_reference_scores(queries, members, one_sided)[columns % len(queries)]
        queries = queries[columns % len(queries)]
    # The two classes alternate, in both orders, so that a look-up in another class's table is detected.
    pair = [_CheckClass(vectors, np.linalg.norm(vectors, axis=1).max()) for vectors in (members, tied_members)]
    outputs: tuple[list[np.ndarray], list[np.ndarray]] = [], []
    for first_index in range(2):
        indices = (first_index + np.arange(shape.class_count)) % 2
        output = np.stack(_run_programs(shape, [pair[index] for index in indices], queries, one_sided), axis=1)
        for index, class_output in zip(indices, output, strict=True):
            outputs[index].append(class_output[:, np.arange(4) if index else columns])
    (scores, near_tie_counts), (_, tie_counts) = (np.stack(output, axis=1) for output in outputs)
    near_tie_mask = near_tie_counts > 0  # a few can occur by chance
    is_exact = (near_tie_mask | (scores == expected)).all() and near_tie_mask.mean() < 0.2
    # Each of the 4 tied members ties in its 3 distances to the others or, left out, in the 2 that a duplicate repeats.
    return bool(is_exact and (tie_counts == (2 if is_left_out else 3)).all())


def _run_programs(
    shape: Shape, classes: Sequence[Members], queries: np.ndarray | None, one_sided: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns scores and counts of near ties, both `[class_count, query_count]`.

    If `queries` is None, the queries are each class's members, left out and padded.
    """
    sizes = np.array([len(entry.members) for entry in classes])
    diameters = np.array([2 * entry.radius for entry in classes])
    # A query that is clipped to this range is still farther from every member than any class's diameter.
    magnitude = max(float(np.abs(entry.members[0]).max()) for entry in classes) + diameters.max()
    exponent = math.frexp(max(1.125 * (magnitude + diameters.max()), _MIN_RANGE))[1]
    margins = _compute_margins(diameters * 2.0 ** (fixed_point.MAGNITUDE_BITS - exponent), shape.dimensions)

    def encode_vectors(matrices: Sequence[np.ndarray], leading_shape: tuple[int, ...]) -> np.ndarray:
        words = np.zeros((*leading_shape, shape.dimensions), np.int64)
        for matrix, output in zip(matrices, words.reshape(-1, *words.shape[-2:]), strict=False):
            fixed_point.encode_on_host(matrix, exponent, output)
        return words.view(np.uint32)

    batches: Sequence[jax.Array | np.int32] = list(np.arange(0, sizes.max(), shape.block_size, dtype=np.int32))
    if queries is not None:
        encoded = map_threads(
            lambda rows: encode_vectors([queries[rows]], (shape.query_count,)),
            iterate_slices(len(queries), shape.query_count),
        )
        batches = [unpack_digits(jax.device_put(words)) for words in encoded]

    def launch_group(rows: slice) -> list[list[jax.Array]]:
        words = encode_vectors([entry.members for entry in classes[rows]], (shape.class_count, shape.padded_size))
        padding = (0, shape.class_count - len(classes[rows]))
        words, group_sizes, group_margins = jax.device_put(
            (words, np.pad(sizes[rows], padding).astype(np.int32), np.pad(margins[rows], padding))
        )
        members, sums = unpack_digits(words), []
        for start in np.arange(0, sizes[rows].max(), shape.block_size, dtype=np.int32):
            tables = build_tables(members, group_sizes, start, shape.block_size)
            sums.append([sum_statistics(b, members, group_sizes, tables, group_margins, one_sided) for b in batches])
        return sums

    def collect_sums(sums: list[list[jax.Array]]) -> np.ndarray:
        return np.concatenate(np.sum(jax.device_get(sums), axis=0, dtype=np.int64), axis=-1)

    # The host encodes the next group while the device scores this one. Waiting for the previous group bounds the
    # device memory that queued calls hold.
    totals, pending = [], []
    for rows in iterate_slices(len(classes), shape.class_count):
        pending.append(launch_group(rows))
        if len(pending) > 1:
            totals.append(collect_sums(pending.pop(0)))
    totals.append(collect_sums(pending.pop()))
    high, low, near_tie_counts = np.concatenate(totals)[: len(classes)].swapaxes(0, 1)
    n = sizes[:, None] - (queries is None)
    scores = ((high << device_kernels.SUM_SHIFT) + low) / np.maximum(n**2 * (n - 1), 1)
    if magnitude < _MIN_RANGE:
        near_tie_counts[:] = n
    columns = slice(None if queries is None else len(queries))
    return scores[:, columns], near_tie_counts[:, columns]


def _compute_margins(diameters: np.ndarray, dimensions: int) -> np.ndarray:
    """Returns the difference of two keys above which `cdist` orders them alike. `diameters` are in fixed point."""
    truncation_error = 4 * math.sqrt(dimensions) * diameters + 4 * dimensions
    cdist_error = (dimensions + 16) * np.finfo(np.float64).eps / 2 * diameters**2
    return (2 * (truncation_error + cdist_error) / 2**fixed_point.TRUNCATED_BITS + 2).astype(np.uint32)
