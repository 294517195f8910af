"""Selects the precision, kernels and compiler options for a platform. No other module queries JAX's backend."""

import contextlib
import dataclasses
import functools
import logging
import os
import subprocess
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

logger = logging.getLogger(__name__)

_CPU_COMPILER_OPTIONS = {
    # Each operation already uses every core, and a sequential schedule reuses memory.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
_NVIDIA_SMI_TIMEOUT_S = 10


def get_platform() -> str:
    """Returns JAX's default platform: "cpu", "gpu" or "tpu"."""
    return jax.default_backend()


@dataclasses.dataclass(frozen=True)
class Numerics:
    """The precision and kernels of a model. Its parameters are float32, and valid under every choice.

    Attributes:
      dtype: The type of the activations.
      cpu_kernels: Whether to use Winograd convolution. If true, compile with `Numerics.jit` instead of `jax.jit`.
    """

    dtype: Any = jnp.float32
    cpu_kernels: bool = False

    @classmethod
    def best(cls, precision: str = "auto", platform: str | None = None) -> Numerics:
        """Returns the fastest numerics for a platform.

        Args:
          precision: "float32", "bfloat16", or "auto" for float32 on a CPU and bfloat16 on an accelerator.
          platform: "cpu", "gpu" or "tpu". Defaults to `get_platform()`.
        """
        is_cpu = (platform or get_platform()) == "cpu"
        if precision == "auto":
            precision = "float32" if is_cpu else "bfloat16"
        # Winograd's rounding error is too large in bfloat16, and accelerators have fast native convolutions.
        return cls(jnp.dtype(precision).type, cpu_kernels=is_cpu and precision == "float32")

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Returns `jax.jit(function, **options)` with the compiler options that these numerics require."""
        return jax.jit(function, compiler_options=_CPU_COMPILER_OPTIONS if self.cpu_kernels else None, **options)


@functools.cache
def warn_if_gpu_unused() -> None:
    """Logs one warning per process if JAX fell back to the CPU on a machine with a GPU."""
    if get_platform() != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # nvidia-smi is absent, or lists no GPU
        subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT_S, check=True)
        logger.warning(
            "this machine has a GPU, but JAX cannot use it and runs on the CPU. "
            "Run pip install 'noisy_sed[cuda]', or set JAX_PLATFORMS=cpu to select the CPU explicitly."
        )


def apply_cpu_barrier[Tree](values: Tree) -> Tree:
    """Returns the pytree `values`. On a CPU, blocks XLA's fusion across it, for loops that would not vectorise."""
    return jax.lax.optimization_barrier(values) if get_platform() == "cpu" else values
