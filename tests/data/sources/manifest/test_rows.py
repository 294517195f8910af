from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from noisy_sed.clips import Clip
from noisy_sed.data.sources import SourceOptions, read_source, read_unlabelled_clips
from noisy_sed.errors import InputError

TOKENS = [*'\n\r,;\t "\\/.-é\0', "path", "label", "start_s", "a.wav", "1", "nan", "x" * 300]


def parse_manifest(directory, text):
    (directory / "clips.csv").write_text(text, encoding="utf-8")
    return read_source(str(directory / "clips.csv"), SourceOptions(Path("unused"), "noisy")).clips


def test_paths_labels_splits_groups_and_times_are_preserved(tmp_path):
    text = "\ufeffLabel;Path;split;group;start_s;End (s)\r\nNA;a\\1.wav;;;0;2,5\r\n\r\n007;/b.wav;TEST;g;;\r\n"
    assert parse_manifest(tmp_path, text) == [
        Clip("a\\1.wav", tmp_path / "a/1.wav", "NA", "train", "a\\1.wav", 0, 2.5),
        Clip("/b.wav", Path("/b.wav"), "007", "test", "g"),
    ]


def test_segments_of_one_file_default_to_one_group(tmp_path):
    text = "path,label,start_s,end_s,group\na.wav,x,0,1,\n./a.wav,y,1,2,\nb.wav,x,0,1,g\nb.wav,x,1,2,h\n"
    assert [clip.group for clip in parse_manifest(tmp_path, text)] == ["a.wav", "a.wav", "g", "h"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path;label;start_s\na.wav;x;1,200", "line 2: start_s is '1,200'"),
        ("path,label\n", "has no rows"),
        ("path,label\na.wav,", "line 2: the label is empty"),
        ("path,label,split\na.wav,x,1", "line 2: the split is '1'.*data.columns.split"),
        ("path,label,verified\na.wav,x,1\nb.wav,x,Ann", "line 3: verified is 'Ann'.*Rename the column"),
        ("path,label,verified\na.wav,x,0.9", "line 2: verified is '0.9'"),
        ("path,label,start_s\na.wav,x,0:75", "line 2: start_s is '0:75'"),
        ("path,label,start_s\na.wav,x,1_2", "line 2: start_s is '1_2'"),
        ("path,label,start_s,end_s\na.wav,x,NA,3", "line 2: start_s is 'NA', but the end is given"),
        ("path,label\na.wav,#N/A", "line 2: the label is #N/A"),
        ('"path","label"\n"a.wav","NA"\n"b.wav",NA', "line 3: the label is empty"),
        ("path,label,start_s,end_s\na.wav,x,2,1", "line 2: end_s is 1.0, expected more than start_s=2.0"),
        ("path,label\na.wav,x\n./a.wav,y", "lines 2 and 3: ./a.wav is both 'x' and 'y'"),
        ("path,label,split\na.wav,x,train\na.wav,x,test", "lines 2 and 3: the same audio"),
        ("path,label,split,start_s,end_s\na.wav,x,train,0,5\na.wav,x,test,4,6", "lines 2 and 3: the same audio"),
        ("path,label,split,group\na.wav,x,train,g\nb.wav,x,test,g", "group 'g' is in both train and test"),
    ],
)
def test_invalid_manifest_error_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"(?s)(?=.*clips\.csv).*{message}"):
        parse_manifest(tmp_path, text)


@given(
    st.lists(st.sampled_from(["dog", "NA", "007", "é 1"]), max_size=3), st.lists(st.sampled_from(TOKENS), max_size=30)
)
@example(["dog", "NA"], [])
@example(["dog"], ["a.wav", ",", "é", ",", "1"])
def test_valid_rows_are_read_and_arbitrary_text_gives_clips_or_input_error(tmp_path_factory, labels, tokens):
    directory = tmp_path_factory.mktemp("manifest")
    expected = [(f"valid_{index}.wav", label, index) for index, label in enumerate(labels)]
    text = "path,label,start_s\n" + "".join(f"{path},{label},{start_s}\n" for path, label, start_s in expected)
    if expected:
        assert [(clip.path, clip.label, clip.start_s) for clip in parse_manifest(directory, text)] == expected
    try:
        clips = parse_manifest(directory, text + "".join(tokens))
    except InputError as error:
        assert "clips.csv" in str(error)
    else:
        assert all(clip.path and clip.label for clip in clips)
        assert [(clip.path, clip.label, clip.start_s) for clip in clips[: len(expected)]] == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["true", "TRUE", "True", "1", "1.0", "yes", "Y", " x ", "X", "✓", "✔\ufe0f", "WAHR"], True),
        (["", "false", "FALSE", "0", "0.0", "no", "N", "NA", "FAUX"], False),
    ],
)
def test_verified_column_accepts_common_spellings(tmp_path, cells, expected):
    text = "path,label,Verified\n" + "".join(f"{index}.wav,x,{cell}\n" for index, cell in enumerate(cells))
    assert [clip.verified for clip in parse_manifest(tmp_path, text)] == [expected] * len(cells)


