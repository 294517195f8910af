"""Exact KSE against one class, and its implementation for the CPU. `device` has that for accelerators.

The members' ECDFs do not depend on the query, so they are tabulated, as integer counts, at every distance between two
members (the pool). A query then costs one look-up per distance, a row gather and a maximum. The table takes two bits
per count but is cubic in the class size, so a large class is processed in blocks of members.

Distances are float64, and the compiled kernels receive only their ranks. So ties are resolved as they are by
`scipy.spatial.distance.cdist`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist, pdist, squareform

from noisy_sed import limits
from noisy_sed.concurrency import map_threads
from noisy_sed.errors import InputError
from noisy_sed.linalg.arrays import compute_squared_distances, iterate_slices, validate_vectors
from noisy_sed.openset.ks import device, fixed_point, kernels, traced
from noisy_sed.ops.backend import get_platform

_MAX_CLASS_SIZE = 10_000
# Each compiled shape: the maximum class size, and the table's column and row counts.
# The row count times the class size must stay below 2**32, since the kernel sums in uint32.
_SHAPES = (
    (64, 64, 2048),
    (160, 160, 12_800),
    (320, 320, 51_200),
    (1024, 256, 2**18),
    (4096, 96, 3 * 2**17),
    (10_240, 80, 3 * 2**17),
)
_QUERIES_PER_CALL = 256
_DISTANCES_PER_CHUNK = 2**23
_GRID_CELLS_PER_DISTANCE, _LINEAR_SEARCH_STEPS = 4, 3
_FLOAT64_EPS = float(np.finfo(np.float64).eps)

type _Table = tuple[jax.Array, jax.Array]


def kse(queries: ArrayLike, members: ArrayLike, *, one_sided: bool = False) -> np.ndarray:
    """Computes the Kolmogorov-Smirnov outlier score of each query against one class.

    With `A` the Euclidean distances from a query to the members, and `B_j` those from member j to the other members,
    it is the mean over j of `sup |F_A - F_Bj|`. Reconstructed from the talk of Behravan, Kinnunen and Hautamäki (2016).

    Args:
      queries: Shape `[query_count, dimensions]`.
      members: The class, shape `[member_count, dimensions]`, with at least 2 rows.
      one_sided: Uses `sup (F_Bj - F_A)`, which counts only distances that are too large.

    Returns:
      float64 scores from 0 to 1, shape `[query_count]`. Higher is more anomalous. If an argument is traced, as under
      `jit` or `vmap`, they are a JAX array in JAX's precision, with NaN for invalid values.
    """
    if isinstance(queries, jax.core.Tracer) or isinstance(members, jax.core.Tracer):
        return _compute_traced_scores(jnp.asarray(queries), jnp.asarray(members), one_sided)
    members = validate_vectors(members, "members")
    scorer = ClassScorer(members, one_sided)
    queries = validate_vectors(queries, "queries", members.shape[1])
    with jax.core.eval_context():  # constants under a caller's `jit` are scored at once
        scores = device.compute_scores([scorer], queries, one_sided).values[:, 0]
        return scorer.fill_scores(scores, queries, map_threads)


def compute_left_out_scores(scorers: Sequence[ClassScorer]) -> list[np.ndarray]:
    """Returns the leave-one-out KSE of each class's members. The CPU computes the classes that the device does not."""
    for scorer in scorers:
        scorer.check_left_out_size()
    device_scores = device.compute_left_out_scores(scorers, scorers[0].one_sided)
    return [
        scorer.left_out_scores if scores is None else scores
        for scorer, scores in zip(scorers, device_scores, strict=True)
    ]


