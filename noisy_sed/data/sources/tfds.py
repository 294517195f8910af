"""TensorFlow Datasets: a builder for FSDnoisy18k, and any audio data set as a source."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import json
import pickle
import tempfile
import threading
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow.parquet
import requests
import soundfile
import tensorflow_datasets as tfds
import urllib3
from tensorflow_datasets.core import file_adapters, shuffle
from tensorflow_datasets.core.download import download_manager, downloader, extractor
from tensorflow_datasets.core.utils import gcs_utils
from tqdm import tqdm

from noisy_sed.clips import SPLITS, Clip, InMemoryAudio, Source
from noisy_sed.data.sources import SourceOptions, fsdnoisy18k
from noisy_sed.errors import InputError
from noisy_sed.io import download, files

URL = "https://zenodo.org/record/2529934/files/{name}?download=1"
ARCHIVES = {  # the published MD5 checksum, and the size in bytes
    "FSDnoisy18k.meta.zip": ("96e27a4a63b7a2870522ddcedb5d8296", 79_343),
    "FSDnoisy18k.audio_test.zip": ("1ac73d70b4ef3f81900d98c261a832de", 304_186_599),
    "FSDnoisy18k.audio_train.zip": ("34dc1d34ca44622af5bf439ceb6f0d55", 9_238_586_835),
}
_INDEX_FILE_NAME = "noisy_sed_clips.json"
_DOWNLOAD_ERRORS = (  # TFDS does not export the last two
    requests.RequestException,
    tfds.download.DownloadError,
    download_manager.NonMatchingChecksumError,
    extractor.ExtractError,
)


class Fsdnoisy18k(tfds.core.GeneratorBasedBuilder):
    """Downloads, verifies and prepares FSDnoisy18k."""

    VERSION = tfds.core.Version("1.0.0")
    url_infos = property(lambda _: None)  # stops TFDS from searching for a checksum file; ARCHIVES replaces it

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "id": tfds.features.Text(),
            "row": np.int32,  # the index in the published CSV file, since TFDS orders examples by hash
            "audio": tfds.features.Tensor(shape=(None,), dtype=np.int16, encoding="bytes"),
            "sample_rate": np.int32,
            "label": tfds.features.ClassLabel(),
            **dict.fromkeys(fsdnoisy18k.FLAGS, np.int32),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="42.5 hours of Freesound audio in 20 classes, most of it with noisy labels.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("audio", "label"),
            homepage="https://zenodo.org/record/2529934",
            license="CC BY 4.0",
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        archive_paths = {
            name: download.download_file(URL.format(name=name), Path(dl_manager.download_dir, name), *ARCHIVES[name])
            for name in ARCHIVES
        }
        with (
            tempfile.TemporaryDirectory() as directory,
            zipfile.ZipFile(archive_paths["FSDnoisy18k.meta.zip"]) as archive,
        ):
            archive.extractall(directory)  # zipfile confines every member to the directory
            rows = {split: list(fsdnoisy18k.read_metadata(Path(directory), split)) for split in ("train", "test")}
        self.info.features["label"].names = sorted({row["label"] for split_rows in rows.values() for row in split_rows})
        return {
            split: self._generate_examples(archive_paths[f"FSDnoisy18k.audio_{split}.zip"], rows[split])
            for split in rows
        }

    def _generate_examples(
        self, archive_path: Path, rows: list[dict[str, Any]]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        with zipfile.ZipFile(archive_path) as archive:
            for row_index, row in enumerate(rows):
                samples, rate_hz = soundfile.read(io.BytesIO(archive.read(row["id"])), dtype="int16")
                yield row["id"], {**row, "row": row_index, "audio": samples, "sample_rate": rate_hz}


def read_fsdnoisy18k(_location: str, options: SourceOptions) -> Source:
    """Returns `options.subset` of FSDnoisy18k in published order. The first call downloads and prepares it."""
    clips_with_rows = _list_clips(Fsdnoisy18k.name, options.cache_directory)
    clips_with_rows.sort(key=lambda pair: (pair[0].split == "test", pair[1]["row"]))
    return fsdnoisy18k.select_subset(clips_with_rows, options.subset, "TFDS")


def read_dataset(name: str, options: SourceOptions) -> Source:
    """Returns the TFDS data set `name`. The first call downloads and prepares it in `options.cache_directory`."""
    if name == Fsdnoisy18k.name:
        return read_fsdnoisy18k("", options)
    return Source(f"tfds:{name}", [clip for clip, _ in _list_clips(name, options.cache_directory)])


def _list_clips(name: str, cache_directory: Path) -> list[tuple[Clip, dict[str, Any]]]:
    """Returns every clip of the train, validation and test splits, with its row of the index file."""
    try:
        with _patch_tfds(name):
            builder = tfds.builder(name, data_dir=cache_directory / "tfds")
            label_key = _find_label_key(name, builder.info)
            if not builder.is_prepared():
                _prepare_dataset(name, builder)
        data_sources = {split: _open_split(builder, split) for split in SPLITS if split in builder.info.splits}
        # Listing the labels reads all the audio too, so the result is cached.
        index_path = Path(builder.data_dir) / _INDEX_FILE_NAME
        if not index_path.exists():
            files.write_json(index_path, [*_index_examples(name, builder.info, data_sources, label_key)])
    except tfds.core.registered.DatasetNotFoundError as error:
        hint = "".join(f" {line}" for line in str(error).splitlines() if line.startswith("Did you mean"))
        raise InputError(f"config.data.source: TFDS has no data set {name!r}.{hint}") from error
    except ImportError as error:
        raise InputError(
            f"tfds:{name} needs a module that is not installed ({str(error).rpartition(': ')[2]}). "
            "The audio data sets of the TFDS catalogue need the tfds-audio extra: pip install 'noisy_sed[tfds-audio]'"
        ) from error
    lock = threading.Lock()  # a data source has one file position

    def read_audio(row: dict[str, Any]) -> tuple[np.ndarray, int]:
        with lock:
            audio = np.asarray(data_sources[row["split"]][row["index"]]["audio"])
        # features.Audio widens 16-bit samples to int64 without scaling them.
        full_scale = 2**15 if audio.dtype.kind == "i" else 1
        return (audio[:, None] if audio.ndim == 1 else audio).astype(np.float32) / full_scale, row["sample_rate"]

    def create_clip(row: dict[str, Any]) -> Clip:
        audio = InMemoryAudio(row["digest"], functools.partial(read_audio, row))
        return Clip(row["id"], audio, row["label"], row["split"])

    return [(create_clip(row), row) for row in json.loads(index_path.read_text(encoding="utf-8"))]


@contextlib.contextmanager
def _patch_tfds(name: str) -> Iterator[None]:
    """Changes what TFDS has no setting for, while it prepares the data set `name`. Tests cover this private API."""
    # Without a timeout, a stalled server would block indefinitely.
    open_url = functools.partial(downloader._open_url, timeout=download.READ_TIMEOUT_S, headers=download.HEADERS)

    def get_retry_delay(_: urllib3.Retry, response: urllib3.BaseHTTPResponse) -> float:
        return download.get_retry_delay(f"tfds:{name}", response.headers)

    with (
        mock.patch.object(downloader, "_open_url", open_url),
        mock.patch.object(urllib3.Retry, "get_retry_after", get_retry_delay),
        mock.patch.object(gcs_utils, "_is_gcs_disabled", True),  # a new builder would query Google's bucket
        mock.patch.object(shuffle, "_Bucket", _ShuffleBucket),
        mock.patch.object(file_adapters.ParquetFileAdapter, "write_examples", _write_parquet_shard),
    ):
        yield


class _ShuffleBucket:
    """A temporary file of examples, for a split over 1 GB.

    That of TFDS needs TensorFlow, and keeps 1,000 files open, where macOS allows 256 by default.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._example_count = path, 0

    def __len__(self) -> int:
        return self._example_count

    def add(self, key: int, data: bytes) -> None:
        """Appends the serialised example `data`, with its sort `key`."""
        with self._path.open("ab") as file:
            pickle.dump((key, data), file)
        self._example_count += 1

    def read_values(self) -> Iterator[tuple[int, bytes]]:
        """Yields the key and data of each example."""
        if self._example_count:
            with self._path.open("rb") as file:
                yield from (pickle.load(file) for _ in range(self._example_count))

    def del_file(self) -> None:
        """Deletes the file."""
        self._path.unlink(missing_ok=True)


