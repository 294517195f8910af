"""Loss thresholds, which discarding and pruning have in common (Fonseca et al. 2019, section 2.3)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from noisy_sed.methods.base import Method
from noisy_sed.settings import Setting


def loss_threshold(
    losses: ArrayLike, *, m: ArrayLike = 1.0, percentile: ArrayLike = 100.0, where: ArrayLike = True
) -> jax.Array:
    """Computes the lower of `m * max(losses)` and a percentile of `losses`, without a gradient.

    The defaults reject nothing, so a traced value can enable rejection without a new compilation.

    Args:
      losses: Shape `[example_count]`.
      m: The factor on the maximum, in (0, 1].
      percentile: In (0, 100]. Takes the lower neighbour: of 64 losses, 1, 3 and 5 lie above 99, 96 and 93.
      where: The examples to consider, shaped like `losses`.

    Returns:
      A scalar.
    """
    losses = jax.lax.stop_gradient(jnp.asarray(losses, jnp.float32))
    last_index = jnp.broadcast_to(where, losses.shape).sum() - 1
    sorted_losses = jnp.sort(jnp.where(where, losses, jnp.inf))
    # The factor prevents an integer rank from rounding down in float32.
    rank = jnp.floor(percentile * last_index / 100 * (1 + 2e-7)).astype(jnp.int32)
    return jnp.minimum(m * sorted_losses[last_index], sorted_losses[jnp.minimum(rank, last_index)])


def keep_mask(
    losses: ArrayLike, *, m: ArrayLike = 1.0, percentile: ArrayLike = 100.0, where: ArrayLike = True
) -> jax.Array:
    """Returns False for `losses` above `loss_threshold`, which has the same arguments, and outside `where`.

    A NaN loss is kept, so that divergence is detected.
    """
    return ~jnp.greater(losses, loss_threshold(losses, m=m, percentile=percentile, where=where)) & where


def masked_mean(losses: ArrayLike, keep: ArrayLike) -> jax.Array:
    """Returns the mean of `losses` where the mask `keep` of the same shape is True, or 0 if it is nowhere."""
    return jnp.where(keep, losses, 0).sum() / jnp.maximum(jnp.sum(keep), 1)


def create_threshold_settings(subject: str, start_epoch: int, percentile: float) -> dict[str, Setting]:
    """Returns the settings of a `ThresholdMethod` that rejects `subject`, with these defaults."""
    return {
        "threshold": Setting("none", f"The rule for {subject}", ("none", "max", "percentile")),
        "start_epoch": Setting(start_epoch, "Epochs before it starts (n1)", at_least=0),
        "m": Setting(0.93, "With `max`: the threshold as a fraction of the largest loss", above=0, at_most=1),
        "percentile": Setting(percentile, "With `percentile`: the threshold", above=0, at_most=100),
        "q": Setting(None, "Its exponent of the Lq loss; by default `loss.q`", above=0, at_most=1, value_type=float),
    }


class ThresholdMethod(Method):
    """Base class of the methods that reject samples above a loss threshold."""

    metric_group = "rejected"

    def is_enabled(self) -> bool:
        return self.options.threshold != "none"

    def find_unmet_requirements(self) -> dict[str, str]:
        rules = {"m": "max", "percentile": "percentile"}
        return {
            key: f"config.{self.name}.threshold={rule}" for key, rule in rules.items() if self.options.threshold != rule
        }

    def get_thresholds(self) -> dict[str, np.float32]:
        """Returns `m` and `percentile`. The one that is not in use has the value that rejects nothing."""
        rule = self.options.threshold
        return {
            "m": np.float32(self.options.m if rule == "max" else 1),
            "percentile": np.float32(self.options.percentile if rule == "percentile" else 100),
        }
