import dataclasses
import zipfile
from pathlib import Path

import pytest

from noisy_sed.clips import Clip, InMemoryAudio, Source
from noisy_sed.data.sources import SOURCES, SourceOptions, read_source, read_unlabelled_clips, register_source
from noisy_sed.errors import InputError

OPTIONS = SourceOptions(Path("unused"), "noisy")
CLIP = Clip("a.wav", Path("a.wav"), "dog")


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(SOURCES, "_entries", dict(SOURCES._entries))
    monkeypatch.chdir(tmp_path)


def create_source(**clip_fields):
    return Source("birds", [CLIP, dataclasses.replace(CLIP, **clip_fields)])


@pytest.mark.parametrize(("name", "location"), [("birds", ""), ("birds:2026:spring", "2026:spring")])
def test_registered_reader_receives_location_and_options(name, location):
    Path("birds").mkdir()
    calls, source = [], create_source(start_s=1, end_s=2.5, split="test")
    register_source("birds", lambda *arguments: calls.append(arguments) or source)
    assert read_source(name, OPTIONS) is source
    assert calls == [(location, OPTIONS)]


@pytest.mark.parametrize("name", ["12:30.csv", "birds:1.csv", "demo:1.csv", "tfds:1.csv", "tfds"])
def test_existing_path_that_resembles_scheme_is_read_as_path(name):
    register_source("birds", lambda *_: create_source())
    Path(name).write_text("path,label\nb.wav,rain\n")
    assert [clip.label for clip in read_source(name, OPTIONS).clips] == ["rain"]


@pytest.mark.parametrize("name", ["nowhere", "bird:1", "demo:1", "fsdnoisy18k:clean", "tfds", "tfds:"])
def test_unknown_source_error_lists_schemes(name):
    register_source("birds", lambda *_: create_source())
    with pytest.raises(InputError, match=f"no directory or file {name}.*demo, fsdnoisy18k, tfds:NAME, birds"):
        read_source(name, OPTIONS)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([CLIP], "returned list: expected a noisy_sed.clips.Source"),
        (Source(Path("birds"), [CLIP]), "Source.name: expected a string"),
        (Source("birds", iter([CLIP])), "Source.clips: expected a list"),
        (Source("birds", []), "no clips"),
        (Source("birds", [("a.wav", "dog")]), r"clips\[0\]: expected a noisy_sed.clips.Clip, got tuple"),
        (create_source(path=Path("a.wav")), r"clips\[1\].path: expected a string"),
        (create_source(audio="a.wav"), "audio: expected a pathlib.Path.*got 'a.wav'"),
        (create_source(audio=InMemoryAudio("", list)), "audio: expected .* with a digest"),
        (create_source(label=3), "label: expected a non-empty string, got 3"),
        (create_source(label=""), "label: expected a non-empty string, got ''"),
        (create_source(split="dev"), "split: expected one of train, validation, test, got 'dev'"),
        (create_source(group=7), "group: expected a string, got 7"),
        (create_source(start_s="1", end_s=2), "start_s: expected None or a non-negative number, got '1'"),
        (create_source(start_s=2, end_s=1), "end_s: expected more than start_s=2, got 1"),
        (create_source(audio=InMemoryAudio("digest", list), end_s=1), "end_s: expected None, because"),
    ],
)
def test_invalid_reader_result_raises_input_error(result, message):
    register_source("birds", lambda *_: result)
    with pytest.raises(InputError, match=f"(?s)source 'birds' .*{message}"):
        read_source("birds", OPTIONS)


@pytest.mark.parametrize(
    ("scheme", "reader", "message"), [("demo", create_source, "built-in"), ("birds", None, "Expected a function")]
)
def test_invalid_registration_raises_input_error(scheme, reader, message):
    with pytest.raises(InputError, match=message):
        register_source(scheme, reader)


def test_unlabelled_workbook_is_reported_as_table(tmp_path):
    with zipfile.ZipFile(tmp_path / "clips.XLSX", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match=r"clips\.XLSX.*cannot be read as a workbook"):
        read_unlabelled_clips(str(tmp_path / "clips.XLSX"))
