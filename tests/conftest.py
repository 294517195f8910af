import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import soundfile

from noisy_sed import process

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

TINY_SETTINGS = {
    "data.infer_groups": False,  # tests count on the stratified split
    "frontend.sample_rate_hz": 8000,
    "frontend.window_samples": 256,
    "frontend.hop_samples": 128,
    "frontend.fft_samples": 256,
    "frontend.bands": 16,
    "patches.frames": 16,
    "patches.hop_frames": 8,
    "train.batch_size": 16,
    "train.max_epochs": 3,
    # As on a CPU. A GPU's defaults round differently and interleave the seeds' rows, and have tests of their own.
    "model.precision": "float32",
    "train.seeds_per_device": 1,
}


def pytest_configure(config):
    """One cache for all the tests, workers included, and none of the user's."""
    gc.set_threshold(100_000)  # tracing makes millions of short-lived objects
    if not hasattr(config, "workerinput"):
        # Most of the tests' time is compilation. This skips LLVM's optimisations, and keeps XLA's own.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers and their commands use one GPU
        os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # a GPU would round float32 to 10 bits
        cache = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        os.environ.update(
            process.HUGE_PAGES_ENVIRONMENT,
            OPENBLAS_THREAD_TIMEOUT="20",
            XDG_CACHE_HOME=cache,
            JAX_COMPILATION_CACHE_DIR=f"{cache}/compiled",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.05",
            JAX_COMPILATION_CACHE_MAX_SIZE=str(2**32),  # a limit makes JAX lock the cache between workers
        )


@pytest.fixture(scope="session")
def write_tone():
    def write_file(path, hz=440, seconds=0.5, rate_hz=8000, seed=0, **options):
        time_s = np.arange(int(seconds * rate_hz)) / rate_hz
        noise = np.random.default_rng(seed).normal(0, 0.02, len(time_s))
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(os.fsencode(path), 0.5 * np.sin(2 * np.pi * hz * time_s) + noise, rate_hz, **options)
        return path

    return write_file


@pytest.fixture(scope="session")
def tone_manifest_path(tmp_path_factory, write_tone):
    """A manifest of three easy classes, with 14 training and 4 test clips each, beside their directories."""
    directory = tmp_path_factory.mktemp("tones")
    rows = ["path,label,split"]
    for label, hz in {"low": 300, "middle": 1000, "high": 3000}.items():
        for index in range(18):
            path = f"{label}/{index}.wav"
            write_tone(directory / path, hz * (1 + index / 200), 0.4 + index / 50, seed=index)
            rows.append(f"{path},{label},{'test' if index % 5 == 0 else 'train'}")
    (directory / "manifest.csv").write_text("\n".join(rows))
    return directory / "manifest.csv"


@pytest.fixture(scope="session")
def tiny_config(tone_manifest_path):
    """The default config on the tones, with patches small enough to train quickly."""
    from noisy_sed.config import train_defaults

    def create_config(changes=None):
        config = train_defaults()
        config.update_from_flattened_dict(TINY_SETTINGS | {"data.source": str(tone_manifest_path)} | (changes or {}))
        return config

    return create_config


@pytest.fixture(scope="session")
def tiny_flags(tone_manifest_path):
    flags = TINY_SETTINGS | {"data.source": tone_manifest_path}
    return ["--config=configs/baseline_cce.py", *(f"--config.{key}={value}" for key, value in flags.items())]


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real data is not beside this checkout")
    return directory


@pytest.fixture
def isolated_registries(monkeypatch):
    """Discards what the test registers."""
    from noisy_sed import features, methods, models
    from noisy_sed.data.sources import SOURCES
    from noisy_sed.openset.registry import DETECTORS

    for registry in (methods.METHODS, methods.LOSSES, models.MODELS, features.FEATURE_EXTRACTORS, SOURCES, DETECTORS):
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
