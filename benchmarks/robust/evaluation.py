"""The metrics of one finished run, and those of the cleanlab reference on the same fold."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

import noisy_sed
from benchmarks.ood_detection import evaluate_detectors
from noisy_sed.inference.rejection import DEFAULT_DETECTOR


def evaluate_accuracy(run_directory: Path) -> dict[str, float]:
    """Returns the test accuracies and the log loss of the run in `run_directory`."""
    run = noisy_sed.load(run_directory)
    (trial,), test_mask = run.results_json["trials"], (run.clips.split == "test").to_numpy()
    labels, seed_directories = run.stored_trial.labels[test_mask], run.stored_trial.select_finished_seeds()
    correct_masks = [seed.read_outputs("logits")[0][test_mask].argmax(1) == labels for seed in seed_directories]
    return {
        "Accuracy": trial["accuracy"]["ensemble"],
        "One seed": trial["accuracy"]["mean"],
        "Network only": 100 * float(np.mean(correct_masks)),
        "Log loss": -np.log(run.probabilities().to_numpy()[test_mask, labels]).mean(),
    }


def evaluate_detection(run_directory: Path, ground_truth_path: Path, ood_path: Path) -> dict[str, float]:
    """Returns the AUROC of the audit and of the default detector, and the rejection rates at its default threshold.

    Args:
      run_directory: A finished run.
      ground_truth_path: The table of each training clip's noise type.
      ood_path: The out-of-distribution clips, as in `evaluate_detectors`.
    """
    run = noisy_sed.load(run_directory)
    audit, ood_metrics = run.audit(), evaluate_detectors(run, ood_path, [DEFAULT_DETECTOR])[DEFAULT_DETECTOR]
    error_mask = pd.read_csv(ground_truth_path, index_col="path").kind[audit.path] != "clean"
    return {
        "Label error AUROC": roc_auc_score(error_mask, audit.score),
        "OOD AUROC": ood_metrics["AUROC"],
        "Known rejected, %": 100 * ood_metrics["known rejected"],
        "OOD rejected, %": 100 * ood_metrics["OOD rejected"],
    }


def evaluate_cleanlab(data_directory: Path, fold: int, input_directory: Path) -> dict[str, float]:
    """Returns the metrics of cleanlab on the Whisper embeddings in `input_directory`, for `fold` of `data_directory`.

    The model is the data set's reference: logistic regression with C = 3, cross-validated by group, and refitted
    without the flagged clips.
    """
    from cleanlab import filter, rank

    rows, whisper = pd.read_csv(data_directory / f"fold{fold}.csv"), np.load(input_directory / "whisper.npz")
    vectors = whisper["embeddings"].astype(np.float32)[pd.Index(whisper["paths"]).get_indexer(rows.path)]
    labels, train_mask = np.unique(rows.label, return_inverse=True)[1], (rows.split == "train").to_numpy()
    train_vectors, train_labels = vectors[train_mask], labels[train_mask]
    model = make_pipeline(StandardScaler(), Normalizer(), LogisticRegression(C=3, max_iter=1000))
    splitter = StratifiedGroupKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(
        model, train_vectors, train_labels, groups=rows.group[train_mask], cv=splitter, method="predict_proba"
    )
    keep_mask = ~filter.find_label_issues(train_labels, probabilities, n_jobs=1)
    model.fit(train_vectors[keep_mask], train_labels[keep_mask])
    ground_truth = pd.read_csv(data_directory / f"fold{fold}_truth.csv", index_col="path")
    error_mask = ground_truth.kind[rows.path[train_mask]] != "clean"
    test_confidences = model.predict_proba(vectors[~train_mask]).max(1)
    confidences = np.r_[test_confidences, model.predict_proba(np.load(input_directory / "unseen.npy")).max(1)]
    return {
        "Accuracy": 100 * model.score(vectors[~train_mask], labels[~train_mask]),
        "Label error AUROC": roc_auc_score(error_mask, -rank.get_label_quality_scores(train_labels, probabilities)),
        "OOD AUROC": roc_auc_score(np.arange(len(confidences)) >= len(test_confidences), -confidences),
    }
