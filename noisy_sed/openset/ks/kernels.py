"""The inner loops of KSE on the CPU. Class sizes are arguments and not shapes, so classes reuse compilations.

XLA's CPU back end vectorises element-wise expressions, but not a reduction over a gather. So each reduction here is
a loop whose body accumulates `UNROLL` terms element-wise. `A` and `B_j` are defined in `exact.kse`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from noisy_sed.errors import InputError

UNROLL = 16
WORD_SHIFT = 4
WORD_BITS = 1 << WORD_SHIFT
CDF_UNITS = 2**14  # the int16 fixed-point value of probability 1


def put_on_cpu(arrays: Any) -> Any:
    """Returns the pytree `arrays` on the CPU. A kernel runs on the device of its tables, which must be the CPU.

    Compiled for an H200, `sum_statistics` lost its `abs` and gave wrong scores without an error.
    NVIDIA's assembler has such a fault: https://github.com/pytorch/pytorch/issues/190973
    """
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise InputError(f"KSE needs the CPU too, so JAX_PLATFORMS must be unset or include cpu: {error}") from error
    return jax.device_put(arrays, cpu)


@functools.partial(jax.jit, static_argnames="one_sided")
def sum_statistics(
    table: tuple[jax.Array, jax.Array],
    left_ranks: jax.Array,
    right_ranks: jax.Array | None,
    left_out_ranks: jax.Array | None,
    member_mask: jax.Array,
    sizes: jax.Array,
    one_sided: bool,
) -> jax.Array:
    """Returns the sum over members j of `n * m * KS(A, B_j)` for each query, as exact integers.

    Args:
      table: Two arrays `[word_count, member_count]`. For each word of 16 pooled distances, the count of B_j before
        it, and a bit for each of its distances that is in B_j.
      left_ranks: `[padded n, query_count]`: the count of pooled distances below a query's i-th smallest distance.
      right_ranks: The same including ties, or None if there are none.
      left_out_ranks: `[query_count, member_count]`: the pool index of one distance to remove from B_j, or None.
      member_mask: `[query_count or 1, member_count]`: the members to sum over.
      sizes: n and m, the sizes of A and of B_j.
      one_sided: Uses `sup (F_Bj - F_A)`.
    """
    n, m = sizes

    def look_up_scaled_cdf(ranks: jax.Array) -> jax.Array:
        word, bit = ranks >> WORD_SHIFT, ranks & (WORD_BITS - 1)
        prefix_counts, bits = (array.at[word].get(mode="promise_in_bounds") for array in table)
        lower_bits = ((1 << bit) - 1).astype(jnp.uint16)
        counts = (prefix_counts + lax.population_count(bits & lower_bits[:, None])).astype(jnp.int32)
        return 2 * n * (counts if left_out_ranks is None else counts - (left_out_ranks < ranks[:, None]))

    # F_A steps from i/n to (i+1)/n at the i-th distance. Measured from the midpoint of that step, the larger of the
    # two gaps is one absolute value, unless F_B also steps there.
    def update_max_gaps(step: jax.Array, max_gaps: jax.Array) -> jax.Array:
        for term in range(UNROLL):
            i = jnp.minimum(step * UNROLL + term, n - 1)
            midpoint = (2 * i + 1) * m
            gaps = look_up_scaled_cdf(left_ranks[i]) - midpoint
            if not one_sided and right_ranks is None:
                gaps = jnp.abs(gaps)
            elif not one_sided and right_ranks is not None:
                gaps = jnp.maximum(gaps, midpoint - look_up_scaled_cdf(right_ranks[i]))
            max_gaps = jnp.maximum(max_gaps, gaps)
        return max_gaps

    initial_gaps = jnp.full((left_ranks.shape[1], table[0].shape[1]), -m)
    max_gaps = lax.fori_loop(0, (n + UNROLL - 1) // UNROLL, update_max_gaps, initial_gaps)
    return jnp.where(member_mask, (max_gaps + m) // 2, 0).astype(jnp.uint32).sum(axis=1, dtype=jnp.uint32)


@functools.partial(jax.jit, static_argnames="one_sided")
def sum_lower_bounds(
    queries: jax.Array,
    offset: jax.Array,
    scale: jax.Array,
    members: jax.Array,
    thresholds: jax.Array,
    cdf_low: jax.Array,
    cdf_high: jax.Array,
    size: jax.Array,
    one_sided: bool,
) -> jax.Array:
    """Returns for each query the sum over members j of the maximum gap between F_A and F_Bj at `thresholds`.

    Args:
      queries: Shape `[query_count, dimensions]`.
      offset, scale: Map `queries` to coordinates in which the class is centred and has radius 1.
      members: The class in those coordinates, padded. The first `size` rows are valid.
      thresholds: Squared distances.
      cdf_low, cdf_high: `[threshold_count, member_count]`: F_Bj just below and just above each threshold. These and
        the result are in `CDF_UNITS`.
      size: The class size.
      one_sided: Uses `F_Bj - F_A`.
    """
    queries = (queries - offset) * scale
    squared_distances = (
        jnp.square(members).sum(axis=1, keepdims=True)
        + jnp.square(queries).sum(axis=1)
        - 2 * jnp.matmul(members, queries.T, precision=lax.Precision.HIGHEST)
    )
    squared_distances = jnp.where(jnp.arange(len(members))[:, None] < size, squared_distances, jnp.inf)

    def update_counts(step: jax.Array, counts: jax.Array) -> jax.Array:
        for term in range(UNROLL):
            counts += squared_distances[step * UNROLL + term] <= thresholds[:, None]
        return counts

    initial_counts = jnp.zeros((len(thresholds), len(queries)), jnp.int32)
    counts = lax.fori_loop(0, (size + UNROLL - 1) // UNROLL, update_counts, initial_counts)
    query_cdfs = (counts * CDF_UNITS // size).astype(jnp.int16)
    max_gaps = jnp.zeros((len(queries), len(members)), jnp.int16)
    for cdf, low, high in zip(query_cdfs[..., None], cdf_low, cdf_high, strict=True):
        max_gaps = jnp.maximum(max_gaps, low - cdf if one_sided else jnp.maximum(low - cdf, cdf - high))
    return max_gaps.sum(axis=1, dtype=jnp.int32)
