"""Every file gives all of its samples, or an error that names it."""

import functools
import io
import itertools
import os
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.audio import decoding, ffmpeg, sndfile
from noisy_sed.errors import InputError

RATE_HZ = 16000
SAMPLES = np.int16(8000 * np.sin(np.arange(3 * RATE_HZ) / 9) + np.random.default_rng(0).normal(0, 900, 3 * RATE_HZ))
EXPECTED = SAMPLES / np.float32(2**15)
COVER_ART = np.random.default_rng(1).bytes(5000)

ID3V1 = b"TAG" + b"title".ljust(125, b"\0")
ID3V2 = b"ID3\3\0\0" + bytes([0, 0, *divmod(len(COVER_ART), 128)]) + COVER_ART
APE_HEADER, APE_FOOTER = (
    b"APETAGEX" + struct.pack("<4I8x", 2000, len(COVER_ART) + 32, 1, flags) for flags in (0xA0000000, 0x80000000)
)
TRAILERS = {"id3v1": ID3V1, "id3v2": ID3V2, "ape": APE_HEADER + COVER_ART + APE_FOOTER + ID3V1, "zeros": bytes(3000)}

SNDFILE_FORMATS = {
    **{name: (name, "PCM_16") for name in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")},
    **{f"WAV {subtype}": ("WAV", subtype) for subtype in ("PCM_U8", "FLOAT", "ULAW", "IMA_ADPCM", "GSM610")},
    "Vorbis": ("OGG", "VORBIS"),
    "Opus": ("OGG", "OPUS"),
    "MP3": ("MP3", "MPEG_LAYER_III"),
}
FFMPEG_FORMATS = {
    "MP3 without Xing": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "WAV MP3": ("wav", "libmp3lame", {}),
    "MP2": ("mp2", "mp2", {}),
    "ADTS": ("adts", "aac", {}),
    "M4A": ("ipod", "aac", {}),
    "fragmented MP4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "WebM": ("webm", "libopus", {}),
    "live WebM": ("webm", "libopus", {"live": "1"}),
    "Ogg FLAC": ("ogg", "flac", {}),
    "WMA": ("asf", "wmav2", {}),
    "WavPack": ("wv", "wavpack", {}),
    "TTA": ("tta", "tta", {}),
    "AC-3": ("ac3", "ac3", {}),
    "AVI": ("avi", "mp2", {}),
    "FLV": ("flv", "aac", {}),
    "MPEG-PS": ("mpeg", "mp2", {}),
    "MPEG-TS": ("mpegts", "mp2", {}),
}
FORMATS = [*SNDFILE_FORMATS, *FFMPEG_FORMATS, "AMR"]
# These declare no length, so a file that ends between two packets is valid.
STREAMING_FORMATS = {
    *("MP3 without Xing", "MP2", "ADTS", "AC-3", "AMR", "MPEG-PS", "MPEG-TS"),
    *("fragmented MP4", "live WebM", "Vorbis", "Opus", "Ogg FLAC"),
}


def encode_with_soundfile(samples, file_format, subtype=None, rate_hz=RATE_HZ, **options):
    soundfile.write(buffer := io.BytesIO(), samples, rate_hz, subtype, format=file_format, **options)
    return buffer.getvalue()


def encode_with_ffmpeg(file_format, codec, options, samples=SAMPLES):
    rate_hz = 48000 if codec in ("ac3", "libopus") else RATE_HZ
    with av.open(buffer := io.BytesIO(), "w", file_format, options) as container:
        stream = container.add_stream(codec, rate=rate_hz, layout="mono")
        if codec == "tta":
            stream.codec_context.format = "s16"  # the default has 8 bits
        stream.codec_context.bit_rate = 64000
        frame = av.AudioFrame.from_ndarray(samples[None], layout="mono")
        frame.rate, frame.pts = RATE_HZ, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@functools.cache
def encode_example(name):
    if name == "AMR":  # any bits are valid speech parameters
        return b"#!AMR\n" + b"".join(b"\x3c" + COVER_ART[index * 31 :][:31] for index in range(150))
    if name in SNDFILE_FORMATS:
        return encode_with_soundfile(SAMPLES, *SNDFILE_FORMATS[name])
    return encode_with_ffmpeg(*FFMPEG_FORMATS[name])


def replace_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


def create_chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


@pytest.fixture
def decode_bytes(tmp_path):
    """Returns the first channel. The suffix is wrong for most formats."""
    file_indices = itertools.count()

    def decode(content, start_s=None, end_s=None):
        (path := tmp_path / f"example_{next(file_indices)}.wav").write_bytes(content)
        samples = np.concatenate(
            [EXPECTED[:0], *(block[:, 0] for block, _ in decoding.read_blocks(path, start_s, end_s))]
        )
        decode.path = path
        return samples

    return decode


def read_rate_hz(path):
    return next(decoding.read_blocks(path, None, None))[1]


@pytest.mark.parametrize("name", FORMATS)
def test_complete_file_equals_reference_decoder(decode_bytes, name):
    samples = decode_bytes(content := encode_example(name))
    if name in SNDFILE_FORMATS:
        assert_allclose(samples, soundfile.read(io.BytesIO(content), 2**17, dtype="float32")[0], atol=1e-6)
    else:
        with av.open(io.BytesIO(content)) as container:
            expected = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert 0 <= len(expected) - len(samples) < (1024 if name == "fragmented MP4" else 1)  # the encoder's padding
        assert_allclose(samples, expected[: len(samples)] / (2**15 if expected.dtype == np.int16 else 1), atol=1e-3)
    assert decoding.read_duration_s(decode_bytes.path) == len(samples) / read_rate_hz(decode_bytes.path)


@pytest.mark.parametrize("name", FORMATS)
def test_joined_files_are_read_completely(decode_bytes, name):
    expected = decode_bytes(content := encode_example(name))
    assert len(decode_bytes(content * 3)) == 3 * len(expected)
    assert_array_equal(decode_bytes(ID3V2 + content + ID3V1 + ID3V2 + content), np.tile(expected, 2))


@pytest.mark.parametrize("name", FORMATS)
def test_trailing_tags_and_padding_are_ignored(decode_bytes, name):
    expected = decode_bytes(content := encode_example(name))
    for trailer_name, trailer in TRAILERS.items():
        assert_array_equal(decode_bytes(content + trailer), expected, trailer_name)


@pytest.mark.parametrize("name", FORMATS)
def test_time_range_equals_slice(decode_bytes, name):
    rng = np.random.default_rng(2)
    samples = decode_bytes(content := encode_example(name) * 2)
    rate_hz = read_rate_hz(decode_bytes.path)
    for start_s, end_s in [(2.7, 3.5), (5.6, 6.5), np.sort(rng.uniform(0, 6, 2))]:
        expected = samples[round(start_s * rate_hz) : round(end_s * rate_hz)]
        assert_allclose(decode_bytes(content, start_s, end_s), expected, atol=1e-6)
    with pytest.raises(InputError, match="exceeds its duration"):
        decode_bytes(content, 5, 8)


@pytest.mark.parametrize(
    ("file_format", "codec"), [("matroska", "flac"), ("ipod", "alac"), ("wv", "wavpack"), ("webm", "libopus")]
)
def test_ffmpeg_seek_is_exact_despite_rounded_timestamps(decode_bytes, monkeypatch, file_format, codec):
    monkeypatch.setattr(ffmpeg, "MIN_SEEK_S", 0)
    samples = decode_bytes(content := encode_with_ffmpeg(file_format, codec, {}, np.tile(SAMPLES, 3)))
    rate_hz = read_rate_hz(decode_bytes.path)
    assert_allclose(decode_bytes(content, 7.25, 8), samples[round(7.25 * rate_hz) : 8 * rate_hz], atol=1e-4)


@pytest.mark.parametrize("name", ["Opus", "Vorbis"])
def test_ogg_with_rounded_positions_has_exact_ranges(decode_bytes, monkeypatch, name):
    monkeypatch.setattr(sndfile, "MIN_SEEK_S", 0)
    content = encode_with_soundfile(np.tile(SAMPLES, 6), *SNDFILE_FORMATS[name], rate_hz=48000)
    with av.open(io.BytesIO(content)) as source, av.open(buffer := io.BytesIO(), "w", "ogg") as copy:
        stream = copy.add_stream_from_template(source.streams.audio[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, packet.pts + index // 20, packet.dts + index // 20
            copy.mux(packet)
    samples = decode_bytes(buffer.getvalue())
    assert len(samples) == pytest.approx(6 * len(SAMPLES), abs=1024)
    assert_allclose(decode_bytes(buffer.getvalue(), 4.5, 5), samples[216000:240000], atol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_random_truncation_is_reported(decode_bytes, name):
    expected, error_count = decode_bytes(content := encode_example(name)), 0
    for size in [len(content) - 2, *np.random.default_rng(3).integers(1, len(content), 12)]:
        try:
            samples = decode_bytes(content[:size])
        except InputError as error:
            assert "example_" in str(error)
            error_count += 1
        else:
            assert len(samples) == len(expected) or name in STREAMING_FORMATS, size
    assert error_count >= 11


@pytest.mark.parametrize("name", FORMATS)
def test_random_corruption_loses_no_samples_silently(decode_bytes, name):
    rng = np.random.default_rng(4)
    expected = decode_bytes(content := encode_example(name))
    for offset in rng.integers(len(content) // 4, len(content) * 3 // 4 - 1000, 4):
        for replacement in (bytes(1000), rng.bytes(1000)):
            try:
                assert len(decode_bytes(replace_bytes(content, offset, replacement))) == len(expected)
            except InputError as error:
                assert "example_" in str(error)


SIZE_FIELDS = {  # the marker that precedes the field, the offset from it, its format, and its value for no samples
    "WAV": (b"data", 4, "<I", 0),
    "RF64": (b"ds64", 16, "<Q", 0),
    "W64": (b"data", 16, "<Q", 24),
    "AIFF": (b"SSND", 4, ">I", 8),
    "CAF": (b"data", 4, ">Q", 4),
    "AU": (b".snd", 8, ">I", 0),
}


@pytest.mark.parametrize("name", SIZE_FIELDS)
def test_stale_or_missing_data_size_is_corrected(decode_bytes, name):
    content, (marker, offset, size_format, empty_size) = encode_example(name), SIZE_FIELDS[name]
    placeholder = 256 ** struct.calcsize(size_format) - 1
    for size in (0, empty_size, empty_size + 2000, empty_size + 90000, placeholder, placeholder // 2):
        stale_content = replace_bytes(content, content.index(marker) + offset, struct.pack(size_format, size))
        for trailer in (b"", ID3V1, ID3V2):
            assert_array_equal(decode_bytes(stale_content + trailer), EXPECTED, f"{size}")
        assert_array_equal(decode_bytes(stale_content * 2, 2.5, 3.5), np.tile(EXPECTED, 2)[40000:56000])


@pytest.mark.parametrize("count", [0, 1000])
def test_stale_sample_count_of_flac_and_sphere_is_corrected(decode_bytes, count):
    assert_array_equal(decode_bytes(replace_bytes(encode_example("FLAC"), 22, count.to_bytes(4))), EXPECTED)
    assert_array_equal(decode_bytes(encode_example("NIST").replace(b"-i 48000", b"-i %05d" % count, 1)), EXPECTED)


def test_flac_without_sample_count_reports_truncation(decode_bytes):
    with pytest.raises(InputError, match="example_"):
        decode_bytes(replace_bytes(encode_example("FLAC"), 22, bytes(4))[:-5000])


def test_rf64_sample_count_is_ignored(decode_bytes):
    assert_array_equal(decode_bytes(replace_bytes(encode_example("RF64"), 36, struct.pack("<Q", 400000))), EXPECTED)


@pytest.mark.parametrize("data_size", [2 * len(SAMPLES), 2000, 0, 2**32 - 1])
def test_wav_metadata_is_not_read_as_samples(decode_bytes, data_size):
    content = replace_bytes(encode_example("WAV"), 40, struct.pack("<I", data_size))
    chunks = [
        create_chunk(b"guan", b"GUANO|Version: 1.0\n"),
        create_chunk(b"LIST", b"INFO"),
        create_chunk(b"id3 ", ID3V2),
    ]
    for trailer in (*chunks, b"".join(chunks)):
        assert_array_equal(decode_bytes(content + trailer), EXPECTED)


@pytest.mark.parametrize("trailer", [b"\n", b"recorded at site 4\n" * 20, create_chunk(b"LIST", COVER_ART)[:900]])
def test_text_or_truncated_metadata_after_wav_is_ignored(decode_bytes, trailer):
    assert_array_equal(decode_bytes(encode_example("WAV") + trailer), EXPECTED)


def test_stale_wav_size_at_silence_is_corrected(decode_bytes):
    content = encode_with_soundfile(np.pad(SAMPLES, (9000, 0)), "WAV")
    assert_array_equal(decode_bytes(replace_bytes(content, 40, struct.pack("<I", 2000))), np.pad(EXPECTED, (9000, 0)))


@pytest.mark.parametrize("name", [b"bext", b"iXML", b"LIST"])
def test_truncation_behind_long_metadata_is_reported(decode_bytes, name):
    comments = b"INFO" + create_chunk(b"ICMT", b"a comment " * 100) * 150
    content = encode_example("WAV")
    content = create_chunk(b"RIFF", content[8:36] + create_chunk(name, comments) + content[36:])
    assert_array_equal(decode_bytes(content), EXPECTED)
    with pytest.raises(InputError, match=r"example_.*truncated"):
        decode_bytes(content[:-1000])


@pytest.mark.parametrize("prefix", [bytes(600), ID3V2 + bytes(600), COVER_ART[:300]], ids=["zeros", "tag", "junk"])
def test_bytes_before_first_mp3_frame_are_skipped(decode_bytes, prefix):
    assert_array_equal(decode_bytes(prefix + encode_example("MP3")), decode_bytes(encode_example("MP3")))


@pytest.mark.parametrize("starts_loud", [False, True])
def test_variable_bit_rate_mp3_without_correct_xing_header_is_complete(decode_bytes, starts_loud):
    samples = np.pad(SAMPLES, (0, 60000) if starts_loud else (60000, 0))
    content = encode_with_soundfile(samples, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    stale_content = replace_bytes(content, content.index(b"Xing") + 8, (20).to_bytes(4))
    for variant in (content[content.index(content[:2], 100) :], stale_content):
        assert 0 <= len(decode_bytes(variant)) - len(samples) < 4 * 576  # the encoder's delay and padding


@pytest.mark.parametrize("name", ["MP3", "Vorbis", "FLAC", "WAV"])
def test_joined_files_of_different_rates_and_channels_are_converted(decode_bytes, name):
    first = encode_with_soundfile(np.column_stack([SAMPLES, SAMPLES]), *SNDFILE_FORMATS[name], rate_hz=32000)
    second = encode_example(name)
    expected = np.concatenate([decode_bytes(first), soxr.resample(decode_bytes(second), RATE_HZ, 32000)])
    assert_allclose(samples := decode_bytes(first + second), expected, atol=1e-5)
    assert_array_equal(decode_bytes(first + second, 2, 4), samples[64000:128000])


def test_files_of_different_formats_are_joined(decode_bytes):
    contents = [encode_example(name) for name in ("WAV", "Vorbis", "AIFF", "MP3", "FLAC")]
    assert_array_equal(decode_bytes(b"".join(contents)), np.concatenate([*map(decode_bytes, contents)]))


def test_tags_inside_aac_stream_do_not_interrupt_it(decode_bytes):
    content = encode_example("ADTS")
    offset = content.index(content[:3], len(content) // 2)
    assert_array_equal(decode_bytes(content[:offset] + ID3V2 + content[offset:]), decode_bytes(content))


@pytest.mark.parametrize("name", ["MP3 without Xing", "MP2", "ADTS"])
def test_stream_that_starts_inside_frame_is_read_from_next_frame(decode_bytes, name):
    expected, samples = decode_bytes(encode_example(name)), decode_bytes(encode_example(name)[100:])
    assert len(expected) - 1152 <= len(samples) < len(expected)


def test_wav_size_that_overflowed_is_corrected(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(content := encode_example("WAV"))
    os.truncate(path, len(content) + 2**32)  # sparse
    with decoding.open_stream(path) as stream:
        assert stream.duration_s == pytest.approx(3 + 2**31 / RATE_HZ)


def encode_shorten(samples):
    """Shorten version 2 without prediction, in blocks of 256 samples."""

    def encode_rice(value, bit_count):
        return "0" * (value >> bit_count) + f"{value % 2**bit_count + 2**bit_count:b}"

    # The type is 16-bit little-endian, followed by channels, block size, LPC order, means and skipped bytes.
    bits = [encode_rice(9, 2) + encode_rice(field, 9) for field in (5, 1, 256, 0, 0, 0)]
    for block in samples.reshape(-1, 256).tolist():
        bits += [encode_rice(0, 2), encode_rice(12, 3), *(encode_rice(max(2 * x, ~(2 * x)), 13) for x in block)]
    text = "".join([*bits, encode_rice(4, 2)])
    text += "0" * (-len(text) % 32)
    return b"ajkg\2" + int(text, 2).to_bytes(len(text) // 8)


def test_sphere_with_shorten_is_decoded_and_checked_for_truncation(decode_bytes):
    header = encode_with_soundfile(SAMPLES[:25600], "NIST")[:1024]
    content = header.replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00")[:1024] + encode_shorten(SAMPLES[:25600])
    assert_array_equal(decode_bytes(content), EXPECTED[:25600])
    assert_array_equal(decode_bytes(content, 1, 1.5), EXPECTED[16000:24000])
    with pytest.raises(InputError, match="example_"):
        decode_bytes(content[:-3000])


def test_mp3_without_xing_header_reports_overwritten_end(decode_bytes):
    with pytest.raises(InputError, match=r"example_.*corrupt"):
        decode_bytes(encode_example("MP3 without Xing")[:10000] + COVER_ART * 3)


def test_corrupt_frame_after_xing_header_is_reported(decode_bytes):
    content = encode_example("MP3")
    with pytest.raises(InputError, match=r"example_.*corrupt"):
        decode_bytes(replace_bytes(content, content.index(content[:2], 100), bytes(4)))


def test_mp3_is_continuous_across_blocks(decode_bytes, monkeypatch):
    expected = decode_bytes(encode_example("MP3"))
    monkeypatch.setattr(decoding, "_MAX_BLOCK_S", 1)
    assert_array_equal(decode_bytes(encode_example("MP3")), expected)


def test_wma_without_frame_timestamps_is_complete(decode_bytes, monkeypatch):
    """FFmpeg gives WMA Pro and Lossless frames no timestamps, and cannot encode them."""
    expected, decode_frames = decode_bytes(content := encode_example("WMA")), ffmpeg._decode_frames

    def decode_without_timestamps(container):
        for frame in decode_frames(container):
            frame.pts = None
            yield frame

    monkeypatch.setattr(ffmpeg, "_decode_frames", decode_without_timestamps)
    monkeypatch.setattr(ffmpeg, "MIN_SEEK_S", 0)
    assert_array_equal(decode_bytes(content), expected)
    assert_array_equal(decode_bytes(content, 2.5, 2.75), expected[40000:44000])
    with pytest.raises(InputError, match="example_"):
        decode_bytes(replace_bytes(content, len(content) // 2, bytes(len(content) // 3)))
