"""Builds the data sets of a sweep. Every input is validated here, before anything is written to the run directory."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
from ml_collections import ConfigDict

from noisy_sed.clips import ClipRecord, Source
from noisy_sed.config import automatic, sweeps
from noisy_sed.config.builders import DatasetBuilder, create_classifier
from noisy_sed.config.sweeps import Trial
from noisy_sed.config.train import find_ineffective_settings
from noisy_sed.data import diagnostics, inferred_groups, splits
from noisy_sed.data.dataset import Dataset
from noisy_sed.errors import InputError
from noisy_sed.features.base import FeatureExtractor
from noisy_sed.io import files, tables
from noisy_sed.methods.base import UnsupportedSourceError, convert_numeric_settings
from noisy_sed.methods.losses import LOSSES, Loss, LossFunction
from noisy_sed.methods.registry import METHODS, create_enabled_methods, create_methods
from noisy_sed.runs import compatibility, fingerprints
from noisy_sed.runs.directory import (
    TrialDirectory,
    TrialRecord,
    hash_clip_records,
    list_trials,
    write_clip_records,
    write_manifest_rows,
)
from noisy_sed.training.scheduler import CompilationGroup
from noisy_sed.training.state import SeedSpec

logger = logging.getLogger(__name__)


class CustomComponents(NamedTuple):
    """The `model` and `loss` arguments of `train`, which replace those of the config."""

    model: nn.Module | None = None
    loss: LossFunction | None = None

    def check_sweep(self, trials: Sequence[Trial]) -> None:
        """Raises an `InputError` if one of `trials` sets a key that an argument would override."""
        overridden_keys = {"model": ("model.name", "model.precision"), "loss": ("loss.", "discard.q")}
        for name in (name for name, component in self._asdict().items() if component is not None):
            for trial in trials:
                if keys := [key for key in trial.changes if key.startswith(overridden_keys[name])]:
                    raise InputError(
                        f"The trial {trial.name!r} sets {keys[0]}, which the argument {name}= would override. "
                        f"To compare your {name} with others, call register_{name}, and sweep {name}.name."
                    )

    def bind_loss(self, config: ConfigDict) -> LossFunction | None:
        """Returns the user's loss for `config` as a function of logits and targets, or None for a built-in loss."""
        if self.loss is None and config.loss.name in LOSSES.builtin_names:
            return None
        loss = LOSSES[config.loss.name] if self.loss is None else Loss(self.loss)
        return functools.partial(loss.compute_losses, values=convert_numeric_settings(loss.settings, config.loss))

    def compute_fingerprints(self, config: ConfigDict, class_count: int, extractor: FeatureExtractor) -> dict[str, Any]:
        """Returns `TrialRecord.custom` for `config`, on `class_count` classes and the features of `extractor`."""
        loss = self.bind_loss(config)
        return {
            **fingerprints.fingerprint_model(config, class_count, extractor, self.model),
            "loss": loss and fingerprints.fingerprint_loss(loss, config.train.batch_size, class_count),
            "methods": [name for name in create_enabled_methods(config) if name not in METHODS.builtin_names],
        }


@dataclasses.dataclass(frozen=True)
class TrialGroup:
    """The trials of a sweep that have one data set."""

    run_directory: Path
    dataset: Dataset
    all_trials: list[Trial]
    trials: list[Trial]  # those that this command runs
    skip_reasons: dict[str, str]
    components: CustomComponents
    fingerprints: dict[str, dict[str, Any]]  # by trial name

    @functools.cached_property
    def digest(self) -> str:
        return hash_clip_records(self.dataset.records)

    def get_directory(self, trial: Trial) -> TrialDirectory:
        """Returns the directory of `trial`."""
        return TrialDirectory(self.run_directory, trial.name)

    def check_unchanged(self) -> None:
        """Raises an `InputError` if a trial has progress with other settings or data."""
        for trial in self.trials:
            directory, loss = self.get_directory(trial), self.components.bind_loss(trial.config)
            compatibility.check_config_unchanged(directory, trial, self.fingerprints[trial.name], loss)
            compatibility.check_dataset_unchanged(directory, self.dataset.records, self.digest)

    def write_records(self) -> None:
        """Writes the clips and their manifest rows, and each trial's `trial.json` and `skipped.csv`."""
        dataset = self.dataset
        if self.trials:
            write_clip_records(self.run_directory, self.digest, dataset.records)
            write_manifest_rows(self.run_directory, self.digest, [clip.manifest_row for clip in dataset.source.clips])
        for trial in self.trials:
            directory, config = self.get_directory(trial), trial.config
            seeds = sorted({*config.seeds, *(seed.seed for seed in directory.list_finished_seeds())})
            paths = (files.expand_local_path(config[key]) for key in ("data.source", "data.embeddings", "noise.source"))
            record = TrialRecord(
                config=config.to_dict() | {"seeds": seeds},
                defaults=compatibility.get_original_defaults(directory),
                fitted=dict(trial.fitted),
                changes=trial.changes,
                paper=trial.paper if dataset.source.has_reference_results else None,
                custom=self.fingerprints[trial.name],
                data=dataset.name,
                input_files=[str(path.absolute()) for path in paths if path.is_file()],
                classes=dataset.task.classes,
                dimensions=None if dataset.extractor.reads_audio else dataset.extractor.spec.size,
                usual_rate_hz=diagnostics.compute_typical_rate(dataset),
                clips=self.digest,
            )
            directory.write_record(record)
            if rows := [
                (clip.path, clip.start_s, clip.end_s, clip.label, cause) for clip, cause in dataset.source.skipped
            ]:
                tables.write_rows(directory.path / "skipped.csv", ("path", "start_s", "end_s", "label", "cause"), rows)

    def generate_compilation_groups(self, pending_seeds: Mapping[str, list[int]]) -> Iterator[CompilationGroup]:
        """Yields the groups that have one of `pending_seeds`, which are by trial name."""
        dataset, (model, loss) = self.dataset, self.components
        for trials in sweeps.group_by_compilation(self.all_trials):
            configs = [trial.config for trial in trials]
            specs = [SeedSpec(t.name, seed, t.config) for t in trials for seed in pending_seeds.get(t.name, ())]
            if specs:
                classifier = create_classifier(configs[0], dataset.class_count, dataset.extractor, model)
                yield CompilationGroup(configs, dataset, classifier, specs, loss)


