"""Public data sets' headers and directory layouts, with invented rows."""

import datetime
import json
from pathlib import Path

import openpyxl
import pytest

from noisy_sed.data.sources import SourceOptions, read_source, read_unlabelled_clips
from noisy_sed.data.sources.manifest import ManifestOptions
from noisy_sed.errors import InputError

BIRDCLEF = "primary_label,secondary_labels,type,latitude,longitude,scientific_name,common_name,"
# The table's path, its header, a row, the audio's path, and the clip's expected fields. {n} is the row index.
LAYOUTS = {
    "esc50": (
        "meta/esc50.csv",
        "filename,fold,target,category,esc10,src_file,take",
        "1-{g}-{n}.wav,1,{c},{label},True,{g},A",
        "audio/1-{g}-{n}.wav",
        {"group": "{g}"},
    ),
    "urbansound8k": (
        "metadata/UrbanSound8K.csv",
        "slice_file_name,fsID,start,end,salience,fold,classID,class",
        "{g}-{c}-0-{n}.wav,{g},0.{n},4.{n},1,{g},{c},{label}",
        "audio/fold{g}/{g}-{c}-0-{n}.wav",
        {"group": "{g}", "start_s": "None", "end_s": "None"},
    ),
    "fsd50k": (
        "FSD50K.ground_truth/dev.csv",
        "fname,labels,mids,split",
        "6{n},{label},/m/0{c},{short_split}",
        "FSD50K.dev_audio/6{n}.wav",
        {"split": "{split}"},
    ),
    "birdclef_2021": (
        "train_metadata.csv",
        BIRDCLEF + "author,date,filename,license,rating,time,url",
        "{label},[],['call'],-1.5,2,S {c},C {c},A,2012-08-12,XC{n}.ogg,CC,3.5,09:30,u",
        "train_short_audio/{label}/XC{n}.ogg",
        {},
    ),
    "birdclef_2026": (
        "train.csv",
        BIRDCLEF + "class_name,inat_taxon_id,author,license,rating,url,filename,collection",
        "{label},\"['a', 'b']\",[],-1.5,2,S {c},C {c},Aves,{c},A,cc,0.0,u,{label}/iNat{n}.ogg,iNat",
        "train_audio/{label}/iNat{n}.ogg",
        {},
    ),
    "dcase_scenes": (
        "meta.csv",
        "filename\tscene_label\tidentifier\tsource_label",
        "audio/{n}-a.wav\t{label}\tlyon-{g}\ta",
        "audio/{n}-a.wav",
        {"group": "lyon-{g}"},
    ),
    "dcase_scenes_fold": (
        "evaluation_setup/fold1_train.csv",
        "filename\tscene_label",
        "audio/{n}-a.wav\t{label}",
        "audio/{n}-a.wav",
        {},
    ),
    "dcase_without_header": ("meta.txt", "", "audio/a{n}_0_30.wav\t{label}", "audio/a{n}_0_30.wav", {}),
    "dcase_weak": (
        "metadata/train/weak.tsv",
        "filename\tevent_labels",
        "Y{n}.wav\t{label}",
        "audio/train/weak/Y{n}.wav",
        {},
    ),
    "dcase_strong": (
        "metadata/validation/validation.tsv",
        "filename\tonset\toffset\tevent_label",
        "Y{n}.wav\t0.2\t0.4\t{label}",
        "audio/validation/Y{n}.wav",
        {"start_s": "0.2", "end_s": "0.4"},
    ),
    "hugging_face": (
        "metadata.csv",
        "file_name,label",
        "data/{split}/{n}.wav,{label}",
        "data/{split}/{n}.wav",
        {"split": "{split}"},
    ),
    "class_directories": (
        "labels.csv",
        "filename,genre",
        "{g}{n_in_class}.wav,{label}",
        "x/{label}/{g}{n_in_class}.wav",
        {},
    ),
}


