"""The classification head for the embeddings of a pretrained encoder."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from noisy_sed.models.layers import BuiltinModel, HalfDropout


class Head(BuiltinModel):
    """A perceptron with one hidden layer. It always runs in float32: it is too small to gain from lower precision."""

    regularised_layers: ClassVar = ("hidden", "logits")

    @nn.compact
    def __call__(self, vectors: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        """Maps `vectors`, `[batch, 1, size, 1]`, to logits `[batch, classes]` and an embedding `[batch, 64]`."""
        x = HalfDropout()(vectors.reshape(len(vectors), -1).astype(jnp.float32), train=train)
        embedding = nn.relu(nn.Dense(64, name="hidden")(x))
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="logits")(embedding), embedding
