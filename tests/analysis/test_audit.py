import csv
import json
import shutil
from pathlib import Path

import pytest

import noisy_sed
from noisy_sed.data.sources.manifest import read_manifest
from noisy_sed.io import tables
from noisy_sed.main import main

TRUE_LABELS = {"low/1.wav": "007", "low/2.wav": "007", "high/3.wav": "drop"}  # of the clips with flipped labels


@pytest.fixture
def run_audit(run_directory, tmp_path, capsys):
    """Runs `audit` into `tmp_path` once, and returns a function that reruns it and returns its standard error."""

    def run_command(*flags, expected_status=0):
        assert main(["audit", str(run_directory), f"--out={tmp_path}", *flags]) == expected_status
        return capsys.readouterr().err

    run_command.first_stderr = run_command()
    return run_command


def read_rows(path, key="path"):
    return {row[key]: row for _, row in tables.read_records(path, [key])}


def read_cleaned_clips(directory):
    return {"/".join(Path(clip.path).parts[-2:]): clip for clip in read_manifest(directory / "cleaned.csv")}


def write_decisions(directory, decisions):
    """Saves `audit.csv` as a European spreadsheet does: sorted, with semicolons, decimal commas and a notes column."""
    path = directory / "audit.csv"
    rows = sorted(csv.DictReader(path.read_text("utf-8-sig").splitlines()), key=lambda row: row["path"])
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys([*rows[0], "notes"])), delimiter=";")
        writer.writeheader()
        for row in rows:
            cells = {"decision": decisions[row["path"]], "notes": "=reviewed"} if row["path"] in decisions else {}
            writer.writerow(row | {"score": row["score"].replace(".", ",")} | cells)


def test_audit_ranks_all_non_test_clips_with_flipped_labels_first(run_audit, data_directory, tmp_path):
    rows, manifest_rows = read_rows(tmp_path / "audit.csv"), read_rows(data_directory / "manifest.csv")
    assert rows.keys() == {path for path, row in manifest_rows.items() if row["split"] != "test"}
    assert {path: rows[path]["suggested_label"] for path in list(rows)[:3]} == TRUE_LABELS
    assert [row["kind"] for row in rows.values()] == ["mislabelled"] * 3 + ["ok"] * 40
    scores = [float(row["score"]) for row in rows.values()]
    assert scores == sorted(scores, reverse=True)
    assert "'=$" in (tmp_path / "audit.csv").read_text("utf-8")
    rates = {label[0]: float(row["noise_rate"]) for label, row in read_rows(tmp_path / "noise.csv", "label").items()}
    assert rates == pytest.approx({"0": 0, "d": 0, "=": 100 * 3 / 17}, abs=6)


def test_audit_reports_duplicates_across_splits(run_audit, tmp_path):
    assert "low/0.wav (test) = <b>a, é.wav (copy)" in run_audit.first_stderr
    assert read_rows(tmp_path / "audit.csv")["<b>a, é.wav"]["duplicate_of"] == "low/0.wav"
    assert list(read_rows(tmp_path / "duplicates.csv")) == ["low/0.wav", "<b>a, é.wav"]


def test_cleaned_manifest_preserves_splits_and_is_valid_training_input(
    run_audit, data_directory, tmp_path, tiny_config
):
    rows = read_rows(tmp_path / "audit.csv")
    corrections = {path: label for path, label in TRUE_LABELS.items() if rows[path]["split"] == "train"}
    assert 0 < len(corrections) < len(TRUE_LABELS)
    expected = [
        (clip.audio.resolve(), corrections.get(clip.path, clip.label), clip.split)
        for clip in read_manifest(data_directory / "manifest.csv")
    ]
    cleaned_clips = read_cleaned_clips(tmp_path).values()
    assert [(clip.audio.resolve(), clip.label, clip.split) for clip in cleaned_clips] == expected
    results = noisy_sed.train(tiny_config({"data.source": str(tmp_path / "cleaned.csv")}), tmp_path / "retrained")
    assert results["trials"][0]["accuracy"]["mean"] == 100
    original_bytes = (tmp_path / "cleaned.csv").read_bytes()
    assert main(["audit", str(tmp_path / "retrained"), f"--out={tmp_path}"]) == 1  # cleaned.csv is that run's input
    assert (tmp_path / "cleaned.csv").read_bytes() == original_bytes


def test_apply_updates_manifest_and_rerun_preserves_decisions_and_notes(run_audit, tmp_path):
    write_decisions(
        tmp_path, {"low/1.wav": " Keep", "low/3.wav": "action:drop", "low/4.wav": "class:drop", "high/1.wav": "007"}
    )
    edited_audit, generated_manifest = (tmp_path / "audit.csv").read_bytes(), (tmp_path / "cleaned.csv").read_bytes()
    assert "not applied yet" in run_audit()
    assert (tmp_path / "cleaned.csv").read_bytes() == generated_manifest
    assert [path.read_bytes() for path in tmp_path.glob("edited/*")] == [edited_audit]
    expected_prefixes = {"low/1.wav": "=$\\", "low/2.wav": "007", "low/4.wav": "dro", "high/1.wav": "007"}
    for flags in (["--apply"], []):
        assert "not applied" not in run_audit(*flags)
        clips, rows = read_cleaned_clips(tmp_path), read_rows(tmp_path / "audit.csv")
        assert {path: clips[path].label[:3] for path in expected_prefixes} == expected_prefixes
        assert "low/3.wav" not in clips
        assert (rows["low/1.wav"]["decision"], rows["low/1.wav"]["notes"]) == ("Keep", "=reviewed")


