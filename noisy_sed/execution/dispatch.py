"""How much work one device call contains, on each platform."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from noisy_sed.ops.backend import Numerics, get_platform

_ACCELERATOR_INFERENCE_BATCH_SIZE = 512
_CPU_INFERENCE_BATCH_VALUES, _MIN_CPU_BATCH_SIZE, _MAX_CPU_BATCH_SIZE = 40_000, 4, 16


@dataclasses.dataclass(frozen=True)
class DispatchConfig:
    """Sizes of device calls."""

    on_accelerator: bool
    train_patches_per_call: int
    inference_batches_per_call: int
    max_patches_per_device: int = 0  # several seeds train on one device while their batch sizes sum to at most this

    @classmethod
    def from_numerics(cls, numerics: Numerics) -> Self:
        """Returns the sizes for the current platform and a model's `numerics`."""
        if (platform := get_platform()) != "cpu":
            # The networks are small, so launches would dominate short calls. A TPU is slow at the grouped
            # convolutions that several seeds per device become.
            return cls(True, 4096, 1, 0 if platform == "tpu" else 512)
        # Each call maps its temporaries again, and a loop pays those page faults once. But inside a loop, the
        # gradient of XLA's convolution takes a slow path.
        return cls(False, 1024 if numerics.cpu_kernels else 0, 16)

    def compute_inference_batch_size(self, patch_values: int) -> int:
        """Returns the batch size for patches of `patch_values` values. On a CPU, it fits a core's cache."""
        if self.on_accelerator:
            return _ACCELERATOR_INFERENCE_BATCH_SIZE
        return min(max(_CPU_INFERENCE_BATCH_VALUES // patch_values, _MIN_CPU_BATCH_SIZE), _MAX_CPU_BATCH_SIZE)

    def compute_steps_per_call(self, batch_size: int, step_count: int) -> int:
        """Divides an epoch of `step_count` steps of `batch_size` evenly, so that its last call is nearly full."""
        call_count = math.ceil(step_count / max(self.train_patches_per_call // batch_size, 1))
        return math.ceil(step_count / call_count)

    def run_loop(self, body: Callable[[Any, Any], Any], carry: Any, count: jax.Array, max_count: int) -> Any:
        """Returns `carry` after `body(index, carry)` for a traced `count` of iterations, from 0 to `max_count`."""
        if max_count > 1 and not self.on_accelerator:
            return jax.lax.fori_loop(0, count, body, carry)

        # With a dynamic trip count, a GPU synchronises with the host on every iteration. Masked iterations cost less.
        def run_masked(index: jax.Array | int, carry: Any) -> Any:
            return jax.tree.map(lambda new, old: jnp.where(index < count, new, old), body(index, carry), carry)

        return jax.lax.fori_loop(0, max_count, run_masked, carry) if max_count > 1 else run_masked(0, carry)
