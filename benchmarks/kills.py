"""Sends SIGKILL to a sweep at random times, resumes it, and checks that it equals an uninterrupted run.

python -m benchmarks.kills [--kills=50] [--seed=0]
"""

import argparse
import collections
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import COMMAND, format_override_flags, read_metrics
from noisy_sed.data.sources import SourceOptions, demo

# Small, so that checkpoints and stage boundaries dominate the run time. Every device call is followed by a checkpoint.
_CONFIG_SOURCE = """
from noisy_sed.config import train_defaults

def get_config():
    config = train_defaults()
    config.update_from_flattened_dict({
        "seeds": (0, 1), "frontend.hop_samples": 2756, "frontend.bands": 16, "patches.frames": 16,
        "patches.hop_frames": 4, "train.max_epochs": 4, "train.plateau_epochs": 1, "loss.name": "lq",
        "checkpoint.every_seconds": 0.01,
    })
    return config

def sweep():
    yield {"name": "mixup", "mixup.alpha": 0.3, "mixup.warmup_epochs": 2}
    yield {"name": "discard", "discard.threshold": "percentile", "discard.start_epoch": 2}
    yield {"name": "prune", "prune.threshold": "percentile", "prune.start_epoch": 1, "prune.rounds": 3,
           "prune.every_epochs": 1}
"""
_TIMING_KEYS = ("train_seconds", "compile_seconds", "validation_seconds", "finished_at")
_COMPARED_CHECKPOINT_FIELDS = ("train_state", "best_variables", "standardisation", "clip_statistics", "method_states")


def _start_sweep(run_directory: Path) -> subprocess.Popen:
    """Starts or resumes the sweep. Each run has a separate feature store, so that extraction can be killed too."""
    overrides = {
        "data.source": demo.get_demo_directory(run_directory.parent) / "manifest.csv",
        "data.cache_dir": f"{run_directory}_cache",
    }
    flags = f"--config={run_directory.parent}/sweep.py", f"--workdir={run_directory}", *format_override_flags(overrides)
    return subprocess.Popen([*COMMAND, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def _wait_for_message(process: subprocess.Popen, text: str) -> None:
    next((line for line in process.stderr or () if text in line), None)


def _has_partial_checkpoint(run_directory: Path) -> bool:
    return any(run_directory.glob("trials/*/*/checkpoints/.*"))


def _kill_at_random_time(process: subprocess.Popen, run_directory: Path, rng: random.Random, is_first: bool) -> str:
    """Kills `process`, and returns its phase. The delay begins at a log message, since start-up dominates the run."""
    if is_first:
        phase, message, max_delay_s = "feature extraction", "Features", 0.5
    elif rng.random() < 0.2:
        phase, message, max_delay_s = "start-up or restore", "Data:", 2.0
    else:
        phase, message, max_delay_s = "training", "patches/s", 0.6
    _wait_for_message(process, message)
    time.sleep(rng.uniform(0, max_delay_s))
    deadline = time.monotonic() + (0.5 if phase == "training" and rng.random() < 0.4 else 0)
    while time.monotonic() < deadline and not _has_partial_checkpoint(run_directory):
        pass  # a checkpoint write takes milliseconds, so some kills poll for one
    process.kill()
    process.communicate()
    return "checkpoint write" if phase == "training" and _has_partial_checkpoint(run_directory) else phase


def _read_metrics_text(run_directory: Path) -> str:
    path = run_directory / "metrics.jsonl"
    return path.read_text() if path.exists() else ""


def _read_run_state(run_directory: Path) -> dict[Any, Any]:
    """Returns the contents of `run_directory` that must not depend on interruptions."""
    from flax.traverse_util import flatten_dict

    from noisy_sed.runs.checkpoints import read_final_checkpoint
    from noisy_sed.runs.directory import list_trials

    rows = [sorted(item for item in row.items() if item[0] not in _TIMING_KEYS) for row in read_metrics(run_directory)]
    state: dict[Any, Any] = {"metrics": sorted(rows), "results": (run_directory / "results.json").read_text()}
    for directory in (directory for trial in list_trials(run_directory) for directory in trial.list_seeds()):
        checkpoint, name = read_final_checkpoint(directory), directory.path.relative_to(run_directory)
        arrays = flatten_dict({field: getattr(checkpoint, field) for field in _COMPARED_CHECKPOINT_FIELDS})
        arrays |= dict(np.load(directory.outputs_path))
        state |= {(name, key): np.asarray(values).tobytes() for key, values in arrays.items()}
        state |= {(name, path.name): path.read_text() for path in directory.path.glob("*.csv")}
    return state


def _complete_sweep(
    run_directory: Path, rng: random.Random, kill_counts: collections.Counter[str], max_kill_count: int
) -> None:
    """Restarts the sweep until it finishes. It is killed while the total of `kill_counts` is below `max_kill_count`."""
    previous_metrics, is_first = "", True
    while True:
        process = _start_sweep(run_directory)
        if kill_counts.total() < max_kill_count:
            phase = _kill_at_random_time(process, run_directory, rng, is_first)
        else:
            process.communicate()
        if not (metrics := _read_metrics_text(run_directory)).startswith(previous_metrics):
            sys.exit(f"{run_directory.name}: a row of metrics.jsonl changed after {kill_counts.total()} kills.")
        previous_metrics, is_first = metrics, False
        if process.returncode != -signal.SIGKILL:
            break
        kill_counts[phase] += 1
    if process.returncode:
        sys.exit(f"{run_directory.name}: expected exit status 0, got {process.returncode}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="the total number of SIGKILLs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the delays")
    args = parser.parse_args()
    rng, run_count = random.Random(args.seed), 0
    kill_counts: collections.Counter[str] = collections.Counter()  # by phase
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        demo.read_demo("", SourceOptions(directory, subset=""))
        (directory / "sweep.py").write_text(_CONFIG_SOURCE)
        _complete_sweep(directory / "uninterrupted", rng, kill_counts, max_kill_count=0)
        expected = _read_run_state(directory / "uninterrupted")
        while kill_counts.total() < args.kills:
            run_count += 1
            _complete_sweep(run_directory := directory / f"killed_{run_count}", rng, kill_counts, args.kills)
            actual = _read_run_state(run_directory)
            if changed_keys := [key for key in {*actual, *expected} if actual.get(key) != expected.get(key)]:
                sys.exit(f"Run {run_count} differs from the uninterrupted run in {changed_keys}.")
            print(f"Run {run_count} is bit-identical to the uninterrupted run. Kills: {dict(kill_counts)}", flush=True)


if __name__ == "__main__":
    main()
