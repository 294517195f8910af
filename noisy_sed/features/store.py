"""The feature store: a content-addressed, memory-mapped cache of any extractor's features.

Each writer appends to its own shard, and a clip enters the SQLite index only after its bytes are on disk. So several
runs can use one store, and a killed process leaves no partial entry. An entry whose checksum is wrong is recomputed.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import mmap
import os
import sqlite3
import uuid
import zlib
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from noisy_sed.clips import Clip, InMemoryAudio
from noisy_sed.concurrency import map_concurrently
from noisy_sed.errors import InputError
from noisy_sed.features.base import ClipFeatures, FeatureExtractor
from noisy_sed.features.precomputed import hash_vector
from noisy_sed.io import files

logger = logging.getLogger(__name__)

_STORE_VERSION = 2  # increment when the index or the decoded audio changes
_CLIPS_PER_COMMIT, _CLIPS_PER_RELEASE = 512, 128
_SHARD_SUFFIX = ".shard"
_LOCK_TIMEOUT_S = 120
_CREATE_TABLES = """
CREATE TABLE IF NOT EXISTS digests (stamp TEXT PRIMARY KEY, digest TEXT);
CREATE TABLE IF NOT EXISTS clips (
    key TEXT PRIMARY KEY, shard TEXT, first_frame INT, frame_count INT, rate_hz INT, checksum INT
);
CREATE TABLE IF NOT EXISTS descriptors (key TEXT, name TEXT, vector BLOB, PRIMARY KEY (key, name));
"""


@dataclasses.dataclass(frozen=True)
class Features:
    """The stored `[frame_count, size]` features of some clips, and the memory maps that they are views of."""

    arrays: Sequence[np.ndarray]
    memory_maps: Sequence[mmap.mmap] = ()
    waveform_descriptors: Sequence[Mapping[str, np.ndarray]] = ()  # of each clip; empty if the extractor has none

    @classmethod
    def from_clips(cls, clip_features: Sequence[ClipFeatures]) -> Self:
        """Returns the results of an extractor, which stay in memory."""
        descriptors = [clip.waveform_descriptors for clip in clip_features if clip.waveform_descriptors]
        return cls([clip.values for clip in clip_features], waveform_descriptors=descriptors)

    def iterate_clips(self, clip_indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields the features of `clip_indices` in bounded memory."""
        for count, clip_index in enumerate(clip_indices, 1):
            yield self.arrays[clip_index]
            if count % _CLIPS_PER_RELEASE == 0:
                self.release_pages()

    def release_pages(self) -> None:
        """Releases the pages that were read, so that a pass over a large store does not fill memory."""
        if hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it
            for memory_map in self.memory_maps:
                memory_map.madvise(mmap.MADV_DONTNEED)


class FeatureLookup(NamedTuple):
    """The result of `FeatureStore.fetch_features`. The first three fields cover the readable clips, in order."""

    audio_keys: list[str]
    features: Features
    source_rates_hz: np.ndarray
    errors: dict[int, str]  # by index of the unreadable clip


class _ShardLocation(NamedTuple):
    shard: str
    first_frame: int
    frame_count: int
    source_rate_hz: int
    checksum: int


