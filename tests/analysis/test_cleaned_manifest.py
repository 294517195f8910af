"""Rounds of training and auditing, on embeddings of three separate clusters."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import noisy_sed
from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.errors import InputError
from noisy_sed.label_quality.estimation import find_label_issues
from noisy_sed.main import main
from tests.label_quality.clusters import generate_clusters

HEADER = ["", "Licence", "Label", "Path", "Split", "Latitude (°)", "group", "Notes", "manually_verified"]
TRUE_LABELS = np.arange(150) % 3
FLIPPED_INDICES = (0, 1, 2, 3, 120, 121)  # from 120, the clips are validation
ROWS = [
    [
        str(index),
        "007",
        "abc"[(true_label + (index in FLIPPED_INDICES)) % 3],
        f"{index}.wav",
        "Validation" if index >= 120 else "",
        f"-33.{index}0",
        "site 1" * (index in (10, 11)),
        ["", 'é, "b"; c\nd', "'=1+1", "-", "NA"][index % 5],
        "1",
    ]
    for index, true_label in enumerate(TRUE_LABELS)
]
SETTINGS = {"relabel.rounds": 1, "predict.kernel_share": 0.5, "train.max_epochs": 2}


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def run_audit(run_directory, output_directory, decisions=None):
    """Returns the header and the rows of `cleaned.csv`, after applying `decisions` by path."""
    if decisions:
        output_directory.mkdir(exist_ok=True)
        write_csv(output_directory / "audit.csv", [("path", "decision"), *decisions.items()])
    assert main(["audit", str(run_directory), f"--out={output_directory}", *["--apply"] * bool(decisions)]) == 0
    header, *rows = read_csv(output_directory / "cleaned.csv")
    return header, rows


def list_expected_rows(corrected_indices):
    """Returns `ROWS` with the true labels of `corrected_indices`, and with paths from a directory beside the data."""
    return [
        [*row[:2], "abc"[index % 3] if index in corrected_indices else row[2], f"../data/{row[3]}", *row[4:]]
        for index, row in enumerate(ROWS)
    ]


@pytest.fixture(autouse=True)
def relabel_all_flagged_clips(monkeypatch):
    """Makes the expected rows independent of the threshold for an automatic correction."""

    def find_confident_issues(*arguments, **options):
        issues = find_label_issues(*arguments, **options)
        issue_types = np.where(issues.issue_types == "ok", "ok", "mislabelled")
        return issues._replace(issue_types=issue_types, suggested_classes=issues.posterior.alternative_classes)

    monkeypatch.setattr("noisy_sed.analysis.audit.find_label_issues", find_confident_issues)


@pytest.fixture(scope="module")
def train_on(tiny_config):
    def train(manifest_path, run_directory, changes=None):
        paths = {"data.source": str(manifest_path), "data.embeddings": str(manifest_path.with_suffix(".npy"))}
        noisy_sed.train(tiny_config(SETTINGS | paths | (changes or {})), run_directory)
        return run_directory

    return train


@pytest.fixture
def manifest_path(tmp_path):
    (tmp_path / "data").mkdir()
    write_csv(tmp_path / "data/clips.csv", [HEADER, *ROWS])
    np.save(tmp_path / "data/clips.npy", generate_clusters(TRUE_LABELS, deviation=0.5))
    return tmp_path / "data/clips.csv"


def test_cleaned_manifest_has_same_cells_except_corrected_training_labels(train_on, manifest_path, tmp_path, capsys):
    run_directory = train_on(manifest_path, tmp_path / "run")
    shutil.rmtree(manifest_path.parent)
    assert run_audit(run_directory, tmp_path / "audit") == (HEADER, list_expected_rows({0, 1, 2, 3}))
    assert "Flagged validation clips, which only a decision changes: 2." in capsys.readouterr().out


def test_decisions_and_columns_survive_later_rounds(train_on, manifest_path, tmp_path, capsys):
    decisions = {"0.wav": "keep", "1.wav": "drop", "4.wav": "a", "120.wav": "a", "121.wav": "keep"}
    expected = [[*row, "false"] for row in list_expected_rows({2, 3, 120})]
    expected[4][2] = "a"
    for index in (0, 4, 120, 121):
        expected[index][-1] = "true"
    del expected[1]
    first_run = train_on(manifest_path, tmp_path / "run_1")
    assert run_audit(first_run, tmp_path / "audit_1", decisions) == ([*HEADER, "verified"], expected)

    second_run = train_on(tmp_path / "audit_1/cleaned.csv", tmp_path / "run_2")
    assert run_audit(second_run, tmp_path / "audit_2") == ([*HEADER, "verified"], expected)
    assert "4 are verified" in capsys.readouterr().out
    run = noisy_sed.load(second_run)
    verified_indices = np.flatnonzero(run.clips.verified)
    assert [Path(path).stem for path in run.clips.path[verified_indices]] == ["0", "4", "120", "121"]
    assert run.audit().loc[verified_indices, ["kind", "score"]].to_numpy().tolist() == [["ok", 0]] * 4
    assert run.history.doubted_clips.tolist() == [0, 0]
    with np.load(second_run / "trials/main/seed_0/outputs.npz") as outputs:  # the kernel classifier's targets
        assert not outputs["error_probabilities"][verified_indices].any()

    expected[0][2] = "a"
    assert run_audit(second_run, tmp_path / "audit_2", {"../data/0.wav": "a"})[1] == expected


def test_existing_verified_column_keeps_name_position_and_spellings(train_on, manifest_path, tmp_path):
    cells = ["x", "No", "0", *[""] * 147]
    write_csv(manifest_path, [["Verified?", *HEADER], *([cell, *row] for cell, row in zip(cells, ROWS, strict=True))])
    run_directory = train_on(manifest_path, tmp_path / "run")
    header, rows = run_audit(run_directory, tmp_path / "audit", {"1.wav": "keep"})
    assert header == ["Verified?", *HEADER]
    assert [row[0] for row in rows] == ["x", "true", *cells[2:]]
    assert [row[1:] for row in rows] == list_expected_rows({2, 3})
    assert run_audit(run_directory, tmp_path / "audit", {"1.wav": ""})[1][1][:4] == ["No", "1", "007", "b"]


@pytest.mark.parametrize("suspect_count", [0, 1])
def test_report_counts_verified_clips_and_omits_them_from_suspects(train_on, manifest_path, tmp_path, suspect_count):
    write_csv(manifest_path, [[*HEADER, "verified"], *([*row, int(row[0]) >= suspect_count] for row in ROWS)])
    run_directory = train_on(manifest_path, tmp_path / "run")
    assert main(["report", str(run_directory)]) == 0
    page = (run_directory / "report.html").read_text("utf-8")
    assert f"{150 - suspect_count} are verified" in page
    assert page.count("<article>") == page.count("<bdi>0.wav") == suspect_count


def test_training_rejects_only_unverified_clips(train_on, manifest_path, tmp_path):
    write_csv(manifest_path, [[*HEADER, "verified"], *([*row, int(row[0]) % 2 == 0] for row in ROWS)])
    changes = {"mixup.alpha": 0.3}
    for method in ("discard", "prune"):
        changes |= {f"{method}.threshold": "percentile", f"{method}.percentile": 50.0, f"{method}.start_epoch": 1}
    run = noisy_sed.load(train_on(manifest_path, tmp_path / "run", changes))
    assert len(run.pruned()) == 30
    assert set(run.pruned().index % 2) == set(run.discarded().index % 2) == {1}


def test_drawn_validation_rows_are_unchanged_and_no_column_is_added(train_on, manifest_path, tmp_path):
    flipped_mask = np.arange(150) < 18
    given_labels, true_labels = np.array([*"abc"])[[(TRUE_LABELS + flipped_mask) % 3, TRUE_LABELS]]
    write_csv(manifest_path, [("path", "label"), *((f"{i}.wav", label) for i, label in enumerate(given_labels))])
    run = noisy_sed.load(train_on(manifest_path, tmp_path / "run", {"data.validation_share": 0.3}))
    header, rows = run_audit(run.path, tmp_path / "audit")
    validation_mask = (run.clips.split == "validation").to_numpy()
    assert (run.audit().kind.sort_index()[validation_mask] == "mislabelled").any()
    assert header == ["path", "label"]
    assert [label for _, label in rows] == np.where(validation_mask, given_labels, true_labels).tolist()


def test_resume_rejects_changed_verified_cell_but_accepts_other_cells(train_on, manifest_path, tmp_path):
    def write_manifest(verified_index, comment):
        rows = ([*row, int(index == verified_index), comment] for index, row in enumerate(ROWS))
        write_csv(manifest_path, [[*HEADER, "verified", "comment"], *rows])

    write_manifest(0, "old")
    run_directory = train_on(manifest_path, tmp_path / "run")
    write_manifest(1, "old")
    with pytest.raises(InputError, match=r"(?s)other data.*only before: 0\.wav[^\n]*, verified.*only now: 1\.wav"):
        train_on(manifest_path, run_directory)
    write_manifest(0, "new")
    train_on(manifest_path, run_directory)
    assert {row[-1] for row in run_audit(run_directory, tmp_path / "audit")[1]} == {"new"}


def test_run_without_stored_rows_gets_standard_columns_and_only_given_groups(train_on, manifest_path, tmp_path):
    run_directory = train_on(manifest_path, tmp_path / "run")
    shutil.rmtree(run_directory / "manifests")  # as in format version 1
    header, rows = run_audit(run_directory, tmp_path / "audit")
    assert header == ["path", "label", "split", "group"]
    assert rows == [[row[3], row[2], row[4].lower() or "train", row[6]] for row in list_expected_rows({0, 1, 2, 3})]


def test_truncated_stored_rows_error_names_file(train_on, manifest_path, tmp_path, capsys):
    (rows_path,) = train_on(manifest_path, tmp_path / "run").glob("manifests/*")
    rows_path.write_text(json.dumps(HEADER))
    assert main(["audit", str(tmp_path / "run"), f"--out={tmp_path}/audit"]) == 1
    assert f"{rows_path} is corrupt" in capsys.readouterr().err


def test_injected_out_of_vocabulary_clip_has_no_cells_of_another_row(train_on, manifest_path, tmp_path):
    write_csv(manifest_path, [[*HEADER, "verified"], *([*row, int(row[2] == "c")] for row in ROWS)])
    changes = {"noise.out_of_vocabulary": 0.1, "noise.left_out_classes": ("c",)}
    run = noisy_sed.load(train_on(manifest_path, tmp_path / "run", changes))
    replacements = run.clips[run.clips.true_label == ""]
    _, rows = run_audit(run.path, tmp_path / "audit")
    rows_by_path = {Path(row[3]).name: row for row in rows}
    clips = replacements[replacements.split == "validation"]
    assert len(clips) == 2
    for clip in clips.itertuples():
        assert rows_by_path[clip.path] == ["", "", clip.label, f"../data/{clip.path}", "validation", *[""] * 4, "false"]


@pytest.mark.parametrize("file_name", ["cleaned.npz", "cleaned.npy"])
def test_sorted_cleaned_manifest_keeps_its_embeddings(train_on, tiny_config, manifest_path, tmp_path, file_name):
    header, rows = run_audit(train_on(manifest_path, tmp_path / "run"), tmp_path / "audit")
    write_csv(tmp_path / "audit/cleaned.csv", [header, *sorted(rows, key=lambda row: row[2])])
    paths = {"data.source": f"{tmp_path}/audit/cleaned.csv", "data.embeddings": f"{tmp_path}/audit/{file_name}"}
    clips, vectors = DatasetBuilder(tiny_config(paths)).source.clips, np.load(manifest_path.with_suffix(".npy"))
    np.testing.assert_allclose([clip.vector for clip in clips], [vectors[int(clip.audio.stem)] for clip in clips], 1e-6)


def test_class_number_follows_corrected_label_and_requested_columns_are_printed(
    train_on, manifest_path, tmp_path, capsys
):
    rows = [[row[3], "abc".index(row[2]), row[2], row[4] or "train"] for row in ROWS]
    write_csv(manifest_path, [["filename", "target", "category", "Teil"], *rows])
    _, cleaned_rows = run_audit(
        train_on(manifest_path, tmp_path / "run", {"data.columns.split": "Teil"}), tmp_path / "a"
    )
    assert [row[1:3] for row in cleaned_rows[:4]] == [["0", "a"], ["1", "b"], ["2", "c"], ["0", "a"]]
    assert "--config.data.columns.split=Teil" in capsys.readouterr().out


def test_run_without_groups_resumes_although_a_speaker_column_is_recognised(train_on, manifest_path, tmp_path):
    write_csv(manifest_path, [["path", "label", "speaker"], *([row[3], row[2], int(row[0]) // 6] for row in ROWS)])
    clips = noisy_sed.load(train_on(manifest_path, tmp_path / "run", {"data.columns.group": ""})).clips
    assert noisy_sed.load(train_on(manifest_path, tmp_path / "run")).clips.equals(clips)
    with pytest.raises(InputError, match="other data"):
        train_on(manifest_path, tmp_path / "run", {"data.columns.group": "speaker"})
