import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from noisy_sed.clips import Clip
from noisy_sed.config.train import create_schema
from noisy_sed.features import FeatureExtractor, FeatureSpec, spectrogram
from noisy_sed.features.store import FeatureStore


def create_config(band_count=16):
    frontend = {
        "sample_rate_hz": 8000,
        "window_samples": 256,
        "hop_samples": 128,
        "fft_samples": 256,
        "power_floor": 1e-6,
    }
    values = {f"frontend.{key}": value for key, value in frontend.items()}
    return create_schema().create_config(values | {"frontend.bands": band_count, "patches.frames": 16})


EXTRACTOR = spectrogram.LogMelExtractor(create_config())


class FrameExtractor(FeatureExtractor):
    """Splits the waveform into float32 frames of 5 samples, and counts its calls."""

    spec, cache_key, call_count = FeatureSpec(5, frame_s=5 / 8000), "frames", 0

    def transform_waveform(self, waveform):
        self.call_count += 1
        return np.pi * waveform[: len(waveform) // 5 * 5].reshape(-1, 5)


@pytest.fixture
def audio_paths(tmp_path, write_tone):
    return [write_tone(tmp_path / "audio" / f"{index}.wav", 300 * index, 0.3 * index) for index in (1, 2, 3)]


@pytest.fixture
def decoded_names(monkeypatch):
    """The name of each file that the log-mel extractor decodes."""
    names, decode_clip = [], spectrogram.decode_clip

    def record_decoding(clip, *options):
        names.append(clip.audio.name)
        return decode_clip(clip, *options)

    monkeypatch.setattr(spectrogram, "decode_clip", record_decoding)
    return names


@pytest.fixture
def fetch_arrays(tmp_path):
    def fetch_from_new_store(paths, extractor=EXTRACTOR, **clip_fields):
        clips = [Clip(str(path), path, **clip_fields) for path in paths]
        return FeatureStore(tmp_path / "cache", extractor).fetch_features(clips).features.arrays

    return fetch_from_new_store


def assert_features_match(arrays, paths, extractor=EXTRACTOR):
    for values, path in zip(arrays, paths, strict=True):
        assert_array_equal(values, extractor.extract_features(Clip("", path)).values, strict=True)


def test_relabelled_or_moved_audio_is_not_recomputed(fetch_arrays, audio_paths, decoded_names, tmp_path):
    fetch_arrays(audio_paths)
    moved_directory = shutil.copytree(tmp_path / "audio", tmp_path / "moved")
    arrays = fetch_arrays([moved_directory / path.name for path in audio_paths], label="other", split="test")
    assert len(decoded_names) == 3
    assert_features_match(arrays, audio_paths)


def test_only_modified_file_is_recomputed_despite_same_size_and_mtime(
    fetch_arrays, audio_paths, decoded_names, write_tone
):
    fetch_arrays(audio_paths)
    original_stat = audio_paths[1].stat()
    os.utime(write_tone(audio_paths[1], 2500, 0.6), ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    arrays = fetch_arrays(audio_paths)
    assert decoded_names[3:] == ["2.wav"]
    assert_features_match(arrays, audio_paths)


def test_cache_key_includes_frontend_settings_and_time_range(fetch_arrays, audio_paths):
    assert fetch_arrays(audio_paths)[2].shape == (57, 16)
    assert fetch_arrays(audio_paths, end_s=0.3)[2].shape == (19, 16)
    assert fetch_arrays(audio_paths, spectrogram.LogMelExtractor(create_config(band_count=8)))[2].shape == (57, 8)


def test_float32_features_are_cached_without_rounding(fetch_arrays, audio_paths):
    first_extractor, second_extractor = FrameExtractor(create_config()), FrameExtractor(create_config())
    fetch_arrays(audio_paths, first_extractor)
    arrays = fetch_arrays(audio_paths, second_extractor)
    assert first_extractor.call_count > 0
    assert second_extractor.call_count == 0
    assert (arrays[0].dtype, arrays[0].shape) == (np.float32, (480, 5))
    assert_features_match(arrays, audio_paths, first_extractor)


def test_truncated_shard_is_recomputed(fetch_arrays, audio_paths, tmp_path):
    fetch_arrays(audio_paths)
    os.truncate(next(tmp_path.glob("cache/**/*.shard")), 1001)
    assert_features_match(fetch_arrays(audio_paths), audio_paths)


@pytest.mark.parametrize("damage", [b"\0" * 40, b"\x01"])
def test_only_damaged_clip_of_shard_is_recomputed(fetch_arrays, audio_paths, decoded_names, tmp_path, damage):
    fetch_arrays(audio_paths)
    with next(tmp_path.glob("cache/**/*.shard")).open("r+b") as file:
        file.seek(-50, os.SEEK_END)
        file.write(damage)
    arrays = fetch_arrays(audio_paths)
    assert decoded_names[3:] == ["3.wav"]
    assert_features_match(arrays, audio_paths)


@pytest.mark.parametrize("intact_bytes", [0, 8192])
def test_corrupt_index_is_rebuilt(fetch_arrays, audio_paths, tmp_path, intact_bytes):
    fetch_arrays(audio_paths)
    path = next(tmp_path.glob("cache/**/index.sqlite"))
    path.write_bytes(path.read_bytes()[:intact_bytes].ljust(path.stat().st_size, b"x"))
    assert_features_match(fetch_arrays(audio_paths), audio_paths)


def test_concurrent_writers_get_correct_features(fetch_arrays, audio_paths):
    path_lists = [audio_paths, audio_paths[::-1], audio_paths[1:], audio_paths]
    with ThreadPoolExecutor(4) as pool:
        for arrays, paths in zip(pool.map(fetch_arrays, path_lists), path_lists, strict=True):
            assert_features_match(arrays, paths)


def test_all_unreadable_files_are_reported_and_readable_files_are_cached(
    fetch_arrays, audio_paths, decoded_names, tmp_path
):
    names = "missing.wav", "empty.wav", "also_empty.wav", "text.ogg", "nan.wav", "pipe.wav"
    unreadable_paths = [tmp_path / name for name in names]
    (tmp_path / "empty.wav").touch()
    (tmp_path / "also_empty.wav").touch()
    (tmp_path / "text.ogg").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 8000, "FLOAT")
    os.mkfifo(tmp_path / "pipe.wav")
    clips = [Clip(str(path), path) for path in [*unreadable_paths, *audio_paths]]
    lookup = FeatureStore(tmp_path / "cache", EXTRACTOR).fetch_features(clips)
    assert [message.partition(": ")[0] for message in lookup.errors.values()] == list(map(str, unreadable_paths))
    assert_features_match(lookup.features.arrays, audio_paths)
    assert lookup.source_rates_hz.tolist() == [8000] * 3
    decoded_names.clear()
    fetch_arrays(audio_paths)
    assert not decoded_names