def _prepare_dataset(name: str, builder: tfds.core.DatasetBuilder) -> None:
    try:
        # TFDS installs array_record, its other format with random access, on Linux only.
        builder.download_and_prepare(file_format="parquet")
    except _DOWNLOAD_ERRORS as error:
        raise InputError(f"tfds:{name} could not be downloaded: {error}") from error


def _write_parquet_shard(path: Path, examples: Iterable[tuple[Any, bytes]]) -> None:
    """Writes one row group per example. The writer of TFDS 4.9.10 drops examples after its first batch."""
    with pyarrow.parquet.ParquetWriter(str(path), pyarrow.schema({"data": pyarrow.binary()})) as writer:
        for _, data in examples:
            writer.write_table(pyarrow.table({"data": [data]}))


class _ParquetSplit(Sequence):
    """The examples of a split, read one at a time. The data source of TFDS loads them all into memory."""

    def __init__(self, info: tfds.core.DatasetInfo, split: str) -> None:
        self._features, paths = info.features, map(str, info.splits[split].filepaths)
        self._metadata = {path: pyarrow.parquet.read_metadata(path) for path in paths}
        self._locations = [
            (path, group_index)
            for path, metadata in self._metadata.items()
            for group_index in range(metadata.num_row_groups)
        ]
        if len(self) != (expected_count := info.splits[split].num_examples):
            raise InputError(
                f"{info.data_dir} is corrupt: expected {expected_count:,} row groups in {split}, got {len(self):,}. "
                "Delete that directory to prepare the data set again."
            )

    def __len__(self) -> int:
        return len(self._locations)

    def __getitem__(self, index: Any) -> Any:
        path, group_index = self._locations[index]
        with pyarrow.parquet.ParquetFile(path, metadata=self._metadata[path]) as file:
            return self._features.deserialize_example_np(file.read_row_group(group_index)["data"][0].as_py())


