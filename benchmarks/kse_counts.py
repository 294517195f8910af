"""Lists KSE's device programs at the size of NIST's 2015 challenge, and times them against the CPU path.

Usage: `python -m benchmarks.kse_counts [--quick]`, on a machine with an accelerator.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.harness import HEADER, Row
from noisy_sed.linalg.arrays import normalise_lengths
from noisy_sed.openset import KSE
from noisy_sed.openset.ks import device
from noisy_sed.openset.protocol import generate_synthetic_sets

CLASS_COUNT, CLASS_SIZE, QUERY_COUNT, DIMENSIONS = 50, 300, 6500, 400


def list_device_programs() -> list[tuple[str, Callable[..., Any], tuple[Any, ...], int]]:
    """Returns `(name, function, abstract_arguments, call_count)` for each program of one fit and one scoring call."""
    (shape,) = device.select_shapes([CLASS_SIZE] * CLASS_COUNT, DIMENSIONS)
    group_count, batch_count = -(-CLASS_COUNT // shape.class_count), -(-QUERY_COUNT // shape.query_count)
    table_count = group_count * -(-CLASS_SIZE // shape.block_size)
    query_words = jax.ShapeDtypeStruct((shape.query_count, 2 * shape.dimensions), np.uint32)
    member_words = jax.ShapeDtypeStruct((shape.class_count, shape.padded_size, 2 * shape.dimensions), np.uint32)
    queries, members = (jax.eval_shape(device.unpack_digits, words) for words in (query_words, member_words))
    sizes, margins = (jax.ShapeDtypeStruct((shape.class_count,), dtype) for dtype in (np.int32, np.uint32))
    build_tables = functools.partial(device.build_tables, block_size=shape.block_size)
    table_arguments = members, sizes, jax.ShapeDtypeStruct((), np.int32)
    sum_statistics = functools.partial(device.sum_statistics, one_sided=False)
    sum_arguments = queries, members, sizes, jax.eval_shape(build_tables, *table_arguments), margins
    return [
        ("unpack queries", device.unpack_digits, (query_words,), batch_count),
        ("unpack members", device.unpack_digits, (member_words,), group_count),
        ("build tables", build_tables, table_arguments, table_count),
        ("sum statistics", sum_statistics, sum_arguments, table_count * batch_count),
    ]


def measure_accelerator_row(quick: bool = False, separation: float = 4) -> Row:
    """Times a fit and a scoring call on the default device and on the CPU path in turn, and checks equal scores.

    Args:
      quick: Uses 2 classes and 100 queries.
      separation: The distance between the synthetic classes. At 0, the CPU path's bounds prune the fewest.
    """
    class_count, query_count = (2, 100) if quick else (CLASS_COUNT, QUERY_COUNT)
    train, dev, _ = generate_synthetic_sets(
        class_count=class_count,
        class_size=CLASS_SIZE,
        unlabelled_count=query_count,
        dimensions=DIMENSIONS,
        separation=separation,
    )
    vectors, queries = normalise_lengths(train.vectors), normalise_lengths(dev.vectors)
    seconds: dict[str, list[float]] = {"gpu": [], "cpu": []}
    scores = {}
    for _ in range(2 if quick else 4):  # the first repeat compiles
        for platform, durations in seconds.items():
            with mock.patch.object(device, "get_platform", return_value=platform):
                start_s = time.perf_counter()
                detector = KSE().fit(vectors, train.labels)
                scores[platform] = detector.compute_outlier_scores(queries)
                durations.append(time.perf_counter() - start_s)
        if differing_count := (scores["gpu"] != scores["cpu"]).sum():
            raise AssertionError(f"Expected the CPU path's KSE scores, got {differing_count} different ones.")
    with mock.patch.object(device, "get_platform", return_value="gpu"):
        host_mask = np.isnan(detector._compute_device_scores(queries).values)
    if host_mask.all():
        raise AssertionError("The device failed KSE's self-check, so both timings are of the CPU path.")
    note = (
        f"{jax.devices()[0].device_kind}; {seconds['gpu'][0]:.1f} s with compilation and the self-check; equal scores; "
        f"{host_mask.sum():,} of {host_mask.size:,} class scores have near ties, and were left to the CPU"
    )
    workload = f"KSE, {query_count:,} queries, {class_count} classes of {CLASS_SIZE}, separation {separation:g}"
    return Row(workload, seconds["gpu"][1:], "The CPU path", seconds["cpu"][1:], "s", "20x, exact", note)


if __name__ == "__main__":
    print(HEADER)
    print(measure_accelerator_row("--quick" in sys.argv))
