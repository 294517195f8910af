"""Open-set runs and saved estimators of format version 1 keep working."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from noisy_sed import openset
from tests.compatibility import scenarios
from tests.compatibility.assertions import assert_matches, hash_files

TOLERANCE = 1e-4  # some kernels are evaluated in float32


@pytest.mark.parametrize("name", scenarios.OPENSET_RUNS)
def test_run_loads_with_same_outputs(read_only_fixtures, name):
    run, expected = scenarios.load_run(name), scenarios.read_expected(name)["stored"]
    assert_matches(scenarios.read_openset_outputs(run), expected, TOLERANCE)
    assert name in repr(run)
    assert run.plot_det(ax=Figure().subplots()).has_data()
    labels = openset.load(f"runs/{name}").predict(scenarios.read_vectors("test"))
    assert labels.tolist() == Path("runs", name, "submission.txt").read_text().split()


@pytest.mark.parametrize("name", scenarios.OPENSET_RUNS)
def test_label_command_writes_same_labels(read_only_fixtures, name):
    assert_matches(scenarios.run_label_command(name), scenarios.read_expected(name)["label_command"], TOLERANCE)


@pytest.mark.parametrize("name", scenarios.OPENSET_RUNS)
def test_rerun_changes_no_file(writable_fixtures, name):
    digests = hash_files("runs")
    scenarios.train_run(name)
    assert hash_files("runs") == digests


def test_report_contains_detectors_and_curves(read_only_fixtures, tmp_path):
    scenarios.run_command("report", "runs/openset_kse", f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text()
    assert "one_class_svm" in page
    assert "data:image/" in page


def test_saved_estimators_give_same_outputs_before_and_after_saving_again(read_only_fixtures, tmp_path, subtests):
    expected = scenarios.read_expected("openset_saved")
    assert set(expected) == {path.stem for path in Path("saved").iterdir()}
    for name, outputs in expected.items():
        with subtests.test(name):
            openset.save(estimator := openset.load(f"saved/{name}.npz"), path := tmp_path / f"{name}.npz")
            assert_matches(scenarios.evaluate_estimator(estimator, outputs), outputs, TOLERANCE, name)
            assert_matches(scenarios.evaluate_estimator(openset.load(path), outputs), outputs, TOLERANCE, name)
