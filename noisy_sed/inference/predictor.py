"""Applies a trained model to new files, in bounded memory."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from noisy_sed.clips import Clip
from noisy_sed.concurrency import raise_read_errors
from noisy_sed.data.diagnostics import find_low_sample_rates
from noisy_sed.data.sources import read_unlabelled_clips
from noisy_sed.data.sources.manifest import ManifestOptions
from noisy_sed.errors import InputError
from noisy_sed.features.base import ClipFeatures
from noisy_sed.features.precomputed import read_embedding_clips
from noisy_sed.inference.rejection import DEFAULT_DETECTOR
from noisy_sed.inference.trained_model import EnsembleOutputs, TrainedModel
from noisy_sed.inference.unknown import UnknownDecider, refit_rejector
from noisy_sed.io import files
from noisy_sed.runs.stored_trial import Seeds, StoredTrial, Which

logger = logging.getLogger(__name__)

AudioPath = str | os.PathLike[str]

_FRAMES_PER_CHUNK = 2**16
_MIN_FRAMES_PER_CLIP = 16  # bounds the number of one-vector clips in a chunk


class PredictionChunk(NamedTuple):
    """Consecutive clips, with their outputs."""

    clips: list[Clip]
    outputs: EnsembleOutputs
    detection_outputs: EnsembleOutputs  # the input of `UnknownDecider`
    unusable_mask: np.ndarray  # silence, or audio that lacks the model's highest octave


class Timeline(NamedTuple):
    """One file's features, and the probabilities of its patches."""

    log_mel: np.ndarray  # [frame_count, size]; log10 power with the default extractor
    frame_s: float
    start_s: np.ndarray  # [patch_count]
    end_s: np.ndarray  # [patch_count]
    probabilities: np.ndarray  # [patch_count, class_count], the mean over the seeds


