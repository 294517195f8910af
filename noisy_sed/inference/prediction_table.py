"""The table that `predict` writes."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from noisy_sed.audio.windows import load_window_audio, split_into_windows
from noisy_sed.clips import Clip
from noisy_sed.concurrency import map_concurrently, raise_read_errors
from noisy_sed.data.sources.manifest import ManifestOptions
from noisy_sed.data.sources.manifest.columns import ROLES
from noisy_sed.errors import InputError
from noisy_sed.inference.predictor import AudioPath, Predictor
from noisy_sed.io import overwrite

_HEADER_PATTERN = re.compile(
    rb"path(,start_s,end_s)?,label,probability,unknown,unknown_score(,label_\d+,probability_\d+)*(\n|\Z)"
)
_MIN_WINDOW_S = 0.01


@dataclasses.dataclass(frozen=True)
class PredictionOptions:
    """The options of `predict`, as flags or keywords."""

    top_k: int = 1  # the number of classes per row
    window_s: float | None = None  # gives one row per window of this length
    hop_s: float | None = None  # by default `window_s`
    false_rejection: float = 0.05  # the fraction of known sounds to call unknown
    detector: str | None = None  # by default the stored one
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of a manifest, as in `data.columns`
    audio_directory: AudioPath = ""  # of a manifest

    def __post_init__(self) -> None:
        if unknown_roles := self.columns.keys() - ROLES:
            raise InputError(
                f"config.data.columns.{min(unknown_roles)} is not a key. The roles are {', '.join(ROLES)}."
            )
        if self.top_k < 1:
            raise InputError(f"top_k must be at least 1, got {self.top_k}.")
        for name, seconds in {"window_s": self.window_s, "hop_s": self.hop_s}.items():
            if seconds is not None and not _MIN_WINDOW_S <= seconds < math.inf:
                raise InputError(f"{name} must be at least {_MIN_WINDOW_S} seconds, got {seconds}.")
        if self.hop_s and not self.window_s:
            raise InputError(f"hop_s={self.hop_s} needs window_s.")
        if not 0 < self.false_rejection < 1:
            raise InputError(f"false_rejection must be a fraction above 0 and below 1, got {self.false_rejection}.")


class PredictionTable:
    """The predictions of `predictor` for the clips of `paths`.

    Attributes:
      header: The column names.
      errors: The message of each input that could not be read so far.
    """

    def __init__(self, predictor: Predictor, paths: Iterable[AudioPath], options: PredictionOptions) -> None:
        self._predictor, self._options = predictor, options
        self.errors: dict[object, str] = {}
        clips: list[Clip] = []
        for path in paths:
            try:
                clips += predictor.list_clips(path, ManifestOptions(options.columns, options.audio_directory))
            except (InputError, OSError) as error:
                self.errors[path] = str(error)
        self._clip_lists = [clips]
        if window_s := options.window_s:
            if not predictor.model.extractor.reads_audio:
                raise InputError("window_s needs audio, but this run was trained on embeddings.")
            split_clip = functools.partial(split_into_windows, window_s=window_s, hop_s=options.hop_s or window_s)
            progress_bar = tqdm(clips, "Checking", unit="file", leave=False, disable=None)
            self._clip_lists = [windows for _, windows in map_concurrently(split_clip, progress_bar, self.errors)]
        self._has_times = bool(window_s) or any((clip.start_s, clip.end_s) != (None, None) for clip in clips)
        self._rank_count = min(options.top_k, len(predictor.trial.classes))
        lower_ranks = (f"{name}_{rank}" for rank in range(2, self._rank_count + 1) for name in ("label", "probability"))
        time_columns = ["start_s", "end_s"] * self._has_times
        self.header = ["path", *time_columns, "label", "probability", "unknown", "unknown_score", *lower_ranks]

    def generate_rows(self) -> Iterator[list[Any]]:
        """Yields a row for each readable clip."""
        predictor, clip_count = self._predictor, sum(map(len, self._clip_lists))
        decider = predictor.create_unknown_decider(self._options.detector, self._options.false_rejection)
        with tqdm(desc="Predicting", total=clip_count, unit="clip", leave=False, disable=None) as progress_bar:
            chunks = predictor.predict_chunks(self._iterate_clips(), self.errors)
            for clips, outputs, detection_outputs, unusable_mask in chunks:
                decisions = decider.decide_clips(detection_outputs, unusable_mask)
                for clip, probabilities, decision in zip(clips, outputs.probabilities.mean(0), decisions, strict=True):
                    times, cells = [clip.start_s, clip.end_s] * self._has_times, self._rank_classes(probabilities)
                    yield [clip.path, *times, *cells[:2], *decision, *cells[2:]]
                progress_bar.update(len(clips))

    def _rank_classes(self, probabilities: np.ndarray) -> list[Any]:
        classes, ranking = self._predictor.trial.classes, np.argsort(-probabilities, kind="stable")[: self._rank_count]
        return [cell for index in ranking for cell in (classes[index], round(float(probabilities[index]), 6))]

    def _iterate_clips(self) -> Iterator[Clip]:
        for clips in self._clip_lists:
            try:
                yield from load_window_audio(clips) if self._options.window_s else clips
            except InputError as error:
                self.errors[clips[0]] = str(error)


def predict_to_csv(predictor: Predictor, paths: Sequence[str], output_path: Path, options: PredictionOptions) -> None:
    """Writes a row to `output_path` for each readable clip of `paths`, and then raises for the unreadable ones."""
    overwrite.check_output_is_not_input(output_path, paths)
    overwrite.check_output_is_replaceable(output_path, _HEADER_PATTERN)
    table = PredictionTable(predictor, paths, options)
    if rows := [
        [str(cell).lower() if isinstance(cell, bool) else cell for cell in row] for row in table.generate_rows()
    ]:
        overwrite.write_rows(output_path, table.header, rows)
        print(f"Wrote {len(rows):,} predictions to {output_path}")
    raise_read_errors(table.errors)
