"""A model with its input shape, numerics and regularisation."""

import re
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from noisy_sed.errors import InputError
from noisy_sed.features.base import FeatureSpec
from noisy_sed.ops.backend import Numerics

Variables = dict[str, Any]


class Standardisation(NamedTuple):
    """The statistics of each feature over the training patches, shape `[size]`."""

    mean: Any
    std: Any

    def standardise_patches(self, patches: jax.Array) -> jax.Array:
        """Maps `patches` of shape `[batch, frames, size]` to model inputs of shape `[batch, frames, size, 1]`."""
        return ((patches - self.mean) / self.std)[..., None]


class InferenceState(NamedTuple):
    """Everything that one seed has learnt about mapping patches to logits."""

    variables: Variables
    standardisation: Standardisation


class Classifier:
    """Wraps a Flax module for training and inference.

    The module may have three optional attributes. `numerics` selects its precision and compiler options.
    `regularised_layers` names the layers whose kernels get the L2 penalty. `batch_norm_momentum` states the momentum
    of all its running statistics, which is otherwise derived by differentiation.

    Args:
      module: Maps `(patches, train)` to `(logits, embedding)`.
      class_count: The number of logits.
      spec: The input features.
      patch_frames: The length of an input.
    """

    def __init__(self, module: nn.Module, class_count: int, spec: FeatureSpec, patch_frames: int) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"Expected the model to be an instance of flax.linen.Module, got {module!r}.")
        self.module, self.class_count, self.spec, self.patch_frames = module, class_count, spec, patch_frames
        self.numerics = module.numerics if has_numerics(module) else Numerics()
        self.batch_norm_momentum: float | None = getattr(module, "batch_norm_momentum", None)

    def init_variables(self, key: jax.Array) -> Variables:
        """Returns the initial variables for `key`, after checking the shape of the module's output."""
        # The variables do not depend on the numerics, and the default form is faster to trace.
        module = self.module.clone(numerics=Numerics()) if has_numerics(self.module) else self.module
        patches = jnp.zeros((2, self.patch_frames, self.spec.size, 1))
        output, variables = module.init_with_output(key, patches, train=False)
        if not (isinstance(output, tuple | list) and len(output) == 2 and output[0].shape == (2, self.class_count)):
            raise InputError(
                f"The model must return (logits, embedding), with logits for the data's {self.class_count} classes. "
                f"For 2 patches it returned the shapes {jax.tree.map(jnp.shape, output)}."
            )
        for layer in getattr(module, "regularised_layers", ()):
            if "kernel" not in variables["params"].get(layer, {}):
                raise InputError(
                    f"regularised_layers names {layer!r}, which has no kernel. Layers: {list(variables['params'])}."
                )
        return dict(variables)

    def compute_outputs(self, state: InferenceState, patches: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the float32 logits and flat embeddings of `[batch, frames, size]` patches, in inference mode."""
        inputs = state.standardisation.standardise_patches(patches)
        outputs: Any = self.module.apply(state.variables, inputs, train=False)
        logits, embeddings = outputs
        return logits.astype(jnp.float32), jnp.reshape(embeddings, (len(patches), -1)).astype(jnp.float32)

    def compute_l2_penalty(self, params: Variables) -> jax.Array | float:
        """Returns the sum of the squared kernels of the regularised layers in `params`."""
        layers = getattr(self.module, "regularised_layers", ())
        return sum((jnp.square(params[layer]["kernel"]).sum() for layer in layers), 0.0)


def has_numerics(module: Any) -> bool:
    """Returns whether `module` has a `numerics` field, as the built-in models do."""
    return isinstance(getattr(module, "numerics", None), Numerics)


def describe_module(module: nn.Module) -> str:
    """Returns the class and fields of `module` as text that is the same in every process."""
    return " ".join(re.sub(r" at 0x\w+", "", repr(module)).split())