def _compute_traced_scores(queries: jax.Array, members: jax.Array, one_sided: bool) -> Any:
    if queries.ndim != 2 or members.ndim != 2 or not queries.shape[1] == members.shape[1] > 0:
        raise InputError(
            "Expected queries and members of shape [vectors, dimensions] with equal dimensions, "
            f"got {list(queries.shape)} and {list(members.shape)}."
        )
    limits.check_limit("members", members.shape[1], fixed_point.MAX_DIMENSIONS, "dimensions")
    _check_class_size(len(members), "The class")
    dtype = jnp.result_type(queries, members, jnp.float32)
    queries, members = jax.lax.stop_gradient((queries.astype(dtype), members.astype(dtype)))
    with jax.core.eval_context():
        is_usable = get_platform() == "cpu" or traced.verify_device(one_sided)
    if is_usable:
        return traced.compute_scores(queries, members, one_sided)

    def score_on_host(queries: ArrayLike, members: ArrayLike) -> np.ndarray:
        return kse(queries, members, one_sided=one_sided).astype(dtype)

    result = jax.ShapeDtypeStruct((len(queries),), dtype)
    return jax.pure_callback(score_on_host, result, queries, members, vmap_method="sequential")


def _check_class_size(size: int, name: str) -> None:
    if size < 2:
        raise InputError(
            f"{name} has {size} vector{'' if size else 's'}, and KSE requires at least 2, since "
            "it compares distances within the class. Add vectors, or use another detector."
        )
    limits.check_limit(name, size, _MAX_CLASS_SIZE, "vectors", "For KSE, subsample it with max_members.")


