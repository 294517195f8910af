"""Training runs of format version 1 load, predict, audit, report and resume as they did in the release."""

import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import noisy_sed
from noisy_sed.errors import InputError
from tests.compatibility import scenarios
from tests.compatibility.assertions import assert_matches, hash_files

RUN_NAMES = (*scenarios.FINISHED_RUNS, *scenarios.INTERRUPTED_RUNS)
STORED_TOLERANCE = 1e-6
LOSS_TOLERANCE = 1e-4
# Features are quantised to int16 and clip losses are stored as float16, so rounding can move a value by a whole step.
OUTPUT_TOLERANCE = 2e-3


def drop_estimates(table):
    """The label quality estimator has changed since the release."""
    return {name: values for name, values in table.items() if name not in ("suggested_label", "kind", "score")}


@pytest.fixture(scope="module")
def load_shared_run(extracted_directory):
    """Loads each run once, so that its model compiles once."""
    return functools.cache(scenarios.load_run)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_run_loads_with_same_outputs(read_only_fixtures, name):
    run = scenarios.load_run(name)
    assert_matches(scenarios.read_stored_outputs(run), scenarios.read_expected(name)["stored"], STORED_TOLERANCE)
    assert name in repr(run)
    assert name in run._repr_html_()


def test_dense_variables_have_same_paths_and_shapes(read_only_fixtures):
    assert scenarios.list_dense_variables() == scenarios.read_expected("dense_variables")


@pytest.mark.parametrize(("name", "option_name"), scenarios.PREDICTION_CASES)
def test_predictions_are_same(read_only_fixtures, load_shared_run, name, option_name):
    actual = scenarios.predict_new_clips(load_shared_run(name), option_name)
    predictions = scenarios.read_expected(name)["predictions"]
    expected = predictions[option_name]
    if option_name == "best_weights":  # the release left these columns empty
        expected = expected | {column: predictions["default"][column] for column in ("unknown", "unknown_score")}
    assert_matches(actual, expected, OUTPUT_TOLERANCE)


def test_predict_command_writes_same_table(read_only_fixtures):
    expected = scenarios.read_expected("robust")["predict_command"]
    assert_matches(scenarios.run_predict_command("robust"), expected, OUTPUT_TOLERANCE)


@pytest.mark.parametrize("name", scenarios.FINISHED_RUNS)
def test_embeddings_and_timeline_of_new_audio_are_same(read_only_fixtures, load_shared_run, name):
    actual = scenarios.embed_new_clips(load_shared_run(name))
    assert_matches(actual, scenarios.read_expected(name)["embed"], OUTPUT_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "plot_name"),
    [
        *(("paper", plot_name) for plot_name in ("curves", "confusion", "losses", "embeddings", "clip", "trials")),
        *((name, plot_name) for name in ("robust", "paper_interrupted") for plot_name in ("curves", "losses")),
    ],
)
def test_plot_draws_data(read_only_fixtures, load_shared_run, name, plot_name):
    arguments = ["data/new/long.wav"] if plot_name == "clip" else []
    assert getattr(load_shared_run(name).plot, plot_name)(*arguments, ax=Figure().subplots()).has_data()


@pytest.mark.parametrize("name", scenarios.AUDITED_RUNS)
def test_audit_has_same_rows_and_similar_scores(read_only_fixtures, name):
    actual = scenarios.compute_audit(scenarios.load_run(name))["audit"]
    expected = scenarios.read_expected(name)["audit"]["audit"]
    assert_matches(actual, drop_estimates(expected), 0)
    assert np.corrcoef(actual["score"], expected["score"])[0, 1] > 0.8


@pytest.mark.parametrize("name", scenarios.AUDITED_RUNS)
def test_apply_keeps_stored_decisions_and_adds_pending_decisions(writable_fixtures, name):
    expected, digests = scenarios.read_expected(name)["applied_audit"], hash_files("runs")
    actual = scenarios.apply_audit(name)
    assert hash_files("runs") == digests
    for table_name in ("audit", "duplicates"):
        assert_matches(actual[table_name], drop_estimates(expected[table_name]), OUTPUT_TOLERANCE)
    # The release's cleaned.csv is the expectation for the decisions, and the new audit.csv for the other clips.
    audit, released = (pd.DataFrame(expected[key]) for key in ("audit", "cleaned"))
    clips = pd.DataFrame(scenarios.read_expected(name)["stored"]["clips"])
    decided_mask = clips.path.isin(audit["index"][audit.decision.notna()])
    assert decided_mask.sum() == 4
    names = clips.path.str.removeprefix("audio/")
    issues = pd.DataFrame(actual["audit"]).set_index("index").reindex(clips.path).reset_index()
    kinds = issues.kind.where(clips.split == "train")
    labels = clips.label.mask(kinds == "mislabelled", issues.suggested_label).mask(kinds == "out_of_vocabulary")
    labels = labels.mask(decided_mask, names.map(released.set_index("path").label))
    splits = clips.split.replace("validation", "train")  # the manifest has no validation split
    cleaned = pd.DataFrame({"path": names, "label": labels, "split": splits, "group": clips.group})
    cleaned = cleaned.assign(verified=decided_mask)[labels.notna()]
    assert actual["cleaned"] == scenarios.encode_table(cleaned.reset_index(drop=True))
    if "embeddings" in expected:
        rows = pd.Index(scenarios.read_csv("data/manifest.csv").path).get_indexer(clips.path[cleaned.index])
        assert_matches(actual["embeddings"], np.load("data/embeddings.npy")[rows].tolist(), STORED_TOLERANCE)


