import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from noisy_sed.inference.rejection import (
    DEFAULT_DETECTOR,
    ClipOutputs,
    UnknownClassRejector,
    compute_conformal_threshold,
    fit_rejector,
)
from noisy_sed.label_quality.posterior import LabelPosterior
from tests.label_quality.clusters import generate_clusters

LABELS = np.arange(90) % 3
SPLITS = np.repeat(["train", "validation", "test"], [60, 20, 10])
GROUPS = np.array(["recording"] * 65 + [""] * 25)  # 5 validation clips are in the training clips' group
ERROR_PROBABILITIES = np.float32(np.r_[np.ones(9), np.zeros(51), np.linspace(0, 0.4, 30)])
POSTERIOR = LabelPosterior(ERROR_PROBABILITIES, LABELS, 0 * ERROR_PROBABILITIES)


def generate_outputs(true_labels=LABELS):
    return ClipOutputs(generate_clusters(true_labels), generate_clusters(true_labels, seed=1), np.zeros((90, 3)))


def test_threshold_achieves_false_rejection_rate_and_ignores_zero_weights():
    rng = np.random.default_rng(0)
    weights = np.r_[np.ones(39), np.zeros(20)]
    thresholds = [
        compute_conformal_threshold(np.r_[rng.random(39), rng.random(20) + 5], weights, 0.1) for _ in range(2000)
    ]
    assert 1 - np.mean(thresholds) == pytest.approx(0.1, abs=0.005)  # the scores are uniform on [0, 1]
    assert compute_conformal_threshold(np.array([3.0, 1, 2]), np.ones(3), 0.05) == 3


def test_detector_is_fitted_only_on_training_clips_with_low_error_probability():
    def compute_scores(true_labels):
        rejector = fit_rejector("knn", generate_outputs(true_labels), LABELS, SPLITS, GROUPS, POSTERIOR)
        return rejector.compute_outlier_scores(generate_outputs())

    expected, indices = compute_scores(LABELS), np.arange(90)
    assert_array_equal(compute_scores(np.where((indices < 9) | (indices >= 60), -1, LABELS)), expected)
    for clip_index in range(9, 60):
        assert not np.array_equal(compute_scores(np.where(indices == clip_index, -1, LABELS)), expected)


def test_calibration_uses_validation_clips_outside_training_groups():
    outputs = generate_outputs()
    rejector = fit_rejector("knn", outputs, LABELS, SPLITS, GROUPS, POSTERIOR)
    assert_allclose(rejector.calibration.scores, rejector.compute_outlier_scores(outputs)[65:80])
    assert_array_equal(rejector.calibration.error_probabilities, ERROR_PROBABILITIES[65:80])


@pytest.mark.parametrize("uses_model_embeddings", [True, False])
def test_default_rejector_round_trips_through_arrays(uses_model_embeddings):
    outputs = generate_outputs()
    rejector = fit_rejector(DEFAULT_DETECTOR, outputs, LABELS, SPLITS, GROUPS, POSTERIOR, uses_model_embeddings)
    restored = UnknownClassRejector.from_arrays(rejector.to_arrays())
    assert_array_equal(restored.compute_outlier_scores(outputs), rejector.compute_outlier_scores(outputs))
    assert_array_equal(restored.compute_class_scores(outputs)[60:].argmax(1), LABELS[60:])


@pytest.mark.parametrize("memorisation", [0, 2])
def test_rate_holds_on_new_groups_with_small_validation_split_and_memorised_embeddings(memorisation):
    rng, indices = np.random.default_rng(0), np.arange(2400)
    labels, groups = (indices // 3) % 5, indices // 3
    splits = np.repeat(["train", "validation", "test"], [600, 15, 1785])
    takes = generate_clusters(labels[::3])[groups] + rng.normal(0, 0.1, (2400, 30))
    centres = generate_clusters(labels, deviation=0) * (splits == "train")[:, None]
    outputs = ClipOutputs(takes, generate_clusters(labels, seed=1) + memorisation * centres, np.zeros((2400, 5)))
    posterior = LabelPosterior.from_clean_labels(2400)
    rejector = fit_rejector(DEFAULT_DETECTOR, outputs, labels, splits, groups.astype(str), posterior)
    threshold = compute_conformal_threshold(rejector.calibration.scores, np.ones(615), 0.05)
    assert 0.02 < np.mean(rejector.compute_outlier_scores(outputs)[615:] > threshold) < 0.1
    outliers = generate_clusters(np.full(100, -1), seed=2)
    assert np.mean(rejector.compute_outlier_scores(ClipOutputs(outliers, outliers, outliers)) > threshold) > 0.9


def test_class_with_one_group_is_not_used_for_calibration():
    groups = np.where(LABELS == 0, "recording", "")
    rejector = fit_rejector(DEFAULT_DETECTOR, generate_outputs(), LABELS, SPLITS, groups, POSTERIOR)
    assert_array_equal(rejector.calibration.error_probabilities, ERROR_PROBABILITIES[:80][LABELS[:80] != 0])
