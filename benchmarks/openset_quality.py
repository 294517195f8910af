"""Reproduces the accuracy tables of docs/openset_results.md.

    python -m benchmarks.openset_quality keyed path/to/speech_ivectors
    python -m benchmarks.openset_quality draws path/to/speech_ivectors/train.tsv
    python -m benchmarks.openset_quality shares path/to/speech_ivectors/train.tsv
    python -m benchmarks.openset_quality shifts path/to/speech_ivectors/train.tsv

`keyed` runs both configs with every detector, and reads the ground truth of dev and test. The others hold out
classes of any labelled vectors, so use those to choose settings.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.config.loading import ConfigFile
from noisy_sed.config.openset import create_schema
from noisy_sed.identification.builders import build_system
from noisy_sed.identification.job import run_openset
from noisy_sed.metrics import compute_confidence_interval
from noisy_sed.openset import OUT_OF_SET, CosineBaseline, equal_error_rate, nist_cost, read_vectors
from noisy_sed.openset.protocol import Partition, generate_partitions
from noisy_sed.openset.registry import DETECTORS

CONFIG_NAMES = ("openset_kse", "openset_best")


def _load_config(name: str, overrides: dict[str, str]) -> ConfigDict:
    return ConfigFile(f"configs/{name}.py").load_config(create_schema, overrides)


def evaluate_on_ground_truth(directory: Path) -> None:
    """Prints the results of both configs on the five files in `directory`."""
    schema = create_schema()
    paths = {f"data.{key}": str(directory / f"{key}.tsv") for key in ("train", "dev", "test", "dev_key", "test_key")}
    vector_detectors = [name for name in DETECTORS if DETECTORS[name].input_name == "vectors"]
    detector_names = dict.fromkeys([*schema.defaults["compare.detectors"], *vector_detectors])
    for name, overrides in zip(CONFIG_NAMES, ({"compare.detectors": ",".join(detector_names)}, {}), strict=True):
        print(f"\n{name}")
        config = _load_config(name, paths | overrides | {"protocol.repeats": "5"})
        with tempfile.TemporaryDirectory() as run_directory:
            run_openset(config, Path(run_directory))


def _evaluate_partition(
    name: str, overrides: dict[str, str], vectors: np.ndarray, partition: Partition
) -> dict[str, float]:
    fit_arguments = vectors[partition.train_rows], partition.labels[partition.train_rows], vectors[partition.dev_rows]
    test, test_labels = vectors[partition.test_rows], partition.labels[partition.test_rows]
    if name == "nist_baseline":
        return {"Cost": nist_cost(CosineBaseline().fit(*fit_arguments).predict(test), test_labels)}
    system = build_system(_load_config(name, overrides)).fit(*fit_arguments)
    predictions, is_out_of_set = system.predict(test), partition.labels[partition.dev_rows] == OUT_OF_SET
    metrics = {
        "Cost": nist_cost(predictions, test_labels),
        "True fraction": 100 * is_out_of_set.mean(),
        "Fraction used": 100 * system.share_,
        "Test rejected": 100 * np.mean(predictions == OUT_OF_SET),
    }
    if is_out_of_set.any():
        metrics["Dev EER"] = equal_error_rate(-system.unlabelled_scores_, is_out_of_set)
    return metrics


def _print_row(name: str, partition_metrics: list[dict[str, float]]) -> None:
    cells = [name]
    for key in partition_metrics[0]:
        values = [metrics[key] for metrics in partition_metrics]
        mean, half_width = compute_confidence_interval(values)
        cells.append(f"{key} {mean:.1f} ± {half_width:.1f} ({min(values):.1f} to {max(values):.1f})")
    print(f"| {' | '.join(cells)} |", flush=True)


def _add_duplicates(
    vectors: np.ndarray, partition: Partition, noise: float, count: int
) -> tuple[np.ndarray, Partition]:
    """Adds `count` duplicates of each training vector, with `noise` times each dimension's standard deviation."""
    rows = np.tile(partition.train_rows, count)
    jitter = noise * vectors.std(axis=0) * np.random.default_rng(0).normal(size=(len(rows), vectors.shape[1]))
    train_rows = np.append(partition.train_rows, len(vectors) + np.arange(len(rows)))
    labels = np.append(partition.labels, partition.labels[rows])
    return np.vstack([vectors, vectors[rows] + jitter]), replace(partition, train_rows=train_rows, labels=labels)


def _skew_classes(partition: Partition) -> Partition:
    """Removes 85% of the training vectors of every other class."""
    labels = partition.labels[partition.train_rows]
    keep_mask = np.isin(labels, np.unique(labels)[::2]) | (np.random.default_rng(0).random(len(labels)) < 0.15)
    return replace(partition, train_rows=partition.train_rows[keep_mask])


def evaluate_shifts(vectors: np.ndarray, partitions: list[Partition]) -> None:
    """Prints the results of the recommended system with duplicates in train, and with other class proportions."""
    name = CONFIG_NAMES[1]
    for noise, count in ((0, 0), (0.1, 1), (0.5, 1), (0.5, 5), (1, 1)):
        augmented = (_add_duplicates(vectors, each, noise, count) for each in partitions)
        _print_row(f"{count} duplicates, noise {noise}", [_evaluate_partition(name, {}, *each) for each in augmented])
    _print_row(
        "Other proportions", [_evaluate_partition(name, {}, vectors, _skew_classes(each)) for each in partitions]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=("keyed", "draws", "shares", "shifts"))
    parser.add_argument("path", type=Path)
    parser.add_argument("--repeats", type=int, default=8, help="the number of partitions")
    parser.add_argument("--left-out", type=float, default=0.4, help="the fraction of classes to hold out")
    parser.add_argument("--landmarks", help="a low value forces the approximate kernel on a small set")
    args = parser.parse_args()
    if args.table == "keyed":
        return evaluate_on_ground_truth(args.path)
    vector_set = read_vectors(args.path, labelled=True)
    labels = np.asarray(vector_set.labels)
    if args.table == "shifts":
        return evaluate_shifts(
            vector_set.vectors, list(generate_partitions(labels, args.repeats, args.left_out, seed=1))
        )
    fractions = (0.23,) if args.table == "draws" else (0, 0.05, 0.23, 0.5)
    names = ("nist_baseline", *CONFIG_NAMES) if args.table == "draws" else CONFIG_NAMES[1:]
    overrides = {"detector.landmarks": args.landmarks} if args.landmarks else {}
    for fraction in fractions:
        partitions = list(generate_partitions(labels, args.repeats, args.left_out, fraction, seed=1))
        for name in names:
            _print_row(name, [_evaluate_partition(name, overrides, vector_set.vectors, each) for each in partitions])


if __name__ == "__main__":
    main()
