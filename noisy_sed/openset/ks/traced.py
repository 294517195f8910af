"""KSE of traced arrays, for use under `jit` and `vmap`. Ties are those of the exact distances between the inputs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from noisy_sed.openset.ks import device_kernels, fixed_point, self_check
from noisy_sed.openset.ks.kernels import WORD_BITS

_MAX_BLOCK_SIZE = 320
_LOOK_UPS_PER_BATCH = 2**24
_MAX_MAGNITUDE = 1e30


@functools.partial(jax.jit, static_argnames="one_sided")
def compute_scores(queries: jax.Array, members: jax.Array, one_sided: bool) -> jax.Array:
    """Returns `kse` for floating-point matrices, in their type. Invalid values give NaN, and the gradient is zero."""
    queries, members = lax.stop_gradient((queries, members))
    size, dimensions = members.shape
    block_count = -(-size // _MAX_BLOCK_SIZE)
    block_size = -(-size // (block_count * WORD_BITS)) * WORD_BITS
    # A query that is clipped to this limit is still farther from every member than the class's diameter.
    magnitude = jnp.abs(members).max()
    limit = jnp.maximum(magnitude.astype(jnp.float32) * (2 + 2 * math.sqrt(dimensions)), 1 / _MAX_MAGNITUDE)
    member_digits = fixed_point.encode_on_device(
        jnp.pad(members, ((0, block_count * block_size - size), (0, 0))), limit
    )
    batch_size = max(1, min(len(queries), _LOOK_UPS_PER_BATCH // (len(member_digits) * block_size)))
    batches = fixed_point.encode_on_device(jnp.pad(queries, ((0, -len(queries) % batch_size), (0, 0))), limit)
    batches = batches.reshape(-1, batch_size, *batches.shape[1:])

    def sum_block(start: jax.Array) -> jax.Array:
        table = device_kernels.build_tables(member_digits[None], jnp.int32([size]), start, block_size)
        return lax.map(
            lambda b: device_kernels.sum_with_ties(b, member_digits, jnp.int32(size), table, one_sided), batches
        )

    sums = lax.map(sum_block, jnp.arange(block_count, dtype=jnp.int32) * block_size).sum(axis=0).astype(queries.dtype)
    totals = (sums[:, 0] * 2**device_kernels.SUM_SHIFT + sums[:, 1]).ravel()[: len(queries)]
    valid_mask = (jnp.abs(queries) <= _MAX_MAGNITUDE).all(axis=1) & (jnp.abs(members) <= _MAX_MAGNITUDE).all()
    return jnp.where(valid_mask, jnp.minimum(totals / float(size**2 * (size - 1)), 1), jnp.nan)


def verify_device(one_sided: bool) -> bool:
    """Returns whether `compute_scores` agrees with NumPy on the default device, for a small class with ties."""

    def check_program() -> bool:
        points = np.random.default_rng(0).integers(-3, 4, (40, 3)).astype(np.float32) * np.float32(1 + 2**-12)
        queries, members = np.vstack([points[24:], points[:2] * 0, points[:2] * 64]), points[:30]
        expected = self_check.compute_reference_scores(queries, members, one_sided)
        return np.allclose(compute_scores(queries, members, one_sided), expected, rtol=0, atol=1e-6)

    return self_check.verify_program(("traced", one_sided), check_program)
