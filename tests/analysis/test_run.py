"""`Run` with its predictions and plots. They are in one file so that one test worker trains the run."""

import json
import shutil

import jax
import numpy as np
import pytest
import soundfile
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.metrics import confusion_matrix

import noisy_sed
from noisy_sed.errors import InputError
from noisy_sed.inference import predictor
from noisy_sed.main import main
from noisy_sed.models import Baseline
from noisy_sed.openset.registry import DETECTORS


@pytest.fixture(scope="module")
def run(run_directory):
    return noisy_sed.load(run_directory)


def create_axes():
    return Figure().subplots()


def test_tables_match_run_directory_files(run):
    metrics_lines = (run.path / "metrics.jsonl").read_text().splitlines()
    assert run.history.to_dict("records") == [json.loads(line) for line in metrics_lines]
    results = json.loads((run.path / "results.json").read_text())
    assert run.results.accuracy["main"] == results["trials"][0]["accuracy"]["mean"]
    assert len(run.pruned(1)) == run.history.pruned_clips.iloc[-1] > 0
    assert run.discarded(1).discarded_patches.sum() == run.history.query("seed == 1").discarded_patches.sum() > 0
    assert "2 of 2 seeds finished" in repr(run)
    assert "<table>" in run._repr_html_()


def test_clip_losses_are_nan_for_unseen_clips_and_high_for_flipped_labels(run):
    losses, clips = run.clip_losses(), run.clips
    assert losses[clips.split == "test"].isna().all(axis=None)
    assert losses[clips.split == "validation"].notna().all(axis=None)
    assert losses.loc[run.pruned().index].isna().sum().tolist() == [0, 0, 0] + [len(run.pruned())] * 2
    final_losses, flipped_mask = losses.ffill(axis=1)[5], clips.path.isin(["low/1.wav", "low/2.wav", "high/3.wav"])
    assert final_losses[flipped_mask].min() > 2 * final_losses[~flipped_mask].median()


def test_best_parameters_equal_those_of_run_stopped_at_best_epoch(run, tmp_path):
    best_epoch = int(run.history.query("seed == 0").validation_accuracy.argmax()) + 1
    assert best_epoch < 5
    config = run.config.copy_and_resolve_references()
    config.update_from_flattened_dict({"seeds": (0,), "train.max_epochs": best_epoch})
    noisy_sed.train(config, tmp_path)
    jax.tree.map(assert_array_equal, run.parameters(0, "best"), noisy_sed.load(tmp_path).parameters())
    with pytest.raises(InputError, match=r"has the seeds \[0, 1\]"):
        run.parameters(5)


def test_predictions_match_stored_outputs_and_plain_flax(run, data_directory):
    manifest_path = data_directory / "manifest.csv"
    assert_allclose(run.embed(manifest_path, seed=1), run.embeddings(1), atol=1e-5)
    assert run.predict(manifest_path).label.tolist() == run.predictions().predicted.tolist()
    timeline = run.timeline(data_directory / "low/7.wav", seeds=1)
    patches = np.stack([timeline.log_mel[round(start_s / timeline.frame_s) :][:16] for start_s in timeline.start_s])
    standardisation = run.stored_trial.read_checkpoint(1).standardisation
    inputs = (patches - standardisation["mean"]) / standardisation["std"]
    logits, _ = Baseline(3).apply(run.parameters(1), inputs[..., None], train=False)
    assert_allclose(timeline.probabilities, jax.nn.softmax(logits), atol=1e-4)


def test_predictions_are_independent_of_chunk_size(run, data_directory, monkeypatch):
    table = run.predict(data_directory, top_k=9).set_index("path")
    monkeypatch.setattr(predictor, "_FRAMES_PER_CHUNK", 1)
    assert_frame_equal(table, run.predict(data_directory, top_k=3).set_index("path"), atol=2e-5)
    assert_allclose(table.probability + table.probability_2 + table.probability_3, 1, atol=1e-5)
    assert (table.probability_2 >= table.probability_3).all()


def test_windows_cover_recording_and_match_manifest_of_same_ranges(run, data_directory, tmp_path):
    low, high = (soundfile.read(data_directory / f"{name}/16.wav")[0][:4000] for name in ("low", "high"))
    soundfile.write(tmp_path / "long.wav", np.concatenate([low, high, np.zeros(4000), high, high[:800]]), 8000)
    table = run.predict(tmp_path / "long.wav", window_s=0.5)
    assert table[["start_s", "end_s"]].to_numpy().tolist() == [[0, 0.5], [0.5, 1], [1, 1.5], [1.5, 2], [1.6, 2.1]]
    assert (table.label[[0, 1, 3]].tolist(), table.unknown[2]) == (["007", "drop", "drop"], True)
    table[["path", "start_s", "end_s"]].to_csv(tmp_path / "ranges.csv", index=False)
    assert table.equals(run.predict(tmp_path / "ranges.csv"))
    assert run.predict(tmp_path / "long.wav", window_s=60).end_s.tolist() == [2.1]


