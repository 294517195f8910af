"""The files at the top of a run directory. Any process with new results rebuilds them from the seeds' files."""

import contextlib
import threading
from pathlib import Path

from noisy_sed.io import files, locks
from noisy_sed.runs import metadata, results_table
from noisy_sed.runs.directory import list_trials
from noisy_sed.runs.results import Results, compute_results

_REMOTE_INTERVAL_S = 60.0  # a rebuild reads every seed's file


class SummaryWriter:
    """Rebuilds the summaries of `run_directory` in a thread, so that no checkpoint waits. It merges requests."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._requested, self._results_requested, self._closed = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)
        self._thread.start()

    def request_rebuild(self, with_results: bool = False) -> None:
        """Requests a rebuild of `metrics.jsonl`, and `with_results` also of the results."""
        if with_results:
            self._results_requested.set()
        self._requested.set()

    def close(self) -> None:
        """Waits for the current rebuild, and drops pending requests."""
        self._closed.set()
        self._requested.set()
        self._thread.join()

    def _serve_requests(self) -> None:
        while self._requested.wait() and not self._closed.is_set():
            self._requested.clear()
            # The command rebuilds once more at its end, and reports a failure then.
            with contextlib.suppress(Exception), locks.lock_summaries(self._run_directory, self._closed):
                _rebuild_metrics(self._run_directory)
                if self._results_requested.is_set():
                    self._results_requested.clear()
                    _rebuild_results(self._run_directory)
            if self._closed.wait(_REMOTE_INTERVAL_S if files.is_remote(self._run_directory) else 0):
                return


def write_metrics(run_directory: Path) -> None:
    """Rebuilds the `metrics.jsonl` of `run_directory`. Existing rows keep their order, and new ones follow."""
    with locks.lock_summaries(run_directory):
        _rebuild_metrics(run_directory)


def write_summaries(run_directory: Path) -> Results:
    """Like `write_metrics`, and returns the results, which it writes in every format once a seed has finished."""
    with locks.lock_summaries(run_directory):
        _rebuild_metrics(run_directory)
        return _rebuild_results(run_directory)


def _rebuild_metrics(run_directory: Path) -> None:
    path = run_directory / "metrics.jsonl"
    seeds = (seed for trial in list_trials(run_directory) for seed in trial.list_seeds())
    lines = [line for seed in seeds for line in _read_lines(seed.metrics_path)]
    indices = {line: index for index, line in enumerate(_read_lines(path))}
    files.write_bytes(path, b"".join(sorted(lines, key=lambda line: indices.get(line, len(indices)))))


def _rebuild_results(run_directory: Path) -> Results:
    results = compute_results(run_directory, metadata.read_metadata(run_directory, "train"))
    if results["trials"]:
        results_table.write_result_tables(run_directory, results)
        files.write_json(run_directory / "results.json", results)
    return results


def _read_lines(path: Path) -> list[bytes]:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes().splitlines(keepends=True)
    return []
