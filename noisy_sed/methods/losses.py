"""Per-example losses in float32, and their registry. Equations are those of Fonseca et al. (2019)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from noisy_sed.errors import InputError
from noisy_sed.registry import Registry
from noisy_sed.settings import Setting

LossFunction = Callable[..., jax.Array]


def _compute_log_probabilities(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    if jnp.shape(logits)[-1:] != jnp.shape(targets)[-1:] or jnp.ndim(targets) < jnp.ndim(logits):
        raise ValueError(
            f"Expected targets to be distributions shaped like the logits, {jnp.shape(logits)}, "
            f"got shape {jnp.shape(targets)}. Convert class indices with jax.nn.one_hot."
        )
    return jax.nn.log_softmax(jnp.asarray(logits, jnp.float32))


def cce_loss(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Computes the categorical cross-entropy, `-sum_k y_k log p_k` (equation 1).

    Args:
      logits: Shape `[..., class_count]`.
      targets: Distributions y, shaped like `logits`.

    Returns:
      One loss per example, shape `[...]`.
    """
    return -jnp.sum(jnp.where(targets == 0, 0, _compute_log_probabilities(logits, targets)) * targets, -1)


def lq_loss(logits: ArrayLike, targets: ArrayLike, q: ArrayLike) -> jax.Array:
    """Computes the Lq loss, `(1 - (sum_k y_k p_k)^q) / q` (equation 4).

    Args:
      logits: Shape `[..., class_count]`.
      targets: Distributions y, shaped like `logits`.
      q: In (0, 1]. The loss tends to cross-entropy near 0, and is half the absolute error at 1.

    Returns:
      One loss per example, shape `[...]`.
    """
    log_probabilities = _compute_log_probabilities(logits, targets)
    log_agreement = jax.nn.logsumexp(log_probabilities, -1, b=jnp.asarray(targets, jnp.float32))
    return -jnp.expm1(q * log_agreement) / q


def soft_lq_loss(logits: ArrayLike, targets: ArrayLike, q: ArrayLike) -> jax.Array:
    """Computes `sum_k y_k (1 - p_k^q) / q`, with the arguments and result of `lq_loss`.

    The two are equal on one-hot targets. On soft targets a one-hot prediction minimises `lq_loss`, which cancels
    label smoothing, but does not minimise this loss.
    """
    return -jnp.sum(jnp.expm1(q * _compute_log_probabilities(logits, targets)) * targets, -1) / q


class Loss(NamedTuple):
    """A loss function and its settings, by key within `config.loss`. A key's last part is the function's keyword."""

    function: LossFunction
    settings: Mapping[str, Setting] = {}

    def compute_losses(self, logits: jax.Array, targets: jax.Array, values: Mapping[str, ArrayLike]) -> jax.Array:
        """Returns one loss per row of `logits` and `targets`, given the settings' `values` by key."""
        losses = self.function(logits, targets, **{key.rpartition(".")[2]: values[key] for key in self.settings})
        if jnp.shape(losses) != (len(targets),):
            raise InputError(
                f"The loss must return one value per example, shape {(len(targets),)}, got {jnp.shape(losses)}."
            )
        return losses


_LQ_SETTINGS = {"q": Setting(0.7, "Exponent of the Lq loss", above=0, at_most=1)}
LOSSES = Registry[Loss](
    "loss", {"cce": Loss(cce_loss), "lq": Loss(lq_loss, _LQ_SETTINGS), "soft_lq": Loss(soft_lq_loss, _LQ_SETTINGS)}
)


def register_loss(name: str, function: LossFunction, settings: Mapping[str, Setting] | None = None) -> None:
    """Makes a loss available as `config.loss.name=NAME`.

    Args:
      name: The name in configs and run directories.
      function: Maps `(logits, targets, **settings)`, both arrays `[batch, class_count]`, to losses of shape `[batch]`.
      settings: Its numeric keywords. Each becomes the key `config.loss.NAME.KEYWORD`, and is traced.
    """
    if not callable(function):
        raise InputError(f"Expected a function for the loss {name!r}, got {function!r}.")
    if name in ("name", *_LQ_SETTINGS):
        raise InputError(f"Cannot register the loss {name!r}: config.loss.{name} is a key.")
    for keyword, setting in (settings := settings or {}).items():
        if not (isinstance(setting, Setting) and isinstance(setting.default, int | float)):
            raise InputError(f"Expected a Setting with a numeric default for {name}.{keyword}, got {setting!r}.")
    LOSSES.register(name, Loss(function, {f"{name}.{keyword}": setting for keyword, setting in settings.items()}))
