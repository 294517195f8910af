"""The epoch loop, on a run with every method of Fonseca et al. (2019) and on a run with two slots."""

import collections
import dataclasses
import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import noisy_sed
from noisy_sed.errors import InputError
from noisy_sed.training.trainer import Trainer
from tests.training.helpers import PAPER_METHOD_SETTINGS, CustomModel, copy_dataset, read_csv_rows, read_metric

DOWNLOAD, DOWNLOAD_AND_UPLOAD = {"device_get"}, {"device_get", "device_put"}


@dataclasses.dataclass
class RecordedRun:
    """A run directory, and what was observed while it was trained."""

    directory: Path
    compilation_counts: list  # cumulative, after each call of `run_epoch`
    weight_transfers: dict  # the JAX functions that moved weights, by the number of completed calls of `run_epoch`
    variables: dict  # by trial, seed and epoch


def record_training(config, run_directory, **options):
    """Runs `noisy_sed.train` with these arguments, and returns a `RecordedRun`."""
    run, compilations = RecordedRun(run_directory, [], collections.defaultdict(set), {}), []
    run_epoch = Trainer.run_epoch

    def record_compilation(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    def record_epoch(trainer, **arguments):
        # A NumPy array here would be uploaded implicitly by every compiled call.
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trainer._slot_states))
        run_epoch(trainer, **arguments)
        run.compilation_counts.append(len(compilations))
        for slot_index, seed in trainer.seeds.items():
            run.variables[seed.spec.trial, seed.spec.seed, seed.epoch] = jax.tree.map(
                lambda values, index=slot_index: np.array(values)[index], trainer._slot_states.train_state.variables
            )

    def wrap_transfer(name):
        transfer = getattr(jax, name)

        def record_transfer(tree, *arguments, **keywords):
            if any("params" in jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)):
                run.weight_transfers[len(run.compilation_counts)].add(name)
            return transfer(tree, *arguments, **keywords)

        return record_transfer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", record_epoch)
        for name in DOWNLOAD_AND_UPLOAD:
            patch.setattr(jax, name, wrap_transfer(name))
        jax.monitoring.register_event_duration_secs_listener(record_compilation)
        try:
            noisy_sed.train(config, run_directory, **options)
        finally:
            jax.monitoring.unregister_event_duration_listener(record_compilation)
    return run


def assert_same_training(expected_directory, actual_directory):
    keys = "seed", "epoch", "train_loss", "validation_accuracy", "learning_rate", "pruned_clips"
    assert read_metric(actual_directory, *keys) == read_metric(expected_directory, *keys)
    expected_run, actual_run = noisy_sed.load(expected_directory), noisy_sed.load(actual_directory)
    for seed in (0, 1):
        jax.tree.map(assert_array_equal, actual_run.parameters(seed), expected_run.parameters(seed))


@pytest.fixture(scope="module")
def all_methods_run(tmp_path_factory, tiny_config):
    """Two seeds of 8 epochs, one after the other in a single slot."""
    config = tiny_config(PAPER_METHOD_SETTINGS | {"seeds": (0, 1), "checkpoint.every_epochs": 3})
    return record_training(config, tmp_path_factory.mktemp("all_methods"))


@pytest.fixture(scope="module")
def two_slot_run(tmp_path_factory, tiny_config):
    """Three trials in two slots of one device. The third replaces the first while the second is between checkpoints."""
    sweep = [
        {"name": "first", "train.max_epochs": 4, "train.learning_rate": 0.05},
        {"name": "second", "train.max_epochs": 11, "train.learning_rate": 0.003},
        {"name": "third", "train.max_epochs": 7, "train.learning_rate": 0.01, "seeds": (1,)},
    ]
    config = tiny_config({"train.seeds_per_device": 2, "checkpoint.every_epochs": 3})
    return record_training(config, tmp_path_factory.mktemp("two_slots"), model=CustomModel(), sweep=sweep)


def test_method_stages_learning_rates_and_seeds_compile_nothing_after_first_epoch(all_methods_run):
    directory, compilation_counts = all_methods_run.directory, all_methods_run.compilation_counts
    assert read_metric(directory, "mixup")[:8] == [False] * 2 + [True] * 6
    assert [count > 0 for count in read_metric(directory, "discarded_patches")[:8]] == [False] * 3 + [True] * 5
    assert read_metric(directory, "pruned_clips")[:8] == [0] * 4 + [17, 26, 30, 30]  # half of 35, of 18 and of 9
    assert read_metric(directory, "train_patches")[7] == 16
    assert len(set(read_metric(directory, "learning_rate"))) > 1
    assert compilation_counts[0] > 0
    assert compilation_counts == [compilation_counts[0]] * 16


def test_weights_are_transferred_only_for_checkpoints_and_slot_assignment(all_methods_run):
    checkpoints, assignments = dict.fromkeys([3, 6, 11, 14, 16], DOWNLOAD), dict.fromkeys([0, 8], DOWNLOAD_AND_UPLOAD)
    assert all_methods_run.weight_transfers == checkpoints | assignments


def test_weights_of_two_slots_are_transferred_only_for_checkpoints_and_slot_assignment(two_slot_run):
    # The second trial saves after 3, 6, 9 and 11 calls. The third starts after 4, and saves after 7, 10 and 11.
    checkpoints = dict.fromkeys([3, 6, 7, 9, 10, 11], DOWNLOAD)
    assert two_slot_run.weight_transfers == checkpoints | dict.fromkeys([0, 4], DOWNLOAD_AND_UPLOAD)


