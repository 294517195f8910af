"""Times KSE against vectorised NumPy, and the openset command, at the size of NIST's 2015 challenge.

Usage: `python -m benchmarks.openset [--quick] [kse | job]`.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import HEADER, Row, measure_command, run_in_subprocess
from noisy_sed.linalg.arrays import compute_squared_distances, iterate_slices, normalise_lengths
from noisy_sed.openset.protocol import generate_synthetic_sets

CLASS_SIZE, DIMENSIONS = 300, 400
REFERENCE_NAME = "NumPy, one searchsorted per member"
_REFERENCE_BATCH_SIZE = 128  # so that its temporaries stay in the CPU cache


def _get_sizes(quick: bool) -> dict[str, int]:
    return {"class_count": 5, "unlabelled_count": 650} if quick else {"class_count": 50, "unlabelled_count": 6500}


def _generate_scoring_data(is_identical: bool, quick: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns train, its labels and the queries. If `is_identical`, the classes overlap, so bounds prune few."""
    separation = 0 if is_identical else 8
    train, dev, _ = generate_synthetic_sets(
        class_size=CLASS_SIZE, dimensions=DIMENSIONS, separation=separation, **_get_sizes(quick)
    )
    return normalise_lengths(train.vectors), np.asarray(train.labels), normalise_lengths(dev.vectors)


