"""Irregular audio files, directories and names, from training to prediction."""

import os
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest
import soundfile

import noisy_sed
from noisy_sed.data.sources import SourceOptions, read_source
from noisy_sed.data.splits import list_classes
from noisy_sed.errors import InputError

DEGENERATE_WAVEFORMS = {
    "short": [0.1, -0.2, 0.3],
    "silent": np.zeros(4000),
    "offset": np.full(4000, 0.7),
    "clipped": np.sign(np.sin(np.arange(4000))),
}


def test_degenerate_clips_give_finite_outputs_and_unreadable_clips_are_reported_or_skipped(
    tone_manifest_path, tiny_config, tmp_path, write_tone, caplog
):
    data_directory = shutil.copytree(tone_manifest_path.parent, tmp_path / "data")
    for name, samples in DEGENERATE_WAVEFORMS.items():
        soundfile.write(data_directory / f"low/{name}.wav", samples, 8000)
    empty_paths = [data_directory / f"high/empty {index}.wav" for index in range(25)]
    for path in empty_paths:
        path.touch()
    config = tiny_config({"data.source": str(data_directory), "train.max_epochs": 1})
    with pytest.raises(InputError, match="skip_unreadable") as error:
        noisy_sed.train(config, tmp_path / "run")
    assert all(str(path) in str(error.value) for path in empty_paths)

    config.data.skip_unreadable = True
    assert noisy_sed.train(config, tmp_path / "run")["data"].endswith("without 25 unreadable")
    assert set(pd.read_csv(tmp_path / "run/trials/main/skipped.csv").path) == set(map(str, empty_paths))

    run, low_rate_path = noisy_sed.load(tmp_path / "run"), write_tone(tmp_path / "low_rate.wav", rate_hz=4000)
    caplog.clear()
    table = run.predict(data_directory / "low", low_rate_path)
    assert np.isfinite(table[["probability", "unknown_score"]]).all(axis=None)
    assert np.isfinite(run.audit().score).all()
    assert table.unknown.iloc[-1]
    assert "at most 4,000 Hz are unknown" in caplog.text
    assert f"may be wrong:\n  {low_rate_path} (4,000 Hz)\n" in caplog.text


def test_branching_and_cyclic_symlinks_are_traversed_once(tmp_path):
    for depth in range(40):
        (tmp_path / f"nested/{depth}").mkdir(parents=True)
        for name in "ab":
            (tmp_path / f"nested/{depth}/{name}").symlink_to(tmp_path / f"nested/{depth + 1}")
    (tmp_path / "nested/39/1.wav").touch()
    (tmp_path / "nested/cycle").symlink_to(tmp_path / "nested/cycle")
    assert len(read_source(str(tmp_path), SourceOptions(tmp_path, "noisy")).clips) == 1


def test_non_ascii_names_match_across_unicode_normal_forms_in_ascii_locale(tmp_path, write_tone, tiny_flags):
    labels_by_path = {f"{label}/é {index}.wav": label for label in ("été", "犬") for index in range(3)}
    for seed, path in enumerate(labels_by_path):
        write_tone(tmp_path / unicodedata.normalize("NFD", path), seed=seed)
    rows = "".join(f"{path},{label}\n" for path, label in labels_by_path.items())
    (tmp_path / "clips.csv").write_text("path,label\n" + rows, "utf-8")
    assert list_classes(read_source(str(tmp_path), SourceOptions(tmp_path, "noisy"))) == ["été", "犬"]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = [*tiny_flags, f"--config.data.source={tmp_path}/clips.csv"]
    command = [sys.executable, "-m", "noisy_sed.main", "prepare", *flags]
    assert b"6 clips in 2 classes" in subprocess.run(command, env=environment, capture_output=True).stdout
