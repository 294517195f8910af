import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from noisy_sed.errors import InputError
from noisy_sed.openset import Projection
from noisy_sed.openset.protocol import generate_synthetic_sets
from noisy_sed.openset.registry import PROJECTION_STEPS


def test_centre_whiten_and_length_normalise_moments(splits):
    vectors = splits[0].vectors * np.logspace(-3, 3, 12) + 7
    np.testing.assert_allclose(Projection(["centre"]).fit_transform(vectors).mean(axis=0), 0, atol=1e-9)
    np.testing.assert_allclose(np.cov(Projection(["whiten"]).fit_transform(vectors).T), np.eye(12), atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm(Projection(["length"]).fit_transform(vectors), axis=1), 1)


def test_wccn_whitens_within_class_covariance(splits):
    train, dev, _ = splits
    projected = Projection(["wccn"]).fit(train.vectors, train.labels, dev.vectors).transform(train.vectors)
    within_covariance = np.mean([np.cov(projected[train.labels == name].T) for name in set(train.labels)], axis=0)
    np.testing.assert_allclose(within_covariance, np.eye(12), atol=1e-9)


def test_lda_matches_scikit_learn_up_to_rotation_and_scale(splits):
    vectors, labels = splits[0].vectors[15:], splits[0].labels[15:]
    actual = Projection(["wccn", "lda"]).fit_transform(vectors, labels)
    expected = LinearDiscriminantAnalysis().fit_transform(vectors, labels)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(pdist(actual, "cosine"), pdist(expected, "cosine"), atol=1e-9)


def test_neighbour_metric_amplifies_direction_of_neighbour_agreement():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(400, 6))
    vectors[:, 0] = rng.choice([-1, 1], 400) + 0.05 * vectors[:, 0]
    variances = Projection(["neighbour_metric"]).fit_transform(vectors).var(axis=0)
    assert variances[0] > 5 * variances[1:].max()


@pytest.mark.parametrize("step", PROJECTION_STEPS)
def test_step_handles_rank_deficiency_constant_column_and_singleton_class(step):
    vectors = np.random.default_rng(0).normal(size=(12, 40))
    vectors[:, 3] = 0.1
    projected = Projection([step]).fit(vectors[:7], list("aaabbbc")).transform(vectors)
    assert np.abs(projected).max() < 100
    assert pdist(projected).min() > 1e-3


def test_neighbour_metric_corrects_leverage_of_fitted_vectors():
    fitted_vectors, new_vectors = np.random.default_rng(0).normal(size=(2, 1000, 50)) * np.linspace(1, 1.5, 50)
    projection = Projection(["neighbour_metric"])
    corrected = projection.fit_transform_both(fitted_vectors, None, None)[0][:, -1].mean()
    uncorrected, expected = (projection.transform(vectors)[:, -1].mean() for vectors in (fitted_vectors, new_vectors))
    assert abs(corrected - expected) < abs(uncorrected - expected) / 4


def test_neighbour_metric_is_disabled_when_accuracy_drops():
    train, _, _ = generate_synthetic_sets(class_count=10, class_size=100, dimensions=60, separation=3.5)
    directions = Projection(["neighbour_metric"]).fit_transform(train.vectors, train.labels)[:, :-2]
    np.testing.assert_allclose(directions, Projection(["centre", "length"]).fit_transform(train.vectors))


def test_length_preserves_one_dimensional_values(splits):
    projected = Projection(["lda", "length"]).fit_transform(splits[0].vectors[:80], splits[0].labels[:80])
    assert len(np.unique(projected)) == 80


def test_unknown_step_raises_input_error():
    with pytest.raises(InputError, match="Unknown projection step 'pca'"):
        Projection(["pca"]).fit(np.eye(2))
