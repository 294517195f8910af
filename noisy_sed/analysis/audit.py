"""The label audit of a trial, as tables that have the index of the trial's clips."""

import functools

import numpy as np
import pandas as pd

from noisy_sed.label_quality.decisions import ISSUE_TYPES
from noisy_sed.label_quality.estimation import find_label_issues
from noisy_sed.runs.stored_trial import Seeds, StoredTrial

_SPLIT_RANKS = {"test": 0, "validation": 1, "copy": 2, "train": 3}


class Audit:
    """Estimates the label quality of every clip of `trial` that is not a test clip, with the embeddings of `seeds`.

    Attributes:
      clip_indices: The audited clips, which are the rows of `issues`.
      descriptors: Of all clips.
      issues: The estimates.
      verified_count: The number of audited clips that are verified, and so have an error probability of 0.
    """

    def __init__(self, trial: StoredTrial, seeds: Seeds = None) -> None:
        self.trial, directories = trial, trial.select_finished_seeds(seeds)
        self._clips, self._columns = pd.DataFrame(trial.clips), ["path", *trial.time_columns, "label"]
        self.clip_indices = indices = np.flatnonzero(trial.splits != "test")
        self.descriptors, is_normalised = directories[0].read_outputs("descriptors", "has_normalised_descriptors")
        embeddings = [
            directory.read_outputs("embeddings")[0][indices]
            for directory in directories
            if directory.read_outputs("uses_model_embeddings")[0]
        ]
        groups, train_mask = trial.groups[indices].tolist(), trial.splits[indices] == "train"
        labels, verified_mask = trial.labels[indices], trial.verified_mask[indices]
        self.issues = find_label_issues(
            self.descriptors[indices],
            embeddings,
            labels,
            groups,
            train_mask,
            verified_mask=verified_mask,
            has_normalised_descriptors=bool(is_normalised),
        )
        self.verified_count = int(verified_mask.sum())
        self.error_probabilities = self.issues.posterior.error_probabilities

    def create_table(self) -> pd.DataFrame:
        """Returns the rows of `audit.csv`, by descending error probability."""
        set_paths = self.duplicates.groupby("set").path
        # The first clip of a set is held out if any is. It refers to the second, and all others refer to it.
        duplicate_paths = set_paths.transform("first").where(self.duplicates.duplicated("set"), set_paths.shift(-1))
        table = self._clips.loc[self.clip_indices, self._columns].assign(
            suggested_label=[
                self.trial.classes[index] if index >= 0 else "" for index in self.issues.suggested_classes
            ],
            kind=self.issues.issue_types,
            score=self.error_probabilities.round(9),
            decision="",
            split=self._clips.split,
            duplicate_of=duplicate_paths.reindex(self.clip_indices).fillna(""),
        )
        return table.iloc[np.argsort(-self.error_probabilities, kind="stable")]

    @functools.cached_property
    def noise_rates(self) -> pd.DataFrame:
        """The rows of `noise.csv`, indexed by label."""
        labels, class_count = self.trial.labels[self.clip_indices], len(self.trial.classes)
        issue_counts = {
            issue_type: np.bincount(labels[self.issues.issue_types == issue_type], minlength=class_count)
            for issue_type in ISSUE_TYPES
        }
        clip_counts = np.bincount(labels, minlength=class_count)
        rates = (100 * np.bincount(labels, self.error_probabilities, class_count) / clip_counts).round(1)
        index = pd.Index(self.trial.classes, name="label")
        return pd.DataFrame({"clips": clip_counts, **issue_counts, "noise_rate": rates}, index)

    @functools.cached_property
    def duplicates(self) -> pd.DataFrame:
        """Sets of clips with the same decoded audio, including test clips. Sets across splits come first."""
        clips = self._clips.assign(audio=[clip.duplicate_key for clip in self.trial.clips])
        clips = clips[clips.duplicated("audio", keep=False)]
        clips = clips.assign(
            across_splits=clips.groupby("audio").split.transform("nunique") > 1, rank=clips.split.map(_SPLIT_RANKS)
        ).sort_values(["across_splits", "audio", "rank"], ascending=[False, True, True])
        return clips.assign(set=pd.factorize(clips.audio)[0] + 1)[["set", *self._columns, "split", "across_splits"]]

    def score_against_injected_noise(self) -> dict[str, float]:
        """Returns the AUROC, precision and recall of finding injected label errors. Empty if there are none."""
        clips = self._clips.iloc[self.clip_indices]
        if clips.true_label.isna().any() or not (error_mask := (clips.true_label != clips.label).to_numpy()).any():
            return {}
        from sklearn.metrics import roc_auc_score  # slow to import, and most audits have no ground truth

        flagged_mask = self.issues.issue_types != "ok"
        return {
            "AUROC": float(roc_auc_score(error_mask, self.error_probabilities)),
            "precision": float(np.sum(flagged_mask & error_mask) / max(flagged_mask.sum(), 1)),
            "recall": float(flagged_mask[error_mask].mean()),
        }
