"""Embeddings that are read from a file, instead of features computed from audio."""

import hashlib
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from noisy_sed.clips import Clip
from noisy_sed.errors import InputError
from noisy_sed.features.base import ClipFeatures, FeatureExtractor, FeatureSpec
from noisy_sed.io import files
from noisy_sed.io.vectors import read_vectors

SUFFIXES = (".npy", ".npz")
_MAX_VALUE = 1e15  # its square must fit in float32


class PrecomputedEmbeddings(FeatureExtractor):
    """Returns each clip's `vector`, which has `size` values."""

    reads_audio = False
    cache_key = "precomputed"

    def __init__(self, config: ConfigDict, size: int) -> None:
        super().__init__(config)
        self.spec = FeatureSpec(size)

    def extract_features(self, clip: Clip) -> ClipFeatures:
        assert clip.vector is not None
        return ClipFeatures(clip.vector[None], 0)


def hash_vector(values: np.ndarray) -> str:
    """Returns the audio key of a clip that is represented by `values`."""
    return "vector:" + hashlib.sha256(values.tobytes()).hexdigest()[:32]


def format_embedding_path(path: str, start_s: float | None, end_s: float | None) -> str:
    """Returns a clip's entry in the `paths` of an .npz file. A time range is a media fragment, as in a.wav#t=1.5,4."""
    return f"{path}#t={start_s or 0:.12g}" + (f",{end_s:.12g}" if end_s else "") if start_s or end_s else path


def read_embedding_clips(file_name: str, size: int) -> list[Clip]:
    """Returns a clip for each vector of `size` values in a file. Without paths, they are named FILE:ROW from 0."""
    if Path(file_name).suffix.lower() not in SUFFIXES:
        raise InputError(f"{file_name}: this run was trained on embeddings, so it expects a .npy or .npz file.")
    paths, vectors = read_embeddings(files.expand_local_path(file_name), size)
    names = paths or [f"{file_name}:{index}" for index in range(len(vectors))]
    return [Clip(name, Path(file_name), vector=vector) for name, vector in zip(names, vectors, strict=True)]


def read_embeddings(path: Path, size: int | None = None) -> tuple[list[str], np.ndarray]:
    """Returns the paths in the file `path`, or [] if it has none, and its float32 vectors, of `size` if given."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: embeddings must be a .npy or .npz file.")
    vector_set = read_vectors(path, dimensions=size)
    if (max_value := abs(vector_set.vectors).max()) > _MAX_VALUE:
        raise InputError(f"{path}: expected absolute values of at most {_MAX_VALUE:g}, got {max_value:g}.")
    has_paths = any(name != str(index) for index, name in enumerate(vector_set.ids))
    return vector_set.ids if has_paths else [], vector_set.vectors.astype(np.float32)