def _open_split(builder: tfds.core.DatasetBuilder, split: str) -> Sequence[dict[str, Any]]:
    if builder.info.file_format == tfds.core.FileFormat.PARQUET:
        return _ParquetSplit(builder.info, split)
    if not importlib.util.find_spec("array_record"):  # the format of noisy_sed 0.1.0
        raise InputError(
            f"{builder.data_dir} was prepared for the module array_record, which is not installed. "
            "Install it, or delete that directory to prepare the data set again."
        )
    return builder.as_data_source(split)


def _find_label_key(name: str, info: tfds.core.DatasetInfo) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, tfds.features.ClassLabel)]
    if "audio" not in info.features or not (len(keys) == 1 or "label" in keys):
        raise InputError(f"tfds:{name} needs a feature 'audio' and one class label, but has {[*info.features]}.")
    return "label" if "label" in keys else keys[0]


def _index_examples(
    name: str, info: tfds.core.DatasetInfo, data_sources: dict[str, Any], label_key: str
) -> Iterator[dict[str, Any]]:
    for split, data_source in data_sources.items():
        for index, example in enumerate(tqdm(data_source, f"Listing {split}", unit="clip")):
            rate_hz = example.get("sample_rate") or getattr(info.features["audio"], "sample_rate", None)
            if not rate_hz:
                raise InputError(f"tfds:{name} declares no sample rate, in its 'audio' feature or as 'sample_rate'.")
            if example[label_key] >= 0:  # hidden test labels are -1
                identifier = example.get("id")
                yield {
                    **{key: int(example[key]) for key in ("row", *fsdnoisy18k.FLAGS) if key in example},
                    "id": identifier.decode() if isinstance(identifier, bytes) else f"{split}/{index}",
                    "split": split,
                    "index": index,
                    "label": info.features[label_key].int2str(int(example[label_key])),
                    "sample_rate": int(rate_hz),
                    "digest": f"{hashlib.sha256(example['audio'].tobytes()).hexdigest()[:32]}@{rate_hz}",
                }
