import numpy as np

from noisy_sed.label_quality.posterior import LabelPosterior


def test_most_confident_clips_of_each_class_are_exempt_and_get_one_hot_targets():
    labels = np.repeat([0, 1], [40, 3])
    posterior = LabelPosterior(np.linspace(1, 0.5, 43), 1 - labels, np.full(43, 0.25)).exempt_most_confident(labels)
    assert np.flatnonzero(posterior.error_probabilities == 0).tolist() == [*range(30, 43)]
    np.testing.assert_allclose(posterior.compute_targets(labels, 2)[[0, 42]], [[0, 0.25], [0, 1]])
