"""Synthetic sounds with known label noise, written to the cache as WAV files and a manifest."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile

from noisy_sed.clips import Source
from noisy_sed.data.sources import SourceOptions
from noisy_sed.data.sources.manifest import read_manifest
from noisy_sed.io import files, tables

NAME = "demo (synthetic)"
LOW_NOISE_CLASSES = ("beeps", "clicks", "hum", "siren")
_DIRECTORY_NAME = "demo_1"  # change it whenever the audio changes, to invalidate existing caches
_RATE_HZ = 44100
_TIME_S = np.arange(2 * _RATE_HZ) / _RATE_HZ
_TRAIN_CLIP_COUNT, _TEST_CLIP_COUNT = 48, 20  # per class
# Flipped training labels per class. As many clips are out of vocabulary, so 29% of all training labels are wrong.
_FLIPPED_CLIP_COUNTS = {"low noise": 4, "high noise": 10}


def _generate_tone(frequency_hz: np.ndarray | float, harmonic_count: int = 1) -> np.ndarray:
    phase = (2 * np.pi * (np.cumsum(np.broadcast_to(frequency_hz, _TIME_S.shape)) / _RATE_HZ % 1)).astype(np.float32)
    return np.sum([np.sin(k * phase) / k for k in range(1, harmonic_count + 1)], 0)


def _generate_noise(rng: np.random.Generator, centre_hz: float, bandwidth_octaves: float) -> np.ndarray:
    distance = np.log2(np.maximum(np.fft.rfftfreq(len(_TIME_S), 1 / _RATE_HZ), 1) / centre_hz) / bandwidth_octaves
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(len(_TIME_S))) * np.exp(-(distance**2)))


def _generate_ramp(rng: np.random.Generator, min_hz: float, max_hz: float) -> np.ndarray:
    """Returns a sawtooth from 0 to 1, with a random frequency and phase."""
    return (_TIME_S * rng.uniform(min_hz, max_hz) + rng.random()) % 1


def _generate_sine(rng: np.random.Generator, min_hz: float, max_hz: float) -> np.ndarray:
    return np.sin(2 * np.pi * _generate_ramp(rng, min_hz, max_hz))


_CLASS_SOUNDS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "beeps": lambda rng: _generate_tone(rng.uniform(2000, 3500)) * (_generate_ramp(rng, 3, 5) < 0.5),
    "bell": lambda rng: (
        (_generate_tone(frequency_hz := rng.uniform(400, 700)) + _generate_tone(2.76 * frequency_hz))
        * np.exp(-6 * _generate_ramp(rng, 0.8, 1.5))
    ),
    "chirps": lambda rng: (
        _generate_tone(rng.uniform(3000, 4500) * 2 ** (ramp := _generate_ramp(rng, 2, 4))) * (ramp < 0.7)
    ),
    "clicks": lambda rng: _generate_noise(rng, rng.uniform(2000, 5000), 3) * np.exp(-30 * _generate_ramp(rng, 4, 9)),
    "hiss": lambda rng: _generate_noise(rng, rng.uniform(6000, 11000), 0.6),
    "hum": lambda rng: _generate_tone(rng.uniform(90, 160), 8),
    "rumble": lambda rng: _generate_noise(rng, rng.uniform(100, 250), 1) * (1.3 + _generate_sine(rng, 0.5, 2)),
    "siren": lambda rng: _generate_tone(rng.uniform(800, 1200) * 1.35 ** _generate_sine(rng, 1, 2.5), 3),
}
_OUT_OF_VOCABULARY_SOUNDS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "buzzer": lambda rng: _generate_tone(rng.uniform(250, 500), 14) * (_generate_ramp(rng, 1, 2) < 0.7),
    "rattle": lambda rng: _generate_noise(rng, rng.uniform(600, 2500), 0.4) * (_generate_ramp(rng, 10, 16) < 0.5),
    "whistle": lambda rng: _generate_tone(rng.uniform(5000, 12000) * 1.02 ** _generate_sine(rng, 4, 8)),
    "wind": lambda rng: _generate_noise(rng, rng.uniform(500, 1500), 1) * (1.2 + _generate_sine(rng, 0.3, 0.8)),
}


def _sample_clip_labels(rng: np.random.Generator) -> Iterator[tuple[str, str, str, str]]:
    """Yields each clip's label, split, true label and noise type."""
    for label in _CLASS_SOUNDS:
        flipped_count = _FLIPPED_CLIP_COUNTS["low noise" if label in LOW_NOISE_CLASSES else "high noise"]
        for _ in range(flipped_count):
            yield label, "train", str(rng.choice([name for name in _CLASS_SOUNDS if name != label])), "flipped"
            yield label, "train", str(rng.choice(list(_OUT_OF_VOCABULARY_SOUNDS))), "out_of_vocabulary"
        yield from [(label, "train", label, "clean")] * (_TRAIN_CLIP_COUNT - 2 * flipped_count)
        yield from [(label, "test", label, "clean")] * _TEST_CLIP_COUNT


def get_demo_directory(cache_directory: Path) -> Path:
    """Returns the directory of `audio/`, `manifest.csv` and `truth.csv`, which has each clip's true label."""
    return cache_directory / _DIRECTORY_NAME


def read_demo(_location: str, options: SourceOptions) -> Source:
    """Returns the demo data set. The first call writes it to `options.cache_directory`."""
    manifest_path = get_demo_directory(options.cache_directory) / "manifest.csv"
    if not manifest_path.exists():
        _write_dataset(manifest_path)
    return Source(NAME, read_manifest(manifest_path), LOW_NOISE_CLASSES, is_benchmark=True)  # its clips are independent


def _write_dataset(manifest_path: Path) -> None:
    rng = np.random.default_rng(0)
    manifest_rows, truth_rows = [], []
    for clip_index, (label, split, true_label, noise_type) in enumerate(list(_sample_clip_labels(rng))):
        event = (_CLASS_SOUNDS | _OUT_OF_VOCABULARY_SOUNDS)[true_label](rng)
        background = _generate_noise(rng, rng.uniform(300, 3000), 4)
        mixture = event / event.std() + background / background.std() * 10 ** (-rng.uniform(5, 25) / 20)
        path = f"audio/{clip_index:03}.wav"
        with files.write_atomically(manifest_path.parent / path) as temporary_path:
            soundfile.write(temporary_path, 0.9 * mixture / abs(mixture).max(), _RATE_HZ)
        manifest_rows.append((path, label, split))
        truth_rows.append((path, true_label, noise_type))
    tables.write_rows(manifest_path.with_name("truth.csv"), ("path", "true_label", "kind"), truth_rows)
    tables.write_rows(manifest_path, ("path", "label", "split"), manifest_rows)  # last: it marks the data set complete
