import os

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from noisy_sed.audio import decoding, sndfile
from noisy_sed.clips import Clip
from noisy_sed.errors import InputError


def decode_samples(clip, rate_hz):
    return np.concatenate([*decoding.decode_clip(clip, rate_hz).blocks])


@pytest.mark.parametrize(("name", "rate_hz"), [("a.wav", 8000), ("a.flac", 96000), ("a.ogg", 22050), ("a.mp3", 48000)])
def test_formats_and_sample_rates_decode_to_same_tone(tmp_path, write_tone, name, rate_hz):
    samples = decode_samples(Clip("", write_tone(tmp_path / name, 1000, 2, rate_hz), start_s=0.5, end_s=1.5), 44100)
    assert len(samples) == 44100
    spectrum = abs(np.fft.rfft(samples)) / 22050
    assert spectrum.argmax() == 1000
    assert spectrum.max() == pytest.approx(0.5, abs=0.03)


def test_unseekable_codec_is_decoded_completely(tmp_path, write_tone):
    assert len(decode_samples(Clip("", write_tone(tmp_path / "a.wav", seconds=2, subtype="GSM610")), 8000)) == 16000


def test_time_range_is_exact_and_bounded_by_duration(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.arange(8000) / 8000, 8000, "FLOAT")
    assert_allclose(
        decode_samples(Clip("", tmp_path / "a.wav", start_s=0.25, end_s=0.5), 8000) * 8000, range(2000, 4000), 1e-6
    )
    with pytest.raises(InputError, match=r"a\.wav.*exceeds its duration of 1\.000 seconds"):
        decode_samples(Clip("", tmp_path / "a.wav", start_s=0, end_s=500), 8000)


NOISE = np.round(np.random.default_rng(0).normal(0, 0.1, 16000) * 128) / 128  # exact in 8 bits


def encode_with_ffmpeg(path, samples, rate_hz, codec, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate_hz, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.int16(samples[None] * 2**15), layout="mono")
        frame.rate, frame.pts = rate_hz, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "file_format", "subtype", "channel_count"),
    [
        *(("a.WAV", "WAV", subtype, 1) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("a.wav", file_format, "PCM_24", 8) for file_format in ("WAVEX", "RF64")),
        ("a.Aiff", "AIFF", "PCM_16", 2),
        ("a.flac", "FLAC", "PCM_24", 6),
    ],
)
def test_lossless_containers_decode_exactly(tmp_path, name, file_format, subtype, channel_count):
    soundfile.write(tmp_path / name, np.tile(NOISE[:, None], channel_count), 8000, subtype, format=file_format)
    np.testing.assert_array_equal(decode_samples(Clip("", tmp_path / name), 8000), NOISE)


@pytest.mark.parametrize(("name", "codec"), [("a.M4A", "alac"), ("a.caf", "alac"), ("a.oga", "flac")])
def test_lossless_ffmpeg_codecs_decode_ranges_exactly(tmp_path, name, codec):
    path = encode_with_ffmpeg(tmp_path / name, expected := np.tile(NOISE, 3), 8000, codec)
    np.testing.assert_array_equal(
        decode_samples(Clip("", path := path.rename(tmp_path / "misnamed.wav")), 8000), expected
    )
    np.testing.assert_array_equal(decode_samples(Clip("", path, start_s=3.3, end_s=4.5), 8000), expected[26400:36000])


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.aac", "aac"), ("a.webm", "libopus")])
def test_lossy_ffmpeg_codecs_decode_tone(tmp_path, name, codec):
    path = encode_with_ffmpeg(tmp_path / name, 0.5 * np.sin(np.arange(144000) * 2 * np.pi / 48), 48000, codec)
    spectrum = abs(np.fft.rfft(decode_samples(Clip("", path, start_s=1.5, end_s=2.5), 8000), 8000)) / 4000
    assert (spectrum.argmax(), spectrum.max()) == (1000, pytest.approx(0.5, abs=0.05))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_truncated_m4a_or_webm_raises_input_error(tmp_path, name, codec, options):
    path = encode_with_ffmpeg(tmp_path / name, np.tile(NOISE, 12), 48000, codec, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}: (the file is truncated|cannot be decoded)"):
        decode_samples(Clip("", path), 8000)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "m4a"])