class Predictor:
    """Loads the `which` weights of `seeds` of `trial` into `model`, which is from `TrainedModel.from_trial`."""

    def __init__(self, trial: StoredTrial, model: TrainedModel, seeds: Seeds = None, which: Which = "last") -> None:
        self.trial, self._seed_directories = trial, trial.select_seeds(seeds)
        self.model = model.load_seeds(trial, self._seed_directories, which)
        self._which = which

    def list_clips(self, path: AudioPath, options: ManifestOptions | None = None) -> list[Clip]:
        """Returns the clips of a file, directory or manifest; for a run on embeddings, of a vector file.

        A manifest is read with `options`, and otherwise with those of the run's column names that it has.
        """
        extractor, name = self.model.extractor, os.fspath(path)
        if not extractor.reads_audio:
            return read_embedding_clips(name, extractor.spec.size)
        run_columns = self.trial.config.data.columns.to_dict()
        return read_unlabelled_clips(name, (options or ManifestOptions())._replace(default_columns=run_columns))

    def create_unknown_decider(self, detector: str | None, false_rejection: float) -> UnknownDecider:
        """Returns a decider at the rate `false_rejection`. A `detector` other than the stored one is fitted now."""
        rejectors, detector = self._detection_model.rejectors, detector or DEFAULT_DETECTOR
        if not self.model.rejectors and self.trial.config.predict.kernel_share:
            logger.warning("the kernel classifier is not used, since it needs the last weights of finished seeds.")
        # Seeds that finished under different format versions have different scores.
        has_mixed_versions = len({len(rejector.neighbour_mask) for rejector in rejectors}) > 1
        if not rejectors:
            logger.warning("only silence can be unknown, since detectors need finished seeds.")
        elif detector != DEFAULT_DETECTOR or has_mixed_versions:
            rejectors = [refit_rejector(detector, self.trial, directory) for directory in self._seed_directories]
        return UnknownDecider(rejectors, false_rejection)

    def predict_chunks(self, clips: Iterable[Clip], errors: dict[Any, str]) -> Iterator[PredictionChunk]:
        """Yields the outputs for `clips`, and decodes concurrently. Unreadable clips are added to `errors`."""
        chunk, frame_count, rates_hz = [], 0, {}
        for clip, features in self.model.extractor.extract_all(clips, errors, get_size=_get_file_size):
            rates_hz[clip.path] = features.source_rate_hz
            chunk.append((clip, features))
            if (frame_count := frame_count + max(len(features.values), _MIN_FRAMES_PER_CLIP)) >= _FRAMES_PER_CHUNK:
                yield self._predict_chunk(chunk)
                chunk, frame_count = [], 0
        if chunk:
            yield self._predict_chunk(chunk)
        for message in find_low_sample_rates(rates_hz, self.trial.record.usual_rate_hz):
            logger.warning(message)
        if (max_rate_hz := self._max_unusable_rate_hz) >= min(rates_hz.values(), default=math.inf):
            logger.warning(f"clips with a sample rate of at most {max_rate_hz:,.0f} Hz are unknown.")

    def compute_embeddings(self, paths: Iterable[AudioPath]) -> np.ndarray:
        """Returns the first seed's embeddings of the clips of `paths`, shape `[clip_count, size]`."""
        errors: dict[Clip, str] = {}
        clips = [clip for path in paths for clip in self.list_clips(path)]
        embeddings = [chunk.outputs.clip_outputs[0].embeddings for chunk in self.predict_chunks(clips, errors)]
        raise_read_errors(errors)
        return np.concatenate(embeddings)

    def compute_timeline(self, path: AudioPath) -> Timeline:
        """Returns the timeline of the audio file `path`, from the network alone."""
        extractor = self.model.extractor
        if (frame_s := extractor.spec.frame_s) is None:
            raise InputError(
                f"{self.trial.directory.run_directory} was trained on embeddings, which have no time axis."
            )
        values = extractor.extract_features(Clip(os.fspath(path), files.expand_local_path(path))).values
        patches, seed_outputs = self.model.evaluate_patches([values])
        probabilities = [
            self.model.task.compute_probabilities(outputs.logits.astype(float)) for outputs in seed_outputs
        ]
        start_s, end_s = patches.start_frames * frame_s, (patches.start_frames + extractor.patch_frames) * frame_s
        return Timeline(extractor.spec.decode_values(values), frame_s, start_s, end_s, np.mean(probabilities, 0))

    def _predict_chunk(self, chunk: list[tuple[Clip, ClipFeatures]]) -> PredictionChunk:
        clips, features = zip(*chunk, strict=True)
        unusable_mask = np.array([self.model.extractor.is_silent(clip.values) for clip in features])
        unusable_mask |= np.array([clip.source_rate_hz for clip in features]) <= self._max_unusable_rate_hz
        outputs, detection_model = self.model.compute_outputs(features), self._detection_model
        detection_outputs = outputs if detection_model is self.model else detection_model.compute_outputs(features)
        return PredictionChunk(list(clips), outputs, detection_outputs, unusable_mask)

    @functools.cached_property
    def _max_unusable_rate_hz(self) -> float:
        """The rate at which audio lacks an octave that the model uses. The label changes, but not the outlier score."""
        if not self.model.extractor.reads_audio:
            return -math.inf
        return min(self.trial.record.usual_rate_hz / 2, self.trial.config.frontend.high_hz or math.inf)

    @functools.cached_property
    def _detection_model(self) -> TrainedModel:
        """The model that decides "unknown". Detectors are fitted and calibrated with the last weights."""
        if self._which == "last" or not all(directory.is_finished() for directory in self._seed_directories):
            return self.model
        return self.model.load_seeds(self.trial, self._seed_directories)


def _get_file_size(clip: Clip) -> int:
    """Returns the bytes of a file that is decoded to its end, which limits how many are decoded at once."""
    with contextlib.suppress(OSError):
        return clip.audio.stat().st_size if isinstance(clip.audio, Path) and clip.end_s is clip.vector is None else 0
    return 0