@pytest.mark.parametrize("fixture_name", ["all_methods_run", "two_slot_run"])
def test_best_and_last_weights_equal_those_of_their_epochs(request, fixture_name):
    recorded_run = request.getfixturevalue(fixture_name)
    run, best_epochs = noisy_sed.load(recorded_run.directory), set()
    for (trial, seed), rows in run.history.groupby(["trial", "seed"]):
        epochs = {"best": rows.epoch[rows.validation_accuracy.idxmax()], "last": rows.epoch.max()}
        assert epochs["best"] < epochs["last"]
        best_epochs.add(epochs["best"])
        for which, epoch in epochs.items():
            expected = recorded_run.variables[trial, seed, epoch]
            jax.tree.map(assert_array_equal, run.trial(trial).parameters(seed, which), expected)
    # The slots improve in different epochs, and in some that write no checkpoint.
    assert len(best_epochs) > 1 or fixture_name == "all_methods_run"
    assert any(epoch % 3 for epoch in best_epochs)


def test_run_directory_contains_results_metrics_and_pruned_training_clips(all_methods_run, tone_manifest_path):
    directory = all_methods_run.directory
    results = json.loads((directory / "results.json").read_text())
    (trial,) = results["trials"]
    assert results["data"] == str(tone_manifest_path)
    assert (trial["split"], trial["clips"], trial["seeds"]) == ("test", 12, [0, 1])
    assert read_metric(directory, "seed", "epoch") == [[seed, epoch] for seed in (0, 1) for epoch in range(1, 9)]
    assert read_metric(directory, "train_loss")[:8] != read_metric(directory, "train_loss")[8:]
    clips = map(json.loads, next(directory.glob("clips/*")).read_text().splitlines())
    splits = {clip["path"]: clip["split"] for clip in clips}
    pruned_rows = read_csv_rows(directory / "trials/main/seed_1/pruned.csv")
    assert [splits[row["path"]] for row in pruned_rows] == ["train"] * 30


def test_predict_reproduces_stored_ensemble_probabilities_and_accuracy(all_methods_run, tone_manifest_path):
    run = noisy_sed.load(all_methods_run.directory)
    test_mask = [row["split"] == "test" for row in read_csv_rows(tone_manifest_path)]
    output_paths = run.path.glob("trials/main/*/outputs.npz")
    stored_probabilities = np.mean([np.load(path)["with_tails"] for path in output_paths], 0)[test_mask]
    table = run.predict(tone_manifest_path)[test_mask]
    assert_allclose(table.probability, stored_probabilities.max(1), atol=1e-5)
    accuracy = 100 * np.mean(table.label == table.path.str.split("/").str[0])
    assert run.results_json["trials"][0]["accuracy"]["ensemble"] == pytest.approx(accuracy)


@pytest.mark.parametrize("interrupt_epoch", [2, 5])
def test_resume_with_added_seed_equals_uninterrupted_run(
    all_methods_run, tiny_config, tmp_path, monkeypatch, interrupt_epoch
):
    run_epoch = Trainer.run_epoch

    def interrupt_or_run_epoch(trainer, deadline):
        if trainer.seeds[0].epoch == interrupt_epoch:
            raise KeyboardInterrupt
        run_epoch(trainer, deadline)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_epoch", interrupt_or_run_epoch)
        noisy_sed.train(tiny_config(PAPER_METHOD_SETTINGS), tmp_path)
    metrics_before_resume = (tmp_path / "metrics.jsonl").read_text()
    noisy_sed.train(tiny_config(PAPER_METHOD_SETTINGS | {"seeds": (0, 1)}), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text().startswith(metrics_before_resume)
    assert_same_training(all_methods_run.directory, tmp_path)


def test_streamed_features_give_same_weights_as_resident_features(all_methods_run, tiny_config, tmp_path, caplog):
    caplog.set_level(logging.INFO, "noisy_sed")
    noisy_sed.train(tiny_config(PAPER_METHOD_SETTINGS | {"seeds": (0, 1), "data.device_gb": 0.0}), tmp_path)
    assert "features streamed to the device" in caplog.text
    assert_same_training(all_methods_run.directory, tmp_path)


def test_changed_settings_or_labels_raise_input_error_and_preserve_metrics(
    all_methods_run, tiny_config, tone_manifest_path, tmp_path
):
    directory = shutil.copytree(all_methods_run.directory, tmp_path / "run")
    with pytest.raises(InputError, match=r"config\.loss\.q was 0\.7, and is now 0\.5"):
        noisy_sed.train(tiny_config(PAPER_METHOD_SETTINGS | {"loss.q": 0.5}), directory)
    moved_manifest_path = copy_dataset(tone_manifest_path, tmp_path / "moved")
    config = tiny_config(PAPER_METHOD_SETTINGS | {"data.source": str(moved_manifest_path)})
    assert noisy_sed.train(config, directory)["trials"][0]["seeds"] == [0, 1]
    moved_manifest_path.write_text(tone_manifest_path.read_text().replace("low/5.wav,low", "low/5.wav,high"))
    with pytest.raises(InputError, match=r"only now: low/5\.wav .* as 'high' in test"):
        noisy_sed.train(config, directory)
    assert (directory / "metrics.jsonl").read_text() == (all_methods_run.directory / "metrics.jsonl").read_text()
