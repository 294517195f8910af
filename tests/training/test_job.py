"""`noisy_sed.train`: custom components, input validation, warnings and precision."""

import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import noisy_sed
from noisy_sed.errors import InputError, SeedError
from noisy_sed.io import locks
from tests.training.helpers import CustomModel, copy_dataset

CUSTOM_RUN_SETTINGS = {"train.learning_rate": 0.03}


def create_power_loss(power):
    """Returns a loss whose name and code do not depend on `power`."""
    return lambda logits, targets, power=power: ((jax.nn.softmax(logits) - targets) ** power).sum(1)


@pytest.fixture(scope="module")
def custom_run_directory(tmp_path_factory, tiny_config):
    """A run of `CustomModel` with the squared error as its loss."""
    directory = tmp_path_factory.mktemp("custom")
    noisy_sed.train(tiny_config(CUSTOM_RUN_SETTINGS), directory, CustomModel(), create_power_loss(2))
    return directory


def test_custom_model_and_loss_train_and_predict(custom_run_directory, tone_manifest_path):
    run = noisy_sed.load(custom_run_directory, CustomModel())
    assert run.results_json["trials"][0]["accuracy"]["mean"] == pytest.approx(100)
    assert set(run.predict(tone_manifest_path.parent / "high").label) == {"high"}


def test_predict_without_matching_custom_model_raises_input_error(custom_run_directory, tone_manifest_path):
    with pytest.raises(InputError, match="trained with the custom model"):
        noisy_sed.load(custom_run_directory).predict(tone_manifest_path)
    with pytest.raises(InputError, match=r"not with CustomModel.*4"):
        noisy_sed.load(custom_run_directory, CustomModel(4)).predict(tone_manifest_path)


def test_labels_of_test_split_do_not_affect_weights(custom_run_directory, tiny_config, tone_manifest_path, tmp_path):
    manifest_path = copy_dataset(tone_manifest_path, tmp_path / "relabelled")
    manifest_path.write_text(tone_manifest_path.read_text().replace("low,test", "high,test"))
    config = tiny_config(CUSTOM_RUN_SETTINGS | {"data.source": str(manifest_path)})
    results = noisy_sed.train(config, tmp_path / "run", CustomModel(), create_power_loss(2))
    assert results["trials"][0]["accuracy"]["mean"] == pytest.approx(200 / 3)
    actual, expected = (noisy_sed.load(path).parameters() for path in (tmp_path / "run", custom_run_directory))
    jax.tree.map(assert_array_equal, actual, expected)


def test_resume_with_different_loss_of_same_name_raises_input_error(custom_run_directory, tiny_config):
    with pytest.raises(InputError, match="loss was"):
        noisy_sed.train(tiny_config(CUSTOM_RUN_SETTINGS), custom_run_directory, CustomModel(), create_power_loss(4))


def test_locked_or_non_run_directory_raises_input_error(tiny_config, tmp_path):
    with locks.lock_trials(tmp_path, ["main"]), pytest.raises(InputError, match="Another process is running main"):
        noisy_sed.train(tiny_config(), tmp_path)
    (tmp_path / "results.json").write_text("unrelated content")
    with pytest.raises(InputError, match="is not a run"):
        noisy_sed.train(tiny_config(), tmp_path)


def test_duplicates_missing_validation_classes_and_ineffective_settings_log_warnings(
    tiny_config, tone_manifest_path, tmp_path, caplog
):
    manifest_path = copy_dataset(tone_manifest_path, tmp_path / "data")
    shutil.copy(manifest_path.parent / "low/0.wav", manifest_path.parent / "duplicate.wav")
    content = tone_manifest_path.read_text().replace("high/1.wav,high,train", "high/1.wav,high,validation")
    manifest_path.write_text(content + "\nduplicate.wav,low,train")
    config = tiny_config({"data.source": str(manifest_path), "prune.m": 0.5, "discard.threshold": "max"})
    noisy_sed.train(config, tmp_path / "run", CustomModel())
    warnings = "\n".join(record.getMessage() for record in caplog.records if record.levelno == logging.WARNING)
    assert "excluded from training:\n  duplicate.wav" in warnings
    assert "has no clips of:\n  low\n  middle" in warnings
    assert "config.prune.m has no effect without config.prune.threshold=max" in warnings
    assert "config.discard starts after epoch 10, but training stops at 3 epochs" in warnings


def test_model_or_loss_with_invalid_output_shape_raises_input_error(tiny_config, tmp_path):
    with pytest.raises(InputError, match="3 classes"):
        noisy_sed.train(tiny_config(), tmp_path, CustomModel(5))
    with pytest.raises(InputError, match="one value per example"):
        noisy_sed.train(tiny_config(), tmp_path, CustomModel(), lambda logits, targets: logits.sum())


def test_nan_loss_raises_seed_error_and_writes_no_results(tiny_config, tmp_path):
    with pytest.raises(SeedError, match=r"seed 0: .* NaN or infinite in epoch 1"):
        noisy_sed.train(tiny_config(), tmp_path, CustomModel(), lambda logits, targets: jnp.log(logits[:, 0]))
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("model_name", ["baseline", "dense"])
def test_bfloat16_training_converges_and_keeps_float32_variables(tiny_config, tmp_path, model_name):
    results = noisy_sed.train(tiny_config({"model.name": model_name, "model.precision": "bfloat16"}), tmp_path)
    assert results["trials"][0]["accuracy"]["mean"] > 90
    assert {leaf.dtype for leaf in jax.tree.leaves(noisy_sed.load(tmp_path).parameters())} == {np.dtype("float32")}
