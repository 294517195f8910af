import jax
from numpy.testing import assert_allclose

import noisy_sed
from tests.training.helpers import PAPER_METHOD_SETTINGS, CustomModel, read_metric


def test_accelerator_dispatch_matches_cpu_losses_and_predictions(
    tiny_config, tone_manifest_path, tmp_path, monkeypatch
):
    losses, probabilities = {}, {}
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        run_directory = tmp_path / platform
        noisy_sed.train(tiny_config(PAPER_METHOD_SETTINGS), run_directory, CustomModel())
        losses[platform] = read_metric(run_directory, "train_loss")
        probabilities[platform] = noisy_sed.load(run_directory, CustomModel()).predict(tone_manifest_path).probability
    assert_allclose(losses["cpu"], losses["gpu"], atol=1e-4)
    assert_allclose(probabilities["cpu"], probabilities["gpu"], atol=1e-4)
