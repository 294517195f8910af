import csv
import json
import re
import shutil
import subprocess
import sys

import pytest

from noisy_sed.main import main, parse_arguments


@pytest.fixture(scope="module")
def training_process(tmp_path_factory, tone_manifest_path, tiny_flags):
    """The completed `train` command on a directory of classes, and its working directory outside the checkout."""
    working_directory = tmp_path_factory.mktemp("working")
    data_directory = shutil.copytree(tone_manifest_path.parent, working_directory / "data")
    (data_directory / "high").rename(data_directory / "=1+1")
    command = [sys.executable, "-m", "noisy_sed.main", *tiny_flags, "--config.data.source=data"]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    shutil.rmtree(data_directory)
    return process, working_directory


@pytest.fixture(scope="module")
def moved_run(training_process):
    """The run directory of `training_process`, moved, and without its training data."""
    _, working_directory = training_process
    return next(working_directory.glob("runs/baseline_cce_*")).rename(working_directory / "moved")


def test_train_prints_accuracy_data_and_run_directory(training_process, moved_run):
    process, _ = training_process
    expected_pattern = (
        r"The validation split is too small .*\nCross-validated accuracy .*: 100.0% on 54 clips \(95% interval .*\n"
        r"The data has no test split.*\nData: data\nRun: runs/baseline_cce_\w+\n"
    )
    assert re.fullmatch(expected_pattern, process.stdout)
    assert "epoch   3" in process.stderr
    (trial,) = json.loads((moved_run / "results.json").read_text())["trials"]
    assert (trial["split"], trial["accuracy"]["ci95"]) == ("validation", None)


def test_predict_accepts_files_directories_and_manifests_and_reports_unreadable_files(
    moved_run, tone_manifest_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tone_manifest_path.parent)
    (tmp_path / "invalid.wav").write_text("not audio")
    (tmp_path / "list.csv").write_text(f"path,start_s,end_s\n{tone_manifest_path.parent}/middle/17.wav,0.1,0.6\n")
    inputs = ["./low/3.wav", "high", str(tmp_path / "invalid.wav"), str(tmp_path / "list.csv")]
    for _ in range(2):  # an earlier output is replaceable
        assert main(["predict", str(moved_run), *inputs, f"--out={tmp_path}/out.csv"]) == 1
        assert "invalid.wav: cannot be decoded" in capsys.readouterr().err
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == ["low", *["'=1+1"] * 18, "middle"]
    assert (rows[0]["path"], rows[1]["path"], rows[-1]["end_s"]) == ("./low/3.wav", "high/0.wav", "0.6")
    assert all(1 / 3 < float(row["probability"]) <= 1 for row in rows)


def test_predict_does_not_overwrite_inputs_or_other_files(moved_run, tone_manifest_path, tmp_path, capsys):
    (notes_path := tmp_path / "notes.csv").write_text("path,label,probability,my note\n")
    audio_path = tone_manifest_path.parent / "low/0.wav"
    for output_path in (tone_manifest_path, audio_path, notes_path, moved_run / "config.json"):
        original_bytes = output_path.read_bytes()
        assert main(["predict", str(moved_run), str(tone_manifest_path), f"--out={output_path}"]) == 1
        assert "would be overwritten" in capsys.readouterr().err
        assert output_path.read_bytes() == original_bytes


def test_predict_backs_up_edited_output(moved_run, tone_manifest_path, tmp_path):
    output_path = tmp_path / "out.csv"

    def predict_directory(name):
        assert main(["predict", str(moved_run), str(tone_manifest_path.parent / name), f"--out={output_path}"]) == 0

    predict_directory("low")
    predict_directory("middle")
    output_path.write_text(edited_text := output_path.read_text().replace(",middle,", ",low,", 1))
    predict_directory("low")
    assert [path.read_text() for path in tmp_path.glob("out_edited_*.csv")] == [edited_text]


def test_tilde_in_paths_expands_to_home_directory(moved_run, tone_manifest_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(shutil.copytree(tone_manifest_path.parent, tmp_path / "home")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.csv").write_text("path\n~/low/0.wav\n")
    assert main(["predict", str(moved_run), "list.csv", "~/high/0.wav", "--out=~/out.csv"]) == 0
    assert len((tmp_path / "home/out.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.max_epoch=3", "config.train.max_epoch is not a key. Did you mean config.train.max_epochs?"),
        ("--config.q=0.5", "Did you mean config.loss.q"),
        ("--config.loss.q=1.5", "config.loss.q is 1.5, but it must be a number above 0 and at most 1"),
        ("--config.loss.q=nan", "config.loss.q is nan"),
        ("--config.train.max_epochs=many", "is 'many', but it must be an integer"),
        ("--config.model.name=resnet", "one of baseline, dense"),
        ("--config.seeds=1,1", "none twice"),
        ("--config.frontend.high_hz=5000", "at most half the sample rate, 4000"),
        ("--config.smoothing.low_noise_classes=Rain", "names 'Rain'"),
        ("--config.data.source=missing", "there is no directory or file missing"),
        ("--config=configs/dense_lg.py", "configs/dense_lq.py"),
        ("--config=configs/openset_kse.py", "for the openset command"),
    ],
)
def test_invalid_flag_is_reported_and_no_file_is_written(tiny_flags, tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    assert main([*tiny_flags, flag]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("following_flags", [["--workdir=x"], ["--config.seeds=1"], []])
def test_override_without_value_error_names_flag(tiny_flags, tmp_path, monkeypatch, capsys, following_flags):
    monkeypatch.chdir(tmp_path)
    assert main([*tiny_flags, "--config.data.source", *following_flags]) == 1
    assert "error: --config.data.source has no value" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_override_accepts_negative_number_as_separate_argument(tiny_flags, capsys):
    arguments = ["trials", *tiny_flags, "--config.smoothing.delta", "-0.05", "--config.smoothing.eps", "0.15"]
    assert parse_arguments(arguments).overrides["smoothing.delta"] == "-0.05"
    assert main(arguments) == 0
    assert capsys.readouterr().out == "main\n"


def test_imports_and_help_are_lazy_and_have_no_side_effects():
    code = """
import os, sys, noisy_sed.main
assert not {"jax", "numpy"} & set(sys.modules)
import jax
environment, jax_settings = dict(os.environ), dict(jax.config.values)
import noisy_sed.methods
assert not {"flax", "orbax", "pandas", "sklearn", "tensorflow_datasets"} & set(sys.modules)
noisy_sed.train
assert environment == dict(os.environ) and all(jax.config.values[key] == value for key, value in jax_settings.items())
noisy_sed.main.main(["--help"])
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert all(command in process.stdout for command in ("train", "prepare", "predict", "openset"))


@pytest.mark.parametrize("arguments", [["predict", "run", "a.wav"], ["label", "run", "a.npy"], ["report", "run"]])
def test_output_file_with_trailing_slash_is_usage_error(arguments, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, f"--out={tmp_path}/new/"])
    assert "new/ names a directory" in capsys.readouterr().err
