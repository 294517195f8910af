import contextlib
import functools
import hashlib
import http.server
import importlib.util
import socketserver
import sys
import tempfile
import threading
import zipfile

import numpy as np
import pytest
import requests
import tensorflow_datasets as tfds
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.audio import decoding
from noisy_sed.data.sources import SourceOptions, read_source
from noisy_sed.data.sources import tfds as tfds_source
from noisy_sed.errors import InputError
from noisy_sed.io import download


def decode_samples(clip, rate_hz):
    return np.concatenate([*decoding.decode_clip(clip, rate_hz).blocks])


@pytest.fixture
def unpacked_directory(tmp_path, write_tone):
    directory = tmp_path / "unpacked"
    (directory / "FSDnoisy18k.meta").mkdir(parents=True)
    train_rows = [f"{9 - n}.wav,{'Rain' if n % 2 else 'Fire'},/m/0,{int(n < 2)},{int(n > 5)}" for n in range(8)]
    header = "fname,label,aso_id,manually_verified,noisy_small"
    (directory / "FSDnoisy18k.meta/train.csv").write_text("\n".join([header, *train_rows]))
    (directory / "FSDnoisy18k.meta/test.csv").write_text("fname,label,aso_id\n1.wav,Rain,/m/0\n0.wav,Fire,/m/0")
    for index in range(10):
        split = "test" if index < 2 else "train"
        write_tone(directory / f"FSDnoisy18k.audio_{split}/{index}.wav", 200 + 100 * index, 0.1, 44100)
    return directory


@pytest.fixture
def served_directory(tmp_path, unpacked_directory, monkeypatch):
    """A directory of small archives on a loopback server, which replace the published ones."""
    directory = tmp_path / "served"
    directory.mkdir()
    for subdirectory in unpacked_directory.iterdir():
        with zipfile.ZipFile(directory / f"{subdirectory.name}.zip", "w") as archive:
            for path in subdirectory.iterdir():
                archive.write(path, path.relative_to(unpacked_directory))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(tfds_source, "URL", f"http://127.0.0.1:{server.server_port}/{{name}}?download=1")
        checksums = {p.name: (hashlib.md5(p.read_bytes()).hexdigest(), p.stat().st_size) for p in directory.iterdir()}
        monkeypatch.setattr(tfds_source, "ARCHIVES", checksums)
        yield directory
        server.shutdown()


def test_builder_matches_unpacked_directory_and_downloads_once(tmp_path, unpacked_directory, served_directory):
    for subset, clip_count in {"noisy": 8, "clean": 4, "noisy_small": 4, "all": 10}.items():
        clips = read_source("fsdnoisy18k", SourceOptions(tmp_path / "cache", subset)).clips
        assert len(clips) == clip_count
        for clip, expected in zip(
            clips, read_source(str(unpacked_directory), SourceOptions(tmp_path, subset)).clips, strict=True
        ):
            assert (unpacked_directory / clip.path, clip.label, clip.split) == (
                expected.audio,
                expected.label,
                expected.split,
            )
            assert_array_equal(decode_samples(clip, 44100), decode_samples(expected, 44100))
        for archive in served_directory.iterdir():
            archive.unlink()


def remove_modules(monkeypatch, *names):
    for name in [*names, *(name for name in sys.modules if name.partition(".")[0] in names)]:
        monkeypatch.setitem(sys.modules, name, None)


def describe_clips(cache_directory):
    clips = read_source("fsdnoisy18k", SourceOptions(cache_directory, "all")).clips
    return [(clip.path, clip.label, clip.audio.digest, decode_samples(clip, 44100).tobytes()) for clip in clips]


def test_split_too_large_for_memory_is_prepared_without_tensorflow(tmp_path, served_directory, monkeypatch):
    expected = describe_clips(tmp_path / "in_memory")
    remove_modules(monkeypatch, "array_record", "resource")
    monkeypatch.setattr(tfds_source.shuffle, "tf", None)
    monkeypatch.setattr(tfds_source.shuffle, "MAX_MEM_BUFFER_SIZE", 20_000)
    monkeypatch.setattr(tfds_source.shuffle, "BUCKETS_NUMBER", 5)
    assert describe_clips(tmp_path / "on_disk") == expected
    assert not [*tmp_path.rglob("*.tmp")]


def test_shard_with_missing_examples_raises_input_error(tmp_path):
    read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy"))
    (shard_path,) = tmp_path.rglob("*-train.parquet-*")
    tfds_source._write_parquet_shard(shard_path, [(0, b"")])
    with pytest.raises(InputError, match="expected 2 row groups in train, got 1"):
        read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy"))


def test_array_record_cache_is_reused_or_names_missing_module(tmp_path, served_directory, monkeypatch):
    pytest.importorskip("array_record")
    expected = describe_clips(tmp_path / "new")
    with tfds_source._patch_tfds("fsdnoisy18k"):
        tfds.builder("fsdnoisy18k", data_dir=tmp_path / "old/tfds", file_format="array_record").download_and_prepare()
    for archive in [*tmp_path.rglob("*.zip")]:
        archive.unlink()
    assert describe_clips(tmp_path / "old") == expected
    remove_modules(monkeypatch, "array_record")
    with pytest.raises(InputError, match=r"1\.0\.0 was prepared for the module array_record"):
        describe_clips(tmp_path / "old")


