"""Times noisy_sed and each reference in alternation, and prints a Markdown table. Run it on an idle machine."""

import argparse
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.context import BenchmarkContext, measure_machine
from benchmarks.harness import HEADER, Row, run_in_subprocess

# Imported on use, since some suites need PyTorch.
_SUITES = {
    "training": "training:generate_rows",
    "methods": "training:generate_method_rows",
    "seeds": "seeds:generate_rows",
    "inference": "inference:generate_rows",
    "counts": "compiled_counts:generate_rows",
    "features": "features:generate_rows",
    "shapes": "shapes:generate_rows",
    "scale": "store_scaling:generate_rows",
    "analysis": "analysis:generate_rows",
    "tenfold": "command_scaling:generate_rows",
    "openset": "openset:generate_rows",
}


def _run_suite(name: str, context: BenchmarkContext) -> Iterator[Row]:
    generate_rows = pkgutil.resolve_name(f"benchmarks.{_SUITES[name]}")
    return generate_rows(context.quick if name == "openset" else context)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_SUITES), default=list(_SUITES), help="the suites to run")
    parser.add_argument("--quick", action="store_true", help="fewer repeats, sizes and references")
    parser.add_argument("--gpu", action="store_true", help="exit with an error unless JAX uses a GPU")
    parser.add_argument(
        "--also", nargs="+", default=[], metavar="PYTHON", help="also time noisy_sed under these interpreters"
    )
    args = parser.parse_args()
    machines = {python: run_in_subprocess(measure_machine, python=python) for python in (sys.executable, *args.also)}
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(Path(directory), args.quick, machines)
        if args.gpu and not context.is_gpu:
            parser.error(f"--gpu: expected JAX's platform to be 'gpu', got {context.machine['platform']!r}.")
        print(f"{context.machine['hardware']}; matrix products reach {context.machine['peak_gflops']:,.0f} GFLOP/s")
        print(*(machine["versions"] for machine in machines.values()), sep="\n")
        print(f"\nMedians, with the range in brackets.\n\n{HEADER}", flush=True)
        for name in args.only:
            for row in _run_suite(name, context):
                print(row, flush=True)


if __name__ == "__main__":
    main()