class FeatureStore:
    """The features of `extractor`, cached under `cache_directory`."""

    def __init__(self, cache_directory: Path, extractor: FeatureExtractor) -> None:
        self.cache_directory, self.extractor = cache_directory, extractor
        self._size, self._dtype = extractor.spec.size, np.dtype(extractor.spec.dtype)
        self._frame_bytes = self._size * self._dtype.itemsize
        name = extractor.config.features.name  # a subclass may inherit its cache_key
        settings = (
            _STORE_VERSION,
            name,
            extractor.cache_key,
            extractor.sample_rate_hz,
            extractor.patch_frames,
            self._size,
            self._dtype.str,
        )
        self.directory = cache_directory / "features" / hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        self._verified_locations: dict[str, _ShardLocation] = {}

    def compute_audio_keys(self, clips: Sequence[Clip]) -> tuple[dict[int, str], dict[int, str]]:
        """Returns the keys that identify the content of `clips`, and the errors of unreadable files, by clip index."""
        if not self.extractor.reads_audio:
            vectors = (self.extractor.extract_features(clip).values for clip in clips)
            return dict(enumerate(map(hash_vector, vectors))), {}
        file_errors: dict[Path, str] = {}
        paths = dict.fromkeys(clip.audio for clip in clips if isinstance(clip.audio, Path))
        digests, keys, errors = self._hash_files(paths, file_errors), {}, {}
        for index, clip in enumerate(clips):
            if isinstance(clip.audio, Path) and clip.audio in file_errors:
                errors[index] = file_errors[clip.audio]
            else:
                digest = clip.audio.digest if isinstance(clip.audio, InMemoryAudio) else digests[clip.audio]
                keys[index] = f"{digest}/{clip.start_s or ''}/{clip.end_s or ''}"
        return keys, errors

    def fetch_features(self, clips: Sequence[Clip]) -> FeatureLookup:
        """Returns the features of `clips`, and first extracts those that are not cached."""
        keys, errors = self.compute_audio_keys(clips)
        if not self.extractor.reads_audio:
            arrays = [self.extractor.extract_features(clip).values for clip in clips]
            return FeatureLookup(list(keys.values()), Features(arrays), np.zeros(len(clips), int), errors)
        locations = self._find_locations(keys.values())
        # Files with the same bytes are decoded once. If that fails, the second pass gets each file's own error.
        for candidates in ({key: index for index, key in keys.items()}.values(), keys):
            if indices := [index for index in candidates if keys[index] not in locations and index not in errors]:
                clip_errors: dict[Clip, str] = {}
                missing_keys = {clips[index]: keys[index] for index in indices}
                extracted = self.extractor.extract_all(list(missing_keys), clip_errors, description="Features")
                self.add_features((missing_keys[clip], features) for clip, features in extracted)
                errors |= {index: clip_errors[clips[index]] for index in indices if clips[index] in clip_errors}
                locations = self._find_locations(keys.values())
        readable_keys = [key for index, key in keys.items() if index not in errors]
        clip_locations = [locations[key] for key in readable_keys]
        source_rates_hz = np.array([location.source_rate_hz for location in clip_locations], int)
        features = self._read_features(readable_keys, clip_locations)
        return FeatureLookup(readable_keys, features, source_rates_hz, dict(sorted(errors.items())))

    def add_features(self, keyed_features: Iterator[tuple[str, ClipFeatures]]) -> None:
        """Appends each pair of an audio key and features to a new shard."""
        shard, frame_count = uuid.uuid4().hex + _SHARD_SUFFIX, 0
        for first_item in keyed_features:
            items, rows = itertools.chain([first_item], itertools.islice(keyed_features, _CLIPS_PER_COMMIT)), []
            descriptor_rows: list[tuple[str, str, bytes]] = []
            with self._open_index() as index, (self.directory / shard).open("ab") as file:
                for key, (values, source_rate_hz, descriptors) in items:
                    file.write(content := values.astype(self._dtype, copy=False).tobytes())
                    checksum = _compute_checksum(key, content, source_rate_hz, descriptors or {})
                    rows.append((key, shard, frame_count, len(values), source_rate_hz, checksum))
                    descriptor_rows += [(key, name, vector.tobytes()) for name, vector in (descriptors or {}).items()]
                    frame_count += len(values)
                file.flush()
                os.fsync(file.fileno())
                index.executemany("INSERT OR REPLACE INTO clips VALUES (?, ?, ?, ?, ?, ?)", rows)
                index.executemany("INSERT OR REPLACE INTO descriptors VALUES (?, ?, ?)", descriptor_rows)
            self._verified_locations |= {row[0]: _ShardLocation(*row[1:]) for row in rows}

    @functools.cached_property
    def _index_path(self) -> Path:
        """The path of the index, which is deleted first if it is corrupt."""
        self.directory.mkdir(parents=True, exist_ok=True)
        path = self.directory / "index.sqlite"
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as index:
                is_corrupt = index.execute("PRAGMA quick_check").fetchone() != ("ok",)
        except sqlite3.DatabaseError as error:
            is_corrupt = not isinstance(error, sqlite3.OperationalError)  # which is a lock or a permission
        if is_corrupt:
            logger.warning(f"{path} is corrupt, so its features are computed again.")
            path.unlink(missing_ok=True)
        return path

    @contextlib.contextmanager
    def _open_index(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._index_path, timeout=_LOCK_TIMEOUT_S)) as index, index:
                index.executescript(_CREATE_TABLES)
                yield index
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use the feature store {self.directory}: {error}. "
                "Delete that directory to rebuild it, or set config.data.cache_dir."
            ) from error

    def _hash_files(self, paths: Iterable[Path], errors: dict[Path, str]) -> dict[Path, str]:
        """Returns each file's digest. A file is read again only if its size or timestamps have changed."""
        stamps, digests = {}, {}
        with self._open_index() as index:
            for path in paths:
                try:
                    stat = path.stat()
                except OSError as error:
                    errors[path] = f"{path}: {error.strerror}."
                    continue
                stamps[path] = ascii((str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
                if row := index.execute("SELECT digest FROM digests WHERE stamp = ?", [stamps[path]]).fetchone():
                    digests[path] = row[0]
            new_paths = [path for path in stamps if path not in digests]
            new_digests = dict(map_concurrently(files.hash_file, new_paths, errors, "Reading"))
            rows = [(stamps[path], digest) for path, digest in new_digests.items()]
            index.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?)", rows)
        return digests | new_digests

    def _find_locations(self, keys: Iterable[str]) -> dict[str, _ShardLocation]:
        """Returns the locations of at least those of `keys` that are stored and intact."""
        new_keys = [key for key in keys if key not in self._verified_locations]
        with self._open_index() as index:
            query = "SELECT shard, first_frame, frame_count, rate_hz, checksum FROM clips WHERE key = ?"
            stored = {key: _ShardLocation(*row) for key in new_keys if (row := index.execute(query, [key]).fetchone())}
        shard_paths = self.directory.glob("*" + _SHARD_SUFFIX)
        shard_frames = {path.name: path.stat().st_size // self._frame_bytes for path in shard_paths}
        complete = {
            key: location
            for key, location in stored.items()
            if location.first_frame + location.frame_count <= shard_frames.get(location.shard, 0)
        }
        features = self._read_features(list(complete), list(complete.values()))
        clip_values, descriptors = features.iterate_clips(range(len(complete))), features.waveform_descriptors
        for row, (values, (key, location)) in enumerate(zip(clip_values, complete.items(), strict=True)):
            clip_descriptors = descriptors[row] if descriptors else {}
            if _compute_checksum(key, values.data, location.source_rate_hz, clip_descriptors) == location.checksum:
                self._verified_locations[key] = location
        if corrupt_count := sum(key not in self._verified_locations for key in stored):
            logger.warning(
                f"the features of {corrupt_count:,} clips in {self.directory} are corrupt, and are recomputed."
            )
        return self._verified_locations

    def _read_descriptors(self, keys: Sequence[str]) -> list[dict[str, np.ndarray]]:
        with self._open_index() as index:
            if not index.execute("SELECT 1 FROM descriptors LIMIT 1").fetchone():
                return []
            query = "SELECT name, vector FROM descriptors WHERE key = ? ORDER BY name"
            return [
                {name: np.frombuffer(vector, np.float32) for name, vector in index.execute(query, [key])}
                for key in keys
            ]

    def _read_features(self, keys: Sequence[str], locations: Sequence[_ShardLocation]) -> Features:
        memory_maps, frames = [], {}
        for shard in {location.shard for location in locations}:
            with (self.directory / shard).open("rb") as file:
                memory_maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            frame_count = len(memory_maps[-1]) // self._frame_bytes  # another process may be appending a frame
            frames[shard] = np.frombuffer(memory_maps[-1], self._dtype, frame_count * self._size).reshape(
                -1, self._size
            )
        arrays = [frames[shard][first : first + count] for shard, first, count, *_ in locations]
        return Features(arrays, memory_maps, self._read_descriptors(keys))


def _compute_checksum(key: str, content: Buffer, source_rate_hz: int, descriptors: Mapping[str, np.ndarray]) -> int:
    header = f"{key} {source_rate_hz}".encode() + b"".join(descriptors[name].tobytes() for name in sorted(descriptors))
    return zlib.crc32(content, zlib.crc32(header))
