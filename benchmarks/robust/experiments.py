"""The runs that docs/results.md reports, and their input files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.harness import format_override_flags

FOLDS, TUNING_FOLDS, NOISE_CURVE_FOLDS = (1, 2, 3, 4, 5), (1, 2), (3, 4)
NOISE_PERCENTS = (0, 20, 40, 60)
NOISE_CURVE_CONFIGS = ("baseline_cce", "dense_lq_prune", "robust")
ABLATIONS: dict[str, dict[str, Any]] = {
    "no_relabelling": {"relabel.rounds": 0},
    "log_mel_descriptors": {"features.name": "log_mel"},
    "no_gain_or_shift": {"augment.gain_db": 0, "augment.shift_bands": 0},
}


class Experiment(NamedTuple):
    """One training run, which supplies one fold of one row of a table."""

    table: str
    row: str
    fold: int
    config_name: str
    overrides: Mapping[str, Any]

    def get_run_directory(self, output_directory: Path) -> Path:
        """Returns the run's directory within `output_directory`."""
        return output_directory / self.table / self.row / f"fold{self.fold}"

    def format_flags(self, output_directory: Path) -> list[str]:
        """Returns the flags that train the run within `output_directory`."""
        workdir_flag = f"--workdir={self.get_run_directory(output_directory)}"
        return [f"--config=configs/{self.config_name}.py", *format_override_flags(self.overrides), workdir_flag]


def select_rare_class(labels: pd.Series, fold: int) -> str:
    """Returns the class among `labels` to subsample in `fold`. A fixed rule selects a different one in each fold."""
    return sorted(set(labels))[3 * fold % 10]


def write_inputs(data_directory: Path, input_directory: Path) -> None:
    """Writes the manifests and embeddings that the experiments derive from `data_directory` to `input_directory`."""
    input_directory.mkdir(parents=True, exist_ok=True)
    clips, embeddings = pd.read_csv(data_directory / "clips.csv"), np.load(data_directory / "whisper_base.npy")
    np.savez(input_directory / "whisper.npz", paths=clips.path.to_numpy(str), embeddings=embeddings)
    unseen_mask = clips.path.isin(pd.read_csv(data_directory / "unseen.csv").path)
    np.save(input_directory / "unseen.npy", embeddings[unseen_mask])
    clips["path"] = [data_directory.absolute() / path for path in clips.path]
    noise_clips = clips[(clips.in_vocabulary == 0) & ~unseen_mask]
    noise_clips[["path", "group"]].to_csv(input_directory / "out_of_vocabulary.csv", index=False)
    known_clips = clips[clips.in_vocabulary == 1].rename(columns={"true_label": "label"})
    for fold in FOLDS:
        splits = np.where(known_clips.fold == fold, "test", "train")
        rows = known_clips.assign(split=splits)[["path", "label", "split", "group"]]
        rows.to_csv(input_directory / f"true_{fold}.csv", index=False)
        rare_rows = rows[(rows.label == select_rare_class(rows.label, fold)) & (rows.split == "train")]
        dropped_rows = rare_rows.sample(frac=0.9, random_state=0)
        rows.drop(dropped_rows.index).to_csv(input_directory / f"rare_{fold}.csv", index=False)


def generate_experiments(data_directory: Path, input_directory: Path) -> Iterator[Experiment]:
    """Yields the runs of all tables, on the files in `data_directory` and those of `write_inputs`."""
    for fold in FOLDS:
        noisy_data = {"data.source": data_directory / f"fold{fold}.csv"}
        whisper_data = noisy_data | {"data.embeddings": input_directory / "whisper.npz"}
        yield Experiment("main", "robust", fold, "robust", noisy_data)
        yield Experiment("main", "dense_lq_prune", fold, "dense_lq_prune", noisy_data)
        yield Experiment("main", "robust_whisper", fold, "robust", whisper_data)
        if fold in TUNING_FOLDS:
            for row, changes in {"robust": {}, **ABLATIONS}.items():
                overrides = {**noisy_data, "seeds": 0, **changes}
                yield Experiment("ablation", row, fold, "robust", overrides)
        else:
            rare_data = {"data.source": input_directory / f"rare_{fold}.csv", "seeds": 0}
            yield from (Experiment("rare", name, fold, name, rare_data) for name in ("robust", "baseline_cce"))
        if fold in NOISE_CURVE_FOLDS:
            clean_data = {"data.source": input_directory / f"true_{fold}.csv", "seeds": 0}
            yield Experiment("noise_0", "no_relabelling", fold, "robust", clean_data | ABLATIONS["no_relabelling"])
            for percent in NOISE_PERCENTS:
                overrides = clean_data | {
                    "noise.symmetric": round(percent / 300, 4),  # a third of the noise, as in noisy ESC-10
                    "noise.out_of_vocabulary": round(percent / 150, 4),
                    "noise.source": input_directory / "out_of_vocabulary.csv",
                }
                yield from (Experiment(f"noise_{percent}", name, fold, name, overrides) for name in NOISE_CURVE_CONFIGS)