def compute_numpy_kse(queries: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Returns the reference KSE of `queries` against `members`. It omits the second search that ties would require."""
    size = len(members)
    within_distances = np.sort(compute_squared_distances(members, members), axis=1)[:, 1:]
    midpoints = (np.arange(size) + 0.5) / size * (size - 1)
    totals = np.zeros(len(queries))
    for rows in iterate_slices(len(queries), _REFERENCE_BATCH_SIZE):
        distances = np.sort(compute_squared_distances(queries[rows], members), axis=1)
        for member_distances in within_distances:
            gaps = np.searchsorted(member_distances, distances) - midpoints
            totals[rows] += np.abs(gaps, out=gaps).max(axis=1)
    return totals / size / (size - 1) + 0.5 / size


def _time_call(function: Callable[[], np.ndarray]) -> dict[str, Any]:
    start_s = time.perf_counter()
    scores = function()
    return {"seconds": time.perf_counter() - start_s, "scores": scores.tolist()}


def time_kse(is_identical: bool, quick: bool, is_single_class: bool) -> dict[str, Any]:
    """Returns the scores and the duration of a second call, and the duration of the first, which compiles."""
    from noisy_sed.openset import KSE, kse

    train, labels, queries = _generate_scoring_data(is_identical, quick)

    def compute_scores() -> np.ndarray:
        return (
            kse(queries, train[:CLASS_SIZE])
            if is_single_class
            else KSE().fit(train, labels).compute_outlier_scores(queries)
        )

    first_call = _time_call(compute_scores)
    return _time_call(compute_scores) | {"first_seconds": first_call["seconds"]}


def time_reference(is_identical: bool, quick: bool, is_single_class: bool, start: int, count: int) -> dict[str, Any]:
    """Returns the scores and the duration of the reference, for `count` queries from index `start`."""
    train, _, queries = _generate_scoring_data(is_identical, quick)
    classes = train.reshape(-1, CLASS_SIZE, DIMENSIONS)[: 1 if is_single_class else None]
    return _time_call(
        lambda: np.min([compute_numpy_kse(queries[start : start + count], members) for members in classes], axis=0)
    )


def _measure_scoring(workload: str, target: str, is_identical: bool, quick: bool, is_single_class: bool) -> Row:
    query_count = _get_sizes(quick)["unlabelled_count"]
    count = query_count if is_single_class else _REFERENCE_BATCH_SIZE // 2
    options: dict[str, Any] = {"is_identical": is_identical, "quick": quick, "is_single_class": is_single_class}
    kse_runs, reference_seconds, max_difference = [], [], 0.0
    for repeat in range(1 if quick else 3):
        start = 0 if is_single_class else repeat * count
        kse_runs.append(run_in_subprocess(time_kse, **options))
        reference_run = run_in_subprocess(time_reference, start=start, count=count, **options)
        reference_seconds.append(reference_run["seconds"] * query_count / count)
        max_difference = max(
            max_difference,
            np.abs(np.subtract(kse_runs[-1]["scores"][start : start + count], reference_run["scores"])).max(),
        )
    if max_difference > 2e-9:  # saturated scores include a tie-break of up to 1e-9
        raise AssertionError(f"{workload}: KSE differs from the reference by {max_difference}.")
    note = (
        f"{np.median([run['first_seconds'] for run in kse_runs]):.2f} s with compilation; "
        f"peak {max(run['peak_gb'] for run in kse_runs):.2f} GB; scores differ by {max_difference:.0e}"
    )
    note += "" if is_single_class else f"; the reference is extrapolated from {count} queries per repeat"
    return Row(workload, [run["seconds"] for run in kse_runs], REFERENCE_NAME, reference_seconds, "s", target, note)


def generate_kse_rows(quick: bool) -> Iterator[Row]:
    """Yields the timings of KSE against the reference."""
    sizes = _get_sizes(quick)
    workload = f"Outlier scores, {sizes['unlabelled_count']:,} queries, {sizes['class_count']} classes of {CLASS_SIZE}"
    yield _measure_scoring(f"{workload}, well separated", "100x, under 2 GB", False, quick, False)
    yield _measure_scoring(f"{workload}, identical", "100x, under 2 GB", True, quick, False)
    yield _measure_scoring(
        f"KSE, {sizes['unlabelled_count']:,} queries, one class of {CLASS_SIZE}", "50x", True, quick, True
    )


def write_nist_files(directory: Path, quick: bool) -> list[str]:
    """Writes synthetic vectors and ground truth to `directory` in NIST's layout, and returns their flags."""
    splits = generate_synthetic_sets(class_size=CLASS_SIZE, dimensions=DIMENSIONS, separation=4, **_get_sizes(quick))
    row_format = "\t".join(["%.5f"] * DIMENSIONS)
    for name, split in zip(("train", "dev", "test"), splits, strict=True):
        rows = list(zip(split.ids, np.asarray(split.labels), split.vectors, strict=True))
        lines = (
            f"{id_}\t10.0\t{label if name == 'train' else '-'}\t{row_format % tuple(row)}\n" for id_, label, row in rows
        )
        (directory / f"{name}.tsv").write_text("id\tduration\tlanguage\tvalues\n" + "".join(lines))
        if name != "train":
            (directory / f"{name}_key.tsv").write_text("".join(f"{id_}\t{label}\n" for id_, label, _ in rows))
    return [f"--config.data.{path.stem}={path}" for path in directory.glob("*.tsv")]


def generate_command_rows(quick: bool, configs: tuple[str, ...] = ("openset_kse", "openset_best")) -> Iterator[Row]:
    """Yields the timing of the openset command with each of `configs`."""
    sizes = _get_sizes(quick)
    with tempfile.TemporaryDirectory() as directory:
        flags = write_nist_files(Path(directory), quick)
        for config in configs:
            arguments = ["openset", f"--config=configs/{config}.py", f"--workdir={directory}/{config}", *flags]
            measurement = run_in_subprocess(measure_command, arguments=arguments)
            workload = (
                f"The {config} run, {sizes['class_count'] * CLASS_SIZE:,} + 2 x {sizes['unlabelled_count']:,} vectors"
            )
            cost = json.loads(Path(directory, config, "results.json").read_text())["cost"]
            note = (
                f"from text files, with ground truth and the protocol; peak {measurement['child_gb']:.1f} GB; "
                f"cost {cost['selected']:.1f}, and {cost['nist_baseline']:.1f} for NIST's baseline"
            )
            yield Row(workload, [measurement["seconds"]], "", [], "s", "under 180 s", note)


def generate_rows(quick: bool) -> Iterator[Row]:
    """Yields all rows: at NIST's size, or at a tenth of it if `quick`."""
    yield from generate_kse_rows(quick)
    yield from generate_command_rows(quick)


if __name__ == "__main__":
    print(HEADER)
    generate = generate_kse_rows if "kse" in sys.argv else generate_command_rows if "job" in sys.argv else generate_rows
    for row in generate("--quick" in sys.argv):
        print(row, flush=True)
