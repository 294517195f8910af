import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from noisy_sed import openset
from noisy_sed.analysis.openset_run import OpenSetRun
from noisy_sed.config.openset import create_schema
from noisy_sed.identification.builders import build_detector
from noisy_sed.linalg.kernel_ridge import count_centres
from noisy_sed.main import main
from noisy_sed.openset.protocol import generate_synthetic_sets
from noisy_sed.openset.registry import DETECTORS

MANUAL = (Path(__file__).parents[2] / "docs/openset.md").read_text("utf-8")
KSE_CONFIG, BEST_CONFIG = "--config=configs/openset_kse.py", "--config=configs/openset_best.py"
NO_COMPARISONS = ["--config.protocol.repeats=0", "--config.compare.detectors=()"]
BASELINE_DETECTORS = {"one_class_svm", "knn", "class_mean"}
DEFAULT_DETECTORS = {"kse", *BASELINE_DETECTORS, *(f"kse+{name}" for name in BASELINE_DETECTORS)}


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


@pytest.fixture(scope="module")
def splits():
    return generate_synthetic_sets(class_count=5, class_size=40, unlabelled_count=150, dimensions=12, separation=5)


@pytest.fixture(scope="module")
def data_directory(splits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, split in zip(("train", "dev", "test"), splits, strict=True):
        rows = list(zip(split.ids, np.char.replace(split.labels, "class_00", "=1+1"), split.vectors, strict=True))
        lines = ["\t".join([id_, "2.5", label if name == "train" else "-", *map(str, row)]) for id_, label, row in rows]
        (directory / f"{name}.tsv").write_text("\n".join(["id\tduration\tlanguage", *lines]))
        (directory / f"{name}_key.tsv").write_text("".join(f"{id_}\t{label}\n" for id_, label, _ in rows))
    return directory


def run_command(config, data_directory, run_directory, *flags, keys=("train", "dev", "test", "dev_key", "test_key")):
    data_flags = [f"--config.data.{key}={data_directory / key}.tsv" for key in keys]
    return main(["openset", config, f"--workdir={run_directory}", *data_flags, *flags])


@pytest.fixture(scope="module")
def run_directory(data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert run_command(KSE_CONFIG, data_directory, directory, "--config.protocol.repeats=2") == 0
    return directory


@pytest.fixture
def custom_config_path(tmp_path, monkeypatch):
    """The manual's config file that registers a detector. The registration is discarded after the test."""
    monkeypatch.setattr(DETECTORS, "_entries", dict(DETECTORS._entries))
    (source,) = (block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "get_config" in block)
    (tmp_path / "custom.py").write_text(source)
    return tmp_path / "custom.py"


def test_kse_config_evaluates_every_detector_and_selection(run_directory, data_directory):
    results = read_results(run_directory)
    assert set(results["eer"]) == set(results["protocol_eer"]) == set(DEFAULT_DETECTORS)
    selections = {"selected", "nist_baseline", "closed_set", "random", "all_train", "all_dev", "train_and_dev"}
    assert set(results["cost"]) == selections | set(DEFAULT_DETECTORS)
    assert results["cost"]["selected"] == results["cost"]["kse"]
    assert results["cost"]["all_dev"] < 23 <= results["cost"]["closed_set"]
    assert len(results["protocol_eer"]["kse"]["per_partition"]) == 2
    assert {(row["set"], row["detector"]) for row in read_csv(run_directory / "det.csv")} >= {
        ("dev", "knn"),
        ("protocol", "kse"),
    }
    assert all((run_directory / name).read_bytes().startswith(b"\x89PNG") for name in ("dev.png", "protocol.png"))
    test_labels = (data_directory / "test_key.tsv").read_text().split()[1::2]
    assert results["cost"]["selected"] == openset.nist_cost(
        (run_directory / "submission.txt").read_text().splitlines(), test_labels
    )


def test_dev_scores_are_minimum_kse(run_directory, splits):
    train, dev, _ = splits
    rows = read_csv(run_directory / "dev_scores.csv")
    project = openset.Projection(("wccn", "lda", "length")).fit(train.vectors, train.labels).transform
    expected = np.min(
        [openset.kse(project(dev.vectors), project(members)) for members in np.split(train.vectors, 5)], axis=0
    )
    assert [row["id"] for row in rows] == dev.ids
    np.testing.assert_allclose([float(row["score"]) for row in rows], expected, atol=2e-9)
    selected = np.array([row["selected"] == "true" for row in rows])
    assert selected.sum() == round(0.23 * len(rows))
    assert expected[selected].min() >= expected[~selected].max()


def test_ground_truth_does_not_affect_predictions(run_directory, data_directory, tmp_path):
    assert run_command(KSE_CONFIG, data_directory, tmp_path, *NO_COMPARISONS, keys=("train", "dev", "test")) == 0
    assert read_results(tmp_path)["cost"] == read_results(tmp_path)["eer"] == {}
    for name in ("submission.txt", "dev_scores.csv"):
        assert (tmp_path / name).read_text() == (run_directory / name).read_text()


def test_best_config_runs_without_test_file(data_directory, tmp_path, capsys):
    assert run_command(BEST_CONFIG, data_directory, tmp_path, *NO_COMPARISONS, keys=("train", "dev")) == 0
    assert f"fraction of dev: {read_results(tmp_path)['share']['used']:.1%}" in capsys.readouterr().out
    assert not (tmp_path / "submission.txt").exists()


def test_synthetic_data_is_reported(tmp_path, capsys):
    assert main(["openset", BEST_CONFIG, f"--workdir={tmp_path}", *NO_COMPARISONS]) == 0
    assert "synthetic" in capsys.readouterr().out
    assert "synthetic" in read_results(tmp_path)["data"]
    assert read_results(tmp_path)["cost"]["selected"] < read_results(tmp_path)["cost"]["nist_baseline"]


def test_failed_and_subsampled_comparisons_are_noted(data_directory, tmp_path):
    lines = (data_directory / "train.tsv").read_text().splitlines()
    (tmp_path / "small.tsv").write_text("\n".join(lines[40:]))  # the first class keeps one vector
    flags = [f"--config.data.train={tmp_path}/small.tsv", "--config.compare.max_vectors=100", *NO_COMPARISONS]
    flags += ["--config.compare.detectors=kse", "--config.detector.kind=knn", "--config.backend.kind=linear"]
    assert run_command(KSE_CONFIG, data_directory, tmp_path / "run", *flags) == 0
    notes = " ".join(read_results(tmp_path / "run")["notes"])
    assert "kse is not compared. The class '=1+1' has 1 vector" in notes
    assert "all_dev uses a random 100 of its 150" in notes


@pytest.mark.parametrize(("landmarks", "is_approximate"), [(58, True), (59, False)])  # 350 vectors
def test_approximate_kernel_is_noted(data_directory, tmp_path, landmarks, is_approximate):
    flag = f"--config.detector.landmarks={landmarks}"
    assert run_command(BEST_CONFIG, data_directory, tmp_path / "run", *NO_COMPARISONS, flag, keys=("train", "dev")) == 0
    assert any("kernel is approximated" in note for note in read_results(tmp_path / "run")["notes"]) == is_approximate


def test_finished_run_is_reused_and_changes_are_errors(run_directory, data_directory, tmp_path, capsys):
    before = {path: path.stat().st_mtime_ns for path in run_directory.iterdir()}
    moved = shutil.copytree(data_directory, tmp_path / "moved")
    assert run_command(KSE_CONFIG, moved, run_directory, "--config.protocol.repeats=2") == 0
    (moved / "train.tsv").write_text((data_directory / "train.tsv").read_text().rpartition("\n")[0])
    assert run_command(KSE_CONFIG, moved, run_directory, "--config.protocol.repeats=3") == 1
    error = capsys.readouterr().err
    assert "protocol.repeats was 2, and is now 3" in error
    assert "data.train was '200 vectors" in error
    assert before == {path: path.stat().st_mtime_ns for path in run_directory.iterdir()}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.data.dev=", "config.data.dev is not set"),
        ("--config.data.test=nowhere.tsv", "config.data.test: there is no file"),
        ("--config.data.dev_key={data}/test_key.tsv", "test_key.tsv, line 1: no vector has the id"),
        ("--config.backend.kind=detector", "does not classify"),
        ("--config.detector.kind=energy", "'energy' scores a classifier's logits"),
        ("--config.compare.detectors=max_probability", "'max_probability' scores a classifier's logits"),
        ("--config.selection.share=23", "at most 1"),
    ],
)
def test_invalid_config_writes_nothing(flag, message, data_directory, tmp_path, capsys):
    assert run_command(KSE_CONFIG, data_directory, tmp_path / "run", flag.format(data=data_directory)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_moved_run_labels_new_files(run_directory, data_directory, splits, tmp_path):
    moved, output_path = shutil.copytree(run_directory, tmp_path / "moved"), tmp_path / "labels.csv"
    np.save(tmp_path / "one.npy", splits[2].vectors[5:6])
    vector_paths = [str(data_directory / "test.tsv"), str(tmp_path / "one.npy")]
    for _ in range(2):  # the second call replaces the first output
        assert main(["label", str(moved), *vector_paths, f"--out={output_path}"]) == 0
    *rows, single_row = read_csv(output_path)
    expected_labels = (run_directory / "submission.txt").read_text().replace("=", "'=").splitlines()
    assert [row["label"] for row in rows] == expected_labels
    assert (single_row["label"], single_row["score"]) == (rows[5]["label"], rows[5]["score"])


def test_columns_are_matched_by_name_with_stored_options(splits, tmp_path, capsys):
    names = [f"feature_{letter}" for letter in "abcdefghijkl"]
    for index, (name, split) in enumerate(zip(("train", "dev", "test"), splits, strict=True)):
        frame = pd.DataFrame(split.vectors, columns=names).assign(recording=split.ids, age=30, species=split.labels)
        frame[np.roll(frame.columns, index)].to_csv(tmp_path / f"{name}.tsv", index=False)
    flags = [f"--config.data.columns.{setting}" for setting in ("id=recording", "label=species", "ignored=age")]
    assert (
        run_command(BEST_CONFIG, tmp_path, tmp_path / "run", *flags, *NO_COMPARISONS, keys=("train", "dev", "test"))
        == 0
    )
    expected = (
        openset.OpenSetSystem().fit(splits[0].vectors, splits[0].labels, splits[1].vectors).predict(splits[2].vectors)
    )
    assert (tmp_path / "run/submission.txt").read_text().split() == expected.tolist()
    frame.assign(snr=3.5).iloc[:, ::-1].to_csv(tmp_path / "more.csv", index=False)
    arguments = ["label", f"{tmp_path}/run", f"{tmp_path}/more.csv", f"--out={tmp_path}/labels.csv"]
    assert main(arguments) == 1
    assert "'snr' is extra" in capsys.readouterr().err
    assert main([*arguments, "--ignored-columns=age,snr"]) == 0
    rows = read_csv(tmp_path / "labels.csv")
    assert [(row["id"], row["label"]) for row in rows] == list(zip(splits[2].ids, expected, strict=True))


@pytest.mark.parametrize("config", [KSE_CONFIG, BEST_CONFIG])
def test_near_duplicates_do_not_change_results(config, splits, tmp_path):
    train, dev, test = splits
    noisy = train.vectors + 0.02 * np.random.default_rng(0).normal(size=train.vectors.shape)
    np.savez(tmp_path / "clean.npz", vectors=train.vectors, labels=train.labels)
    np.savez(tmp_path / "noisy.npz", vectors=np.vstack([train.vectors, noisy]), labels=np.tile(train.labels, 2))
    flags = ["--config.protocol.repeats=1", "--config.compare.detectors=()"]
    for name, split in (("dev", dev), ("test", test)):
        np.save(tmp_path / name, split.vectors)
        flags.append(f"--config.data.{name}={tmp_path}/{name}.npy")
    outputs = []
    for path in (tmp_path / "clean", tmp_path / "noisy"):
        assert main(["openset", config, f"--workdir={path}", f"--config.data.train={path}.npz", *flags]) == 0
        outputs.append([(path / "submission.txt").read_text(), *map(read_results(path).get, ("share", "protocol_eer"))])
    assert outputs[0] == outputs[1]


def test_label_does_not_overwrite_other_files(run_directory, data_directory):
    for output_path in (data_directory / "test.tsv", data_directory / "train.tsv", run_directory / "dev_scores.csv"):
        before = output_path.read_bytes()
        assert main(["label", str(run_directory), str(data_directory / "test.tsv"), f"--out={output_path}"]) == 1
        assert output_path.read_bytes() == before


def test_every_detector_builds_and_every_key_is_documented():
    schema = create_schema()
    names = [name for name in schema.settings["detector.kind"].choices if name not in ("energy", "max_probability")]
    assert len({repr(build_detector(name, schema.create_config())) for name in names}) == len(names) == 12
    assert [name for name in (*schema.settings, *DETECTORS, *names) if f"`{name}`" not in MANUAL] == []


def test_summary_describes_systems_and_metrics(run_directory):
    context = OpenSetRun(run_directory).build_summary_context()
    rows = {row["System"]: row for row in context["rows"]}
    assert rows["This run's system (selected)"]["Test cost"] == f"{read_results(run_directory)['cost']['selected']:.1f}"
    assert "±" in rows["knn"]["Protocol EER, %"]
    assert context["lines"][1].endswith("as configured.")
    assert "mean of 2 partitions" in " ".join(context["notes"])


def test_documented_custom_detector_runs_and_labels(custom_config_path, data_directory, tmp_path, capsys):
    config_flag, run_directory = f"--config={custom_config_path}", tmp_path / "run"
    flags = ["--config.compare.detectors=knn,class_support", "--config.protocol.repeats=2"]
    flags += ["--config.projection.steps=centre"]
    assert run_command(config_flag, data_directory, run_directory, *flags) == 0
    results = read_results(run_directory)
    assert list(results["eer"]) == list(results["protocol_eer"]) == ["median_distance", "knn", "class_support"]
    assert results["eer"]["median_distance"] < 35
    assert results["cost"]["median_distance"] == results["cost"]["selected"] < results["cost"]["closed_set"]
    del DETECTORS._entries["median_distance"]
    arguments = ["label", str(run_directory), str(data_directory / "test.tsv"), f"--out={tmp_path}/labels.csv"]
    assert main(arguments) == 1
    assert "Unknown detector 'median_distance'" in capsys.readouterr().err
    assert main([*arguments, config_flag]) == 0
    labels = [row["label"].lstrip("'") for row in read_csv(tmp_path / "labels.csv")]
    assert labels == (run_directory / "submission.txt").read_text().splitlines()


def test_unserialisable_detector_writes_nothing(custom_config_path, data_directory, tmp_path, capsys):
    source = custom_config_path.read_text()
    custom_config_path.write_text(source.replace("self.medians_ =", "self.cache = {}; self.medians_ ="))
    assert run_command(f"--config={custom_config_path}", data_directory, tmp_path / "run") == 1
    assert "Cannot save MedianDistance.cache of type dict" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_documented_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, variables = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), {}
    exec("\n".join(block for block in blocks if "get_config" not in block), variables)
    for name in ("system", "pipeline"):
        outlier_scores = -variables[name].score_samples(variables["unlabelled"])
        assert openset.equal_error_rate(outlier_scores, np.arange(100) >= 80) < 10


def test_manual_gives_actual_threshold_of_approximate_kernel():
    (threshold,) = {int(text.replace(",", "")) for text in re.findall(r"(?:over|for up to) ([\d,]+) vectors", MANUAL)}
    landmark_count = create_schema().defaults["detector.landmarks"]
    assert [count_centres(threshold + extra, landmark_count) for extra in (0, 1)] == [threshold, landmark_count]
