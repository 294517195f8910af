"""Calls the methods' traced hooks inside the compiled step."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from noisy_sed.errors import InputError
from noisy_sed.methods.base import Batch, Method, Values

_FIXED_FIELDS = ("labels", "clip_indices", "weights")


@dataclasses.dataclass(frozen=True)
class TracedHooks:
    """Applies each method's traced hooks in order, and cancels the effect of those that are not active.

    Arrays have the shapes that the `Method` hook of the same name documents.
    """

    methods: Mapping[str, type[Method]]
    method_values: Mapping[str, Values]
    method_is_active: Mapping[str, jax.Array]
    clip_states: dict[str, Values]
    step_key: jax.Array

    def augment_features(self, features: jax.Array, clip_indices: jax.Array, side: int) -> jax.Array:
        """Returns the augmented `features` of `clip_indices`. `side` is 0 for the examples, and 1 for partners."""
        for name, hook, is_active in self._list_overrides("augment_features"):
            new_features = hook(self._derive_key(name, side), features, self._get_values(name, clip_indices))
            _check_shape(f"{self.methods[name].__name__}.augment_features", new_features, features.shape)
            features = jnp.where(is_active, new_features, features)
        return features

    def transform_batch(self, batch: Batch, partner: Batch | None = None) -> Batch:
        """Returns the transformed `batch`. Each method sees `partner` as the earlier methods have left it."""

        def apply_hook(name: str, hook: Callable[..., Batch], is_active: jax.Array, old: Batch, side: int) -> Batch:
            key = jax.random.fold_in(self._derive_key(name, side), 2**31)  # distinct from that of augment_features
            new = hook(key, old, self._get_values(name, old.clip_indices))
            hook_name = f"{self.methods[name].__name__}.transform_batch"
            if not isinstance(new, Batch) or any(getattr(new, key) is not getattr(old, key) for key in _FIXED_FIELDS):
                raise InputError(
                    f"{hook_name} must return the batch with only `inputs` or `targets` replaced. "
                    "To weight examples, use transform_losses."
                )
            _check_shape(f"{hook_name}(...).inputs", new.inputs, old.inputs.shape)
            _check_shape(f"{hook_name}(...).targets", new.targets, old.targets.shape)
            inputs = jnp.where(is_active, new.inputs, old.inputs)
            return old._replace(inputs=inputs, targets=jnp.where(is_active, new.targets, old.targets))

        for override in self._list_overrides("transform_batch"):
            batch = apply_hook(*override, batch._replace(partner=partner), 0)
            partner = partner and apply_hook(*override, partner, 1)
        return batch._replace(partner=partner)

    def transform_losses(self, losses: jax.Array, logits: jax.Array, batch: Batch) -> jax.Array:
        """Returns the transformed `losses` of `batch`, given its `logits`."""
        for name, hook, is_active in self._list_overrides("transform_losses"):
            arguments = gate_gradient(losses, is_active), gate_gradient(logits, is_active)
            new_losses = hook(*arguments, batch, self._get_values(name, batch.clip_indices))
            _check_shape(f"{self.methods[name].__name__}.transform_losses", new_losses, losses.shape)
            losses = jnp.where(is_active, new_losses, losses)
        return losses

    def select_examples(self, losses: jax.Array, batch: Batch) -> jax.Array:
        """Returns the examples of `batch` that every active method keeps, given their `losses`."""
        keep_mask = jnp.ones(len(losses), bool)
        for name, hook, is_active in self._list_overrides("select_examples"):
            mask = hook(losses, batch, self._get_values(name, batch.clip_indices))
            _check_shape(f"{self.methods[name].__name__}.select_examples", mask, losses.shape)
            keep_mask &= jnp.logical_or(mask, ~is_active)
        return keep_mask

    def update_clip_states(self, logits: jax.Array, batch: Batch) -> dict[str, Values]:
        """Returns all clip states, with the rows of `batch` updated from its `logits`."""
        clip_states = dict(self.clip_states)
        for name, hook, is_active in self._list_overrides("update_clip_state"):
            values, state = self._get_values(name, batch.clip_indices), dict(clip_states[name])
            for key, rows in hook(logits, batch, values).items():
                _check_shape(f"{self.methods[name].__name__}.update_clip_state(...)[{key!r}]", rows, values[key].shape)
                state[key] = state[key].at[batch.clip_indices].set(jnp.where(is_active, rows, values[key]))
            clip_states[name] = state
        return clip_states

    def _list_overrides(self, hook_name: str) -> Iterator[tuple[str, Callable[..., Any], jax.Array]]:
        for name, method_class in self.methods.items():
            if (hook := getattr(method_class, hook_name)) is not getattr(Method, hook_name):
                yield name, hook, self.method_is_active[name]

    def _get_values(self, name: str, clip_indices: jax.Array) -> Values:
        rows = {key: values[clip_indices] for key, values in self.clip_states.get(name, {}).items()}
        return self.method_values[name] | rows

    def _derive_key(self, name: str, side: int) -> jax.Array:
        return jax.random.fold_in(self.step_key, self.methods[name].get_random_stream(name) + side)


def gate_gradient(values: jax.Array, is_active: jax.Array) -> jax.Array:
    """Returns `values`, with no gradient unless `is_active`. Unlike a product with 0, this also blocks a NaN."""
    return jnp.where(is_active, values, jax.lax.stop_gradient(values))


def _check_shape(name: str, values: jax.Array, expected_shape: tuple[int, ...]) -> None:
    if jnp.shape(values) != expected_shape:
        raise InputError(f"Expected {name} to have the shape {expected_shape}, got {jnp.shape(values)}.")
