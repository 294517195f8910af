"""Start-up time, step time and peak memory as the feature store grows to the size of FSDnoisy18k."""

import functools
import time
from collections.abc import Iterator

from benchmarks.context import BenchmarkContext
from benchmarks.harness import Row, run_in_subprocess
from benchmarks.noisy_sed_training import time_training
from noisy_sed.process import HUGE_PAGES_ENVIRONMENT

_CLIP_S, _CLIP_FRAMES = 8.2, 411
_SIZES = ((70_000, None), (700_000, None), (7_000_000, None), (7_000_000, 0))  # frame count and `data.device_gb`


def generate_rows(context: BenchmarkContext) -> Iterator[Row]:
    """Yields three rows per store size."""
    for frame_count, device_gb in _SIZES[:1] if context.quick else _SIZES:
        overrides = {
            "data.source": context.write_manifest(frame_count // _CLIP_FRAMES, _CLIP_S),
            "data.device_gb": device_gb,
            "data.validation_share": min(0.15, 20_000 / frame_count),  # bounds the validation time
            "train.max_epochs": 1,
        }
        environment = context.environment | HUGE_PAGES_ENVIRONMENT
        measure = functools.partial(
            run_in_subprocess, time_training, environment, model="dense", overrides=overrides, interface="truncated"
        )
        cold_run, warm_runs, startup_s = measure(max_steps=1), [], []
        for _ in range(1 if context.quick else 2):
            start_s = time.time()
            warm_runs.append(measure(max_steps=500 if context.is_gpu else 32))
            startup_s.append(warm_runs[-1]["first_step_at"] - start_s)
        size = f"{frame_count:,} frames" + (", streamed" if device_gb == 0 else "")
        yield Row(f"Time to first step, dense, {size}", startup_s, "", [], "s", "under 10 s")
        yield Row(f"Step, dense, {size}", [run["step_ms"][0] for run in warm_runs], "", [], "ms", "constant")
        note = f"{cold_run['peak_gb']:.2f} GB in the first run, which also compiles"
        yield Row(
            f"Peak memory, dense, {size}", [run["peak_gb"] for run in warm_runs], "", [], "GB", "under 4 GB", note
        )
