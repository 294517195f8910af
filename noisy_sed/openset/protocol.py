"""Evaluation without ground truth: the held-out-class protocol of Behravan et al. (2016), and synthetic vectors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from sklearn.base import clone

from noisy_sed.errors import InputError
from noisy_sed.io.vectors import VectorSet
from noisy_sed.metrics import NIST_PRIOR, OUT_OF_SET
from noisy_sed.openset.base import Detector
from noisy_sed.openset.detectors import Fusion
from noisy_sed.openset.projections import Projection

_EVALUATION_FRACTION = 0.2  # of each in-set class, for dev and again for test
_COMPONENTS_PER_CLASS = 3


@dataclasses.dataclass(frozen=True)
class Partition:
    """Disjoint row indices of three splits, and every row's label with the held-out classes as `out_of_set`."""

    train_rows: np.ndarray
    dev_rows: np.ndarray
    test_rows: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class DetectionScores:
    """Outlier scores of the same vectors by detector name, and the error message of each detector that failed."""

    outlier_scores: dict[str, np.ndarray]
    is_out_of_set: np.ndarray
    errors: dict[str, str] = dataclasses.field(default_factory=dict)


def generate_partitions(
    labels: np.ndarray,
    partition_count: int,
    held_out_fraction: float = 0.4,
    out_of_set_fraction: float = NIST_PRIOR,
    seed: int = 0,
) -> Iterator[Partition]:
    """Yields random partitions in which the in-set classes are split 60:20:20 into train, dev and test.

    Args:
      labels: Shape `[vector_count]`, with at least 3 classes.
      partition_count: The number of partitions.
      held_out_fraction: The fraction of the classes that become out-of-set.
      out_of_set_fraction: The fraction of dev and of test that comes from those classes, if they are large enough.
      seed: Seeds the partitions.
    """
    classes = np.unique(labels)
    if len(classes) < 3:
        raise InputError(f"The protocol requires at least 3 classes, 2 in-set and 1 held out, got {len(classes)}.")
    held_out_count = np.clip(round(held_out_fraction * len(classes)), 1, len(classes) - 2)
    for partition_index in range(partition_count):
        rng = np.random.default_rng([seed, partition_index])
        held_out_classes, in_set_classes = np.split(rng.permutation(classes), [held_out_count])
        class_splits = []
        for label in in_set_classes:
            rows = rng.permutation(np.flatnonzero(labels == label))
            size = int(_EVALUATION_FRACTION * len(rows))
            class_splits.append(np.split(rows, [size, 2 * size]))
        dev, test, train = (np.concatenate(split) for split in zip(*class_splits, strict=True))
        is_out_of_set = np.isin(labels, held_out_classes)
        rows = rng.permutation(np.flatnonzero(is_out_of_set))
        size = min(round(len(dev) * out_of_set_fraction / (1 - out_of_set_fraction)), len(rows) // 2)
        dev, test = np.append(dev, rows[:size]), np.append(test, rows[size : 2 * size])
        yield Partition(np.sort(train), np.sort(dev), np.sort(test), np.where(is_out_of_set, OUT_OF_SET, labels))


def score_partition(
    detectors: Mapping[str, Detector], steps: Sequence[str], vectors: np.ndarray, partition: Partition
) -> DetectionScores:
    """Fits the projection `steps` and `detectors` on the train and dev rows of `vectors`, and scores the test rows."""
    is_out_of_set = partition.labels[partition.test_rows] == OUT_OF_SET
    if is_out_of_set.all() or not is_out_of_set.any():
        raise InputError("The classes are too small for a test split with both in-set and out-of-set vectors.")
    labels = partition.labels[partition.train_rows]
    projection = Projection(steps)
    train, dev = projection.fit_transform_both(vectors[partition.train_rows], labels, vectors[partition.dev_rows])
    test = projection.transform(vectors[partition.test_rows])
    outlier_scores, errors = compare_detectors(detectors, train, labels, dev, test)
    return DetectionScores(outlier_scores, is_out_of_set, errors)


def compare_detectors(
    detectors: Mapping[str, Detector],
    train: np.ndarray,
    labels: np.ndarray,
    unlabelled: np.ndarray,
    test: np.ndarray | None = None,
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Fits a clone of each of `detectors` to `train`, `labels` and `unlabelled`. A fusion reuses its components' fits.

    Returns:
      By name, the outlier scores of `test`, or else of `unlabelled`; and the message of each `InputError`.
    """
    cache: dict[tuple[type, str], tuple[Detector, np.ndarray]] = {}

    def fit_detector(detector: Detector) -> tuple[Detector, np.ndarray]:
        key = type(detector), str(detector.get_params())
        if key not in cache:
            fitted = clone(detector)
            if test is None:
                cache[key] = fitted, fitted.fit_and_score_unlabelled(train, labels, unlabelled)
            else:
                cache[key] = fitted, fitted.fit(train, labels, unlabelled).compute_outlier_scores(test)
        return cache[key]

    outlier_scores, errors = {}, {}
    for name, detector in detectors.items():
        try:
            if isinstance(detector, Fusion):
                outlier_scores[name] = detector.fuse_scores(*zip(*map(fit_detector, detector.detectors), strict=True))
            else:
                outlier_scores[name] = fit_detector(detector)[1]
        except InputError as error:
            errors[name] = str(error)
    return outlier_scores, errors


def generate_synthetic_sets(
    class_count: int = 10,
    class_size: int = 100,
    unlabelled_count: int = 600,
    dimensions: int = 40,
    out_of_set_fraction: float = NIST_PRIOR,
    separation: float = 3.5,
    seed: int = 0,
) -> tuple[VectorSet, VectorSet, VectorSet]:
    """Returns train, dev and test sets, all with their true labels.

    Each class is a mixture of three Gaussians. The noise level varies between vectors, as it does with the duration
    of a recording.

    Args:
      class_count: The number of in-set classes. There are half as many out-of-set classes.
      class_size: The number of training vectors per class.
      unlabelled_count: The size of dev, and of test.
      dimensions: The vector size.
      out_of_set_fraction: The out-of-set fraction of dev and of test.
      separation: The typical norm of a class mean, in noise standard deviations. At 0 all classes are equal.
      seed: Seeds all three sets.
    """
    rng = np.random.default_rng(seed)
    extra_class_count = max(1, class_count // 2)
    total_class_count = class_count + extra_class_count
    rank = min(dimensions, total_class_count)
    class_means = rng.normal(size=(total_class_count, 1, rank))
    centres = class_means + 0.4 * rng.normal(size=(total_class_count, _COMPONENTS_PER_CLASS, rank))
    centres *= separation / np.sqrt(rank)
    mixing = np.linalg.qr(rng.normal(size=(dimensions, dimensions)))[0] * rng.uniform(0.7, 1.4, dimensions)
    labels = np.array([f"class_{index:02d}" for index in range(class_count)] + [OUT_OF_SET] * extra_class_count)

    def sample_vectors(split: str, class_indices: np.ndarray) -> VectorSet:
        count = len(class_indices)
        vectors = rng.normal(size=(count, dimensions)) * rng.lognormal(0, 0.1, (count, 1))
        vectors[:, :rank] += centres[class_indices, rng.integers(_COMPONENTS_PER_CLASS, size=count)]
        return VectorSet([f"{split}_{row}" for row in range(count)], vectors @ mixing, labels[class_indices])

    outlier_count = round(out_of_set_fraction * unlabelled_count)
    mixed_classes = np.append(
        np.arange(unlabelled_count - outlier_count) % class_count,
        class_count + np.arange(outlier_count) % extra_class_count,
    )
    train = sample_vectors("train", np.repeat(np.arange(class_count), class_size))
    dev = sample_vectors("dev", rng.permutation(mixed_classes))
    return train, dev, sample_vectors("test", rng.permutation(mixed_classes))