def test_manually_verified_column_is_ignored(tmp_path):
    assert not parse_manifest(tmp_path, "path,label,manually_verified\na.wav,x,1")[0].verified


def test_verified_column_is_not_read_for_prediction(tmp_path):
    (tmp_path / "clips.csv").write_text("path,verified\na.wav,Ann")
    assert [clip.path for clip in read_unlabelled_clips(str(tmp_path / "clips.csv"))] == ["a.wav"]


def test_missing_values_are_not_a_group_or_a_time(tmp_path):
    text = "path,label,group,start_s,end_s\na.wav,x,NA,NA,NA\nb.wav,y,NA,NaN,#N/A\n"
    assert [(clip.group, clip.start_s, clip.end_s) for clip in parse_manifest(tmp_path, text)] == [
        ("a.wav", None, None),
        ("b.wav", None, None),
    ]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("training VAL valid dev eval", "train validation validation validation test"),
        ("dev eval", "train test"),
        ("NA dev", "train validation"),
    ],
)
def test_usual_split_names_are_read(tmp_path, names, expected):
    text = "path,label,split\n" + "".join(f"{index}.wav,x,{name}\n" for index, name in enumerate(names.split()))
    assert [clip.split for clip in parse_manifest(tmp_path, text)] == expected.split()


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("start_s;end_s", "0:05;1:10.5", (5, 70.5)),
        ("start_s;end_s", "00:59:59,5;1:00:02", (3599.5, 3602)),
        ("start_s;end_s", "0,125;2,375", (0.125, 2.375)),
        ("start_ms;end_ms", "250;1500", (0.25, 1.5)),
        ("start_s;Duration", "3;1.1", (3, 4.1)),
        ("offset;duration", "3;2", (3, 5)),
        ("Begin Time (s);End Time (s);File Offset (s)", "104;107;44", (44, 47)),
        ("onset;offset", "3;4", (3, 4)),
    ],
)
def test_times_are_converted_to_seconds(tmp_path, header, cells, expected):
    (clip,) = parse_manifest(tmp_path, f"path;label;{header}\na.wav;x;{cells}")
    assert (clip.start_s, clip.end_s) == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "dog,rain"],
        ["dog", "rain", "Rain; Dog"],
        ["dog", "rain", "dog+rain"],
        ["Guitar,Music", "Piano,Music"],
        ["dog", "['dog', 'rain']"],
        ["[0]", "[0, 1]"],
        ["dog", "('dog', 'rain')"],
        ["dog", "[dog, rain]"],
        ["dog", "cat", "dog cat"],
        ["犬", "猫", "犬、猫"],
        ["dog", "cat; wind"],
        ["dog, rain", "cat, wind", "dog, wind"],
    ],
)
def test_cell_that_joins_labels_raises_input_error(tmp_path, labels):
    text = "path,label\n" + "".join(f'{index}.wav,"{label}"\n' for index, label in enumerate(labels))
    with pytest.raises(InputError, match=rf"(?s)join several labels.*line {len(labels) + 1}"):
        parse_manifest(tmp_path, text)


def test_separators_within_names_are_kept(tmp_path):
    labels = ["Baby cry, infant cry", "Warbler, Palm", "Warbler, Yellow", "R&B", "R", "C#/Db", "1,000 Hz", "2,000 Hz"]
    labels += ["bird|song", "bird|call", "Car", "Alarm", "Car alarm"]
    text = "path,label\n" + "".join(f'{index}.wav,"{label}"\n' for index, label in enumerate(labels))
    assert [clip.label for clip in parse_manifest(tmp_path, text)] == labels