def prepare_trials(
    run_directory: Path, trials: Sequence[Trial], selected_names: Collection[str], components: CustomComponents
) -> list[TrialGroup]:
    """Builds each data set that the `selected_names` among `trials` need, as `run_directory` has stored it."""
    components.check_sweep(trials)
    trials = [compatibility.restore_changed_defaults(TrialDirectory(run_directory, t.name), t) for t in trials]
    trials = compatibility.restore_fitted_settings(run_directory, trials)
    return [
        _prepare_group(run_directory, group, selected_names, components, sweeps.find_first_config(trials, group[0]))
        for group in sweeps.group_by_dataset(trials)
        if any(trial.name in selected_names for trial in group)
    ]


def _prepare_group(
    run_directory: Path,
    all_trials: list[Trial],
    selected_names: Collection[str],
    components: CustomComponents,
    grouping_config: ConfigDict,
) -> TrialGroup:
    builder = DatasetBuilder(all_trials[0].config, grouping_config)
    source = builder.assign_clips(_generate_stored_clips(run_directory, all_trials))
    automatic_keys = {key for trial in all_trials for key in automatic.list_automatic_keys(trial.config)}
    settings = builder.fit_settings(source, automatic_keys)
    classes, all_trials = (
        splits.list_classes(source),
        [automatic.resolve_trial(trial, settings) for trial in all_trials],
    )
    skip_reasons, trials, trial_fingerprints = {}, [], {}
    for trial in all_trials:  # before feature extraction, which may take long
        is_selected = trial.name in selected_names
        if reason := _find_skip_reason(trial, source, classes, is_selected):
            skip_reasons[trial.name] = reason
        elif is_selected:
            trials.append(trial)
            custom = components.compute_fingerprints(trial.config, len(classes), builder.store.extractor)
            directory, trial_fingerprints[trial.name] = TrialDirectory(run_directory, trial.name), custom
            compatibility.check_config_unchanged(directory, trial, custom, components.bind_loss(trial.config))
    dataset = builder.build_dataset(source)
    if trials and not any(compatibility.has_progress(TrialDirectory(run_directory, trial.name)) for trial in trials):
        diagnostics.check_ultrasound_is_kept(dataset)
        if "frontend.sample_rate_hz" not in automatic_keys:  # a fitted rate hides the difference
            for message in diagnostics.find_upsampling_confounds(dataset):
                logger.warning(message)
    logger.info(f"Data: {dataset}")
    for description in filter(None, _describe_fitted_values(run_directory, dataset, trials)):
        logger.info(description)
    for message in (
        *diagnostics.find_dataset_warnings(dataset),
        *dict.fromkeys(
            message for trial in trials for message in find_ineffective_settings(trial.config, trial.fitted)
        ),
        *(f"{name} is skipped: {reason}" for name, reason in skip_reasons.items() if name in selected_names),
    ):
        logger.warning(message)
    return TrialGroup(run_directory, dataset, all_trials, trials, skip_reasons, components, trial_fingerprints)


def _describe_fitted_values(run_directory: Path, dataset: Dataset, trials: Sequence[Trial]) -> Iterator[str | None]:
    yield inferred_groups.describe_inferred_groups(dataset.source.clips)
    yield from dict.fromkeys(automatic.describe_settings(t.config, dataset.source, t.fitted) for t in trials)
    seeds = (TrialDirectory(run_directory, t.name).get_seed_directory(seed) for t in trials for seed in t.config.seeds)
    if not all(seed.is_finished() for seed in seeds) and dataset.descriptor_model:  # otherwise it need not be fitted
        yield f"Descriptor weights: {dataset.descriptor_model}"


def _generate_stored_clips(run_directory: Path, trials: Sequence[Trial]) -> Iterator[list[ClipRecord]]:
    """Yields each clip list of the run that was drawn with the settings of `trials`, beginning with their own.

    New trials use a stored list too, so that their results are comparable with the earlier ones.
    """
    seen_digests = set()
    for directory in list_trials(run_directory, [trial.name for trial in trials]):
        digest = directory.read_record().clips if compatibility.has_same_draw_settings(directory, trials[0]) else None
        if digest and digest not in seen_digests:
            seen_digests.add(digest)
            yield directory.read_clips()


def _find_skip_reason(trial: Trial, source: Source, classes: Sequence[str], is_selected: bool) -> str | None:
    """Returns why a sweep skips `trial` on this data. Any other mismatch is an error if the trial is selected."""
    try:
        for method in create_methods(trial.config).values():
            method.check_source(source, classes)
    except InputError as error:
        if isinstance(error, UnsupportedSourceError) and error.key in trial.changes:
            return error.reason
        if is_selected:
            raise
    return None
