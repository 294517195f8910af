"""Creates the objects that a training config describes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from noisy_sed import process
from noisy_sed.clips import ClipRecord, Source
from noisy_sed.config import automatic
from noisy_sed.data import assignment, dataset, inferred_groups, splits
from noisy_sed.data.embedding_pairing import attach_embeddings
from noisy_sed.data.noise import Noise
from noisy_sed.data.sources import SourceOptions, read_source, read_unlabelled_clips
from noisy_sed.data.sources.manifest import ManifestOptions
from noisy_sed.data.sources.manifest.columns import is_recognised
from noisy_sed.errors import InputError
from noisy_sed.features.base import FEATURE_EXTRACTORS, FeatureExtractor, FeatureSpec
from noisy_sed.features.precomputed import PrecomputedEmbeddings
from noisy_sed.features.store import FeatureStore
from noisy_sed.io import files
from noisy_sed.models.registry import MODELS
from noisy_sed.ops.backend import Numerics

if TYPE_CHECKING:
    import flax.linen as nn

    from noisy_sed.models.classifier import Classifier

_GROUPING_BANDS = 128  # narrow bands reveal the recording channel


def create_extractor(config: ConfigDict, embedding_size: int | None = None) -> FeatureExtractor:
    """Returns the extractor of `config`, or one of precomputed vectors if `embedding_size` is given."""
    if embedding_size:
        return PrecomputedEmbeddings(config, embedding_size)
    extractor = FEATURE_EXTRACTORS[config.features.name](config)
    for attribute, expected_type in {"spec": FeatureSpec, "cache_key": str}.items():
        if not isinstance(value := getattr(extractor, attribute, None), expected_type):
            name = type(extractor).__name__
            raise InputError(f"Expected {name}.{attribute} to be a {expected_type.__name__}, got {value!r}.")
    return extractor


def create_classifier(
    config: ConfigDict, class_count: int, extractor: FeatureExtractor, module: nn.Module | None = None
) -> Classifier:
    """Returns the classifier of `config` on the features of `extractor`. `module` replaces `config.model.name`."""
    from noisy_sed.models.classifier import Classifier, has_numerics  # `prepare` does not need Flax

    if module is None:
        name = config.model.name
        module = MODELS[name if extractor.spec.is_sequence or name not in MODELS.builtin_names else "head"](class_count)
        if name == "baseline" and extractor.spec.is_sequence:
            module = module.clone(init_scale=config.model.init_scale)
        if has_numerics(module):
            module = module.clone(numerics=Numerics.best(config.model.precision))
    return Classifier(module, class_count, extractor.spec, extractor.patch_frames)


class DatasetBuilder:
    """Reads the source of `config` on construction. The remaining steps are separate, since extraction is slow.

    Until `fit_settings`, the store has provisional features, from which groups are inferred. They are those of
    `grouping_config`, if given, so that trials with different front ends get the same groups and splits.
    """

    def __init__(self, config: ConfigDict, grouping_config: ConfigDict | None = None) -> None:
        self._config, cache_directory = config, _get_cache_directory(config)
        data = config.data
        options = ManifestOptions(data.columns.to_dict(), data.audio_directory, needs_audio=not data.embeddings)
        self.source = read_source(data.source, SourceOptions(cache_directory, data.subset, options))
        if config.data.embeddings:
            self.source = attach_embeddings(self.source, config.data.embeddings, cache_directory)
        splits.list_classes(self.source)
        self.noise = _create_noise(config)
        self.store = self._create_provisional_store(config if grouping_config is None else grouping_config)

    def fit_settings(self, source: Source, keys: Collection[str]) -> dict[str, Any]:
        """Returns values for at least the automatic `keys`, from `source` of `assign_clips`, and updates the store."""
        if automatic.needs_search(self._config, source, keys):
            settings = automatic.fit_settings(self._config, source)
        else:
            settings = automatic.derive_provisional_settings(self._config, source)
        self.store = self._create_store(automatic.apply_settings(self._config, settings))
        return settings

    def assign_clips(self, stored_clip_lists: Iterable[Sequence[ClipRecord]] = ()) -> Source:
        """Returns the source with its groups, splits and noise: those of a matching `stored_clip_lists` entry."""
        source, noise = self.source, self.noise
        if self._config.data.skip_unreadable:  # unreadable clips must not take part in the draw
            errors = self.store.fetch_features(source.clips).errors
            source = dataset.remove_unreadable_clips(source, errors, skip_unreadable=True)
            if noise.out_of_vocabulary and (clips := noise.external_clips):
                errors = self.store.fetch_features(clips).errors
                noise = replace(noise, external_clips=[clip for index, clip in enumerate(clips) if index not in errors])
                source = replace(
                    source, skipped=(*source.skipped, *((clips[index], errors[index]) for index in errors))
                )
        # A run of format version 1 ignored a column such as `speaker`, and still resumes without it.
        row, requested_columns = source.clips[0].manifest_row, self._config.data.columns
        has_optional_groups = row is not None and is_recognised(
            row.header, row.column_indices, "group", requested_columns
        )
        for records in stored_clip_lists:
            if restored := assignment.restore_assignment(source, noise, records, self.store, has_optional_groups):
                return restored
        if self._config.data.infer_groups and inferred_groups.find_ungrouped_clips(source):
            errors = self.store.fetch_features(source.clips).errors
            source = dataset.remove_unreadable_clips(source, errors, self._config.data.skip_unreadable)
            source = inferred_groups.attach_inferred_groups(source, self.store)
        return assignment.draw_assignment(source, noise, self._config.data.validation_share)

    def build_dataset(self, source: Source | None = None) -> dataset.Dataset:
        """Extracts the features of `source` from `assign_clips`; by default of the source as it was read."""
        hop_frames, skip_unreadable = self.store.extractor.config.patches.hop_frames, self._config.data.skip_unreadable
        return dataset.create_dataset(source or self.source, self.store, hop_frames, skip_unreadable)

    def _create_provisional_store(self, config: ConfigDict) -> FeatureStore:
        is_final = not automatic.list_automatic_keys(config, automatic.DATASET_PREFIXES)
        settings = automatic.derive_provisional_settings(config, self.source)
        if automatic.needs_search(config, self.source, ["frontend.bands"]):
            settings["frontend.bands"] = _GROUPING_BANDS
        config = automatic.apply_settings(config, settings)
        if config.features.name == "multi_resolution" and not is_final:
            config.features.name = "log_mel"  # groups need no waveform descriptors
        return self._create_store(config)

    def _create_store(self, config: ConfigDict) -> FeatureStore:
        vector = self.source.clips[0].vector
        return FeatureStore(
            _get_cache_directory(config), create_extractor(config, None if vector is None else len(vector))
        )


def _create_noise(config: ConfigDict) -> Noise:
    options = config.noise.to_dict()
    if (name := options.pop("source")) and not files.expand_local_path(name).exists():
        raise InputError(f"config.noise.source: there is no directory or file {name}.")
    return Noise(**options, external_clips=read_unlabelled_clips(name) if name else None)


def _get_cache_directory(config: ConfigDict) -> Path:
    if files.is_url(name := config.data.cache_dir):
        raise InputError(f"config.data.cache_dir must be local, since features are memory-mapped, got {name!r}.")
    return files.expand_local_path(name) if name else process.get_cache_directory()
