"""Winograd convolution (Lavin and Gray, 2016), with both gradients computed in the transform domain.

An output tile costs one product per input point instead of one per output and kernel tap, which is 1/4 to 1/6 of the
arithmetic. The result equals direct convolution up to rounding: about 1e-5 of the output's scale.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Infinity is an additional point. With more than 8 points in total, the float32 rounding error grows quickly.
_INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
# An incomplete tile costs one extra pass to pad and one to crop.
_PADDING_COST_FACTOR = 1.1


class _AxisPlan(NamedTuple):
    """The tiling and the three transform matrices of one spatial axis."""

    size: int
    tile_count: int
    input_transform: np.ndarray  # [point_count, point_count]
    kernel_transform: np.ndarray  # [point_count, kernel_size]
    output_transform: np.ndarray  # [point_count, tile_size]

    @property
    def point_count(self) -> int:
        return len(self.input_transform)

    @property
    def tile_size(self) -> int:
        return self.output_transform.shape[1]

    @property
    def halo_size(self) -> int:
        return self.kernel_transform.shape[1] // 2

    @property
    def padded_size(self) -> int:
        return self.tile_count * self.tile_size


@functools.cache
def _plan_axis(size: int, kernel_size: int) -> _AxisPlan:
    """Returns the plan with the cheapest tile size for an axis of length `size`."""

    def estimate_cost(tile_size: int) -> float:
        return -(-size // tile_size) * (tile_size + kernel_size - 1) * (_PADDING_COST_FACTOR if size % tile_size else 1)

    tile_size = min(range(1, len(_INTERPOLATION_POINTS) + 3 - kernel_size), key=estimate_cost)
    point_count = tile_size + kernel_size - 1

    def build_vandermonde(column_count: int) -> np.ndarray:
        finite_rows = np.vander(_INTERPOLATION_POINTS[: point_count - 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    input_transform = np.linalg.inv(build_vandermonde(point_count)).T.round(12)
    transforms = (input_transform, build_vandermonde(kernel_size), build_vandermonde(tile_size))
    return _AxisPlan(size, -(-size // tile_size), *(matrix.astype(np.float32) for matrix in transforms))


def _plan_axes(image_shape: Sequence[int], kernel_shape: Sequence[int]) -> tuple[_AxisPlan, _AxisPlan]:
    return _plan_axis(image_shape[1], kernel_shape[0]), _plan_axis(image_shape[2], kernel_shape[1])


def _combine_slices(weights: np.ndarray, slices: Sequence[jax.Array], axis: int) -> jax.Array:
    """Computes `weights @ slices` along a new `axis`. One elementwise pass is faster than a thin matrix product."""
    shape = [-1 if index == axis else 1 for index in range(slices[0].ndim + 1)]
    terms = (
        column.reshape(shape) * jnp.expand_dims(values, axis)
        for column, values in zip(weights.T, slices, strict=True)
        if column.any()
    )
    # If XLA fused the sum into its consumer, it would recompute each value once per use.
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


def _transform_tiles(x: jax.Array, row_plan: _AxisPlan, column_plan: _AxisPlan, with_halo: bool) -> jax.Array:
    """Maps `[batch, rows, columns, channels]` to `[points, tiles, channels]`.

    Input tiles overlap by their halo (`with_halo=True`). Tiles of the output gradient do not overlap.
    """
    channel_count = x.shape[-1]
    pad_widths = [
        (plan.halo_size * with_halo, plan.halo_size * with_halo + plan.padded_size - plan.size)
        for plan in (row_plan, column_plan)
    ]
    x = jnp.pad(x, [(0, 0), *pad_widths, (0, 0)])
    padded_width = x.shape[2]

    def transform_axis(x: jax.Array, plan: _AxisPlan, spatial_axis: int, point_axis: int) -> jax.Array:
        weights = plan.input_transform if with_halo else plan.output_transform
        span = plan.tile_size * (plan.tile_count - 1) + 1
        slices = [
            lax.slice_in_dim(x, offset, offset + span, plan.tile_size, spatial_axis)
            for offset in range(weights.shape[1])
        ]
        return _combine_slices(weights, slices, point_axis)

    x = transform_axis(lax.optimization_barrier(x).reshape(len(x), -1, padded_width * channel_count), row_plan, 1, 0)
    # The column points move to the front only in the second pass, so that the first reads each row while it is cached.
    x = transform_axis(x.reshape(len(x), -1, padded_width, channel_count), column_plan, 2, 1)
    return x.reshape(x.shape[0] * x.shape[1], -1, channel_count)


def _pad_axes(x: jax.Array, widths: dict[int, tuple[int, int]]) -> jax.Array:
    """Pads `x` with zeros by the `widths` of some axes. A negative width crops."""
    return lax.pad(x, 0.0, [(*widths.get(axis, (0, 0)), 0) for axis in range(x.ndim)])


def _add_overlaps(tiles: jax.Array, plan: _AxisPlan) -> jax.Array:
    """Maps `[..., tile_count, point_count, values]` to `[..., padded_size, values]`, summing where halos overlap."""
    tile_axis, size, part_count = tiles.ndim - 3, plan.tile_size, -(-plan.point_count // plan.tile_size)
    parts = jnp.split(tiles, list(range(size, plan.point_count, size)), -2)
    shifted_parts = (
        _pad_axes(part, {tile_axis: (index, part_count - 1 - index), tile_axis + 1: (0, size - part.shape[-2])})
        for index, part in enumerate(parts)
    )
    total = functools.reduce(jnp.add, shifted_parts).reshape(*tiles.shape[:-3], -1, tiles.shape[-1])
    return lax.optimization_barrier(total[..., plan.halo_size : plan.halo_size + plan.padded_size, :])


def _assemble_tiles(x: jax.Array, row_plan: _AxisPlan, column_plan: _AxisPlan, with_halo: bool) -> jax.Array:
    """Applies the transpose of `_transform_tiles`."""
    channel_count = x.shape[-1]

    def transform_axis(x: jax.Array, plan: _AxisPlan, point_axis: int) -> jax.Array:
        slices = [lax.index_in_dim(x, index, point_axis, keepdims=False) for index in range(plan.point_count)]
        tile_axis = slices[0].ndim - 2
        if not with_halo:
            return _combine_slices(plan.output_transform.T, slices, tile_axis + 1)
        if plan.halo_size > 1:
            return _add_overlaps(_combine_slices(plan.input_transform.T, slices, tile_axis + 1), plan)
        # A halo of 1 adds few terms, so one pass that also reads the adjacent tiles is faster than two.
        margin = plan.tile_size - 1
        weights = np.pad(plan.input_transform.T, [(margin, margin), (0, 0)]).reshape(3, plan.tile_size, len(slices))
        shifted_slices = [_pad_axes(values, {tile_axis: (shift, -shift)}) for shift in (-1, 0, 1) for values in slices]
        return _combine_slices(np.hstack([*weights]), shifted_slices, tile_axis + 1)

    x = x.reshape(row_plan.point_count, column_plan.point_count, -1, column_plan.tile_count, channel_count)
    x = transform_axis(x, column_plan, 1)
    x = transform_axis(x.reshape(len(x), -1, row_plan.tile_count, column_plan.padded_size * channel_count), row_plan, 0)
    return x.reshape(len(x), row_plan.padded_size, -1, channel_count)[:, : row_plan.size, : column_plan.size]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_transformed(x: jax.Array, kernel_points: jax.Array, kernel_shape: tuple[int, ...]) -> jax.Array:
    return _compute_forward(x, kernel_points, kernel_shape)[0]


def _compute_forward(
    x: jax.Array, kernel_points: jax.Array, kernel_shape: tuple[int, ...]
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    plans = _plan_axes(x.shape, kernel_shape)
    input_points = _transform_tiles(x, *plans, with_halo=True)
    return _assemble_tiles(input_points @ kernel_points, *plans, with_halo=False), (input_points, kernel_points)


def _compute_backward(
    kernel_shape: tuple[int, ...], residuals: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    input_points, kernel_points = residuals
    plans = _plan_axes(gradient.shape, kernel_shape)
    gradient_points = _transform_tiles(gradient, *plans, with_halo=False)
    input_gradient = _assemble_tiles(gradient_points @ kernel_points.mT, *plans, with_halo=True)
    return input_gradient, jnp.einsum("pti,pto->pio", input_points, gradient_points)


_convolve_transformed.defvjp(_compute_forward, _compute_backward)


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes a 2D convolution with stride 1 and "SAME" padding.

    Args:
      x: float32, shape `[batch, rows, columns, input_channels]`.
      kernel: Shape `[size, size, input_channels, output_channels]`, where `size` is 3 or 5.

    Returns:
      Shape `[batch, rows, columns, output_channels]`.
    """
    row_plan, column_plan = _plan_axes(x.shape, kernel.shape)
    transform = np.kron(row_plan.kernel_transform, column_plan.kernel_transform)
    kernel_points = jnp.dot(transform, kernel.reshape(transform.shape[1], -1)).reshape(-1, *kernel.shape[2:])
    return _convolve_transformed(x, kernel_points, kernel.shape[:2])
