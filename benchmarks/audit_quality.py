"""Evaluates the audit and OOD detection on the five folds of noisy ESC-10, against the final loss and cleanlab.

python -m benchmarks.audit_quality path/to/esc10_noisy --workdir=runs/audit_quality

It trains the runs that --workdir lacks. All of them take about 90 minutes on two cores.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import noisy_sed
from benchmarks import cross_validation
from benchmarks.harness import run_command
from benchmarks.ood_detection import evaluate_detectors
from noisy_sed import process
from noisy_sed.analysis.run import Run

_CONFIG_PATH = "configs/dense_lq_prune.py"
_NOISE_TYPES = {"all": ["flipped", "out_of_vocabulary"], "flipped": ["flipped"], "OOV": ["out_of_vocabulary"]}
_FOLD_SETS = {"tuning folds": {1, 2}, "held-out folds": {3, 4, 5}}


def _evaluate_label_scores(ground_truth: pd.DataFrame, scores: pd.Series, flag_mask: pd.Series) -> dict[str, float]:
    """Ranks the k clips of each noise type against the clean clips, and returns the AUROC and the precision at k."""
    metrics = {}
    for name, noise_types in _NOISE_TYPES.items():
        error_mask = ground_truth.kind[ground_truth.kind.isin(["clean", *noise_types])] != "clean"
        metrics[f"AUROC, {name}"] = roc_auc_score(error_mask, scores[error_mask.index])
        metrics[f"Precision, {name}"] = error_mask[scores[error_mask.index].nlargest(error_mask.sum()).index].mean()
    error_mask, flag_mask = ground_truth.kind != "clean", flag_mask[ground_truth.index]
    return metrics | {"Flags: precision": error_mask[flag_mask].mean(), "Flags: recall": flag_mask[error_mask].mean()}


def _compute_final_losses(run: Run) -> pd.Series:
    logits = run.stored_trial.select_finished_seeds()[0].read_outputs("logits")[0].astype(np.float64)
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), run.stored_trial.labels]
    return pd.Series(losses, run.clips.path)


def _run_cleanlab(probabilities: pd.DataFrame, labels: pd.Series) -> dict[str, tuple[pd.Series, pd.Series]]:
    """Returns the scores and the flag mask of each of cleanlab's ranking methods."""
    from cleanlab import filter, rank

    class_indices, values = probabilities.columns.get_indexer(labels[probabilities.index]), probabilities.to_numpy()
    flag_mask = pd.Series(filter.find_label_issues(class_indices, values, n_jobs=1), probabilities.index)
    return {
        f"cleanlab, {method}": (
            pd.Series(-rank.get_label_quality_scores(class_indices, values, method=method), flag_mask.index),
            flag_mask,
        )
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
    }


def _evaluate_fold(
    data_directory: Path, output_directory: Path, fold: int, cleanlab_fold_count: int
) -> dict[str, dict[str, dict[str, float]]]:
    """Returns the metrics of `fold`, by table title, row and column."""
    manifest_path, run_directory = data_directory / f"fold{fold}.csv", output_directory / f"fold{fold}"
    run_command(f"--config={_CONFIG_PATH}", f"--config.data.source={manifest_path}", f"--workdir={run_directory}")
    run = noisy_sed.load(run_directory)
    ground_truth = pd.read_csv(data_directory / f"fold{fold}_truth.csv", index_col="path")
    audit = run.audit().set_index("path").loc[ground_truth.index]
    probabilities = cross_validation.compute_probabilities(
        manifest_path, _CONFIG_PATH, output_directory / f"fold{fold}_cv", cleanlab_fold_count
    )
    method_outputs = {
        "audit": (audit.score, audit.kind != "ok"),
        "final loss": (_compute_final_losses(run), run.predictions().set_index("path").eval("label != predicted")),
        **_run_cleanlab(probabilities, audit.label),
    }
    issue_type_metrics = {
        issue_type: {
            "clips": len(rows),
            **rows.kind.value_counts(normalize=True).reindex(["clean", *_NOISE_TYPES["all"]], fill_value=0),
            "suggestion accuracy": (audit.suggested_label[rows.index] == rows.true_label).mean(),
        }
        for issue_type, rows in ground_truth.groupby(audit.kind)
    }
    error_mask = ground_truth.kind != "clean"
    class_rate_errors = run.noise_rates().noise_rate - 100 * error_mask.groupby(audit.label).mean()
    noise_rate_metrics = {
        "estimated": 100 * audit.score.mean(),
        "true": 100 * error_mask.mean(),
        "error per class": class_rate_errors.abs().mean(),
    }
    return {
        "Label errors": {name: _evaluate_label_scores(ground_truth, *pair) for name, pair in method_outputs.items()},
        "Ground truth by issue type": issue_type_metrics,
        "Noise rate, %": {"audit": noise_rate_metrics},
        "OOD detection": evaluate_detectors(run, data_directory / "unseen.csv"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data set")
    parser.add_argument("--workdir", type=Path, required=True, help="the directory of the runs")
    parser.add_argument("--folds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="the folds to evaluate")
    parser.add_argument("--parts", type=int, default=3, help="the number of cross-validation folds for cleanlab")
    args = parser.parse_args()
    process.configure_environment()
    fold_metrics = {fold: _evaluate_fold(args.data, args.workdir, fold, args.parts) for fold in args.folds}
    for title in fold_metrics[args.folds[0]]:
        table = pd.concat({fold: pd.DataFrame(metrics[title]).T for fold, metrics in fold_metrics.items()})
        for name, fold_set in _FOLD_SETS.items():
            if folds := sorted(fold_set & fold_metrics.keys()):
                means = table.loc[folds].groupby(level=1, sort=False).mean()
                print(f"\n{title}: mean of {name} {folds}\n\n{means.to_markdown(floatfmt='.3f')}")


if __name__ == "__main__":
    main()
