"""Convolutional models for spectrogram patches: the two of Fonseca et al. (2019), and a compact one."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from noisy_sed.models.layers import BatchNorm, BuiltinModel, Conv, HalfDropout
from noisy_sed.ops.backend import Numerics, apply_cpu_barrier
from noisy_sed.ops.pooling import apply_max_pool


class Baseline(BuiltinModel):
    """The baseline of Fonseca et al. (2019): three pre-activation convolutions and one hidden layer.

    It has 531,238 parameters at 20 classes.

    Attributes:
      init_scale: The factor on He's initial kernels. At 1, as published, most hidden units die in the first epoch.
    """

    init_scale: float = 1.0
    regularised_layers: ClassVar = ("hidden", "logits")

    @nn.compact
    def __call__(self, patches: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """Maps `patches`, `[batch, frames, bands, 1]`, to logits `[batch, classes]` and an embedding `[batch, 64]`."""
        dtype = self.numerics.dtype
        he_normal = nn.initializers.variance_scaling(2 * self.init_scale**2, "fan_in", "truncated_normal")
        x = patches.astype(dtype)
        for features, pool_window in ((24, (4, 2)), (48, (4, 2)), (48, None)):
            x = nn.relu(BatchNorm()(x, train=train))
            x, bias = Conv(features, 5, self.numerics, he_normal)(x)
            x = nn.relu(BatchNorm(pool_window)(x, bias, train=train))  # ReLU commutes with max pooling
        x = HalfDropout()(x.reshape(len(x), -1), train=train)
        embedding = nn.relu(nn.Dense(64, dtype=dtype, kernel_init=he_normal, name="hidden")(x))
        embedding = embedding.astype(jnp.float32)
        x = HalfDropout()(embedding, train=train)
        return nn.Dense(self.num_classes, kernel_init=he_normal, name="logits")(x), embedding


class Block(nn.Module):
    """A dense block with squeeze-and-excitation. Its class name is part of the stored variable paths."""

    features: int
    numerics: Numerics

    @nn.compact
    def __call__(self, x: jax.Array, input_bias: jax.Array, train: bool) -> jax.Array:
        """Prepends `features` gated channels to `x + input_bias`, and halves the time and frequency axes."""
        branch, bias = Conv(self.features, 1, self.numerics)(nn.relu(BatchNorm()(x, input_bias, train=train)))
        branch, bias = Conv(self.features, 3, self.numerics)(nn.relu(BatchNorm()(branch, bias, train=train)))
        glorot = nn.initializers.glorot_uniform()
        gate = nn.relu(nn.Dense(self.features // 2, kernel_init=glorot)(branch.mean((1, 2), jnp.float32) + bias))
        gate = nn.sigmoid(nn.Dense(self.features, kernel_init=glorot)(gate))
        # The gate is positive, so max pooling can precede both the gating and the concatenation.
        branch, x = (apply_max_pool(feature_map, (2, 2), "SAME") for feature_map in (branch, x))
        return jnp.concatenate([(branch + bias) * gate[:, None, None], x + input_bias], -1).astype(x.dtype)


class DenSE(BuiltinModel):
    """DenSE of Fonseca et al. (2019): four dense blocks with squeeze-and-excitation, and a linear classifier.

    It has 456,884 parameters at 20 classes. The embedding is the last feature map, averaged over time and frequency.
    """

    regularised_layers: ClassVar = ("logits",)

    @nn.compact
    def __call__(self, patches: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """Maps `patches`, `[batch, frames, bands, 1]`, to logits `[batch, classes]` and an embedding `[batch, 256]`."""
        x = BatchNorm()(patches.astype(self.numerics.dtype), train=train)
        x, bias = Conv(15, 3, self.numerics, concatenate_input=True)(x)
        for features in (16, 32, 64, 128):
            x, bias = Block(features, self.numerics)(x, bias, train), jnp.zeros(())
        x = nn.relu(BatchNorm()(x, train=train)).astype(jnp.float32)
        flattened = HalfDropout()(x.reshape(len(x), -1), train=train)
        logits = nn.Dense(self.num_classes, kernel_init=nn.initializers.he_normal(), name="logits")(flattened)
        return logits, x.mean((1, 2))


class Compact(BuiltinModel):
    """Four convolutions, then mean and max pooling over time. It trains 6 times as fast as DenSE, to suit ensembles.

    Its parameter shapes do not depend on the patch size.
    """

    @nn.compact
    def __call__(self, patches: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """Maps `patches`, `[batch, frames, bands, 1]`, to logits `[batch, classes]` and an embedding `[batch, 256]`."""
        he_normal = nn.initializers.he_normal()
        x = _extract_stem_windows(patches.astype(self.numerics.dtype))
        for features, kernel_size, is_pooled in ((24, 1, True), (48, 3, True), (96, 3, True), (128, 3, False)):
            x, bias = Conv(features, kernel_size, self.numerics, he_normal)(x)
            pool_window = (min(x.shape[1], 2), min(x.shape[2], 2)) if is_pooled else None
            x = nn.relu(BatchNorm(pool_window)(apply_cpu_barrier(x) if kernel_size == 1 else x, bias, train=train))
        frame_features = x.mean(2, jnp.float32)
        embedding = jnp.concatenate([frame_features.mean(1), frame_features.max(1)], -1)
        x = HalfDropout()(embedding, train=train)
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="logits")(x), embedding


def _extract_stem_windows(patches: jax.Array) -> jax.Array:
    """Returns the inputs of a 6x6 convolution with stride 2 as 36 channels, and the frequency coordinate as 4 more."""
    batch_size, row_count, column_count = len(patches), patches.shape[1] // 2, patches.shape[2] // 2
    shape = (batch_size, row_count, column_count, 4)
    blocks = patches[:, : 2 * row_count, : 2 * column_count].reshape(batch_size, row_count, 2, column_count, 2)
    blocks = jnp.pad(blocks.swapaxes(2, 3).reshape(shape), [(0, 0), (1, 1), (1, 1), (0, 0)])
    row_windows = jnp.concatenate([blocks[:, :, offset : offset + column_count] for offset in range(3)], -1)
    row_windows = apply_cpu_barrier(row_windows)
    # Without the coordinate, pooling over frequency would discard pitch. Four copies weight it like one 2x2 block.
    coordinate = jnp.broadcast_to(jnp.linspace(-1.5, 1.5, column_count, dtype=blocks.dtype)[:, None], shape)
    return jnp.concatenate([*(row_windows[:, offset : offset + row_count] for offset in range(3)), coordinate], -1)
