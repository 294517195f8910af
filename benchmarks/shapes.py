"""Step times with non-default shapes and with a custom model, against the same model in a plain Flax loop."""

from collections.abc import Iterator

from benchmarks import plain_flax
from benchmarks.context import BenchmarkContext
from benchmarks.harness import Row, run_in_subprocess
from benchmarks.noisy_sed_training import time_training

_DEFAULT_SHAPE = {"batch": 64, "bands": 96, "classes": 20}
_SHAPE_CHANGES = (("batch", 16), ("batch", 256), ("bands", 64), ("classes", 10), ("classes", 200))


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields one row per model and shape, and one for a custom model."""
    for model in ("baseline", "dense"):
        for key, value in _SHAPE_CHANGES[:1] if context.quick else _SHAPE_CHANGES:
            workload, shape = f"Step, {model}, {key} {value}", _DEFAULT_SHAPE | {key: value}
            yield _measure_shape(context, workload, model, shape, cpu_step_count=1, epoch_count=2)
    yield _measure_shape(context, "Step, custom model", "custom", _DEFAULT_SHAPE, cpu_step_count=20, epoch_count=8)


def _measure_shape(
    context: BenchmarkContext, workload: str, model: str, shape: dict[str, int], cpu_step_count: int, epoch_count: int
) -> Row:
    overrides = {
        "data.source": context.write_manifest(1600 if model == "custom" else 620, 2, shape["classes"]),
        "train.max_epochs": epoch_count,
        "train.batch_size": shape["batch"],
        "frontend.bands": shape["bands"],
    }
    result = run_in_subprocess(time_training, context.environment, model=model, overrides=overrides, interface="python")
    reference = run_in_subprocess(
        plain_flax.train,
        model=model,
        classes=shape["classes"],
        bands=shape["bands"],
        batch=shape["batch"],
        steps=50 if context.is_gpu else cpu_step_count,
        repeats=epoch_count,
    )
    return Row(workload, result["step_ms"], "Plain Flax", reference["step_ms"], "ms", "1x")
