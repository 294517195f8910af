"""Fingerprints of a user's components, which detect a changed component although a run stores no code."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from noisy_sed.features.base import FEATURE_EXTRACTORS, FeatureExtractor
from noisy_sed.models.classifier import describe_module
from noisy_sed.models.registry import MODELS

_LOGIT_SCALES = (0.5, 4.0, 16.0)
_RELATIVE_TOLERANCE = 1e-4  # covers the rounding of another device or JAX version


def fingerprint_model(
    config: ConfigDict, class_count: int, extractor: FeatureExtractor, module: nn.Module | None
) -> dict[str, str | None]:
    """Describes the user's components that prediction needs. A built-in component is None.

    Args:
      config: Names the registered model and feature extractor.
      class_count: The number of classes.
      extractor: The extractor of `config`.
      module: The `model` argument of `train` or `load`.
    """
    is_registered_model = module is None and config.model.name not in MODELS.builtin_names
    is_registered_extractor = extractor.reads_audio and config.features.name not in FEATURE_EXTRACTORS.builtin_names
    return {
        "model": None if module is None else describe_module(module),
        "registered_model": describe_module(MODELS[config.model.name](class_count)) if is_registered_model else None,
        "feature_extractor": extractor.cache_key if is_registered_extractor else None,
    }


def fingerprint_loss(loss: Callable[..., jax.Array], batch_size: int, class_count: int) -> dict[str, Any]:
    """Identifies `loss` by what it computes, since different functions can have one name.

    Fixed inputs alone would miss a constant that they do not exercise, such as a clipping bound. So the fingerprint
    also has a digest of the traced program.

    Args:
      loss: Maps `(logits, targets)`, each `[batch_size, class_count]`, to one value per example.
      batch_size: The number of rows.
      class_count: The number of columns.
    """

    def summarise_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jax.numpy.abs(loss(logits, targets)).mean()

    logits = np.sin(np.arange(batch_size * class_count, dtype=np.float32)).reshape(batch_size, class_count)
    one_hot = np.eye(class_count, dtype=np.float32)[np.arange(batch_size) % class_count]
    all_targets = one_hot, 0.7 * one_hot + 0.3 * np.roll(one_hot, 1, 1)
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(summarise_loss)
        values = [float(compiled(scale * logits, targets)) for scale in _LOGIT_SCALES for targets in all_targets]
        program = compiled.trace(logits, one_hot).lower(lowering_platforms=("cpu",)).as_text()
    return {
        "values": [value if np.isfinite(value) else None for value in values],
        "program": hashlib.sha256(re.sub(r"@\S+?(?=[( ])", "@", program).encode()).hexdigest()[:16],  # without names
        "jax": jax.__version__,
    }


def is_same_loss(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    """Compares two results of `fingerprint_loss`. Programs are comparable only within one JAX version."""
    stored_values, current_values = (np.array(fingerprint["values"], float) for fingerprint in (stored, current))
    has_same_program = stored["program"] == current["program"] or stored["jax"] != current["jax"]
    return has_same_program and np.allclose(stored_values, current_values, _RELATIVE_TOLERANCE, 0, equal_nan=True)
