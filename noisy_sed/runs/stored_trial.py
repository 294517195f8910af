"""Read access to one trial of a run directory. It reads files on demand, and executes no stored code."""

import functools
from collections.abc import Iterable
from typing import Literal

import numpy as np

from noisy_sed.clips import ClipRecord, list_groups
from noisy_sed.config.train import create_schema
from noisy_sed.errors import InputError
from noisy_sed.runs import checkpoints
from noisy_sed.runs.directory import SeedDirectory, TrialDirectory
from noisy_sed.runs.relocation import relocate_files
from noisy_sed.settings import flatten_config
from noisy_sed.tasks import create_task

Which = Literal["last", "best"]
Seeds = int | Iterable[int] | None


class StoredTrial:
    """The trial in `directory`, with its `record`, `config` and `task`."""

    def __init__(self, directory: TrialDirectory) -> None:
        self.directory, self.record = directory, directory.read_record()
        self.config = create_schema().create_config(dict(flatten_config(self.record.config)))
        self.task = create_task(self.record.classes)

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    @functools.cached_property
    def clips(self) -> list[ClipRecord]:
        """The clips, each with the current location of its `file` if the project has moved."""
        clips = self.directory.read_clips()
        indices = [index for index, clip in enumerate(clips) if clip.file]
        digests = None if self.record.dimensions else [clips[index].audio for index in indices]
        paths = relocate_files(self.directory.run_directory, [str(clips[index].file) for index in indices], digests)
        for index, path in zip(indices, paths, strict=True):
            if path != clips[index].file:
                clips[index] = clips[index]._replace(file=path)
        return clips

    @property
    def input_files(self) -> list[str]:
        """The current paths of the manifest and the other files that the config names."""
        return relocate_files(self.directory.run_directory, self.record.input_files)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The clips' encoded labels."""
        return self.task.encode_labels([clip.label for clip in self.clips])

    @functools.cached_property
    def splits(self) -> np.ndarray:
        return np.array([clip.split for clip in self.clips])

    @functools.cached_property
    def groups(self) -> np.ndarray:
        return np.array(list_groups(self.clips))

    @functools.cached_property
    def verified_mask(self) -> np.ndarray:
        return np.array([clip.verified for clip in self.clips])

    @functools.cached_property
    def time_columns(self) -> list[str]:
        """`start_s` and `end_s` if any clip is a time range, else empty."""
        return ["start_s", "end_s"] * any((clip.start_s, clip.end_s) != (None, None) for clip in self.clips)

    def select_seeds(self, seeds: Seeds = None) -> list[SeedDirectory]:
        """Returns the directories of `seeds`: by default the finished ones or, if none, those with a checkpoint."""
        started = {
            directory.seed: directory
            for directory in self.directory.list_seeds()
            if checkpoints.list_positions(directory) or directory.is_finished()
        }
        if not started:
            raise InputError(f"{self.directory.path} has no checkpoint yet.")
        if seeds is None:
            finished = [directory for directory in started.values() if directory.is_finished()]
            running = [directory for directory in started.values() if not directory.failure_path.exists()]
            return finished or running or list(started.values())
        requested = list(dict.fromkeys(seeds)) if isinstance(seeds, Iterable) else [seeds]
        if not requested or set(requested) - started.keys():
            raise InputError(f"{self.directory.path} has the seeds {list(started)}, but {requested} were requested.")
        return [started[seed] for seed in requested]

    def select_finished_seeds(self, seeds: Seeds = None) -> list[SeedDirectory]:
        """Like `select_seeds`, but raises an `InputError` if one of them has not finished."""
        directories = self.select_seeds(seeds)
        if unfinished := [directory.path for directory in directories if not directory.is_finished()]:
            raise InputError(f"{unfinished[0]} has not finished, and this needs its final outputs.")
        return directories

    def read_checkpoint(self, seed: int | None = None) -> checkpoints.Checkpoint:
        """Returns the latest intact checkpoint of `seed`, by default of the first seed."""
        directory = self.select_seeds(seed)[0]
        if directory.is_finished():
            return checkpoints.read_final_checkpoint(directory)
        last_error: Exception = InputError(f"{directory.path} has no checkpoint.")
        # Training may delete a checkpoint between listing and reading, so the directory is listed twice.
        for position in (position for _ in range(2) for position in checkpoints.list_positions(directory)):
            try:
                return checkpoints.read_checkpoint(directory, position)
            except (InputError, FileNotFoundError) as error:
                last_error = error
        raise last_error