@dataclasses.dataclass
class _Block:
    """The distances from a contiguous range of members to all other members, with each pair once."""

    members: slice
    pool: np.ndarray  # the distances, sorted
    pairs: np.ndarray  # [2, len(pool)]: the two member indices of each distance

    def build_table(self, column_count: int, row_count: int) -> _Table:
        """Returns the `table` argument of `kernels.sum_statistics`."""
        columns = self.pairs - self.members.start
        sides, ranks = np.nonzero((columns >= 0) & (self.pairs < self.members.stop))
        word, bit = np.divmod(ranks, kernels.WORD_BITS)
        bits = np.zeros((row_count // kernels.WORD_BITS, column_count), np.uint16)
        np.add.at(bits.ravel(), word * column_count + columns[sides, ranks], (1 << bit).astype(np.uint16))
        counts = np.bitwise_count(bits).astype(np.uint16)
        # No count exceeds 16 bits, so one 64-bit sum covers four columns.
        return kernels.put_on_cpu((counts.view(np.uint64).cumsum(axis=0).view(np.uint16) - counts, bits))

    def rank_pairs(self, class_size: int) -> np.ndarray:
        """Returns the pool index of each distance, shape `[class_size, block size]`."""
        ranks = np.zeros((class_size, self.members.stop - self.members.start), np.int32)
        for first, second in (self.pairs, self.pairs[::-1]):
            block_mask = (first >= self.members.start) & (first < self.members.stop)
            ranks[second[block_mask], first[block_mask] - self.members.start] = np.flatnonzero(block_mask)
        return ranks


class _Ranker:
    """`searchsorted` in a fixed pool, several times faster: a uniform grid gives an index at or near the result."""

    def __init__(self, pool: np.ndarray) -> None:
        self._pool = np.append(pool, np.inf)
        self._cell_count = _GRID_CELLS_PER_DISTANCE * len(pool)
        self._scale = self._cell_count / max(pool[-1] - pool[0], 1e-200)
        cell_sizes = np.bincount(self._find_cells(pool), minlength=self._cell_count + 1)
        self._cell_starts = (cell_sizes.cumsum() - cell_sizes).astype(np.int32)

    def compute_ranks(self, values: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        """Returns `np.searchsorted(pool, values, side)`."""
        flat_values, precedes = values.ravel(), np.less if side == "left" else np.less_equal
        ranks = self._cell_starts.take(self._find_cells(flat_values))
        ranks += precedes(self._pool.take(ranks), flat_values)
        pending = np.flatnonzero(precedes(self._pool.take(ranks), flat_values))
        for _ in range(_LINEAR_SEARCH_STEPS):
            ranks[pending] += 1
            pending = pending[precedes(self._pool[ranks[pending]], flat_values[pending])]
        ranks[pending] = np.searchsorted(self._pool, flat_values[pending], side)
        return ranks.reshape(values.shape)

    def compute_approximate_ranks(self, values: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the left ranks of `values`, and a mask of the rows with a value within `margin` of the pool."""
        ranks = self.compute_ranks(values - margin, "left")
        return ranks, (self._pool.take(ranks) <= values + margin).any(axis=1)

    def _find_cells(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self._pool[0]) * self._scale, 0, self._cell_count).astype(np.intp)


class ClassScorer:
    """Computes KSE against one class on the CPU. All arrays are float64 and already validated.

    Args:
      members: Shape `[size, dimensions]`.
      one_sided: As in `kse`.
      name: The class's description in error messages.
    """

    def __init__(self, members: np.ndarray, one_sided: bool, name: str = "The class") -> None:
        _check_class_size(len(members), name)
        self.members, self.one_sided, self._name, self.size = members, one_sided, name, len(members)
        self.padded_size, self._column_count, self._row_count = next(
            shape for shape in _SHAPES if self.size <= shape[0]
        )
        self.centre = members.mean(axis=0)
        self._centred_members = members - self.centre
        self.radius = float(np.einsum("ij,ij->i", self._centred_members, self._centred_members).max() ** 0.5)

    def compute_scores(self, queries: np.ndarray, map_batches: Callable = map) -> np.ndarray:
        """Returns the KSE of each row of `queries`. `map_batches` is the `map` function over batches of them."""
        totals = np.zeros(len(queries), np.int64)
        for chunk in iterate_slices(len(queries), _DISTANCES_PER_CHUNK // max(self.size, queries.shape[1])):
            query_count = chunk.stop - chunk.start
            batches = [queries[chunk][rows] for rows in iterate_slices(query_count, _QUERIES_PER_CALL)]
            squared_distances = list(map_batches(self._compute_sorted_squared_distances, batches))
            for block in self._iterate_blocks():
                table = block.build_table(self._column_count, self._row_count)
                sum_batch = functools.partial(self._sum_batch_statistics, block, table, _Ranker(block.pool**2))
                totals[chunk] += np.concatenate(list(map_batches(sum_batch, batches, squared_distances)))[:query_count]
        return totals / (self.size**2 * (self.size - 1))

    def fill_scores(self, scores: np.ndarray, queries: np.ndarray, map_batches: Callable = map) -> np.ndarray:
        """Replaces each NaN in `scores`, in place, with `compute_scores` of that row of `queries`. Returns `scores`."""
        row_mask = np.isnan(scores)
        scores[row_mask] = self.compute_scores(queries if row_mask.all() else queries[row_mask], map_batches)
        return scores

    def check_left_out_size(self) -> None:
        """Raises an `InputError` if the class is too small to leave a member out."""
        if self.size < 3:
            raise InputError(
                f"{self._name} has 2 vectors. Calibrated and fused KSE leave one out, and need at least 3."
            )

    @functools.cached_property
    def left_out_scores(self) -> np.ndarray:
        """The leave-one-out KSE of each member."""
        self.check_left_out_size()
        size = self.size
        totals = np.zeros(size, np.int64)
        for chunk in iterate_slices(size, _DISTANCES_PER_CHUNK // size):
            # A member's distance to itself is 0, so it sorts first.
            distances = np.sort(self.compute_member_distances(chunk), axis=1)[:, 1:]
            query_indices = np.arange(size)[chunk, None]
            for block in self._iterate_blocks():
                table, ranker = block.build_table(self._column_count, self._row_count), _Ranker(block.pool)
                left_out_ranks = block.rank_pairs(size)[chunk]
                is_other_member = np.arange(self._column_count) + block.members.start != query_indices
                member_mask = self._build_member_mask(block) & is_other_member
                batch_totals = [
                    self._launch_kernel(
                        table,
                        ranker.compute_ranks(distances[rows], "left"),
                        ranker.compute_ranks(distances[rows], "right"),
                        _pad_matrix(left_out_ranks[rows], _QUERIES_PER_CALL, self._column_count),
                        _pad_matrix(member_mask[rows], _QUERIES_PER_CALL, self._column_count),
                        (size - 1, size - 2),
                    )
                    for rows in iterate_slices(len(distances), _QUERIES_PER_CALL)
                ]
                totals[chunk] += np.concatenate(batch_totals)[: len(distances)]
        return totals / ((size - 1) ** 2 * (size - 2))

    def compute_rounding_bound(self, eps: float) -> float:
        """Returns the maximum error of a squared distance by matrix product, in squared radii, for machine `eps`.

        Only distances up to the class's diameter matter, and their queries lie within 3 radii of the centre.
        """
        return 16 * (self.members.shape[1] + 8) * eps / 2

    def compute_member_distances(self, members: slice) -> np.ndarray:
        """Returns the distances from the slice `members` to all members, shape `[slice length, size]`."""
        if self.size <= self._column_count:
            return squareform(self._condensed_distances)[members]
        return cdist(self.members[members], self.members)

    @functools.cached_property
    def _condensed_distances(self) -> np.ndarray:
        return pdist(self.members)

    def _compute_sorted_squared_distances(self, queries: np.ndarray) -> np.ndarray:
        squared_distances = compute_squared_distances(queries - self.centre, self._centred_members)
        squared_distances.sort(axis=1)
        return squared_distances

    def _sum_batch_statistics(
        self, block: _Block, table: _Table, ranker: _Ranker, queries: np.ndarray, squared_distances: np.ndarray
    ) -> jax.Array:
        margin = self.compute_rounding_bound(_FLOAT64_EPS) * self.radius**2
        left_ranks, near_tie_mask = ranker.compute_approximate_ranks(squared_distances, margin)
        right_ranks = None
        if near_tie_mask.any():
            # The matrix product cannot distinguish a tie from a near tie, so these rows are recomputed directly.
            distances = np.sort(cdist(queries[near_tie_mask], self.members), axis=1)
            right_ranks, ranker = left_ranks.copy(), _Ranker(block.pool)
            left_ranks[near_tie_mask] = ranker.compute_ranks(distances, "left")
            right_ranks[near_tie_mask] = ranker.compute_ranks(distances, "right")
        member_mask = self._build_member_mask(block)[None]
        return self._launch_kernel(table, left_ranks, right_ranks, None, member_mask, (self.size, self.size - 1))

    def _launch_kernel(
        self,
        table: _Table,
        left_ranks: np.ndarray,
        right_ranks: np.ndarray | None,
        left_out_ranks: np.ndarray | None,
        member_mask: np.ndarray,
        sizes: tuple[int, int],
    ) -> jax.Array:
        def transpose_ranks(ranks: np.ndarray) -> np.ndarray:
            return _pad_matrix(ranks.T.astype(np.int32, copy=False), self.padded_size, _QUERIES_PER_CALL)

        return kernels.sum_statistics(
            table,
            transpose_ranks(left_ranks),
            None if right_ranks is None or self.one_sided else transpose_ranks(right_ranks),
            left_out_ranks,
            member_mask,
            np.array(sizes, np.int32),
            self.one_sided,
        )

    def _build_member_mask(self, block: _Block) -> np.ndarray:
        return np.arange(self._column_count) < block.members.stop - block.members.start

    def _iterate_blocks(self) -> Iterable[_Block]:
        if self.size <= self._column_count:
            return [self._single_block]
        return map(self._build_block, iterate_slices(self.size, min(self._column_count, self._row_count // self.size)))

    @functools.cached_property
    def _single_block(self) -> _Block:
        return self._build_block(slice(0, self.size))

    def _build_block(self, members: slice) -> _Block:
        indices = np.arange(self.size)
        pair_mask = (indices > indices[members, None]) | (indices < members.start)
        distances = self.compute_member_distances(members)[pair_mask]
        order = distances.argsort()
        first, second = np.nonzero(pair_mask)
        return _Block(members, distances[order], np.array([first[order] + members.start, second[order]], np.int32))


def _pad_matrix(matrix: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    padded = np.zeros((row_count, column_count), matrix.dtype)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded
