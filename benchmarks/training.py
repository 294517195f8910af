"""Training speed against PyTorch, and the overhead of the noisy-label methods."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from benchmarks import torch_reference
from benchmarks.context import BenchmarkContext
from benchmarks.harness import TUNED_ALLOCATOR_ENVIRONMENT, Row, run_in_subprocess
from benchmarks.noisy_sed_training import count_step_gflop, time_interleaved_variants, time_training

_ALL_METHODS_OVERRIDES = {
    "smoothing.eps": 0.1,
    "mixup.alpha": 0.3,
    "loss.name": "lq",
    "discard.threshold": "percentile",
    "discard.start_epoch": 0,
}


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the step, epoch and compilation times of each model against PyTorch."""
    for model in ("baseline", "dense", "compact"):
        yield from _compare_with_torch(context, model)


def _compare_with_torch(context: BenchmarkContext, model: str) -> Iterator[Row]:
    clip_count = 4000 if context.is_gpu else 120 if context.quick else 400  # of four patches each
    step_count, validation_patch_count = int(clip_count * 0.85) * 4 // 64, int(clip_count * 0.15) * 4
    overrides = {"data.source": context.write_manifest(clip_count, 5), "train.max_epochs": 6 if context.is_gpu else 3}
    interfaces = {f"command, {machine['jax']}": (python, "command") for python, machine in context.machines.items()}
    interfaces[f"`noisy_sed.train`, {context.machine['jax']}"] = next(iter(context.machines)), "python"
    modes = {"compiled, bfloat16, CUDA graph": True} if context.is_gpu else {"eager": False, "compiled": True}
    suffix, environment = ("", {}) if context.is_gpu else (", tuned allocator", TUNED_ALLOCATOR_ENVIRONMENT)
    references = {f"PyTorch {mode}{suffix}": is_compiled for mode, is_compiled in modes.items()}
    results = defaultdict(list)
    for _ in range(1 if context.quick else 2):
        for name, (python, interface) in interfaces.items():
            result = run_in_subprocess(
                time_training, context.environment, python, model=model, overrides=overrides, interface=interface
            )
            results[name].append(result)
        for name, is_compiled in references.items():
            result = run_in_subprocess(
                torch_reference.time_training,
                context.environment | environment,
                model=model,
                is_compiled=is_compiled,
                class_count=20,
                step_count=step_count,
                validation_patch_count=validation_patch_count,
                device=context.torch_device,
            )
            results[name].append(result)

    def collect_values(name: str, key: str) -> list[float]:
        return [value for result in results[name] for value in result[key]]

    def find_fastest_reference(key: str) -> tuple[str, list[float]]:
        candidates = [(name, collect_values(name, key)) for name in references]
        return min(candidates, key=lambda candidate: statistics.median(candidate[1]))

    target = "3x" if context.is_gpu else "2x"
    step_gflop = run_in_subprocess(count_step_gflop, model=model)
    for name in interfaces:
        step_ms = collect_values(name, "step_ms")
        peak_gflop = statistics.median(step_ms) / 1e3 * context.machine["peak_gflops"]  # in the duration of one step
        note = f"{step_gflop['noisy_sed'] / peak_gflop:.0%} of peak "
        note += f"({step_gflop['plain_flax'] / peak_gflop:.0%} as direct convolution)"
        yield Row(f"Step, {model}, {name}", step_ms, *find_fastest_reference("step_ms"), "ms", target, note)
    command_name = next(iter(interfaces))
    workload = f"Epoch of {step_count} steps with validation and checkpoint, {model}"
    yield Row(workload, collect_values(command_name, "epoch_s"), *find_fastest_reference("epoch_s"), "s", target)
    compiled_name = next(name for name, is_compiled in references.items() if is_compiled)
    compile_s, reference_compile_s = ([results[name][0]["compile_s"]] for name in (command_name, compiled_name))
    yield Row(f"Step compilation, {model}", compile_s, compiled_name, reference_compile_s, "s", "", "empty caches")


def generate_method_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields the step time of both models with four methods enabled, against that with cross-entropy only."""
    overrides = {"data.source": context.write_manifest(4000 if context.is_gpu else 120, 5)}
    variants, epoch_count = {"cce": overrides, "all": overrides | _ALL_METHODS_OVERRIDES}, 3 if context.quick else 15
    for model in ("baseline", "dense"):
        step_ms = run_in_subprocess(
            time_interleaved_variants, context.environment, model=model, variants=variants, epoch_count=epoch_count
        )
        pairs = zip(step_ms["all"], step_ms["cce"], strict=True)
        overhead = statistics.median(all_ms / cce_ms for all_ms, cce_ms in pairs) - 1
        workload, note = f"Step with smoothing, mixup, Lq and discard, {model}", f"{overhead:+.1%}, paired"
        yield Row(workload, step_ms["all"], "noisy_sed, CCE step", step_ms["cce"], "ms", "under 3% overhead", note)
