"""End-to-end tests of the robust recipe, on audio and on precomputed embeddings."""

import contextlib
import io
import logging
import logging.handlers
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from ml_collections import ConfigDict
from noisy_sed.configs import robust
from sklearn.metrics import roc_auc_score

import noisy_sed
from noisy_sed.config import automatic
from noisy_sed.config.sweeps import expand_sweep
from noisy_sed.errors import InputError
from noisy_sed.main import main
from noisy_sed.training.prepare import prepare_datasets


class CapturedTraining(NamedTuple):
    config: ConfigDict
    run_directory: Path
    stdout: str
    log_records: list[logging.LogRecord]


def create_robust_config(changes):
    config = robust.get_config()
    config.update_from_flattened_dict({"seeds": (0,), "train.max_epochs": 4, "relabel.rounds": 2} | changes)
    return config


def train_with_capture(config, run_directory, log_level):
    logger, handler = logging.getLogger("noisy_sed"), logging.handlers.BufferingHandler(capacity=10_000)
    logger.addHandler(handler)
    logger.setLevel(log_level)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            noisy_sed.train(config, run_directory)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    return CapturedTraining(config, run_directory, stdout.getvalue(), handler.buffer)


@pytest.fixture(scope="module")
def audio_training(tiny_config, tmp_path_factory):
    tiny = tiny_config()
    changes = {f"{section}.{key}": tiny[section][key] for section in ("frontend", "patches") for key in tiny[section]}
    del changes["frontend.power_floor"]
    changes |= {"data.source": tiny.data.source, "noise.symmetric": 0.3, "augment.shift_bands": 1}
    changes |= {"data.infer_groups": False}
    changes |= {"checkpoint.every_epochs": 1, "prune.rounds": 2}  # the second is ineffective, and causes a warning
    return train_with_capture(create_robust_config(changes), tmp_path_factory.mktemp("robust"), logging.INFO)


def test_audit_detects_injected_noise_and_predict_matches_stored_outputs(audio_training, tmp_path, capsys):
    run = noisy_sed.load(audio_training.run_directory)
    clips, audit = run.clips, run.audit()
    error_mask = clips.label != clips.true_label
    assert (auroc := roc_auc_score(error_mask[audit.index], audit.score)) > 0.95
    assert run.results.ensemble.item() == 100
    assert run.history.doubted_clips.iloc[-1] == pytest.approx(error_mask[clips.split == "train"].sum(), abs=3)
    np.testing.assert_allclose(run.predict(*clips.file).probability, run.predictions().probability, atol=1e-4)
    assert main(["audit", str(run.path), f"--out={tmp_path}"]) == 0
    assert f"injected noise: AUROC {auroc:.3f}" in capsys.readouterr().out


def test_train_logs_progress_and_prints_nothing_to_stdout(audio_training):
    assert audio_training.stdout == ""
    messages = [record.getMessage() for record in audio_training.log_records if record.levelno == logging.INFO]
    assert messages[0].startswith("Data: ")
    assert sum("epoch   " in message for message in messages) == 4


def test_logger_level_filters_progress_and_keeps_warnings(audio_training):
    rerun = train_with_capture(audio_training.config, audio_training.run_directory, logging.WARNING)
    assert rerun.stdout == ""
    assert [record.levelname for record in rerun.log_records] == ["WARNING"]
    assert "config.prune.rounds has no effect" in rerun.log_records[0].getMessage()


def test_resumed_run_restores_label_posterior_and_reaches_identical_weights(audio_training, tmp_path):
    resumed_directory = shutil.copytree(audio_training.run_directory, tmp_path / "run")
    for name in ("outputs.npz", "checkpoints/epoch_4.msgpack"):
        (resumed_directory / "trials/main/seed_0" / name).unlink()
    noisy_sed.train(audio_training.config, resumed_directory)
    expected = noisy_sed.load(audio_training.run_directory).parameters()
    np.testing.assert_equal(noisy_sed.load(resumed_directory).parameters(), expected)


@pytest.fixture(scope="module")
def ultrasound_directory(tmp_path_factory, write_tone):
    directory = tmp_path_factory.mktemp("ultrasound")
    for index in range(24):
        split, hz = "test" if index < 6 else "train", (30000, 45000, 60000)[index % 3]
        write_tone(directory / f"{split}/{hz}/{index}.wav", hz + 30 * index, 0.1, 192000, seed=index)
    return directory


def test_fitted_settings_are_printed_stored_and_kept_on_resume(ultrasound_directory, tmp_path, monkeypatch):
    config = create_robust_config({"data.source": str(ultrasound_directory), "train.max_epochs": 1})
    config.update_from_flattened_dict({"frontend.bands": 16, "relabel.rounds": 1})
    messages = [record.getMessage() for record in train_with_capture(config, tmp_path, logging.INFO).log_records]
    (report,) = [message for message in messages if message.startswith("Fitted")]
    assert "frontend.sample_rate_hz=192000" in report
    assert "frontend.bands" not in report
    run = noisy_sed.load(tmp_path)
    assert (run.config.frontend.sample_rate_hz, run.config.frontend.bands) == (192000, 16)
    assert run.results.ensemble.item() == 100
    np.testing.assert_allclose(run.predict(*run.clips.file).probability, run.predictions().probability, atol=1e-4)

    monkeypatch.setattr(automatic, "fit_settings", lambda *_: pytest.fail("the settings were fitted again"))
    fitted = run.stored_trial.record.fitted
    noisy_sed.train(config, tmp_path)
    assert noisy_sed.load(tmp_path).stored_trial.record.fitted == fitted
    config.frontend.bands = "auto"
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"frontend\.bands"):
        noisy_sed.train(config, tmp_path)


