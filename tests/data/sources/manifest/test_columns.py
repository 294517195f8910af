import csv
import io
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from noisy_sed.data.sources.manifest import ManifestOptions, read_manifest
from noisy_sed.errors import InputError

NAMES = {
    "path": ["path", "File Name", "fname", "audio_filepath", "Datei"],
    "label": ["label", "Category", "class_name", "species", "scene_label"],
    "split": ["split", "data_split", "Subset", "usage", "partition"],
}
TIME_NAMES = [("start_s", "end_s"), ("t_start", "t_end"), ("From", "To"), ("Begin Time (s)", "End Time (s)")]
OTHER_COLUMNS = {
    "rating": "4.5",
    "time": "06:30",
    "low_freq": "200",
    "start_date": "2020",
    "gender": "1",
    "notes": "a, b",
}


def read_text(directory, text, **columns):
    (directory / "clips.csv").write_text(text, encoding="utf-8")
    return read_manifest(directory / "clips.csv", options=ManifestOptions(columns))


@settings(max_examples=150)
@given(st.data())
def test_any_usual_names_order_and_dialect_give_same_clips(tmp_path_factory, data):
    expected = [("a b.wav", "été", "train", 0.5, 65), ("c.flac", "NA", "test", 61, 3700.25)]
    header = [*(data.draw(st.sampled_from(names)) for names in NAMES.values()), *data.draw(st.sampled_from(TIME_NAMES))]
    rows = [list(map(str, row)) for row in expected]
    if data.draw(st.booleans()):
        rows[0][3:], rows[1][3:] = ["0:00.5", "1:05"], ["00:01:01", "1:01:40.25"]
    for name in data.draw(st.lists(st.sampled_from(sorted(OTHER_COLUMNS)), unique=True)):
        header, rows = [*header, name], [[*row, OTHER_COLUMNS[name]] for row in rows]
    order, text = data.draw(st.permutations(range(len(header)))), io.StringIO()
    text.write(data.draw(st.sampled_from(["", "\ufeff", "Survey of 2020\n\n"])))
    quoting = data.draw(st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer = csv.writer(text, delimiter=data.draw(st.sampled_from(",;\t")), quoting=quoting)
    writer.writerows([row[index] for index in order] for row in (header, *rows))
    clips = read_text(tmp_path_factory.getbasetemp(), text.getvalue())
    assert [(clip.path, clip.label, clip.split, clip.start_s, clip.end_s) for clip in clips] == expected


@pytest.mark.parametrize(
    ("text", "key", "value", "expected"),
    [
        ("file,class,species\na.wav,bird,crow\nb.wav,bird,jay", "label", "species", {"label": "jay"}),
        ("file,Tier\na.wav,x\nb.wav,y", "label", "tier", {"label": "y"}),
        ("wav,file,label\na.wav,c.wav,x\nb.wav,d.wav,y", "path", "file", {"path": "d.wav"}),
        ("a.wav\tx\t1\nb.wav\ty\t2", "label", "2", {"label": "y"}),
        ("path,label,Teil\na.wav,x,train\nb.wav,y,test", "split", "Teil", {"split": "test"}),
        ("path,label,is_valid\na.wav,x,False\nb.wav,y,True", "split", "is_valid", {"split": "validation"}),
        ("path,label,subset\na.wav,x,clean\nb.wav,y,noisy", "split", "", {"split": "train"}),
        ("path,label,onset\na.wav,x,1\nb.wav,y,2", "start_s", "onset", {"start_s": 2}),
        ("path,label,song_start,song_end\na.wav,x,1,2\nb.wav,y,2,3", "start_s", "", {"start_s": None}),
        ("path,label,start_sample,end_sample\nb.wav,y,0,8000", "start_s", "", {"end_s": None}),
        ("path,label,Anfang,Schluss\nb.wav,y,1,2\nb.wav,y,5,6", "start_s", "", {"start_s": None}),
    ],
)
def test_ambiguous_column_error_names_key_that_settles_it(tmp_path, text, key, value, expected):
    with pytest.raises(InputError, match=rf"clips\.csv.*data\.columns\.{key}"):
        read_text(tmp_path, text)
    clip = read_text(tmp_path, text, **{key: value})[-1]
    assert {name: getattr(clip, name) for name in expected} == expected


def test_unknown_requested_column_error_lists_columns(tmp_path):
    with pytest.raises(InputError, match=r"data\.columns\.split is 'part', .* are: path, label\."):
        read_text(tmp_path, "path,label\na.wav,x", split="part")


def test_column_named_after_its_role_takes_precedence(tmp_path):
    (clip,) = read_text(tmp_path, "file,path,category,label,usage,split\nb.wav,a.wav,animal,dog,test,train")
    assert (clip.path, clip.label, clip.split) == ("a.wav", "dog", "train")


@pytest.mark.parametrize(("name", "expected"), [("is_test", ["test", "train"]), ("isTrain", ["train", "test"])])
def test_boolean_column_gives_split(tmp_path, name, expected):
    assert [clip.split for clip in read_text(tmp_path, f"path,label,{name}\na.wav,x,1\nb.wav,x,0")] == expected


def test_selected_and_ignored_columns_are_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "noisy_sed"):
        read_text(tmp_path, "filename,target,category,take\na.wav,0,dog,A\nb.wav,1,cat,A")
    assert "path=filename, label=category. Ignored: target, take" in caplog.text


