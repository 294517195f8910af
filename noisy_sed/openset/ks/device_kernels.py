"""KSE against one class, from vectors to integer sums, in JAX without float64 or a data-dependent loop.

The method is that of `exact`, with distances from `fixed_point`. Members are int8 digits, and are padded: `size` is the
number of valid rows. A block is a range of members whose ECDFs share one table.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from noisy_sed.openset.ks.fixed_point import Keys, compute_distance_keys
from noisy_sed.openset.ks.kernels import UNROLL, WORD_BITS, WORD_SHIFT

SUM_SHIFT = 16  # a sum over members exceeds int32, so the bits above and below this one are summed separately
_PADDING_KEY = np.uint32(2**31)
_PADDING_GAP = 2**30


class Table(NamedTuple):
    """The ECDFs of the block that starts at member `start`.

    The tables of several classes are stacked, and `class_index` selects one. To `vmap` over that index, and not over
    the stack, keeps the gathers free of batch dimensions, which XLA would not fuse into their consumers.
    """

    start: jax.Array
    class_index: jax.Array
    pool: Keys  # [class_count, pool size]: the sorted distances from the block to all other members, then padding
    words: jax.Array  # [class_count, word_count, block size]: the two arrays of `kernels.sum_statistics`, packed

    @property
    def block_size(self) -> int:
        """The number of members, including padding."""
        return self.words.shape[-1]

    @property
    def last_rank(self) -> int:
        """The index of the pool's last entry, which is always padding."""
        return self.pool.low.shape[-1] - 1

    def take_rows(self, stack: jax.Array, indices: jax.Array) -> jax.Array:
        """Returns `stack[class_index, indices]`."""
        rows = stack.reshape(-1, *stack.shape[2:]).at[self.class_index * stack.shape[1] + indices]
        return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def take_keys(self, ranks: jax.Array) -> Keys:
        """Returns the pool's entries at `ranks`, which are clipped to its range."""
        return Keys(*(self.take_rows(word, jnp.clip(ranks, 0, self.last_rank)) for word in self.pool))


def build_tables(members: jax.Array, sizes: jax.Array, start: jax.Array, block_size: int) -> Table:
    """Tabulates `block_size` members from index `start` in each class, and selects the first class.

    Args:
      members: `[class_count, padded size, DIGIT_COUNT, dimensions]`.
      sizes: `[class_count]`.
      start: A multiple of `block_size`.
      block_size: A multiple of 16 that divides the padded size.
    """
    pool, words = jax.vmap(lambda digits, size: _tabulate_block(digits, size, start, block_size))(members, sizes)
    return Table(start, jnp.int32(0), pool, words)


def _tabulate_block(members: jax.Array, size: jax.Array, start: jax.Array, block_size: int) -> tuple[Keys, jax.Array]:
    keys = compute_distance_keys(lax.dynamic_slice_in_dim(members, start, block_size), members)
    columns, indices = (lax.broadcasted_iota(jnp.int32, keys.low.shape, axis) for axis in (0, 1))
    pair_mask = (indices < size) & (start + columns < size) & (indices != start + columns)
    operands = jnp.where(pair_mask, keys.high, _PADDING_KEY), keys.low, columns
    high, low, columns = lax.sort([operand.ravel() for operand in operands], num_keys=2, is_stable=False)
    column_mask = columns.reshape(-1, WORD_BITS, 1) == jnp.arange(block_size, dtype=jnp.int32)
    bit_values = 1 << jnp.arange(WORD_BITS, dtype=jnp.int32)[:, None]
    bits = jnp.where(column_mask, bit_values, 0).sum(axis=1, dtype=jnp.int32)
    counts = lax.population_count(bits)
    return Keys(high, low), (counts.cumsum(axis=0, dtype=jnp.int32) - counts) << WORD_BITS | bits


def sum_with_ties(queries: jax.Array, members: jax.Array, size: jax.Array, table: Table, one_sided: bool) -> jax.Array:
    """Returns the block's sum of `n * m * KS(A, B_j)` for each query, split at `SUM_SHIFT`: `[2, query_count]`."""
    keys = compute_distance_keys(queries, members)
    sample_mask = jnp.arange(len(members)) < size
    left_ranks, right_ranks = (
        _sort_ranks(_search_pool(table, keys, is_right), sample_mask, table) for is_right in (False, True)
    )
    return _sum_statistics(table, left_ranks, right_ranks, None, size, _list_block_members(table) < size, one_sided)


def sum_without_ties(
    queries: jax.Array, members: jax.Array, size: jax.Array, table: Table, margin: jax.Array, one_sided: bool
) -> jax.Array:
    """Returns `sum_with_ties` at half the look-ups, and a third row that counts near ties.

    A near tie is a distance of the query within `margin` of one in the pool. A sum is exact only if there is none.
    """
    keys = compute_distance_keys(queries, members)
    ranks, sample_mask = _search_pool(table, keys), jnp.arange(len(members)) < size
    sorted_ranks = _sort_ranks(ranks, sample_mask, table)
    sums = _sum_statistics(table, sorted_ranks, None, None, size, _list_block_members(table) < size, one_sided)
    return jnp.vstack([sums, (_find_near_ties(table, keys, ranks, 0, margin) & sample_mask).sum(axis=1)])


