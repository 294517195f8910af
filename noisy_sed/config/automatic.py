"""Resolves the keys whose value is "auto", from the source and its training clips."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.clips import Source
from noisy_sed.config.sweeps import Trial
from noisy_sed.config.train import create_schema, validate_config
from noisy_sed.data import audio_sample, frontend_search
from noisy_sed.features.base import FEATURE_EXTRACTORS
from noisy_sed.features.spectrogram import LogMelExtractor
from noisy_sed.settings import AUTO

# The values of Fonseca et al. (2019), for their data set, and the ones for all other data.
_SOURCE_DEPENDENT_VALUES = {"frontend.power_floor": (2.22e-16, 1e-6), "model.init_scale": (1.0, 0.2)}
_RATE_SAMPLE_CLIPS = 40
DATASET_PREFIXES = ("frontend.", "features.", "patches.")


def list_automatic_keys(config: ConfigDict, prefixes: str | tuple[str, ...] = "") -> list[str]:
    """Returns the dotted keys of `config` that remain to be resolved, and that start with one of `prefixes`."""
    settings = create_schema().settings
    return [key for key in settings if settings[key].allows_auto and key.startswith(prefixes) and config[key] == AUTO]


def apply_settings(config: ConfigDict, settings: Mapping[str, Any]) -> ConfigDict:
    """Returns a validated copy of `config` in which each "auto" key that is in `settings` has that value."""
    resolved = copy.deepcopy(config)
    resolved.update_from_flattened_dict({key: settings[key] for key in list_automatic_keys(config) if key in settings})
    validate_config(resolved)
    return resolved


def resolve_trial(trial: Trial, settings: Mapping[str, Any]) -> Trial:
    """Returns `trial` after `apply_settings`, with the values that were applied in `fitted`."""
    fitted = {key: settings[key] for key in list_automatic_keys(trial.config) if key in settings}
    return dataclasses.replace(trial, config=apply_settings(trial.config, fitted), fitted={**trial.fitted, **fitted})


def needs_search(config: ConfigDict, source: Source, keys: Collection[str]) -> bool:
    """Returns whether any of the automatic `keys` is fitted to the audio of `source`."""
    extractor_class = FEATURE_EXTRACTORS[config.features.name]
    has_spectrograms = issubclass(extractor_class, LogMelExtractor) and source.clips[0].vector is None
    return has_spectrograms and bool(set(keys) - _SOURCE_DEPENDENT_VALUES.keys())


def derive_provisional_settings(config: ConfigDict, source: Source) -> dict[str, Any]:
    """Returns values that need no labels. They are final for embeddings and for a user's extractor."""
    defaults, settings = create_schema().defaults, _get_fixed_settings(config)
    if "frontend.sample_rate_hz" not in settings and needs_search(config, source, ["frontend.sample_rate_hz"]):
        excerpts = _read_train_excerpts(source, _RATE_SAMPLE_CLIPS)
        rate_hz = float(np.median([excerpt.rate_hz for excerpt in excerpts] or [0]))
        settings["frontend.sample_rate_hz"] = frontend_search.limit_sample_rate(rate_hz, settings)
    settings.setdefault("frontend.sample_rate_hz", defaults["frontend.sample_rate_hz"])
    settings = frontend_search.derive_network_input(settings)
    shift_bands = round(frontend_search.SHIFT_FRACTIONS[0] * settings["frontend.bands"])
    augmentation = {"augment.gain_db": frontend_search.GAIN_DB, "augment.shift_bands": shift_bands}
    return defaults | augmentation | _select_source_values(source) | settings


def fit_settings(config: ConfigDict, source: Source) -> dict[str, Any]:
    """Returns a value for every key that allows "auto", fitted to the training split of `source`."""
    excerpts = _read_train_excerpts(source, frontend_search.MAX_CLIPS)
    if len(excerpts) < 2:  # feature extraction reports why
        return derive_provisional_settings(config, source)
    search = frontend_search.FrontendSearch(excerpts, _get_fixed_settings(config))
    return _select_source_values(source) | search.choose_settings()


def describe_settings(config: ConfigDict, source: Source, keys: Collection[str]) -> str | None:
    """Returns the line that reports those of the resolved `keys` of `config` that were fitted to `source`, if any."""
    values = [f"{key}={config[key]}" for key in keys if needs_search(config, source, [key])]
    return f"Fitted to the training clips: {' '.join(values)}" if values else None


def _read_train_excerpts(source: Source, max_count: int) -> list[audio_sample.Excerpt]:
    return audio_sample.read_excerpts([clip for clip in source.clips if clip.split == "train"], max_count)


def _select_source_values(source: Source) -> dict[str, Any]:
    return {key: values[not source.is_paper_dataset] for key, values in _SOURCE_DEPENDENT_VALUES.items()}


def _get_fixed_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the keys that all trials of one data set have in common, and that the user has set."""
    keys = (key for key in create_schema().settings if key.startswith(DATASET_PREFIXES))
    return {key: config[key] for key in keys if config[key] != AUTO}