def format_groups(header, create_cells):
    return f"path,label,{header}\n" + "".join(f"{i}.wav,{'xy'[i % 2]},{create_cells(i)}\n" for i in range(32))


def test_coarsest_nested_group_column_is_read_and_crossed_ones_are_ambiguous(tmp_path):
    clips = read_text(tmp_path, format_groups("recording_id,speaker", lambda i: f"r{i // 2},s{i // 8}"))
    assert [clip.group for clip in clips] == [f"s{index // 8}" for index in range(32)]
    with pytest.raises(InputError, match=r"'session' or 'speaker'.*data\.columns\.group"):
        read_text(tmp_path, format_groups("session,speaker", lambda i: f"r{i % 5},s{i // 8}"))


def test_speaker_column_is_no_group_if_it_is_the_class(tmp_path):
    text = "path,label,speaker\n" + "".join(f"{index}.wav,s{index % 5},{index % 5}\n" for index in range(20))
    assert all(clip.group == clip.path for clip in read_text(tmp_path, text))


def test_recognised_group_in_two_splits_is_a_warning_and_requested_one_an_error(tmp_path, caplog):
    text = format_groups("speaker,split", lambda i: f"s{i // 8},{'test' if i % 8 < 2 else 'train'}")
    assert sum(clip.split == "test" for clip in read_text(tmp_path, text)) == 8
    assert "same speaker in several splits" in caplog.text
    with pytest.raises(InputError, match="group 's0' is in both test and train"):
        read_text(tmp_path, text, group="speaker")


def test_times_of_source_recording_are_not_read_and_times_beyond_files_are_an_error(tmp_path, write_tone):
    for name in "ab":
        write_tone(tmp_path / f"{name}.wav", seconds=2)
    header = "file,label,start,end\n"
    assert [clip.start_s for clip in read_text(tmp_path, header + "a.wav,x,0.5,2.5\nb.wav,y,30,32")] == [None, None]
    assert [clip.start_s for clip in read_text(tmp_path, header + "a.wav,x,0.5,2\nb.wav,y,1,1.5")] == [0.5, 1]
    with pytest.raises(InputError, match=r"a\.wav lasts 2\.000 s.*data\.columns\.start_s"):
        read_text(tmp_path, header + "a.wav,x,500,1500\nb.wav,y,800,900")


@pytest.mark.parametrize(
    ("header", "first", "second", "key"),
    [
        ("held_out", "0", "1", "split"),
        ("TestData", "no", "yes", "split"),
        ("dataset", "train_set", "test_set", "split"),
        ("purpose", "", "test", "split"),
        ("relative_start,relative_end", "0,1", "2,3", "start_s"),
        ("note_onset,note_offset", "0,1", "2,3", "start_s"),
        ("in,out", "0,1", "2,3", "start_s"),
        ("tbeg,tdur", "0,1", "2,1", "start_s"),
        ("time_s", "0", "2", "start_s"),
        ("dataset,is_valid,split_seed,dev", "a,1,42,", "b,1,42,", None),
        ("endangered,stop_id,dc_offset,onset_count,seconds", "0,1,0.1,3,5", "1,2,0.2,4,5", None),
        ("start_freq,end_freq", "10,20", "30,40", None),
    ],
)
def test_only_columns_that_look_like_a_split_or_time_are_errors(tmp_path, header, first, second, key):
    text = f"path,label,{header}\na.wav,x,{first}\nb.wav,y,{second}"
    if key:
        with pytest.raises(InputError, match=rf"looks like .*data\.columns\.{key}"):
            read_text(tmp_path, text)
    assert len(read_text(tmp_path, text, **({key: ""} if key else {}))) == 2


@pytest.mark.parametrize(
    "text",
    [
        'path\tsentence\tlabel\na.wav\t"Hello there\tx\nb.wav\tBye now"\ty\n',
        'path\tlabel\tsentence\na.wav\tx\t"Hello," he said\nb.wav\ty\t"Bye',
        'path\tlabel\tnotes\na.wav\tx\t"two\nlines"\nb.wav\t"y"\t',
        '"path" "label"\n"1" "a.wav" "x"\n"2" "b.wav" "y"\n',
        "1,2,verified\na.wav,x,true\nb.wav,y,false",
    ],
)
def test_stray_quotes_and_unnamed_columns_lose_no_row(tmp_path, text):
    assert [(clip.path, clip.label) for clip in read_text(tmp_path, text)] == [("a.wav", "x"), ("b.wav", "y")]
