"""Chooses the front end and the safe augmentations from a sample of the training clips. See docs/robust.md."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from noisy_sed import limits
from noisy_sed.audio.clicks import remove_clicks
from noisy_sed.audio.excerpt import compute_time_scale
from noisy_sed.clips import list_groups
from noisy_sed.concurrency import map_concurrently
from noisy_sed.data.audio_sample import (
    PASSBAND_FRACTION,
    Excerpt,
    find_confounding_rate,
    find_ultrasonic_classes,
    has_click_class,
)
from noisy_sed.features import descriptors, multi_resolution
from noisy_sed.features.base import DEFAULT_LOUDNESS_EXPONENT
from noisy_sed.features.multi_resolution import FINE_FREQUENCY, FINE_TIME, MEDIUM, Resolution
from noisy_sed.features.spectrogram import Frontend
from noisy_sed.label_quality.comparison import RepresentationScorer, is_better
from noisy_sed.label_quality.feature_space import FeatureNormaliser

logger = logging.getLogger(__name__)

MAX_CLIPS = 800
_RATES_HZ = (192000, 96000, 32000, 16000, 8000, 4000, 2000, 1000)
_PREFERRED_RATE_HZ = 16000  # most recorders reach it, so the model suits new files
_MIN_RATE_STEP, _MIN_RATE_PER_LOW_HZ = 1.4, 2.5
_LOW_CUT_FRACTION = 1 / 32  # of the sample rate
_WEAK_EVIDENCE, _STRONG_EVIDENCE = 0.5, 2.0  # in standard errors
SHIFT_FRACTIONS = (1 / 16, 1 / 32)  # of the bands
_MIN_SHIFTED_SCORE_FRACTION = 0.6
GAIN_DB, _ABSOLUTE_LEVEL_GAIN_DB = 10.0, 2.0
_LEVEL_WEIGHT, _MIN_LEVEL_SCORE_RATIO = 0.2, 1.3
_BRIEF_EVENT_EXPONENT, _LONG_CLIP_S = 1.0, 8.0

# The network's resolution for each of the descriptors', and its longest patch in frames.
_NETWORK_INPUTS = {
    MEDIUM: (Resolution(0.04, 0.02, 64), 96),
    FINE_TIME: (Resolution(0.016, 0.01, 48), 128),
    FINE_FREQUENCY: (Resolution(0.128, 0.04, 128), 48),
}
_MIN_PATCH_FRAMES, _PATCH_FRAME_MULTIPLE = 32, 16
_SHORT_CLIP_FRACTION = 0.5  # of the longest patch


class FrontendSearch:
    """Each choice keeps its default unless an alternative predicts the labels significantly better.

    Args:
      excerpts: Of training clips.
      fixed: The keys that the user has set, by dotted key. The other choices take them as given.
    """

    def __init__(self, excerpts: Sequence[Excerpt], fixed: Mapping[str, Any]) -> None:
        self._excerpts, self._fixed, clips = excerpts, fixed, [excerpt.clip for excerpt in excerpts]
        self._scorer = RepresentationScorer(np.array([clip.label for clip in clips]), list_groups(clips))
        self._get_cached_representation = functools.cache(self._compute_representation)

    def choose_settings(self) -> dict[str, Any]:
        """Returns a value for each key that can be fitted, by dotted key."""
        settings = dict(self._fixed)
        if settings.setdefault("features.remove_clicks", not has_click_class(self._excerpts)):
            for excerpt in self._excerpts:
                remove_clicks(excerpt.samples)
        choices = (
            ("frontend.sample_rate_hz", self._choose_rate),
            ("frontend.low_hz", self._choose_low_cut),
            ("features.loudness_exponent", self._choose_loudness_exponent),
            ("features.normalise_level", self._is_level_irrelevant),
        )
        for key, choose in tqdm(choices, "Fitting settings", unit="key", leave=False, disable=None):
            if key not in settings:
                settings[key] = choose(settings)
        settings.setdefault(
            "augment.gain_db", GAIN_DB if settings["features.normalise_level"] else _ABSOLUTE_LEVEL_GAIN_DB
        )
        resolution = self._choose_resolution(settings)
        if not (shift := self._choose_shift(settings, resolution)):  # the classes differ in pitch
            resolution = FINE_FREQUENCY
        duration_s = float(np.quantile([excerpt.duration_s for excerpt in self._excerpts], 0.75))
        settings = derive_network_input(settings, resolution, duration_s)
        return settings | {"augment.shift_bands": round(shift * settings["frontend.bands"])}

    def _choose_rate(self, settings: Mapping[str, Any]) -> int:
        max_rate_hz = int(np.quantile([excerpt.rate_hz for excerpt in self._excerpts], 0.5, method="higher"))
        if confounding_hz := find_confounding_rate(self._excerpts):
            max_rate_hz = int(PASSBAND_FRACTION * confounding_hz)
            logger.warning(
                f"some classes were recorded at {confounding_hz:,} Hz and others at higher rates, so only frequencies "
                f"below {max_rate_hz // 2:,} Hz are used. config.frontend.sample_rate_hz overrides this."
            )
        min_rate_hz, max_rate_hz = limit_sample_rate(0, settings), limit_sample_rate(max_rate_hz, settings)
        rates_hz = [max_rate_hz, *(hz for hz in _RATES_HZ if min_rate_hz <= hz <= max_rate_hz / _MIN_RATE_STEP)]
        best_hz = min(rates_hz, key=lambda hz: abs(np.log(hz / _PREFERRED_RATE_HZ)))
        while best_hz < max_rate_hz and find_ultrasonic_classes(self._excerpts, best_hz):
            best_hz = rates_hz[rates_hz.index(best_hz) - 1]
        descending_hz = rates_hz[rates_hz.index(best_hz) :]

        def score_rate(rate_hz: int) -> np.ndarray:
            return self._score_clips(MEDIUM, {**settings, "frontend.sample_rate_hz": rate_hz})

        for rate_hz in reversed(rates_hz[: rates_hz.index(best_hz)]):  # a higher rate loses no information
            best_hz = rate_hz if is_better(score_rate(rate_hz), score_rate(best_hz), _WEAK_EVIDENCE) else best_hz
        chosen_hz = best_hz
        for previous_hz, rate_hz in itertools.pairwise(descending_hz):
            if find_ultrasonic_classes(self._excerpts, previous_hz):
                break
            if is_better(score_rate(best_hz), score_rate(rate_hz), _WEAK_EVIDENCE):
                break
            if is_better(score_rate(rate_hz), score_rate(best_hz), _WEAK_EVIDENCE):
                best_hz, chosen_hz = rate_hz, previous_hz  # an octave above the best, in case that was chance
        return chosen_hz

    def _choose_low_cut(self, settings: Mapping[str, Any]) -> float:
        low_hz = _LOW_CUT_FRACTION * min(
            settings["frontend.sample_rate_hz"], 2 * (settings.get("frontend.high_hz") or np.inf)
        )
        scores = self._score_clips(MEDIUM, {**settings, "frontend.low_hz": low_hz})
        return low_hz if is_better(scores, self._score_clips(MEDIUM, settings), _STRONG_EVIDENCE) else 0.0

    def _choose_loudness_exponent(self, settings: Mapping[str, Any]) -> float:
        """In a long clip the background outweighs a brief event, so there the high exponent is the default."""
        default, alternative = DEFAULT_LOUDNESS_EXPONENT, _BRIEF_EVENT_EXPONENT
        long_clip_s = _LONG_CLIP_S * compute_time_scale(settings["frontend.sample_rate_hz"])
        if np.median([excerpt.duration_s for excerpt in self._excerpts]) > long_clip_s:
            default, alternative = alternative, default
        scores = (
            self._score_clips(MEDIUM, {**settings, "features.loudness_exponent": value})
            for value in (alternative, default)
        )
        return alternative if is_better(next(scores), next(scores), _STRONG_EVIDENCE) else default

    def _is_level_irrelevant(self, settings: Mapping[str, Any]) -> bool:
        """A model that uses the level fails at another recording gain, so the level must add much."""
        vectors, scores = self._get_representation(MEDIUM, settings)
        levels = np.stack([multi_resolution.compute_levels(excerpt.samples) for excerpt in self._excerpts])
        levels = FeatureNormaliser.fit(levels).transform(levels)
        combined = np.hstack([vectors * (1 - _LEVEL_WEIGHT) ** 0.5, levels * _LEVEL_WEIGHT**0.5])
        return not is_better(
            self._scorer.compute_clip_scores(combined), _MIN_LEVEL_SCORE_RATIO * scores, _STRONG_EVIDENCE
        )

    def _choose_resolution(self, settings: Mapping[str, Any]) -> Resolution:
        best = MEDIUM
        for resolution in (FINE_TIME, FINE_FREQUENCY):
            if is_better(self._score_clips(resolution, settings), self._score_clips(best, settings), _STRONG_EVIDENCE):
                best = resolution
        return best

    def _choose_shift(self, settings: Mapping[str, Any], resolution: Resolution) -> float:
        """Returns the largest random frequency shift that leaves the labels predictable."""
        if not is_better(scores := self._score_clips(resolution, settings), 0 * scores, _WEAK_EVIDENCE):
            return SHIFT_FRACTIONS[0]  # nothing is predictable, so there is no evidence against a shift
        min_score = _MIN_SHIFTED_SCORE_FRACTION * scores.sum()
        for shift in SHIFT_FRACTIONS:
            if self._get_representation(resolution, settings, shift)[1].sum() >= min_score:
                return shift
        return 0.0

    def _score_clips(self, resolution: Resolution, settings: Mapping[str, Any]) -> np.ndarray:
        return self._get_representation(resolution, settings)[1]

    def _get_representation(
        self, resolution: Resolution, settings: Mapping[str, Any], shift: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        frontend = resolution.create_frontend(
            settings["frontend.sample_rate_hz"], settings.get("frontend.low_hz", 0.0), settings.get("frontend.high_hz")
        )
        return self._get_cached_representation(
            frontend, settings.get("features.loudness_exponent", DEFAULT_LOUDNESS_EXPONENT), shift
        )

    def _compute_representation(
        self, frontend: Frontend, exponent: float, shift: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the unit vectors and scores of the descriptors or of the mean spectra, whichever predict better."""
        fractions = np.random.default_rng(0).uniform(-shift, shift, len(self._excerpts))
        shifts = np.rint(fractions * frontend.bands).astype(int)

        def compute_blocks(index: int) -> tuple[np.ndarray, np.ndarray]:
            _, samples, rate_hz, _ = self._excerpts[index]
            spectrogram = multi_resolution.compute_spectrogram(samples, rate_hz, frontend)
            spectrogram = spectrogram.take(np.arange(frontend.bands) + shifts[index], 1, mode="clip")
            return (
                descriptors.compute_descriptors(spectrogram, loudness_exponent=exponent),
                descriptors.compute_mean_spectrum(spectrogram, exponent),
            )

        rows = (row for _, row in map_concurrently(compute_blocks, range(len(shifts)), {}, is_cpu_bound=True))
        blocks = [
            FeatureNormaliser.fit(block, damped=True).transform(block)
            for block in map(np.stack, zip(*rows, strict=True))
        ]
        return max(
            ((block, self._scorer.compute_clip_scores(block)) for block in blocks), key=lambda pair: pair[1].sum()
        )


