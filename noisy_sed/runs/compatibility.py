"""Decides whether a stored trial can be resumed, and with which settings."""

import collections
import copy
import dataclasses
import json
import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from noisy_sed import migration
from noisy_sed.clips import ClipRecord
from noisy_sed.config.automatic import resolve_trial
from noisy_sed.config.sweeps import Trial, group_by_dataset
from noisy_sed.config.train import create_schema, list_builtin_defaults
from noisy_sed.errors import InputError, format_item_list
from noisy_sed.runs import checkpoints, fingerprints, metadata
from noisy_sed.runs.directory import TrialDirectory, TrialRecord
from noisy_sed.settings import flatten_config

logger = logging.getLogger(__name__)

# These change where the data is, or how and when work is done. The clips themselves are compared separately.
_MUTABLE_CONFIG_KEYS = (
    "seeds",
    "data.source",
    "data.columns.",
    "data.audio_directory",
    "data.embeddings",
    "data.skip_unreadable",
    "noise.source",
    "data.cache_dir",
    "data.device_gb",
    "train.seeds_per_device",
    "checkpoint.",
)
# Packaged configs that a release may retune. The others are fixed by their paper.
_RECIPES = ("robust",)


def has_progress(directory: TrialDirectory) -> bool:
    """Returns whether a seed of the trial in `directory` has a checkpoint or metrics."""
    return any(checkpoints.list_positions(seed) or seed.metrics_path.exists() for seed in directory.list_seeds())


def has_same_draw_settings(directory: TrialDirectory, trial: Trial) -> bool:
    """Returns whether `directory` has progress on clips that were drawn with the split and noise keys of `trial`."""
    if not has_progress(directory):
        return False
    stored = _list_stored_values(directory.read_record())
    keys = (key for key in create_schema().settings if key.startswith(("data.", "noise.")))
    keys = (key for key in keys if not key.startswith(_MUTABLE_CONFIG_KEYS))
    return all(stored[key] == _convert_to_json(trial.config[key]) for key in keys)


def list_defaults() -> dict[str, dict[str, Any]]:
    """Returns the built-in defaults by dotted key, as "train_defaults", and each recipe's changes by its name."""
    defaults = list_builtin_defaults()
    presets = {"train_defaults": defaults}
    for name in _RECIPES:
        config = pkgutil.resolve_name(f"noisy_sed.configs.{name}:get_config")()
        presets[name] = {key: config[key] for key, default in defaults.items() if config[key] != default}
    return _convert_to_json(presets)


def get_original_defaults(directory: TrialDirectory) -> dict[str, dict[str, Any]]:
    """Returns `list_defaults` as it was when the trial in `directory` started, with the keys that were added since."""
    presets = list_defaults()
    if not has_progress(directory):
        return presets
    stored = directory.read_record().defaults
    return presets | stored | {"train_defaults": presets["train_defaults"] | stored["train_defaults"]}


def restore_changed_defaults(directory: TrialDirectory, trial: Trial) -> Trial:
    """Returns `trial` with its stored value for each key whose default has changed since `directory` was written.

    A key is restored if it had the default then, has the default now, and is not set by the sweep or a flag.
    """
    if not has_progress(directory):
        return trial
    schema, presets, old_presets = create_schema(), list_defaults(), get_original_defaults(directory)
    stored, config = _list_stored_values(directory.read_record()), copy.deepcopy(trial.config)
    lines = []
    for name in presets:
        new_defaults = presets["train_defaults"] | presets[name]
        old_defaults = old_presets["train_defaults"] | old_presets[name]
        for key, new_default in new_defaults.items():
            is_explicit = key in trial.changes or key in trial.fixed_keys or key.startswith(_MUTABLE_CONFIG_KEYS)
            if not is_explicit and stored[key] == old_defaults[key] != new_default == _convert_to_json(config[key]):
                lines.append(f"config.{key}={stored[key]!r}; the default is now {new_default!r}")
                schema.set_value(config, key, tuple(value) if isinstance(value := stored[key], list) else value)
    if lines:
        logger.warning(f"{trial.name} keeps its stored settings:{format_item_list(lines, len(lines))}")
    return dataclasses.replace(trial, config=config)


