import csv
import shutil

import numpy as np
import pytest
import soundfile
from scipy import signal

import noisy_sed

MARKUP_LABEL = '=$\\frac$<script>document.title="x"</script> 雨'  # a formula, invalid mathtext, HTML and CJK
FLIPPED_PATHS = ["low/1.wav", "low/2.wav", "high/3.wav"]
METHOD_SETTINGS = {
    "loss.name": "lq",
    "mixup.alpha": 0.3,
    "discard.threshold": "percentile",
    "discard.start_epoch": 2,
    "prune.threshold": "percentile",
    "prune.percentile": 90.0,
    "prune.start_epoch": 3,
    "train.max_epochs": 5,
}


def write_band_noise(path, band_name, seed):
    band_hz = {"low": (100, 700), "middle": (900, 1700), "high": (2000, 3800)}[band_name]
    white_noise, noise_floor = np.random.default_rng(seed).normal(0, 0.1, (2, 5000))
    band_pass = signal.butter(4, band_hz, "band", fs=8000, output="sos")
    soundfile.write(path, signal.sosfilt(band_pass, white_noise) + noise_floor / 30, 8000)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory, tone_manifest_path):
    """Band-limited noise with three flipped labels, a duplicate of a test clip, and names that need escaping."""
    directory = shutil.copytree(tone_manifest_path.parent, tmp_path_factory.mktemp("noisy") / "data")
    labels = {"low": "007", "middle": MARKUP_LABEL, "high": "drop"}
    rows = [["path", "label", "split"]]
    for index, (path, band_name, split) in enumerate(csv.reader(tone_manifest_path.read_text().splitlines()[1:])):
        write_band_noise(directory / path, band_name, index)
        rows.append([path, labels["middle" if path in FLIPPED_PATHS else band_name], split])
    shutil.copy(directory / "low/0.wav", directory / "<b>a, é.wav")
    rows.append(["<b>a, é.wav", "007", "train"])
    with (directory / "manifest.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return directory


@pytest.fixture(scope="session")
def run_directory(data_directory, tiny_config):
    """A finished run of two seeds on `data_directory`."""
    config = tiny_config(METHOD_SETTINGS | {"seeds": (0, 1), "data.source": str(data_directory / "manifest.csv")})
    noisy_sed.train(config, data_directory.with_name("run"))
    return data_directory.with_name("run")


@pytest.fixture(scope="session")
def query_directory(tmp_path_factory):
    """In sorted order: a clip of a known class, an out-of-distribution clip, and two silent clips."""
    directory = tmp_path_factory.mktemp("queries")
    write_band_noise(directory / "low.wav", "low", 77)
    noise_bursts = np.random.default_rng(0).normal(0, 0.2, 4000) * (np.arange(4000) % 900 < 200)
    soundfile.write(directory / "noise.wav", noise_bursts, 8000)
    soundfile.write(directory / "offset.wav", np.full(4000, 0.3), 8000)
    soundfile.write(directory / "silence.wav", np.zeros(4000), 8000)
    return directory
