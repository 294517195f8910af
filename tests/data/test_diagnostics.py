import numpy as np
import pytest
import scipy.signal
import soundfile

from noisy_sed.config.builders import DatasetBuilder
from noisy_sed.data.diagnostics import find_upsampling_confounds


@pytest.mark.parametrize(
    ("upsampled_labels", "rate_hz", "is_reported"), [("a", 16000, True), ("a", 7000, False), ("ab", 16000, False)]
)
def test_upsampled_class_is_reported_at_a_rate_that_reveals_it(
    tiny_config, tmp_path, upsampled_labels, rate_hz, is_reported
):
    for index, label in enumerate("ab" * 10):
        noise = np.random.default_rng(index).normal(0, 0.1, 8000)
        (tmp_path / label).mkdir(exist_ok=True)
        samples = scipy.signal.resample(noise[:4000], 8000) if label in upsampled_labels else noise
        soundfile.write(tmp_path / label / f"{index}.wav", samples, 16000)
    config = tiny_config({"data.source": str(tmp_path), "frontend.sample_rate_hz": rate_hz})
    messages = list(find_upsampling_confounds(DatasetBuilder(config).build_dataset()))
    assert ["upsampled from 8,000 Hz" in message for message in messages] == [True] * is_reported