def read_clips(path, **options):
    return read_source(str(path), SourceOptions(Path("unused"), "noisy", ManifestOptions(**options))).clips


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layout_loads_unedited(tmp_path, write_tone, name):
    table_name, header, row, audio_name, fields = LAYOUTS[name]
    rows = [
        {"n": n, "n_in_class": n // 2, "g": n // 4, "c": n % 2, "label": ["dog", "rain"][n % 2]}
        | ({"split": "train", "short_split": "train"} if n < 12 else {"split": "validation", "short_split": "val"})
        for n in range(16)
    ]
    write_files(tmp_path, {table_name: "\n".join([header, *(row.format(**values) for values in rows)])})
    paths = [write_tone(tmp_path / audio_name.format(**values)) for values in rows]
    clips = read_clips(tmp_path / table_name)
    assert [(clip.audio, clip.label) for clip in clips] == [
        (path, row["label"]) for path, row in zip(paths, rows, strict=True)
    ]
    assert len({clip.path for clip in clips}) == 16
    for field, template in ({"split": "train"} | fields).items():
        assert [str(getattr(clip, field)) for clip in clips] == [template.format(**values) for values in rows]
    assert [clip.audio for clip in read_unlabelled_clips(str(tmp_path / table_name))] == paths


def test_files_of_one_name_need_audio_directory(tmp_path):
    write_files(tmp_path, {"meta/t.csv": "file,label\n1.wav,x", "16k/1.wav": "", "44k/fold1/1.wav": ""})
    with pytest.raises(InputError, match=r"line 2: 1\.wav could be .*data\.audio_directory"):
        read_clips(tmp_path / "meta/t.csv")
    assert (
        read_clips(tmp_path / "meta/t.csv", audio_directory=tmp_path / "44k")[0].audio == tmp_path / "44k/fold1/1.wav"
    )


def test_missing_file_is_not_replaced_by_one_of_another_split_or_class(tmp_path):
    audio_names = ["test/0.wav", "test/1.wav", *(f"train/{index}.wav" for index in range(3))]
    write_files(tmp_path, dict.fromkeys(audio_names, "") | {"test.csv": "file,label\n0.wav,x\n1.wav,x\n2.wav,y"})
    assert [clip.audio for clip in read_clips(tmp_path / "test.csv")] == [
        tmp_path / name for name in ("test/0.wav", "test/1.wav", "2.wav")
    ]
    write_files(tmp_path / "b", {"x/0.wav": "", "y/0.wav": "", "y/1.wav": "", "t.csv": "file,label\n0.wav,x\n1.wav,x"})
    assert [clip.audio.exists() for clip in read_clips(tmp_path / "b/t.csv")] == [True, False]


@pytest.mark.parametrize("audio_names", [["dev_audio/1.wav", "eval_audio/2.wav"], ["fold1/1.wav", "fold2/2.wav"]])
def test_audio_directories_of_a_data_set_are_not_classes(tmp_path, audio_names):
    write_files(tmp_path, dict.fromkeys(audio_names, "") | {"truth/dev.csv": "fname,labels\n1,dog"})
    with pytest.raises(InputError, match=r"Set config\.data\.source to the table of labels"):
        read_clips(tmp_path)


def test_hugging_face_split_directories_are_joined(tmp_path):
    records = [{"file_name": "0.wav", "label": 7, "extra": {"a": None}}, {"file_name": "1.wav", "label": ["dog"]}]
    write_files(tmp_path, {"train/metadata.jsonl": "\n".join(map(json.dumps, records)), "train/0.wav": ""})
    write_files(tmp_path, {"test/metadata.csv": "label,file_name\ndog,0.wav"})
    assert [(clip.audio, clip.label, clip.split) for clip in read_clips(tmp_path)] == [
        (tmp_path / "test/0.wav", "dog", "test"),
        (tmp_path / "train/0.wav", "7", "train"),
        (tmp_path / "train/1.wav", "dog", "train"),
    ]
    write_files(tmp_path, {"validation/0.wav": ""})
    with pytest.raises(InputError, match="no such file with labels in validation"):
        read_clips(tmp_path)


def test_metadata_without_labels_leaves_classes_to_directories(tmp_path):
    write_files(tmp_path, {"metadata.csv": "file_name,transcription\ndog/1.wav,woof", "dog/1.wav": ""})
    assert [clip.label for clip in read_clips(tmp_path)] == ["dog"]


def test_invalid_json_line_is_named(tmp_path):
    write_files(tmp_path, {"t.jsonl": '{"audio": {"path": "a.wav"}, "label": "x"}\n\n[1]'})
    with pytest.raises(InputError, match=r"t\.jsonl, line 3: expected one JSON object"):
        read_clips(tmp_path / "t.jsonl")


KALDI_FILES = {
    "data/train/wav.scp": "1_2 corpus/a b.wav\nr2\tcorpus/c.wav\n",
    "data/train/segments": "u1 1_2 0.0 1.5\nu2 1_2 1.5 -1\nu3 r2 2 3\n",
    "data/train/utt2lang": "u3 fr\nu2 en\nu1 en\n",
    "data/train/utt2spk": "u1 s1\nu2 s1\nu3 s2\n",
    "data/test/wav.scp": "u4 corpus/d.wav\n",
    "data/test/utt2lang": "u4 fr\n",
    "corpus/a b.wav": "",
}


def test_kaldi_directories_are_joined_by_key(tmp_path):
    write_files(tmp_path, KALDI_FILES)
    assert [(c.audio, c.label, c.split, c.start_s, c.end_s) for c in read_clips(tmp_path / "data")] == [
        (tmp_path / "corpus/d.wav", "fr", "test", None, None),
        (tmp_path / "corpus/a b.wav", "en", "train", 0, 1.5),
        (tmp_path / "corpus/a b.wav", "en", "train", 1.5, None),
        (tmp_path / "corpus/c.wav", "fr", "train", 2, 3),
    ]
    clips = read_clips(tmp_path / "data/train/wav.scp", columns={"label": "utt2spk"})
    assert [clip.label for clip in clips] == ["s1", "s1", "s2"]
    assert len(read_unlabelled_clips(str(tmp_path / "data/train"))) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wav.scp", "r2 sph2pipe -f wav a.sph |", r"wav\.scp, line 1: .*Commands are not run"),
        ("segments", "u1 r9 0 1", "segments, line 1: expected an utterance, a recording"),
        ("utt2lang", "u1 en\nu1 fr", "utt2lang, lines 1 and 2: the key 'u1' occurs twice"),
        ("utt2lang", "u1 en\nu3 fr", "line 2: the label is empty"),
    ],
)
def test_invalid_kaldi_file_error_names_line(tmp_path, name, content, message):
    write_files(tmp_path, KALDI_FILES | {f"data/train/{name}": content})
    with pytest.raises(InputError, match=message):
        read_clips(tmp_path / "data/train")


