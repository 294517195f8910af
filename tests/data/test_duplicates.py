import numpy as np
import pytest
import scipy.signal
import soundfile

from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.features import FeatureExtractor, FeatureSpec, register_feature_extractor

RATE_HZ = 16000
TIME_S = np.arange(2 * RATE_HZ) / RATE_HZ
SETTINGS = {"frontend.sample_rate_hz": RATE_HZ, "frontend.bands": 48, "frontend.hop_samples": 256}
SETTINGS |= {"frontend.window_samples": 512, "frontend.fft_samples": 512}


def create_rain(seed):
    return 0.05 * scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(seed).normal(size=len(TIME_S)))


@pytest.fixture
def find_copies(tmp_path, tiny_config):
    def build_dataset(test_samples, train_samples_by_name, changes=None):
        recordings = {"test/a/0.wav": test_samples, "validation/a/0.wav": create_rain(100)}
        recordings |= {"train/a/0.wav": create_rain(101), "train/b/0.wav": create_rain(102)}
        for name, samples in (recordings | {f"train/a/{k}": v for k, v in train_samples_by_name.items()}).items():
            (path := tmp_path / "s" / name).parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, RATE_HZ * len(samples) // len(TIME_S))
        dataset = DatasetBuilder(
            tiny_config(SETTINGS | {"data.source": str(tmp_path / "s")} | (changes or {}))
        ).build_dataset()
        return {clip.audio.name for clip in dataset.source.clips if clip.split == "copy"}

    return build_dataset


def test_reencoded_copies_of_test_clip_are_excluded(find_copies):
    rain = create_rain(0)
    copies = {"1.flac": rain, "2.mp3": rain, "3.ogg": rain, "quiet.wav": rain / 4, "stereo.aiff": np.c_[rain, rain]}
    copies["48k.wav"] = scipy.signal.resample_poly(rain, 3, 1)
    assert find_copies(rain, copies | {"other.wav": create_rain(1)}) == set(copies)


def test_same_background_with_another_event_is_no_duplicate(find_copies):
    beep = 0.2 * np.sin(2 * np.pi * 1000 * TIME_S) * (abs(TIME_S - 1.5) < 0.1)
    assert not find_copies(
        create_rain(0), {"beep.wav": create_rain(0) + beep, "late.wav": np.roll(create_rain(0), 4000)}
    )


@pytest.mark.parametrize("noise_level", [0, 0.003])
def test_similar_tones_are_no_duplicates(find_copies, noise_level):
    def create_tone(hz):
        return 0.3 * np.sin(2 * np.pi * hz * TIME_S) + np.random.default_rng(hz).normal(0, noise_level, len(TIME_S))

    assert not find_copies(create_tone(2000), {f"{hz}.wav": create_tone(hz) for hz in range(2001, 2100, 7)})


def test_coarse_custom_features_do_not_decide(find_copies, isolated_registries):
    class LengthExtractor(FeatureExtractor):
        spec, cache_key = FeatureSpec(1), "length"

        def transform_waveform(self, waveform):
            return [len(waveform)]

    register_feature_extractor("length", LengthExtractor)
    assert find_copies(create_rain(0), {"1.flac": create_rain(0)}, {"features.name": "length"}) == {"1.flac"}


def test_one_recording_in_two_classes_is_reported(find_copies, tiny_config, tmp_path):
    from noisy_sed.data.diagnostics import find_dataset_warnings

    find_copies(create_rain(0), {"1.flac": create_rain(102)})
    dataset = DatasetBuilder(tiny_config(SETTINGS | {"data.source": str(tmp_path / "s")})).build_dataset()
    (message,) = (message for message in find_dataset_warnings(dataset) if "different labels" in message)
    assert "1.flac (a)" in message
    assert "0.wav (b)" in message
