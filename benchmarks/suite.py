"""Trains robust.py on each task of a suite, with no key set but the source, and prints the tables of docs/results.md.

python -m benchmarks.suite path/to/suite --workdir=runs/suite

A task is a directory with `noisy.csv` and `clean.csv`, two manifests that differ only in the training labels.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import noisy_sed
from benchmarks.harness import format_override_flags, run_command
from noisy_sed import process

_LABEL_KINDS = ("noisy", "clean", "random")


def _read_manifest(path: Path) -> pd.DataFrame:
    """Returns the rows with absolute paths, and with the `row` number that `cleaned.csv` preserves."""
    rows = pd.read_csv(path, dtype=str, keep_default_na=False)
    return rows.assign(path=[path.absolute().parent / name for name in rows.path], row=rows.index)


def _train_and_audit(rows: pd.DataFrame, directory: Path, overrides: dict[str, object]) -> tuple[pd.Series, float]:
    """Returns the label of each of `rows` in `cleaned.csv`, or NaN if dropped, and the seconds of training."""
    directory.mkdir(parents=True, exist_ok=True)
    rows.to_csv(manifest_path := directory / "manifest.csv", index=False)
    flags = format_override_flags({"data.source": manifest_path, **overrides})
    seconds = run_command("--config=configs/robust.py", *flags, f"--workdir={directory / 'run'}")
    run_command("audit", directory / "run", f"--out={directory / 'audit'}")
    cleaned = pd.read_csv(directory / "audit/cleaned.csv", dtype={"label": str}, keep_default_na=False, index_col="row")
    return cleaned.label.reindex(rows.index), seconds


def evaluate_noisy_labels(task_directory: Path, directory: Path, seeds: str) -> dict[str, float]:
    """Returns the metrics of a run in `directory` on the `noisy.csv` of `task_directory`, with `seeds`."""
    rows, true_labels = _read_manifest(task_directory / "noisy.csv"), _read_manifest(task_directory / "clean.csv").label
    cleaned_labels, seconds = _train_and_audit(rows, directory, {"seeds": seeds})
    run, error_mask = noisy_sed.load(directory / "run"), rows.label != true_labels
    audit, relabelled_mask = run.audit(), cleaned_labels.notna() & (cleaned_labels != rows.label)
    rows[rows.split == "test"].to_csv(test_path := directory / "test.csv", index=False)
    return {
        "Accuracy, %": run.results.ensemble.item(),  # as `predict` gives it
        "Wrong labels, AUROC": roc_auc_score(error_mask[audit.index], audit.score),
        "Noise rate, %": 100 * error_mask[audit.index].mean(),
        "Estimated, %": 100 * audit.score.mean(),
        "Wrong labels": error_mask.sum(),
        "Corrected": np.sum(error_mask & (cleaned_labels == true_labels)),
        "Relabels that are right, %": 100 * (cleaned_labels == true_labels)[relabelled_mask].mean(),
        "Test clips unknown, %": 100 * run.predict(test_path).unknown.mean(),
        "Training command, s": seconds,
    }


def evaluate_harm(task_directory: Path, directory: Path, is_random: bool) -> float:
    """Returns the percentage of training rows that the audit changes, for true labels or for shuffled ones."""
    rows = _read_manifest(task_directory / "clean.csv").query("split != 'test'")
    if is_random:
        rows = rows.assign(label=np.random.default_rng(0).permutation(rows.label))
    # The audit of robust.py does not use the network, so one epoch gives the same result.
    cleaned_labels, _ = _train_and_audit(rows, directory, {"seeds": 0, "train.max_epochs": 1})
    return 100 * (cleaned_labels != rows.label).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the tasks")
    parser.add_argument("--workdir", type=Path, required=True, help="the directory of the runs")
    parser.add_argument("--tasks", nargs="+", help="by default all")
    parser.add_argument("--labels", nargs="+", choices=_LABEL_KINDS, default=_LABEL_KINDS, help="the runs of a task")
    parser.add_argument("--seeds", default="0", help="such as 0,1,2")
    args = parser.parse_args()
    process.configure_environment()
    metrics: dict[str, dict[str, float]] = {}
    for task in args.tasks or sorted(path.parent.name for path in args.data.glob("*/noisy.csv")):
        metrics[task] = {}
        for kind in args.labels:
            directories = args.data / task, args.workdir / task / kind
            if kind == "noisy":
                metrics[task] |= evaluate_noisy_labels(*directories, args.seeds)
            else:
                metrics[task][f"Changed on {kind} labels, %"] = evaluate_harm(*directories, kind == "random")
    table = pd.DataFrame(metrics)
    print(table.assign(Mean=table.mean(axis=1)).to_markdown(floatfmt=".3f"))


if __name__ == "__main__":
    main()