def test_resume_with_verified_column_that_release_ignored_names_remedy(writable_fixtures):
    manifest = scenarios.read_csv("data/manifest.csv")
    manifest.assign(verified=manifest.index % 2).to_csv("data/manifest.csv", index=False)
    with pytest.raises(InputError, match="rename the manifest's column `verified`"):
        scenarios.train_run("embeddings_interrupted")
    manifest.assign(exported=manifest.index % 2).to_csv("data/manifest.csv", index=False)
    scenarios.train_run("embeddings_interrupted")
    assert set(scenarios.apply_audit("embeddings_interrupted")["cleaned"]["exported"]) >= {0, 1}


@pytest.mark.parametrize("name", ["paper", "paper_interrupted", "embeddings_interrupted"])
def test_report_is_written_without_audio(read_only_fixtures, tmp_path, name):
    scenarios.run_command("report", f"runs/{name}", f"--out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text()
    assert "data:image/" in page
    if name in scenarios.AUDITED_RUNS:
        audit = scenarios.read_expected(name)["audit"]["audit"]
        assert audit["path"][np.argmax(audit["score"])] in page


@pytest.mark.parametrize("name", scenarios.FINISHED_RUNS)
def test_rerun_of_finished_run_retrains_nothing(writable_fixtures, name):
    patterns = ("**/*.msgpack", "**/outputs.npz", "**/metrics.jsonl")
    digests = [hash_files(f"runs/{name}", pattern) for pattern in patterns]
    scenarios.train_run(name)
    assert [hash_files(f"runs/{name}", pattern) for pattern in patterns] == digests
    run = scenarios.load_run(name)
    assert_matches(scenarios.read_stored_outputs(run), scenarios.read_expected(name)["stored"], STORED_TOLERANCE)
    assert all(
        Path(path).samefile(Path("data", clip.path))
        for path, clip in zip(run.clips.file, run.clips.itertuples(), strict=True)
    )


def test_report_plays_audio_after_rerun_with_moved_data(writable_fixtures):
    scenarios.train_run("robust")
    scenarios.run_command("report", "runs/robust")
    assert "data:audio/" in Path("runs/robust/report.html").read_text()


def test_orbax_export_has_same_variables_after_rerun(writable_fixtures):
    import orbax.checkpoint as ocp

    scenarios.train_run("paper")
    restored = ocp.StandardCheckpointer().restore(Path("runs/paper/trials/main/seed_0/orbax").resolve())
    variables = {name: restored[name] for name in ("params", "batch_stats")}
    assert scenarios.hash_variables(variables) == scenarios.read_expected("paper")["stored"]["parameters"]["0 last"]


@pytest.mark.parametrize("name", scenarios.INTERRUPTED_RUNS)
def test_resumed_run_matches_uninterrupted_run(writable_fixtures, name):
    expected, run = scenarios.read_expected(name), scenarios.load_run(name)
    stored_history, stored_weights = run.history, scenarios.sample_weights(run)
    scenarios.train_run(name)
    run = scenarios.load_run(name)
    actual = scenarios.read_training_outputs(run)
    assert_matches(actual["clips"], expected["resumed"]["clips"], 0)
    if run.config.relabel.rounds:  # a later round uses the current estimator
        assert_matches(actual["history"]["train_loss"], expected["resumed"]["history"]["train_loss"], 0.02)
    else:
        assert_matches(actual["history"], expected["resumed"]["history"], LOSS_TOLERANCE)
        assert_matches(actual, expected["resumed"], OUTPUT_TOLERANCE)
    assert run.history.finished_at[: len(stored_history)].tolist() == stored_history.finished_at.tolist()
    # At a small learning rate, the weight update shows a wrong optimiser state more clearly than the losses do.
    error = np.subtract(scenarios.sample_weights(run), expected["resumed_weights"])
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(np.subtract(expected["resumed_weights"], stored_weights))


def compute_squared_error(logits, targets):
    return ((jax.nn.softmax(logits) - targets) ** 2).sum(-1)


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        pytest.param({}, {"loss": compute_squared_error}, id="other_loss"),
        pytest.param({}, {"loss": None}, id="no_loss"),
        pytest.param({}, {"model": scenarios.CustomModel(width=9)}, id="other_model"),
        pytest.param({"mixup.alpha": 0.2}, {}, id="other_setting"),
    ],
)
def test_resume_with_changed_input_raises_input_error(writable_fixtures, settings, arguments):
    config, digests = scenarios.create_config(scenarios.CUSTOM_SETTINGS | settings), hash_files("runs", "*/trials/**/*")
    arguments = {"model": scenarios.CustomModel(), "loss": scenarios.compute_absolute_error} | arguments
    with pytest.raises(InputError):
        noisy_sed.train(config, "runs/custom_interrupted", **arguments)
    assert hash_files("runs", "*/trials/**/*") == digests


@pytest.mark.parametrize("name", ["paper_interrupted", "embeddings_interrupted"])
def test_resume_with_changed_data_raises_input_error(writable_fixtures, name):
    shutil.copy("data/new/hum.wav", "data/audio/hum_0.wav")
    np.save("data/embeddings.npy", np.load("data/embeddings.npy") + 1)
    with pytest.raises(InputError):
        scenarios.train_run(name)
