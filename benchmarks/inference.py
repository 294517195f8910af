"""Inference speed against PyTorch, which loads noisy_sed's weights and must reproduce its logits."""

import pickle
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.context import BenchmarkContext
from benchmarks.harness import TUNED_ALLOCATOR_ENVIRONMENT, Row, run_in_subprocess
from noisy_sed.process import HUGE_PAGES_ENVIRONMENT

_EXPORT_NAME = "reference.pickle"


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the inference time of each model, against PyTorch's fastest mode, batch size and threading."""
    from benchmarks import torch_reference

    patch_count, tolerance = (32768, 0.05) if context.is_gpu else (512, 1e-3)
    # A batch size, and whether each core runs its own batches, as noisy_sed does on a CPU.
    variants = {"eager": [(4, False), (16, False), (64, False), (2, True), (4, True), (16, True)]}
    if context.is_gpu:
        variants = {"compiled": [(64, False), (512, False), (2048, False)]}
    elif not context.quick:
        variants |= {"compiled": [(16, False), (4, True)], "AOTInductor": [(16, False)]}
    for model in ("baseline", "dense", "compact"):
        run_directory, source = context.directory / f"inference_{model}", context.write_manifest(120, 5)
        run_in_subprocess(
            train_and_export, context.environment, model=model, source=source, run_directory=run_directory
        )
        durations_ms: dict[str, list[float]] = defaultdict(list)
        reference_ms: dict[str, list[float]] = defaultdict(list)
        max_error = 0.0
        for mode, mode_variants in variants.items():
            for python, machine in context.machines.items():
                durations_ms[machine["jax"]] += run_in_subprocess(
                    time_inference,
                    context.environment | HUGE_PAGES_ENVIRONMENT,
                    python,
                    run_directory=run_directory,
                    patch_count=2 * patch_count,
                    repeat_count=3,
                )["ms"]
            result = run_in_subprocess(
                torch_reference.time_inference,
                context.environment | TUNED_ALLOCATOR_ENVIRONMENT,
                model=model,
                mode=mode,
                export_path=run_directory / _EXPORT_NAME,
                patch_count=patch_count,
                variants=mode_variants,
                repeat_count=3,
                device=context.torch_device,
            )
            max_error = max(max_error, result["relative_error"])
            for (batch_size, is_per_core), values in zip(mode_variants, result["ms"], strict=True):
                reference_ms[f"PyTorch {mode}, batch {batch_size}" + ", one per core" * is_per_core] = values
        if max_error > tolerance:
            raise RuntimeError(
                f"PyTorch's {model}: expected a relative logit error of at most {tolerance}, got {max_error:.1e}."
            )
        reference = min(reference_ms.items(), key=lambda item: statistics.median(item[1]))
        for version, values in durations_ms.items():
            workload, note = f"Inference of 64 patches, {model}, {version}", f"logits agree to {max_error:.0e}"
            yield Row(workload, values, *reference, "ms", "2x", note)


def train_and_export(model: str, source: str, run_directory: str) -> dict[str, Any]:
    """Trains `model` on `source` for one epoch, and exports it to `run_directory` for the PyTorch reference.

    The export is a pickle of each layer's variables in call order, 8 input patches, and their logits.
    """
    import flax.linen as nn
    import jax

    import noisy_sed
    from noisy_sed.models import MODELS, Numerics

    config = noisy_sed.config.train_defaults()
    config.update_from_flattened_dict({"model.name": model, "data.source": source, "train.max_epochs": 1})
    noisy_sed.train(config, run_directory)
    variables, layers = noisy_sed.load(run_directory).parameters(), []

    def record_layer(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        layer = {name: value for collection in context.module.variables.values() for name, value in collection.items()}
        if "bias" in layer and context.method_name == "__call__":
            layers.append(layer)
        return method(*args, **kwargs)

    inputs, numerics = np.random.default_rng(0).standard_normal((8, 100, 96, 1), np.float32), Numerics.best("float32")

    def apply_model(variables: dict) -> tuple:
        with nn.intercept_methods(record_layer):
            return MODELS[model](20, numerics).apply(variables, inputs, False)[0], layers

    logits, layers = jax.device_get(numerics.jit(apply_model)(variables))
    Path(run_directory, _EXPORT_NAME).write_bytes(pickle.dumps((layers, inputs, logits)))
    return {}


def time_inference(run_directory: str, patch_count: int, repeat_count: int) -> dict[str, list[float]]:
    """Times the model's part of `predict`: from features on the host to logits and embeddings on the host.

    Args:
      run_directory: A finished run.
      patch_count: The number of patches per measurement, in clips of 4 patches.
      repeat_count: The number of measurements, after one warm-up call.

    Returns:
      The milliseconds per 64 patches of each measurement, under the key "ms".
    """
    import noisy_sed

    model = noisy_sed.load(run_directory).create_predictor().model
    features = list(np.random.default_rng(0).integers(-8000, 4000, (patch_count // 4, 250, 96), np.int16))
    durations_ms = []
    for _ in range(repeat_count + 1):
        start_s = time.perf_counter()
        model.evaluate_patches(features)
        durations_ms.append((time.perf_counter() - start_s) / patch_count * 64e3)
    return {"ms": durations_ms[1:]}
