"""Runs each measurement in a separate process, and formats the rows of the result table."""

import dataclasses
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from noisy_sed.process import HUGE_PAGES_ENVIRONMENT

REPOSITORY_ROOT = Path(__file__).parent.parent
COMMAND = (sys.executable, "-m", "noisy_sed.main")
# The command's huge pages. glibc also retains freed memory, which eliminates PyTorch's page faults.
TUNED_ALLOCATOR_ENVIRONMENT = HUGE_PAGES_ENVIRONMENT | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
HEADER = "| Workload | noisy_sed | Reference | Reference result | Ratio | Target | Note |\n" + "| --- " * 7 + "|"


@dataclasses.dataclass
class Row:
    """Repeated measurements of one workload. The ratio is the median of `reference_values` over that of `values`."""

    workload: str
    values: list[float]
    reference_name: str
    reference_values: list[float]
    unit: str
    target: str
    note: str = ""

    def __str__(self) -> str:
        ratio = ""
        if self.reference_values:
            ratio = f"{statistics.median(self.reference_values) / statistics.median(self.values):.2f}x"
        result, reference_result = self._format_values(self.values), self._format_values(self.reference_values)
        cells = self.workload, result, self.reference_name, reference_result, ratio, self.target, self.note
        return f"| {' | '.join(cells)} |"

    def _format_values(self, values: list[float]) -> str:
        if not values:
            return ""
        value_range = f" ({_format_number(min(values))} to {_format_number(max(values))})" if len(values) > 1 else ""
        return f"{_format_number(statistics.median(values))} {self.unit}{value_range}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def run_in_subprocess(
    function: Callable[..., dict[str, Any]],
    environment: Mapping[str, str] | None = None,
    python: str = sys.executable,
    **kwargs: Any,
) -> dict[str, Any]:
    """Calls `function` in a new process, and returns its result with the process's peak memory as "peak_gb".

    Args:
      function: A module-level function that returns a JSON-serialisable dict.
      environment: Additional environment variables.
      python: The path of the interpreter.
      **kwargs: The arguments of `function`. They are encoded as JSON, so paths become strings.
    """
    spec = sys.modules[function.__module__].__spec__  # under `python -m`, `__module__` is "__main__"
    module_name = spec.name if spec else function.__module__
    process = subprocess.run(
        [python, "-m", "benchmarks.harness", module_name, function.__name__, json.dumps(kwargs, default=str)],
        cwd=REPOSITORY_ROOT,
        env={**os.environ, **(environment or {})},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        name = f"{module_name}.{function.__name__}"
        raise RuntimeError(f"{name} exited with status {process.returncode}:\n{process.stderr[-4000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def run_command(*arguments: object) -> float:
    """Runs `noisy-sed` with `arguments`, and returns its duration in seconds. Its output goes to standard error."""
    start_s = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - start_s


def measure_command(arguments: list[str]) -> dict[str, float]:
    """Returns the "seconds" and the peak memory, "child_gb", of `noisy-sed` with `arguments`.

    Call it through `run_in_subprocess`, since the peak memory covers all children of the calling process.
    """
    seconds = run_command(*arguments)
    return {"seconds": seconds, "child_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9}


def run_main(arguments: list[str]) -> None:
    """Runs `noisy-sed` with `arguments` in this process, and raises a `RuntimeError` if it fails."""
    from noisy_sed.main import main

    if status := main(arguments):
        raise RuntimeError(f"noisy-sed {' '.join(arguments)}: expected exit status 0, got {status}.")


def format_override_flags(overrides: Mapping[str, object]) -> list[str]:
    """Returns a `--config.KEY=VALUE` flag for each of `overrides`."""
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def read_metrics(run_directory: str | Path) -> list[dict[str, Any]]:
    """Returns the rows of `metrics.jsonl` in `run_directory`."""
    return [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]


def _read_peak_memory_gb() -> float:
    # getrusage would report the parent's size at the fork, if that is larger.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    module_name, function_name, encoded_arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module_name), function_name)(**json.loads(encoded_arguments))
    print("\n" + json.dumps({**result, "peak_gb": _read_peak_memory_gb()}))
