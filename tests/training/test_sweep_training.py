"""Training a sweep: its compilation, its results and the files that report them."""

import copy
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import noisy_sed
from noisy_sed.io import locks
from noisy_sed.runs.results_table import format_result_cells
from tests.training.helpers import LOW_LEARNING_RATE, read_csv_rows

SWEEP = [
    {"name": "cce", "paper": (66.5, 0.6)},
    {"loss.name": "lq", "loss.q": np.float64(0.5), "train.learning_rate": 1e-5},
    {"name": "grouped", "smoothing.eps": 0.15, "smoothing.delta": 0.05},
    {
        "name": "methods_1",
        "mixup.alpha": 0.3,
        "discard.threshold": "max",
        "discard.start_epoch": 1,
        "train.max_epochs": 2,
    },
]
LQ_TRIAL_NAME = "loss.name=lq,loss.q=0.5,train.learning_rate=1e-05"


class SweepRun(NamedTuple):
    directory: Path
    results: dict


@pytest.fixture(scope="module")
def sweep_run(tmp_path_factory, tiny_config):
    directory = tmp_path_factory.mktemp("sweep")
    return SweepRun(directory, noisy_sed.train(tiny_config({"seeds": (0, 1, 2)}), directory, sweep=SWEEP))


def test_differences_are_paired_by_seed_and_best_trial_is_selected_on_validation(sweep_run):
    directory, results = sweep_run
    assert results == json.loads((directory / "results.json").read_text())
    cce_trial, lq_trial, _ = results["trials"]
    assert (lq_trial["name"], list(results["skipped"])) == (LQ_TRIAL_NAME, ["grouped"])
    paired_test = stats.ttest_rel(lq_trial["accuracy"]["per_seed"], cce_trial["accuracy"]["per_seed"])
    low, high = paired_test.confidence_interval()
    assert high > low
    difference = lq_trial["difference"]
    assert (difference["mean"], difference["ci95"]) == pytest.approx(((high + low) / 2, (high - low) / 2))
    assert results["best"] == max(results["trials"], key=lambda trial: trial["validation_accuracy"]["mean"])["name"]
    assert cce_trial["paper"] is None  # the published accuracy applies only to FSDnoisy18k


def test_results_are_written_as_csv_markdown_and_latex(sweep_run):
    directory, results = sweep_run
    accuracy, difference = (results["trials"][1][key] for key in ("accuracy", "difference"))
    row = read_csv_rows(directory / "results.csv")[1]
    assert (float(row["accuracy"]), float(row["difference"])) == (accuracy["mean"], difference["mean"])
    cell = f"{accuracy['mean']:.1f} ± {accuracy['ci95']:.1f}"
    markdown, latex = ((directory / f"results.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert f" {cell} |" in markdown
    assert "Skipped grouped" in markdown
    assert "Paper" not in markdown
    assert cell.replace("±", r"$\pm$") in latex
    assert r"methods\_1" in latex


def test_paper_column_is_filled_only_for_trials_with_published_accuracy(sweep_run):
    results = copy.deepcopy(sweep_run.results)
    results["trials"][0]["paper"] = {"mean": 66.5, "ci95": 0.6}
    assert [row["Paper"] for row in format_result_cells(results)] == ["66.5 ± 0.6", "", ""]


def test_trials_with_different_losses_methods_and_hyperparameters_compile_once(sweep_run):
    assert (noisy_sed.load(sweep_run.directory).history.compile_seconds > 0).sum() == 1


def test_tensorboard_events_match_metrics(sweep_run):
    events = EventAccumulator(str(sweep_run.directory / "trials/cce/seed_2")).Reload().Scalars("train/loss")
    rows = noisy_sed.load(sweep_run.directory).history.query("trial == 'cce' and seed == 2")
    assert_allclose([(event.step, event.value) for event in events], rows[["epoch", "train_loss"]], rtol=1e-6)


def test_trials_run_separately_in_one_directory_give_same_results_as_full_sweep(sweep_run, tiny_config, tmp_path):
    config = tiny_config({"seeds": (0, 1, 2)})
    with locks.lock_trials(tmp_path, ["cce"]):  # simulates another task of a job array
        assert noisy_sed.train(config, tmp_path, sweep=SWEEP, trial="grouped")["trials"] == []
        assert noisy_sed.train(config, tmp_path, sweep=SWEEP, trial=3)["unfinished"] == ["cce", LQ_TRIAL_NAME]
    noisy_sed.train(config, tmp_path, sweep=SWEEP)
    assert (tmp_path / "results.json").read_text() == (sweep_run.directory / "results.json").read_text()


def test_four_streamed_slots_per_device_give_same_losses_as_one_slot(tiny_config, tmp_path):
    def train_sweep(name, changes):
        config = tiny_config({"seeds": (0, 1, 2), "train.learning_rate": LOW_LEARNING_RATE} | changes)
        noisy_sed.train(config, tmp_path / name, sweep=SWEEP)
        return noisy_sed.load(tmp_path / name).history.set_index(["trial", "seed", "epoch"]).sort_index()

    expected = train_sweep("one_slot", {"train.seeds_per_device": 1})
    actual = train_sweep("four_slots", {"train.seeds_per_device": 4, "data.device_gb": 0.0})
    assert actual.index.equals(expected.index)
    assert_allclose(actual.train_loss, expected.train_loss, atol=1e-4)