def limit_sample_rate(rate_hz: float, settings: Mapping[str, Any]) -> int:
    """Returns the valid rate nearest to `rate_hz` that covers the frequencies in `settings`, with little to spare."""
    if high_hz := settings.get("frontend.high_hz"):
        rate_hz = 2 * high_hz / PASSBAND_FRACTION
    return int(
        np.clip(max(rate_hz, _MIN_RATE_PER_LOW_HZ * settings.get("frontend.low_hz", 0)), *limits.FEATURE_RATE_RANGE_HZ)
    )


def derive_network_input(
    settings: Mapping[str, Any], resolution: Resolution = MEDIUM, duration_s: float = np.inf
) -> dict[str, Any]:
    """Adds each missing key of the spectrogram and the patches to `settings`, which have the sample rate.

    Args:
      settings: By dotted key.
      resolution: The one that predicts the labels best.
      duration_s: The length of most clips. Shorter clips than a patch get a shorter hop, and then fewer frames.
    """
    settings, (resolution, max_frames) = dict(settings), _NETWORK_INPUTS[resolution]
    frontend = resolution.create_frontend(settings["frontend.sample_rate_hz"])
    window = min(frontend.window_samples, settings.get("frontend.fft_samples", np.inf))
    window = settings.setdefault("frontend.window_samples", window)
    settings.setdefault("frontend.fft_samples", multi_resolution.compute_fft_size(window))
    settings.setdefault("frontend.bands", frontend.bands)
    duration_samples = duration_s * frontend.sample_rate_hz
    is_short = duration_samples < _SHORT_CLIP_FRACTION * max_frames * frontend.hop_samples
    hop = settings.setdefault("frontend.hop_samples", min(frontend.hop_samples // (1 + is_short), window))
    frames = _PATCH_FRAME_MULTIPLE * np.ceil(duration_samples / hop / _PATCH_FRAME_MULTIPLE)
    frames = settings.setdefault("patches.frames", int(np.clip(frames, _MIN_PATCH_FRAMES, max_frames)))
    settings.setdefault("patches.hop_frames", frames // 2)
    return settings
