"""Mixup (Fonseca et al. 2019, sections 2.2 and 4.2)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from noisy_sed.data.sampling import BatchPlan
from noisy_sed.methods.base import Batch, Method, State, Values
from noisy_sed.settings import Setting

Examples = tuple[jax.Array, jax.Array]  # inputs and targets, each with a leading batch axis


def _mix_pair(example: Examples, partner: Examples, weight: jax.Array) -> Examples:
    return jax.tree.map(lambda first, second: weight * first + (1 - weight) * second, example, partner)


def mix(batch: Examples, partners: Examples, weights: jax.Array) -> Examples:
    """Computes `weight * example + (1 - weight) * partner` on inputs and targets (equation 3).

    Args:
      batch: `(inputs, targets)`, each of shape `[batch, ...]`.
      partners: Shaped like `batch`.
      weights: Shape `[batch]`.

    Returns:
      The mixed `(inputs, targets)`.
    """
    return jax.vmap(_mix_pair)(batch, partners, weights)


def mixup(
    key: jax.Array, batch: Examples, alpha: ArrayLike, partners: Examples | None = None, enabled: ArrayLike = True
) -> Examples:
    """Mixes each example with a partner, with an independent weight from Beta(alpha, alpha).

    Args:
      key: A random key.
      batch: `(inputs, targets)`, each of shape `[batch, ...]`.
      alpha: The parameter of the Beta distribution. 0 leaves the batch unchanged.
      partners: Another batch; by default a permutation of `batch`.
      enabled: False leaves the batch unchanged. For a warm-up, pass `epoch >= warmup_epochs`, which may be traced.

    Returns:
      The mixed `(inputs, targets)`.
    """
    weight_key, order_key = jax.random.split(key)
    batch_size = len(batch[0])
    if partners is None:
        order = jax.random.permutation(order_key, batch_size)
        partners = jax.tree.map(lambda values: jnp.asarray(values)[order], batch)
    weights = jax.random.beta(weight_key, alpha, alpha, (batch_size,))
    return mix(batch, partners, jnp.where(jnp.logical_and(enabled, jnp.greater(alpha, 0)), weights, 1))


class Mixup(Method):
    """Mixup after a warm-up, with partners from the same batch or from another."""

    settings = {
        "alpha": Setting(0.0, "Parameter of the Beta distribution; 0 disables mixup", at_least=0),
        "partners": Setting("intra", "From the same batch, or from another", ("intra", "inter")),
        "warmup_epochs": Setting(0, "Epochs before mixup starts", at_least=0),
    }
    metric_defaults = {"mixup": False}
    resets_plateau = uses_partners = True

    def is_enabled(self) -> bool:
        return self.options.alpha > 0

    def get_stage_epochs(self) -> Sequence[int]:
        return (self.options.warmup_epochs,)

    def plan_epoch(self, plan: BatchPlan, rng: np.random.Generator) -> BatchPlan:
        examples, alpha = plan.patch_indices[:, 0], self.options.alpha
        partners = rng.permuted(examples if self.options.partners == "intra" else np.roll(examples, 1, 0), axis=1)
        # Drawn on the host, since the Beta sampler's rejection loop compiles slowly and stalls an accelerator.
        return plan.add_partners(partners, rng.beta(alpha, alpha, examples.shape))

    def compute_metrics(self, state: State, keep_mask: np.ndarray) -> dict[str, Any]:
        return {"mixup": True}

    @staticmethod
    def transform_batch(key: jax.Array, batch: Batch, values: Values) -> Batch:
        if (partner := batch.partner) is None:
            return batch
        inputs, targets = mix((batch.inputs, batch.targets), (partner.inputs, partner.targets), batch.weights)
        return batch._replace(inputs=inputs, targets=targets)
