import numpy as np
import pytest

from noisy_sed.clips import Clip, InMemoryAudio
from noisy_sed.config.builders import create_extractor
from noisy_sed.features.base import FeatureSpec
from noisy_sed.features.multi_resolution import compute_pitch_classes
from noisy_sed.features.store import FeatureStore
from noisy_sed.features.templates import TemplateDictionary

NOISE = np.random.default_rng(0).normal(0, 0.03, 8000).astype(np.float32)


def create_clip(samples):
    return Clip("clip", InMemoryAudio(str(hash(samples.tobytes())), lambda: (samples, 8000)))


@pytest.fixture(scope="module")
def create_multi_resolution(tiny_config):
    settings = {"features.name": "multi_resolution", "features.remove_clicks": True, "frontend.power_floor": 1e-6}
    return lambda changes={}: create_extractor(tiny_config(settings | changes))


@pytest.mark.parametrize(("hz", "quarter_tones"), [(220, 0), (880, 0), (261.63, 6), (1046.5, 6), (466.16, 2)])
def test_pitch_class_is_independent_of_octave(hz, quarter_tones):
    samples = np.float32(np.sin(2 * np.pi * hz * np.arange(16000) / 16000))
    assert compute_pitch_classes(samples, 16000).reshape(2, 24).argmax(1).tolist() == [quarter_tones] * 2


def test_click_changes_neither_level_nor_descriptors(create_multi_resolution):
    clicked = NOISE.copy()
    clicked[4000:4003] = 0.99
    expected, actual = (create_multi_resolution().extract_features(create_clip(x)) for x in (NOISE, clicked))
    np.testing.assert_allclose(actual.values[:20], expected.values[:20], atol=5)
    for name, vector in expected.waveform_descriptors.items():
        assert np.median(abs(actual.waveform_descriptors[name] - vector)) < 0.01


def test_level_is_kept_only_without_normalisation(create_multi_resolution):
    extractor = create_multi_resolution({"features.normalise_level": False})
    loud, quiet = (extractor.extract_features(create_clip(gain * NOISE)) for gain in (10, 1))
    np.testing.assert_allclose(extractor.spec.decode_values(loud.values - quiet.values), 2, atol=0.01)
    np.testing.assert_allclose(loud.waveform_descriptors["level"] - quiet.waveform_descriptors["level"], 1, atol=1e-4)
    assert "level" not in create_multi_resolution().extract_features(create_clip(NOISE)).waveform_descriptors


@pytest.mark.parametrize("samples", [NOISE[:1], NOISE[:100], 0 * NOISE, 1e15 * NOISE])
def test_degenerate_clip_has_finite_descriptors_of_usual_size(create_multi_resolution, samples):
    extractor = create_multi_resolution({"features.normalise_level": False})
    usual, actual = (extractor.extract_features(create_clip(x)).waveform_descriptors for x in (NOISE, samples))
    for name, vector in actual.items():
        assert (vector.shape, vector.dtype) == (usual[name].shape, np.float32)
        assert np.isfinite(vector).all()


def test_store_returns_extracted_descriptors(create_multi_resolution, tmp_path):
    extractor, clips = create_multi_resolution(), [create_clip(NOISE), create_clip(np.cumsum(NOISE))]
    FeatureStore(tmp_path, extractor).fetch_features(clips[::-1])
    stored = FeatureStore(tmp_path, extractor).fetch_features(clips).features.waveform_descriptors
    for clip, blocks in zip(clips, stored, strict=True):
        expected = extractor.extract_features(clip).waveform_descriptors
        assert blocks.keys() == expected.keys()
        for name, vector in expected.items():
            np.testing.assert_allclose(blocks[name], vector, atol=1e-4)  # the BLAS thread count changes the rounding


def test_template_matches_identify_pattern_at_any_offset():
    rng, spec = np.random.default_rng(0), FeatureSpec(16)
    patterns, labels = np.repeat(rng.normal(size=(3, 5, 16)), 4, 1), np.arange(30) % 3
    clips = rng.normal(0, 0.1, (30, 120, 16)).astype(np.float32)
    for values, label in zip(clips, labels, strict=True):
        values[rng.integers(15, 85) :][:20] += patterns[label]
    dictionary = TemplateDictionary.fit(clips[:15], 15, spec)
    matches = np.stack([dictionary.compute_matches(values, spec) for values in clips])
    nearest_indices = np.linalg.norm(matches[15:, None] - matches[:15], axis=2).argmin(1)
    assert labels[nearest_indices].tolist() == labels[15:].tolist()
