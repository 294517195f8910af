"""The kernels and memory traffic that XLA compiles for an H100. They need no GPU, and are not timings."""

import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.context import BenchmarkContext
from benchmarks.harness import Row, run_in_subprocess

_STEPS_PER_CALL, _BATCH_SIZE, _INFERENCE_BATCH_SIZE, _CLASS_COUNT = 64, 64, 512, 20
_FEATURES_SHAPE = (2**20, 96)


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the counts of a step of one and of seven seeds, of inference, and of KSE."""
    from benchmarks import h100_compiler

    if not h100_compiler.is_available():
        yield Row("Compiled counts", [], "", [], "", "", "skipped: they need pip install '.[cuda]'")
        return
    count = functools.partial(run_in_subprocess, environment={"JAX_PLATFORMS": "cpu"})
    for model in ("baseline", "dense", "compact"):
        yield _format_row(f"A step, {model}", count(count_step, model=model, seed_count=1))
        yield _format_row(f"Inference of {_INFERENCE_BATCH_SIZE} patches, {model}", count(count_inference, model=model))
        if not context.quick:
            yield _format_row(f"A step of seven seeds, {model}", count(count_step, model=model, seed_count=7))
    yield _format_row("KSE at NIST's size", count(count_kse))


def count_step(model: str, seed_count: int) -> dict[str, float]:
    """Counts one iteration of the training loop of `model`, with `seed_count` seeds on the device."""
    import jax

    from noisy_sed.execution.loader import DeviceBatches
    from noisy_sed.methods import LOSSES
    from noisy_sed.tasks import create_task
    from noisy_sed.training.step import Hyperparameters, StepBuilder, StepInputs

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        classifier, standardisation, frames = _create_inputs(model)
        builder = StepBuilder(classifier, create_task(list(map(str, range(_CLASS_COUNT)))), [LOSSES["cce"]], {})
        indices, weights = (jax.ShapeDtypeStruct((_STEPS_PER_CALL, 1, _BATCH_SIZE), dtype) for dtype in ("i4", "f4"))
        arguments = (
            jax.eval_shape(builder.create_train_state, 0),
            standardisation,
            Hyperparameters(0, 1e-3, 0.0, 1e-3, 0, {}, {}, {}),
            DeviceBatches(frames, indices, _STEPS_PER_CALL),
            StepInputs(indices, indices, weights),
        )
        return _count_over_slots(builder.run_steps, arguments, seed_count, in_loop=True)


def count_inference(model: str) -> dict[str, float]:
    """Counts one call of the evaluator on `model`."""
    import jax

    from noisy_sed.execution.evaluator import Evaluator
    from noisy_sed.execution.loader import DeviceBatches
    from noisy_sed.execution.sharding import SeedSharding
    from noisy_sed.models.classifier import InferenceState

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        classifier, standardisation, frames = _create_inputs(model)
        state = InferenceState(jax.eval_shape(classifier.init_variables, jax.random.key(0)), standardisation)
        batches = DeviceBatches(frames, jax.ShapeDtypeStruct((1, _INFERENCE_BATCH_SIZE), "i4"), 1)
        evaluator = Evaluator(classifier, SeedSharding.from_local_devices())
        return _count_over_slots(evaluator._evaluate_batches, (state, batches), 1, in_loop=False)


def count_kse() -> dict[str, float]:
    """Counts all the calls of one fit and one scoring of KSE."""
    from benchmarks import h100_compiler, kse_counts

    device, kernels = h100_compiler.create_h100_device(), []
    for _, function, arguments, call_count in kse_counts.list_device_programs():
        kernels += call_count * h100_compiler.list_kernels(
            h100_compiler.compile_for_device(device, function, *arguments)
        )
    return h100_compiler.summarise_kernels(kernels)


def _create_inputs(model: str) -> tuple[Any, Any, Any]:
    """Returns the classifier of `model`, and the shapes of its standardisation and of resident features."""
    import jax

    from noisy_sed.config import builders, train_defaults
    from noisy_sed.execution.sharding import Replicated
    from noisy_sed.models.classifier import Standardisation

    config = train_defaults()
    config.update_from_flattened_dict({"model.name": model, "model.init_scale": 1.0, "frontend.power_floor": 1e-6})
    classifier = builders.create_classifier(config, _CLASS_COUNT, builders.create_extractor(config))
    vector, frames = (jax.ShapeDtypeStruct(*spec) for spec in (((96,), "f4"), (_FEATURES_SHAPE, "i2")))
    return classifier, Standardisation(vector, vector), Replicated(frames)


def _count_over_slots(function: Any, arguments: tuple, slot_count: int, in_loop: bool) -> dict[str, float]:
    import jax

    from benchmarks import h100_compiler
    from noisy_sed.execution.sharding import Replicated, SeedSharding

    def add_slot_axis(leaf: Any) -> Any:
        return leaf if isinstance(leaf, Replicated) else jax.eval_shape(lambda x: x[None].repeat(slot_count, 0), leaf)

    device = h100_compiler.create_h100_device()
    sharding = SeedSharding(jax.sharding.Mesh([device], ("seeds",)), slot_count)
    arguments = jax.tree.map(add_slot_axis, arguments, is_leaf=lambda leaf: isinstance(leaf, Replicated))
    options = {"donate_argnums": 0} if in_loop else {}
    hlo = h100_compiler.compile_for_device(device, sharding.map_over_slots(function), *arguments, **options)
    return h100_compiler.summarise_kernels(h100_compiler.list_kernels(hlo, in_loop, 2 * math.prod(_FEATURES_SHAPE)))


def _format_row(workload: str, counts: dict[str, float]) -> Row:
    note = f"{counts['kernels']:,} kernels, {counts['small_kernels']:,} under 1 MB"
    return Row(f"Compiled for an H100: {workload}", [counts["mb"]], "", [], "MB", "", note)
