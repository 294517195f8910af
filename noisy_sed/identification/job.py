"""The `openset` command, which fits and evaluates a system, and the `label` command, which applies it."""

import json
import logging
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.config.openset import create_schema
from noisy_sed.errors import InputError
from noisy_sed.identification import reporting
from noisy_sed.identification.builders import build_detectors, build_system
from noisy_sed.identification.evaluation import EvaluationResult, evaluate_system
from noisy_sed.identification.inputs import VectorSplits, get_column_arguments, get_input_paths, read_splits
from noisy_sed.io import files, locks, overwrite, tables
from noisy_sed.io.vector_columns import select_dimension_names
from noisy_sed.io.vectors import read_vectors
from noisy_sed.metrics import OUT_OF_SET
from noisy_sed.openset import serialisation
from noisy_sed.openset.system import OpenSetSystem
from noisy_sed.runs import metadata
from noisy_sed.settings import flatten_config

logger = logging.getLogger(__name__)

_COMMAND = "openset"
_OUTPUT_NAMES = (
    "config.json",
    "results.json",
    serialisation.SYSTEM_FILE,
    "dev_scores.csv",
    "submission.txt",
    "det.csv",
    "dev.png",
    "protocol.png",
)
_LABEL_COLUMNS = ("file", "id", "label", "score")


def run_openset(config: ConfigDict, run_directory: Path) -> dict[str, Any]:
    """Fits and evaluates the system of `config`, unless `run_directory` has the finished run, and prints the results.

    Returns:
      The content of `results.json`.
    """
    create_schema().validate_config(config)
    if files.is_remote(run_directory):
        raise InputError(f"--workdir={run_directory}: the openset command requires a local directory.")
    system, detectors, splits = build_system(config), build_detectors(config), read_splits(config)
    logger.info(
        f"Loaded {splits.name}: {len(splits.train.ids):,} labelled vectors of {splits.train.vectors.shape[1]} "
        f"dimensions in {len(set(splits.train_labels)):,} classes, and {len(splits.dev.ids):,} unlabelled."
    )
    if (names := splits.dimension_names) and not names[0].isdecimal():
        logger.info(f"The dimensions are the columns {textwrap.shorten(', '.join(names), 200, placeholder=' ...')}")
    _check_run_directory(config, splits, run_directory)
    if (results := _read_finished_results(run_directory)) is None:
        # Nothing is written before the end, so that a validation error leaves no directory that blocks a retry.
        logger.info("Fitting the system ...")
        system.fit(splits.train.vectors, splits.train_labels, splits.dev.vectors)
        system.dimension_names_ = splits.dimension_names
        serialisation.check_serialisable(system)
        evaluation = evaluate_system(config, splits, system, detectors)
        with locks.lock_trials(run_directory, [_COMMAND]):
            _check_run_directory(config, splits, run_directory)
            results = _write_run(config, splits, system, evaluation, run_directory)
    print(f"{reporting.format_summary(results)}\nThe run is in {run_directory}.")
    return results


def label_to_csv(
    run_directory: Path, vector_paths: Sequence[str], output_path: Path, columns: Mapping[str, Any] | None = None
) -> None:
    """Labels the vectors in `vector_paths` with the system in `run_directory`.

    `output_path` gets one row per vector, in order, with its file, id, label and outlier score. `columns` replaces
    entries of the run's `data.columns`.
    """
    stored_columns = metadata.read_metadata(run_directory, _COMMAND)["config"]["data"].get("columns", {})
    arguments = get_column_arguments({**stored_columns, **(columns or {})})
    overwrite.check_output_is_not_input(output_path, [*vector_paths, *(run_directory / name for name in _OUTPUT_NAMES)])
    overwrite.check_output_is_replaceable(output_path, re.compile(",".join(_LABEL_COLUMNS).encode() + rb"(\n|\Z)"))
    system = serialisation.load(run_directory)
    rows: list[tuple[str, str, str, float]] = []
    names = system.dimension_names_
    for path in vector_paths:
        vector_set = read_vectors(path, dimensions=system.n_features_in_, dimension_names=names, **arguments)
        names = select_dimension_names([names, vector_set.dimension_names])
        labels, scores = system.predict_and_score(vector_set.vectors)
        rows += [(path, *row) for row in zip(vector_set.ids, labels.tolist(), (-scores).tolist(), strict=True)]
    overwrite.write_rows(output_path, _LABEL_COLUMNS, rows)
    rejected_count = sum(label == OUT_OF_SET for _, _, label, _ in rows)
    print(f"Labelled {len(rows):,} vectors, {rejected_count:,} of them {OUT_OF_SET}, in {output_path}.")


