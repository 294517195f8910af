import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from noisy_sed import openset
from noisy_sed.openset.protocol import generate_synthetic_sets


@pytest.mark.parametrize("outlier_count", [0, 25])
@pytest.mark.parametrize("class_count", [2, 4])
def test_backends_match_scikit_learn(outlier_count, class_count):
    train, dev, test = generate_synthetic_sets(class_count, 40, unlabelled_count=200, dimensions=6, separation=2)
    vectors, class_indices = train.vectors[10:], np.unique(train.labels, return_inverse=True)[1][10:]
    outliers, variance = dev.vectors[:outlier_count], vectors.var(axis=0).sum()
    all_labels = np.append(class_indices, np.full(outlier_count, class_count))
    class_weights = dict(enumerate(len(vectors) / class_count / np.bincount(all_labels)))
    for backend, reference in (
        (openset.KernelSVM(), SVC(C=3, gamma=1 / variance, class_weight=class_weights)),
        (openset.LinearBackend(), RidgeClassifier(variance, class_weight="balanced")),
    ):
        parameters = backend.fit(vectors, class_indices).fit_out_of_set(vectors, class_indices, outliers)
        expected = reference.fit(np.vstack([vectors, outliers]), all_labels).predict(test.vectors)
        np.testing.assert_array_equal(backend.predict_classes(test.vectors, [parameters])[:, 0], expected)


def test_cosine_baseline_matches_reference_implementation(splits):
    train, dev, test = splits
    whitener = np.linalg.cholesky(np.linalg.inv(np.cov(dev.vectors.T)))
    members, queries = (normalize((split.vectors - dev.vectors.mean(axis=0)) @ whitener) for split in (train, test))
    means = normalize(members.reshape(5, 40, 12).mean(axis=1))
    predicted = openset.CosineBaseline().fit(train.vectors, train.labels, dev.vectors).predict(test.vectors)
    np.testing.assert_array_equal(predicted, train.labels[::40][(queries @ means.T).argmax(axis=1)])
