"""The layout of a training run's directory. Each trial and each seed has one writer."""

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from noisy_sed import migration
from noisy_sed.clips import ClipRecord, ManifestRow
from noisy_sed.errors import InputError
from noisy_sed.io import files


@dataclasses.dataclass(frozen=True)
class TrialRecord:
    """The content of `trial.json`."""

    config: dict[str, Any]
    defaults: dict[str, dict[str, Any]]  # the package's defaults and recipes when the trial started
    fitted: dict[str, Any]  # the keys of `config` that were "auto"
    changes: dict[str, Any]  # from the sweep's base config
    paper: Sequence[float] | None  # the published accuracy and its interval, if they apply to the data
    custom: dict[str, Any]  # fingerprints of the user's components
    data: str  # the data set's name
    input_files: list[str]
    classes: list[str]
    dimensions: int | None  # the size of precomputed embeddings
    usual_rate_hz: int  # the typical sample rate of the training clips
    clips: str  # the digest of the clip records


@dataclasses.dataclass(frozen=True)
class SeedDirectory:
    """The files of one seed of one trial."""

    path: Path
    seed: int

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def outputs_path(self) -> Path:
        """Written last: the seed is finished once this file exists."""
        return self.path / "outputs.npz"

    @property
    def orbax_directory(self) -> Path:
        return self.path / "orbax"

    @property
    def failure_path(self) -> Path:
        return self.path / "failure.txt"

    def is_finished(self) -> bool:
        """Returns whether `outputs.npz` exists."""
        return self.outputs_path.exists()

    def read_outputs(self, *keys: str) -> list[np.ndarray]:
        """Returns the arrays `keys` of `outputs.npz`, or all its arrays if no key is given."""
        with self._open_outputs() as arrays:
            return [migration.read_output(arrays, key) for key in keys or arrays]

    def read_prefixed_outputs(self, prefix: str) -> dict[str, np.ndarray]:
        """Returns the arrays of `outputs.npz` whose keys start with `prefix`."""
        with self._open_outputs() as arrays:
            return {key: arrays[key] for key in arrays if key.startswith(prefix)}

    @contextlib.contextmanager
    def _open_outputs(self) -> Iterator[Mapping[str, np.ndarray]]:
        file = io.BytesIO(self.outputs_path.read_bytes()) if files.is_remote(self.path) else self.outputs_path
        try:
            with np.load(file) as arrays:
                yield arrays
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.outputs_path} is corrupt: {error}") from error


@dataclasses.dataclass(frozen=True)
class TrialDirectory:
    """The files of the trial `name` of a run."""

    run_directory: Path
    name: str

    @property
    def path(self) -> Path:
        return self.run_directory / "trials" / self.name

    @property
    def record_path(self) -> Path:
        return self.path / "trial.json"

    def read_record(self) -> TrialRecord:
        """Returns the content of `trial.json`."""
        content = migration.migrate_trial_record(self.record_path, files.read_json(self.record_path))
        return TrialRecord(**{field.name: content[field.name] for field in dataclasses.fields(TrialRecord)})

    def write_record(self, record: TrialRecord) -> None:
        """Writes `record` as `trial.json`."""
        files.write_json(self.record_path, {"format_version": migration.FORMAT_VERSION, **vars(record)})

    def read_clips(self) -> list[ClipRecord]:
        """Returns the trial's clips, after checking them against `trial.json`."""
        record = self.read_record()
        rows = files.read_json_lines(path := _get_clips_path(self.run_directory, record.clips))
        with contextlib.suppress(TypeError):
            clips = [ClipRecord(**row) for row in rows]
            if hash_clip_records(clips) == record.clips and {clip.label for clip in clips} <= set(record.classes):
                return clips
        raise InputError(f"{path} is missing or modified: it does not match {self.record_path}.")

    def read_manifest_rows(self, clip_count: int) -> list[ManifestRow | None]:
        """Returns the manifest row of each of the trial's `clip_count` clips, or None where none was stored."""
        if not (lines := files.read_json_lines(path := _get_rows_path(self.run_directory, self.read_record().clips))):
            return [None] * clip_count
        layout, *rows = lines
        header, column_indices = layout if len(layout) == 2 else ([], {})
        if len(rows) != clip_count or any(cells and len(cells) != len(header) for cells in rows):
            raise InputError(f"{path} is corrupt: expected a header, and {clip_count:,} rows of its length.")
        return [ManifestRow(header, cells, column_indices) if cells else None for cells in rows]

    def get_seed_directory(self, seed: int) -> SeedDirectory:
        """Returns the directory of `seed`, which need not exist."""
        return SeedDirectory(self.path / f"seed_{seed}", seed)

    def list_seeds(self) -> list[SeedDirectory]:
        """Returns the seed directories that exist, in order."""
        matches = filter(None, (re.fullmatch(r"seed_(\d+)", name) for name in files.list_directory(self.path)))
        return [self.get_seed_directory(seed) for seed in sorted(int(match[1]) for match in matches)]

    def list_finished_seeds(self) -> list[SeedDirectory]:
        """Returns the directories of the finished seeds, in order."""
        return [directory for directory in self.list_seeds() if directory.is_finished()]

    def read_failures(self) -> dict[int, str]:
        """Returns the reason for each failed seed."""
        failures = {}
        for directory in self.list_seeds():
            with contextlib.suppress(FileNotFoundError):
                failures[directory.seed] = directory.failure_path.read_bytes().decode().strip()
        return failures


def hash_clip_records(clips: Sequence[ClipRecord]) -> str:
    """Returns a digest of the `identity` and any inferred group of `clips`, in order."""
    rows = [(*clip.identity, clip.inferred_group) if clip.inferred_group else clip.identity for clip in clips]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def write_clip_records(run_directory: Path, digest: str, clips: Sequence[ClipRecord]) -> None:
    """Writes `clips`, which have `digest`, for all the trials of `run_directory` that use them."""
    files.write_text(_get_clips_path(run_directory, digest), files.encode_json_lines(clip._asdict() for clip in clips))


def write_manifest_rows(run_directory: Path, digest: str, rows: Sequence[ManifestRow | None]) -> None:
    """Writes the manifest `rows` of the clips with `digest`, if any has one. Only the audit reads them."""
    if first_row := next(filter(None, rows), None):
        lines = [(first_row.header, first_row.column_indices), *(row.cells if row else None for row in rows)]
        files.write_text(_get_rows_path(run_directory, digest), files.encode_json_lines(lines))


def list_trials(run_directory: Path, order: Iterable[str] = ()) -> list[TrialDirectory]:
    """Returns the trials of `run_directory` that have started, beginning with those named in `order`."""
    names = files.list_directory(run_directory / "trials")
    trials = (TrialDirectory(run_directory, name) for name in dict.fromkeys([*order, *names]) if name in names)
    return [trial for trial in trials if trial.record_path.exists()]


def read_metrics(trials: Iterable[TrialDirectory]) -> list[dict[str, Any]]:
    """Returns the row of every epoch of every seed of `trials`."""
    return [row for trial in trials for seed in trial.list_seeds() for row in files.read_json_lines(seed.metrics_path)]


def _get_clips_path(run_directory: Path, digest: str) -> Path:
    return run_directory / "clips" / f"{digest}.jsonl"


def _get_rows_path(run_directory: Path, digest: str) -> Path:
    return run_directory / "manifests" / f"{digest}.jsonl"
