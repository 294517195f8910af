"""The inputs that all suites have in common: a description of the machine, and synthetic audio."""

import dataclasses
import importlib.metadata
import os
import platform
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

SAMPLE_RATE_HZ = 44100
_RECORDING_S = 120


@dataclasses.dataclass(frozen=True)
class BenchmarkContext:
    """The options and temporary files of one invocation.

    Attributes:
      directory: A temporary directory, which is deleted after the last suite.
      quick: Whether to use fewer repeats, sizes and references.
      machines: The result of `measure_machine` by interpreter path, beginning with the current interpreter.
    """

    directory: Path
    quick: bool
    machines: dict[str, dict[str, Any]]

    @property
    def machine(self) -> dict[str, Any]:
        return next(iter(self.machines.values()))

    @property
    def is_gpu(self) -> bool:
        return self.machine["platform"] == "gpu"

    @property
    def torch_device(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    @property
    def environment(self) -> dict[str, str]:
        """Variables that select initially empty feature and compilation caches, instead of the user's."""
        return {
            "XDG_CACHE_HOME": str(self.directory / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.directory / "torch"),
        }

    def write_manifest(self, clip_count: int, clip_s: float, class_count: int = 20) -> str:
        """Writes a manifest of `clip_count` segments of one noise recording, and returns its path.

        Each segment has a distinct offset and lasts `clip_s` seconds. The labels cycle through `class_count` classes.
        """
        import soundfile

        recording_path = self.directory / "recording.wav"
        if not recording_path.exists():
            soundfile.write(recording_path, generate_noise(_RECORDING_S * SAMPLE_RATE_HZ, 0), SAMPLE_RATE_HZ)
        path = self.directory / f"{clip_count}_clips_{clip_s}_s_{class_count}_classes.csv"
        lines = (
            f"recording.wav,class_{index % class_count},{index},{start_s},{start_s + clip_s}\n"
            for index, start_s in enumerate(np.linspace(0, _RECORDING_S - clip_s, clip_count))
        )
        path.write_text("path,label,group,start_s,end_s\n" + "".join(lines))
        return str(path)


def generate_noise(sample_count: int, seed: int) -> np.ndarray:
    """Returns `sample_count` samples of amplitude-modulated white noise, determined by `seed`."""
    rng = np.random.default_rng(seed)
    return rng.uniform(-0.5, 0.5, sample_count) * np.sin(np.arange(sample_count) / rng.uniform(3000, 9000))


def measure_machine() -> dict[str, Any]:
    """Returns the hardware, the library versions, and the GFLOP/s of a large matrix product in the models' dtype."""
    import jax

    from noisy_sed.models import Numerics

    device = jax.devices()[0]
    size = 2048 if device.platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), Numerics.best().dtype)
    durations_s = []
    for _ in range(10):
        start_s = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        durations_s.append(time.perf_counter() - start_s)
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else platform.machine()
    versions = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "platform": device.platform,
        "hardware": f"{os.cpu_count()} cores of {cpu_name}, device {device.device_kind}",
        "peak_gflops": 2 * size**3 / min(durations_s) / 1e9,
        "jax": f"jax {jax.__version__}",
        "versions": f"Python {platform.python_version()}, "
        + ", ".join(f"{name} {versions[name]}" for name in ("jax", "flax", "torch", "librosa") if name in versions),
    }