@pytest.mark.parametrize(
    ("decisions", "message"),
    [
        ({"low/1.wav": "7"}, "line 17: '7' is not keep, drop or a class"),
        ({"low/1.wav": "drop"}, "could be action:drop or class:drop"),
        ({f"high/{index}.wav": "action:drop" for index in range(18)}, "leave the class 'drop' without a training clip"),
    ],
)
def test_invalid_decision_is_reported_and_no_file_is_modified(run_audit, tmp_path, decisions, message):
    write_decisions(tmp_path, decisions)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run_audit("--apply", expected_status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


def test_decision_is_revoked_by_empty_cell_but_not_by_deleted_row(run_audit, tmp_path):
    for rows, expected_indices in (("low/1.wav,keep\nlow/2.wav,keep", [1, 2]), ("low/2.wav,", [1])):
        (tmp_path / "audit.csv").write_text(f"path,decision\n{rows}\n")
        run_audit("--apply")
        clips = read_cleaned_clips(tmp_path)
        assert [index for index in (1, 2) if clips[f"low/{index}.wav"].label != "007"] == expected_indices
    assert read_rows(tmp_path / "audit.csv")["low/1.wav"]["decision"] == "action:keep"


def test_decision_applies_to_one_time_range_of_file_in_two_splits(data_directory, tmp_path, tiny_config):
    rows = [
        f"{data_directory}/{label}/{index}.wav,{label},{split},{start_s},{start_s + 0.3}"
        for label in ("low", "high")
        for index in range(9)
        for split, start_s in (("train", 0), ("test", 0.3))
    ]
    (manifest_path := tmp_path / "ranges.csv").write_text("\n".join(["path,label,split,start_s,end_s", *rows]))
    noisy_sed.train(tiny_config({"data.source": str(manifest_path), "train.max_epochs": 1}), tmp_path / "run")
    (tmp_path / "audit.csv").write_text(f"path;start_s;end_s;decision\n{data_directory}/low/2.wav;0;0,3;drop\n")
    assert main(["audit", str(tmp_path / "run"), f"--out={tmp_path}", "--apply"]) == 0
    ranges = [(clip.start_s, clip.split) for clip in read_manifest(tmp_path / "cleaned.csv") if "low/2" in clip.path]
    assert ranges == [(0.3, "test")]


def test_audit_does_not_overwrite_unmatched_annotations_or_edited_manifest(run_audit, tmp_path):
    (tmp_path / "audit.csv").write_text("path,decision\nunlisted.wav,keep\n")
    assert "unlisted.wav is not a training or validation clip" in run_audit(expected_status=1)
    (tmp_path / "audit.csv").unlink()
    (tmp_path / "cleaned.csv").write_text("path,label\nadded.wav,dog\n")
    assert "cleaned.csv was edited" in run_audit(expected_status=1)
    assert (tmp_path / "cleaned.csv").read_text() == "path,label\nadded.wav,dog\n"


def test_class_entered_in_label_column_is_reported(run_audit, tmp_path):
    (tmp_path / "audit.csv").write_text("path,label,decision\nlow/3.wav,7,\nlow/4.wav,drop,\n")
    assert "Enter these there:\n  line 3: '007' became 'drop'\n" in run_audit("--apply", expected_status=1)


def test_corrupt_clip_list_or_trial_record_error_names_file(run_directory, tmp_path, capsys):
    run_copy = shutil.copytree(run_directory, tmp_path / "run")
    clips_path, record_path = next(run_copy.glob("clips/*")), run_copy / "trials/main/trial.json"
    for path, text in {clips_path: clips_path.read_text().partition("\n")[2], record_path: "{}"}.items():
        path.write_text(text)
        assert main(["audit", str(run_copy), f"--out={tmp_path}/out"]) == 1
        assert f"{path} is " in capsys.readouterr().err


def test_audit_and_report_of_moved_run_warn_about_missing_audio(run_directory, data_directory, tmp_path, capsys):
    moved_run = shutil.copytree(run_directory, tmp_path / "moved")
    clips_path = next(moved_run.glob("clips/*"))
    clips_path.write_text(clips_path.read_text().replace(json.dumps(str(data_directory))[1:-1], "/missing"))
    assert main(["audit", str(moved_run), f"--out={tmp_path}/out"]) == 0
    assert "55 files have moved since training" in capsys.readouterr().err
    assert main(["report", str(moved_run)]) == 0
    page = (moved_run / "report.html").read_text("utf-8")
    assert (page.count("<audio"), page.count("The audio is unavailable")) == (0, 43)
