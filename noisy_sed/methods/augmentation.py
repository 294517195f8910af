"""Label-preserving random transformations of log-power spectrograms."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from noisy_sed.methods.base import Method, State, Values
from noisy_sed.settings import Setting


def random_gain(key: jax.Array, patches: jax.Array, max_db: ArrayLike) -> jax.Array:
    """Applies a uniform random gain to each example.

    Args:
      key: A random key.
      patches: log10 power, shape `[batch, frames, bands]`.
      max_db: The maximum absolute gain, in dB.

    Returns:
      An array shaped like `patches`.
    """
    return patches + jax.random.uniform(key, (len(patches), 1, 1), minval=-1) * max_db / 10


def random_band_shift(key: jax.Array, patches: jax.Array, max_bands: ArrayLike) -> jax.Array:
    """Shifts each example in frequency by a uniform random number of bands, repeating the edge band.

    Args:
      key: A random key.
      patches: Shape `[batch, frames, bands]`.
      max_bands: The maximum absolute shift.

    Returns:
      An array shaped like `patches`.
    """
    shifts = jnp.floor(jax.random.uniform(key, (len(patches), 1)) * (2 * max_bands + 1)) - max_bands
    band_count = patches.shape[2]
    band_indices = jnp.clip(jnp.arange(band_count) + shifts, 0, band_count - 1).astype(int)
    return jax.vmap(lambda patch, indices: patch[:, indices])(patches, band_indices)


class Augmentation(Method):
    """Random gain and frequency shift. It has no effect on features other than log power."""

    settings = {
        "gain_db": Setting(0.0, "Maximum random gain, up or down", at_least=0, at_most=60, allows_auto=True),
        "shift_bands": Setting(
            0, "Maximum random frequency shift, up or down", at_least=0, at_most=1024, allows_auto=True
        ),
    }

    def is_enabled(self) -> bool:
        return bool(self.options.gain_db or self.options.shift_bands)

    @classmethod
    def get_random_stream(cls, name: str) -> int:
        return 1  # stored runs resume with the same draws

    def get_hyperparameters(self, state: State) -> Values:
        return super().get_hyperparameters(state) if self.dataset.extractor.spec.is_log_power else {}

    @staticmethod
    def augment_features(key: jax.Array, features: jax.Array, values: Values) -> jax.Array:
        if not values:
            return features
        gain_key, shift_key = jax.random.split(key)
        return random_gain(gain_key, random_band_shift(shift_key, features, values["shift_bands"]), values["gain_db"])
