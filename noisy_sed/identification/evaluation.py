"""Evaluates a fitted system against other detectors, other out-of-set selections and NIST's baseline."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from sklearn.base import clone

from noisy_sed.errors import InputError
from noisy_sed.identification.inputs import VectorSplits
from noisy_sed.metrics import OUT_OF_SET, compute_confidence_interval, equal_error_rate, nist_cost
from noisy_sed.openset import protocol
from noisy_sed.openset.base import Detector
from noisy_sed.openset.classifiers import CosineBaseline
from noisy_sed.openset.prevalence import select_top_outliers
from noisy_sed.openset.protocol import DetectionScores
from noisy_sed.openset.self_training import SelfTraining
from noisy_sed.openset.system import OpenSetSystem

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The measurements of one run."""

    results: dict[str, Any]  # the content of results.json, without "files"
    test_predictions: np.ndarray | None
    detection_scores: dict[str, list[DetectionScores]]  # under "dev" and "protocol", where measured


def evaluate_system(
    config: ConfigDict, splits: VectorSplits, system: OpenSetSystem, detectors: Mapping[str, Detector]
) -> EvaluationResult:
    """Measures everything that `config` requests and the ground truth allows.

    Args:
      config: The `openset` config.
      splits: The vectors, with any ground-truth labels.
      system: The system, fitted to `splits`.
      detectors: Unfitted detectors by name, with `detector.kind` first.
    """
    notes = list(_describe_approximations(config, system))
    if system.copies_:
        splits = splits.deduplicate_train()  # otherwise the protocol would test on its training vectors
    predictions = None if splits.test is None else system.predict(splits.test.vectors)
    test_labels = None if splits.test is None else splits.test.labels
    detection_scores, dev_scores, costs = {}, {}, {}
    if splits.dev.labels is not None or test_labels is not None:
        logger.info("Comparing detectors and selections ...")
        dev_scores = _score_dev(config, splits, system, detectors, notes)
    if splits.dev.labels is not None:
        is_out_of_set = splits.dev.labels == OUT_OF_SET
        if is_out_of_set.any() and not is_out_of_set.all():
            detection_scores["dev"] = [DetectionScores(dev_scores, is_out_of_set)]
        else:
            notes.append("There is no EER on dev: data.dev_key does not have both in-set and out-of-set vectors.")
    if test_labels is not None and predictions is not None:
        alternatives = {"selected": predictions} | _predict_alternatives(config, splits, system, dev_scores, notes)
        costs = {name: nist_cost(labels, test_labels, config.cost.prior) for name, labels in alternatives.items()}
    if config.protocol.repeats:
        logger.info("Running the detection protocol ...")
        if partition_scores := _run_protocol(config, splits, detectors, notes):
            detection_scores["protocol"] = partition_scores
    estimate = system.estimate_
    results = {
        "data": splits.name,
        "detector": config.detector.kind,
        "share": {
            "used": system.share_,
            "estimated": system.share is None,
            "selected": int(system.selected_.sum()),
            "estimate": estimate and estimate.value,
            "standard_error": estimate and estimate.standard_error,
        },
        "eer": _compute_error_rates(detection_scores["dev"][0]) if "dev" in detection_scores else {},
        "cost": costs,
        "protocol_eer": _summarise_partitions(detection_scores.get("protocol", [])),
        "notes": notes,
    }
    return EvaluationResult(results, predictions, detection_scores)


def _describe_approximations(config: ConfigDict, system: OpenSetSystem) -> Iterator[str]:
    if system.copies_:
        yield f"{system.copies_:,} vectors are exact or near duplicates within their set, and were skipped."
    detector = system.detector_
    if isinstance(detector, SelfTraining) and len(detector.kernel_centres_) < len(detector.vectors_):
        yield (
            f"With {len(detector.vectors_):,} vectors, the kernel is approximated on {detector.landmarks:,} "
            "landmarks (detector.landmarks). More are slower, and can be more accurate."
        )
    if config.detector.max_members is not None:
        yield f"KSE uses at most {config.detector.max_members:,} members of a class (detector.max_members)."