def sum_left_out(
    query_start: jax.Array, members: jax.Array, size: jax.Array, table: Table, margin: jax.Array, one_sided: bool
) -> jax.Array:
    """Returns `sum_without_ties` for the block of members from `query_start`, each left out of the class."""
    block_size = table.block_size
    keys = compute_distance_keys(lax.dynamic_slice_in_dim(members, query_start, block_size), members)
    indices, query_indices = jnp.arange(len(members)), query_start + jnp.arange(block_size)[:, None]
    ranks, sample_mask = _search_pool(table, keys), (indices < size) & (indices != query_indices)
    sorted_ranks = _sort_ranks(ranks, sample_mask, table)
    left_out_ranks = lax.dynamic_slice_in_dim(ranks, table.start, block_size, axis=1)
    member_mask = lax.dynamic_slice_in_dim(sample_mask, table.start, block_size, axis=1)
    sums = _sum_statistics(table, sorted_ranks, None, left_out_ranks, size - 1, member_mask, one_sided)
    # The pool contains each distance itself, once for each of its two members that is in the block.
    copy_counts = sum(
        (index - index % block_size == table.start).astype(jnp.int32) for index in (indices, query_indices)
    )
    return jnp.vstack([sums, (_find_near_ties(table, keys, ranks, copy_counts, margin) & sample_mask).sum(axis=1)])


def _list_block_members(table: Table) -> jax.Array:
    return table.start + jnp.arange(table.block_size)


def _search_pool(table: Table, keys: Keys, is_right: bool = False) -> jax.Array:
    """Returns `searchsorted` for two-word keys. The pool's padding follows every key."""
    ranks = jnp.zeros(keys.low.shape, jnp.int32)
    for bit in reversed(range(table.last_rank.bit_length())):
        pivots = table.take_keys(ranks + ((1 << bit) - 1))
        ranks += (~keys.is_below(pivots) if is_right else pivots.is_below(keys)).astype(jnp.int32) << bit
    return ranks


def _find_near_ties(
    table: Table, keys: Keys, ranks: jax.Array, copy_counts: jax.Array | int, margin: jax.Array
) -> jax.Array:
    is_near_previous = (ranks > 0) & table.take_keys(ranks - 1).is_near(keys, margin)
    return is_near_previous | keys.is_near(table.take_keys(ranks + copy_counts), margin)


def _sort_ranks(ranks: jax.Array, sample_mask: jax.Array, table: Table) -> jax.Array:
    return lax.sort(jnp.where(sample_mask, ranks, table.last_rank), is_stable=False)


def _sum_statistics(
    table: Table,
    left_ranks: jax.Array,
    right_ranks: jax.Array | None,
    left_out_ranks: jax.Array | None,
    n: jax.Array,
    member_mask: jax.Array,
    one_sided: bool,
) -> jax.Array:
    """Returns `kernels.sum_statistics` split at `SUM_SHIFT`, for ranks of shape `[query_count, padded size]`."""

    def look_up_scaled_cdf(ranks: jax.Array, i: jax.Array) -> jax.Array:
        ranks = lax.dynamic_index_in_dim(ranks, i, axis=1, allow_negative_indices=False)
        words = table.take_rows(table.words, ranks[:, 0] >> WORD_SHIFT)
        counts = (words >> WORD_BITS) + lax.population_count(words & ((1 << (ranks & (WORD_BITS - 1))) - 1))
        return n * (counts if left_out_ranks is None else counts - (left_out_ranks < ranks))

    # A reduction over a gather would store every look-up, so the terms are accumulated element-wise.
    # F_A steps from i/n to (i+1)/n at the i-th distance. The two signs are separate terms, since an integer `abs`
    # here has been miscompiled for an H200.
    def update_max_gaps(step: jax.Array, max_gaps: jax.Array) -> jax.Array:
        for term in range(UNROLL):
            i = jnp.int32(step * UNROLL + term)
            cdfs = look_up_scaled_cdf(left_ranks, i)
            max_gaps = jnp.maximum(max_gaps, cdfs - jnp.where(i < n, i * (n - 1), _PADDING_GAP))
            if not one_sided:
                cdfs = cdfs if right_ranks is None else look_up_scaled_cdf(right_ranks, i)
                max_gaps = jnp.maximum(max_gaps, jnp.where(i < n, (i + 1) * (n - 1), 0) - cdfs)
        return max_gaps

    initial_gaps = jnp.zeros((len(left_ranks), table.block_size), jnp.int32)
    max_gaps = lax.fori_loop(0, left_ranks.shape[1] // UNROLL, update_max_gaps, initial_gaps)
    statistics = jnp.where(member_mask, max_gaps, 0)
    return jnp.stack([statistics >> SUM_SHIFT, statistics & (2**SUM_SHIFT - 1)]).sum(axis=-1, dtype=jnp.int32)
