"""The files that a seed writes when it finishes."""

import dataclasses
import operator
from typing import Any

import numpy as np

from noisy_sed.data.dataset import Dataset
from noisy_sed.data.patches import PatchOutputs
from noisy_sed.inference.rejection import DEFAULT_DETECTOR, fit_rejector
from noisy_sed.inference.trained_model import TrainedModel
from noisy_sed.io import files, tables
from noisy_sed.runs.directory import SeedDirectory
from noisy_sed.training.cross_validation import predict_out_of_fold
from noisy_sed.training.state import SeedState

_CLIP_COLUMNS = ("path", "start_s", "end_s", "label")


def write_outputs(
    directory: SeedDirectory, seed: SeedState, dataset: Dataset, model: TrainedModel, patch_outputs: PatchOutputs
) -> None:
    """Fits the seed's rejector, and writes its methods' tables and then `outputs.npz`.

    Args:
      directory: The seed's directory.
      seed: The finished seed.
      dataset: Its data.
      model: Its last weights, without a rejector.
      patch_outputs: The model's outputs for all patches of `dataset`, with embeddings.
    """
    _write_clip_tables(directory, seed, dataset)
    clip_outputs = model.pool_patches(dataset.patches, patch_outputs, dataset.descriptors)
    estimator = dataset.label_quality_estimator
    posterior = estimator.estimate_posterior(clip_outputs.embeddings[dataset.splits != "test"])
    if model.config.predict.kernel_share and not model.config.relabel.rounds:
        posterior = posterior.mark_clean(dataset.splits == "train")  # the kernel classifier must not correct labels
    rejector = fit_rejector(
        DEFAULT_DETECTOR,
        clip_outputs,
        dataset.labels,
        dataset.splits,
        dataset.groups,
        posterior,
        estimator.uses_model_embeddings,
        is_normalised := estimator.has_normalised_descriptors,
    )
    if model.config.predict.kernel_share:  # otherwise scoring every clip with the kernel would change nothing
        model = dataclasses.replace(model, rejectors=[rejector])
    with_tails = model.classify_clips([clip_outputs])
    regular_outputs = model.pool_patches(dataset.patches, patch_outputs, dataset.descriptors, with_tails=False)
    regular = model.classify_clips([regular_outputs], with_tails.class_scores)
    arrays: dict[str, Any] = {
        "epochs": seed.epoch,
        "regular": regular.probabilities[0].astype(np.float32),
        "with_tails": with_tails.probabilities[0].astype(np.float32),
        "out_of_fold_classes": predict_out_of_fold(
            dataset.descriptors, dataset.labels, dataset.groups, dataset.splits, is_normalised
        ),
        "has_normalised_descriptors": is_normalised,
        **clip_outputs._replace(logits=clip_outputs.logits.astype(np.float32))._asdict(),
        **posterior._asdict(),
        **rejector.to_arrays(),
        **(dataset.descriptor_model.to_arrays() if dataset.descriptor_model else {}),
    }
    with files.write_atomically(directory.outputs_path) as temporary_path:
        np.savez(temporary_path, **arrays)


def _write_clip_tables(directory: SeedDirectory, seed: SeedState, dataset: Dataset) -> None:
    get_cells = operator.attrgetter(*_CLIP_COLUMNS)
    for name, method in seed.enabled_methods.items():
        for table_name, (clip_indices, columns) in method.get_clip_tables(seed.method_states[name]).items():
            entries = zip(clip_indices, *columns.values(), strict=True)
            if rows := [(*get_cells(dataset.source.clips[index]), *values) for index, *values in entries]:
                tables.write_rows(directory.path / f"{table_name}.csv", (*_CLIP_COLUMNS, *columns), rows)
