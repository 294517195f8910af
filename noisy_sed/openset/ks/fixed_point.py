"""Squared distances at more than float64's precision, from the integer arithmetic that every accelerator has.

A coordinate is a 56-bit integer, stored as 7 int8 digits. Matrix products of digits accumulate exactly in int32, so no
matrix precision or summation order affects a distance, and equal distances are equal in every bit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DIGIT_COUNT = 7
MAGNITUDE_BITS = 8 * DIGIT_COUNT - 1
TRUNCATED_BITS = 48  # the low bits of a squared distance that its key omits
MAX_DIMENSIONS = 4096  # DIGIT_COUNT * dimensions * 256**2 must fit in int32
# Subtracts 128 from every digit but the highest, which is already signed. A translation changes no distance.
_DIGIT_SIGN_BITS = 0x8080_8080_8080


class Keys(NamedTuple):
    """Squared distances as two uint32 words. Above `2**(2 * MAGNITUDE_BITS)` they are not ordered."""

    high: jax.Array
    low: jax.Array

    def is_below(self, other: Keys) -> jax.Array:
        """Returns `self < other`."""
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def is_near(self, upper: Keys, margin: jax.Array) -> jax.Array:
        """Returns `0 <= upper - self <= margin`, for a uint32 `margin`."""
        return (upper.high - self.high == (upper.low < self.low)) & (upper.low - self.low <= margin)


def encode_on_host(vectors: np.ndarray, exponent: int, output: np.ndarray) -> None:
    """Writes float64 `vectors`, clipped to `2**exponent`, to the first rows and columns of the int64 `output`."""
    scaled = vectors * 2.0 ** (MAGNITUDE_BITS - exponent)
    limit = np.nextafter(2.0**MAGNITUDE_BITS, 0)
    np.clip(scaled, -limit, limit, out=output[: len(vectors), : vectors.shape[1]], casting="unsafe")


def unpack_digits(words: jax.Array) -> jax.Array:
    """Converts `encode_on_host`'s output, viewed as uint32, to int8 digits `[..., DIGIT_COUNT, dimensions]`."""
    low = words[..., 0::2] ^ np.uint32(_DIGIT_SIGN_BITS & 0xFFFF_FFFF)
    high = words[..., 1::2] ^ np.uint32(_DIGIT_SIGN_BITS >> 32)
    indices = np.arange(DIGIT_COUNT, dtype=np.uint32)[:, None]
    digits = jnp.where(indices < 4, low[..., None, :], high[..., None, :]) >> (8 * (indices % 4))
    return lax.bitcast_convert_type(digits.astype(jnp.uint8), jnp.int8)


def encode_on_device(vectors: jax.Array, limit: jax.Array) -> jax.Array:
    """Returns the digits of floating-point `vectors`, clipped to the power of two above the float32 scalar `limit`."""
    # From the exponent's bits, since a device's division and power need not be exact.
    exponent_bits = lax.bitcast_convert_type(limit, jnp.int32) & (0xFF << 23)
    scale = lax.bitcast_convert_type((253 << 23) - exponent_bits, jnp.float32)
    scaled = jnp.clip(vectors * scale, -1 + 2**-24, 1 - 2**-24)
    quotients = [jnp.floor(scaled * 2.0 ** (MAGNITUDE_BITS - 8 * index)) for index in range(DIGIT_COUNT)]
    digits = [(quotients[index] - 256 * quotients[index + 1]).astype(jnp.int32) - 128 for index in range(6)]
    return jnp.stack([digit.astype(jnp.int8) for digit in (*digits, quotients[-1])], axis=-2)


def compute_distance_keys(first: jax.Array, second: jax.Array) -> Keys:
    """Returns the squared distances `[len(first), len(second)]` between two arrays of digits."""
    # The explicit precision overrides a global setting, which could name a floating-point algorithm.
    products = jnp.einsum(
        "pikd,jkd->pij", _shift_digits(first), second, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.int32
    )
    terms = _compute_norm_terms(first)[:, :, None] + _compute_norm_terms(second)[:, None] - 2 * products
    carry, digits = jnp.zeros((), jnp.int32), []
    for term in terms:
        digits.append((term + carry) & 255)
        carry = (term + carry) >> 8
    digits = [digit.astype(jnp.uint32) for digit in (*digits[TRUNCATED_BITS // 8 :], jnp.minimum(carry, 64))]
    low, high = (word[0] | word[1] << 8 | word[2] << 16 | word[3] << 24 for word in (digits[:4], digits[4:]))
    return Keys(high, low)


def _shift_digits(digits: jax.Array) -> jax.Array:
    """Returns at `[power, :, k]` the digit that, times digit `k` of another number, contributes to `256**power`."""
    padded = jnp.pad(digits[:, ::-1], ((0, 0), (DIGIT_COUNT - 1, DIGIT_COUNT - 1), (0, 0)))
    return jnp.stack([padded[:, start : start + DIGIT_COUNT] for start in reversed(range(2 * DIGIT_COUNT - 1))])


def _compute_norm_terms(digits: jax.Array) -> jax.Array:
    """Returns the coefficient of each power of 256 in the squared norms, shape `[2 * DIGIT_COUNT - 1, len(digits)]`."""
    digits = digits.astype(jnp.int32)
    products = (digits[:, :, None] * digits[:, None]).sum(axis=-1, dtype=jnp.int32).reshape(len(digits), -1)
    powers = np.add.outer(np.arange(DIGIT_COUNT), np.arange(DIGIT_COUNT)).ravel()
    return jnp.where(powers == np.arange(2 * DIGIT_COUNT - 1)[:, None, None], products, 0).sum(axis=-1, dtype=jnp.int32)
