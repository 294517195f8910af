from pathlib import Path

import pytest

from noisy_sed.data.sources import SourceOptions, read_source
from noisy_sed.errors import InputError


def read_clips(directory):
    return read_source(str(directory), SourceOptions(Path("unused"), "noisy")).clips


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_nested_clips_are_listed_without_hidden_files_or_link_cycles(tmp_path):
    create_files(tmp_path, "dog/1.wav", "dog/far, away/2.FLAC", "train/é.mp3")
    create_files(tmp_path, "README.txt", "dog/._1.wav", "__MACOSX/a/1.wav")
    create_files(tmp_path, "$RECYCLE.BIN/S-1/$R1.wav", "#recycle/dog/1.wav", "dog/@eaDir/1.wav/1.mp3")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dog/self").symlink_to(tmp_path / "dog")
    (tmp_path / "dog/root").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(".")
    (tmp_path / "parent").symlink_to("..")
    actual = [(Path(clip.path).name, clip.label, clip.split) for clip in read_clips(tmp_path)]
    assert actual == [("1.wav", "dog", "train"), ("2.FLAC", "dog", "train"), ("é.mp3", "train", "train")]


def test_unsupported_extensions_are_counted_in_warning(tmp_path, caplog):
    create_files(tmp_path, "a/1.MOV", "b/2.sph", "b/3.mid", "b/4.mid")
    assert len(read_clips(tmp_path)) == 2
    assert f"skipped:\n  2 like {tmp_path}/b/3.mid\n" in caplog.text


def test_file_linked_into_two_classes_raises_input_error(tmp_path):
    create_files(tmp_path, "a/1.wav", "b/2.wav")
    (tmp_path / "a/sibling").symlink_to("../b")
    with pytest.raises(InputError, match=r"a/sibling/2\.wav and .*b/2\.wav"):
        read_clips(tmp_path)


def test_top_level_split_directories_are_not_classes(tmp_path):
    create_files(tmp_path, "Train/a/1.wav", "Train/b/2.wav", "val/a/3.wav", "test/b/4.wav")
    actual = [(clip.label, clip.split) for clip in read_clips(tmp_path)]
    assert actual == [("a", "train"), ("b", "train"), ("b", "test"), ("a", "validation")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/a/1.wav train/b/2.wav extra/a/3.wav extra/b/4.wav", "extra"),
        ("training/a/1.wav val/a/2.wav unlabelled/3.wav", "unlabelled"),
        ("train/a/1.wav test/a/2.wav top_level.wav", r"no class:\n.*top_level\.wav"),
        ("train/1.wav eval/2.wav", "no class"),
    ],
)
def test_invalid_split_layout_raises_input_error(tmp_path, names, message):
    create_files(tmp_path, *names.split())
    with pytest.raises(InputError, match=message):
        read_clips(tmp_path)


def test_file_without_class_raises_input_error(tmp_path):
    create_files(tmp_path, "a/1.wav", "b/2.wav", "top_level.wav")
    with pytest.raises(InputError, match=r"top_level\.wav"):
        read_clips(tmp_path)
