"""The settings that robust.py fits to generated audio, whose classes differ in one known way."""

import dataclasses

import numpy as np
import pytest
import soxr
from noisy_sed.configs import robust

from noisy_sed.clips import Clip, InMemoryAudio, Source
from noisy_sed.config import automatic, train_defaults


def create_source(generate_samples, class_count=3, clips_per_class=10):
    """`generate_samples(label, rng)` returns a clip's samples and sample rate."""
    rng, labels = np.random.default_rng(0), np.arange(class_count * clips_per_class) % class_count
    recordings = (generate_samples(label, rng) for label in labels)
    clips = [
        Clip(str(index), InMemoryAudio(str(index), lambda recording=recording: recording), str(labels[index]))
        for index, recording in enumerate(recordings)
    ]
    return Source("generated", clips)


def generate_tone(hz, rate_hz, rng, seconds=0.5):
    phases = 2 * np.pi * hz * np.arange(int(seconds * rate_hz)) / rate_hz
    return rng.uniform(0.1, 0.5) * np.sin(phases) + rng.normal(0, 0.01, len(phases)), rate_hz


def fit_config(source, changes=None):
    config = robust.get_config()
    config.update_from_flattened_dict(changes or {})
    return automatic.apply_settings(config, automatic.fit_settings(config, source))


def generate_distant_tone(label, rng):
    return generate_tone(300 * 3**label * rng.uniform(0.9, 1.1), 8000, rng)


def test_distant_pitches_keep_augmentation_and_level_normalisation():
    config = fit_config(create_source(generate_distant_tone))
    assert not automatic.list_automatic_keys(config)
    assert config.frontend.sample_rate_hz == 8000
    assert config.augment.shift_bands > 0
    assert config.features.normalise_level
    assert config.patches.frames * config.frontend.hop_samples / 8000 == pytest.approx(0.5, abs=0.2)


def test_semitones_disable_frequency_shift():
    source = create_source(lambda label, rng: generate_tone(440 * 2 ** (label / 12), 8000, rng), 5)
    assert fit_config(source).augment.shift_bands == 0


def test_classes_that_differ_in_level_disable_normalisation():
    source = create_source(lambda label, rng: (rng.normal(0, 0.1 ** (1 + label), 4000), 8000), 2, 15)
    config = fit_config(source)
    assert not config.features.normalise_level
    assert config.augment.gain_db < 5


def test_ultrasound_of_every_class_is_kept():
    source = create_source(lambda label, rng: generate_tone((33e3, 45e3, 55e3)[label], 256000, rng, 0.05))
    assert fit_config(source).frontend.sample_rate_hz > 110000


@pytest.mark.parametrize("is_upsampled", [False, True])
def test_bandwidth_of_one_class_is_hidden(is_upsampled):
    def generate_noise(label, rng):
        if label:
            return rng.normal(0, 0.1, 8000), 16000
        samples = rng.normal(0, 0.1, 4000)
        return (soxr.resample(samples, 8000, 16000), 16000) if is_upsampled else (samples, 8000)

    assert fit_config(create_source(generate_noise)).frontend.sample_rate_hz <= 7200


def test_one_file_with_low_rate_in_rare_class_does_not_limit_the_others():
    source = create_source(lambda label, rng: generate_tone(5000 + 1000 * label, 16000, rng), 2, 20)
    source.clips[:3] = [dataclasses.replace(clip, label="rare") for clip in source.clips[:3]]
    source.clips[0] = dataclasses.replace(source.clips[0], audio=InMemoryAudio("low", lambda: (np.ones(99), 8000)))
    assert fit_config(source).frontend.sample_rate_hz == 16000


@pytest.mark.parametrize(("click_probabilities", "expected"), [((0.1, 0.1), True), ((0, 1), False)])
def test_clicks_are_removed_unless_they_define_a_class(click_probabilities, expected):
    def generate_clicks(label, rng):
        samples = rng.normal(0, 0.01, 4000)
        samples[1000:1004] += rng.random() < click_probabilities[label]
        return samples, 8000

    assert fit_config(create_source(generate_clicks, 2)).features.remove_clicks == expected


def test_explicit_frequency_range_sets_the_rate():
    config = fit_config(create_source(generate_distant_tone, clips_per_class=3), {"frontend.high_hz": 900.0})
    assert config.frontend.sample_rate_hz == 2000


def test_long_clips_are_weighted_towards_brief_events():
    def generate_event(label, rng):
        samples = rng.normal(0, 0.03, 80000)
        samples[rng.integers(70000) :][:4000] += generate_distant_tone(label, rng)[0]
        return samples, 8000

    config = fit_config(create_source(generate_event, clips_per_class=4), {"frontend.sample_rate_hz": 8000})
    assert config.features.loudness_exponent == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"frontend.fft_samples": 64, "patches.frames": 20, "augment.shift_bands": 9},
        {"frontend.high_hz": 5000.0, "frontend.window_samples": 3000, "features.normalise_level": False},
    ],
)
def test_explicit_keys_are_kept_and_others_agree_with_them(changes):
    config = fit_config(create_source(generate_distant_tone, clips_per_class=3), changes)
    assert {key: config[key] for key in changes} == changes


def test_validation_and_test_clips_are_not_read():
    source = create_source(generate_distant_tone)
    unreadable = InMemoryAudio("held out", lambda: pytest.fail("a held-out clip was read"))
    source.clips.extend(Clip(split, unreadable, "0", split) for split in ("validation", "test"))
    assert fit_config(source).frontend.sample_rate_hz == 8000


@pytest.mark.parametrize(("is_paper_dataset", "expected"), [(True, (2.22e-16, 1)), (False, (1e-6, 0.2))])
def test_published_settings_apply_only_to_fsdnoisy18k(is_paper_dataset, expected):
    source = Source("name", [], is_paper_dataset=is_paper_dataset)
    config = automatic.apply_settings(train_defaults(), automatic.derive_provisional_settings(train_defaults(), source))
    assert (config.frontend.power_floor, config.model.init_scale) == expected
