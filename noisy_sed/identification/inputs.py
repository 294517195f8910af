"""Reads the vectors and ground-truth labels that a config names."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.errors import InputError
from noisy_sed.io import files
from noisy_sed.io.label_files import read_labels
from noisy_sed.io.vector_columns import COLUMN_KEYWORDS, select_dimension_names
from noisy_sed.io.vectors import VectorSet, read_vectors
from noisy_sed.linalg import arrays
from noisy_sed.openset.duplicates import find_distinct_rows
from noisy_sed.openset.protocol import generate_synthetic_sets

_SYNTHETIC_NAME = "built-in synthetic vectors"


@dataclasses.dataclass(frozen=True)
class VectorSplits:
    """The input of a run. The labels of `dev` and `test`, if any, are ground truth for evaluation only."""

    name: str
    train: VectorSet
    dev: VectorSet
    test: VectorSet | None

    @property
    def train_labels(self) -> np.ndarray:
        assert self.train.labels is not None
        return self.train.labels

    @property
    def dimension_names(self) -> list[str] | None:
        """Those of the first split that has any. The columns of the later splits are in this order."""
        return select_dimension_names(split.dimension_names for split in (self.train, self.dev, self.test) if split)

    def deduplicate_train(self) -> VectorSplits:
        """Returns the splits without the training vectors that are exact or near duplicates within their class."""
        class_indices = arrays.encode_classes(self.train_labels, len(self.train.ids))[1]
        rows = find_distinct_rows(self.train.vectors, class_indices, self.dev.vectors)[0].rows
        train = VectorSet([self.train.ids[row] for row in rows], self.train.vectors[rows], self.train_labels[rows])
        return dataclasses.replace(self, train=train)

    def compute_fingerprints(self) -> dict[str, str | None]:
        """Returns the fingerprint of each split, or None for an absent one."""
        splits = {"train": self.train, "dev": self.dev, "test": self.test}
        return {name: split.compute_fingerprint() if split else None for name, split in splits.items()}


def get_input_paths(config: ConfigDict) -> dict[str, Path]:
    """Returns the non-empty paths of `config.data` by key."""
    return {key: files.expand_local_path(path) for key, path in config.data.items() if path and key != "columns"}


def get_column_arguments(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of `read_vectors` for `columns`, the section `data.columns` of a config."""
    return {keyword: columns[key] for key, keyword in COLUMN_KEYWORDS.items() if key in columns}


def read_splits(config: ConfigDict) -> VectorSplits:
    """Reads the files of `config.data`, or generates synthetic vectors if it names none."""
    paths = get_input_paths(config)
    if not paths:
        return VectorSplits(_SYNTHETIC_NAME, *generate_synthetic_sets(seed=config.seed))
    for key, path in paths.items():
        if not path.exists():
            raise InputError(f"config.data.{key}: there is no file {path}.")
    for key in ("train", "dev", "test") if "test_key" in paths else ("train", "dev"):
        if key not in paths:
            raise InputError(f"config.data.{key} is not set, and is required with config.data.{min(paths)}.")
    columns = get_column_arguments(config.data.columns)
    train = read_vectors(paths["train"], labelled=True, label_file=paths.get("train_labels"), **columns)
    assert train.labels is not None
    classes, splits = set(train.labels.tolist()), [train]
    for name in filter(paths.__contains__, ("dev", "test")):
        names = select_dimension_names(split.dimension_names for split in splits)
        split = read_vectors(paths[name], dimensions=train.vectors.shape[1], dimension_names=names, **columns)
        if key_path := paths.get(f"{name}_key"):
            split = dataclasses.replace(
                split, labels=read_labels(key_path, split.ids, classes, config.data.columns.label)
            )
        splits.append(split)
    return VectorSplits(config.data.train, train, splits[1], splits[2] if "test" in paths else None)
