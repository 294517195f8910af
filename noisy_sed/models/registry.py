"""The registry of models. Listing the names does not import Flax."""

from collections.abc import Callable
from typing import Any

from noisy_sed.errors import InputError
from noisy_sed.ops.backend import Numerics as Numerics
from noisy_sed.registry import Registry

MODELS = Registry[Callable[..., Any]](
    "model",
    {
        "baseline": "noisy_sed.models.cnn:Baseline",
        "dense": "noisy_sed.models.cnn:DenSE",
        "compact": "noisy_sed.models.cnn:Compact",
        "head": "noisy_sed.models.head:Head",
    },
)


def register_model(name: str, model_class: Callable[[int], Any]) -> None:
    """Makes a model available as `config.model.name=NAME`.

    Args:
      name: The name in configs and run directories.
      model_class: Takes the number of classes, and returns a Flax module whose `__call__(patches, train)` maps
        `[batch, frames, size, 1]` to `(logits, embedding)`. `Classifier` lists its optional attributes.
    """
    if not isinstance(model_class, type) and (not callable(model_class) or hasattr(model_class, "apply")):
        raise InputError(f"Expected a Flax module class for the model {name!r}, got {type(model_class).__name__}.")
    MODELS.register(name, model_class)
