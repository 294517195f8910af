"""Layers of the built-in models. Their variables have the names and shapes of the Flax equivalents.

Flax derives variable paths and dropout keys from the class names, so renaming a class invalidates stored runs.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from noisy_sed.ops.backend import Numerics
from noisy_sed.ops.convolution import convolve
from noisy_sed.ops.pooling import WindowShape, apply_max_pool

BATCH_NORM_EPSILON = 1e-3
BATCH_NORM_MOMENTUM = 0.99


class Conv(nn.Module):
    """`nn.Conv` with a square kernel and "SAME" padding, which returns its bias instead of adding it.

    The next layer absorbs the bias at no cost, whereas adding it takes a pass over the largest arrays.

    Attributes:
      features: The number of output channels.
      kernel_size: The height and width of the kernel.
      numerics: Selects the convolution's implementation.
      kernel_init: The kernel's initialiser.
      concatenate_input: Whether to prepend the input's channels to the output's.
    """

    features: int
    kernel_size: int
    numerics: Numerics
    kernel_init: nn.initializers.Initializer = nn.initializers.glorot_uniform()
    concatenate_input: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the convolution of `x`, `[batch, rows, columns, channels]`, and the bias, `[channels]`."""
        size, channel_count = self.kernel_size, x.shape[-1]
        kernel = self.param("kernel", self.kernel_init, (size, size, channel_count, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.concatenate_input:
            identity = jnp.pad(jnp.eye(channel_count)[None, None], [(size // 2,) * 2] * 2 + [(0, 0)] * 2)
            kernel, bias = jnp.concatenate([identity, kernel], -1), jnp.pad(bias, (channel_count, 0))
        return convolve(x, kernel.astype(x.dtype), self.numerics.cpu_kernels), bias


class BatchNorm(nn.Module):
    """`nn.BatchNorm` with float32 statistics, followed by max pooling with "VALID" padding if `pool_window` is set."""

    pool_window: WindowShape | None = None

    @nn.compact
    def __call__(self, x: jax.Array, input_bias: jax.Array | float = 0.0, *, train: bool) -> jax.Array:
        """Normalises `x + input_bias`, `[batch, rows, columns, channels]`. With `train`, uses batch statistics."""
        shape = (x.shape[-1],)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = running_mean.value - input_bias, running_variance.value
        if train:
            x_float32 = x.astype(jnp.float32)
            mean = x_float32.mean((0, 1, 2))
            variance = jnp.maximum(jnp.square(x_float32).mean((0, 1, 2)) - mean * mean, 0)
            if not self.is_initializing():
                momentum = BATCH_NORM_MOMENTUM
                running_mean.value = momentum * running_mean.value + (1 - momentum) * (mean + input_bias)
                running_variance.value = momentum * running_variance.value + (1 - momentum) * variance
        slope = scale * jax.lax.rsqrt(variance + BATCH_NORM_EPSILON)
        offset = bias - mean * slope
        if self.pool_window:
            # The affine map is monotonic, so pooling can precede it and reduce the data to normalise. In a channel
            # with a negative slope, the maximum output corresponds to the minimum input.
            sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
            x, slope = apply_max_pool(x * sign, self.pool_window, "VALID"), slope * sign
        return (x * slope + offset).astype(x.dtype)


class HalfDropout(nn.Module):
    """`nn.Dropout(0.5)` that generates 1 random bit per value instead of 32."""

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        """Applies dropout to `x`, `[batch, features]`, if `train` is true."""
        if not train:
            return x
        words = jax.random.bits(self.make_rng("dropout"), (len(x), 1, -(-x.shape[1] // 32)), jnp.uint32)
        bits = (words >> jnp.arange(32, dtype=jnp.uint32)[:, None]) & 1
        return x * (2 * bits.astype(x.dtype)).reshape(len(x), -1)[:, : x.shape[1]]


class BuiltinModel(nn.Module):
    """Base class of the built-in models, which map `(patches, train)` to `(logits, embedding)`.

    Attributes:
      num_classes: The number of logits.
      numerics: The precision and kernels.
      regularised_layers: The names of the layers whose kernels have an L2 penalty.
      batch_norm_momentum: The decay of the running statistics.
    """

    num_classes: int
    numerics: Numerics = Numerics()
    regularised_layers: ClassVar[tuple[str, ...]] = ()
    batch_norm_momentum: ClassVar[float] = BATCH_NORM_MOMENTUM
