"""Clip-level metrics in percent: the content of `results.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from noisy_sed.clips import ClipRecord, list_groups
from noisy_sed.labels import encode_groups
from noisy_sed.metrics import compute_confidence_interval, compute_proportion_interval
from noisy_sed.runs.directory import TrialDirectory, TrialRecord, list_trials
from noisy_sed.tasks import create_task

Results = dict[str, Any]


def compute_results(run_directory: Path, metadata: dict[str, Any]) -> Results:
    """Scores every finished seed of `run_directory`, whose `config.json` is `metadata`."""
    trials, clips_by_digest = [], {}
    for directory in list_trials(run_directory, metadata["trials"]):
        if directory.list_finished_seeds():
            if (record := directory.read_record()).clips not in clips_by_digest:
                clips_by_digest[record.clips] = directory.read_clips()
            trials.append(_score_trial(directory, record, clips_by_digest[record.clips]))
    for trial in trials[1:]:
        if trial["clips_digest"] == trials[0]["clips_digest"]:
            trial["difference"] = _compute_paired_difference(trial, trials[0])
    best_name = None
    if len(clips_by_digest) == 1:  # validation accuracies are comparable only on the same clips
        best_name = max(trials, key=lambda trial: trial["validation_accuracy"]["mean"])["name"]
    completed_names = {trial["name"] for trial in trials} | metadata["skipped"].keys()
    return {
        "data": "; ".join(dict.fromkeys(trial["data"] for trial in trials)),
        "trials": trials,
        "best": best_name,
        "skipped": metadata["skipped"],
        "unfinished": [name for name in metadata["trials"] if name not in completed_names],
    }


def summarise_metrics(seed_metrics: Sequence[Any], ensemble_metrics: Any) -> dict[str, Any]:
    """Replaces each number in the nested dicts with its `mean`, `ci95`, `per_seed` and `ensemble` values."""
    if isinstance(ensemble_metrics, dict):
        return {
            key: summarise_metrics([metrics[key] for metrics in seed_metrics], value)
            for key, value in ensemble_metrics.items()
        }
    mean, half_width = compute_confidence_interval(seed_metrics)
    return {"mean": mean, "ci95": half_width, "per_seed": list(seed_metrics), "ensemble": ensemble_metrics}


def select_evaluation_split(splits: np.ndarray) -> str:
    """Returns "test" if it is among the clips' `splits`, else "validation"."""
    return "test" if "test" in splits else "validation"


def _score_trial(directory: TrialDirectory, record: TrialRecord, clips: list[ClipRecord]) -> dict[str, Any]:
    task, seed_directories = create_task(record.classes), directory.list_finished_seeds()
    labels, splits = task.encode_labels([clip.label for clip in clips]), np.array([clip.split for clip in clips])
    split, groups = select_evaluation_split(splits), np.array(list_groups(clips))
    masks = {name: splits == name for name in (split, "validation")}

    def score_splits(probabilities: np.ndarray) -> dict[str, Any]:
        return {name: task.compute_metrics(probabilities[mask], labels[mask]) for name, mask in masks.items()}

    def compute_interval(successes: np.ndarray, mask: np.ndarray) -> list[float]:
        return [100 * bound for bound in compute_proportion_interval(successes[mask], encode_groups(groups[mask]))]

    seed_metrics, probability_sum, correct_counts = [], np.zeros(()), np.zeros(len(clips))
    for seed_directory in seed_directories:
        regular, with_tails = seed_directory.read_outputs("regular", "with_tails")
        seed_metrics.append(score_splits(regular))
        correct_counts += task.decode_predictions(regular) == labels
        probability_sum = probability_sum + with_tails.astype(float)
    metrics = summarise_metrics(seed_metrics, score_splits(probability_sum / len(seed_directories)))
    for name, mask in masks.items():
        metrics[name]["accuracy"]["clip_interval"] = compute_interval(correct_counts / len(seed_directories), mask)
    (out_of_fold_classes,), cross_validation = seed_directories[-1].read_outputs("out_of_fold_classes"), None
    if (mask := out_of_fold_classes >= 0).any():
        correct_mask = out_of_fold_classes == labels
        cross_validation = {
            "accuracy": 100 * float(correct_mask[mask].mean()),
            "clip_interval": compute_interval(correct_mask, mask),
            "clips": int(mask.sum()),
        }
    return {
        "name": directory.name,
        "data": record.data,
        "split": split,
        "seeds": [seed_directory.seed for seed_directory in seed_directories],
        "failed_seeds": list(directory.read_failures()),
        "clips": int(masks[split].sum()),
        **metrics[split],
        "validation_accuracy": metrics["validation"]["accuracy"],
        "cross_validation": cross_validation,
        "difference": None,
        "changes": record.changes,
        "paper": record.paper and dict(zip(("mean", "ci95"), record.paper, strict=True)),
        "clips_digest": record.clips,
    }


def _compute_paired_difference(trial: dict[str, Any], reference: dict[str, Any]) -> dict[str, Any] | None:
    """Pairs the seeds that both trials have, since a seed fixes the initial weights and the batches."""
    accuracies, reference_accuracies = (
        dict(zip(entry["seeds"], entry["accuracy"]["per_seed"], strict=True)) for entry in (trial, reference)
    )
    differences = [accuracies[seed] - reference_accuracies[seed] for seed in accuracies if seed in reference_accuracies]
    if not differences:
        return None
    mean, half_width = compute_confidence_interval(differences)
    return {"mean": mean, "ci95": half_width, "from": reference["name"]}
