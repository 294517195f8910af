"""Empirical CDFs and the two-sample Kolmogorov-Smirnov test.

These functions support `jit` and `vmap`, and use JAX's default precision.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from noisy_sed.errors import InputError


class KSTest(NamedTuple):
    """The result of `ks_test`."""

    statistic: jax.Array
    critical_value: float
    differ: jax.Array  # whether the hypothesis of one common distribution is rejected


@jax.jit
def ecdf(sample: ArrayLike, points: ArrayLike) -> jax.Array:
    """Returns the fraction of the one-dimensional `sample` at or below each of `points`, or NaN if it contains NaN."""
    sample = jnp.asarray(sample)
    if sample.ndim != 1 or sample.size == 0:
        raise InputError(f"Expected a non-empty, one-dimensional sample, got shape {sample.shape}.")
    fractions = jnp.searchsorted(jnp.sort(sample), points, side="right") / sample.size
    return jnp.where(jnp.isnan(sample).any(), jnp.nan, fractions)


@jax.jit
def ks_statistic(first: ArrayLike, second: ArrayLike) -> jax.Array:
    """Returns `sup |F_first - F_second|` for the one-dimensional samples `first` and `second`, which may have ties."""
    points = jnp.concatenate([jnp.ravel(first), jnp.ravel(second)])
    return jnp.abs(ecdf(first, points) - ecdf(second, points)).max()


def ks_test(first: ArrayLike, second: ArrayLike, significance: float = 0.05) -> KSTest:
    """Tests the samples `first` and `second`, two-sided at level `significance`, with Smirnov's asymptotic formula."""
    if not 0 < significance < 1:
        raise InputError(f"Expected significance between 0 and 1, got {significance}.")
    first, second = jnp.asarray(first), jnp.asarray(second)
    statistic = ks_statistic(first, second)
    critical_value = math.sqrt(-math.log(significance / 2) / 2 * (1 / first.size + 1 / second.size))
    return KSTest(statistic, critical_value, statistic > critical_value)
