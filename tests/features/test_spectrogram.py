import jax
import librosa
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

from noisy_sed.audio import decoding
from noisy_sed.clips import Clip
from noisy_sed.config import train_defaults
from noisy_sed.data import Frontend, log_mel
from noisy_sed.features import spectrogram


def compute_librosa_log_mel(samples, frontend=Frontend()):
    power = librosa.feature.melspectrogram(
        y=np.asarray(samples, float),
        sr=frontend.sample_rate_hz,
        n_fft=frontend.fft_samples,
        hop_length=frontend.hop_samples,
        win_length=frontend.window_samples,
        window="hamming",
        pad_mode="reflect",
        n_mels=frontend.bands,
        fmin=frontend.low_hz,
        fmax=frontend.high_hz,
        norm=None,
    )
    return np.log10(power + 2.22e-16).T


@pytest.fixture
def extractor():
    config = train_defaults()
    config.frontend.power_floor = 2.22e-16
    return spectrogram.LogMelExtractor(config)


@pytest.mark.filterwarnings("ignore:n_fft")
@pytest.mark.parametrize("sample_count", [1, 700, 882 * 31, 882 * 32, 88200, 220501])
def test_log_mel_matches_librosa(sample_count):
    samples = np.random.default_rng(sample_count).normal(0, 0.1, sample_count).astype(np.float32)
    samples[sample_count // 2 + 1 :] = 0  # digital silence
    assert_allclose(log_mel(samples), compute_librosa_log_mel(samples), atol=2e-3)


@pytest.mark.parametrize(
    "frontend", [Frontend(16000, 400, 160, 512, 40, 50.0, 7000.0), Frontend(8000, 101, 150, 255, 17)]
)
def test_custom_frontend_matches_librosa_eagerly_and_under_jit_and_vmap(frontend):
    waveforms = np.random.default_rng(0).normal(0, 0.1, (2, 9000)).astype(np.float32)
    expected = [compute_librosa_log_mel(samples, frontend) for samples in waveforms]
    assert_allclose(log_mel(waveforms[0], frontend), expected[0], atol=2e-3)
    assert_allclose(jax.jit(jax.vmap(lambda samples: log_mel(samples, frontend)))(waveforms), expected, atol=2e-3)


def test_log_mel_of_real_audio_matches_librosa(shared_data):
    for path in sorted(shared_data.glob("esc10/*/*.ogg"))[::20]:
        samples = np.concatenate(list(decoding.decode_clip(Clip("", path), 44100).blocks))
        assert_allclose(log_mel(samples), compute_librosa_log_mel(samples), atol=2e-3, err_msg=str(path))


def test_new_waveform_lengths_do_not_recompile():
    log_mel(np.ones(150_000))
    compilation_count = spectrogram._transform_padded._cache_size()
    for sample_count in range(100, 400_000, 17_777):
        log_mel(np.ones(sample_count))
    assert spectrogram._transform_padded._cache_size() == compilation_count


def test_extractor_downmixes_normalises_and_repeats_short_clip(extractor, tmp_path):
    channels = np.random.default_rng(0).normal(0.1, 0.05, (30000, 3))
    soundfile.write(tmp_path / "a.wav", channels, 44100, "FLOAT")
    mono = channels.mean(1) - channels.mean()
    expected = compute_librosa_log_mel(np.resize(mono / (abs(mono).max() + 0.005), 88200))
    stored_values = extractor.extract_features(Clip("", tmp_path / "a.wav")).values
    assert_allclose(extractor.spec.decode_values(stored_values), expected, atol=2e-3)


@pytest.mark.parametrize(("name", "rate_hz"), [("a.wav", 44100), ("a.flac", 16000), ("a.mp3", 48000)])
def test_features_are_independent_of_decoding_block_size(extractor, tmp_path, monkeypatch, name, rate_hz):
    sample_count, clip = 4 * rate_hz + 7, Clip("", tmp_path / name)
    samples = np.random.default_rng(0).normal(0.01, 0.1, sample_count) * np.linspace(0.1, 1, sample_count)
    soundfile.write(clip.audio, samples, rate_hz)
    expected = extractor.extract_features(clip).values
    monkeypatch.setattr(decoding, "_MAX_BLOCK_S", 1)
    assert len(list(decoding.decode_clip(clip, 44100).blocks)) == 5
    audible_mask = expected > expected.max() - 8 * 2048  # 80 dB
    assert_allclose(extractor.extract_features(clip).values[audible_mask], expected[audible_mask], atol=4)
