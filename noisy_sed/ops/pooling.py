"""Max pooling whose gradient is one elementwise pass, where XLA's is a slow scatter."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from noisy_sed.ops.backend import apply_cpu_barrier

type WindowShape = tuple[int, int]


def apply_max_pool(x: jax.Array, window: WindowShape, padding: str) -> jax.Array:
    """Takes the maximum of non-overlapping windows. In a tie, the first element receives the gradient.

    Args:
      x: Shape `[batch, rows, columns, channels]`.
      window: The rows and columns of a window, and also the stride.
      padding: "SAME" pads incomplete windows, and "VALID" drops them.

    Returns:
      Shape `[batch, row_windows, column_windows, channels]`.
    """
    if padding == "SAME":
        pad_sizes = [-size % stride for size, stride in zip(x.shape[1:3], window, strict=True)]
        pad_widths = [(0, 0), *((size // 2, size - size // 2) for size in pad_sizes), (0, 0)]
        x = jnp.pad(x, pad_widths, constant_values=-jnp.inf)
    return _pool_windows(x, window, x.shape[1:3])


def _slice_window_elements(x: jax.Array, window: WindowShape) -> list[jax.Array]:
    """Returns one strided slice of `x` per window element, in row-major order."""
    row_count, column_count = (size // stride * stride for size, stride in zip(x.shape[1:3], window, strict=True))
    return [
        lax.slice(x, (0, row, column, 0), (len(x), row_count, column_count, x.shape[3]), (1, *window, 1))
        for row, column in itertools.product(*map(range, window))
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool_windows(x: jax.Array, window: WindowShape, input_size: tuple[int, ...]) -> jax.Array:
    return functools.reduce(jnp.maximum, _slice_window_elements(x, window))


def _compute_forward(x: jax.Array, window: WindowShape, input_size: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    pooled = _pool_windows(x, window, input_size)
    argmax = jnp.zeros_like(pooled)
    for index, element in reversed(list(enumerate(_slice_window_elements(x, window)))):
        argmax = jnp.where(element == pooled, index, argmax)
    return apply_cpu_barrier((pooled, argmax))


def _compute_backward(
    window: WindowShape, input_size: tuple[int, ...], argmax: jax.Array, gradient: jax.Array
) -> tuple[jax.Array]:
    gradient = apply_cpu_barrier(gradient)
    batch_size, row_count, column_count, channel_count = gradient.shape
    element_indices = np.arange(window[0] * window[1]).reshape(window[0], 1, window[1], 1).astype(gradient.dtype)
    # On a CPU, a comparison compiles to an unpredictable branch, which is 5 times slower than this arithmetic.
    one_hot = jnp.maximum(1 - abs(argmax[:, :, None, :, None] - element_indices), 0)
    unpooled_shape = (batch_size, row_count * window[0], column_count * window[1], channel_count)
    unpooled = (one_hot * gradient[:, :, None, :, None]).reshape(unpooled_shape)
    pad_widths = [(0, 0), (0, input_size[0] - unpooled.shape[1]), (0, input_size[1] - unpooled.shape[2]), (0, 0)]
    return (jnp.pad(unpooled, pad_widths),)


_pool_windows.defvjp(_compute_forward, _compute_backward)