def test_fixed_rate_that_discards_ultrasound_is_an_error_unless_range_is_set(ultrasound_directory, tiny_config):
    config = tiny_config({"data.source": str(ultrasound_directory)})
    with pytest.raises(InputError, match=r"sample_rate_hz=8000 discards the ultrasound(.|\n)*45000"):
        noisy_sed.train(config, ultrasound_directory / "run")
    assert not (ultrasound_directory / "run").exists()
    config.frontend.high_hz = 4000.0
    prepare_datasets(expand_sweep(config, None))


@pytest.fixture(scope="module")
def embedding_directory(tmp_path_factory):
    """A manifest without audio files, and low-magnitude embeddings of four classes. 20% of train labels are flipped."""
    directory, indices = tmp_path_factory.mktemp("embeddings"), np.arange(200)
    true_labels, rng = indices % 4, np.random.default_rng(0)
    columns = {
        "path": [f"{index}.wav" for index in indices],
        "label": np.where(indices < 32, (true_labels + 1) % 4, true_labels),
        "split": np.where(indices < 160, "train", "test"),
    }
    pd.DataFrame(columns).to_csv(directory / "clips.csv", index=False)
    np.save(directory / "clips.npy", 1e-5 * (rng.normal(size=(4, 24))[true_labels] + rng.normal(size=(200, 24)) / 2))
    return directory


def train_on_embeddings(manifest_path, embeddings_path, run_directory):
    config = create_robust_config({"data.source": str(manifest_path), "data.embeddings": str(embeddings_path)})
    noisy_sed.train(config, run_directory)
    return noisy_sed.load(run_directory)


@pytest.fixture(scope="module")
def embedding_run(embedding_directory):
    return train_on_embeddings(*(embedding_directory / name for name in ("clips.csv", "clips.npy", "run")))


def test_embeddings_support_train_predict_and_audit_without_audio(embedding_run, embedding_directory, tmp_path):
    assert embedding_run.results.ensemble.item() == 100
    assert set(embedding_run.audit().index[:32]) == set(range(32))
    np.save(tmp_path / "new.npy", np.r_[np.load(embedding_directory / "clips.npy")[160:], np.full((1, 24), -3e-5)])
    table = embedding_run.predict(tmp_path / "new.npy")
    assert table.label[:40].tolist() == list("0123" * 10)
    assert table.path[3] == f"{tmp_path / 'new.npy'}:3"
    assert table.unknown_score.idxmax() == 40
    assert main(["audit", str(embedding_run.path), f"--out={tmp_path}/audit"]) == 0
    cleaned_run = train_on_embeddings(tmp_path / "audit/cleaned.csv", tmp_path / "audit/cleaned.npy", tmp_path / "run")
    first_audit = embedding_run.audit()
    unsure_count = np.sum(first_audit.kind == "unsure")
    held_out_count = np.sum((first_audit.split == "validation") & (first_audit.kind != "ok"))
    assert unsure_count < 4
    assert np.sum(cleaned_run.audit().kind != "ok") <= unsure_count + held_out_count < 16
    with pytest.raises(InputError, match="trained on embeddings"):
        embedding_run.predict(tmp_path / "a.wav")


def test_probabilities_are_independent_of_test_labels_and_npz_row_order(embedding_run, embedding_directory, tmp_path):
    rows, vectors = pd.read_csv(embedding_directory / "clips.csv"), np.load(embedding_directory / "clips.npy")
    rows.assign(label=rows.label.where(rows.split == "train", 0)).to_csv(tmp_path / "clips.csv", index=False)
    np.savez(tmp_path / "reversed.npz", paths=rows.path.to_numpy(str)[::-1], embeddings=vectors[::-1])
    reordered_run = train_on_embeddings(tmp_path / "clips.csv", tmp_path / "reversed.npz", tmp_path / "run")
    np.testing.assert_array_equal(reordered_run.probabilities(), embedding_run.probabilities())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": np.ones((199, 3))}, "199 vectors.*200 rows"),
        ({"embeddings": np.ones((2, 3)), "paths": ["0.wav", "1.wav"]}, "none for:\n  2.wav"),
        ({"embeddings": np.full((200, 3), np.nan)}, "row 0.*NaN"),
    ],
)
def test_invalid_embeddings_raise_input_error_before_run_is_created(embedding_directory, tmp_path, arrays, message):
    np.savez(tmp_path / "invalid.npz", **arrays)
    with pytest.raises(InputError, match=rf"invalid\.npz.*{message}"):
        train_on_embeddings(embedding_directory / "clips.csv", tmp_path / "invalid.npz", tmp_path / "run")
    assert not (tmp_path / "run").exists()
