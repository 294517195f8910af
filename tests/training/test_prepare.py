import shutil

import pytest

from noisy_sed import limits
from noisy_sed.config.sweeps import expand_sweep
from noisy_sed.errors import InputError
from noisy_sed.main import main
from noisy_sed.training.prepare import prepare_datasets


def test_prepare_writes_only_feature_cache(tiny_flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["prepare", *tiny_flags, "--config.data.cache_dir=cache"]) == 0
    assert "54 clips in 3 classes" in capsys.readouterr().out
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")] == ["cache/features"]


def test_prepare_warns_about_sample_rate_confounds_and_empty_classes(
    tone_manifest_path, tiny_config, write_tone, tmp_path, caplog
):
    data_directory = shutil.copytree(tone_manifest_path.parent, tmp_path / "data")
    trials = expand_sweep(tiny_config({"data.source": str(data_directory)}), None)
    prepare_datasets(trials)
    assert "WARNING" not in caplog.text
    (data_directory / "empty").mkdir()
    for index in range(18):
        write_tone(data_directory / f"high/{index}.wav", rate_hz=16000, seed=index)
    prepare_datasets(trials)
    assert "differ in sample rate" in caplog.text
    assert "high: mostly 16,000 Hz" in caplog.text
    assert f"{data_directory}/empty" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            "".join(f"{index}.wav,{index}\n" for index in range(limits.MAX_CLASSES + 1)),
            "2,001 classes, and the limit is 2,000",
        ),
        ("a,b\n" * (limits.MAX_ROWS + 1), "2,000,001 rows, and the limit is 2,000,000"),
    ],
    ids=["classes", "rows"],
)
def test_manifest_above_limit_raises_input_error_before_reading_audio(tmp_path, tiny_config, rows, message):
    (tmp_path / "clips.csv").write_text("path,label\n" + rows)
    with pytest.raises(InputError, match=rf"clips\.csv: {message}"):
        prepare_datasets(expand_sweep(tiny_config({"data.source": str(tmp_path / "clips.csv")}), None))
