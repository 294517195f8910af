import jax
import jax.numpy as jnp
import pytest

from noisy_sed.ops.backend import Numerics, warn_if_gpu_unused


def test_best_numerics_use_bfloat16_and_native_convolutions_on_accelerators():
    assert Numerics.best(platform="cpu") == Numerics(cpu_kernels=True)
    assert Numerics.best(platform="gpu") == Numerics.best(platform="tpu") == Numerics(jnp.bfloat16)
    assert Numerics.best("float32", "gpu") == Numerics()


@pytest.mark.parametrize(
    ("nvidia_smi_status", "jax_platforms", "expects_warning"), [(0, "", True), (6, "", False), (0, "cpu", False)]
)
def test_implicit_cpu_fallback_warns_if_gpu_exists(
    tmp_path, monkeypatch, caplog, nvidia_smi_status, jax_platforms, expects_warning
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nexit {nvidia_smi_status}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", jax_platforms)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    warn_if_gpu_unused.__wrapped__()
    assert ("has a GPU" in caplog.text) == expects_warning
