"""Convolution with "SAME" padding, dispatched to the fastest implementation for its shape and platform."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from noisy_sed.ops import winograd
from noisy_sed.ops.backend import apply_cpu_barrier

_MAX_FOLDED_COLUMNS = 4
_MAX_GRADIENT_BLOCKS, _MIN_BLOCK_ROWS = 256, 1000


def convolve(x: jax.Array, kernel: jax.Array, cpu_kernels: bool) -> jax.Array:
    """Computes a 2D convolution with stride 1 and "SAME" padding.

    Args:
      x: Shape `[batch, rows, columns, input_channels]`.
      kernel: Shape `[size, size, input_channels, output_channels]`, where `size` is odd.
      cpu_kernels: Whether to use Winograd convolution and blocked gradients, instead of XLA's.

    Returns:
      Shape `[batch, rows, columns, output_channels]`.
    """
    if len(kernel) == 1:
        return _convolve_pointwise(x, kernel[0, 0], cpu_kernels)
    if x.shape[-1] == 1:
        return _convolve_single_channel(x[..., 0], kernel[:, :, 0], cpu_kernels)
    if cpu_kernels:
        return winograd.convolve(x, kernel)
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _convolve_pointwise(x: jax.Array, kernel: jax.Array, cpu_kernels: bool) -> jax.Array:
    rows = x.reshape(-1, len(kernel))
    product = _multiply_tall_matrix(lax.optimization_barrier(rows), kernel) if cpu_kernels else rows @ kernel
    return product.reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _multiply_tall_matrix(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _compute_backward(inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums the kernel's gradient over blocks of rows. One product of that depth would be up to 3 times slower."""
    # Without the barriers, XLA computes an operand once for each of its shapes, and selects a slow transposed product.
    (x, kernel), gradient = inputs, lax.optimization_barrier(gradient)
    block_count = math.gcd(len(x), _MAX_GRADIENT_BLOCKS, 2 ** (len(x) // _MIN_BLOCK_ROWS).bit_length())
    blocks = (values.reshape(block_count, -1, values.shape[1]) for values in (x, gradient))
    block_gradients = lax.optimization_barrier(jnp.einsum("bri,bro->bio", *blocks))
    return gradient @ lax.optimization_barrier(kernel.T), block_gradients.sum(0)


_multiply_tall_matrix.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _compute_backward)


def _convolve_single_channel(x: jax.Array, kernel: jax.Array, cpu_kernels: bool) -> jax.Array:
    """Folds adjacent output columns into one matrix product, because one channel underuses vector and matrix units."""
    batch_size, row_count, column_count = x.shape
    kernel_size, fold_size = len(kernel), math.gcd(column_count, _MAX_FOLDED_COLUMNS)
    window_width, span = fold_size + kernel_size - 1, column_count - fold_size + 1
    x = jnp.pad(x, [(0, 0), (kernel_size // 2,) * 2, (kernel_size // 2,) * 2])
    row_windows = jnp.stack([x[:, :, offset : offset + span : fold_size] for offset in range(window_width)], -1)
    row_windows = apply_cpu_barrier(row_windows)
    windows = jnp.concatenate([row_windows[:, offset : offset + row_count] for offset in range(kernel_size)], -1)
    shifted_kernels = [jnp.pad(kernel, [(0, 0), (shift, fold_size - 1 - shift), (0, 0)]) for shift in range(fold_size)]
    folded_kernel = jnp.stack(shifted_kernels, 2).reshape(kernel_size * window_width, -1)
    folded = _convolve_pointwise(windows, folded_kernel, cpu_kernels)
    return apply_cpu_barrier(folded.reshape(batch_size, row_count, column_count, -1))
