"""The `prepare` command: downloads the data, validates it and extracts its features."""

import logging
from collections.abc import Sequence

from noisy_sed.config import automatic, sweeps
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.data.diagnostics import check_ultrasound_is_kept, find_dataset_warnings

logger = logging.getLogger(__name__)


def prepare_datasets(trials: Sequence[sweeps.Trial]) -> None:
    """Fills the feature store for each data set of `trials`, and prints its size."""
    for trial, *_ in sweeps.group_by_dataset(trials):
        builder = DatasetBuilder(trial.config, sweeps.find_first_config(trials, trial))
        keys, source = automatic.list_automatic_keys(trial.config, automatic.DATASET_PREFIXES), builder.source
        # The validation split imports scikit-learn, which is slow, and the features rarely depend on it.
        if builder.noise.is_enabled or automatic.needs_search(trial.config, source, keys):
            source = builder.assign_clips()
        builder.fit_settings(source, keys)
        check_ultrasound_is_kept(dataset := builder.build_dataset(source))
        if description := automatic.describe_settings(dataset.extractor.config, source, keys):
            logger.info(description)
        for message in find_dataset_warnings(dataset):
            logger.warning(message)
        print(f"Prepared {dataset.name}: {dataset.clip_count:,} clips in {dataset.class_count} classes")
        if dataset.extractor.reads_audio:
            print(f"{sum(map(len, dataset.features.arrays)):,} frames of features are in {builder.store.directory}")
