"""`noisy_sed.load`, and a training run opened from its directory."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from noisy_sed.clips import ClipRecord
from noisy_sed.concurrency import raise_read_errors
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.inference.predictor import AudioPath, Predictor, Timeline
from noisy_sed.inference.trained_model import TrainedModel
from noisy_sed.io import files, tables
from noisy_sed.methods.registry import METHODS
from noisy_sed.runs import metadata, results_table
from noisy_sed.runs.directory import TrialDirectory, list_trials, read_metrics
from noisy_sed.runs.results import Results, compute_results
from noisy_sed.runs.stored_trial import Seeds, StoredTrial, Which

if TYPE_CHECKING:
    import flax.linen as nn
    from ml_collections import ConfigDict
    from pandas import DataFrame

    from noisy_sed.analysis.plots import Plots


def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> Any:
    """Opens a run directory.

    Args:
      path: The directory, local or `gs://`.
      model: The `model` argument of `train`, if there was one. Only predicting and embedding need it.

    Returns:
      A `Run`, or an `OpenSetRun` if the `openset` command wrote the directory.
    """
    if metadata.read_metadata(run_directory := files.resolve_path(path))["job"] == "train":
        return Run(run_directory, model)
    from noisy_sed.analysis.openset_run import OpenSetRun

    return OpenSetRun(run_directory)


def _create_data_frame(*arguments: Any, **options: Any) -> DataFrame:
    import pandas  # the predict command does not need it

    return pandas.DataFrame(*arguments, **options)


class Run:
    """A training run. It needs neither the data nor the config file, and rereads the files of a run in progress.

    `history`, `results` and `trials` cover the whole sweep. Everything else is of one trial: by default the best on
    validation. In its methods, `seed=None` is the first seed, `seeds=None` is all finished seeds, and `which` selects
    the weights of the "last" epoch or of the "best" on validation.
    """

    def __init__(self, path: str | os.PathLike[str], model: nn.Module | None = None, trial: str | None = None) -> None:
        self.path, self._module, self._requested_trial = files.resolve_path(path), model, trial
        metadata.read_metadata(self.path, "train")
        if trial is not None and trial not in self.trials:
            raise InputError(f"{self.path} has no trial {trial!r}. Its trials are:{format_item_list(self.trials)}")

    @property
    def record(self) -> dict[str, Any]:
        """The content of `config.json`."""
        return metadata.read_metadata(self.path, "train")

    @property
    def trials(self) -> list[str]:
        """The names of the trials that have started."""
        return [trial.name for trial in self._list_trials()]

    def trial(self, name: str) -> Run:
        """Returns the same run with the trial `name` selected."""
        return Run(self.path, self._module, name)

    @property
    def history(self) -> DataFrame:
        """One row per trial, seed and epoch."""
        rows = read_metrics(self._list_trials())
        columns = None if rows else ["trial", "seed", "epoch", "train_loss", "validation_accuracy"]
        return _create_data_frame(rows, columns=columns)

    @property
    def results_json(self) -> Results:
        """The content of `results.json`, for the seeds that have finished by now."""
        return compute_results(self.path, self.record)

    @property
    def results(self) -> DataFrame:
        """One row per trial, as in `results.csv`."""
        rows = results_table.list_result_rows(self.results_json)
        return _create_data_frame(rows, columns=None if rows else ["trial", "accuracy"]).set_index("trial")

    @functools.cached_property
    def stored_trial(self) -> StoredTrial:
        """The selected trial's files."""
        if not (names := self.trials):
            raise InputError(f"{self.path} has no trial yet.")
        name = self._requested_trial or names[0]
        if not self._requested_trial and len(names) > 1:
            results = self.results_json
            name = results["best"] or next((trial["name"] for trial in results["trials"]), name)
        return StoredTrial(TrialDirectory(self.path, name))

    @property
    def trial_name(self) -> str:
        return self.stored_trial.directory.name

    @property
    def config(self) -> ConfigDict:
        return self.stored_trial.config

    @property
    def classes(self) -> list[str]:
        return self.stored_trial.classes

    @property
    def seeds(self) -> list[int]:
        return [directory.seed for directory in self.stored_trial.select_seeds()]

    @property
    def clips(self) -> DataFrame:
        """Every clip, with the path of its `file`. All other tables of clips use this index."""
        trial = self.stored_trial
        true_label = ["true_label"] * (trial.clips[0].true_label is not None)
        verified = ["verified"] if trial.verified_mask.any() else []
        columns = ["path", *trial.time_columns, "label", *true_label, *verified, "split", "group", "file"]
        return _create_data_frame(trial.clips, columns=ClipRecord._fields)[columns]

    def parameters(self, seed: int | None = None, which: Which = "last") -> dict[str, Any]:
        """Returns the Flax variables of `seed`, such as `params` and `batch_stats`, of the epoch `which`."""
        return self.stored_trial.read_checkpoint(seed).get_inference_state(which).variables

    def probabilities(self, seeds: Seeds = None) -> DataFrame:
        """Returns the mean of `seeds` for the run's clips, as `predict` gives it, shape `[clip_count, class_count]`."""
        values = [seed.read_outputs("with_tails")[0] for seed in self.stored_trial.select_finished_seeds(seeds)]
        return _create_data_frame(np.mean(values, 0, float), columns=self.classes)

    def predictions(self, seeds: Seeds = None) -> DataFrame:
        """Returns `clips`, with the class that `seeds` have `predicted` and its `probability`."""
        probabilities = self.probabilities(seeds).to_numpy()
        predicted = [self.classes[index] for index in self.stored_trial.task.decode_predictions(probabilities)]
        return self.clips.assign(predicted=predicted, probability=probabilities.max(1))

    def embeddings(self, seed: int | None = None) -> np.ndarray:
        """Returns the embeddings of the run's clips by `seed`, shape `[clip_count, size]`."""
        return self.stored_trial.select_finished_seeds(seed)[0].read_outputs("embeddings")[0]

    def clip_losses(self, seed: int | None = None) -> DataFrame:
        """Returns each label's cross-entropy under `seed`, shape `[clip_count, epoch_count]`; NaN if not seen."""
        losses = self.stored_trial.read_checkpoint(seed).clip_statistics["losses"]
        return _create_data_frame(np.float32(losses.T), columns=range(1, len(losses) + 1)).rename_axis(columns="epoch")

    def clip_table(self, method: str, name: str, seed: int | None = None) -> DataFrame:
        """Returns the table `name` that the registered `method` reports for `seed`, joined with `clips`."""
        trial = self.stored_trial
        method_class, state = METHODS[method], trial.read_checkpoint(seed).method_states.get(method)
        if state is None and method not in METHODS.builtin_names:
            raise InputError(f"The trial {self.trial_name!r} does not enable the method {method!r}.")
        if state is None:  # gives an empty table
            state = method_class(method, trial.config).init_state(len(trial.clips))
        if name not in (clip_tables := method_class.get_clip_tables(state)):
            raise InputError(f"The method {method!r} has no table {name!r}. Its tables are {list(clip_tables)}.")
        return self.clips.iloc[clip_tables[name].clip_indices].assign(**clip_tables[name].columns)

    def pruned(self, seed: int | None = None) -> DataFrame:
        """Returns the clips that `seed` pruned, with `after_epoch` and their `loss` then."""
        return self.clip_table("prune", "pruned", seed)

    def discarded(self, seed: int | None = None) -> DataFrame:
        """Returns the clips of which `seed` discarded patches, by descending fraction, which is the column `share`."""
        table = self.clip_table("discard", "discarded", seed)
        return table.assign(share=table.discarded_patches / table.seen_patches)

    def audit(self, seeds: Seeds = None) -> DataFrame:
        """Returns the rows of `audit.csv` from the embeddings of `seeds`, by descending error probability."""
        from noisy_sed.analysis.audit import Audit

        return Audit(self.stored_trial, seeds).create_table()

    def noise_rates(self, seeds: Seeds = None) -> DataFrame:
        """Returns the rows of `noise.csv` from `seeds`: each class's issue counts, and its `noise_rate` in percent."""
        from noisy_sed.analysis.audit import Audit

        return Audit(self.stored_trial, seeds).noise_rates

    def create_predictor(self, seeds: Seeds = None, which: Which = "last") -> Predictor:
        """Returns a predictor with the `which` weights of `seeds`. All predictors of a run use one compilation."""
        return Predictor(self.stored_trial, self._model_without_seeds, seeds, which)

    def predict(self, *audio: AudioPath, seeds: Seeds = None, which: Which = "last", **options: Any) -> DataFrame:
        """Returns the table of the `predict` command.

        Args:
          *audio: Files, directories or manifests.
          seeds: The seeds to average.
          which: The weights to use.
          **options: `top_k`, `window_s`, `hop_s`, `false_rejection` and `detector`, as the command's flags, and
            a manifest's `columns` by role and its `audio_directory`.
        """
        from noisy_sed.inference.prediction_table import PredictionOptions, PredictionTable

        table = PredictionTable(self.create_predictor(seeds, which), audio, PredictionOptions(**options))
        rows = list(table.generate_rows())
        raise_read_errors(table.errors)
        return _create_data_frame(rows, columns=table.header)

    def embed(self, *audio: AudioPath, seed: int | None = None, which: Which = "last") -> np.ndarray:
        """Returns the embeddings of `audio` by `seed`, shape `[clip_count, size]`, in the order of `predict`."""
        return self.create_predictor(self.stored_trial.select_seeds(seed)[0].seed, which).compute_embeddings(audio)

    def timeline(self, audio: AudioPath, seeds: Seeds = None) -> Timeline:
        """Returns the spectrogram of the file `audio`, and the probabilities of its patches by `seeds`."""
        return self.create_predictor(seeds).compute_timeline(audio)

    @property
    def plot(self) -> Plots:
        from noisy_sed.analysis.plots import Plots

        return Plots(self)

    def build_summary_context(self) -> dict[str, Any]:
        """Returns the values of the summary that a terminal, a notebook and the report show."""
        results, record, trials = self.results_json, self.record, self._list_trials()
        finished_count = sum(len(trial["seeds"]) for trial in results["trials"])
        seed_count = sum(len(trial.read_record().config["seeds"]) for trial in trials)
        lines = [
            f"{record['data']}: {len(record['classes'])} classes. Trained on {record['device']['kind']}.",
            f"{finished_count} of {seed_count} seeds finished, and {len(read_metrics(trials)):,} epochs are done.",
        ]
        if len(trials) > 1:
            lines.append(f"Of {len(trials)} trials, {self.trial_name} is selected.")
        rows = results_table.format_result_cells(results) if finished_count else []
        notes = results_table.list_result_notes(results) if finished_count else []
        return {"title": self.path.name, "lines": lines, "rows": rows, "notes": notes}

    def _list_trials(self) -> list[TrialDirectory]:
        return list_trials(self.path, self.record["trials"])

    @functools.cached_property
    def _model_without_seeds(self) -> TrainedModel:
        return TrainedModel.from_trial(self.stored_trial, self._module)

    def __repr__(self) -> str:
        context = self.build_summary_context()
        table = ["", tables.format_table(context["rows"]), "", *context["notes"]] if context["rows"] else []
        return "\n".join([f"Run {self.path}", *context["lines"], *table])

    def _repr_html_(self) -> str:
        from noisy_sed.analysis import templates

        return templates.render_template("summary.html", **self.build_summary_context())
