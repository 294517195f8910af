"""Seven seeds on one device: against seven single-seed runs on a CPU, and against PyTorch on a GPU."""

import functools
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.context import BenchmarkContext
from benchmarks.harness import Row, format_override_flags, read_metrics, run_command, run_in_subprocess
from benchmarks.noisy_sed_training import compute_step_ms

_SEVEN_SEEDS = "0,1,2,3,4,5,6"


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the timings of seven seeds of both models."""
    for model in ("baseline", "dense"):
        yield from (_generate_gpu_rows if context.is_gpu else _generate_cpu_rows)(context, model)


def _generate_cpu_rows(context: BenchmarkContext, model: str) -> Iterator[Row]:
    overrides = {"data.source": context.write_manifest(120, 5), "train.max_epochs": 2}
    measure = functools.partial(run_in_subprocess, time_seeds, context.environment, model=model, overrides=overrides)
    measure(seeds="0")  # fills the caches
    single_before, combined, single_after = (measure(seeds=seeds) for seeds in ("0", _SEVEN_SEEDS, "0"))
    reference_name, single_runs = "noisy_sed, seven single-seed runs", (single_before, single_after)
    yield Row(
        f"Seven seeds, one step each, {model}",
        [7 * step_ms for step_ms in combined["step_ms"]],
        reference_name,
        [7 * step_ms for run in single_runs for step_ms in run["step_ms"]],
        "ms",
        "no slower, one compilation",
        f"compilations of the step: {combined['compilation_count']}",
    )
    workload, reference_s = f"Seven seeds, end to end, {model}", [7 * run["seconds"] for run in single_runs]
    yield Row(workload, [combined["seconds"]], reference_name, reference_s, "s", "no slower")


def _generate_gpu_rows(context: BenchmarkContext, model: str) -> Iterator[Row]:
    from benchmarks import torch_reference

    measure_reference = functools.partial(
        run_in_subprocess,
        torch_reference.time_training,
        context.environment,
        model=model,
        is_compiled=True,
        class_count=20,
        step_count=212,
        validation_patch_count=512,
        device="cuda",
    )
    references = {
        "PyTorch, sequential": [7 * step_ms for step_ms in measure_reference()["step_ms"]],
        "PyTorch, concurrent": measure_reference(seed_count=7)["step_ms"],
    }
    fastest_reference = min(references.items(), key=lambda reference: statistics.median(reference[1]))
    for mode, seeds_per_device in (("concurrent (the default)", 7), ("sequential", 1)):
        overrides = {
            "data.source": context.write_manifest(4000, 5),
            "train.max_epochs": 4,
            "train.seeds_per_device": seeds_per_device,
        }
        run = run_in_subprocess(time_seeds, context.environment, model=model, seeds=_SEVEN_SEEDS, overrides=overrides)
        total_step_ms = [7 / seeds_per_device * step_ms for step_ms in run["step_ms"]]
        yield Row(f"Seven seeds, {mode}, one step each, {model}", total_step_ms, *fastest_reference, "ms", "4x")


def time_seeds(model: str, seeds: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Times the training command.

    Args:
      model: "baseline" or "dense".
      seeds: Comma-separated seeds.
      overrides: Config values by dotted key.

    Returns:
      The command's "seconds", the "step_ms" of each seed's epochs after the first, and the "compilation_count".
    """
    with tempfile.TemporaryDirectory() as run_directory:
        flags = format_override_flags(overrides | {"seeds": seeds})
        seconds = run_command(f"--config=configs/{model}_cce.py", f"--workdir={run_directory}", *flags)
        history = read_metrics(run_directory)
    return {
        "seconds": seconds,
        "step_ms": [compute_step_ms(row) for row in history if row["epoch"] > 1],
        "compilation_count": len({row["compile_seconds"] for row in history} - {0}),
    }