def write_workbook(path, sheets, merged_range=None):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def test_workbook_cells_are_read_as_shown(tmp_path):
    rows = [
        ["Survey"],
        [None, "File", "Class", "Split", "start_s", "end_s", "verified"],
        [None, "a.wav", 7, "test", datetime.time(0, 0, 5), datetime.timedelta(minutes=1, seconds=10.5), True],
        [None, "b.wav", "Möwe", None, 0.25, 2, False],
    ]
    path = write_workbook(tmp_path / "t.xlsx", {"Notes": [["id", "name"], [7, "file"]], "Clips": rows}, "D3:D4")
    assert [(c.path, c.label, c.split, c.start_s, c.end_s, c.verified) for c in read_clips(path)] == [
        ("a.wav", "7", "test", 5, 70.5, True),
        ("b.wav", "Möwe", "test", 0.25, 2, False),
    ]


def test_sheets_are_splits_or_an_error(tmp_path):
    first, second = [["path", "label"], ["a.wav", "x"]], [["Label", "Path"], ["y", "b.wav"]]
    clips = read_clips(write_workbook(tmp_path / "t.xlsx", {"Train": first, "Test": second}))
    assert [(clip.path, clip.label, clip.split) for clip in clips] == [("a.wav", "x", "train"), ("b.wav", "y", "test")]
    with pytest.raises(InputError, match="several tables of clips, but 'June'"):
        read_clips(write_workbook(tmp_path / "t.xlsx", {"May": first, "June": second}))


def test_workbook_times_in_whole_minutes_must_be_confirmed(tmp_path):
    rows = [["path", "label", "start_s", "end_s"], ["a.wav", "x", datetime.time(0, 5), datetime.time(1, 10)]]
    path = write_workbook(tmp_path / "t.xlsx", {"Clips": rows})
    with pytest.raises(InputError, match="stores 0:05 as 5 minutes"):
        read_clips(path)
    assert read_clips(path, columns={"start_s": "start_s"})[0].end_s == 4200


def test_metadata_column_that_contradicts_class_directories_is_ambiguous(tmp_path):
    rows = {"dog/1.wav": "en", "dog/2.wav": "fr", "cat/3.wav": "en"}
    text = "file_name,language\n" + "".join(f"{name},{language}\n" for name, language in rows.items())
    write_files(tmp_path, dict.fromkeys(rows, "") | {"metadata.csv": text})
    with pytest.raises(InputError, match=r"subdirectories, or the column 'language'.*data\.columns\.label"):
        read_clips(tmp_path)
    assert {clip.label for clip in read_clips(tmp_path, columns={"label": ""})} == {"cat", "dog"}
    assert {clip.label for clip in read_clips(tmp_path, columns={"label": "language"})} == {"en", "fr"}