def _check_run_directory(config: ConfigDict, splits: VectorSplits, run_directory: Path) -> None:
    stored = metadata.read_existing_metadata(run_directory, _COMMAND)
    ancestor = next(path for path in (run_directory, *run_directory.absolute().parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"--workdir={run_directory} cannot be written: {ancestor} is not a writable directory.")
    for name in _OUTPUT_NAMES:
        overwrite.check_output_is_not_input(run_directory / name, get_input_paths(config).values())
    if stored is None:
        return
    # Input files may have moved, so their fingerprints are compared and not their paths.
    stored_values = dict(flatten_config({**stored.get("config", {}), "data": stored.get("data", {})}))
    values = dict(flatten_config({**config.to_dict(), "data": splits.compute_fingerprints()}))
    metadata.check_values_unchanged(run_directory, {"job": _COMMAND} | create_schema().defaults | stored_values, values)


def _read_finished_results(run_directory: Path) -> dict[str, Any] | None:
    try:
        results = json.loads((run_directory / "results.json").read_text(encoding="utf-8"))
        return results if all((run_directory / name).is_file() for name in results["files"]) else None
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None


def _write_run(
    config: ConfigDict, splits: VectorSplits, system: OpenSetSystem, evaluation: EvaluationResult, run_directory: Path
) -> dict[str, Any]:
    """Writes the run directory, and returns the content of `results.json`."""
    metadata.write_metadata(run_directory, _COMMAND, config.to_dict(), data=splits.compute_fingerprints())
    serialisation.save(system, run_directory / serialisation.SYSTEM_FILE)
    selected = np.where(system.selected_, "true", "false").tolist()
    rows = zip(splits.dev.ids, (-system.unlabelled_scores_).tolist(), selected, strict=True)
    tables.write_rows(run_directory / "dev_scores.csv", ("id", "score", "selected"), rows)
    file_names = [serialisation.SYSTEM_FILE, "dev_scores.csv"]
    file_names += _write_det_files(evaluation, "/".join(Path(splits.name).parts[-2:]), run_directory)
    if evaluation.test_predictions is not None:
        files.write_text(
            run_directory / "submission.txt", "".join(f"{label}\n" for label in evaluation.test_predictions)
        )
        file_names.append("submission.txt")
    results = evaluation.results | {"files": file_names}
    files.write_json(run_directory / "results.json", results)  # last, since it marks the run as finished
    return results


def _write_det_files(evaluation: EvaluationResult, data_name: str, run_directory: Path) -> list[str]:
    """Writes the figures and `det.csv`, if any detection was measured. Returns their file names."""
    file_names, rows = [], []
    for set_name, scores in evaluation.detection_scores.items():
        title = "Dev set, trained on" if set_name == "dev" else f"Detection protocol, {len(scores)} partitions of"
        file_names.append(f"{set_name}.png")
        reporting.write_figure(run_directory / file_names[-1], scores, f"{title} {data_name}")
        for detector_name, miss_rates in reporting.compute_mean_det_curves(scores).items():
            points = zip(reporting.FALSE_ALARM_RATES.tolist(), miss_rates.tolist(), strict=True)
            rows += [(set_name, detector_name, *point) for point in points]
    if rows:
        tables.write_rows(run_directory / "det.csv", reporting.DET_COLUMNS, rows)
        file_names.append("det.csv")
    return file_names