@pytest.mark.parametrize("detector", [name for name in DETECTORS.builtin_names if name != "self_training"])
def test_every_detector_marks_silence_as_unknown(run, query_directory, detector):
    table = run.predict(query_directory, detector=detector)
    assert table.unknown[2:].all()
    assert table.unknown_score[2:].min() > table.unknown_score[0]


def test_only_out_of_distribution_clips_are_unknown(run, query_directory, data_directory, caplog):
    assert run.predict(query_directory).unknown.tolist() == [False, True, True, True]
    run.predict(query_directory, false_rejection=0.001)
    assert "reliable calibration clips, expect to reject about" in caplog.text
    unknown_counts = [run.predict(data_directory, false_rejection=rate).unknown.sum() for rate in (0.05, 0.6)]
    assert unknown_counts[0] < unknown_counts[1]


def test_unfinished_run_loads_predicts_and_reports(run, query_directory, tmp_path):
    directory = shutil.copytree(run.path, tmp_path / "unfinished")
    for path in [*directory.glob("results.*"), *directory.glob("trials/*/*/*.npz")]:
        path.unlink()
    (directory / "trials/main/seed_0/checkpoints/epoch_5.msgpack").write_text("corrupt")
    unfinished = noisy_sed.load(directory)
    assert (len(unfinished.history), len(unfinished.results), unfinished.clip_losses().shape[1]) == (10, 0, 4)
    assert "0 of 2 seeds finished" in repr(unfinished)
    assert unfinished.predict(query_directory).unknown.tolist() == [None, None, True, True]
    with pytest.raises(InputError, match="has not finished"):
        unfinished.audit()
    assert main(["report", str(directory)]) == 0
    assert "once a seed has finished" in (directory / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--top-k=0", "top_k must be at least 1, got 0"),
        ("--window-s=nan", "window_s must be at least 0.01 seconds, got nan"),
        ("--hop-s=1", "hop_s=1.0 needs window_s"),
        ("--seeds=0,4", "has the seeds"),
        ("--detector=x", "one of class_support"),
        ("--detector=self_training", "requires unlabelled vectors"),
        ("--trial=x", "has no trial 'x'"),
        ("--false-rejection=5", "false_rejection must be a fraction above 0 and below 1, got 5"),
    ],
)
def test_invalid_predict_flag_is_reported_and_no_file_is_written(run, query_directory, tmp_path, capsys, flag, message):
    assert main(["predict", str(run.path), str(query_directory), f"--out={tmp_path}/out.csv", flag]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_plotted_values_match_run_tables(run, query_directory):
    curves_ax = run.plot.curves("train_loss", ax=create_axes())
    assert_allclose(curves_ax.lines[0].get_ydata(), run.history.train_loss.to_numpy().reshape(2, 5).mean(0))
    assert [line.get_xdata()[0] for line in curves_ax.lines[1:]] == [2.5, 3.5]

    validation = run.predictions().query("split == 'validation'")
    fractions = confusion_matrix(validation.label, validation.predicted, labels=run.classes, normalize="true")
    confusion_ax = run.plot.confusion("validation", ax=create_axes())
    assert_allclose(confusion_ax.images[0].get_array(), 100 * fractions)

    losses_ax = run.plot.losses(ax=create_axes())
    assert sum(bar.get_height() for bar in losses_ax.containers[1]) == len(run.pruned())
    assert losses_ax.lines[0].get_xdata()[0] <= run.pruned().loss.min()

    embeddings_ax = run.plot.embeddings(ax=create_axes())
    assert sum(len(collection.get_offsets()) for collection in embeddings_ax.collections) == len(run.clips)

    clip_ax = run.plot.clip(query_directory / "low.wav", ax=create_axes())
    assert clip_ax.figure.axes[1].lines[0].get_label() == "007"
    assert run.plot.trials(ax=create_axes()).lines[0].get_xdata()[0] == run.results.accuracy.item()
    for ax in (confusion_ax, embeddings_ax, clip_ax):  # one label is invalid mathtext, which raises unless escaped
        ax.figure.draw_without_rendering()
