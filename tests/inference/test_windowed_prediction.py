"""`predict --window-s` makes the checks that whole clips get."""

import os

import numpy as np
import pandas as pd
import pytest
import soundfile

import noisy_sed
from noisy_sed.audio import decoding
from noisy_sed.main import main

NOISE = np.random.default_rng(0).normal(0, 0.1, 32000)


@pytest.fixture(scope="module")
def run_directory(tiny_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("windows") / "run"
    noisy_sed.train(tiny_config({"seeds": (0,), "train.max_epochs": 1}), directory)
    return directory


def write_long_file(path, hours):
    soundfile.write(path, np.zeros(8), 1000, "PCM_S8")
    os.truncate(path, 24 + 1000 * 3600 * hours)  # sparse, with a stale size
    with path.open("r+b") as file:
        file.seek(8)
        file.write((1000 * 3600 * hours).to_bytes(4))


@pytest.mark.parametrize("flags", [[], ["--window-s=0.5"], ["--window-s=0.5", "--hop-s=3"], ["--window-s=100"]])
def test_unreadable_files_are_named_and_get_no_rows(run_directory, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "_MAX_BLOCK_S", 1)  # so that the first windows precede the failure
    for name in ("good.wav", "truncated.wav", "corrupt.flac"):
        soundfile.write(name, NOISE, 8000)
    soundfile.write("no_samples.wav", NOISE[:0], 8000)
    soundfile.write("nan.wav", np.where(np.arange(len(NOISE)) == 20000, np.nan, NOISE), 8000, "FLOAT")
    (tmp_path / "empty.wav").touch()
    os.truncate("truncated.wav", 50000)
    content = (tmp_path / "corrupt.flac").read_bytes()
    (tmp_path / "corrupt.flac").write_bytes(content[:35000] + bytes(100) + content[35100:])
    write_long_file(tmp_path / "long.au", 200)
    (tmp_path / "ranges.csv").write_text("path,start_s,end_s\ngood.wav,1,9\ngood.wav,6,7\n")
    names = ["no_samples.wav", "nan.wav", "empty.wav", "truncated.wav", "corrupt.flac", "long.au", "missing.wav"]

    assert main(["predict", str(run_directory), *names, "ranges.csv", "good.wav", "--out=out.csv", *flags]) == 1
    stderr = capsys.readouterr().err
    for expected in (*names, "start_s=1.0, end_s=9.0 exceeds", "start_s=6.0, end_s=7.0 exceeds"):
        assert expected in stderr
    table = pd.read_csv("out.csv")
    assert table.path.tolist() == ["good.wav"] * {"--window-s=0.5": 8, "--hop-s=3": 3}.get("".join(flags[-1:]), 1)


def test_low_sample_rate_makes_every_window_unknown(run_directory, tmp_path, write_tone, caplog):
    path = write_tone(tmp_path / "low_rate.wav", seconds=2, rate_hz=4000)
    assert noisy_sed.load(run_directory).predict(path, window_s=0.5).unknown.tolist() == [True] * 4
    assert "low_rate.wav (4,000 Hz)" in caplog.text


def test_window_count_is_limited(run_directory, tmp_path, capsys):
    write_long_file(path := tmp_path / "long.au", 100)
    assert main(["predict", str(run_directory), str(path), "--window-s=0.125", f"--out={tmp_path}/out.csv"]) == 1
    assert "long.au: 2,880,000 windows, and the limit is 2,000,000" in capsys.readouterr().err


def test_manifest_flags_apply_and_output_with_byte_order_mark_is_replaced(run_directory, tmp_path):
    (tmp_path / "sounds").mkdir()
    soundfile.write(tmp_path / "sounds/é.wav", NOISE, 8000)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/t.csv").write_text("Datei,von,bis\né.wav,1,2.5\n", encoding="utf-8")
    keys = {"columns.start_s": "von", "columns.end_s": "bis", "audio_directory": tmp_path / "sounds"}
    arguments = ["predict", str(run_directory), f"{tmp_path}/lists/t.csv", f"--out={tmp_path}/out.csv"]
    for _ in range(2):
        assert main([*arguments, *(f"--config.data.{key}={value}" for key, value in keys.items())]) == 0
    assert pd.read_csv(tmp_path / "out.csv").iloc[0, :3].tolist() == ["é.wav", 1, 2.5]
