import numpy as np

from noisy_sed.label_quality.estimator import LabelQualityEstimator
from tests.label_quality.clusters import generate_clusters

SPLITS = np.tile(["train", "train", "train", "validation", "test"], 60)
TRUE_LABELS = np.arange(300) % 3
ERROR_MASK = np.arange(300) < 30
LABELS = np.where(ERROR_MASK, (TRUE_LABELS + 1) % 3, TRUE_LABELS)
EMBEDDINGS = generate_clusters(TRUE_LABELS, seed=1)[SPLITS != "test"]


def create_estimator(uses_model_embeddings, verified_count=0):
    verified_mask = np.arange(300) < verified_count
    return LabelQualityEstimator(
        generate_clusters(TRUE_LABELS), LABELS, np.full(300, ""), SPLITS, uses_model_embeddings, verified_mask
    )


def test_posterior_flags_errors_and_marks_test_and_most_confident_training_clips_clean():
    estimator = create_estimator(uses_model_embeddings=True)
    error_probabilities = estimator.estimate_posterior(EMBEDDINGS).error_probabilities
    np.testing.assert_array_equal(error_probabilities > 0.5, ERROR_MASK & (SPLITS != "test"))
    assert not error_probabilities[SPLITS == "test"].any()
    assert error_probabilities[SPLITS == "validation"].all()
    assert np.mean(error_probabilities[SPLITS == "train"] == 0) == 0.25
    assert not np.array_equal(error_probabilities, estimator.initial_posterior.error_probabilities)


def test_embeddings_are_ignored_if_disabled():
    estimator = create_estimator(uses_model_embeddings=False)
    assert estimator.estimate_posterior(EMBEDDINGS) is estimator.initial_posterior


def test_verified_clips_keep_one_hot_targets_in_every_split():
    posterior = create_estimator(uses_model_embeddings=True, verified_count=10).estimate_posterior(EMBEDDINGS)
    np.testing.assert_array_equal(posterior.compute_targets(LABELS, 3)[:10], np.eye(3)[LABELS[:10]])
    assert posterior.error_probabilities[10:30][SPLITS[10:30] != "test"].mean() > 0.5