def _score_dev(
    config: ConfigDict, splits: VectorSplits, system: OpenSetSystem, detectors: Mapping[str, Detector], notes: list[str]
) -> dict[str, np.ndarray]:
    """Returns each detector's outlier scores of dev, starting with the system's."""
    system_scores = {config.detector.kind: -system.unlabelled_scores_}
    other_detectors = {name: detector for name, detector in detectors.items() if name not in system_scores}
    if not other_detectors:
        return system_scores
    labels = splits.train_labels
    train, dev = clone(system.projection_).fit_transform_both(splits.train.vectors, labels, splits.dev.vectors)
    other_scores, errors = protocol.compare_detectors(other_detectors, train, labels, dev)
    notes += [f"{name} is not compared. {error}" for name, error in errors.items()]
    return system_scores | other_scores


def _run_protocol(
    config: ConfigDict, splits: VectorSplits, detectors: Mapping[str, Detector], notes: list[str]
) -> list[DetectionScores]:
    """Scores each partition of the training set. A detector that fails in any partition is removed from all."""
    partitions = protocol.generate_partitions(
        splits.train_labels, config.protocol.repeats, config.protocol.left_out, seed=config.seed
    )
    try:
        partition_scores = [
            protocol.score_partition(detectors, config.projection.steps, splits.train.vectors, partition)
            for partition in partitions
        ]
    except InputError as error:
        notes.append(f"The detection protocol was not run. {error}")
        return []
    errors = {name: message for scores in partition_scores for name, message in scores.errors.items()}
    for name, message in errors.items():
        notes.append(f"{name} is not in the detection protocol. {message}")
        for scores in partition_scores:
            scores.outlier_scores.pop(name, None)
    return partition_scores if partition_scores[0].outlier_scores else []


def _predict_alternatives(
    config: ConfigDict, splits: VectorSplits, system: OpenSetSystem, dev_scores: dict[str, np.ndarray], notes: list[str]
) -> dict[str, np.ndarray]:
    """Returns the test predictions of NIST's baseline, and of the back end with each of `compare.selections`."""
    assert splits.test is not None
    fit_arguments = splits.train.vectors, splits.train_labels, splits.dev.vectors
    predictions = {"nist_baseline": CosineBaseline().fit(*fit_arguments).predict(splits.test.vectors)}
    if not config.compare.selections:
        return predictions
    projection = clone(system.backend_projection_)
    train, dev = projection.fit_transform_both(*fit_arguments)
    class_indices = np.searchsorted(system.classes_, splits.train_labels)
    rng, max_count, parameter_sets = np.random.default_rng(config.seed), config.compare.max_vectors, {}
    for name, outliers in _generate_selections(config, train, dev, system.share_, dev_scores):
        if name == config.detector.kind:
            parameter_sets[name] = system.extension_
            continue
        if len(outliers) > max_count:
            notes.append(f"{name} uses a random {max_count:,} of its {len(outliers):,} vectors (compare.max_vectors).")
            outliers = rng.choice(outliers, max_count, replace=False)
        try:
            parameter_sets[name] = system.backend_.fit_out_of_set(train, class_indices, outliers)
        except InputError as error:
            notes.append(f"{name} is not compared. {error}")
    if parameter_sets:
        test = projection.transform(splits.test.vectors)
        predicted_classes = system.backend_.predict_classes(test, list(parameter_sets.values()))
        predictions |= zip(parameter_sets, system.decode_labels(predicted_classes.T), strict=True)
    return predictions


def _generate_selections(
    config: ConfigDict, train: np.ndarray, dev: np.ndarray, fraction: float, dev_scores: dict[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the out-of-set training vectors of each of `compare.selections`."""
    random_scores = -np.random.default_rng(config.seed).random(len(dev))
    baseline_selections = {
        "closed_set": [dev[:0]],
        "random": [dev[select_top_outliers(random_scores, fraction)]],
        "all_train": [train],
        "all_dev": [dev],
        "train_and_dev": [train, dev],
    }
    for selection in config.compare.selections:
        if selection == "detectors":
            yield from ((name, dev[select_top_outliers(scores, fraction)]) for name, scores in dev_scores.items())
        else:
            yield selection, np.concatenate(baseline_selections[selection])


def _compute_error_rates(scores: DetectionScores) -> dict[str, float]:
    return {name: equal_error_rate(values, scores.is_out_of_set) for name, values in scores.outlier_scores.items()}


def _summarise_partitions(partition_scores: Sequence[DetectionScores]) -> dict[str, Any]:
    partition_rates, summary = list(map(_compute_error_rates, partition_scores)), {}
    for name in partition_rates[0] if partition_rates else ():
        values = [rates[name] for rates in partition_rates]
        mean, half_width = compute_confidence_interval(values)
        summary[name] = {"mean": mean, "ci95": half_width, "per_partition": values}
    return summary