def test_files_decode_without_posix_descriptors(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"Gr\u00fcnfink \u9ce5.{suffix}"
    encode_with_ffmpeg(path, NOISE, 8000, "aac") if suffix == "m4a" else soundfile.write(path, NOISE, 8000)
    expected = decode_samples(Clip("", path), 8000)
    with monkeypatch.context() as windows:
        windows.setattr(sndfile, "_SHARES_DESCRIPTORS", False)
        for name in ("pread", "preadv", "dup"):  # libsndfile could not use a duplicate there
            windows.delattr(os, name)
        for name in ("sf_open", "sf_open_fd"):
            windows.setattr(soundfile, "_snd", LibraryWithout(soundfile._snd, name))
        np.testing.assert_array_equal(decode_samples(Clip("", path), 8000), expected)
    assert len(expected) == len(NOISE)


class LibraryWithout:
    def __init__(self, library, missing_name):
        self.library, self.missing_name = library, missing_name

    def __getattr__(self, name):
        assert name != self.missing_name
        return getattr(self.library, name)


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.column_stack([NOISE, -0.98 * NOISE]), 8000)
    np.testing.assert_array_equal(decode_samples(Clip("", tmp_path / "a.wav"), 8000), NOISE)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_with_audio_suffix_opens_no_other_file(tmp_path, write_tone, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_tone(tmp_path / "other.wav")
    (tmp_path / "a.m4a").write_text(playlist)
    with pytest.raises(InputError, match="cannot be decoded"):
        decode_samples(Clip("", tmp_path / "a.m4a"), 8000)


@pytest.mark.parametrize("rate_hz", [48000, 384000])
def test_downsampling_recovers_original_samples(tmp_path, rate_hz):
    expected = soxr.resample(NOISE * np.hanning(len(NOISE)), 32000, 44100)
    soundfile.write(tmp_path / "a.wav", soxr.resample(expected, 44100, rate_hz), rate_hz, "FLOAT")
    assert_allclose(decode_samples(Clip("", tmp_path / "a.wav"), 44100), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rate_hz", "duration_s", "message"),
    [
        (10, 1, "sample rate from 1,000 .* got 10 Hz"),
        (1000, 25 * 3600, "25 hours in one clip"),
        (1000, 200 * 3600, "over the limit of 168 hours"),
    ],
)
def test_limits_are_checked_from_header(tmp_path, rate_hz, duration_s, message):
    soundfile.write(path := tmp_path / "a.au", np.zeros(8), rate_hz, "PCM_S8")
    path.write_bytes(path.read_bytes()[:8] + b"\xff" * 4 + path.read_bytes()[12:])  # the data size is unspecified
    os.truncate(path, 24 + rate_hz * duration_s)  # sparse
    with pytest.raises(InputError, match=message):
        decode_samples(Clip("", path), 44100)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.m4a"])
def test_corrupt_file_gives_finite_samples_or_input_error(tmp_path, name):
    path = tmp_path / name
    encode_with_ffmpeg(path, NOISE, 8000, "aac") if name == "a.m4a" else soundfile.write(path, NOISE, 8000)
    original_content, rejected_contents = path.read_bytes(), []

    @given(st.dictionaries(st.integers(-800, 200), st.integers(0, 255), max_size=6))
    @example({})
    @example({-1: 1, -2: 2})
    @example(dict.fromkeys(range(8), 0))
    def check_decoding(bytes_by_offset):
        content = bytearray(original_content)
        for offset, byte in bytes_by_offset.items():
            content[offset] = byte
        path.write_bytes(content)
        # Any bytes are valid PCM samples, so a WAV file needs only its 44-byte header.
        is_valid = content[:44] == original_content[:44] if name == "a.wav" else content == original_content
        try:
            samples = decode_samples(Clip(name, path), 8000)
        except InputError as error:
            assert not is_valid
            assert name in str(error)
            rejected_contents.append(content)
        else:
            assert np.isfinite(samples).all()
            assert not is_valid or len(samples) == pytest.approx(len(NOISE), abs=1024 * (name == "a.m4a"))

    check_decoding()
    assert rejected_contents
