import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.data.patches import index_patches
from noisy_sed.execution.evaluator import Evaluator
from noisy_sed.execution.loader import BatchLoader, gather_patches
from noisy_sed.execution.sharding import SeedSharding
from noisy_sed.features.store import Features
from noisy_sed.models.classifier import Classifier
from tests.training.helpers import EXTRACTOR, FRAMES, LinearModel


@pytest.mark.parametrize("device_gb", [None, 0], ids=["resident", "streamed"])
def test_loader_gives_expected_patches_and_standardisation(device_gb, monkeypatch):
    # Blocks of 32 frames, so that clips cross block boundaries.
    monkeypatch.setattr("noisy_sed.execution.loader._UPLOAD_BLOCK_BYTES", 32 * FRAMES[0].nbytes)
    clips = np.split(FRAMES.copy(), [16, 32, 131])
    for clip in clips:
        clip[:, 0] = 77  # a constant band
    patches, sharding = index_patches(list(map(len, clips)), 16, 8), SeedSharding.from_local_devices()
    loader = BatchLoader(Features(clips), 16, sharding, device_gb)
    assert loader.is_streamed == (device_gb == 0)
    expected = np.stack([clips[index][start : start + 16] for index, start, _ in zip(*patches, strict=True)]) / 2048

    @jax.jit
    @sharding.map_over_slots
    def gather_batches(batches):
        return gather_patches(batches.frames, batches.start_rows.ravel(), EXTRACTOR.spec, 16)

    patch_indices = np.random.default_rng(0).permutation(len(expected))[:21].reshape(7, 3)
    calls = loader.map_batches(lambda batches, _: gather_batches(batches), patches, [patch_indices], 2)
    assert_array_equal(np.concatenate([result[0] for result, _ in calls])[:21], expected[patch_indices.ravel()])

    evaluator = Evaluator(Classifier(LinearModel(), 3, EXTRACTOR.spec, 16), sharding)
    standardisation = evaluator.compute_standardisation(loader, patches, np.arange(len(expected)))
    assert_allclose(standardisation.mean, expected.mean((0, 1)), atol=1e-6)
    assert_allclose(standardisation.std, [1, *expected.std((0, 1))[1:]], atol=1e-6)