def restore_fitted_settings(run_directory: Path, trials: Sequence[Trial]) -> list[Trial]:
    """Returns `trials` with the values that `run_directory` has fitted, since another version might fit other ones.

    A new trial takes those of a stored trial with the same data set, so that their results are comparable.
    """
    restored = {}
    for group in group_by_dataset(trials):
        directories = [TrialDirectory(run_directory, trial.name) for trial in group]
        stored = {
            directory.name: directory.read_record().fitted for directory in directories if has_progress(directory)
        }
        for trial in group:
            restored[trial.name] = resolve_trial(trial, stored.get(trial.name, next(iter(stored.values()), {})))
    return [restored[trial.name] for trial in trials]


def check_config_unchanged(
    directory: TrialDirectory, trial: Trial, custom: dict[str, Any], custom_loss: Callable[..., Any] | None
) -> None:
    """Raises an `InputError` if `directory` has progress that was made with other settings or components.

    Args:
      directory: The stored trial, which need not exist.
      trial: The current settings.
      custom: The current fingerprints, as in `TrialRecord.custom`.
      custom_loss: The function that `custom["loss"]` identifies.
    """
    if not has_progress(directory):
        return
    record = directory.read_record()
    stored = {f"config.{key}": value for key, value in _list_stored_values(record).items()} | record.custom
    values = flatten_config(trial.config.to_dict())
    current = {f"config.{key}": value for key, value in values if not key.startswith(_MUTABLE_CONFIG_KEYS)} | custom
    stored_loss, current_loss = stored["loss"], current.pop("loss")
    if stored_loss is None or custom_loss is None:
        is_same_loss = stored_loss is current_loss
    elif isinstance(stored_loss, str):
        batch_size, class_count = trial.config.train.batch_size, len(record.classes)
        is_same_loss = stored_loss == migration.describe_version_1_loss(custom_loss, batch_size, class_count)
    else:
        is_same_loss = fingerprints.is_same_loss(stored_loss, current_loss)
    loss_changes = [] if is_same_loss else ["loss was a function with other values or constants"]
    metadata.check_values_unchanged(directory.path, stored, current, loss_changes)


def check_dataset_unchanged(directory: TrialDirectory, clips: Sequence[ClipRecord], digest: str) -> None:
    """Raises an `InputError` if `directory` has progress that was not made on `clips`, which have `digest`."""
    if has_progress(directory) and directory.read_record().clips != digest:
        stored_clips = directory.read_clips()
        differences = [
            *_describe_unmatched_clips(stored_clips, clips, "only before"),
            *_describe_unmatched_clips(clips, stored_clips, "only now"),
        ]
        details = format_item_list(differences or ["the same clips, in another order"])
        if any(clip.verified for clip in clips) and not any(clip.verified for clip in stored_clips):
            details += "\nIt had no verified clips. To resume it, rename the manifest's column `verified`."
        raise InputError(f"{directory.path} was run with other data. Use a new workdir.{details}")


def _list_stored_values(record: TrialRecord) -> dict[str, Any]:
    """A key that was added after the trial was written must have had the effect of its default."""
    return _convert_to_json(create_schema().defaults) | dict(flatten_config(record.config))


def _convert_to_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _describe_unmatched_clips(clips: Sequence[ClipRecord], others: Sequence[ClipRecord], prefix: str) -> Iterator[str]:
    remaining_counts = collections.Counter(clip.identity for clip in others)
    for clip in clips:
        remaining_counts[clip.identity] -= 1
        if remaining_counts[clip.identity] < 0:
            suffix = ", verified" if clip.verified else ""
            yield f"{prefix}: {clip.path} (audio {clip.audio[:8]}) as {clip.label!r} in {clip.split}{suffix}"
