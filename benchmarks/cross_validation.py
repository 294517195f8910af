"""Out-of-sample probabilities of a manifest's training rows, which are cleanlab's input."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

import noisy_sed
from benchmarks.harness import run_command


def compute_probabilities(manifest_path: Path, config_path: str, directory: Path, fold_count: int) -> pd.DataFrame:
    """Predicts each training row with a model that was trained on neither the row nor its group.

    Args:
      manifest_path: A manifest with `split` and `group` columns.
      config_path: The config to train.
      directory: Stores the runs and the result, so that a later call resumes.
      fold_count: The number of cross-validation folds.

    Returns:
      Probabilities of shape `[train_row_count, class_count]`, indexed by path.
    """
    result_path = directory / "probabilities.csv"
    if not result_path.exists():
        rows = pd.read_csv(manifest_path).query("split == 'train'").reset_index(drop=True)
        folds = StratifiedGroupKFold(fold_count, shuffle=True, random_state=0).split(rows, rows.label, rows.group)
        directory.mkdir(parents=True, exist_ok=True)
        fold_probabilities = [
            _predict_fold(rows, test_indices, manifest_path, config_path, directory / str(fold_index))
            for fold_index, (_, test_indices) in enumerate(folds)
        ]
        pd.concat(fold_probabilities).loc[rows.path].to_csv(result_path)
    return pd.read_csv(result_path, index_col="path")


def _predict_fold(
    rows: pd.DataFrame, test_indices: np.ndarray, manifest_path: Path, config_path: str, run_directory: Path
) -> pd.DataFrame:
    source_path = run_directory.with_suffix(".csv")
    paths = [manifest_path.absolute().parent / path for path in rows.path]
    splits = np.where(rows.index.isin(test_indices), "test", "train")
    rows.assign(path=paths, split=splits).to_csv(source_path, index=False)
    run_command(f"--config={config_path}", f"--config.data.source={source_path}", f"--workdir={run_directory}")
    return noisy_sed.load(run_directory).probabilities().iloc[test_indices].set_index(rows.path[test_indices])