def test_corrupt_download_raises_and_next_call_downloads_again(tmp_path, served_directory):
    archive = served_directory / "FSDnoisy18k.audio_train.zip"
    content = archive.read_bytes()
    archive.write_bytes(content[:-100])
    with pytest.raises(InputError, match=r"audio_train\.zip.*MD5"):
        read_source("fsdnoisy18k", SourceOptions(tmp_path / "cache", "noisy"))
    archive.write_bytes(content)
    assert len(read_source("tfds:fsdnoisy18k", SourceOptions(tmp_path / "cache", "noisy")).clips) == 8


def test_archive_members_cannot_escape_extraction_directory(tmp_path, served_directory, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    with zipfile.ZipFile(meta_path := served_directory / "FSDnoisy18k.meta.zip", "a") as archive:
        for name in ("../../escaped.txt", str(tmp_path / "escaped.txt")):
            archive.writestr(zipfile.ZipInfo(name), "text")
    tfds_source.ARCHIVES[meta_path.name] = hashlib.md5(meta_path.read_bytes()).hexdigest(), meta_path.stat().st_size
    assert len(read_source("fsdnoisy18k", SourceOptions(tmp_path / "cache", "noisy")).clips) == 8
    assert not [*tmp_path.rglob("escaped.txt")]


def test_missing_archive_raises_input_error(tmp_path, served_directory):
    (served_directory / "FSDnoisy18k.meta.zip").unlink()
    with pytest.raises(InputError, match=r"meta\.zip.*could not be downloaded"):
        read_source("fsdnoisy18k", SourceOptions(tmp_path / "cache", "noisy"))


class ToyRamps(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    url_infos = None

    def _info(self):
        features = {
            "audio": tfds.features.Tensor(shape=(None,), dtype=np.float32, encoding="bytes"),
            "sample_rate": np.int32,
            "direction": tfds.features.ClassLabel(names=["up", "down"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(), "validation": self._generate_examples()}

    def _generate_examples(self):
        for name, end in {"up": 0.5, "down": -0.5}.items():
            yield (name, {"audio": np.linspace(0, end, 800, dtype=np.float32), "sample_rate": 8000, "direction": name})


def test_custom_audio_dataset_is_read(tmp_path):
    clips = read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy")).clips
    assert [clip.split for clip in clips] == ["train", "train", "validation", "validation"]
    for clip in clips:
        assert_allclose(decode_samples(clip, 8000), np.linspace(0, 0.5 if clip.label == "up" else -0.5, 800), atol=1e-7)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b"", "timed out"),
        (b"HTTP/1.0 404 No\r\n\r\n", "404"),
        (b"HTTP/1.0 429 No\r\nRetry-After: 86400\r\n\r\n", "Retry-After: 86400"),
    ],
)
def test_tfds_downloader_timeout_or_http_error_raises_input_error(tmp_path, monkeypatch, response, message):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(response)
            self.connection.settimeout(5)  # so that the test fails, and does not hang, if the client has no timeout
            with contextlib.suppress(TimeoutError):
                self.rfile.read()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "READ_TIMEOUT_S", 0.2)
    monkeypatch.setattr(tfds_source.downloader, "MAX_RETRIES", int(b"Retry-After" in response))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, url = True, f"http://127.0.0.1:{server.server_address[1]}/a.zip"
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setattr(ToyRamps, "_split_generators", lambda _, manager: manager.download(url))
        with pytest.raises(InputError, match=f"(?s)toy_ramps could not be downloaded.*{message}"):
            read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy"))


def test_private_open_url_receives_every_tfds_request(tmp_path, monkeypatch):
    """Fails if TFDS renames `downloader._open_url`, stops calling it, or no longer passes it keyword arguments."""
    timeouts, user_agents = [], []

    def record_request(_session, request, timeout, **_options):
        timeouts.append(timeout)
        user_agents.append(request.headers["User-Agent"])
        raise requests.ConnectionError("not sent")

    monkeypatch.setattr(requests.Session, "send", record_request)
    monkeypatch.setattr(ToyRamps, "_split_generators", lambda _, manager: manager.download("http://127.0.0.1/a.zip"))
    with pytest.raises(InputError, match="not sent"):
        read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy"))
    assert set(timeouts) == {download.READ_TIMEOUT_S}
    assert {agent.partition("/")[0] for agent in user_agents} == {"noisy_sed"}


@pytest.mark.parametrize("error_name", ["NonMatchingChecksumError", "ExtractError"])
def test_unexported_tfds_errors_become_input_errors(tmp_path, served_directory, monkeypatch, error_name):
    """Fails if TFDS raises other types for a checksum mismatch or an invalid archive, or stops reading `url_infos`."""
    (served_directory / "a.zip").write_bytes(b"not an archive")
    url = tfds_source.URL.format(name="a.zip")
    if error_name == "NonMatchingChecksumError":
        monkeypatch.setattr(ToyRamps, "url_infos", {url: tfds.download.checksums.UrlInfo(14, "0" * 64, "a.zip")})
    monkeypatch.setattr(ToyRamps, "_split_generators", lambda _, manager: manager.download_and_extract(url))
    with pytest.raises(InputError, match="toy_ramps could not be downloaded") as error_info:
        read_source("tfds:toy_ramps", SourceOptions(tmp_path, "noisy"))
    assert type(error_info.value.__cause__).__name__ == error_name


@pytest.mark.skipif(importlib.util.find_spec("tensorflow"), reason="TensorFlow is installed")
def test_missing_tensorflow_raises_before_download(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", lambda *_, **__: pytest.fail("downloaded"))
    with pytest.raises(InputError, match="tfds-audio"):
        read_source("tfds:spoken_digit", SourceOptions(tmp_path, "noisy"))


def test_unknown_dataset_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="no data set 'toy_rampz'"):
        read_source("tfds:toy_rampz", SourceOptions(tmp_path, "noisy"))
